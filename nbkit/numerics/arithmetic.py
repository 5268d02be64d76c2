"""How a component does its matmuls. `Arithmetic` is the plain way, and `scaled_fp16.py` has the other.

A precision plan holds one for each component. Code elsewhere calls it, and need not know which of the two it has.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional

from nbkit.numerics.autocast import autocast_dtype
from nbkit.numerics.matmuls import Matmuls, concatenated
from nbkit.numerics.scales import Activation, GradScale, Scaled, norm, to_fp16

# A LoRA's down and up matrices, with its scale in the second.
Factors = tuple[torch.Tensor, torch.Tensor]


class Arithmetic:
    """Activations have the weights' dtype, and matmuls are the libraries' own."""

    # Whether a component can keep the libraries' layers, and so their loaders and xformers.
    is_stock: ClassVar[bool] = True
    matmuls: ClassVar[type[Matmuls]] = Matmuls

    def activations(self, storage: torch.dtype) -> torch.dtype:
        return storage

    def replaces(self, layer: str) -> bool:
        """Whether the linear layer of this name must be a `QuantizedLinear`, even if the plan quantizes nothing."""
        return False

    def weight_bounds(self, layer: Any) -> torch.Tensor | None:
        """What `matmuls` needs to know of a `QuantizedLinear`'s weight. It is computed once, on loading."""
        return None

    def prepare_attention(self, denoiser: nn.Module) -> None:
        """Call this once on a loaded denoiser, to train or to sample."""

    def attend(self, streams: Sequence[Sequence[Activation]], heads: int, mask: Any) -> list[Activation]:
        """Attention over the tokens of all streams. Each has its queries, keys and values, and gets its own output."""
        joined = (concatenated([each.scaled.values for each in parts], dim=1) for parts in zip(*streams, strict=True))
        query, key, value = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in joined)
        output = functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)
        outputs = output.split([each[0].scaled.values.shape[1] for each in streams], 1) if streams[1:] else [output]
        return [Activation(Scaled(each), GradScale()) for each in outputs]

    def linear(self, input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """For a weight that is trained."""
        return functional.linear(input, weight)

    def fuses_lora(self, input: torch.Tensor) -> bool:
        """Whether to give a LoRA to `frozen_linears`. That pays in 16 bits."""
        return bool(autocast_dtype(input))

    def checkpointing(self) -> AbstractContextManager[None]:
        """The context in which a checkpointed block saves its inputs."""
        return nullcontext()

    def checkpointed_copies(self, inputs: Sequence[object]) -> int:
        """The bytes of any copies that are then saved in place of these inputs."""
        return 0

    def cache_key(self, storage: torch.dtype) -> str:
        """Part of the name of a component's cached outputs. Runs have it stored, so it must not change."""
        return str(storage)


PLAIN = Arithmetic()


def arithmetic_of(layer: nn.Module) -> Arithmetic:
    """A layer's own, or that of the layer which it adapts."""
    return getattr(getattr(layer, "base_layer", layer), "arithmetic", PLAIN)


def frozen_linears(input: torch.Tensor, layers: Sequence[Any], loras: Sequence[Factors] = ()) -> list[torch.Tensor]:
    """The outputs of frozen linear layers that take the same input. Either each has a LoRA, or none has."""
    rows = input.to(Matmuls.dtype_of(layers[0])).reshape(-1, input.shape[-1])
    down = concatenated([down for down, _ in loras], dim=0) if loras else None
    ups = [up for _, up in loras] if loras else [None for _ in layers]
    outputs = _FrozenLinears.apply(rows, layers, down, *ups)
    return [output.view(*input.shape[:-1], -1) for output in outputs]


class _FrozenLinears(torch.autograd.Function):
    """It asks for each weight again in the backward pass, so a dequantized one is not kept."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, layers: Sequence[Any], down: Any, *ups: Any) -> Any:
        ctx.layers, matmuls = layers, arithmetic_of(layers[0]).matmuls(layers, down, ups)
        input = _by_rows(rows, matmuls.input_bound())
        hidden = matmuls.hidden(input)
        ctx.save_for_backward(*((None, None) if down is None else input[:2]), hidden, down, *ups)
        return tuple(output.dense() for output in matmuls.outputs(input, hidden))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        input, scale, hidden, down, *ups = ctx.saved_tensors
        matmuls = arithmetic_of(ctx.layers[0]).matmuls(ctx.layers, down, ups)
        scaled = [*map(_by_rows, grads, matmuls.grad_bounds())]
        terms: list[Any]
        terms, grad_hidden, grad_ups = matmuls.backward(scaled, hidden, scale, ctx.needs_input_grad[0])
        grad_input: Any = terms[0].dense() if terms else None
        for term in terms[1:]:
            grad_input.addcmul_(term.values, term.scale)
        grad_down = None if down is None else matmuls.grad_down(Scaled(input, scale), grad_hidden)
        return grad_input, None, grad_down, *grad_ups


def _by_rows(rows: torch.Tensor, bound: torch.Tensor | None) -> Scaled:
    return Scaled(rows) if bound is None else Scaled(*to_fp16(rows, norm(rows, -1) * bound))
