"""Which layers another trainer adapts, as `target_layers` and `target_blocks`.

A config is read before any model is, so the layers of each architecture are listed here, by diffusers' names.
"""

import re
from collections.abc import Callable

from nbkit.importers.trainers.translation import Translation


def _within(parent: str, endings: str, blocks: int = 0) -> dict[str, str]:
    """Maps full names to the endings that select them. `blocks` is the length of a list of blocks."""
    parents = [f"{parent}.{index}" for index in range(blocks)] or [parent]
    return {f"{each}.{ending}".lstrip("."): ending for each in parents for ending in endings.split()}


def _attention(name: str, more: str = "") -> str:
    return " ".join(f"{name}.{part}" for part in f"to_q to_k to_v {more}".split()) + " "


_TWO_ATTENTIONS = _attention("attn1", "to_out.0") + _attention("attn2", "to_out.0") + "ff.net.0.proj ff.net.2"
_JOINT_ATTENTION = _attention("attn", "to_out.0 add_q_proj add_k_proj add_v_proj to_add_out")
_FLUX_DOUBLE = "ff.net.0.proj ff.net.2 ff_context.net.0.proj ff_context.net.2 norm1.linear norm1_context.linear"
_KLEIN_DOUBLE = "ff.linear_in ff.linear_out ff_context.linear_in ff_context.linear_out"
_KLEIN_MODULATION = "double_stream_modulation_img.linear double_stream_modulation_txt.linear"
_Z_IMAGE = _attention("attention", "to_out.0") + "feed_forward.w1 feed_forward.w2 feed_forward.w3"
_ANIMA_MODULATION = " norm1.linear_1 norm1.linear_2 norm2.linear_1 norm2.linear_2 norm3.linear_1 norm3.linear_2"
_KREA = _attention("attn", "to_out.0 to_gate") + "ff.gate ff.up ff.down"

LAYERS = {
    # SD and SDXL have different blocks, so one block stands for all.
    "unet": _within("up_blocks.0.attentions.0.transformer_blocks.0", _TWO_ATTENTIONS)
    | _within("up_blocks.0.attentions.0", "proj_in proj_out")
    | _within("up_blocks.0.resnets.0", "conv1 conv2 conv_shortcut time_emb_proj")
    | _within("up_blocks.0", "upsamplers.0.conv")
    | _within("down_blocks.0", "downsamplers.0.conv")
    | _within("time_embedding", "linear_1 linear_2")
    | _within("", "conv_in conv_out"),
    "flux": _within("transformer_blocks", _JOINT_ATTENTION + _FLUX_DOUBLE, 19)
    | _within("single_transformer_blocks", _attention("attn") + "proj_mlp proj_out norm.linear", 38)
    | _within("time_text_embed.timestep_embedder", "linear_1 linear_2")
    | _within("", "x_embedder context_embedder norm_out.linear proj_out"),
    "klein": _within("transformer_blocks", _JOINT_ATTENTION + _KLEIN_DOUBLE, 8)
    | _within("single_transformer_blocks", "attn.to_qkv_mlp_proj attn.to_out", 24)
    | _within("time_guidance_embed", "timestep_embedder.linear_1 timestep_embedder.linear_2")
    | _within("", f"{_KLEIN_MODULATION} single_stream_modulation.linear")
    | _within("", "x_embedder context_embedder norm_out.linear proj_out"),
    "z-image": _within("layers", f"{_Z_IMAGE} adaLN_modulation.0", 30)
    | _within("noise_refiner", f"{_Z_IMAGE} adaLN_modulation.0", 2)
    | _within("context_refiner", _Z_IMAGE, 2)
    | _within("all_final_layer", "2-1.linear 2-1.adaLN_modulation.1")
    | _within("", "all_x_embedder.2-1 t_embedder.mlp.0 t_embedder.mlp.2 cap_embedder.1"),
    "anima": _within("transformer_blocks", _TWO_ATTENTIONS + _ANIMA_MODULATION, 28)
    | _within("time_embed", "t_embedder.linear_1 t_embedder.linear_2")
    | _within("", "patch_embed.proj norm_out.linear_1 norm_out.linear_2 proj_out"),
    "krea": _within("transformer_blocks", _KREA, 28)
    | _within("text_fusion.layerwise_blocks", _KREA, 2)
    | _within("text_fusion.refiner_blocks", _KREA, 2)
    | _within("", "img_in time_embed.linear_1 time_embed.linear_2 time_mod_proj text_fusion.projector")
    | _within("", "txt_in.linear_1 txt_in.linear_2 final_layer.linear"),
}
UNET_TRANSFORMERS, UNET_BLOCKS = r"\.attentions\.", r"^(up|down)_blocks"


def names_a_unet_block(text: str) -> bool:
    """A filter that does cannot be tried on the table, where one block stands for all."""
    return bool(re.search(r"(up|down|mid)_block|(blocks|attentions|resnets)\W+\d", text))


def put_layers(run: Translation, name: str, is_adapted: Callable[[str], object]) -> None:
    """Uses the shortest form that selects just those layers. `name` is the key to blame if there are none."""
    if "target_layers" in run.overrides:
        return
    layers = LAYERS[run.architecture]
    if not (chosen := [layer for layer in layers if is_adapted(layer)]):
        run.refuse(name, "finds no layer that it selects", "target_layers")
        return
    endings = tuple(dict.fromkeys(layers[layer] for layer in chosen))
    matching = [layer for layer in layers if f".{layer}".endswith(tuple(f".{ending}" for ending in endings))]
    if matching == chosen:
        run.put(target_layers=endings)
        return
    # Whole lists of blocks, or else single blocks.
    for pattern in (r"\.\d+\.", r"(?<=\d)\."):
        blocks = tuple(dict.fromkeys(re.split(pattern, layer)[0] for layer in chosen))
        if [layer for layer in matching if layer.startswith(tuple(f"{block}." for block in blocks))] == chosen:
            run.put(target_layers=endings, target_blocks=blocks)
            return
    run.put(target_layers=tuple(chosen))
