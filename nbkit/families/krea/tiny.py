"""The tiny models "krea" and "krea-turbo"."""

from typing import Any

import diffusers
import torch
import transformers

from nbkit.families import tiny


def pipeline(name: str) -> Any:
    text, tokenizer = tiny.qwen(layers=3)
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": tiny.QWEN_WIDTH}
    vision |= {"patch_size": 2, "num_position_embeddings": 4}
    encoder = transformers.Qwen3VLModel(transformers.Qwen3VLConfig(text_config=text, vision_config=vision))
    transformer = diffusers.Krea2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        num_key_value_heads=1,
        axes_dims_rope=(4, 6, 6),
        intermediate_size=64,
        text_hidden_dim=tiny.QWEN_WIDTH,
        num_text_layers=2,
        text_num_attention_heads=1,
        text_num_key_value_heads=1,
        text_intermediate_size=16,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
    )
    for key, parameter in transformer.named_parameters():
        if key.endswith("scale_shift_table"):
            torch.nn.init.normal_(parameter, std=0.5)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    parts = scheduler, tiny.qwen_image_vae(), encoder, tokenizer, transformer
    return diffusers.Krea2Pipeline(*parts, text_encoder_select_layers=(1, 2), is_distilled=name == "krea-turbo")
