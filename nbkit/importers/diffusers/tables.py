"""What nbkit does with each flag of diffusers' scripts. Those that need more than an entry here are in `mapping.py`."""

from nbkit.families.other_trainers import Refusal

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
UNNECESSARY = """
    allow_tf32 cache_dir cache_latents cast_teacher_unet checkpoints_total_limit dataloader_num_workers debug_loss
    enable_npu_flash_attention encode_batch_size foreach_ema local_rank logging_dir offload_ema
    pre_compute_text_embeddings prior_generation_precision sample_batch_size set_grads_to_none upcast_before_saving
    vae_encode_batch_size bnb_quantization_config_path do_fp8_training fsdp_text_encoder offload skip_final_inference
    dream_detail_preservation timestep_bias_begin timestep_bias_end timestep_bias_multiplier timestep_bias_portion
""".split()  # noqa: SIM905

# Flags that are ignored with a note, because they do not affect training. Each key completes "nbkit does not ...".
NOT_DONE = {
    "upload to the Hub until you call trainer.push(name), and keeps no token": "push_to_hub hub_model_id hub_token",
    'write a Kohya file until you call trainer.export(format="kohya")': "output_kohya_format",
    "choose which parts of a model to save": "skip_save_text_encoder",
    "change the scheduler that generates samples": "validation_scheduler",
    "take a list of buckets, but makes them from resolution": "aspect_ratio_buckets",
    "edit another image in the gallery than those in references": "validation_image",
}

_RESIZING = Refusal("always resizes with Lanczos", "lanczos")
_DEEPFLOYD = Refusal("does not train DeepFloyd IF")

REFUSED = {
    "non_ema_revision": Refusal("takes all of a model from one revision, or its non_ema variant", "main", "model"),
    "tokenizer_name": Refusal("uses the model's own tokenizer", replaced_by="model"),
    "train_shards_path_or_url": Refusal("reads folders, zips and datasets, not WebDataset shards", replaced_by="data"),
    "max_train_samples": Refusal("trains on every image that it is given", replaced_by="data"),
    "image_interpolation_mode": _RESIZING,
    "interpolation_type": _RESIZING,
    "use_fix_crop_and_size": Refusal("tells the UNet each image's real size and crop"),
    "max_sequence_length": Refusal("always gives the text encoder 512 tokens", "512"),
    "tokenizer_max_length": Refusal("gives CLIP 77 tokens at a time", "77"),
    "text_encoder_use_attention_mask": Refusal("gives the text encoder no attention mask"),
    "class_labels_conditioning": _DEEPFLOYD,
    "validation_images": _DEEPFLOYD,
    "enable_t5_ti": Refusal("learns new tokens for CLIP only"),
    "initializer_concept": Refusal("does not start new tokens from a chosen word"),
    "train_transformer_frac": Refusal("trains the transformer for the whole run", r"1(\.0*)?"),
    "do_edm_style_training": Refusal("has no EDM-style training"),
    "dream_training": Refusal("has no DREAM training"),
    "input_perturbation": Refusal("has no input perturbation", r"0*\.?0+|0\."),
    "timestep_bias_strategy": Refusal("samples a UNet's timesteps evenly", "none"),
    "timestep_scaling_factor": Refusal("always scales LCM timesteps by 10", r"10(\.0*)?"),
}
