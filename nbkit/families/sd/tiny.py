"""The tiny models "sd1", "sd2" and "sdxl"."""

from typing import Any

import diffusers
import transformers

from nbkit.families import tiny

_BETAS: dict[str, Any] = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def pipeline(name: str) -> Any:
    scheduler: Any
    if name == "sd1":
        scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, **_BETAS)
        # Most tests use this one. With attention in its middle block alone, they take a third less time.
        unet = _unet(attention="", cross_attention_dim=tiny.CLIP_WIDTH)
    else:
        scheduler = diffusers.DDIMScheduler(prediction_type="v_prediction", clip_sample=False, **_BETAS)
        unet = _unet(cross_attention_dim=tiny.CLIP_WIDTH, use_linear_projection=True)
    return diffusers.StableDiffusionPipeline(
        tiny.vae(), *tiny.clip(tiny.CLIP_WIDTH), unet, scheduler, None, None, None, False
    )


def xl_pipeline(name: str) -> Any:
    first, tokenizer = tiny.clip(tiny.CLIP_WIDTH)
    second, second_tokenizer = tiny.clip(tiny.SECOND_WIDTH, transformers.CLIPTextModelWithProjection)
    unet = _unet(
        cross_attention_dim=tiny.CLIP_WIDTH + tiny.SECOND_WIDTH,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=tiny.SECOND_WIDTH + 6 * 4,
    )
    scheduler = diffusers.EulerDiscreteScheduler(timestep_spacing="leading", **_BETAS)
    vae = tiny.vae(scaling_factor=0.13025)
    return diffusers.StableDiffusionXLPipeline(vae, first, second, tokenizer, second_tokenizer, unet, scheduler)


def _unet(attention: str = "CrossAttn", **options: Any) -> Any:
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", f"{attention}DownBlock2D"),
        up_block_types=(f"{attention}UpBlock2D", "UpBlock2D"),
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        **options,
    )
