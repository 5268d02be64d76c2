"""The tiny models "z-image" and "z-image-turbo"."""

from typing import Any

import diffusers
import torch
import transformers

from nbkit.families import tiny


def pipeline(name: str) -> Any:
    config, tokenizer = tiny.qwen()
    encoder = transformers.Qwen3Model(transformers.Qwen3Config(**config))
    sizes = {"dim": 32, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "axes_dims": [4, 6, 6]}
    transformer = diffusers.ZImageTransformer2DModel(in_channels=4, cap_feat_dim=tiny.QWEN_WIDTH, **sizes)
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0 if name == "z-image-turbo" else 6.0)
    vae = tiny.vae(scaling_factor=0.3611, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False)
    return diffusers.ZImagePipeline(scheduler, vae, encoder, tokenizer, transformer)
