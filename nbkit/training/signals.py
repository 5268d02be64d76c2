"""What an adapter does to prompts that it was not trained on, from a few forward passes and no held-out image.

At the noisiest timesteps a model's estimate of the image is its idea of the prompt. For a training image, the base
model's estimate and the image itself are the two ends of a scale, and the adapted model's estimate lies between them.
"""

from dataclasses import replace

import torch

from nbkit.data.sampler import TrainingItem
from nbkit.training.data import TrainingData
from nbkit.training.losses import Losses

# As shares of the noisiest timestep. Each prompt is tried at each.
NOISE_LEVELS = (1.0, 0.9)
MOST_PROMPTS = 3


class Signals:
    def __init__(self, data: TrainingData, losses: Losses) -> None:
        self._data, self._losses = data, losses
        # The base model's estimates, which never change.
        self._of_base: dict[tuple[TrainingItem, float], torch.Tensor] = {}

    def drift(self) -> float | None:
        """How far prompts without the trigger have moved: 0 is not at all, and 1 is as far as the training images."""
        if not (scales := self._scales(self._data.probes.without_trigger)):
            return None
        base, adapted = scales
        return ((adapted - base).norm() / base.norm()).item()

    def obedience(self) -> float | None:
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
