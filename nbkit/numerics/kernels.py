"""Faster ways to run a denoiser's stock layers: in 16 bits, as fused passes, or with xformers.

`cudnn.benchmark`, channels-last and TF32 are left out, because their gain has not been measured on a GPU.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from diffusers.models.activations import GEGLU
from torch import nn
from torch.nn import functional

from nbkit.numerics.autocast import autocast_dtype, without_autocast
from nbkit.numerics.passes import run_pass
from nbkit.numerics.precision import Plan
from nbkit.numerics.quantization import Fp8Linear
from nbkit.workarounds import skip_division_by_one, wrap_method


def keep_16_bits(denoiser: nn.Module) -> None:
    """In 16 bits these layers wait on memory, so they are made to move less. Outside autocast they run as before."""
    for layer in denoiser.modules():
        if type(layer) in (nn.LayerNorm, nn.GroupNorm):
            wrap_method(layer, "forward", partial(_norm, layer))
        skip_division_by_one(layer)


def fuse_passes(denoiser: nn.Module, blocks: Mapping[str, Callable[..., Any]]) -> None:
    """`blocks` has the functions that take the place of whole blocks, by their classes' names."""
    for layer in denoiser.modules():
        if forward := _geglu_layer if type(layer) is GEGLU else blocks.get(type(layer).__name__):
            wrap_method(layer, "forward", partial(_instead, forward, layer))
        elif isinstance(layer, Fp8Linear):
            layer.is_fused = True


def _instead(forward: Callable[..., Any], layer: nn.Module, _: object, /, *args: Any, **kwargs: Any) -> Any:
    return forward(layer, *args, **kwargs)


def _norm(layer: Any, stock: Callable[..., torch.Tensor], input: torch.Tensor) -> torch.Tensor:
    """CUDA's autocast would upcast the input, and keep that copy. The kernels sum in fp32 without it."""
    is_16_bit = autocast_dtype(input) == input.dtype and (layer.weight is None or layer.weight.dtype == input.dtype)
    if not is_16_bit:
        return stock(input)
    with without_autocast(input.device):
        return stock(input)


def _geglu_layer(layer: GEGLU, input: torch.Tensor) -> torch.Tensor:
    return run_pass(geglu, wide := layer.proj(input), dtype=wide.dtype).scaled.values


def geglu(input: torch.Tensor) -> torch.Tensor:
    values, gates = input.chunk(2, dim=-1)
    return values * functional.gelu(gates)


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
