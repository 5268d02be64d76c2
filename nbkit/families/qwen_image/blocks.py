"""Qwen-Image 2.1's block as fused passes. It takes the stock block's arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from nbkit.families.sublayers import Rotary, add_output, attend, attention_inputs, layer_norm, swiglu
from nbkit.numerics.passes import branch_off, unchanged

Tensor = torch.Tensor


def fused_block(
    block: Any,
    hidden_states: Tensor,
    modulation: Tensor,
    rotary_emb: Tensor,
    attention_mask: None,
    target_token_mask: Tensor,
    layer_cache: None,
    kv_cache_mode: None,
    cache_write_slice: None,
    segments: Sequence[tuple[int, int, bool]],
    key_valid: None,
) -> Tensor:
    attn, mlp, eps = block.attn, block.img_mlp, block.img_norm1.eps
    # The modulation's last row is for all that comes before the noisy image.
    rows = torch.stack([modulation[-1:].expand_as(modulation[:-1]), modulation[:-1]], dim=1)
    scale, gate, later_scale, later_gate = (each.flatten(1).unsqueeze(1) for each in rows.chunk(4, dim=-1))
    streams = torch.stack([~target_token_mask, target_token_mask], dim=-1).float()[None]
    rotary = Rotary.of_complex(rotary_emb[None])
    states, parts = branch_off(hidden_states, [attn.to_q, attn.to_k, attn.to_v], layer_norm, eps, scale, None, streams)
    stream = attention_inputs(parts, (attn.norm_q, attn.norm_k), rotary)
    (attended,) = attend(attn.to_q, [stream], attn.heads, _visible(segments, states))
    states = add_output(states, gate.tanh(), attn.to_out[0], unchanged, attended, streams=streams)
    states, halves = branch_off(states, [mlp.gate_layer, mlp.proj], layer_norm, eps, later_scale, None, streams)
    return add_output(states, later_gate.tanh(), mlp.out, swiglu, *halves, streams=streams, ends_block=True)


def _visible(segments: Sequence[tuple[int, int, bool]], states: Tensor) -> Tensor:
    """A token sees those before it, and all of its own image."""
    keys = torch.arange(count := states.shape[1], device=states.device)
    last = keys.clone()
    for start, end, is_text in (*segments, (segments[-1][1], count, False)):
        if not is_text:
            last[start:end] = end - 1
    return (keys <= last[:, None])[None, None]
