"""Anima's block as fused passes. It takes the stock block's arguments."""

from typing import Any

import torch
from torch.nn import functional

from nbkit.families.sublayers import Rotary, add_output, attend, attention_inputs, gelu, layer_norm
from nbkit.numerics.passes import branch_off, into_linears, unchanged

Tensor = torch.Tensor


def fused_block(
    block: Any,
    states: Tensor,
    text: Tensor,
    embedded_timestep: Tensor,
    temb: Tensor,
    tables: Any,
    positions: Tensor | None,
    text_mask: Tensor | None,
    *_: None,
) -> Tensor:
    def normed_into(layers: list[Any], norm: Any) -> tuple[Tensor, list[Any], Tensor]:
        modulation = norm.linear_2(norm.linear_1(functional.silu(embedded_timestep))) + temb
        shift, scale, gate = modulation.unsqueeze(1).chunk(3, dim=-1)
        return *branch_off(states, layers, layer_norm, norm.norm.eps, scale, shift), gate

    def attended(attn: Any, parts: list[Any], gate: Tensor, rotary: Rotary, mask: Tensor | None) -> Tensor:
        stream = attention_inputs(parts, (attn.norm_q, attn.norm_k), rotary)
        return add_output(states, gate, attn.to_out[0], unchanged, *attend(attn.to_q, [stream], attn.heads, mask))

    own, cross = block.attn1, block.attn2
    states = states if positions is None else states + positions
    states, parts, gate = normed_into([own.to_q, own.to_k, own.to_v], block.norm1)
    states = attended(own, parts, gate, Rotary.of(tables, in_halves=True), None)
    states, parts, gate = normed_into([cross.to_q], block.norm2)
    states = attended(cross, parts + into_linears([cross.to_k, cross.to_v], unchanged, text), gate, Rotary(), text_mask)
    states, parts, gate = normed_into([block.ff.net[0].proj], block.norm3)
    return add_output(states, gate, block.ff.net[2], gelu, parts[0], "none", ends_block=True)
