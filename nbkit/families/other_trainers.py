"""The record of what other trainers call a family, and how they train it. The importers read it.

A text that is called a list has names with spaces between them, in which * stands for anything.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# A script's flags. A default of False marks a switch, and None a flag that has no value unless it is typed.
Defaults = dict[str, Any]


@dataclass(frozen=True)
class ShiftBySize:
    """A shift whose logarithm rises in a straight line, from 0.5 at 256 patches to this point."""

    patches: int = 4096
    logarithm: float = 1.15


@dataclass(frozen=True)
class Refusal:
    """Why a script's flag cannot be followed."""

    # Completes "nbkit ...".
    reason: str
    # A pattern for the values that ask for what nbkit does anyway.
    harmless: str | None = None
    # The setting that, given as an override, takes the flag's place.
    replaced_by: str | None = None


@dataclass(frozen=True)
class Script:
    """One of diffusers' example scripts."""

    name: str
    defaults: Defaults
    # The layers that its LoRA adapts. Empty for a full fine-tune.
    layers: tuple[str, ...] = ()
    # Flags that it accepts and never reads.
    ignores: tuple[str, ...] = ()
    # Whether it multiplies its learning rate schedule's step counts by the gradient accumulation.
    stretches_schedule: bool = False
    # The shift in the scheduler's table, from which it takes sigmas. A scheduler that shifts by image size has 1 there.
    shift: float | None = None
    distilled_shift: float | None = None
    # Beside the flags that are refused in every script.
    refused: Mapping[str, Refusal] = field(default_factory=dict)
    # For each flag whose default nbkit does not follow, the note that the user gets if it is not typed.
    differences: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Kohya:
    """sd-scripts or musubi-tuner."""

    script: str | None = None
    # The script of a full fine-tune, and a sentence on what nbkit does otherwise.
    full_script: str | None = None
    full_difference: str = ""
    # Its keys for the rate of each text encoder that can learn, and whether they learn unasked.
    full_text_rates: tuple[str, ...] = ()
    full_trains_text_encoder: bool = False
    # A TOML does not name its script. Its network_module tells the family, or else one of `telling_keys` does.
    module: str | None = None
    telling_keys: tuple[str, ...] = ()
    # A word that model_version must hold, if the script also trains a model that nbkit does not.
    model_version: str = ""
    # A pattern for the layers that its network adapts.
    adapted: str = "transformer_blocks"
    # Whether LyCORIS's full presets also reach layers outside the blocks.
    lycoris_adapts_more: bool = False
    # Whether the script adapts the text encoder, unless network_train_unet_only is set.
    adapts_text_encoder: bool = True
    reads_clip_skip: bool = True
    # For a flow model, only musubi-tuner's scripts read min_timestep and max_timestep.
    reads_timestep_range: bool = False
    # The script's defaults.
    timestep_sampling: str = "sigma"
    discrete_flow_shift: float = 1.0
    # Its timestep samplings whose shift follows the image's size.
    shifts_by_size: Mapping[str, ShiftBySize] = field(default_factory=dict)
    # Whether a sample's guidance_scale outranks its cfg_scale.
    samples_by_guidance_scale: bool = False
    # The values of otherwise refused keys that ask for this family.
    harmless: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class KohyaGui:
    """The kohya_ss GUI, which runs the script of `Kohya`."""

    checkbox: str | None = None
    # Its own LoRA_type, the list of fields that become its network_args, and the argument that a field implies.
    lora_type: str | None = None
    network_args: str = ""
    implied_args: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # Lists of the fields that the GUI passes on for this family alone, and of those that it never does.
    own_fields: str = ""
    unused_fields: str = ""
    # What its fields have before the name of the script's key.
    prefix: str | None = None


@dataclass(frozen=True, kw_only=True)
class AiToolkit:
    # The values of model.arch, and the key that selects the family in a job without one.
    names: tuple[str, ...] = ()
    switch: str | None = None
    # A pattern for the layers that transformer_only keeps.
    in_blocks: str = "transformer_blocks"
    # A pattern for the words of a filter that cannot be tried on `layers`, where its names are not diffusers'.
    renamed: str | None = None
    # The repositories of single files that it takes as a model, each with the one that nbkit reads.
    repacks: Mapping[str, str] = field(default_factory=dict)
    # The key of model_kwargs without which it drops the images' transparency.
    transparency_switch: str | None = None
    # Its other names for the timestep_type "shift", and that shift if it does not follow the image's size.
    shift_names: tuple[str, ...] = ()
    shift: float | None = None


@dataclass(frozen=True, kw_only=True)
class OneTrainer:
    # The values of model_type.
    names: tuple[str, ...] = ()
    # What its window puts into layer_filter for each preset, as a pattern.
    presets: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class OtherTrainers:
    # Maps each layer's name in diffusers to the ending that selects it. A config is read before any model is.
    layers: Mapping[str, str] = field(default_factory=dict)
    diffusers: tuple[Script, ...] = ()
    kohya: Kohya = Kohya()
    kohya_gui: KohyaGui = KohyaGui()
    ai_toolkit: AiToolkit = AiToolkit()
    onetrainer: OneTrainer = OneTrainer()
    # Whether they all train this family when a config names none.
    is_assumed: bool = False
    # How many CLIP text encoders it has, and the clip_skip of the layer that it was trained on.
    clips: int = 0
    clip_skip: int = 1
    # Whether guidance is an input of the model, which then takes no negative prompt.
    embeds_guidance: bool = False
    # Whether its pipeline counts guidance from 0. The trainers count from 1.
    guidance_from_zero: bool = False
    # That of its scheduler. None if nbkit shifts by size anyway.
    shift_by_size: ShiftBySize | None = ShiftBySize()
    # What the sides of a flow model's images are rounded to.
    size_multiple: int = 16
    # If nbkit trains even its base model under a training adapter: what happens without one.
    without_adapter: str = ""
    # A pattern for the names of its distilled models, which nbkit trains under the family's training adapter.
    distilled: str | None = None


def within(parent: str, endings: str, blocks: int = 0) -> dict[str, str]:
    """A part of `layers`. `blocks` is the length of a list of blocks."""
    parents = [f"{parent}.{index}" for index in range(blocks)] or [parent]
    return {f"{each}.{ending}".lstrip("."): ending for each in parents for ending in endings.split()}


def attention(name: str, more: str = "") -> str:
    return " ".join(f"{name}.{part}" for part in f"to_q to_k to_v {more}".split()) + " "


TWO_ATTENTIONS = attention("attn1", "to_out.0") + attention("attn2", "to_out.0") + "ff.net.0.proj ff.net.2"
JOINT_ATTENTION = attention("attn", "to_out.0 add_q_proj add_k_proj add_v_proj to_add_out")
UNET_TRANSFORMERS, UNET_BLOCKS = r"\.attentions\.", r"^(up|down)_blocks"
ATTENTION_LAYERS = ("to_q", "to_k", "to_v", "to_out.0")


def flags(switches: str = "", optional: str = "", **defaults: Any) -> Defaults:
    return dict.fromkeys(switches.split(), False) | dict.fromkeys(optional.split()) | defaults


def without(defaults: Defaults, names: str) -> Defaults:
    return {flag: default for flag, default in defaults.items() if flag not in names.split()}


# diffusers' scripts are copies of one another, so several families share these flags.
# fmt: off
EVERY = flags(
    "allow_tf32 center_crop gradient_checkpointing push_to_hub scale_lr use_8bit_adam",
    "checkpoints_total_limit hub_model_id hub_token max_train_steps mixed_precision resume_from_checkpoint revision "
    "seed",
    adam_beta1=0.9, adam_beta2=0.999, adam_epsilon=1e-8, adam_weight_decay=0.01, checkpointing_steps=500,
    dataloader_num_workers=0, gradient_accumulation_steps=1, learning_rate=1e-4, local_rank=-1, logging_dir="logs",
    lr_scheduler="constant", lr_warmup_steps=500, max_grad_norm=1.0, report_to="tensorboard", resolution=512,
)
MODEL = flags(optional="pretrained_model_name_or_path variant")
DATASET = flags(optional="cache_dir caption_column dataset_config_name dataset_name", image_column="image")
LANCZOS = flags(image_interpolation_mode="lanczos")
LORA = flags(rank=4, lora_dropout=0.0, output_dir="lora-dreambooth-model")
PIVOTAL = LANCZOS | flags(
    "cache_latents train_text_encoder_ti",
    num_new_tokens_per_abstraction=2, token_abstraction="TOK", train_text_encoder_frac=1.0,
    train_text_encoder_ti_frac=0.5,
)
DREAMBOOTH = EVERY | MODEL | flags(
    "train_text_encoder with_prior_preservation",
    "class_data_dir class_prompt instance_data_dir instance_prompt prior_generation_precision validation_prompt",
    lr_num_cycles=1, lr_power=1.0, num_class_images=100, num_train_epochs=1, num_validation_images=4,
    prior_loss_weight=1.0, sample_batch_size=4, train_batch_size=4,
)
DREAMBOOTH_WITH_PRODIGY = DREAMBOOTH | DATASET | flags(
    optional="prodigy_beta3",
    adam_weight_decay=1e-4, adam_weight_decay_text_encoder=1e-3, optimizer="adamw", prodigy_decouple=True,
    prodigy_safeguard_warmup=True, prodigy_use_bias_correction=True, repeats=1, text_encoder_lr=5e-6,
    validation_epochs=50,
)
FLOW = DREAMBOOTH_WITH_PRODIGY | flags(
    "random_flip",
    guidance_scale=3.5, logit_mean=0.0, logit_std=1.0, max_sequence_length=512, mode_scale=1.29,
    weighting_scheme="none",
)
FLOW_LORA = FLOW | LORA | flags("cache_latents upcast_before_saving", "lora_layers", lora_alpha=4)
# For the models whose text encoder is a language model. None of them takes a guidance value.
BUCKETED_LORA = without(FLOW_LORA, "train_text_encoder") | flags(
    "do_fp8_training offload skip_final_inference use_aspect_ratio_buckets",
    "aspect_ratio_buckets bnb_quantization_config_path final_validation_prompt guidance_scale",
)
EDITS = flags(optional="cond_image_column validation_image")
FSDP_LORA = BUCKETED_LORA | flags("enable_npu_flash_attention fsdp_text_encoder")
# fmt: on
