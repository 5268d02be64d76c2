"""The tiny models "flux3" and "flux3-distilled"."""

from typing import Any

import diffusers

from nbkit.families import tiny


def pipeline(name: str) -> Any:
    # The stock pipeline reads the 32nd layer.
    (encoder, processor), is_distilled = tiny.qwen_vl(layers=33), name == "flux3-distilled"
    transformer = diffusers.Flux3Transformer2DModel(
        in_channels=16,
        cond_in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        axes_dims_rope=(4, 4, 4, 4),
        joint_attention_dim=8 * tiny.QWEN_WIDTH,
        flow_map=is_distilled,
    )
    parts = {"transformer": transformer, "vae": tiny.patch_vae(diffusers.AutoencoderKLFlux2), "text_encoder": encoder}
    index = {"_class_name": f"Flux3{'Distilled' * is_distilled}ModularPipeline"}
    index["_blocks_class_name"] = f"Flux3{'Distilled' * is_distilled}AutoBlocks"
    return tiny.Folder(index, parts | {"tokenizer": processor}, subfolders={"tokenizer": "text_encoder"})
