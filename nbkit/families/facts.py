"""What is known of a model family before any of its code is loaded. Nothing here imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from nbkit.config.hyperparameters import Hyperparameters
from nbkit.families.other_trainers import OtherTrainers

NON_COMMERCIAL = "forbids commercial use"


@dataclass(frozen=True)
class Prompting:
    """How a model's makers say to prompt it. Without this it draws badly, and a good LoRA looks like a bad one."""

    quality_tags: str
    negative: str | None = None


@dataclass(frozen=True, kw_only=True)
class Siblings:
    """What tells a base model's single file from its distilled sibling's, which has the same layers."""

    # Patterns for their whole published names, Civitai's included: in lower-case letters and digits, less any format.
    base: str
    distilled: str
    # Whether a published file is distilled, by its SHA-256.
    hashes: Mapping[str, bool] = field(default_factory=dict)
    # A pattern for the file names that counted as distilled before runs recorded that.
    once_distilled: str | None = None


@dataclass(frozen=True)
class KnownModel:
    """An entry of the form's menu, with what a user should know of the model before it is downloaded."""

    title: str
    model: str
    # One line: what it is good for, and what it needs.
    summary: str
    # Its licence, if that restricts use.
    licence: str | None = None
    is_gated: bool = False
    # Its distilled sibling, which takes the same LoRAs and samples in a few steps.
    distilled: str | None = None
    # The settings that choosing it in the form brings.
    settings: Mapping[str, object] = field(default_factory=dict)
    # For a model whose own configs cannot be relied on to say so. It also has zero terminal SNR.
    predicts_velocity: bool = False
    # A single file with the same weights as its denoiser's folder, if that is much smaller.
    smaller_file: str | None = None
    prompting: Prompting | None = None
    # A lower-case part of the names of its descendants, which are prompted alike.
    descendants: str | None = None

    @property
    def terms(self) -> str:
        licence = f"Its licence {self.licence}: read it on the model's page." if self.licence else ""
        gate = " It is gated: accept its terms on Hugging Face, and give a token." if self.is_gated else ""
        return (licence + gate).strip()


@dataclass(frozen=True, kw_only=True, eq=False)
class Facts:
    # Its name in messages.
    title: str
    # The pipeline that model_index.json names, by which a model is recognised.
    pipeline_name: str
    distilled_pipeline_name: str | None = None
    # Its subclass of `Family`, as "module:name".
    code: str
    # Its classes that Colab's diffusers lacks, each with its module, in the order in which they can be imported.
    newer_classes: Mapping[str, str] = field(default_factory=dict)
    defaults: Hyperparameters
    # The defaults that differ for a model that is distilled to a few steps.
    distilled_defaults: Mapping[str, Any] = field(default_factory=dict)
    # None if a file's layers show whether it is distilled.
    siblings: Siblings | None = None
    # A published LoRA that undoes that distillation while the model trains.
    training_adapter: str | None = None
    # The entries of the denoiser's config that it was made for. People add blocks to a model, and prune them.
    training_adapter_fits: Mapping[str, int] = field(default_factory=dict)
    # The defaults of runs that began before these were recorded, where they are not today's.
    earlier_defaults: Mapping[str, Any] = field(default_factory=dict)
    # The default of the setting `timestep_shift`. None keeps the scheduler's own table.
    timestep_shift: float | None = None
    # Whether it was pretrained by flow matching, and not as a diffusion.
    is_flow: bool = True
    # Whether it learns edits: `predict` and the pipeline then take the image that an edit starts from.
    takes_references: bool = False
    # Whether its VAE takes RGBA. The others see a transparent image on white.
    learns_transparency: bool = False
    # For those of its models that have none of their own.
    prompting: Prompting | None = None
    # The programs, beside ComfyUI and the first Forge, that were found to take the kohya file of its default LoRA.
    kohya_readers: tuple[str, ...] = ()
    # Its entries in the form's menu.
    models: tuple[KnownModel, ...] = ()
    # Patterns for lower-case parts of its models' names, by which the form guesses the family without opening a model.
    name_hints: tuple[str, ...] = ()
    # What they call it, and how they train it. Without this, none of their commands or configs is read for it.
    other_trainers: OtherTrainers = field(default_factory=OtherTrainers)
    # The names of its tiny models, and the function that makes the pipeline of one, as "module:name".
    tiny_models: tuple[str, ...] = ()
    tiny_code: str = ""

    def has_pipeline(self, name: object) -> bool:
        return bool(name) and name in (self.pipeline_name, self.distilled_pipeline_name)

    def prompting_of(self, known: KnownModel | None, name: str) -> Prompting | None:
        """The last hint in a name counts, because a file from Civitai has its page's base model at the end."""
        name = name.lower()
        hinted = {name.rfind(hint): each for each in self.models if (hint := each.descendants) and hint in name}
        if known and known.prompting:
            return known.prompting
        return hinted[max(hinted)].prompting if hinted else self.prompting


def load(code: str) -> Any:
    """Imports a family's `code` or `tiny_code`, and with it torch."""
    import_module("nbkit.workarounds")  # before any of diffusers' models
    return resolve_name(code)
