"""Key names that several families share: Black Forest Labs', for a transformer of double- and single-stream blocks."""

import re

from nbkit.loading.layouts import ComponentConfig, FileKey

DEPTHS = {"num_layers": "(double|transformer)_blocks", "num_single_layers": "single_(transformer_)?blocks"}
_OUTSIDE_BLOCKS = {"x_embedder": "img_in", "context_embedder": "txt_in", "proj_out": "final_layer.linear"}
_OUTSIDE_BLOCKS |= {"norm_out.linear": "final_layer.adaLN_modulation.1"}
for _ours, _theirs in {"timestep": "time", "text": "vector", "guidance": "guidance"}.items():
    _OUTSIDE_BLOCKS[f"time_text_embed.{_ours}_embedder.linear_1"] = f"{_theirs}_in.in_layer"
    _OUTSIDE_BLOCKS[f"time_text_embed.{_ours}_embedder.linear_2"] = f"{_theirs}_in.out_layer"
_DOUBLE = {
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "attn.norm_q": "img_attn.norm.query_norm",
    "attn.norm_k": "img_attn.norm.key_norm",
    "attn.norm_added_q": "txt_attn.norm.query_norm",
    "attn.norm_added_k": "txt_attn.norm.key_norm",
    "ff.net.0.proj": "img_mlp.0",
    "ff.net.2": "img_mlp.2",
    "ff_context.net.0.proj": "txt_mlp.0",
    "ff_context.net.2": "txt_mlp.2",
}
_SINGLE = {"norm.linear": "modulation.lin", "proj_out": "linear2"}
_SINGLE |= {"attn.norm_q": "norm.query_norm", "attn.norm_k": "norm.key_norm"}
_DOUBLE_FUSED = {f"attn.to_{letter}": ("img_attn.qkv", (row, 3)) for row, letter in enumerate("qkv")}
_DOUBLE_FUSED |= {f"attn.add_{letter}_proj": ("txt_attn.qkv", (row, 3)) for row, letter in enumerate("qkv")}
_SINGLE_FUSED = {
    name: ("linear1", (row, 7)) for row, name in enumerate(("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"))
}


def transformer_key(name: str, config: ComponentConfig) -> FileKey:
    layer, _, kind = name.rpartition(".")
    if not (match := re.fullmatch(r"(single_)?transformer_blocks\.(\d+)\.(.+)", layer)):
        return FileKey(f"{_OUTSIDE_BLOCKS[layer]}.{kind}", swapped=layer == "norm_out.linear")
    block, plain, fused = ("single", _SINGLE, _SINGLE_FUSED) if match[1] else ("double", _DOUBLE, _DOUBLE_FUSED)
    inner, share = fused.get(match[3]) or (plain[match[3]], None)
    return FileKey(f"{block}_blocks.{match[2]}.{inner}.{'scale' if inner.endswith('_norm') else kind}", share)
