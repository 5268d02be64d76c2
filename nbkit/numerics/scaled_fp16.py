"""Scaled fp16: a model whose activations do not fit fp16 runs its matmuls in fp16 all the same.

The problem. A T4 has no bf16, and its tensor cores take only fp16, at eight times its peak rate in fp32. But fp16 ends
at 65,504, and in many transformers the activations exceed that. Such a model gives inf, and then NaN.

The trick. A matmul is linear, so `x @ W.T == ((x / s) @ W.T) * s`. If `s` is a power of two, dividing by it changes
only a float's exponent, and so rounds nothing. Activations therefore stay in fp32, and each matmul divides its input by
a scale, casts it to fp16, multiplies in fp16, and scales the result back up in fp32. Each row, which is one token, has
a scale of its own, so a huge token does not flush a small one to zero.

The scale. No output can exceed `|x| * |w|`, where `|x|` is the row's norm and `|w|` the largest norm of a row of W
(Cauchy-Schwarz). `|w|` is known from loading. The scale is `|x| * max(|w| / 2**13, 1 / 2**8)`, rounded down to a power
of two. So the outputs stay under 2**14, and the row's own norm under 2**9. The rest of fp16's range lets an
adapter outgrow its layer threefold; past that, the step is skipped. A frozen layer cannot overflow for inputs below
1e19, where the norm itself would exceed fp32's limit.

An example, with one token and one output:

>>> x, w = torch.tensor([[30_000.0, 40_000.0]]), torch.tensor([[30.0, 40.0]])
>>> (x @ w.T).item(), (x.half() @ w.half().T).item()
(2500000.0, inf)

`|x|` is 50,000 and `|w|` is 50. 50,000 * 50 / 2**13 is 305, so the scale is 256.

>>> small, scale = to_fp16(x, norm(x, -1) * 50 / 2**13)
>>> small.tolist(), scale.item()
([[117.1875, 156.25]], 256.0)
>>> output = small @ w.half().T
>>> output.item(), to_fp32(output, scale).item()
(9768.0, 2500608.0)

That is 0.02% off, which is fp16's own rounding. bf16 has three bits fewer, and is 0.4% off:

>>> (x.bfloat16() @ w.bfloat16().T).item()
2490368.0

The backward pass does the same to the rows of the output's gradient, with the largest norm of a column of W.

`scaled_attention.py` scales attention, head by head.

What it does not do:
- It does not clamp activations, or move the layers that overflow to fp32. The first changes the model, and the second
  gives up the tensor cores.
- It keeps no running statistics, as fp8 training does, and never retries. A scale comes from the tensor at hand and
  stays on the device, so nothing waits for it, and a resume has no state to restore.
- It does not scale by a row's largest entry, which would bound the input but not the sum.
- It leaves norms, residuals and activation functions in fp32. That is its cost, most of which `passes.py` takes back.
- It does not cover convolutions, or a denoiser that is fully fine-tuned, and does not take xformers.
"""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

from nbkit.numerics.arithmetic import Arithmetic
from nbkit.numerics.matmuls import ScaledMatmuls
from nbkit.numerics.scaled_attention import attend, with_scaled_attention
from nbkit.numerics.scales import FP16, FP32, INPUT_NORM, OUTPUT, Activation, norm, to_fp16, to_fp32
from nbkit.workarounds import wrap_method


class _TrainedLinear(torch.autograd.Function):
    """A trained weight's norm is not known beforehand, so it is scaled too. No result can exceed 2**7 * 2**7."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        (input, input_scale), (weight, weight_scale) = _whole_to_fp16(input), _whole_to_fp16(weight)
        ctx.save_for_backward(input, input_scale, weight, weight_scale)
        return to_fp32(functional.linear(input, weight), input_scale * weight_scale)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
        input, input_scale, weight, weight_scale = ctx.saved_tensors
        grad, grad_scale = _whole_to_fp16(grad)
        grad_input = to_fp32(grad @ weight, grad_scale * weight_scale) if ctx.needs_input_grad[0] else None
        return grad_input, to_fp32(grad.flatten(0, -2).T @ input.flatten(0, -2), grad_scale * input_scale)


def _whole_to_fp16(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """With one scale for the whole tensor, which brings its norm to at most 2**7."""
    # Below the limit, the squares that make a norm vanish in fp32.
    scale = (torch.linalg.vector_norm(tensor).clamp(min=2.0**-48).log2().ceil() - 7).exp2().view(1)
    return torch.div(tensor, scale, out=tensor.new_empty(tensor.shape, dtype=FP16)), scale


def _is_hidden_states(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.ndim == 3 and value.dtype == FP32 and value.numel() > 0


@dataclass(frozen=True)
class ScaledFp16(Arithmetic):
    # Matches the names of the linear layers that stay in fp32, unless they are quantized.
    fp32_layers: re.Pattern[str] | None = None

    is_stock = False
    matmuls = ScaledMatmuls

    def activations(self, storage: torch.dtype) -> torch.dtype:
        return FP32

    def replaces(self, layer: str) -> bool:
        return not (self.fp32_layers and self.fp32_layers.search(layer))

    def weight_bounds(self, layer: Any) -> torch.Tensor:
        """What a row's norm is multiplied by to give its scale: in the forward pass, and in the backward pass."""
        weight, _ = layer.fp16_weight()
        norms = [torch.linalg.vector_norm(weight, dim=dim, dtype=FP32).max() for dim in (1, 0)]
        return (torch.stack(norms) / OUTPUT).clamp(min=1 / INPUT_NORM)

    def prepare_attention(self, denoiser: nn.Module) -> None:
        for layer in denoiser.modules():
            if hasattr(layer, "processor"):
                wrap_method(layer, "forward", with_scaled_attention)

    def attend(self, streams: Sequence[Sequence[Activation]], heads: int, mask: Any) -> list[Activation]:
        return attend(streams, heads, mask)

    def linear(self, input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return _TrainedLinear.apply(input, weight)

    def fuses_lora(self, input: torch.Tensor) -> bool:
        return True

    def checkpointing(self) -> AbstractContextManager[None]:
        """Saves hidden states in scaled fp16, at half the size. The block's matmuls would round them so anyway."""

        def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
            tensor = tensor.detach()
            return to_fp16(tensor, norm(tensor, -1) / OUTPUT) if _is_hidden_states(tensor) else (tensor, None)

        return saved_tensors_hooks(pack, lambda packed: packed[0] if packed[1] is None else to_fp32(*packed))

    def checkpointed_copies(self, inputs: Sequence[object]) -> int:
        return sum(item.nbytes // 2 for item in inputs if _is_hidden_states(item))

    def cache_key(self, storage: torch.dtype) -> str:
        return f"scaled {storage}"
