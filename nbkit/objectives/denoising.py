"""The usual objective: the loss that the model was pretrained with, on the user's images."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbkit.config.hyperparameters import Hyperparameters
from nbkit.objectives.base import Batch, Objective

if TYPE_CHECKING:
    from torch import Tensor

    from nbkit.model import Model


class Denoising(Objective):
    name = "denoising"

    def losses(self, model: Model, batch: Batch, hparams: Hyperparameters) -> Tensor:
        noised = model.schedule.add_noise(batch.latents, batch.noise, batch.quantiles)
        prediction = model.predict(noised.latents, noised.timesteps, batch.prompts["caption"], batch.extras)
        return noised.weights * batch.mean((prediction - noised.target).square())
