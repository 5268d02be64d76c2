"""What other trainers call Z-Image, and how they train it."""

from nbkit.families import other_trainers as shared
from nbkit.families.other_trainers import AiToolkit, Kohya, OneTrainer, OtherTrainers, Script, flags, within

_BLOCK = shared.attention("attention", "to_out.0") + "feed_forward.w1 feed_forward.w2 feed_forward.w3"
_IN_LAYERS = "^layers.*(attention|feed_forward)"
_SCRIPT = Script(
    "train_dreambooth_lora_z_image.py",
    shared.FSDP_LORA | flags(output_dir="z-image-dreambooth-lora"),
    shared.ATTENTION_LAYERS,
    ignores=("guidance_scale",),
    shift=6,
    distilled_shift=3,
)

OTHER_TRAINERS = OtherTrainers(
    layers=within("layers", f"{_BLOCK} adaLN_modulation.0", 30)
    | within("noise_refiner", f"{_BLOCK} adaLN_modulation.0", 2)
    | within("context_refiner", _BLOCK, 2)
    | within("all_final_layer", "2-1.linear 2-1.adaLN_modulation.1")
    | within("", "all_x_embedder.2-1 t_embedder.mlp.0 t_embedder.mlp.2 cap_embedder.1"),
    diffusers=(_SCRIPT,),
    kohya=Kohya(
        script="zimage_train_network.py",
        full_script="zimage_train.py",
        module="networks.lora_zimage",
        adapted=_IN_LAYERS,
        adapts_text_encoder=False,
        reads_timestep_range=True,
    ),
    ai_toolkit=AiToolkit(names=("zimage",), in_blocks=r"^layers\.", shift=3.0),
    onetrainer=OneTrainer(
        names=("z_image",), presets={"attn-mlp": _IN_LAYERS, "attn-only": "^layers.*attention", "blocks": "layers"}
    ),
    guidance_from_zero=True,
    distilled=r"z.?image.turbo|turbo[^/\\]*[/\\]*$",
)
