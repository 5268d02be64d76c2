"""Z-Image's block as fused passes. It takes the stock block's arguments."""

from typing import Any

import torch

from nbkit.families.sublayers import Rotary, attend, attention_inputs, rms_norm, swiglu
from nbkit.numerics.passes import branch_off, into_linears, run_pass, unchanged

Tensor = torch.Tensor


def fused_block(block: Any, states: Tensor, mask: Any, turns: Tensor, time: Tensor | None = None, *_: None) -> Tensor:
    attn, ff, eps = block.attention, block.feed_forward, block.attention_norm1.eps
    norms = block.attention_norm1, block.attention_norm2, block.ffn_norm1, block.ffn_norm2
    # The text's own blocks have no modulation. With gains of the same shape, they share the others' kernels.
    gains = [norm.weight.view(1, 1, -1) for norm in norms]
    if block.modulation:
        parts = block.adaLN_modulation(time).unsqueeze(1).chunk(4, dim=-1)
        gains = [gains[at] * (part.tanh() if at % 2 else 1 + part) for at, part in enumerate(parts)]
    rotary = Rotary.of_complex(turns)
    states, heads = branch_off(states, [attn.to_q, attn.to_k, attn.to_v], rms_norm, eps, gains[0])
    stream = attention_inputs(heads, (attn.norm_q, attn.norm_k), rotary)
    (attended,) = attend(attn.to_q, [stream], attn.heads, None if mask is None else mask[:, None, None])
    (change,) = into_linears([attn.to_out[0]], unchanged, attended)
    states = run_pass(add_normed, states, change, eps, gains[1], dtype=states.dtype).scaled.values
    states, halves = branch_off(states, [ff.w1, ff.w3], rms_norm, eps, gains[2])
    (change,) = into_linears([ff.w2], swiglu, *halves)
    return run_pass(add_normed, states, change, eps, gains[3], dtype=states.dtype).scaled.values


def add_normed(states: Tensor, change: Tensor, eps: float, gain: Tensor) -> Tensor:
    return states + rms_norm(change, eps, gain)
