"""What an objective declares: its loss, the prompts and the memory that this needs, its defaults and its sampling."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from nbkit import demo
from nbkit.config import Config
from nbkit.config.hyperparameters import GOALS, Goal, Hyperparameters, resolutions_of
from nbkit.config.schema import about, has_references, in_effect
from nbkit.errors import Error

if TYPE_CHECKING:
    from torch import Tensor

    from nbkit.families.base import Family
    from nbkit.families.text import Prompt, Prompter
    from nbkit.model import Model


@dataclass(frozen=True)
class Batch:
    """One micro-batch, on the device."""

    # The clean images' latents, and standard normal noise of the same shape.
    latents: Tensor
    noise: Tensor
    # Uniform in [0, 1), one for each sample. The noise schedule turns it into a timestep.
    quantiles: Tensor
    # A second such number, for whatever else an objective picks at random.
    spare_quantiles: Tensor
    # The embeddings of each sample's "caption", and of the objective's own `prompts`.
    prompts: dict[str, dict[str, Tensor]]
    # See `Family.predict`.
    extras: dict[str, Tensor]
    # The weight of the loss at each latent, if a sample has a mask.
    loss_weights: Tensor | None

    def mean(self, errors: Tensor) -> Tensor:
        """Each sample's, under its mask."""
        return (errors if self.loss_weights is None else errors * self.loss_weights).mean(dim=(1, 2, 3))


class Objective(ABC):
    # For one from outside nbkit, the value of the setting `objective`.
    name: ClassVar[str]
    # What its export is called, unless that is simply the adapter's title.
    title: ClassVar[str | None] = None
    # Without a subject there are no trigger words, no goal and no validation loss.
    learns_subject: ClassVar[bool] = True
    # Without images, a batch has the latents of a blank one.
    needs_images: ClassVar[bool] = True
    # Whether `losses` calls `add_noise`, and so follows the noise schedule's settings.
    uses_add_noise: ClassVar[bool] = True
    # How many calls of `model.predict` in one loss need gradients. The memory forecast counts the activations of each.
    predictions_with_gradients: ClassVar[int] = 1
    # The diffusers scheduler that samples the result, if not the model's own.
    scheduler: ClassVar[str | None] = None
    # The strengths at which the gallery shows each prompt.
    sample_strengths: ClassVar[tuple[float, ...]] = (1.0,)
    # How to sample the result in diffusers and in other tools, to follow the words "Use it with".
    usage_in_diffusers: ClassVar[str | None] = None
    usage_elsewhere: ClassVar[str | None] = None

    def __init__(self, config: Config) -> None:
        self.config = config

    @classmethod
    def is_chosen(cls, config: Config) -> bool:
        """Whether these settings ask for it."""
        return config.objective == cls.name

    @abstractmethod
    def losses(self, model: Model, batch: Batch, hparams: Hyperparameters) -> Tensor:
        """One for each sample, in fp32. `denoising.py` shows the usual calls: add noise, predict and compare."""

    @property
    def own_caption(self) -> str:
        """That of its batches, if it needs no images."""
        return ""

    def prompts(self, prompter: Prompter) -> dict[str, Prompt]:
        """Those that it needs beside the caption, by name, as in `{"other": prompter.caption("a room")}`.

        They are encoded once, and every batch has them.
        """
        return {}

    def defaults(self, family: Family, length: float) -> Hyperparameters:
        """`length` is the images' `length_factor`. Raises if it cannot train this family."""
        hparams = family.defaults()
        if goal := self.goal:
            hparams = replace(hparams, steps=round(hparams.steps * goal.steps))
            # A resumed run refuses other layers, so a full fine-tune, which uses none, must not change them.
            if not self.config.is_full_fine_tune:
                hparams = replace(hparams, target_layers=hparams.target_layers + family.feed_forward)
        if self.config.is_full_fine_tune and self.config.model == demo.NAME:
            hparams = replace(hparams, **demo.FINE_TUNE_DEFAULTS)
        return hparams

    # The rest follows from the above.

    @property
    def goal(self) -> Goal | None:
        """The run's preset, if it learns a subject. The demo model knows too few words for the usual ones."""
        if not self.learns_subject:
            return None
        return Goal(**demo.GOAL) if self.config.model == demo.NAME else GOALS[self.config.goal or "subject"]

    def hyperparameters(
        self, family: Family, length: float = 1, epoch: int = 1, gpus: int = 1, kept: Mapping[str, Any] | None = None
    ) -> Hyperparameters:
        """What a run uses: the defaults, overridden by the settings. `epoch` counts the images with their repeats.

        `kept` are the defaults that a started run began with. A new one gets a batch for each of its `gpus`.
        """
        config, usual = self.config, self.defaults(family, length)
        size = usual.batch_size * (gpus if kept is None and config.accumulation == 1 else 1)
        hparams = usual.at_batch_size((kept or {}).get("batch_size", size), config).overridden_by(config, epoch)
        if not about("preservation").when(config):
            hparams = replace(hparams, preservation=0.0)
        if config.timestep_range and not self.uses_add_noise:
            raise Error(f"The {self.name} objective picks its own timesteps. Leave timestep_range out.")
        if has_references(config) and not family.facts.takes_references:
            raise Error(f"references is for models that learn edits, and {family.title} does not. Leave it out.")
        if in_effect(config, "adapt_convolutions"):
            if not family.convolutions:
                raise Error(f"{family.title} has no convolutions to adapt. Turn adapt_convolutions off.")
            hparams = replace(hparams, target_layers=hparams.target_layers + family.convolutions)
        for side in resolutions_of(config, hparams.resolution):
            if extra := side % (multiple := family.size_multiple):
                nearest = max(multiple, side - extra)
                raise Error(f"resolution must be a multiple of {multiple} for this model. For {side}, try {nearest}.")
        hparams = replace(hparams, usual_training_adapter=family.usual_training_adapter())
        if prompting := family.facts.prompting_of(family.known, family.source.short_name):
            hparams = replace(hparams, quality_tags=prompting.quality_tags, usual_negative_prompt=prompting.negative)
        return replace(hparams, **kept or {})
