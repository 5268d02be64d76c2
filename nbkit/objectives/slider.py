"""A slider between two prompts, from no images (after Gandikota et al., 2023).

The base model generates its own noisy latents. On those, the adapter at strength 1 learns to add the difference between
the base model's predictions for the two prompts, and at strength -1 to subtract it.
"""

from __future__ import annotations

import re
from dataclasses import replace
from difflib import SequenceMatcher
from typing import TYPE_CHECKING

from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.objectives.base import Batch, Objective

if TYPE_CHECKING:
    from torch import Tensor

    from nbkit.families.base import Family
    from nbkit.families.text import Prompt, Prompter
    from nbkit.model import Model

# The sampler's steps from pure noise to a sample's timestep.
ROLLOUT_STEPS = 3
# The share of the difference that a strength of 1 adds. The prompt in between lies half of it from each end.
REACH = 0.5
# The timesteps that are trained, as shares of the noisiest. A prompt changes little below them.
LEAST_NOISE = 0.4


class Slider(Objective):
    name, title = "slider", "slider LoRA"
    learns_subject = needs_images = uses_add_noise = False
    predictions_with_gradients = 2
    sample_strengths = (-1.0, -0.5, 0.0, 0.5, 1.0)
    usage_in_diffusers = "pipeline.set_adapters(pipeline.get_active_adapters(), strength), from -1 to 1"
    usage_elsewhere = "any strength from -1 to 1"

    @classmethod
    def is_chosen(cls, config: Config) -> bool:
        return bool(config.slider)

    @property
    def own_caption(self) -> str:
        """The words that the two prompts share, or else the first prompt."""
        first, second = self.config.slider or ("", "")
        low, high = (re.findall(r"\s*(?:\w+|\S)", f" {prompt}") for prompt in (first, second))
        low_keys, high_keys = ([word.strip().lower() for word in words] for words in (low, high))
        blocks = SequenceMatcher(None, low_keys, high_keys, autojunk=False).get_matching_blocks()
        shared = "".join(word for start, _, size in blocks for word in low[start : start + size])
        return re.sub(",+", ",", shared).strip(" ,.") or first

    def defaults(self, family: Family, length: float) -> Hyperparameters:
        """A step costs about five of the usual ones, and its target has no noise in it."""
        usual = family.defaults()
        return replace(usual, steps=usual.steps // 4)

    def prompts(self, prompter: Prompter) -> dict[str, Prompt]:
        return dict(zip(("low", "high"), map(prompter.caption, self.config.slider or ()), strict=True))

    def losses(self, model: Model, batch: Batch, hparams: Hyperparameters) -> Tensor:
        import torch

        schedule = model.schedule

        def predict(noisy: Tensor, timesteps: Tensor, prompt: str = "caption", strength: float = 0) -> Tensor:
            with model.at_strength(strength):
                return model.predict(noisy, timesteps, batch.prompts[prompt], batch.extras)

        descent = (1 - LEAST_NOISE) * batch.quantiles / ROLLOUT_STEPS
        noisy, timesteps = batch.noise, schedule.timesteps_at(torch.ones_like(descent))
        with torch.no_grad():
            for step in range(1, ROLLOUT_STEPS + 1):
                image, noise = schedule.unmix(predict(noisy, timesteps), noisy, timesteps)
                timesteps = schedule.timesteps_at(1 - step * descent)
                noisy = schedule.mix(image, noise, timesteps)
            low, middle, high = (predict(noisy, timesteps, prompt) for prompt in ("low", "caption", "high"))
        errors = (predict(noisy, timesteps, strength=end) - middle - end * REACH * (high - low) for end in (-1, 1))
        return batch.mean(sum(error.square() for error in errors) / 2)  # type: ignore[arg-type]
