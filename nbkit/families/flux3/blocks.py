"""FLUX 3's blocks as fused passes. Each takes the stock block's arguments, but with a modulation for each stream."""

from typing import Any

import torch

from nbkit.families.sublayers import Rotary, add_output, attend, attention_inputs, layer_norm, swiglu
from nbkit.numerics.passes import branch_off, unchanged

Tensor = torch.Tensor


def modulation(layer: Any, temb: Tensor) -> Tensor:
    """The stock layer computes the same row for each token."""
    return layer.linear(temb[:, :1])


def mode_block(block: Any, states: Tensor, rows: Tensor, tables: Any, streams: Tensor | None = None) -> Tensor:
    attn, (shift, scale, gate) = block.attn, (each.flatten(1).unsqueeze(1) for each in rows.chunk(3, dim=-1))
    layers = attn.to_q, attn.to_k, attn.to_v, block.ff.linear_in
    states, parts = branch_off(states, layers, layer_norm, block.norm.eps, scale, shift, streams)
    stream = attention_inputs(parts, (attn.norm_q, attn.norm_k), Rotary.of(tables))
    (attended,) = attend(attn.to_q, [stream], attn.heads)
    states = add_output(states, gate, attn.to_out[0], unchanged, attended, streams=streams)
    return add_output(states, gate, block.ff.linear_out, swiglu_of_halves, parts[3], streams=streams, ends_block=True)


def single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod: Tensor,
    temb_mod_context: Tensor,
    image_rotary_emb: Any,
) -> tuple[Tensor, ...]:
    rows, length = torch.cat([temb_mod_context, temb_mod], dim=1), encoder_hidden_states.shape[1]
    # Text is stream 0, and the image 1. Only the references have a last coordinate, by which they are stream 2.
    numbers = 1 + (image_rotary_emb[1][:, -1] != 0).long()
    numbers[:length] = 0
    streams = (numbers[None, :, None] == torch.arange(rows.shape[1], device=rows.device)).float()
    states = mode_block(
        block, torch.cat([encoder_hidden_states, hidden_states], dim=1), rows, image_rotary_emb, streams
    )
    return states.split([length, hidden_states.shape[1]], dim=1)


def swiglu_of_halves(both: Tensor) -> Tensor:
    return swiglu(*both.chunk(2, dim=-1))
