"""What other trainers call FLUX 3 klein, and how they train it. musubi-tuner and OneTrainer do not."""

from dataclasses import replace

from nbkit.families import other_trainers as shared
from nbkit.families.other_trainers import AiToolkit, OtherTrainers, Refusal, Script, flags, within

_SHIFT = 6.93
_BLOCK = shared.attention("attn", "to_out.0") + "ff.linear_in ff.linear_out"
_MODULATION = "image.linear image_cond.linear txt.linear"
_LORA = shared.without(shared.FSDP_LORA, "adam_weight_decay_text_encoder guidance_scale text_encoder_lr") | flags(
    optional="text_encoder_out_layers", caption_dropout=0.0, output_dir="flux-dreambooth-lora"
)
_NOT_FOR_EDITS = """
    class_data_dir class_prompt num_class_images prior_generation_precision prior_loss_weight sample_batch_size
    with_prior_preservation
"""
_SCRIPT = Script(
    "train_dreambooth_lora_flux3_klein.py",
    _LORA,
    (*shared.ATTENTION_LAYERS, "ff.linear_in", "ff.linear_out"),
    shift=_SHIFT,
    refused={
        "text_encoder_out_layers": Refusal(
            "takes every fourth of the text encoder's layers, as the pipeline does", "4 8 12 16 20 24 28 32"
        ),
        "max_sequence_length": Refusal("cuts a caption only at 1040 tokens", r"512|10(24|40)"),
    },
)
_EDIT_SCRIPT = replace(
    _SCRIPT,
    name="train_dreambooth_lora_flux3_klein_img2img.py",
    defaults=shared.EDITS | shared.without(_LORA, _NOT_FOR_EDITS),
)

OTHER_TRAINERS = OtherTrainers(
    layers=within("txt_mode_blocks", _BLOCK, 5)
    | within("mode_blocks.image", _BLOCK, 5)
    | within("mode_blocks.image_cond", _BLOCK, 5)
    | within("single_transformer_blocks", _BLOCK, 28)
    | within("early_stream_modulations", _MODULATION)
    | within("single_stream_modulations", _MODULATION)
    | within("timestep_embedder", "linear_1 linear_2")
    | within("", "x_embedders.image x_embedders.image_cond context_embedder norm_out.linear proj_out"),
    diffusers=(_SCRIPT, _EDIT_SCRIPT),
    ai_toolkit=AiToolkit(
        names=("flux3",),
        in_blocks=r"_blocks\.",
        renamed=".",
        shift=_SHIFT,
        repacks={"black-forest-labs/flux-3-image-klein-comfy": "black-forest-labs/flux-3-image-klein-base"},
    ),
)
