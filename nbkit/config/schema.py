"""Every setting, declared once. The form, the flags and `docs/settings.md` are generated from here."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import PydanticKnownError

from nbkit import demo
from nbkit.config import validation
from nbkit.config.privacy import without_secrets
from nbkit.config.toml import parse_toml
from nbkit.config.validation import MOST_IMAGES_A_STEP
from nbkit.errors import Error, label, listed
from nbkit.events import warning

# The values of the setting `adapter`. An adapter defined outside the package appends its name.
ADAPTER_NAMES = ["lora", "dora", "lokr", "loha", "none"]
# The values of the setting `objective`. nbkit's own objectives are chosen by settings of their own, such as `lcm`.
OBJECTIVE_NAMES: set[str] = set()

# The `data` of a run that needs no images.
NO_DATA = "none"
# The values of `masks` that are no folder.
MASK_KEYWORDS = ("alpha", "auto", "none")
MOST_STEPS, MOST_CLASS_IMAGES = 10_000_000, 100_000
# Two ways to say one thing. If both are set, the first counts.
RIVALS = (("steps", "epochs"), ("sample_every", "sample_epochs"))

Policy = Literal["applies", "refused", "ignored"]
Kind = Literal["UNets", "Flow models"]


@dataclass(frozen=True)
class About:
    """What a setting declares beside its type, range and default."""

    group: str
    help: str
    # What happens if the value is changed when a run is resumed.
    on_resume: Policy
    # Whether it has any effect, given the whole Config.
    when: Callable[[Any], bool]
    # The kind of model that it is limited to, or None for all.
    only: Kind | None


def setting(
    default: Any,
    group: str,
    help: str,
    *,
    on_resume: Policy = "applies",
    when: Callable[[Any], bool] = lambda _: True,
    only: Kind | None = None,
    **options: Any,
) -> Any:
    field = Field(default, **options)
    field.metadata.append(About(group, f"{only}: {help}" if only else help, on_resume, when, only))
    return field


def _path_as_text(value: object) -> object:
    if isinstance(value, str) and "\0" in value:
        raise ValueError("write it without the NUL character, which no path has")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _known_adapter(value: object) -> object:
    if value not in ADAPTER_NAMES:
        raise PydanticKnownError("literal_error", {"expected": listed(map(repr, ADAPTER_NAMES), "or")})
    return value


def _known_objective(name: str) -> str:
    if name not in OBJECTIVE_NAMES:
        raise ValueError("write the name of an objective that this process has registered, or leave it out")
    return name


def _two_prompts(prompts: tuple[str, ...]) -> tuple[str, ...]:
    if len(prompts) != 2 or prompts[0].lower().split() == prompts[1].lower().split():
        raise ValueError(
            'write two prompts that differ, each as one item, such as "a small circle" and "a large circle"'
        )
    return prompts


def _numbers(value: object) -> list[str]:
    """Such as "0.1, 0.9", "(0.1, 0.9)" or "0.1-0.9", whole or in the pieces that a shell makes of it."""
    text = " ".join(map(str, value if isinstance(value, list | tuple) else [value]))
    return re.sub(r"[,;()\[\]]|\bto\b|(?<=\d) ?[-\u2013]", " ", text).split()


def _rising_pair(shares: tuple[float, ...]) -> tuple[float, ...]:
    if len(shares) != 2 or not 0 <= shares[0] < shares[1] <= 1:
        more = ". Divide another trainer's timesteps by 1000" if max(shares, default=0) > 1 else ""
        raise ValueError(f"write two numbers from 0 to 1, the lower first, such as 0.1 and 0.9{more}")
    return shares


def _list_adapters(schema: dict[str, Any]) -> None:
    schema["enum"] = list(ADAPTER_NAMES)


def _unwrap_single(value: object) -> object:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _table(value: object) -> object:
    """The form and the flags give a table as text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_toml(f"table = {{{value.strip().removeprefix('{').removesuffix('}')}}}", "It")["table"]
    except Error:
        raise ValueError('write it as in data = "toys", trigger = "sks toy", repeats = 2') from None


OneOrMany = BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Location = Annotated[Name, BeforeValidator(_path_as_text), AfterValidator(without_secrets)]
Locations = Annotated[Location | Annotated[tuple[Location, ...], Field(min_length=1)], BeforeValidator(_unwrap_single)]
Count = Annotated[int, Field(ge=1, le=10_000)]
Counts = Annotated[Count | Annotated[tuple[Count, ...], Field(min_length=1)], BeforeValidator(_unwrap_single)]
Side = Annotated[int, Field(ge=16, le=4096)]
Sides = Annotated[Side | Annotated[tuple[Side, ...], Field(min_length=1)], BeforeValidator(_unwrap_single)]
Share = Annotated[float, Field(ge=0, le=1)]
Span = Annotated[tuple[float, ...], BeforeValidator(_numbers), AfterValidator(_rising_pair)]
CaptionLines = Literal["join", "random"]
Texts = Annotated[tuple[str, ...], OneOrMany]
Words = Annotated[tuple[Name, ...], OneOrMany]
Names = Annotated[Words, Field(min_length=1)]
Ends = Annotated[Words, AfterValidator(_two_prompts)]
ObjectiveName = Annotated[Name, AfterValidator(_known_objective)]
AdapterName = Annotated[str, BeforeValidator(_known_adapter)]
Schedule = Literal[
    "constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial", "piecewise_constant"
]
Weighting = Literal["logit_normal", "uniform", "mode", "sigma_sqrt", "cosmap"]
SamplerName = Literal["euler", "euler_a", "ddim", "dpmpp_2m", "dpmpp_2m_karras", "unipc"]
Precision = Literal["auto", "fp32", "fp16", "bf16"]
Trackers = Annotated[tuple[Literal["tensorboard", "wandb"], ...], OneOrMany]


class Concept(BaseModel):
    """One source of `data`, and the settings that differ for it. None is the run's own value."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    data: Location
    repeats: Count | None = None
    prompt: str | None = None
    trigger: Name | None = None
    add_trigger: bool | None = None
    shuffle_tags: bool | None = None
    keep_tags: Annotated[int, Field(ge=0)] | None = None
    caption_dropout: Share | None = None
    tag_dropout: Share | None = None
    caption_lines: CaptionLines | None = None
    wildcards: bool | None = None
    flip: bool | None = None
    masks: Location | None = None
    references: Locations | None = None
    class_prompt: Name | None = None
    class_data: Location | None = None
    class_images: Annotated[int, Field(ge=1, le=MOST_CLASS_IMAGES)] | None = None


Concepts = Annotated[tuple[Annotated[Concept, BeforeValidator(_table)], ...], OneOrMany]

BASICS, DATA, CAPTIONS, MODEL, ADAPTER = "Basics", "Images", "Captions", "Base model", "Adapter"
TEXT, PRIOR = "Text encoders", "Prior preservation"
OPTIMIZER, PRODIGY, LOSS, LCM = "Optimizer", "Prodigy", "Loss", "LCM distillation"
HARDWARE, GALLERY, CHECKPOINTS = "Hardware", "Gallery and trackers", "Checkpoints"
UNET: Kind = "UNets"
FLOW: Kind = "Flow models"


def _adapts(config: "Config") -> bool:
    return not config.is_full_fine_tune


def _learns_text(config: "Config") -> bool:
    return config.train_text_encoder or bool(config.placeholders)


def _keeps_prior(config: "Config") -> bool:
    of_concepts = any(each.class_prompt or each.class_data for each in config.concepts)
    return config.class_prompt is not None or of_concepts


def _learns_images(config: "Config") -> bool:
    return not (config.lcm or config.slider)


def _is_prodigy(config: "Config") -> bool:
    return config.optimizer == "prodigy"


def _is_plain_prodigy(config: "Config") -> bool:
    return _is_prodigy(config) and not config.d_adaptation


def _distils(config: "Config") -> bool:
    return config.lcm


def _follows(schedule: Schedule) -> Callable[["Config"], bool]:
    return lambda config: config.lr_schedule == schedule


class Config(BaseModel):
    """The settings of one run. For `None`, nbkit picks a value that suits the model."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: Location = setting(
        ...,
        BASICS,
        'A Hugging Face model id, a diffusers folder, a .safetensors file or its link, a Civitai page, or "demo".',
        on_resume="refused",
    )
    data: Locations = setting(
        ...,
        BASICS,
        'A folder, a zip or its link, a Parquet file, a Hugging Face dataset id, or "demo". Several are combined.',
    )
    output: Location = setting(..., BASICS, "The run folder. A run that is already there is resumed.")
    prompt: str | None = setting(None, BASICS, "The caption of every image that has none of its own.")
    goal: Literal["subject", "character", "style"] | None = setting(
        None, BASICS, "A preset for steps and sample_prompts.", when=_learns_images
    )
    steps: int | None = setting(None, BASICS, "Optimizer steps in the whole run.", ge=1, le=MOST_STEPS)

    resolution: Sides | None = setting(
        None, DATA, "The side, in pixels, of a square training image. With several, an epoch shows each image at each."
    )
    crop: Literal["bucket", "center", "random"] = setting(
        "bucket", DATA, "bucket keeps each image's shape; center and random cut a square from it."
    )
    flip: bool = setting(False, DATA, "Mirror images half of the time.")
    variants: int | None = setting(
        None,
        DATA,
        "How many random crops and tag orders are cached per image. If left out, 4 crops, and a new order each time.",
        ge=1,
        le=64,
    )
    epochs: int | None = setting(None, DATA, "The run's length in epochs, if steps is left out.", ge=1, le=MOST_STEPS)
    repeats: Counts = setting(1, DATA, "How often an epoch shows each image: one number, or one for each of data.")
    folder_repeats: bool = setting(True, DATA, "Multiply repeats by the number in a folder's name, such as 10_toy.")
    concepts: Concepts = setting(
        (), DATA, 'Settings that differ for a source of data, such as data = "toys", trigger = "sks toy", repeats = 2.'
    )
    masks: Location | None = setting(
        None,
        DATA,
        '"auto" to find the subject with a model; a folder of masks, named as the images; "alpha" for their '
        'transparency; or "none". '
        "If left out, any masks that are in data.",
    )
    unmasked_weight: float | None = setting(
        None, DATA, 'The weight of the loss outside a mask. If left out, 0, or a little with "auto".', ge=0, le=1
    )
    references: Locations | None = setting(
        None,
        DATA,
        "Models that learn edits: a folder of the images that an edit starts from, named as those in data, or several "
        "folders, in order. If left out, any pairs that are in data.",
    )
    image_column: Name | None = setting(None, DATA, "The column of a table or dataset that has the images.")
    data_subset: Name | None = setting(None, DATA, "The subset (configuration) of a Hugging Face dataset.")

    trigger: Name | None = setting(
        None,
        CAPTIONS,
        "The trigger words for the learned subject or style. Taken from prompt or the captions if left out.",
        on_resume="ignored",
    )
    add_trigger: bool = setting(False, CAPTIONS, "Put trigger before each caption that lacks it.")
    caption_column: Name | None = setting(None, CAPTIONS, "The column of a table or dataset that has the captions.")
    caption_lines: CaptionLines = setting(
        "join", CAPTIONS, "join reads a file's lines as one caption, and random as a caption each."
    )
    wildcards: bool = setting(
        False, CAPTIONS, "Pick one of the choices in a caption's braces at random, as sd-scripts does."
    )
    tag_dropout: float = setting(0.0, CAPTIONS, "The share of a caption's tags that a sample leaves out.", ge=0, le=1)
    shuffle_tags: bool = setting(False, CAPTIONS, "Shuffle the comma-separated parts of each caption.")
    keep_tags: int = setting(
        1,
        CAPTIONS,
        "How many leading tags, such as the trigger word, stay in place.",
        when=lambda config: any(each.shuffle_tags or each.tag_dropout for each in (config, *config.concepts)),
        ge=0,
    )
    caption_dropout: float = setting(0.0, CAPTIONS, "The share of samples that get an empty caption.", ge=0, le=1)
    caption_tokens: int = setting(
        225,
        CAPTIONS,
        "the maximum caption length in tokens, encoded in chunks of 75.",
        only=UNET,
        ge=75,
        le=225,
        multiple_of=75,
    )

    revision: Name | None = setting(None, MODEL, "A branch, tag or commit of a hub model.", on_resume="refused")
    variant: Name | None = setting(
        None, MODEL, "Which of its weight files to use, such as fp16 or non_ema.", on_resume="refused"
    )
    vae: Location | None = setting(None, MODEL, "Another VAE: a hub id, a folder, or a .safetensors file or its link.")
    text_encoder: Locations | None = setting(
        None, MODEL, "A single file of the text encoder or its link, or a list for a model that has two."
    )
    components_from: Location | None = setting(
        None,
        MODEL,
        "The hub id or folder with the components that a single-file model lacks. Its base model if left out.",
    )
    distilled: bool | None = setting(
        None,
        MODEL,
        "whether a single-file model is distilled to a few steps, as a Turbo is. If left out, nbkit finds out or asks.",
        only=FLOW,
    )
    training_adapter: Location | None = setting(
        None,
        MODEL,
        'A frozen LoRA that undoes distillation in training, and is not in samples or exports; or "none". '
        "If left out, a model gets its usual one, if it has one.",
    )
    clip_skip: int | None = setting(
        None,
        MODEL,
        "which CLIP layer to use, counted from the end as on model pages: 2 is the second to last.",
        only=UNET,
        on_resume="refused",
        ge=1,
        le=12,
    )
    prediction_type: Literal["epsilon", "v_prediction"] | None = setting(
        None, MODEL, "what the model predicts. Detected if left out.", only=UNET, on_resume="refused"
    )
    zero_terminal_snr: bool | None = setting(
        None, MODEL, "whether its last timestep is pure noise. Detected if left out.", only=UNET, on_resume="refused"
    )

    adapter: AdapterName = setting(
        "lora",
        ADAPTER,
        "What is trained; none fine-tunes the model itself.",
        on_resume="refused",
        json_schema_extra=_list_adapters,
    )
    rank: int = setting(16, ADAPTER, "The adapter's rank.", on_resume="refused", when=_adapts, ge=1, le=1024)
    alpha: float | None = setting(
        None,
        ADAPTER,
        "Scales the update by alpha / rank. The rank if left out.",
        on_resume="refused",
        when=_adapts,
        gt=0,
    )
    lokr_factor: int | None = setting(
        None,
        ADAPTER,
        "The largest side of a LoKr's first factor. About the square root of a layer's side if left out.",
        on_resume="refused",
        when=lambda config: config.adapter == "lokr",
        ge=1,
    )
    target_layers: Names | None = setting(
        None,
        ADAPTER,
        "The layers to adapt, by name suffix, as in peft's target_modules. fc1 and fc2 are a learning CLIP's.",
        on_resume="refused",
        when=_adapts,
    )
    target_blocks: Names | None = setting(
        None,
        ADAPTER,
        "Adapt only these blocks, such as up_blocks.0. Everywhere if left out.",
        on_resume="refused",
        when=_adapts,
    )
    adapt_convolutions: bool = setting(
        False,
        ADAPTER,
        "also adapt the residual blocks' convolutions (LoCon).",
        only=UNET,
        on_resume="refused",
        when=_adapts,
    )
    adapter_dropout: float = setting(
        0.0, ADAPTER, "The share of the adapter's inputs that training drops.", when=_adapts, ge=0, lt=1
    )
    ema: bool = setting(False, ADAPTER, "Sample and export a running average of the weights.", on_resume="refused")
    ema_decay: float = setting(
        0.9999,
        ADAPTER,
        "The running average's final decay, reached gradually.",
        when=lambda config: config.ema,
        gt=0,
        lt=1,
    )

    train_text_encoder: bool = setting(False, TEXT, "Also train each CLIP text encoder.", on_resume="refused")
    placeholders: Words = setting(
        (), TEXT, "Pivotal tuning: words, such as TOK, to learn new tokens for.", on_resume="refused"
    )
    tokens_per_placeholder: int = setting(
        2,
        TEXT,
        "New tokens for each placeholder.",
        on_resume="refused",
        when=lambda config: bool(config.placeholders),
        ge=1,
        le=32,
    )
    text_encoder_lr: float | None = setting(
        None,
        TEXT,
        "The peak rate of text encoders and new tokens. learning_rate if left out, and always with Prodigy.",
        when=lambda config: _learns_text(config) and not _is_prodigy(config),
        gt=0,
    )
    text_encoder_weight_decay: float | None = setting(
        None, TEXT, "Weight decay of text encoders and new tokens. weight_decay if left out.", when=_learns_text, ge=0
    )
    text_encoder_fraction: float = setting(
        1.0,
        TEXT,
        "Text encoders and new tokens stop training after this share of the steps.",
        when=_learns_text,
        gt=0,
        le=1,
    )

    preservation: float | None = setting(
        None,
        PRIOR,
        "The weight of output preservation, which keeps prompts without the trigger as they were. 0 turns it off.",
        when=lambda config: _adapts(config) and _learns_images(config),
        ge=0,
        le=100,
    )
    class_prompt: Name | None = setting(None, PRIOR, 'Turns on prior preservation for this class, such as "a toy".')
    class_images: int = setting(
        100,
        PRIOR,
        "How many class images to use. Missing ones are generated.",
        when=_keeps_prior,
        ge=1,
        le=MOST_CLASS_IMAGES,
    )
    class_data: Location | None = setting(
        None, PRIOR, "The folder of class images. In the run folder if left out.", when=_keeps_prior
    )
    prior_weight: float = setting(1.0, PRIOR, "The weight of the class images' loss.", when=_keeps_prior, ge=0)

    batch_size: int | None = setting(None, OPTIMIZER, "The most images in one micro-batch.", ge=1, le=4096)
    accumulation: int = setting(
        1,
        OPTIMIZER,
        "Gradient accumulation: micro-batches per step, summed over all processes.",
        ge=1,
        le=MOST_IMAGES_A_STEP,
    )
    optimizer: Literal["adamw", "adamw8bit", "prodigy", "adafactor", "adamw_schedulefree"] = setting(
        "adamw",
        OPTIMIZER,
        "adamw8bit and adafactor save memory, prodigy finds its own step size, and adamw_schedulefree needs no decay.",
        on_resume="refused",
    )
    learning_rate: float | None = setting(None, OPTIMIZER, "The peak learning rate.", gt=0)
    adafactor_relative_step: bool = setting(
        False,
        OPTIMIZER,
        "With optimizer adafactor: the rate is a share of each tensor's RMS, 0.01 if left out, and at most 1 / √step.",
        when=lambda config: config.optimizer == "adafactor",
    )
    lr_schedule: Schedule = setting("constant", OPTIMIZER, "How the learning rate changes, by diffusers' names.")
    lr_warmup_steps: int = setting(
        0,
        OPTIMIZER,
        "Steps over which the learning rate rises from zero.",
        when=lambda config: config.lr_schedule != "piecewise_constant",
        ge=0,
    )
    lr_cycles: int = setting(
        1, OPTIMIZER, "Cycles of cosine_with_restarts.", when=_follows("cosine_with_restarts"), ge=1
    )
    lr_power: float = setting(1.0, OPTIMIZER, "The exponent of polynomial.", when=_follows("polynomial"), gt=0)
    lr_rules: str | None = setting(
        None,
        OPTIMIZER,
        'For piecewise_constant: "1:100,0.1" is the full rate for 100 steps, then a tenth.',
        when=_follows("piecewise_constant"),
    )
    adam_beta1: float = setting(0.9, OPTIMIZER, "Decay of the gradient's running mean.", ge=0, lt=1)
    adam_beta2: float = setting(0.999, OPTIMIZER, "Decay of the gradient's running square.", ge=0, lt=1)
    adam_epsilon: float = setting(1e-8, OPTIMIZER, "Keeps the update's denominator above zero.", gt=0)
    weight_decay: float = setting(0.01, OPTIMIZER, "Decoupled weight decay.", ge=0)
    max_grad_norm: float = setting(1.0, OPTIMIZER, "Gradients are clipped to this norm; 0 never clips.", ge=0)
    seed: int = setting(0, OPTIMIZER, "Decides all of the run's randomness.", ge=0, lt=2**62)

    prodigy_d_coef: float = setting(
        1.0, PRODIGY, "Multiplies Prodigy's step size estimate.", when=_is_plain_prodigy, gt=0
    )
    prodigy_beta3: float | None = setting(
        None,
        PRODIGY,
        "Decay of the step size estimate. The square root of adam_beta2 if left out.",
        when=_is_plain_prodigy,
        ge=0,
        lt=1,
    )
    prodigy_decouple: bool = setting(True, PRODIGY, "Decay weights as AdamW does.", when=_is_prodigy)
    prodigy_bias_correction: bool = setting(True, PRODIGY, "Use Adam's bias correction.", when=_is_prodigy)
    prodigy_safeguard_warmup: bool = setting(
        True, PRODIGY, "Keep a warm-up from inflating the step size.", when=_is_plain_prodigy
    )
    d_adaptation: bool = setting(
        False, PRODIGY, "With optimizer prodigy: use its forerunner, DAdaptAdam.", on_resume="refused", when=_is_prodigy
    )
    d_adaptation_growth: float | None = setting(
        None,
        PRODIGY,
        "The most that one step multiplies its step size by, such as 1.02. No limit if left out.",
        when=lambda config: _is_prodigy(config) and config.d_adaptation,
        ge=1,
    )

    min_snr_gamma: float | None = setting(
        None, LOSS, "min-SNR loss weighting, usually 5. Off if left out.", only=UNET, gt=0
    )
    objective: ObjectiveName | None = setting(
        None, LOSS, "For developers: the name of an objective from outside nbkit.", on_resume="refused"
    )
    slider: Ends | None = setting(
        None,
        LOSS,
        "Two prompts, for strengths -1 and 1. Trains a slider between them, from no images.",
        on_resume="refused",
    )
    noise_offset: float = setting(0.0, LOSS, "Shifts each channel's noise, to learn dark and bright images.", ge=0)
    timestep_range: Span | None = setting(
        None, LOSS, "The lowest and highest timestep to train on, from 0 (the image) to 1 (noise). All if left out."
    )
    timestep_weighting: Weighting = setting("logit_normal", LOSS, "which noise levels count most.", only=FLOW)
    timestep_shift: float | None = setting(
        None, LOSS, "multiplies the odds of noise: above 1 favours layout, and below 1 detail.", only=FLOW, gt=0, le=100
    )
    logit_mean: float = setting(0.0, LOSS, "the mean of logit_normal. Higher favours less noise.", only=FLOW)
    logit_std: float = setting(1.0, LOSS, "the spread of logit_normal.", only=FLOW, gt=0)
    mode_scale: float = setting(1.29, LOSS, "how strongly mode favours the middle.", only=FLOW, ge=-1, le=1.75)
    train_guidance: float = setting(
        1.0, LOSS, "the guidance value in training, for a model that takes one as an input.", only=FLOW, ge=0, le=50
    )

    lcm: bool = setting(False, LCM, "distil an LCM-LoRA, which samples in four steps.", only=UNET, on_resume="refused")
    lcm_guidance_min: float | None = setting(
        None, LCM, "The teacher's lowest guidance_scale.", when=_distils, ge=1, le=50
    )
    lcm_guidance_max: float | None = setting(
        None, LCM, "The teacher's highest guidance_scale.", when=_distils, ge=1, le=50
    )
    lcm_teacher_steps: int = setting(50, LCM, "Steps in the teacher's DDIM schedule.", when=_distils, ge=2, le=1000)
    lcm_loss: Literal["huber", "l2"] = setting("huber", LCM, "The distance that is minimised.", when=_distils)
    lcm_huber_c: float = setting(0.001, LCM, "Where huber turns from squared to absolute.", when=_distils, gt=0)

    precision: Precision = setting("auto", HARDWARE, "The floating-point type used for computation.")
    base_weights: Literal["auto", "full", "fp8", "nf4"] = setting(
        "auto", HARDWARE, "How frozen weights are stored. auto picks the most precise storage that fits in memory."
    )
    gradient_checkpointing: bool | None = setting(
        None,
        HARDWARE,
        "Activation checkpointing, which saves memory. If left out, only as many blocks as needed to fit.",
    )
    attention: Literal["sdpa", "xformers"] = setting("sdpa", HARDWARE, "xformers falls back to sdpa if it cannot run.")
    compile: bool | None = setting(
        None, HARDWARE, "Fuse the passes between matmuls with torch.compile. If left out, on a GPU."
    )
    allow_cpu: bool = setting(False, HARDWARE, "Train a real model without a GPU, which takes days.")

    sample_prompts: Texts = setting(
        (), GALLERY, "The gallery's prompts. If left out: your prompt, its subject in new settings, and one without it."
    )
    sample_model: Location | None = setting(
        None,
        GALLERY,
        "a distilled sibling of model, which generates the samples in a few steps. model if left out.",
        only=FLOW,
        when=_adapts,
    )
    samples_per_prompt: int = setting(1, GALLERY, "Samples for each prompt, with different seeds.", ge=1, le=64)
    sample_every: int | None = setting(
        None,
        GALLERY,
        "Steps between galleries; 0 samples only on request. If left out, sampling takes a tenth of the run's time.",
        ge=0,
    )
    sample_epochs: int | None = setting(None, GALLERY, "Epochs between galleries, if sample_every is left out.", ge=1)
    sample_steps: int | None = setting(None, GALLERY, "The pipeline's num_inference_steps.", ge=1, le=500)
    sample_guidance: float | None = setting(None, GALLERY, "The pipeline's guidance_scale.", ge=0, le=50)
    sample_negative_prompt: Name | None = setting(None, GALLERY, "What the samples should not show.")
    sample_width: int | None = setting(None, GALLERY, "The samples' width. resolution if left out.", ge=16, le=4096)
    sample_height: int | None = setting(None, GALLERY, "The samples' height. resolution if left out.", ge=16, le=4096)
    sampler: SamplerName | None = setting(
        None,
        GALLERY,
        "the samples' scheduler. The model's own if left out.",
        only=UNET,
        when=lambda config: not config.lcm,
    )
    held_out: int | None = setting(
        None,
        GALLERY,
        "Images kept out of training to measure overfitting. If left out, a tenth (8 at most) of a set of 20 or more.",
        when=_learns_images,
        ge=0,
    )
    likeness: bool | None = setting(
        None, GALLERY, "Score how much samples look like your images, with DINOv2. If left out, where it can be had."
    )
    trackers: Trackers = setting((), GALLERY, "Also send losses and samples to tensorboard or wandb.")
    tracker_project: Name = setting(
        "nbkit", GALLERY, "The Weights & Biases project.", when=lambda config: "wandb" in config.trackers
    )

    checkpoint_every: int | None = setting(
        None, CHECKPOINTS, "Steps between checkpoints. About every five minutes if left out.", ge=1
    )
    back_to_step: int | None = setting(
        None, CHECKPOINTS, "Rewind the run to this step, once; 0 starts again. Later files are kept.", ge=0
    )
    branch_from: Location | None = setting(
        None,
        CHECKPOINTS,
        "A checkpoint file, or a run folder (at back_to_step, if given), that a new run continues.",
        on_resume="ignored",
    )
    start_from: Location | None = setting(
        None,
        CHECKPOINTS,
        "An adapter's file from any trainer or its link, or a diffusers checkpoint folder, that a new run starts from.",
        on_resume="ignored",
        when=_adapts,
    )

    def __init__(self, **settings: Any) -> None:
        validation.check_sizes(settings.items())
        if "data" not in settings and (sources := _sources_in(settings.get("concepts"))):
            settings["data"] = sources
        if settings.get("slider"):
            settings.setdefault("data", NO_DATA)
        try:
            super().__init__(**settings)
        except ValidationError as error:
            helps = {name: about(name).help for name in Config.model_fields}
            raise validation.explained(error, helps, Concept.model_fields) from None
        # Again, for the numbers and tables that were given as text.
        validation.check_sizes(self)
        validation.check_conflicts(self)

    @classmethod
    def from_command(cls, text: str, **overrides: Any) -> "Config":
        """The settings of a pasted diffusers or kohya command. Prints what it did not need, and runs no shell."""
        from nbkit.importers import read_command

        return read_command(text, overrides)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> "Config":
        """The settings of a run folder, or in a file of nbkit or another trainer. Prints what it did not need."""
        from nbkit.importers import read_file

        return read_file(path, overrides, {})

    def __setattr__(self, name: str, value: object) -> None:
        raise Error(f"A Config cannot be changed. Make a new one with config.replace({name}=...).")

    def __repr_args__(self) -> Any:
        return self.model_dump(exclude_defaults=True).items()

    @property
    def is_full_fine_tune(self) -> bool:
        return self.adapter == "none"

    def replace(self, **changes: Any) -> "Config":
        """A copy with these settings changed."""
        return Config(**(self.model_dump() | changes))


def _sources_in(concepts: object) -> list[str]:
    try:
        return [concept.data for concept in TypeAdapter(Concepts).validate_python(concepts or ())]
    except ValidationError:
        return ["unknown"]  # so that only the mistake in concepts is reported


def require_config(config: object) -> None:
    if not isinstance(config, Config):
        raise Error(f"A Config is needed here, not a {type(config).__name__}. Give nbkit.Config(...) or form.config.")


def sources_of(config: Config) -> list[tuple[str, int]]:
    """Each source in `data`, with its repeat count."""
    data = (config.data,) if isinstance(config.data, str) else config.data
    repeats = (config.repeats,) * len(data) if isinstance(config.repeats, int) else config.repeats
    return list(zip(data, repeats, strict=True))


def reference_folders(settings: Config | Concept) -> tuple[str, ...]:
    return (settings.references,) if isinstance(settings.references, str) else settings.references or ()


def text_encoder_files(config: Config) -> tuple[str, ...]:
    return (config.text_encoder,) if isinstance(config.text_encoder, str) else config.text_encoder or ()


def has_references(config: Config) -> bool:
    return bool(config.references) or any(concept.references for concept in config.concepts)


def downloads_likeness(config: Config) -> bool:
    """Unless it is asked for, the demo does without, and so does a run that learns no images."""
    return config.model != demo.NAME and _learns_images(config) if config.likeness is None else config.likeness


def in_effect(config: Config, name: str) -> Any:
    """A setting's value, or None if it has no effect with the others."""
    return getattr(config, name) if about(name).when(config) else None


def idle_settings(config: Config) -> list[str]:
    """The settings that were given but have no effect with the others."""
    return [name for name in config.model_dump(exclude_defaults=True) if not about(name).when(config)]


def rivals_set(config: Config) -> list[tuple[str, str]]:
    """The pairs of which both are set. The first counts."""
    return [
        (first, second) for first, second in RIVALS if getattr(config, first) is not None and getattr(config, second)
    ]


def outranked_settings(config: Config) -> list[str]:
    """A warning for each setting that gives way to another. It is no error, because stored runs may have both."""
    return [
        warning(
            f"{label(second)} ({getattr(config, second)}) is ignored, because {label(first)} "
            f"({getattr(config, first)}) is also set. Leave one of them out."
        )
        for first, second in rivals_set(config)
    ]


def about(name: str) -> About:
    return next(item for item in Config.model_fields[name].metadata if isinstance(item, About))


def is_remote(model: str) -> bool:
    """Whether this model would have to be downloaded."""
    return model != demo.NAME and not model.startswith(("/", ".", "~")) and "/" in model and not os.path.exists(model)  # noqa: PTH110 (never raises)
