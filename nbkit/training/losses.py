"""A step's micro-batches, and the loss of each."""

from collections.abc import Sequence

import torch

from nbkit.data.sampler import Sampler, TrainingItem
from nbkit.errors import Error
from nbkit.families.schedules import Noised
from nbkit.model import Model
from nbkit.objectives.base import Batch
from nbkit.training.batches import BatchLoader
from nbkit.training.data import TrainingData
from nbkit.training.encodings import Encodings

MicroBatch = Sequence[TrainingItem]


class Losses:
    def __init__(self, model: Model, data: TrainingData, encodings: Encodings) -> None:
        self.model, self._data, self._loader = model, data, BatchLoader(model, data, encodings)
        # Prior preservation adds the sampler of its class images.
        self.samplers: list[Sampler] = [data.sampler]

    def micro_batches(self, step: int, share: slice = slice(None)) -> list[MicroBatch]:
        """Those of the step after this many, as large as the memory plan allows. `share` is one process's."""
        batches = [batch for sampler in self.samplers for batch in sampler.batches(step, share)]
        size = self.model.memory.micro_batch_size
        return [batch[first : first + size] for batch in batches for first in range(0, len(batch), size)]

    def prefetch(self, step: int, share: slice) -> None:
        """Have the host prepare that step's first micro-batch while the device is busy."""
        self._loader.prefetch(self.micro_batches(step, share)[:1])

    def batch(self, items: MicroBatch, text_learns: bool = False) -> Batch:
        """With the model ready for it."""
        self.model.load()
        self.model.seed_dropout([item.seed for item in items])
        return self._loader.batch(items, text_learns)

    def of_each(self, items: MicroBatch, text_learns: bool = False) -> torch.Tensor:
        if items[0].preserves:
            return self._preservation(items, text_learns)
        objective = self._data.objective
        losses = objective.losses(self.model, self.batch(items, text_learns), self._data.hparams)
        if losses.shape != (len(items),):
            raise Error(f"The objective {objective.name} must give one loss for each sample, as batch.mean does.")
        return losses

    def _preservation(self, items: MicroBatch, text_learns: bool) -> torch.Tensor:
        """How far the adapter moves the prediction for captions without the trigger. No mask applies."""
        # First, so that no activations are held meanwhile.
        with torch.no_grad(), self.model.at_strength(0):
            _, base = self._predict(self.batch(items))
        noised, adapted = self._predict(self.batch(items, text_learns))
        return noised.weights * (adapted - base).square().mean(dim=(1, 2, 3))

    def _predict(self, batch: Batch) -> tuple[Noised, torch.Tensor]:
        noised = self.model.schedule.add_noise(batch.latents, batch.noise, batch.quantiles)
        return noised, self.model.predict(noised.latents, noised.timesteps, batch.prompts["caption"], batch.extras)

    def __call__(self, items: MicroBatch, text_learns: bool) -> torch.Tensor:
        """A micro-batch's share of its step's loss."""
        return self.of_each(items, text_learns).sum() * (items[0].weight / self._data.sampler.samples_per_step)
