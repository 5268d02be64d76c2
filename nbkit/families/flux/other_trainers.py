"""What other trainers call FLUX.1, and how they train it."""

from nbkit.families import other_trainers as shared
from nbkit.families.other_trainers import AiToolkit, Kohya, KohyaGui, OneTrainer, OtherTrainers, Script, flags, within

_DOUBLE = "ff.net.0.proj ff.net.2 ff_context.net.0.proj ff_context.net.2 norm1.linear norm1_context.linear"
# fmt: off
_LORA = shared.FLOW_LORA | flags(output_dir="flux-dreambooth-lora")
_LORA_LAYERS = (
    "attn.to_k", "attn.to_q", "attn.to_v", "attn.to_out.0", "attn.add_k_proj", "attn.add_q_proj", "attn.add_v_proj",
    "attn.to_add_out", "ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2",
)
_SCRIPTS = (
    Script("train_dreambooth_flux.py", shared.FLOW | shared.LANCZOS | flags(
        "enable_npu_flash_attention", max_sequence_length=77, output_dir="flux-dreambooth"
    ), differences={"max_sequence_length": "The script gives T5 77 tokens, and nbkit 512, as FLUX's pipeline does."}),
    Script("train_dreambooth_lora_flux.py", _LORA | flags("enable_npu_flash_attention"), _LORA_LAYERS),
    Script("train_dreambooth_lora_flux_advanced.py", _LORA | shared.PIVOTAL | flags(
        "enable_t5_ti", "initializer_concept", train_transformer_frac=1.0
    ), _LORA_LAYERS),
)
# fmt: on

OTHER_TRAINERS = OtherTrainers(
    layers=within("transformer_blocks", shared.JOINT_ATTENTION + _DOUBLE, 19)
    | within("single_transformer_blocks", shared.attention("attn") + "proj_mlp proj_out norm.linear", 38)
    | within("time_text_embed.timestep_embedder", "linear_1 linear_2")
    | within("", "x_embedder context_embedder norm_out.linear proj_out"),
    diffusers=_SCRIPTS,
    kohya=Kohya(
        script="flux_train_network.py",
        full_script="flux_train.py",
        module="networks.lora_flux",
        telling_keys=("t5xxl", "ae"),
        discrete_flow_shift=3.0,
        shifts_by_size={"flux_shift": shared.ShiftBySize()},
        samples_by_guidance_scale=True,
        harmless={"model_type": "flux"},
    ),
    kohya_gui=KohyaGui(
        checkbox="flux1_checkbox",
        lora_type="flux1",
        network_args="*_attn_dim *_mlp_dim *_mod_dim single_dim in_dims train_*_block_indices split_qkv train_t5xxl",
        implied_args={"split_mode": {"train_blocks": "single"}},
        own_fields="""
            timestep_sampling discrete_flow_shift sigmoid_scale guidance_scale model_prediction_type ae clip_l t5xxl*
            apply_t5_attn_mask model_type
        """,
        unused_fields="flux1_*",
    ),
    ai_toolkit=AiToolkit(names=("flux",), switch="is_flux", shift_names=("flux_shift",)),
    onetrainer=OneTrainer(
        names=("flux_dev_1",),
        presets={"attn-mlp": r"attn|ff\.net|proj_mlp", "attn-only": "attn", "blocks": "transformer_block"},
    ),
    clips=1,
    embeds_guidance=True,
    distilled="schnell",
)
