"""Layers that pass over their tensors less often in 16-bit training, where a GPU waits on memory and not on arithmetic.

Outside autocast, as in the gallery and in fp32, each runs as the stock layer does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from diffusers.models.activations import GEGLU
from torch import nn
from torch.nn import functional

from nbkit.numerics.precision import autocast_dtype, autocast_kind


def fuse_layers(denoiser: nn.Module) -> None:
    for layer in denoiser.modules():
        if type(layer) in (nn.LayerNorm, nn.GroupNorm):
            layer.forward = partial(_norm, layer, layer.forward)
        elif type(layer) is GEGLU:
            layer.forward = partial(_geglu, layer, layer.forward)
        for divisor in ("rescale_output_factor", "output_scale_factor"):
            if getattr(layer, divisor, None) == 1:
                setattr(layer, divisor, _One())


class _One:
    """diffusers divides the output of every attention and residual block by 1, which is a pass over it each way."""

    def __rtruediv__(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor


def _norm(layer: Any, stock: Callable[..., torch.Tensor], input: torch.Tensor) -> torch.Tensor:
    """CUDA's autocast would widen the input, and keep that copy. The kernels sum in fp32 without it."""
    is_narrow = autocast_dtype(input) == input.dtype and (layer.weight is None or layer.weight.dtype == input.dtype)
    if not is_narrow:
        return stock(input)
    with torch.autocast(autocast_kind(input.device), enabled=False):
        return stock(input)


def _geglu(layer: GEGLU, stock: Callable[..., torch.Tensor], input: torch.Tensor) -> torch.Tensor:
    if autocast_dtype(input) is None:
        return stock(input)
    return _Gated.apply(layer.proj(input))


class _Gated(torch.autograd.Function):
    """Writes both halves' gradients into one tensor, where autograd would make two and join them."""

    @staticmethod
    def forward(ctx: Any, both: torch.Tensor) -> torch.Tensor:
        values, gates = both.chunk(2, dim=-1)
        ctx.save_for_backward(both, activated := functional.gelu(gates))
        return values * activated

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        both, activated = ctx.saved_tensors
        values, gates = both.chunk(2, dim=-1)
        of_values, of_gates = (of_both := torch.empty_like(both)).chunk(2, dim=-1)
        torch.mul(gradient, activated, out=of_values)
        torch.ops.aten.gelu_backward.grad_input(gradient * values, gates, grad_input=of_gates)
        return of_both
