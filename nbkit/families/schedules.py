"""How a family's pretraining added noise to an image, and what it taught the denoiser to predict. All is in fp32."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffusers
import torch

import nbkit.workarounds  # noqa: F401 (before any of diffusers' models)
from nbkit.config import Config


class Noised(NamedTuple):
    latents: torch.Tensor
    timesteps: torch.Tensor
    # What a perfect denoiser would predict, and the weight of each sample's loss.
    target: torch.Tensor
    weights: torch.Tensor


class NoiseSchedule(ABC):
    # The settings that only this schedule follows.
    own_settings: ClassVar[tuple[str, ...]]
    _config: Config

    @property
    def settings(self) -> tuple[str, ...]:
        """Those that shape its loss. A range is listed only if set, since stored validation sets are named by these."""
        return self.own_settings + (("timestep_range",) if self._config.timestep_range else ())

    @abstractmethod
    def add_noise(self, latents: torch.Tensor, noise: torch.Tensor, quantiles: torch.Tensor) -> Noised:
        """`quantiles` are uniform in [0, 1), and choose each sample's timestep."""

    @abstractmethod
    def timesteps_at(self, shares: torch.Tensor) -> torch.Tensor:
        """Those that lie this share of the way from the image to the noise."""

    @abstractmethod
    def mix(self, image: torch.Tensor, noise: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def unmix(
        self, output: torch.Tensor, noisy: torch.Tensor, timesteps: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The image and the noise that the denoiser's output implies."""


class Diffusion(NoiseSchedule):
    """A variance-preserving diffusion, whose denoiser predicts the noise or the velocity."""

    own_settings = ("min_snr_gamma",)

    def __init__(self, scheduler_config: dict[str, Any], config: Config, device: torch.device) -> None:
        scheduler = diffusers.DDPMScheduler.from_config(scheduler_config)
        self._alphas_cumprod, self._config = scheduler.alphas_cumprod.to(device), config
        self._predicts_velocity = scheduler.config.prediction_type == "v_prediction"
        self.length = len(self._alphas_cumprod)

    def add_noise(self, latents: torch.Tensor, noise: torch.Tensor, quantiles: torch.Tensor) -> Noised:
        timesteps = _indices(quantiles, self.length, *self._config.timestep_range or ())
        power, (alpha, sigma) = self._alphas_cumprod[timesteps], self._amplitudes(timesteps)
        target = alpha * noise - sigma * latents if self._predicts_velocity else noise
        return Noised(self.mix(latents, noise, timesteps), timesteps, target, self._weights(power / (1 - power)))

    def timesteps_at(self, shares: torch.Tensor) -> torch.Tensor:
        return _indices(shares, self.length)

    def mix(self, image: torch.Tensor, noise: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
        alpha, sigma = self._amplitudes(timesteps)
        return alpha * image + sigma * noise

    def unmix(
        self, output: torch.Tensor, noisy: torch.Tensor, timesteps: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        alpha, sigma = self._amplitudes(timesteps)
        if self._predicts_velocity:
            return alpha * noisy - sigma * output, alpha * output + sigma * noisy
        return (noisy - sigma * output) / alpha, output

    def _amplitudes(self, timesteps: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Of the signal and of the noise."""
        power = self._alphas_cumprod[timesteps].view(-1, 1, 1, 1)
        return power.sqrt(), (1 - power).sqrt()

    def _weights(self, snr: torch.Tensor) -> torch.Tensor:
        if (gamma := self._config.min_snr_gamma) is None:
            return torch.ones_like(snr)
        if self._predicts_velocity:
            return snr.clamp(max=gamma) / (snr + 1)
        # min(snr, gamma) / snr, in a form that stays finite when the last timestep has no signal.
        return (gamma / snr).clamp(max=1)


class FlowMatching(NoiseSchedule):
    """The denoiser predicts the direction of the straight line from the image to the noise."""

    own_settings = ("timestep_weighting", "logit_mean", "logit_std", "mode_scale", "train_guidance", "timestep_shift")

    def __init__(
        self,
        scheduler_config: dict[str, Any],
        config: Config,
        device: torch.device,
        default_shift: Callable[[int], float | None],
    ) -> None:
        """`default_shift` is given an image's number of latents. If it returns None, the scheduler's table is used."""
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(scheduler_config)
        self._config, self._default_shift = config, default_shift
        # All three run from pure noise down to almost none.
        self._sigmas, self._timesteps = scheduler.sigmas.to(device), scheduler.timesteps.to(device)
        self._unshifted = torch.arange(len(self._timesteps), 0, -1, device=device) / len(self._timesteps)

    def add_noise(self, latents: torch.Tensor, noise: torch.Tensor, quantiles: torch.Tensor) -> Noised:
        # This module of diffusers imports its models, so it must come after the workarounds.
        from diffusers.training_utils import compute_loss_weighting_for_sd3

        lowest, highest = self._config.timestep_range or (0, 1)
        indices = _indices(self._redistributed(quantiles), len(self._timesteps), 1 - highest, 1 - lowest)
        sigmas, timesteps = self._sigmas[indices], self._timesteps[indices]
        if shift := self._config.timestep_shift or self._default_shift(latents.shape[2:].numel()):
            unshifted = self._unshifted[indices]
            sigmas = shift * unshifted / (1 + (shift - 1) * unshifted)
            timesteps = sigmas * len(self._timesteps)
        weights = compute_loss_weighting_for_sd3(self._config.timestep_weighting, sigmas)
        return Noised(torch.lerp(latents, noise, sigmas.view(-1, 1, 1, 1)), timesteps, noise - latents, weights)

    def timesteps_at(self, shares: torch.Tensor) -> torch.Tensor:
        return shares * len(self._timesteps)

    def mix(self, image: torch.Tensor, noise: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
        return torch.lerp(image, noise, timesteps.view(-1, 1, 1, 1) / len(self._timesteps))

    def unmix(
        self, output: torch.Tensor, noisy: torch.Tensor, timesteps: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        image = noisy - timesteps.view(-1, 1, 1, 1) / len(self._timesteps) * output
        return image, image + output

    def _redistributed(self, uniform: torch.Tensor) -> torch.Tensor:
        """The densities of Esser et al. (2024), section 3.1. The other weightings scale the loss instead."""
        config = self._config
        if config.timestep_weighting == "logit_normal":
            return torch.sigmoid(config.logit_mean + config.logit_std * math.sqrt(2) * torch.erfinv(2 * uniform - 1))
        if config.timestep_weighting == "mode":
            return 1 - uniform - config.mode_scale * (torch.cos(math.pi * uniform / 2) ** 2 - 1 + uniform)
        return uniform


SCHEDULE_SETTINGS = (*Diffusion.own_settings, *FlowMatching.own_settings)


def _indices(quantiles: torch.Tensor, count: int, start: float = 0, end: float = 1) -> torch.Tensor:
    """Into a table of `count`, squeezed between those shares of it. The narrowest range still has one entry."""
    first = min(round(start * count), count - 1)
    width = max(round(end * count) - first, 1)
    return first + (quantiles * width).long().clamp(0, width - 1)
