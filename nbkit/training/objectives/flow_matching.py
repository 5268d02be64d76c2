"""Predict the direction of the straight line from the image to the noise."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.training_utils import compute_loss_weighting_for_sd3

from nbkit.config import Config
from nbkit.config.recipe import Recipe
from nbkit.training.batches import Batch
from nbkit.training.objectives.base import Model, per_sample, positions_in, squared_error


class FlowMatching:
    settings: ClassVar[tuple[str, ...]] = (
        "timestep_weighting",
        "logit_mean",
        "logit_std",
        "mode_scale",
        "train_guidance",
    )

    def __init__(
        self, scheduler_config: Mapping[str, Any], config: Config, recipe: Recipe, device: torch.device
    ) -> None:
        scheduler = FlowMatchEulerDiscreteScheduler.from_config(scheduler_config)
        # Both run from pure noise down to almost none.
        self._sigmas, self._timesteps = scheduler.sigmas.to(device), scheduler.timesteps.to(device)
        self._config = config

    def losses(self, batch: Batch, model: Model) -> torch.Tensor:
        positions = positions_in(self._redistributed(batch.quantiles), len(self._timesteps))
        sigmas = self._sigmas[positions]
        noisy = torch.lerp(batch.latents, batch.noise, per_sample(sigmas))
        errors = squared_error(model.predict(batch, noisy, self._timesteps[positions]), batch.noise - batch.latents)
        return compute_loss_weighting_for_sd3(self._config.timestep_weighting, sigmas) * errors

    def _redistributed(self, uniform: torch.Tensor) -> torch.Tensor:
        """The densities of Esser et al. (2024), section 3.1. The other weightings scale the loss instead."""
        config = self._config
        if config.timestep_weighting == "logit_normal":
            return torch.sigmoid(config.logit_mean + config.logit_std * math.sqrt(2) * torch.erfinv(2 * uniform - 1))
        if config.timestep_weighting == "mode":
            return 1 - uniform - config.mode_scale * (torch.cos(math.pi * uniform / 2) ** 2 - 1 + uniform)
        return uniform
