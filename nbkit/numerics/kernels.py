"""Faster ways to run a denoiser's stock layers in training: fused by hand, compiled, or with xformers.

`cudnn.benchmark`, channels-last and TF32 are left out, because their gain has not been measured on a GPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from diffusers.models.activations import GEGLU
from torch import nn
from torch.nn import functional

from nbkit.numerics.autocast import autocast_dtype, without_autocast
from nbkit.numerics.precision import Plan
from nbkit.workarounds import repeated_blocks, skip_division_by_one, wrap_method


def fuse_layers(denoiser: nn.Module) -> None:
    """In 16 bits these layers wait on memory, so they are made to move less. Outside autocast they run as before."""
    for layer in denoiser.modules():
        if type(layer) in (nn.LayerNorm, nn.GroupNorm):
            wrap_method(layer, "forward", partial(_norm, layer))
        elif type(layer) is GEGLU:
            wrap_method(layer, "forward", partial(_geglu, layer))
        skip_division_by_one(layer)


def _norm(layer: Any, stock: Callable[..., torch.Tensor], input: torch.Tensor) -> torch.Tensor:
    """CUDA's autocast would upcast the input, and keep that copy. The kernels sum in fp32 without it."""
    is_16_bit = autocast_dtype(input) == input.dtype and (layer.weight is None or layer.weight.dtype == input.dtype)
    if not is_16_bit:
        return stock(input)
    with without_autocast(input.device):
        return stock(input)


def _geglu(layer: GEGLU, stock: Callable[..., torch.Tensor], input: torch.Tensor) -> torch.Tensor:
    return _Gated.apply(layer.proj(input)) if autocast_dtype(input) else stock(input)


class _Gated(torch.autograd.Function):
    """Writes both halves' gradients into one tensor, where autograd would make two and concatenate them."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor) -> torch.Tensor:
        values, gates = input.chunk(2, dim=-1)
        ctx.save_for_backward(input, activated := functional.gelu(gates))
        return values * activated

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        input, activated = ctx.saved_tensors
        values, gates = input.chunk(2, dim=-1)
        grad_values, grad_gates = (grad_input := torch.empty_like(input)).chunk(2, dim=-1)
        torch.mul(grad, activated, out=grad_values)
        torch.ops.aten.gelu_backward.grad_input(grad * values, gates, grad_input=grad_gates)
        return grad_input


def compile_repeated_blocks(denoiser: nn.Module) -> None:
    """For training only, so that samples come from the stock layers and cost no compilation."""
    for block in repeated_blocks(denoiser):
        # With dynamic shapes, one compilation serves every bucket.
        wrap_method(block, "forward", partial(_compiled_in_training, torch.compile(block.forward, dynamic=True)))


def _compiled_in_training(compiled: Callable[..., Any], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return stock(*args, **kwargs)
    # A UNet hands its blocks a transposed view, for which torch 2.13's CPU compiler gives wrong gradients.
    return compiled(*(item.contiguous() if isinstance(item, torch.Tensor) else item for item in args), **kwargs)


def xformers_fault(plan: Plan) -> str | None:
    """Why xformers cannot train under this plan, found by one small call. None if it can."""
    if not plan.arithmetic.is_stock:
        return "does not work with scaled fp16"
    try:
        from xformers.ops import memory_efficient_attention

        with torch.enable_grad():
            probe = torch.ones(1, 8, 1, 64, dtype=plan.compute, device=plan.device, requires_grad=True)
            memory_efficient_attention(probe, probe, probe).sum().backward()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "xformers":
            return "is not installed"
        return f"does not work on {plan.hardware} ({type(error).__name__})"
    return None
