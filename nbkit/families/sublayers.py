"""The passes that transformer blocks are made of, and the sublayers that they make. See `numerics/passes.py`.

A family's `fused_blocks` are built from these. Each must give what the stock block gives.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from nbkit.numerics.arithmetic import arithmetic_of
from nbkit.numerics.passes import Pass, branch_off, into_linears, run_pass, unchanged
from nbkit.numerics.scales import Activation

Tensor = torch.Tensor

# Passes.


def by_token(rows: Tensor, streams: Tensor | None) -> Tensor:
    """Each token's own, of rows that lie side by side. `streams` is (1, tokens, rows), and is 1 for that row."""
    if streams is None:
        return rows
    return reduce(torch.add, map(torch.mul, rows.chunk(streams.shape[-1], dim=-1), streams.split(1, dim=-1)))


def layer_norm(states: Tensor, eps: float, scale: Tensor, shift: Any, streams: Tensor | None = None) -> Tensor:
    normed = functional.layer_norm(states, states.shape[-1:], eps=eps) * (1 + by_token(scale, streams))
    return normed if shift is None else normed + by_token(shift, streams)


def rms_norm(states: Tensor, eps: float, gain: Tensor, shift: Tensor | None = None) -> Tensor:
    normed = states * (states.square().mean(-1, keepdim=True) + eps).rsqrt() * gain
    return normed if shift is None else normed + shift


def head_norm(states: Tensor, eps: float, gain: Tensor, cos: Any, sin: Any, in_halves: bool, copies: int) -> Tensor:
    """With any rotary embedding. It turns neighbouring numbers, or one from each half of the head."""
    heads = rms_norm(states.unflatten(-1, (-1, len(gain))), eps, gain)
    if cos is not None:
        shape, dim = ((2, -1), -2) if in_halves else ((-1, 2), -1)
        signs = torch.arange(-1, 2, 2, device=states.device).view([1 if size < 0 else 2 for size in shape])
        turned = (heads.unflatten(-1, shape).flip(dim) * signs).flatten(-2)
        heads = heads * cos.unsqueeze(2) + turned * sin.unsqueeze(2)
    return shared_heads(heads.flatten(2), len(gain), copies)


def shared_heads(states: Tensor, size: int, copies: int) -> Tensor:
    """A copy of each head for each head of queries that shares it."""
    return states.unflatten(-1, (-1, 1, size)).expand(-1, -1, -1, copies, -1).flatten(2) if copies > 1 else states


def gelu(states: Tensor, approximate: str) -> Tensor:
    return functional.gelu(states, approximate=approximate)


def swiglu(gates: Tensor, values: Tensor) -> Tensor:
    return functional.silu(gates) * values


def beside(attended: Tensor, activation: Pass, *inputs: Any) -> tuple[Tensor, Tensor]:
    """For a block that runs its attention and its feed-forward layer side by side."""
    return attended, activation(*inputs)


def gated(states: Tensor, gate: Tensor, change: Tensor, streams: Tensor | None) -> Tensor:
    return states + by_token(gate, streams) * change


# Sublayers.


class Rotary(NamedTuple):
    """Each is (batch or 1, tokens, a head's size)."""

    cos: Tensor | None = None
    sin: Tensor | None = None
    in_halves: bool = False

    @classmethod
    def of(cls, tables: Sequence[Tensor], tokens: slice = slice(None), in_halves: bool = False) -> "Rotary":
        """From diffusers' two tables."""
        return cls(tables[0][None, tokens], tables[1][None, tokens], in_halves)

    @classmethod
    def of_complex(cls, turns: Tensor) -> "Rotary":
        """From one complex number for each pair of features."""
        return cls(turns.real.repeat_interleave(2, dim=-1), turns.imag.repeat_interleave(2, dim=-1))


def normed_heads(states: Activation, norm: Any, rotary: Rotary, gain: Any = None, copies: int = 1) -> Activation:
    gain = norm.weight if gain is None else gain
    return run_pass(head_norm, states, norm.eps, gain, *rotary, copies, dtype=states.scaled.values.dtype)


def attention_inputs(parts: Sequence[Activation], norms: Sequence[Any], rotary: Rotary) -> list[Activation]:
    """From queries, keys and values as their layers gave them."""
    return [normed_heads(parts[0], norms[0], rotary), normed_heads(parts[1], norms[1], rotary), parts[2]]


def attend(layer: Any, streams: Sequence[Sequence[Activation]], heads: int, mask: Any = None) -> list[Activation]:
    """In the arithmetic of this linear layer."""
    return arithmetic_of(layer).attend(streams, heads, mask)


def add_output(
    states: Tensor,
    gate: Tensor,
    layer: Any,
    function: Pass,
    *inputs: Any,
    streams: Any = None,
    ends_block: bool = False,
) -> Tensor:
    """`states + gate * layer(function(*inputs))`."""
    linear_in = () if gate.requires_grad else (0, 2)
    if not (changes := into_linears([layer], function, *inputs, ends_block=ends_block and bool(linear_in))):
        return states
    return run_pass(gated, states, gate, changes[0], streams, dtype=states.dtype, linear_in=linear_in).scaled.values


def double_stream_attention(
    block: Any, text: Tensor, image: Tensor, modulations: Sequence[Sequence[Tensor]], tables: Sequence[Tensor]
) -> list[Tensor]:
    """Both streams after their joint attention. Each has its modulation, which starts with shift, scale and gate."""
    attn, length, streams, both = block.attn, text.shape[1], [], [text, image]
    layers = (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj), (attn.to_q, attn.to_k, attn.to_v)
    norms = (attn.norm_added_q, attn.norm_added_k), (attn.norm_q, attn.norm_k)
    for at, tokens in enumerate((slice(length), slice(length, None))):
        shift, scale, *_ = modulations[at]
        both[at], parts = branch_off(both[at], layers[at], layer_norm, block.norm2.eps, scale, shift)
        streams.append(attention_inputs(parts, norms[at], Rotary.of(tables, tokens)))
    outputs = zip(both, modulations, (attn.to_add_out, attn.to_out[0]), strict=True)
    return [
        add_output(states, modulation[2], layer, unchanged, attended)
        for (states, modulation, layer), attended in zip(outputs, attend(attn.to_q, streams, attn.heads), strict=True)
    ]
