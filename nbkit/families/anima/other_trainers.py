"""What other trainers call Anima, and how they train it. diffusers has no script for it."""

from nbkit.families.other_trainers import TWO_ATTENTIONS, AiToolkit, Kohya, KohyaGui, OneTrainer, OtherTrainers, within

_MODULATION = "norm1.linear_1 norm1.linear_2 norm2.linear_1 norm2.linear_2 norm3.linear_1 norm3.linear_2"

OTHER_TRAINERS = OtherTrainers(
    layers=within("transformer_blocks", f"{TWO_ATTENTIONS} {_MODULATION}", 28)
    | within("time_embed", "t_embedder.linear_1 t_embedder.linear_2")
    | within("", "patch_embed.proj norm_out.linear_1 norm_out.linear_2 proj_out"),
    kohya=Kohya(
        script="anima_train_network.py",
        full_script="anima_train.py",
        full_difference="Unless llm_adapter_lr is 0, sd-scripts trains the LLM adapter too, and nbkit does not.",
        module="networks.lora_anima",
        telling_keys=("qwen3",),
        adapted=r"\.(attn\d|ff)\.",
        timestep_sampling="sigmoid",
    ),
    kohya_gui=KohyaGui(checkbox="anima_checkbox", lora_type="anima", prefix="anima_"),
    ai_toolkit=AiToolkit(names=("anima",), shift=3.0),
    onetrainer=OneTrainer(
        names=("anima",), presets={"attn-mlp": "attn|ff", "attn-only": "attn", "blocks": "transformer_block"}
    ),
)
