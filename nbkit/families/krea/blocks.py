"""Krea 2's block as fused passes. It takes the stock block's arguments."""

from typing import Any

import torch

from nbkit.families.sublayers import Rotary, add_output, attend, normed_heads, rms_norm, shared_heads, swiglu
from nbkit.numerics.passes import branch_off, run_pass

Tensor = torch.Tensor


def fused_block(block: Any, states: Tensor, temb: Tensor, tables: Any, attention_mask: Any = None) -> Tensor:
    def normed_into(layers: list[Any], norm: Any, scale: Tensor, shift: Tensor) -> tuple[Tensor, list[Any]]:
        return branch_off(states, layers, rms_norm, norm.eps, (1 + norm.weight) * (1 + scale), shift)

    attn, ff, rotary = block.attn, block.ff, Rotary.of(tables)
    scale, shift, gate, *later = (temb.unflatten(-1, (6, -1)) + block.scale_shift_table).unbind(-2)
    layers = [attn.to_q, attn.to_k, attn.to_v, attn.to_gate]
    states, (query, key, value, gates) = normed_into(layers, block.norm1, scale, shift)
    copies = attn.num_heads // attn.num_kv_heads
    stream = (
        normed_heads(query, attn.norm_q, rotary, 1 + attn.norm_q.weight),
        normed_heads(key, attn.norm_k, rotary, 1 + attn.norm_k.weight, copies),
        run_pass(shared_heads, value, attn.head_dim, copies, dtype=value.scaled.values.dtype, bound=value.grad.bound),
    )
    (attended,) = attend(attn.to_q, [stream], attn.num_heads, attention_mask)
    states = add_output(states, gate, attn.to_out[0], sigmoid_gate, attended, gates)
    scale, shift, gate = later
    states, halves = normed_into([ff.gate, ff.up], block.norm2, scale, shift)
    return add_output(states, gate, ff.down, swiglu, *halves, ends_block=True)


def sigmoid_gate(attended: Tensor, gates: Tensor) -> Tensor:
    return attended * gates.sigmoid()
