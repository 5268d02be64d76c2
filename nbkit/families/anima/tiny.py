"""The tiny model "anima"."""

from typing import Any

import diffusers
import transformers

from nbkit.families import tiny


def pipeline(name: str) -> Any:
    (config, tokenizer), t5_tokenizer = tiny.qwen(), tiny.t5()[1]
    sizes = {"target_dim": 16, "model_dim": 16, "num_layers": 1, "num_attention_heads": 2}
    transformer = diffusers.CosmosTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        text_embed_dim=16,
        adaln_lora_dim=8,
        extra_pos_embed_type=None,
    )
    (modular := diffusers.AnimaModularPipeline()).register_components(
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(**config)),
        tokenizer=tokenizer,
        text_conditioner=diffusers.AnimaTextConditioner(tiny.QWEN_WIDTH, target_vocab_size=len(t5_tokenizer), **sizes),
        t5_tokenizer=t5_tokenizer,
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=tiny.qwen_image_vae(),
    )
    return modular
