"""Tables of kohya's sd-scripts and musubi-tuner: their choices, and the keys that have no setting."""

from nbkit.importers.keys import Rules
from nbkit.importers.translation import D_ADAPTATION

# Beside each family's own network_module, which is a LoRA.
ADAPTERS = {"networks.loha": "loha", "networks.lokr": "lokr"}
LYCORIS = "lycoris.kohya"
ALGORITHMS = {"lora": "lora", "locon": "lora", "loha": "loha", "lokr": "lokr"}

OPTIMIZERS = {
    "adamw": "adamw",
    "adamw8bit": "adamw8bit",
    "pagedadamw": "adamw",
    "pagedadamw32bit": "adamw",
    "pagedadamw8bit": "adamw8bit",
    "prodigy": "prodigy",
    "dadaptadam": D_ADAPTATION,
    "adafactor": "adafactor",
    "adamwschedulefree": "adamw_schedulefree",
}
SCHEDULES = ("constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial")
SAMPLERS = {
    "ddim": "ddim",
    "euler": "euler",
    "k_euler": "euler",
    "euler_a": "euler_a",
    "k_euler_a": "euler_a",
    "dpmsolver++": "dpmpp_2m",
}
WEIGHTINGS = {name: name for name in ("uniform", "logit_normal", "mode", "sigma_sqrt", "cosmap")} | {"none": "uniform"}

TAKE_SEVERAL = "network_args optimizer_args lr_scheduler_args text_encoder_lr base_weights*"
# Files that kohya's scripts need beside the denoiser's.
COMPONENTS = ("clip_l", "t5xxl", "ae", "qwen3", "vae", "text_encoder", "llm_adapter_path", "t5_tokenizer_path")
FLOW_KEYS = (
    "timestep_sampling discrete_flow_shift sigmoid_scale weighting_scheme logit_mean logit_std mode_scale "
    "guidance_scale model_prediction_type"
)
UNET_KEYS = (
    "clip_skip min_snr_gamma noise_offset v_parameterization zero_terminal_snr max_token_length sample_sampler "
    "multires_noise_iterations adaptive_noise_scale noise_offset_random_strength debiased_estimation_loss"
)

RULES = Rules(
    unneeded="""
        cache_* *_cache *_cache_* vae_* save_* *huggingface* async_upload metadata_* no_metadata training_comment
        log_* logging_dir wandb_* console_log_* output_config debug_dataset show_timesteps* sample_at_first
        xformers sdpa *_attn flash3 attn_mode use_32bit_attention no_half_vae lowram lowvram highvram mem_eff_save
        fp8_* full_fp16 full_bf16 *blocks_to_swap *block_swap* *offload* split_mode disable_* *fused_backward_pass
        torch_compile compile* dynamo_* cuda_* ddp_* deepspeed zero_stage zero3_* fp16_master_weights_and_gradients
        *data_loader* text_encoder_batch_size *_bucket_reso bucket_* v2 epoch noise_offset_type turbo_dit
        num_cpu_threads_per_process num_machines gpu_ids main_process_port multi_gpu
        huber_* multires_noise_discount ip_noise_gamma_random_strength token_warmup_min validation_seed validate_*
        max_validation_steps lr_scheduler_timescale num_timestep_buckets preserve_distribution_shape
        no_resize_control control_resolution verbose bypass_mode rank_dropout_scale split_qkv foreach fused
        fused_optimizer_groups blockwise_fused_optimizers diffusers_xformers dit_dtype text_encoder_dtype
        skip_latents_validity_check use_safetensors
    """,
    left_out="""
        multires_noise_iterations adaptive_noise_scale noise_offset_random_strength ip_noise_gamma
        debiased_estimation_loss scale_v_pred_loss_like_noise_pred v_pred_like_loss scale_weight_norms rank_dropout
        module_dropout color_aug face_crop_aug_range caption_dropout_every_n_epochs token_warmup_step validation_split
        resize_interpolation apply_t5_attn_mask *_max_token_length no_token_padding stop_text_encoder_training
        use_tucker use_cp use_scalar decompose_both train_norm ggpo_* d0 growth_rate slice_p amsgrad eps
        clip_threshold decay_rate beta1 flow_shift sample_sampler
    """,
    refused={
        "gives all layers one learning rate": """
            loraplus_* *_lr_weight block_lr_zero_threshold network_reg_lrs llm_adapter_lr *_attn_lr mlp_lr mod_lr
            block_lr
        """,
        "gives all layers one rank and alpha": """
            *block_dims *block_alphas *_attn_dim *_mlp_dim *_mod_dim single_dim in_dims network_reg_dims
            rs_lora
        """,
        "chooses layers with target_layers and target_blocks": "exclude_patterns include_patterns",
        "always trains the denoiser": "network_train_text_encoder_only",
        "trains no text encoder but CLIP": "train_t5xxl train_llm_adapter",
        "has only the schedules of lr_schedule": "lr_scheduler_args",
        "trains with the l2 loss": "loss_type",
        "takes captions as they are written": "caption_suffix weighted_captions",
        "separates tags by commas, ||| and ;;;": "caption_separator keep_tokens_separator secondary_separator",
        "reads captions from .txt files or a metadata.jsonl": "in_json metadata_file image_jsonl_file dataset_class",
        "trains on images": "video_directory video_jsonl_file",
        "cannot go on from that trainer's state, but starts from its LoRA as start_from": """
            resume initial_epoch initial_step skip_until_initial_step
        """,
        "does not train that kind of model": "model_type train_inpainting controlnet_* multiple_target",
        "trains the adapter at full strength": "network_multiplier custom_attributes",
    },
    harmless={
        "loss_type": "l2",
        "caption_separator": ",",
        "keep_tokens_separator": "|||",
        "secondary_separator": ";;;",
        "network_multiplier": 1,
        "resize_interpolation": "lanczos",
        "d0": 1e-6,
        "t5xxl_max_token_length": 512,
        "t5_max_token_length": 512,
        "qwen3_max_token_length": 512,
    },
)
