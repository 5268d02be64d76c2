"""The usual objective: the loss that the model was pretrained with, on the user's images."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from nbkit import demo
from nbkit.config.hyperparameters import PRESERVATION, Hyperparameters
from nbkit.objectives.base import Batch, Objective

if TYPE_CHECKING:
    from torch import Tensor

    from nbkit.families.base import Family
    from nbkit.model import Model


class Denoising(Objective):
    name = "denoising"

    def defaults(self, family: Family, length: float) -> Hyperparameters:
        hparams = super().defaults(family, length)
        if self.config.model == demo.NAME:  # Its length suits its few images already.
            return replace(hparams, preservation=demo.PRESERVATION)
        return replace(hparams, steps=round(hparams.steps * length), preservation=PRESERVATION)

    def losses(self, model: Model, batch: Batch, hparams: Hyperparameters) -> Tensor:
        noised = model.schedule.add_noise(batch.latents, batch.noise, batch.quantiles)
        prediction = model.predict(noised.latents, noised.timesteps, batch.prompts["caption"], batch.extras)
        return noised.weights * batch.mean((prediction - noised.target).square())
