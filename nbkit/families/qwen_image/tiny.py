"""The tiny models "qwen-image" and "qwen-image-turbo"."""

from typing import Any

import diffusers

from nbkit.families import tiny


def pipeline(name: str) -> Any:
    encoder, processor = tiny.qwen_vl(layers=2)
    sizes = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    transformer = diffusers.QwenImage21Transformer2DModel(1, 4, 4, context_in_dim=tiny.QWEN_WIDTH, **sizes)
    # The stock pipeline counts on 16 pixels a latent.
    sizes = {"base_dim": 4, "decoder_base_dim": 4, "dim_mult": [1] * 5, "num_res_blocks": 1}
    vae = diffusers.AutoencoderKLQwenImage21(**sizes, **tiny.QWEN_LATENTS)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02)
    parts = {"transformer": transformer, "vae": vae, "text_encoder": encoder, "processor": processor}
    index: dict[str, Any] = {"_class_name": "QwenImage21Pipeline"}
    index |= {"sample_sigmas": [1.0, 0.6]} if name == "qwen-image-turbo" else {}
    return tiny.Folder(index, parts | {"scheduler": scheduler})
