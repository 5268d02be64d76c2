"""klein's blocks as fused passes. Each takes the stock block's arguments."""

from typing import Any

import torch

from nbkit.families.sublayers import (
    Rotary,
    add_output,
    attend,
    attention_inputs,
    beside,
    double_stream_attention,
    layer_norm,
    swiglu,
)
from nbkit.numerics.passes import branch_off

Tensor = torch.Tensor


def double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_img: Tensor,
    temb_mod_txt: Tensor,
    image_rotary_emb: Any,
    joint_attention_kwargs: object = None,
) -> tuple[Tensor, ...]:
    modulations = [each.unsqueeze(1).chunk(6, dim=-1) for each in (temb_mod_txt, temb_mod_img)]
    streams = double_stream_attention(block, encoder_hidden_states, hidden_states, modulations, image_rotary_emb)
    outputs = []
    for states, (*_, shift, scale, gate), ff in zip(streams, modulations, (block.ff_context, block.ff), strict=True):
        widths = [ff.linear_out.in_features] * 2
        states, halves = branch_off(states, [ff.linear_in], layer_norm, block.norm2.eps, scale, shift, widths=widths)
        outputs.append(add_output(states, gate, ff.linear_out, swiglu, *halves, ends_block=True))
    return tuple(outputs)


def single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: None,
    temb_mod: Tensor,
    image_rotary_emb: Any,
    joint_attention_kwargs: object = None,
) -> Tensor:
    attn, (shift, scale, gate) = block.attn, temb_mod.unsqueeze(1).chunk(3, dim=-1)
    widths = [attn.inner_dim] * 3 + [attn.mlp_hidden_dim] * 2
    layers = [attn.to_qkv_mlp_proj]
    states, parts = branch_off(hidden_states, layers, layer_norm, block.norm.eps, scale, shift, widths=widths)
    stream = attention_inputs(parts, (attn.norm_q, attn.norm_k), Rotary.of(image_rotary_emb))
    (attended,) = attend(attn.to_out, [stream], attn.heads)
    return add_output(states, gate, attn.to_out, beside, attended, swiglu, *parts[3:], ends_block=True)
