"""Objectives: each turns a batch into one loss for each sample. All of their arithmetic is in fp32."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

import torch
from diffusers import DDPMScheduler, FlowMatchEulerDiscreteScheduler
from diffusers.training_utils import compute_loss_weighting_for_sd3

from nbkit.config import Config
from nbkit.training.batches import Batch

# (batch, noisy latents, timesteps) -> the denoiser's output
Predict = Callable[[Batch, torch.Tensor, torch.Tensor], torch.Tensor]


class Objective(Protocol):
    # The settings that only this objective reads.
    settings: ClassVar[tuple[str, ...]]

    def __init__(self, scheduler_config: Mapping[str, Any], config: Config, device: torch.device) -> None: ...

    def losses(self, batch: Batch, predict: Predict) -> torch.Tensor: ...


class Denoising:
    """Predict the noise, or the velocity, of a variance-preserving diffusion."""

    settings: ClassVar[tuple[str, ...]] = ("min_snr_gamma",)

    def __init__(self, scheduler_config: Mapping[str, Any], config: Config, device: torch.device) -> None:
        scheduler = DDPMScheduler.from_config(scheduler_config)
        self._signal_powers = scheduler.alphas_cumprod.to(device)
        self._predicts_velocity = scheduler.config.prediction_type == "v_prediction"
        self._gamma = config.min_snr_gamma

    def losses(self, batch: Batch, predict: Predict) -> torch.Tensor:
        timesteps = _positions(batch.quantiles, len(self._signal_powers))
        power = self._signal_powers[timesteps]
        signal, noise = _per_sample(power.sqrt()), _per_sample((1 - power).sqrt())
        noisy = signal * batch.latents + noise * batch.noise
        target = signal * batch.noise - noise * batch.latents if self._predicts_velocity else batch.noise
        return self._weights(power / (1 - power)) * _squared_error(predict(batch, noisy, timesteps), target)

    def _weights(self, snr: torch.Tensor) -> torch.Tensor:
        if self._gamma is None:
            return torch.ones_like(snr)
        if self._predicts_velocity:
            return snr.clamp(max=self._gamma) / (snr + 1)
        # min(snr, gamma) / snr, in a form that stays finite when the last timestep has no signal.
        return (self._gamma / snr).clamp(max=1)


class FlowMatching:
    """Predict the direction of the straight line from the image to the noise."""

    settings: ClassVar[tuple[str, ...]] = (
        "timestep_weighting",
        "logit_mean",
        "logit_std",
        "mode_scale",
        "train_guidance",
    )

    def __init__(self, scheduler_config: Mapping[str, Any], config: Config, device: torch.device) -> None:
        scheduler = FlowMatchEulerDiscreteScheduler.from_config(scheduler_config)
        # Both run from pure noise down to almost none.
        self._sigmas, self._timesteps = scheduler.sigmas.to(device), scheduler.timesteps.to(device)
        self._config = config

    def losses(self, batch: Batch, predict: Predict) -> torch.Tensor:
        positions = _positions(self._redistributed(batch.quantiles), len(self._timesteps))
        sigmas = self._sigmas[positions]
        noisy = torch.lerp(batch.latents, batch.noise, _per_sample(sigmas))
        errors = _squared_error(predict(batch, noisy, self._timesteps[positions]), batch.noise - batch.latents)
        return compute_loss_weighting_for_sd3(self._config.timestep_weighting, sigmas) * errors

    def _redistributed(self, uniform: torch.Tensor) -> torch.Tensor:
        """The densities of Esser et al. (2024), section 3.1. The other weightings scale the loss instead."""
        config = self._config
        if config.timestep_weighting == "logit_normal":
            return torch.sigmoid(config.logit_mean + config.logit_std * math.sqrt(2) * torch.erfinv(2 * uniform - 1))
        if config.timestep_weighting == "mode":
            return 1 - uniform - config.mode_scale * (torch.cos(math.pi * uniform / 2) ** 2 - 1 + uniform)
        return uniform


OBJECTIVES: dict[str, type[Objective]] = {"denoising": Denoising, "flow_matching": FlowMatching}


def settings_without_effect(objective: Objective, config: Config) -> list[str]:
    of_any = {name for other in OBJECTIVES.values() for name in other.settings}
    return sorted(config.model_dump(include=of_any - set(objective.settings), exclude_defaults=True))


def _positions(fractions: torch.Tensor, count: int) -> torch.Tensor:
    return (fractions * count).long().clamp(0, count - 1)


def _per_sample(values: torch.Tensor) -> torch.Tensor:
    return values.view(-1, 1, 1, 1)


def _squared_error(prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (prediction - target).square().mean(dim=(1, 2, 3))
