"""What other trainers call FLUX.2 klein, and how they train it."""

from dataclasses import replace

from nbkit.families import other_trainers as shared
from nbkit.families.other_trainers import AiToolkit, Kohya, OneTrainer, OtherTrainers, Refusal, Script, flags, within

_DOUBLE = "ff.linear_in ff.linear_out ff_context.linear_in ff_context.linear_out"
_MODULATION = "double_stream_modulation_img.linear double_stream_modulation_txt.linear single_stream_modulation.linear"
_LORA = shared.FSDP_LORA | flags(output_dir="flux-dreambooth-lora")
# to_out is the single blocks' output layer, and to_out.0 that of the double blocks.
_LORA_LAYERS = (*shared.ATTENTION_LAYERS, "to_qkv_mlp_proj", "to_out")
_NOT_FOR_EDITS = """
    class_prompt num_class_images prior_generation_precision prior_loss_weight text_encoder_lr with_prior_preservation
"""
_SCRIPT = Script(
    "train_dreambooth_lora_flux2_klein.py",
    _LORA | flags(optional="text_encoder_out_layers", caption_dropout=0.0),
    _LORA_LAYERS,
    ignores=("guidance_scale",),
    shift=1,
    refused={
        "text_encoder_out_layers": Refusal(
            "takes the text encoder's layers 9, 18 and 27, as the pipeline does", "9 18 27"
        )
    },
    differences={
        "text_encoder_out_layers": (
            "The script takes the text encoder's layers 10, 20 and 30, and nbkit the pipeline's: 9, 18 and 27."
        )
    },
)
_EDIT_SCRIPT = replace(
    _SCRIPT,
    name="train_dreambooth_lora_flux2_klein_img2img.py",
    defaults=shared.EDITS | shared.without(_LORA, _NOT_FOR_EDITS),
    differences={},
)

OTHER_TRAINERS = OtherTrainers(
    layers=within("transformer_blocks", shared.JOINT_ATTENTION + _DOUBLE, 8)
    | within("single_transformer_blocks", "attn.to_qkv_mlp_proj attn.to_out", 24)
    | within("time_guidance_embed", "timestep_embedder.linear_1 timestep_embedder.linear_2")
    | within("", f"{_MODULATION} x_embedder context_embedder norm_out.linear proj_out"),
    diffusers=(_SCRIPT, _EDIT_SCRIPT),
    kohya=Kohya(
        script="flux_2_train_network.py",
        module="networks.lora_flux_2",
        telling_keys=("model_version",),
        model_version="klein",
        adapts_text_encoder=False,
        reads_timestep_range=True,
        shifts_by_size={"flux2_shift": shared.ShiftBySize()},
        samples_by_guidance_scale=True,
    ),
    ai_toolkit=AiToolkit(names=("flux2_klein_4b", "flux2_klein_9b"), renamed="."),
    onetrainer=OneTrainer(names=("flux_2",), presets={"blocks": "transformer_block"}),
    shift_by_size=None,
)
