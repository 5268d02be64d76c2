"""What other trainers call Krea 2, and how they train it."""

from nbkit.families import other_trainers as shared
from nbkit.families.other_trainers import AiToolkit, Kohya, OneTrainer, OtherTrainers, Script, flags, within

_BLOCK = shared.attention("attn", "to_out.0 to_gate") + "ff.gate ff.up ff.down"
_SHIFT = shared.ShiftBySize(6400)
# fmt: off
_LORA = shared.without(
    shared.BUCKETED_LORA, "adam_weight_decay_text_encoder guidance_scale prior_generation_precision text_encoder_lr"
) | flags(
    optional="validation_model_path",
    caption_dropout=0.0, learning_rate=3e-4, lora_alpha=32, output_dir="krea2-dreambooth-lora", rank=32,
    validation_guidance_scale=0.0, validation_num_inference_steps=8,
)
_LORA_LAYERS = (
    *shared.ATTENTION_LAYERS, "to_gate", "ff.up", "ff.down", "img_in", "final_layer.linear", "text_fusion.projector",
    "txt_in.linear_1", "txt_in.linear_2", "time_embed.linear_1", "time_embed.linear_2", "time_mod_proj",
)
# fmt: on

OTHER_TRAINERS = OtherTrainers(
    layers=within("transformer_blocks", _BLOCK, 28)
    | within("text_fusion.layerwise_blocks", _BLOCK, 2)
    | within("text_fusion.refiner_blocks", _BLOCK, 2)
    | within("", "img_in time_embed.linear_1 time_embed.linear_2 time_mod_proj text_fusion.projector")
    | within("", "txt_in.linear_1 txt_in.linear_2 final_layer.linear"),
    diffusers=(Script("train_dreambooth_lora_krea2.py", _LORA, _LORA_LAYERS, shift=1),),
    kohya=Kohya(
        script="krea2_train_network.py",
        module="networks.lora_krea2",
        adapted=".",
        adapts_text_encoder=False,
        reads_timestep_range=True,
        shifts_by_size={"krea2_shift": _SHIFT},
    ),
    ai_toolkit=AiToolkit(names=("krea2",), in_blocks=r"blocks\.", renamed="."),
    onetrainer=OneTrainer(
        names=("krea_2",), presets={"attn-mlp": "attn|ff", "attn-only": "attn", "blocks": "transformer_blocks"}
    ),
    guidance_from_zero=True,
    shift_by_size=_SHIFT,
    distilled=r"krea.?2.turbo",
)
