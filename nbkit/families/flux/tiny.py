"""The tiny models "flux-dev" and "flux-schnell"."""

from typing import Any

import diffusers

from nbkit.families import tiny


def pipeline(name: str) -> Any:
    dev = name == "flux-dev"
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=1,
        axes_dims_rope=(4, 6, 6),
        joint_attention_dim=tiny.SECOND_WIDTH,
        pooled_projection_dim=tiny.CLIP_WIDTH,
        guidance_embeds=dev,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0 if dev else 1.0, use_dynamic_shifting=dev)
    vae = tiny.vae(scaling_factor=0.3611, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False)
    return diffusers.FluxPipeline(scheduler, vae, *tiny.clip(tiny.CLIP_WIDTH), *tiny.t5(), transformer)
