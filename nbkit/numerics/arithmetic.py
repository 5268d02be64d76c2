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

FP32, FP16 = torch.float32, torch.float16

# A LoRA's down and up matrices, with its scale in the second.
Factors = tuple[torch.Tensor, torch.Tensor]


class _FrozenLinears(torch.autograd.Function):
    """It asks for each weight again in the backward pass, so a dequantized one is not kept."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, layers: Sequence[Any], down: Any, *ups: torch.Tensor) -> Any:
        ctx.layers = layers
        outputs = [functional.linear(input, layer.weight, layer.bias) for layer in layers]
        if ups:
            hidden = input @ down.T
            for output, part, up in zip(outputs, hidden.chunk(len(ups), dim=1), ups, strict=True):
                output.addmm_(part, up.T)
            ctx.save_for_backward(input, hidden, down, *ups)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_input = None
        if ctx.needs_input_grad[0]:
            grad_input = grads[0] @ ctx.layers[0].weight
            for grad, layer in zip(grads[1:], ctx.layers[1:], strict=True):
                grad_input = torch.addmm(grad_input, grad, layer.weight)
        if not (saved := ctx.saved_tensors):
            return grad_input, None, None
        input, hidden, down, *ups = saved
        grad_hidden = concatenated([grad @ up for grad, up in zip(grads, ups, strict=True)], dim=1)
        if grad_input is not None:
            grad_input.addmm_(grad_hidden, down)
        grad_ups = [grad.T @ part for grad, part in zip(grads, hidden.chunk(len(ups), dim=1), strict=True)]
        return grad_input, None, grad_hidden.T @ input, *grad_ups


class Arithmetic:
    """Activations have the weights' dtype, and matmuls are the libraries' own."""

    # Whether a component can keep the libraries' layers, and so their loaders, torch.compile and xformers.
    is_stock: ClassVar[bool] = True
    # Behind `frozen_linears`. It takes a matrix of inputs, the layers, all down matrices as one, and each up matrix.
    frozen_function: ClassVar[type[torch.autograd.Function]] = _FrozenLinears

    def activations(self, storage: torch.dtype) -> torch.dtype:
        return storage

    def replaces(self, layer: str) -> bool:
        """Whether the linear layer of this name must be a `QuantizedLinear`, even if the plan quantizes nothing."""
        return False

    def weight_bounds(self, layer: Any) -> torch.Tensor | None:
        """What `frozen_function` needs to know of a `QuantizedLinear`'s weight. It is computed once, on loading."""
        return None

    def prepare_attention(self, denoiser: nn.Module) -> None:
        """Call this once on a loaded denoiser, to train or to sample."""

    def linear(self, input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """For a weight that is trained."""
        return functional.linear(input, weight)

    def fuses_lora(self, input: torch.Tensor) -> bool:
        """Whether to give a LoRA to `frozen_linears`. That pays in 16 bits, unless a compiler does it already."""
        return bool(autocast_dtype(input)) and not torch.compiler.is_compiling()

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
    return getattr(layer, "arithmetic", PLAIN)


def frozen_linears(input: torch.Tensor, layers: Sequence[Any], loras: Sequence[Factors] = ()) -> list[torch.Tensor]:
    """The outputs of frozen linear layers that take the same input. Either each has a LoRA, or none has.

    A LoRA's thin matmuls add straight into the layer's output, which spares two kernels in each direction.
    """
    dtype = getattr(layers[0], "compute_dtype", None) or layers[0].weight.dtype
    rows = input.to(dtype).reshape(-1, input.shape[-1])
    down = concatenated([down for down, _ in loras], dim=0) if loras else None
    outputs = arithmetic_of(layers[0]).frozen_function.apply(rows, layers, down, *(up for _, up in loras))
    return [output.view(*input.shape[:-1], -1) for output in outputs]


def concatenated(matrices: list[torch.Tensor], dim: int) -> torch.Tensor:
    """`torch.cat` would copy a single one."""
    return torch.cat(matrices, dim) if len(matrices) > 1 else matrices[0]
