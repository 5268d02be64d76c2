"""FLUX.1's blocks as fused passes. Each takes the stock block's arguments."""

from typing import Any

import torch
from torch.nn import functional

from nbkit.families.sublayers import (
    Rotary,
    add_output,
    attend,
    attention_inputs,
    beside,
    double_stream_attention,
    gelu,
    layer_norm,
)
from nbkit.numerics.passes import branch_off

Tensor = torch.Tensor


def double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any,
    joint_attention_kwargs: object = None,
) -> tuple[Tensor, ...]:
    modulations = [_modulation(norm, temb, 6) for norm in (block.norm1_context, block.norm1)]
    streams = double_stream_attention(block, encoder_hidden_states, hidden_states, modulations, image_rotary_emb)
    outputs = []
    for states, (*_, shift, scale, gate), ff in zip(streams, modulations, (block.ff_context, block.ff), strict=True):
        states, (wide,) = branch_off(states, [ff.net[0].proj], layer_norm, block.norm2.eps, scale, shift)
        outputs.append(add_output(states, gate, ff.net[2], gelu, wide, "tanh", ends_block=True))
    return tuple(outputs)


def single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any,
    joint_attention_kwargs: object = None,
) -> tuple[Tensor, ...]:
    attn, (shift, scale, gate) = block.attn, _modulation(block.norm, temb, 3)
    states = torch.cat([encoder_hidden_states, hidden_states], dim=1)
    layers = attn.to_q, attn.to_k, attn.to_v, block.proj_mlp
    states, parts = branch_off(states, layers, layer_norm, block.norm.norm.eps, scale, shift)
    stream = attention_inputs(parts, (attn.norm_q, attn.norm_k), Rotary.of(image_rotary_emb))
    (attended,) = attend(attn.to_q, [stream], attn.heads)
    states = add_output(states, gate, block.proj_out, beside, attended, gelu, parts[3], "tanh", ends_block=True)
    return states.split([encoder_hidden_states.shape[1], hidden_states.shape[1]], dim=1)


def _modulation(norm: Any, temb: Tensor, count: int) -> tuple[Tensor, ...]:
    return norm.linear(functional.silu(temb)).unsqueeze(1).chunk(count, dim=-1)
