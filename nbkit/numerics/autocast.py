"""Casts that autocast would repeat for every layer, or leave out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from nbkit.workarounds import foreach


def autocast_kind(device: torch.device) -> str:
    """A forecast's meta tensors follow the CPU's autocast."""
    return "cuda" if device.type == "cuda" else "cpu"


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """None if autocast is off on its device."""
    kind = autocast_kind(tensor.device)
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(autocast_kind(device), enabled=False)


def as_autocast_would(value: Any) -> Any:
    """Cast once for all the layers that take it. Autocast would make, and keep, a copy for each."""
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.to(dtype) if is_float and (dtype := autocast_dtype(value)) and value.dtype != dtype else value


def cast_attention_inputs(denoiser: nn.Module) -> None:
    """CUDA's autocast returns norms in fp32. Only SDPA accepts such queries and keys beside 16-bit values."""

    def cast_inputs(_: object, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        states = {name: as_autocast_would(value) for name, value in kwargs.items() if name.endswith("hidden_states")}
        return (*map(as_autocast_would, args[:1]), *args[1:]), kwargs | states

    for name, layer in denoiser.named_modules():
        if name.endswith((".norm_q", ".norm_k", ".norm_added_q", ".norm_added_k")):
            layer.register_forward_hook(lambda _, inputs, output: output.to(inputs[0].dtype))
        elif hasattr(layer, "processor"):
            layer.register_forward_pre_hook(cast_inputs, with_kwargs=True)


class CastTogether(torch.autograd.Function):
    """`apply(dtype, *tensors)` casts them all in a few kernel launches, and their gradients likewise."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: torch.Tensor) -> Any:
        ctx.dtype = tensors[0].dtype
        # A layer that is not used, such as a text encoder's last, keeps having no gradient.
        ctx.set_materialize_grads(False)
        return _copies(tensors, dtype)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        copies = iter(_copies([grad for grad in grads if grad is not None], ctx.dtype))
        return None, *(None if grad is None else next(copies) for grad in grads)


def _copies(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    if copies := [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]:
        foreach.copy_(copies, tensors)
    return tuple(copies)
