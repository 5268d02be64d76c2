"""What is measured of a step without a picture: the validation loss, and what becomes of prompts that no image has.

At the noisiest timesteps a model's estimate of the image is its idea of the prompt. For a training image, the base
model's estimate and the image itself are the two ends of a scale, and the adapted model's estimate lies between them.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import torch

from nbkit.data.sampler import TrainingItem
from nbkit.events import tracked
from nbkit.seeds import digest
from nbkit.storage import migrations
from nbkit.storage.samples import Measures
from nbkit.training.data import TrainingData
from nbkit.training.losses import Losses

# As shares of the noisiest timestep. Each prompt is tried at each.
NOISE_LEVELS = (1.0, 0.9)
MOST_PROMPTS = 3


class Signals:
    def __init__(self, data: TrainingData, losses: Losses, validation_sets: Collection[str]) -> None:
        """`validation_sets` are those of the run so far."""
        self._data, self._losses = data, losses
        # The base model's estimates, which never change.
        self._of_base: dict[tuple[TrainingItem, float], torch.Tensor] = {}
        self._set_name = self._validation_set(validation_sets)
        # The forward passes of one measurement.
        self.passes = len(data.validation) + len(NOISE_LEVELS) * sum(len(each[:MOST_PROMPTS]) for each in data.probes)

    def measure(self, step: int) -> Measures:
        """Of the model as it is now."""
        return Measures(
            step=step,
            validation_loss=self._loss(),
            drift=self._drift(),
            obedience=self._obedience(),
            held_out=self._data.held_out,
            validation_set=self._set_name,
        )

    def _validation_set(self, so_far: Collection[str]) -> str:
        """A name for what the validation loss measures, since a resumed run may change that."""
        config, of_loss = self._data.config, ["noise_offset", *self._losses.model.schedule.settings]
        items = [(each.seed, each.caption, repr(each.crop)) for each in self._data.validation]
        if (earlier := migrations.earlier_validation_set(items, config, of_loss)) in so_far:
            return earlier
        names = {*of_loss, "masks", "unmasked_weight", "training_adapter"}
        if config.unmasked_weight == 0 and "auto" not in (config.masks, *(each.masks for each in config.concepts)):
            names.remove("unmasked_weight")  # It is the same as leaving it out.
        return digest(items, config.model_dump(include=names, exclude_defaults=True))[:8]

    @torch.no_grad()
    def _loss(self) -> float | None:
        if not (items := self._data.validation):
            return None
        losses = [self._losses.of_each([item]) for item in tracked("Measuring the validation loss", items)]
        loss = torch.cat(losses).mean().item()
        return loss if math.isfinite(loss) else None

    def _drift(self) -> float | None:
        """How far prompts without the trigger have moved: 0 is not at all, and 1 is as far as the training images."""
        if not (scales := self._scales(self._data.probes.without_trigger)):
            return None
        base, adapted = scales
        return ((adapted - base).norm() / base.norm()).item()

    def _obedience(self) -> float | None:
        """How much a new setting in the prompt still matters: 1 is as for the base model, and 0 is not at all."""
        if not (scales := self._scales(self._data.probes.new_settings)):
            return None
        base, adapted = scales
        return (adapted @ base / (base @ base)).item()

    def _scales(self, prompts: list[str]) -> tuple[torch.Tensor, torch.Tensor] | None:
        """From the training images to the base model's estimates, and to the adapted model's."""
        model, examples, pairs = self._losses.model, self._data.validation, []
        tries = [(prompt, level) for prompt in prompts[:MOST_PROMPTS] for level in NOISE_LEVELS]
        for number, (prompt, level) in enumerate(tries):
            item = replace(examples[number * len(examples) // len(tries)], caption=prompt)
            if (item, level) not in self._of_base:
                with model.at_strength(0):
                    self._of_base[item, level] = self._error(item, level)
            pairs.append(torch.stack([self._of_base[item, level], self._error(item, level)]))
        if not pairs or not (both := torch.cat(pairs, dim=1)).isfinite().all():
            return None
        return both[0], both[1]

    @torch.no_grad()
    def _error(self, item: TrainingItem, level: float) -> torch.Tensor:
        model, batch = self._losses.model, self._losses.batch([item])
        timesteps = model.schedule.timesteps_at(torch.full_like(batch.quantiles, level))
        noisy = model.schedule.mix(batch.latents, batch.noise, timesteps)
        output = model.predict(noisy, timesteps, batch.prompts["caption"], batch.extras)
        return (model.schedule.unmix(output, noisy, timesteps)[0] - batch.latents).flatten().cpu()
