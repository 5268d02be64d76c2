"""The settings whose defaults depend on the model."""

import math
from dataclasses import dataclass, fields, replace

from nbkit.config.schema import Config


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A family states its defaults as a recipe; `overridden_by` gives the values that a run uses."""

    resolution: int
    target_layers: tuple[str, ...]
    sample_steps: int
    sample_guidance: float
    steps: int = 800
    batch_size: int = 1
    learning_rate: float = 1e-4  # of an adapter under AdamW
    lcm_guidance_min: float = 4.0
    lcm_guidance_max: float = 16.0
    sample_every: int | None = None

    def overridden_by(self, config: Config, images: int) -> "Recipe":
        """`images` counts each with its repeats."""
        usual_rate = self.learning_rate / 10 if config.adapter == "none" else self.learning_rate
        recipe = replace(self, learning_rate=1.0 if config.optimizer == "prodigy" else usual_rate)
        # With prior preservation, diffusers' scripts also count an epoch by the larger set.
        samples = max(images, config.class_images if config.class_prompt else 0)
        epoch = math.ceil(samples / ((config.batch_size or self.batch_size) * config.accumulation))
        if config.epochs:
            recipe = replace(recipe, steps=config.epochs * epoch)
        if config.sample_epochs:
            recipe = replace(recipe, sample_every=config.sample_epochs * epoch)
        given = {field.name: getattr(config, field.name) for field in fields(self)}
        return replace(recipe, **{name: value for name, value in given.items() if value is not None})
