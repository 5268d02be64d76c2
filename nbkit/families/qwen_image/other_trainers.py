"""What other trainers call Qwen-Image 2.1, and how they train it. OneTrainer does not.

Each has other names for the first Qwen-Image and its Edit, which have another architecture.
"""

from dataclasses import replace

from nbkit.families import other_trainers as shared
from nbkit.families.other_trainers import AiToolkit, Kohya, OtherTrainers, Script, ShiftBySize, flags, within

_BLOCK = shared.attention("attn", "to_out.0") + "img_mlp.gate_layer img_mlp.proj img_mlp.out"
_SHIFT = ShiftBySize(8192, 0.9)
# fmt: off
_LORA = shared.without(shared.BUCKETED_LORA, """
    adam_weight_decay_text_encoder do_fp8_training guidance_scale max_sequence_length prior_generation_precision
    text_encoder_lr
""") | flags(
    caption_dropout=0.0, lora_alpha=16, output_dir="hidream-dreambooth-lora", rank=16, validation_num_inference_steps=40
)
# fmt: on
_SCRIPT = Script("train_dreambooth_lora_qwenimage21.py", _LORA, shared.ATTENTION_LAYERS, shift=1)
_EDIT_SCRIPT = replace(_SCRIPT, name="train_dreambooth_lora_qwenimage21_img2img.py", defaults=shared.EDITS | _LORA)

OTHER_TRAINERS = OtherTrainers(
    layers=within("transformer_blocks", _BLOCK, 32)
    | within("time_text_embed", "timestep_embedder.linear_1 timestep_embedder.linear_2")
    | within("", "txt_in.in_layer txt_in.out_layer img_in modulation.1 norm_out.linear proj_out"),
    diffusers=(_SCRIPT, _EDIT_SCRIPT),
    kohya=Kohya(
        script="qwen_image_21_train_network.py",
        module="networks.lora_qwen_image_21",
        adapts_text_encoder=False,
        reads_timestep_range=True,
        shifts_by_size={"qwen_shift": _SHIFT},
    ),
    ai_toolkit=AiToolkit(
        names=("qwen_image_2",),
        # Its gate_up is gate_layer and proj in one.
        renamed="gate|up|proj|layer",
        repacks={"Comfy-Org/Qwen-Image-2.1": "Qwen/Qwen-Image-2.1"},
        transparency_switch="rgba",
    ),
    shift_by_size=_SHIFT,
    size_multiple=32,
    without_adapter="a LoRA of the base model tends to decay into texture",
)
