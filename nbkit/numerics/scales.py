"""Tensors in 16 bits with the scales that make them what they stand for. `scaled_fp16.py` explains the scales."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

FP32, FP16 = torch.float32, torch.float16

# Upper bounds of a scaled row's norm and of its outputs, within a factor of 2.
INPUT_NORM, OUTPUT = 2.0**8, 2.0**13
# Below this, the squares that make a norm vanish in fp32, and the norm would bound nothing.
_SMALLEST_NORM = 2.0**-56
_EXPONENT_BITS = 0x7F800000


def norm(tensor: torch.Tensor, dim: int | tuple[int, ...] | None = None, order: float = 2) -> torch.Tensor:
    return torch.linalg.vector_norm(tensor, order, dim, keepdim=True, dtype=FP32).clamp(min=_SMALLEST_NORM)


def power_of_two(size: torch.Tensor) -> torch.Tensor:
    """Rounded down."""
    return (size.view(torch.int32) & _EXPONENT_BITS).view(FP32)


def divided(tensor: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """In fp16, and in one kernel."""
    if torch.compiler.is_compiling():
        return (tensor / scale).to(FP16)
    return torch.div(tensor, scale, out=torch.empty_like(tensor, dtype=FP16))


def to_fp16(tensor: torch.Tensor, size: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The fp16 tensor and its scale, which is `size` rounded down to a power of two."""
    scale = power_of_two(size)
    return divided(tensor, scale), scale


def to_fp32(tensor: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return tensor * scale if bias is None else torch.addcmul(bias, tensor, scale)


class Scaled(NamedTuple):
    """Stands for `values * scale + bias`. A scale is a row's or a head's. Without one, there is no bias either."""

    values: torch.Tensor
    scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None

    def dense(self) -> torch.Tensor:
        if self.scale is None:
            return self.values
        if (heads := self.scale.shape[-1]) == 1:
            return to_fp32(self.values, self.scale, self.bias)
        return to_fp32(self.values.unflatten(-1, (heads, -1)), self.scale.unsqueeze(-1)).flatten(-2)


@dataclass
class GradScale:
    """Autograd carries a gradient's fp16 values. Whatever computes them leaves their scale here."""

    # What a row's norm is multiplied by to give that scale. None if the gradient needs none.
    bound: torch.Tensor | None = None
    scale: torch.Tensor | None = None


class Activation(NamedTuple):
    """What a matmul, a pass or attention hands on. It is used once: gradients with different scales do not add."""

    scaled: Scaled
    grad: GradScale
