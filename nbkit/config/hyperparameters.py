"""The defaults that depend on the model, and the presets of the setting `goal`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from nbkit.config.schema import MOST_STEPS, Config, in_effect
from nbkit.errors import Error

# On every fifth step, it gives output preservation the same weight overall as the images, as DreamBooth does its prior.
PRESERVATION = 5.0
# The rate of Adafactor's relative step, until 1 / √step falls below it.
RELATIVE_RATE = 0.01
# A family's default steps are for one subject in the usual number of images.
USUAL_IMAGES, MOST_IMAGES_COUNTED, MOST_SUBJECTS_COUNTED = 10, 40, 4
# The defaults that decide what a run learns, and those that make its galleries comparable.
_KEPT = ("steps", "batch_size", "learning_rate", "target_layers", "preservation", "variants")
_KEPT_PROMPTING = ("quality_tags", "usual_negative_prompt")


@dataclass(frozen=True)
class Goal:
    # Multiplies the family's default number of steps.
    steps: float
    # Scenes unlikely to be in the training images, to show whether the model still follows a prompt.
    new_settings: tuple[str, ...]
    # To show whether the rest of the model is as it was. It gets the trigger's class, or else `stand_in`.
    without_trigger: str
    stand_in: str
    # For a model that knows no classes: the captions that output preservation holds in place of the trigger's class.
    preserved: tuple[str, ...] = ()


GOALS = {
    "subject": Goal(
        1, ("a photo of {} on a beach", "an oil painting of {} in the snow"), "a photo of {} in a park", "a dog"
    ),
    "character": Goal(
        1,
        ("a close-up portrait of {}, smiling", "{} riding a bicycle through a city"),
        "{} sitting in a cafe",
        "a person",
    ),
    "style": Goal(
        2, ("{}, a lighthouse on a cliff", "{}, an old man reading in a kitchen"), "a lighthouse on a cliff", ""
    ),
}


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """A model family's defaults. `overridden_by` gives the values that a run uses."""

    resolution: int
    target_layers: tuple[str, ...]
    sample_steps: int
    sample_guidance: float
    steps: int = 800
    batch_size: int = 1
    learning_rate: float = 1e-4  # for an adapter trained with AdamW
    lcm_guidance_min: float = 4.0
    lcm_guidance_max: float = 16.0
    sample_every: int | None = None
    preservation: float = 0.0
    variants: int | None = None
    # The rest are no settings. This one applies if `training_adapter` is left out.
    usual_training_adapter: str | None = None
    # The default gallery has these, and one of the user's own prompts does not.
    quality_tags: str | None = None
    usual_negative_prompt: str | None = None

    def at_batch_size(self, size: int, config: Config) -> "Hyperparameters":
        """For a run that sees the same images in larger steps. A higher rate won nothing in benchmarks/quality."""
        if config.batch_size:
            return self
        return replace(self, batch_size=size, steps=max(1, self.steps * self.batch_size // size))

    def overridden_by(self, config: Config, images: int) -> "Hyperparameters":
        """`images` is the number of training images, repeats included."""
        usual_rate = self.learning_rate / 10 if config.is_full_fine_tune else self.learning_rate
        if in_effect(config, "adafactor_relative_step"):
            usual_rate = RELATIVE_RATE
        hparams = replace(self, learning_rate=1.0 if config.optimizer == "prodigy" else usual_rate)
        # With prior preservation, diffusers' scripts also count an epoch by the larger set.
        samples = max(images, config.class_images if config.class_prompt else 0)
        samples *= len(resolutions_of(config, self.resolution))
        epoch = math.ceil(samples / ((config.batch_size or self.batch_size) * config.accumulation))
        if config.epochs and not config.steps:
            if config.epochs * epoch > MOST_STEPS:
                raise Error(
                    f"{config.epochs:,} epochs of {epoch:,} steps are more than the {MOST_STEPS:,} steps that a run "
                    "can have. Lower epochs or repeats."
                )
            hparams = replace(hparams, steps=config.epochs * epoch)
        if config.sample_epochs:
            hparams = replace(hparams, sample_every=config.sample_epochs * epoch)
        given = {field.name: getattr(config, field.name, None) for field in fields(self)}
        if in_effect(config, "sample_model"):
            # They are the sibling's, and this model still generates the class images.
            given |= {"sample_steps": None, "sample_guidance": None}
        if isinstance(config.resolution, tuple):
            given["resolution"] = max(config.resolution)
        return replace(hparams, **{name: value for name, value in given.items() if value is not None})


def length_factor(images: int, subjects: int) -> float:
    """A few images are memorised sooner than many are learned, and each subject needs steps of its own."""
    subjects = min(max(1, subjects), MOST_SUBJECTS_COUNTED)
    return subjects * math.sqrt(min(images / subjects, MOST_IMAGES_COUNTED) / USUAL_IMAGES)


def started_defaults(
    config: Config, given: Mapping[str, Any], used: Mapping[str, Any], is_distilled: bool
) -> dict[str, Any]:
    """The defaults that a run began with, which it keeps when nbkit's change or when images are added.

    `given` has the settings that it was last given, and `used` those with every default filled in.
    """
    names = {*_KEPT, *_KEPT_PROMPTING} - {*given, *config.model_dump(exclude_defaults=True)}
    # A file that was taken for its sibling may have been corrected since.
    if "usual_training_adapter" in used and used.get("is_distilled", is_distilled) == is_distilled:
        names.add("usual_training_adapter")
    if config.epochs or given.get("epochs") or config.goal != given.get("goal"):
        names -= {"steps"}
    return {name: tuple(used[name]) if isinstance(used[name], list) else used[name] for name in names}


def resolutions_of(config: Config, only: int) -> list[int]:
    """Those that a run trains at, largest first. `only` is the one to use unless `resolution` is a list."""
    return sorted(set(config.resolution), reverse=True) if isinstance(config.resolution, tuple) else [only]
