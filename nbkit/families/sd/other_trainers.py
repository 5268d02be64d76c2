"""What other trainers call Stable Diffusion and SDXL, and how they train them."""

from dataclasses import replace

from nbkit.families import other_trainers as shared
from nbkit.families.other_trainers import AiToolkit, Kohya, KohyaGui, OneTrainer, OtherTrainers, Script, flags, within

# fmt: off
_XFORMERS = flags("enable_xformers_memory_efficient_attention")
_XL = flags(optional="pretrained_vae_model_name_or_path", resolution=1024)
_DREAMBOOTH = shared.DREAMBOOTH | _XFORMERS | flags(
    "pre_compute_text_embeddings text_encoder_use_attention_mask",
    "class_labels_conditioning tokenizer_max_length tokenizer_name validation_images",
)
_DREAMBOOTH_LORA = shared.DREAMBOOTH_WITH_PRODIGY | shared.LORA | shared.LANCZOS | _XFORMERS | flags(
    "use_dora", "pretrained_vae_model_name_or_path snr_gamma"
)
_DREAMBOOTH_XL = _DREAMBOOTH_LORA | _XL | flags("do_edm_style_training random_flip")
_PIVOTAL = shared.PIVOTAL | flags(optional="adam_weight_decay_text_encoder", noise_offset=0.0)

_CAPTIONED = shared.EVERY | _XFORMERS | flags(
    "random_flip", "cache_dir max_train_samples", num_train_epochs=100, train_batch_size=16
)
_CAPTIONED_FOLDER = shared.DATASET | flags(optional="train_data_dir", caption_column="text")
_TEXT_TO_IMAGE = _CAPTIONED | _CAPTIONED_FOLDER | shared.MODEL | shared.LANCZOS | flags(
    optional="prediction_type snr_gamma", noise_offset=0.0
)
_ONE_PROMPT = flags(optional="validation_prompt", num_validation_images=4, validation_epochs=1)
_TEXT_TO_IMAGE_LORA = _TEXT_TO_IMAGE | _ONE_PROMPT | flags(rank=4, output_dir="sd-model-finetuned-lora")

_LCM = _CAPTIONED | flags(
    optional="lora_target_modules pretrained_teacher_model pretrained_vae_model_name_or_path teacher_revision",
    huber_c=0.001, interpolation_type="bilinear", lora_alpha=64, lora_dropout=0.0, lora_rank=64, loss_type="l2",
    num_ddim_timesteps=50, output_dir="lcm-xl-distilled", timestep_scaling_factor=10.0,
    tracker_project_name="text2image-fine-tune", vae_encode_batch_size=8, validation_steps=200, w_max=15.0, w_min=3.0,
)
_LCM_SHARDS = _LCM | flags("cast_teacher_unet", "train_shards_path_or_url", proportion_empty_prompts=0.0)
_LCM_LAYERS = (
    *shared.ATTENTION_LAYERS, "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2", "conv1", "conv2", "conv_shortcut",
    "downsamplers.0.conv", "upsamplers.0.conv", "time_emb_proj",
)

_SCRIPTS = (
    Script("train_dreambooth.py", _DREAMBOOTH | flags(
        "offset_noise set_grads_to_none skip_save_text_encoder", "snr_gamma",
        learning_rate=5e-6, output_dir="dreambooth-model", validation_scheduler="DPMSolverMultistepScheduler",
        validation_steps=100,
    )),
    Script("train_dreambooth_lora.py", _DREAMBOOTH | shared.LORA | shared.LANCZOS | flags(
        learning_rate=5e-4, validation_epochs=50
    ), shared.ATTENTION_LAYERS),
    Script("train_dreambooth_lora_sd15_advanced.py", _DREAMBOOTH_LORA | _PIVOTAL, shared.ATTENTION_LAYERS),
    Script("train_text_to_image.py", _TEXT_TO_IMAGE | flags(
        "dream_training foreach_ema offload_ema use_ema", "non_ema_revision validation_prompts",
        dream_detail_preservation=1.0, input_perturbation=0.0, output_dir="sd-model-finetuned",
        tracker_project_name="text2image-fine-tune", validation_epochs=5,
    )),
    Script("train_text_to_image_lora.py", _TEXT_TO_IMAGE_LORA, shared.ATTENTION_LAYERS),
    Script("train_lcm_distill_lora_sd_wds.py", _LCM_SHARDS | flags(
        vae_encode_batch_size=32, w_min=5.0
    ), _LCM_LAYERS, ignores=("center_crop", "random_flip", "scale_lr")),
)
_XL_SCRIPTS = (
    Script("train_dreambooth_lora_sdxl.py", _DREAMBOOTH_XL | flags("output_kohya_format"), shared.ATTENTION_LAYERS),
    Script("train_dreambooth_lora_sdxl_advanced.py", _DREAMBOOTH_XL | _PIVOTAL | flags(
        "use_blora", "clip_skip lora_unet_blocks"
    ), shared.ATTENTION_LAYERS),
    Script("train_text_to_image_sdxl.py", _TEXT_TO_IMAGE | _ONE_PROMPT | _XL | flags(
        "enable_npu_flash_attention use_ema",
        output_dir="sdxl-model-finetuned", proportion_empty_prompts=0.0, timestep_bias_begin=0, timestep_bias_end=1000,
        timestep_bias_multiplier=1.0, timestep_bias_portion=0.25, timestep_bias_strategy="none",
    ), stretches_schedule=True),
    Script("train_text_to_image_lora_sdxl.py", _TEXT_TO_IMAGE_LORA | _XL | flags(
        "debug_loss enable_npu_flash_attention train_text_encoder"
    ), shared.ATTENTION_LAYERS, stretches_schedule=True),
    Script("train_lcm_distill_lora_sdxl.py", _LCM | _CAPTIONED_FOLDER | _XL | flags(
        encode_batch_size=8, learning_rate=1e-6
    ), _LCM_LAYERS),
    Script("train_lcm_distill_lora_sdxl_wds.py", _LCM_SHARDS | _XL | flags(
        "use_fix_crop_and_size"
    ), _LCM_LAYERS, ignores=("center_crop", "random_flip")),
)
# fmt: on

OTHER_TRAINERS = OtherTrainers(
    # The UNets differ in their blocks, so one block stands for all.
    layers=within("up_blocks.0.attentions.0.transformer_blocks.0", shared.TWO_ATTENTIONS)
    | within("up_blocks.0.attentions.0", "proj_in proj_out")
    | within("up_blocks.0.resnets.0", "conv1 conv2 conv_shortcut time_emb_proj")
    | within("up_blocks.0", "upsamplers.0.conv")
    | within("down_blocks.0", "downsamplers.0.conv")
    | within("time_embedding", "linear_1 linear_2")
    | within("", "conv_in conv_out"),
    diffusers=_SCRIPTS,
    kohya=Kohya(
        script="train_network.py",
        full_script="train_db.py",
        full_text_rates=("learning_rate_te",),
        full_trains_text_encoder=True,
        module="networks.lora",
        adapted=shared.UNET_TRANSFORMERS,
        lycoris_adapts_more=True,
    ),
    ai_toolkit=AiToolkit(names=("sd1", "sd15", "sd2"), switch="is_v2"),
    onetrainer=OneTrainer(
        names=tuple(f"stable_diffusion_{name}" for name in ("15", "20", "20_base", "21", "21_base")),
        presets={"attn-mlp": "attentions", "attn-only": "attn"},
    ),
    is_assumed=True,
    clips=1,
)

_XL_TEXT_RATES = ("learning_rate_te1", "learning_rate_te2")
SDXL_OTHER_TRAINERS = OtherTrainers(
    layers=OTHER_TRAINERS.layers,
    diffusers=_XL_SCRIPTS,
    # Its network_module is that of SD, so for an adapter only a script's name tells the two apart.
    kohya=Kohya(
        script="sdxl_train_network.py",
        full_script="sdxl_train.py",
        full_text_rates=_XL_TEXT_RATES,
        telling_keys=_XL_TEXT_RATES,
        adapted=shared.UNET_TRANSFORMERS,
        reads_clip_skip=False,
    ),
    kohya_gui=KohyaGui(checkbox="sdxl", unused_fields="sdxl_*"),
    ai_toolkit=AiToolkit(names=("sdxl",), switch="is_xl"),
    onetrainer=replace(OTHER_TRAINERS.onetrainer, names=("stable_diffusion_xl_10_base",)),
    clips=2,
    clip_skip=2,
)
