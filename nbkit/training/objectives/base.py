"""What an objective is: it turns a batch into one loss for each sample, with all of its arithmetic in fp32."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

import torch
from diffusers import DDPMScheduler

from nbkit.config import Config
from nbkit.config.recipe import Recipe
from nbkit.training.batches import Batch


class Model(Protocol):
    def predict(self, batch: Batch, noisy: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
        """The denoiser's output."""

    def teach(self, batch: Batch, noisy: torch.Tensor, timesteps: torch.Tensor, guidance: torch.Tensor) -> torch.Tensor:
        """Its output without the adapter, under classifier-free guidance."""


class Objective(Protocol):
    # The settings that only this objective reads.
    settings: ClassVar[tuple[str, ...]]

    def __init__(
        self, scheduler_config: Mapping[str, Any], config: Config, recipe: Recipe, device: torch.device
    ) -> None: ...

    def losses(self, batch: Batch, model: Model) -> torch.Tensor: ...


def diffusion_of(scheduler_config: Mapping[str, Any], device: torch.device) -> tuple[torch.Tensor, bool]:
    """The signal's power at each timestep, and whether the model predicts velocity in place of noise."""
    scheduler = DDPMScheduler.from_config(scheduler_config)
    return scheduler.alphas_cumprod.to(device), scheduler.config.prediction_type == "v_prediction"


def positions_in(fractions: torch.Tensor, count: int) -> torch.Tensor:
    return (fractions * count).long().clamp(0, count - 1)


def per_sample(values: torch.Tensor) -> torch.Tensor:
    return values.view(-1, 1, 1, 1)


def squared_error(prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (prediction - target).square().mean(dim=(1, 2, 3))
