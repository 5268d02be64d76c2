"""Every setting, declared once. The form, the flags and `docs/settings.md` are generated from here."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError

from nbkit.errors import Error, suggestion


@dataclass(frozen=True)
class About:
    """What a setting declares beside its type, range and default."""

    group: str
    help: str
    # A run cannot carry on with another value.
    locked: bool = False


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _one_or_many(value: object) -> object:
    return (value,) if isinstance(value, str) else value


Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Location = Annotated[Name, BeforeValidator(_path_as_text)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_one_or_many)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_one_or_many), Field(min_length=1)]
Schedule = Literal[
    "constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial", "piecewise_constant"
]
Weighting = Literal["logit_normal", "uniform", "mode", "sigma_sqrt", "cosmap"]
Precision = Literal["auto", "fp32", "fp16", "bf16"]

BASICS, DATA, ADAPTER, OPTIMIZER, LOSS = "Basics", "Data", "Adapter", "Optimizer", "Loss"
HARDWARE, GALLERY = "Hardware", "Gallery and checkpoints"


def setting(default: Any, group: str, help: str, *, locked: bool = False, **limits: Any) -> Any:
    field = Field(default, **limits)
    field.metadata.append(About(group, help, locked))
    return field


class Config(BaseModel):
    """The settings of one run. `None` leaves a value to nbkit, which suits it to the model."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: Location = setting(..., BASICS, 'A Hugging Face model id, a diffusers folder, or "demo".')
    data: Location = setting(..., BASICS, 'A folder of images, or "demo".')
    output: Location = setting(..., BASICS, "The run folder. A run that is already there carries on.")
    prompt: str | None = setting(None, BASICS, "The caption of every image that has no caption file.")
    steps: int | None = setting(None, BASICS, "Optimizer steps in the whole run.", ge=1)

    resolution: int | None = setting(None, DATA, "The side, in pixels, of a square training image.", ge=16, le=4096)
    crop: Literal["bucket", "center", "random"] = setting(
        "bucket", DATA, "bucket keeps each image's shape; center and random cut a square from it."
    )
    flip: bool = setting(False, DATA, "Mirror images half of the time.")
    shuffle_tags: bool = setting(False, DATA, "Shuffle the comma-separated parts of each caption.")
    keep_tags: int = setting(1, DATA, "How many leading tags, such as the trigger word, stay in place.", ge=0)
    variants: int = setting(4, DATA, "How many random crops and tag orders are cached per image.", ge=1, le=64)

    adapter: Literal["lora"] = setting("lora", ADAPTER, "What is trained.", locked=True)
    rank: int = setting(16, ADAPTER, "The adapter's rank.", locked=True, ge=1, le=1024)
    alpha: float | None = setting(
        None, ADAPTER, "The update is scaled by alpha / rank. Equal to the rank if left out.", locked=True, gt=0
    )
    target_layers: Names | None = setting(
        None, ADAPTER, "Endings of the names of the layers to adapt, as peft takes them.", locked=True
    )

    batch_size: int | None = setting(None, OPTIMIZER, "The most images in one pass through the model.", ge=1)
    accumulation: int = setting(1, OPTIMIZER, "A step learns from this many batches.", ge=1)
    optimizer: Literal["adamw"] = setting("adamw", OPTIMIZER, "The optimizer.", locked=True)
    learning_rate: float | None = setting(None, OPTIMIZER, "The peak learning rate.", gt=0)
    lr_schedule: Schedule = setting("constant", OPTIMIZER, "How the learning rate changes, by diffusers' names.")
    lr_warmup_steps: int = setting(0, OPTIMIZER, "Steps over which the learning rate rises from zero.", ge=0)
    lr_cycles: int = setting(1, OPTIMIZER, "Cycles of cosine_with_restarts.", ge=1)
    lr_power: float = setting(1.0, OPTIMIZER, "The exponent of polynomial.", gt=0)
    lr_rules: str | None = setting(
        None, OPTIMIZER, 'For piecewise_constant: "1:100,0.1" is the full rate for 100 steps, then a tenth.'
    )
    adam_beta1: float = setting(0.9, OPTIMIZER, "Decay of the gradient's running mean.", ge=0, lt=1)
    adam_beta2: float = setting(0.999, OPTIMIZER, "Decay of the gradient's running square.", ge=0, lt=1)
    adam_epsilon: float = setting(1e-8, OPTIMIZER, "Keeps the update's denominator above zero.", gt=0)
    weight_decay: float = setting(0.01, OPTIMIZER, "AdamW's decoupled weight decay.", ge=0)
    max_grad_norm: float = setting(1.0, OPTIMIZER, "Gradients are clipped to this norm; 0 never clips.", ge=0)
    seed: int = setting(0, OPTIMIZER, "Decides all of the run's randomness.", ge=0, lt=2**62)

    min_snr_gamma: float | None = setting(
        None, LOSS, "SD and SDXL: min-SNR loss weighting, usually 5. Off if left out.", gt=0
    )
    noise_offset: float = setting(0.0, LOSS, "Shifts each channel's noise, to learn dark and bright images.", ge=0)
    timestep_weighting: Weighting = setting("logit_normal", LOSS, "FLUX: which noise levels count most.")
    logit_mean: float = setting(0.0, LOSS, "FLUX: the mean of logit_normal. Higher favours less noise.")
    logit_std: float = setting(1.0, LOSS, "FLUX: the spread of logit_normal.", gt=0)
    mode_scale: float = setting(1.29, LOSS, "FLUX: how strongly mode favours the middle.", ge=-1, le=1.75)
    train_guidance: float = setting(1.0, LOSS, "FLUX.1-dev: the guidance value given in training.", ge=0, le=50)

    precision: Precision = setting("auto", HARDWARE, "What the arithmetic runs in.")
    base_weights: Literal["auto", "full"] = setting("auto", HARDWARE, "How frozen weights are stored.")
    gradient_checkpointing: bool | None = setting(
        None, HARDWARE, "Recompute activations in the backward pass: slower, in much less memory."
    )

    sample_prompts: Texts = setting((), GALLERY, "What the gallery draws. The prompt or first caption if left out.")
    sample_every: int | None = setting(
        None, GALLERY, "Steps between galleries; 0 draws only on request. A tenth of the run's time if left out.", ge=0
    )
    sample_steps: int | None = setting(None, GALLERY, "The pipeline's num_inference_steps.", ge=1, le=500)
    sample_guidance: float | None = setting(None, GALLERY, "The pipeline's guidance_scale.", ge=0, le=50)
    checkpoint_every: int | None = setting(
        None, GALLERY, "Steps between checkpoints. Every five minutes if left out.", ge=1
    )

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            # One bad item also fails its whole list; the first complaint about a setting is the useful one.
            problems = {problem["loc"][:1]: problem for problem in reversed(error.errors())}
            raise Error("\n".join(map(_explain, reversed(problems.values())))) from None

    def __setattr__(self, name: str, value: object) -> None:
        raise Error(f"A Config cannot be changed. Make a new one with config.replace({name}=...).")

    def __repr_args__(self) -> Any:
        return self.model_dump(exclude_defaults=True).items()

    def replace(self, **changes: Any) -> "Config":
        """A copy with these settings changed."""
        return Config(**(self.model_dump() | changes))


def _explain(problem: Mapping[str, Any]) -> str:
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return f"There is no setting called {name!r}." + (
            suggestion(name, Config.model_fields) or f" The settings are: {', '.join(Config.model_fields)}."
        )
    if problem["type"] == "missing":
        return f"The setting {name} is required. {about(name).help}"
    return f"{name} cannot be {problem['input']!r}. {problem['msg']}."


def require_config(config: object) -> None:
    if not isinstance(config, Config):
        raise Error(f"A Config is needed here, not a {type(config).__name__}. Give nbkit.Config(...) or form.config.")


def about(name: str) -> About:
    return next(item for item in Config.model_fields[name].metadata if isinstance(item, About))
