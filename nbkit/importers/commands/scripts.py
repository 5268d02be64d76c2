"""Tables of diffusers' training scripts: each one's flags and defaults, and what nbkit does with each flag.

A default of False marks a switch, and None a flag that has no value unless it is typed.
Flags that need more than a table entry are handled in `mapping.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nbkit.errors import Error, suggestion

Defaults = dict[str, Any]


@dataclass(frozen=True)
class Script:
    name: str
    defaults: Mapping[str, Any]
    # The layers that its LoRA adapts. Empty for a full fine-tune.
    layers: tuple[str, ...] = ()
    # Flags that it accepts and never reads.
    ignores: tuple[str, ...] = ()
    # Whether it multiplies its learning rate schedule's step counts by the gradient accumulation.
    stretches_schedule: bool = False
    # The shift in the scheduler's table, from which it draws sigmas. A scheduler that shifts by image size has 1 there.
    shift: float | None = None

    @property
    def distils(self) -> bool:
        return "pretrained_teacher_model" in self.defaults


def _flags(switches: str = "", optional: str = "", **defaults: Any) -> Defaults:
    return dict.fromkeys(switches.split(), False) | dict.fromkeys(optional.split()) | defaults


def _without(defaults: Defaults, flags: str) -> Defaults:
    return {flag: default for flag, default in defaults.items() if flag not in flags.split()}


# fmt: off
_EVERY = _flags(
    "allow_tf32 center_crop gradient_checkpointing push_to_hub scale_lr use_8bit_adam",
    "checkpoints_total_limit hub_model_id hub_token max_train_steps mixed_precision resume_from_checkpoint revision "
    "seed",
    adam_beta1=0.9, adam_beta2=0.999, adam_epsilon=1e-8, adam_weight_decay=0.01, checkpointing_steps=500,
    dataloader_num_workers=0, gradient_accumulation_steps=1, learning_rate=1e-4, local_rank=-1, logging_dir="logs",
    lr_scheduler="constant", lr_warmup_steps=500, max_grad_norm=1.0, report_to="tensorboard", resolution=512,
)
_MODEL = _flags(optional="pretrained_model_name_or_path variant")
_DATASET = _flags(optional="cache_dir caption_column dataset_config_name dataset_name", image_column="image")
_XFORMERS = _flags("enable_xformers_memory_efficient_attention")
_SDXL = _flags(optional="pretrained_vae_model_name_or_path", resolution=1024)
_LANCZOS = _flags(image_interpolation_mode="lanczos")
_LORA = _flags(rank=4, lora_dropout=0.0, output_dir="lora-dreambooth-model")

_DREAMBOOTH = _EVERY | _MODEL | _flags(
    "train_text_encoder with_prior_preservation",
    "class_data_dir class_prompt instance_data_dir instance_prompt prior_generation_precision validation_prompt",
    lr_num_cycles=1, lr_power=1.0, num_class_images=100, num_train_epochs=1, num_validation_images=4,
    prior_loss_weight=1.0, sample_batch_size=4, train_batch_size=4,
)
_DREAMBOOTH_SD = _DREAMBOOTH | _XFORMERS | _flags(
    "pre_compute_text_embeddings text_encoder_use_attention_mask",
    "class_labels_conditioning tokenizer_max_length tokenizer_name validation_images",
)
_DREAMBOOTH_WITH_PRODIGY = _DREAMBOOTH | _DATASET | _flags(
    optional="prodigy_beta3",
    adam_weight_decay=1e-4, adam_weight_decay_text_encoder=1e-3, optimizer="adamw", prodigy_decouple=True,
    prodigy_safeguard_warmup=True, prodigy_use_bias_correction=True, repeats=1, text_encoder_lr=5e-6,
    validation_epochs=50,
)
_DREAMBOOTH_UNET_LORA = _DREAMBOOTH_WITH_PRODIGY | _LORA | _LANCZOS | _XFORMERS | _flags(
    "use_dora", "pretrained_vae_model_name_or_path snr_gamma"
)
_DREAMBOOTH_SDXL = _DREAMBOOTH_UNET_LORA | _SDXL | _flags("do_edm_style_training random_flip")
_FLUX = _DREAMBOOTH_WITH_PRODIGY | _flags(
    "random_flip",
    guidance_scale=3.5, logit_mean=0.0, logit_std=1.0, max_sequence_length=512, mode_scale=1.29,
    weighting_scheme="none",
)
_FLUX_LORA = _FLUX | _LORA | _flags(
    "cache_latents upcast_before_saving", "lora_layers", lora_alpha=4, output_dir="flux-dreambooth-lora"
)
# The scripts of the models whose text encoder is a Qwen. None of those models takes a guidance value.
_QWEN_LORA = _without(_FLUX_LORA, "train_text_encoder") | _flags(
    "do_fp8_training offload skip_final_inference use_aspect_ratio_buckets",
    "aspect_ratio_buckets bnb_quantization_config_path final_validation_prompt guidance_scale",
)
_KLEIN = _QWEN_LORA | _flags("enable_npu_flash_attention fsdp_text_encoder")
_KLEIN_EDIT = _flags(optional="cond_image_column validation_image") | _without(
    _KLEIN,
    "class_prompt num_class_images prior_generation_precision prior_loss_weight text_encoder_lr "
    "with_prior_preservation",
)
_KREA = _without(
    _QWEN_LORA, "adam_weight_decay_text_encoder guidance_scale prior_generation_precision text_encoder_lr"
) | _flags(
    optional="validation_model_path",
    caption_dropout=0.0, learning_rate=3e-4, lora_alpha=32, output_dir="krea2-dreambooth-lora", rank=32,
    validation_guidance_scale=0.0, validation_num_inference_steps=8,
)
_PIVOTAL = _LANCZOS | _flags(
    "cache_latents train_text_encoder_ti",
    num_new_tokens_per_abstraction=2, token_abstraction="TOK", train_text_encoder_frac=1.0,
    train_text_encoder_ti_frac=0.5,
)
_PIVOTAL_UNET = _PIVOTAL | _flags(optional="adam_weight_decay_text_encoder", noise_offset=0.0)

_CAPTIONED = _EVERY | _XFORMERS | _flags(
    "random_flip", "cache_dir max_train_samples", num_train_epochs=100, train_batch_size=16
)
_CAPTIONED_FOLDER = _DATASET | _flags(optional="train_data_dir", caption_column="text")
_TEXT_TO_IMAGE = _CAPTIONED | _CAPTIONED_FOLDER | _MODEL | _LANCZOS | _flags(
    optional="prediction_type snr_gamma", noise_offset=0.0
)
_ONE_PROMPT = _flags(optional="validation_prompt", num_validation_images=4, validation_epochs=1)
_TEXT_TO_IMAGE_LORA = _TEXT_TO_IMAGE | _ONE_PROMPT | _flags(rank=4, output_dir="sd-model-finetuned-lora")

_LCM = _CAPTIONED | _flags(
    optional="lora_target_modules pretrained_teacher_model pretrained_vae_model_name_or_path teacher_revision",
    huber_c=0.001, interpolation_type="bilinear", lora_alpha=64, lora_dropout=0.0, lora_rank=64, loss_type="l2",
    num_ddim_timesteps=50, output_dir="lcm-xl-distilled", timestep_scaling_factor=10.0,
    tracker_project_name="text2image-fine-tune", vae_encode_batch_size=8, validation_steps=200, w_max=15.0, w_min=3.0,
)
_LCM_SHARDS = _LCM | _flags("cast_teacher_unet", "train_shards_path_or_url", proportion_empty_prompts=0.0)

_UNET_LAYERS = ("to_q", "to_k", "to_v", "to_out.0")
_FLUX_LAYERS = (
    "attn.to_k", "attn.to_q", "attn.to_v", "attn.to_out.0", "attn.add_k_proj", "attn.add_q_proj", "attn.add_v_proj",
    "attn.to_add_out", "ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2",
)
# to_out is the single blocks' output layer, and to_out.0 that of the double blocks.
_KLEIN_LAYERS = (*_UNET_LAYERS, "to_qkv_mlp_proj", "to_out")
_KREA_LAYERS = (
    *_UNET_LAYERS, "to_gate", "ff.up", "ff.down", "img_in", "final_layer.linear", "text_fusion.projector",
    "txt_in.linear_1", "txt_in.linear_2", "time_embed.linear_1", "time_embed.linear_2", "time_mod_proj",
)
_LCM_LAYERS = (
    *_UNET_LAYERS, "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2", "conv1", "conv2", "conv_shortcut",
    "downsamplers.0.conv", "upsamplers.0.conv", "time_emb_proj",
)

SCRIPTS = {script.name: script for script in [
    Script("train_dreambooth.py", _DREAMBOOTH_SD | _flags(
        "offset_noise set_grads_to_none skip_save_text_encoder", "snr_gamma",
        learning_rate=5e-6, output_dir="dreambooth-model", validation_scheduler="DPMSolverMultistepScheduler",
        validation_steps=100,
    )),
    Script("train_dreambooth_lora.py", _DREAMBOOTH_SD | _LORA | _LANCZOS | _flags(
        learning_rate=5e-4, validation_epochs=50
    ), _UNET_LAYERS),
    Script("train_dreambooth_lora_sdxl.py", _DREAMBOOTH_SDXL | _flags("output_kohya_format"), _UNET_LAYERS),
    Script("train_dreambooth_flux.py", _FLUX | _LANCZOS | _flags(
        "enable_npu_flash_attention", max_sequence_length=77, output_dir="flux-dreambooth"
    )),
    Script("train_dreambooth_lora_flux.py", _FLUX_LORA | _flags("enable_npu_flash_attention"), _FLUX_LAYERS),
    Script("train_dreambooth_lora_flux2_klein.py", _KLEIN | _flags(
        optional="text_encoder_out_layers", caption_dropout=0.0
    ), _KLEIN_LAYERS, ignores=("guidance_scale",), shift=1),
    Script("train_dreambooth_lora_flux2_klein_img2img.py", _KLEIN_EDIT, _KLEIN_LAYERS, ("guidance_scale",), shift=1),
    Script("train_dreambooth_lora_z_image.py", _KLEIN | _flags(
        output_dir="z-image-dreambooth-lora"
    ), _UNET_LAYERS, ignores=("guidance_scale",), shift=6),
    Script("train_dreambooth_lora_krea2.py", _KREA, _KREA_LAYERS, shift=1),
    Script("train_dreambooth_lora_sd15_advanced.py", _DREAMBOOTH_UNET_LORA | _PIVOTAL_UNET, _UNET_LAYERS),
    Script("train_dreambooth_lora_sdxl_advanced.py", _DREAMBOOTH_SDXL | _PIVOTAL_UNET | _flags(
        "use_blora", "clip_skip lora_unet_blocks"
    ), _UNET_LAYERS),
    Script("train_dreambooth_lora_flux_advanced.py", _FLUX_LORA | _PIVOTAL | _flags(
        "enable_t5_ti", "initializer_concept", train_transformer_frac=1.0
    ), _FLUX_LAYERS),
    Script("train_text_to_image.py", _TEXT_TO_IMAGE | _flags(
        "dream_training foreach_ema offload_ema use_ema", "non_ema_revision validation_prompts",
        dream_detail_preservation=1.0, input_perturbation=0.0, output_dir="sd-model-finetuned",
        tracker_project_name="text2image-fine-tune", validation_epochs=5,
    )),
    Script("train_text_to_image_sdxl.py", _TEXT_TO_IMAGE | _ONE_PROMPT | _SDXL | _flags(
        "enable_npu_flash_attention use_ema",
        output_dir="sdxl-model-finetuned", proportion_empty_prompts=0.0, timestep_bias_begin=0, timestep_bias_end=1000,
        timestep_bias_multiplier=1.0, timestep_bias_portion=0.25, timestep_bias_strategy="none",
    ), stretches_schedule=True),
    Script("train_text_to_image_lora.py", _TEXT_TO_IMAGE_LORA, _UNET_LAYERS),
    Script("train_text_to_image_lora_sdxl.py", _TEXT_TO_IMAGE_LORA | _SDXL | _flags(
        "debug_loss enable_npu_flash_attention train_text_encoder"
    ), _UNET_LAYERS, stretches_schedule=True),
    Script("train_lcm_distill_lora_sdxl.py", _LCM | _CAPTIONED_FOLDER | _SDXL | _flags(
        encode_batch_size=8, learning_rate=1e-6
    ), _LCM_LAYERS),
    Script("train_lcm_distill_lora_sd_wds.py", _LCM_SHARDS | _flags(
        vae_encode_batch_size=32, w_min=5.0
    ), _LCM_LAYERS, ignores=("center_crop", "random_flip", "scale_lr")),
    Script("train_lcm_distill_lora_sdxl_wds.py", _LCM_SHARDS | _SDXL | _flags(
        "use_fix_crop_and_size"
    ), _LCM_LAYERS, ignores=("center_crop", "random_flip")),
]}
# fmt: on

_LORA_COUNTERPARTS = {
    "train_lcm_distill_sd_wds.py": "train_lcm_distill_lora_sd_wds.py",
    "train_lcm_distill_sdxl_wds.py": "train_lcm_distill_lora_sdxl_wds.py",
}


def script_called(name: str) -> Script:
    if name in SCRIPTS:
        return SCRIPTS[name]
    if name in _LORA_COUNTERPARTS:
        raise Error(f"{name} distils a whole model, and nbkit distils only a LoRA. Use {_LORA_COUNTERPARTS[name]}.")
    if name.endswith("_flax.py"):
        raise Error(f"{name} is a Flax script, which nbkit does not read. Use {name.replace('_flax', '')}.")
    raise Error(
        f"nbkit does not read commands for {name}: it trains Stable Diffusion 1 and 2, SDXL, FLUX.1, FLUX.2 klein, "
        f"Z-Image, Anima and Krea 2. Use a script for one of those.{suggestion(name, SCRIPTS)}"
    )


# Flags whose value goes unchanged into a setting of another name.
_RENAMED = {
    "pretrained_model_name_or_path": "model",
    "pretrained_teacher_model": "model",
    "teacher_revision": "revision",
    "pretrained_vae_model_name_or_path": "vae",
    "dataset_config_name": "data_subset",
    "proportion_empty_prompts": "caption_dropout",
    "output_dir": "output",
    "instance_prompt": "prompt",
    "random_flip": "flip",
    "lora_rank": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "adapter_dropout",
    "use_ema": "ema",
    "adam_weight_decay_text_encoder": "text_encoder_weight_decay",
    "train_batch_size": "batch_size",
    "lr_num_cycles": "lr_cycles",
    "adam_weight_decay": "weight_decay",
    "prodigy_use_bias_correction": "prodigy_bias_correction",
    "snr_gamma": "min_snr_gamma",
    "guidance_scale": "train_guidance",
    "num_ddim_timesteps": "lcm_teacher_steps",
    "loss_type": "lcm_loss",
    "huber_c": "lcm_huber_c",
    "tracker_project_name": "tracker_project",
    "validation_model_path": "sample_model",
}
_SAME_NAME = """
    resolution repeats rank train_text_encoder text_encoder_lr learning_rate lr_power adam_beta1 adam_beta2
    adam_epsilon max_grad_norm seed prodigy_beta3 prodigy_decouple prodigy_safeguard_warmup noise_offset logit_mean
    logit_std mode_scale revision variant prediction_type caption_dropout
"""
DIRECT = _RENAMED | {name: name for name in _SAME_NAME.split()}

# A flag has the type of its default, or is text if it has none. These are the numbers without a default.
NUMBER_TYPES: dict[str, type] = {
    "max_train_steps": int,
    "seed": int,
    "clip_skip": int,
    "adam_weight_decay_text_encoder": float,
    "prodigy_beta3": float,
    "snr_gamma": float,
}
TAKE_SEVERAL = ("validation_prompts", "validation_images", "text_encoder_out_layers")

# Speed, memory and housekeeping flags, which nbkit handles itself. The last line holds options of REFUSED features.
_UNNECESSARY = """
    allow_tf32 cache_dir cache_latents cast_teacher_unet checkpoints_total_limit dataloader_num_workers debug_loss
    enable_npu_flash_attention encode_batch_size foreach_ema local_rank logging_dir offload_ema
    pre_compute_text_embeddings prior_generation_precision sample_batch_size set_grads_to_none upcast_before_saving
    vae_encode_batch_size bnb_quantization_config_path do_fp8_training fsdp_text_encoder offload skip_final_inference
    dream_detail_preservation timestep_bias_begin timestep_bias_end timestep_bias_multiplier timestep_bias_portion
"""
UNNECESSARY = frozenset(_UNNECESSARY.split())

# Flags that are ignored with a note, because they do not affect training. Each key completes "nbkit does not ...".
NOT_DONE = {
    "upload to the Hub until you call trainer.push(name), and keeps no token": (
        "push_to_hub",
        "hub_model_id",
        "hub_token",
    ),
    'write a Kohya file until you call trainer.export(format="kohya")': ("output_kohya_format",),
    "choose which parts of a model to save": ("skip_save_text_encoder",),
    "change the scheduler that draws samples": ("validation_scheduler",),
    "take a list of buckets, but makes them from resolution": ("aspect_ratio_buckets",),
    "edit another image in the gallery than those in references": ("validation_image",),
}


@dataclass(frozen=True)
class Refusal:
    # Completes "nbkit ...".
    reason: str
    # A pattern for the values that ask for what nbkit does anyway.
    harmless: str | None = None
    # The setting that, given as an override, takes the flag's place.
    replaced_by: str | None = None


_ZERO = r"0*\.?0+|0\."
_RESIZING = Refusal("always resizes with Lanczos", "lanczos")
_DEEPFLOYD = Refusal("does not train DeepFloyd IF")

REFUSED = {
    "non_ema_revision": Refusal("takes all of a model from one revision, or its non_ema variant", "main", "model"),
    "tokenizer_name": Refusal("uses the model's own tokenizer", replaced_by="model"),
    "train_shards_path_or_url": Refusal("reads folders, zips and datasets, not WebDataset shards", replaced_by="data"),
    "max_train_samples": Refusal("trains on every image that it is given", replaced_by="data"),
    "image_interpolation_mode": _RESIZING,
    "interpolation_type": _RESIZING,
    "use_fix_crop_and_size": Refusal("tells SDXL each image's real size and crop"),
    "max_sequence_length": Refusal("always gives the text encoder 512 tokens", "512"),
    "text_encoder_out_layers": Refusal("takes the text encoder's layers 9, 18 and 27, as the pipeline does", "9 18 27"),
    "cond_image_column": Refusal("reads an edit's starting images from a folder, not a column", None, "references"),
    "tokenizer_max_length": Refusal("gives CLIP 77 tokens at a time", "77"),
    "text_encoder_use_attention_mask": Refusal("gives the text encoder no attention mask"),
    "class_labels_conditioning": _DEEPFLOYD,
    "validation_images": _DEEPFLOYD,
    "enable_t5_ti": Refusal("learns new tokens for CLIP only"),
    "initializer_concept": Refusal("does not start new tokens from a chosen word"),
    "train_transformer_frac": Refusal("trains the transformer for the whole run", r"1(\.0*)?"),
    "do_edm_style_training": Refusal("has no EDM-style training"),
    "dream_training": Refusal("has no DREAM training"),
    "input_perturbation": Refusal("has no input perturbation", _ZERO),
    "timestep_bias_strategy": Refusal("draws SDXL's timesteps evenly", "none"),
    "timestep_scaling_factor": Refusal("always scales LCM timesteps by 10", r"10(\.0*)?"),
}
