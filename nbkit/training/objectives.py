"""Objectives: each turns a batch into one loss for each sample, with all of its arithmetic in fp32."""

import math
from abc import ABC, abstractmethod
from functools import partial
from typing import ClassVar

import torch
from diffusers import DDPMScheduler, FlowMatchEulerDiscreteScheduler
from diffusers.training_utils import compute_loss_weighting_for_sd3

from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.errors import Error
from nbkit.models.model import Model
from nbkit.storage.checksummed import Tensors
from nbkit.training.batches import Batch

# LCMScheduler's constants, which the adapter is sampled with.
SIGMA_DATA, TIMESTEP_SCALING = 0.5, 10.0


class Objective(ABC):
    # The settings that only this objective reads.
    settings: ClassVar[tuple[str, ...]] = ()

    def __init__(self, model: Model, config: Config, hparams: Hyperparameters) -> None:
        self._model, self._config, self._hparams = model, config, hparams
        self._scheduler_config, self._device = model.family.source.config("scheduler"), model.plan.device

    def losses(self, batch: Batch, text_learns: bool) -> torch.Tensor:
        model = self._model
        model.load()
        model.seed_dropout(batch.seeds)
        with torch.set_grad_enabled(text_learns), model.plan.autocast():
            prompt = model.embed(batch.text)
        return self._losses(batch, prompt)

    def unused_settings(self) -> list[str]:
        """The settings that were given, and that only another objective reads."""
        of_all_objectives = {name for other in OBJECTIVES.values() for name in other.settings}
        return sorted(self._config.model_dump(include=of_all_objectives - set(self.settings), exclude_defaults=True))

    @abstractmethod
    def _losses(self, batch: Batch, prompt: Tensors) -> torch.Tensor: ...


class Denoising(Objective):
    """Predict the noise, or the velocity, of a variance-preserving diffusion."""

    settings: ClassVar[tuple[str, ...]] = ("min_snr_gamma",)

    def __init__(self, model: Model, config: Config, hparams: Hyperparameters) -> None:
        super().__init__(model, config, hparams)
        scheduler = DDPMScheduler.from_config(self._scheduler_config)
        self._signal_powers = scheduler.alphas_cumprod.to(self._device)
        self._predicts_velocity = scheduler.config.prediction_type == "v_prediction"

    def _losses(self, batch: Batch, prompt: Tensors) -> torch.Tensor:
        timesteps = _positions_in(batch.quantiles, len(self._signal_powers))
        power, (alpha, sigma) = self._signal_powers[timesteps], self._amplitudes(timesteps)
        noisy = alpha * batch.latents + sigma * batch.noise
        target = alpha * batch.noise - sigma * batch.latents if self._predicts_velocity else batch.noise
        prediction = self._model.predict(noisy, timesteps, prompt, batch.extras)
        return self._weights(power / (1 - power)) * _mean(batch, (prediction - target).square())

    def _amplitudes(self, timesteps: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The amplitudes of the signal and of the noise."""
        power = _per_sample(self._signal_powers[timesteps])
        return power.sqrt(), (1 - power).sqrt()

    def _weights(self, snr: torch.Tensor) -> torch.Tensor:
        if (gamma := self._config.min_snr_gamma) is None:
            return torch.ones_like(snr)
        if self._predicts_velocity:
            return snr.clamp(max=gamma) / (snr + 1)
        # min(snr, gamma) / snr, in a form that stays finite when the last timestep has no signal.
        return (gamma / snr).clamp(max=1)


class Consistency(Denoising):
    """Latent consistency distillation (Luo et al., 2023). The teacher is the model itself without its adapter.

    The student learns to predict the same clean image before and after one guided DDIM step of the teacher.
    """

    settings = ()

    def __init__(self, model: Model, config: Config, hparams: Hyperparameters) -> None:
        super().__init__(model, config, hparams)
        if (lowest := hparams.lcm_guidance_min) > (highest := hparams.lcm_guidance_max):
            raise Error(f"lcm_guidance_min is {lowest:g}, above lcm_guidance_max, {highest:g}. Set both.")

    def _losses(self, batch: Batch, prompt: Tensors) -> torch.Tensor:
        predict = partial(self._model.predict, prompt=prompt, extras=batch.extras)
        stride = len(self._signal_powers) // self._config.lcm_teacher_steps
        start = (_positions_in(batch.quantiles, self._config.lcm_teacher_steps) + 1) * stride - 1
        end = (start - stride).clamp(min=0)
        noisy = self._mixed(batch.latents, batch.noise, start)
        with torch.no_grad():
            stepped = self._mixed(*self._unmixed(self._teacher(batch, prompt, noisy, start), noisy, start), end)
            target = self._clean_image(predict(stepped, end), stepped, end)
        prediction = self._clean_image(predict(noisy, start), noisy, start)
        if self._config.lcm_loss == "l2":
            return _mean(batch, (prediction - target).square())
        c = self._config.lcm_huber_c
        return _mean(batch, ((prediction - target).square() + c**2).sqrt() - c)

    def _teacher(self, batch: Batch, prompt: Tensors, noisy: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
        """The base model's output under classifier-free guidance."""
        model, lowest, highest = self._model, self._hparams.lcm_guidance_min, self._hparams.lcm_guidance_max
        guidance = _per_sample(lowest + (highest - lowest) * batch.guidance_quantiles)
        if batch.negative_text:
            negative = model.embed(batch.negative_text)
        else:
            negative = {name: torch.zeros_like(tensor) for name, tensor in prompt.items()}
        with model.at_strength(0):
            unguided = model.predict(noisy, timesteps, negative, batch.extras)
            return torch.lerp(unguided, model.predict(noisy, timesteps, prompt, batch.extras), guidance)

    def _mixed(self, image: torch.Tensor, noise: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
        alpha, sigma = self._amplitudes(timesteps)
        return alpha * image + sigma * noise

    def _unmixed(
        self, output: torch.Tensor, noisy: torch.Tensor, timesteps: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The image and the noise that the denoiser's output implies."""
        alpha, sigma = self._amplitudes(timesteps)
        if self._predicts_velocity:
            return alpha * noisy - sigma * output, alpha * output + sigma * noisy
        return (noisy - sigma * output) / alpha, output

    def _clean_image(self, output: torch.Tensor, noisy: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
        """The consistency function. At timestep 0 it is its input, which anchors the whole chain."""
        time = _per_sample(TIMESTEP_SCALING * timesteps)
        variance = time**2 + SIGMA_DATA**2
        return SIGMA_DATA**2 / variance * noisy + time / variance.sqrt() * self._unmixed(output, noisy, timesteps)[0]


class FlowMatching(Objective):
    """Predict the direction of the straight line from the image to the noise."""

    settings = ("timestep_weighting", "logit_mean", "logit_std", "mode_scale", "train_guidance", "timestep_shift")

    def __init__(self, model: Model, config: Config, hparams: Hyperparameters) -> None:
        super().__init__(model, config, hparams)
        scheduler = FlowMatchEulerDiscreteScheduler.from_config(self._scheduler_config)
        # Both run from pure noise down to almost none.
        self._sigmas, self._timesteps = scheduler.sigmas.to(self._device), scheduler.timesteps.to(self._device)
        self._unshifted = torch.arange(len(self._timesteps), 0, -1, device=self._device) / len(self._timesteps)

    def _losses(self, batch: Batch, prompt: Tensors) -> torch.Tensor:
        positions = _positions_in(self._redistributed(batch.quantiles), len(self._timesteps))
        sigmas, timesteps, family = self._sigmas[positions], self._timesteps[positions], self._model.family
        tokens = batch.latents.shape[2:].numel() // family.patch**2
        if shift := self._config.timestep_shift or family.timestep_shift(tokens):
            unshifted = self._unshifted[positions]
            sigmas = shift * unshifted / (1 + (shift - 1) * unshifted)
            timesteps = sigmas * len(self._timesteps)
        noisy = torch.lerp(batch.latents, batch.noise, _per_sample(sigmas))
        prediction = self._model.predict(noisy, timesteps, prompt, batch.extras)
        weights = compute_loss_weighting_for_sd3(self._config.timestep_weighting, sigmas)
        return weights * _mean(batch, (prediction - (batch.noise - batch.latents)).square())

    def _redistributed(self, uniform: torch.Tensor) -> torch.Tensor:
        """The densities of Esser et al. (2024), section 3.1. The other weightings scale the loss instead."""
        config = self._config
        if config.timestep_weighting == "logit_normal":
            return torch.sigmoid(config.logit_mean + config.logit_std * math.sqrt(2) * torch.erfinv(2 * uniform - 1))
        if config.timestep_weighting == "mode":
            return 1 - uniform - config.mode_scale * (torch.cos(math.pi * uniform / 2) ** 2 - 1 + uniform)
        return uniform


OBJECTIVES: dict[str, type[Objective]] = {"denoising": Denoising, "flow_matching": FlowMatching, "lcm": Consistency}


def _positions_in(fractions: torch.Tensor, count: int) -> torch.Tensor:
    return (fractions * count).long().clamp(0, count - 1)


def _per_sample(values: torch.Tensor) -> torch.Tensor:
    return values.view(-1, 1, 1, 1)


def _mean(batch: Batch, errors: torch.Tensor) -> torch.Tensor:
    return (errors if batch.loss_weights is None else errors * batch.loss_weights).mean(dim=(1, 2, 3))
