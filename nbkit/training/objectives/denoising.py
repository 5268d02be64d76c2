"""Predict the noise, or the velocity, of a variance-preserving diffusion."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from nbkit.config import Config
from nbkit.config.recipe import Recipe
from nbkit.training.batches import Batch
from nbkit.training.objectives.base import Model, diffusion_of, per_sample, positions_in, squared_error


class Denoising:
    settings: ClassVar[tuple[str, ...]] = ("min_snr_gamma",)

    def __init__(
        self, scheduler_config: Mapping[str, Any], config: Config, recipe: Recipe, device: torch.device
    ) -> None:
        self._signal_powers, self._predicts_velocity = diffusion_of(scheduler_config, device)
        self._gamma = config.min_snr_gamma

    def losses(self, batch: Batch, model: Model) -> torch.Tensor:
        timesteps = positions_in(batch.quantiles, len(self._signal_powers))
        power = self._signal_powers[timesteps]
        signal, noise = per_sample(power.sqrt()), per_sample((1 - power).sqrt())
        noisy = signal * batch.latents + noise * batch.noise
        target = signal * batch.noise - noise * batch.latents if self._predicts_velocity else batch.noise
        return self._weights(power / (1 - power)) * squared_error(model.predict(batch, noisy, timesteps), target)

    def _weights(self, snr: torch.Tensor) -> torch.Tensor:
        if self._gamma is None:
            return torch.ones_like(snr)
        if self._predicts_velocity:
            return snr.clamp(max=self._gamma) / (snr + 1)
        # min(snr, gamma) / snr, in a form that stays finite when the last timestep has no signal.
        return (self._gamma / snr).clamp(max=1)
