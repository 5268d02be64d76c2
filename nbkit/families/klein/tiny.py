"""The tiny models "klein" and "klein-distilled"."""

from typing import Any

import diffusers
import transformers

from nbkit.families import tiny


def pipeline(name: str) -> Any:
    # The stock pipeline reads the 27th layer.
    config, tokenizer = tiny.qwen(layers=28)
    encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**config, tie_word_embeddings=True))
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        axes_dims_rope=(4, 4, 4, 4),
        joint_attention_dim=3 * tiny.QWEN_WIDTH,
        guidance_embeds=False,
    )
    vae = tiny.patch_vae(diffusers.AutoencoderKLFlux2)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    return diffusers.Flux2KleinPipeline(scheduler, vae, encoder, tokenizer, transformer, name == "klein-distilled")
