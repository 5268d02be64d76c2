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

Attention is scaled head by head. Queries and keys are normalised in these models, and so fit fp16. There the danger is
underflow: a T4's kernel rounds the scores' gradients to fp16, and among thousands of keys they are tiny. So the
output's gradient is made as large as a bound on every result of the backward pass allows. This reaches the layers that
have a `processor` and call `scaled_dot_product_attention`. Any other attention stays in fp32.

What it does not do:
- It does not clamp activations, or move the layers that overflow to fp32. The first changes the model, and the second
  gives up the tensor cores.
- It keeps no running statistics, as fp8 training does, and never retries. A scale comes from the tensor at hand and
  stays on the device, so nothing waits for it, and a resume has no state to restore.
- It does not scale by a row's largest entry, which would bound the input but not the sum.
- It leaves norms, residuals and activation functions in fp32, where they move twice the bytes. That is its cost.
- It does not cover convolutions, or a denoiser that is fully fine-tuned, and takes neither torch.compile nor xformers.

Below, `name_scale` is what the fp16 tensor `name` must be multiplied by.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nbkit.numerics.arithmetic import FP16, FP32, Arithmetic, concatenated
from nbkit.workarounds import wrap_method

# Upper bounds of a scaled row's norm and of its outputs, within a factor of 2.
_INPUT_NORM, _OUTPUT = 2.0**8, 2.0**13
# The same for the norm of a head's largest value, and for every result of attention's backward pass.
_VALUE_NORM, _ATTENTION_GRADIENT = 2.0**7, 30000.0
# Keys are multiplied by this, where they have room, and queries divided.
_KEY_GAIN = 2.0**4
# Below this, the squares that make a norm vanish in fp32, and the norm would bound nothing.
_SMALLEST_NORM = 2.0**-56
_EXPONENT_BITS = 0x7F800000
_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def norm(tensor: torch.Tensor, dim: int | tuple[int, ...] | None = None, order: float = 2) -> torch.Tensor:
    return torch.linalg.vector_norm(tensor, order, dim, keepdim=True).clamp(min=_SMALLEST_NORM)


def to_fp16(tensor: torch.Tensor, size: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The fp16 tensor and its scale, which is `size` rounded down to a power of two."""
    scale = (size.view(torch.int32) & _EXPONENT_BITS).view(FP32)
    return torch.div(tensor, scale, out=torch.empty_like(tensor, dtype=FP16)), scale


def to_fp32(tensor: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return tensor * scale if bias is None else torch.addcmul(bias, tensor, scale)


class _FrozenLinears(torch.autograd.Function):
    """Layers that share an input, each with or without a LoRA. A `weight_scale` of None means 1."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, layers: Sequence[Any], down: Any, *ups: torch.Tensor) -> Any:
        ctx.layers = layers
        bound = torch.stack([layer.bounds[0] for layer in layers]).max() if len(layers) > 1 else layers[0].bounds[0]
        input, input_scale = to_fp16(input, norm(input, -1) * bound)
        if ups:
            hidden = input @ (down := down.to(FP16)).T
            ctx.save_for_backward(input, input_scale, hidden, down, *ups)
        outputs = []
        for number, layer in enumerate(layers):
            weight, weight_scale = layer.fp16_weight()
            output = input @ weight.T
            if ups:
                up = ups[number] if weight_scale is None else ups[number] / weight_scale
                output.addmm_(hidden.chunk(len(ups), dim=1)[number], up.to(FP16).T)
            output_scale = input_scale if weight_scale is None else input_scale * weight_scale
            outputs.append(to_fp32(output, output_scale, layer.bias))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_input, grad_hiddens, grad_ups = None, [], []
        if saved := ctx.saved_tensors:
            input, input_scale, hidden, down, *ups = saved
        for number, (grad, layer) in enumerate(zip(grads, ctx.layers, strict=True)):
            grad, grad_scale = to_fp16(grad, norm(grad, -1) * layer.bounds[1])
            if saved:
                # The up matrix starts at zero, so early in training it underflows fp16.
                up, up_scale = to_fp16(ups[number], norm(ups[number]))
                grad_hidden = (grad @ up) * up_scale
                grad_hiddens.append(grad_hidden * grad_scale)
                own_hidden = hidden.chunk(len(ups), dim=1)[number] * (input_scale * grad_scale)
                grad_ups.append(_summed_over_rows(grad, own_hidden))
            if ctx.needs_input_grad[0]:
                weight, weight_scale = layer.fp16_weight()
                term = grad @ weight
                if saved:
                    grad_hidden = grad_hidden if weight_scale is None else grad_hidden / weight_scale
                    term.addmm_(grad_hidden.to(FP16), down.chunk(len(ups))[number])
                term_scale = grad_scale if weight_scale is None else grad_scale * weight_scale
                grad_input = to_fp32(term, term_scale) if grad_input is None else grad_input.addcmul_(term, term_scale)
        grad_down = _summed_over_rows(input, concatenated(grad_hiddens, dim=1) * input_scale).T if saved else None
        return grad_input, None, grad_down, *grad_ups


def _summed_over_rows(large: torch.Tensor, thin: torch.Tensor) -> torch.Tensor:
    """`large.T @ thin`, in fp32. A sum over rows cannot undo their scales afterwards, so `thin` has them in it."""
    thin, thin_scale = to_fp16(thin, norm(thin))
    return to_fp32(large.T @ thin, thin_scale)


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


class _ScaledAttention(TorchFunctionMode):
    """Intercepts `scaled_dot_product_attention`, because each model has its own code around that one call."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        given = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | (kwargs or {})
        # What the two functions around the kernel tell each other.
        scales: dict[str, torch.Tensor] = {}
        query, *others = given.pop("query"), given.pop("key"), given.pop("value")
        if given.pop("enable_gqa", False):
            # A T4's fused kernel takes no shared heads, and the fallback builds the whole attention matrix.
            others = [each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in others]
        if (mask := given.get("attn_mask")) is not None and mask.is_floating_point():
            given["attn_mask"] = mask.clamp(min=torch.finfo(FP16).min).to(FP16)
        softmax_scale = given.get("scale") or query.shape[-1] ** -0.5
        inputs = _IntoAttention.apply(query, *others, softmax_scale, scales)
        return _OutOfAttention.apply(func(*inputs, **given), scales)


def _with_scaled_attention(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _ScaledAttention():
        return forward(*args, **kwargs)


class _IntoAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, softmax_scale: float, scales: dict
    ) -> Any:
        ctx.scales = scales
        largest_key, largest_value = norm(key, (-2, -1), torch.inf), norm(value, -1).amax(-2, keepdim=True)
        value, scales["value"] = to_fp16(value, largest_value / _VALUE_NORM)
        # Larger keys and smaller queries give the same scores, and leave more room for the keys' gradients.
        key, scales["key"] = to_fp16(key, (largest_key / _OUTPUT).clamp(min=1 / _KEY_GAIN))
        query = torch.mul(query, scales["key"], out=torch.empty_like(query, dtype=FP16))
        if any(ctx.needs_input_grad):
            # Bounds for an output row whose gradient has norm 1. Its scores' gradients sum to at most the largest
            # value's norm, and none is over half of that. The query's gradient is these times the keys.
            scores = largest_value / scales["value"]
            scales["per query"] = scores * (largest_key / scales["key"] * softmax_scale).clamp(min=0.5)
            # Each row also adds these times its query to the keys' gradients, and at most 1 to a value's.
            largest_query = norm(query, (-2, -1), torch.inf)
            scales["summed"] = (scores * largest_query * (softmax_scale / 2)).clamp(min=1)
        return query, key, value

    @staticmethod
    def backward(ctx: Any, grad_query: torch.Tensor, grad_key: torch.Tensor, grad_value: torch.Tensor) -> Any:
        grad_scale, key_scale = ctx.scales["grad"], ctx.scales["key"]
        both = grad_scale * ctx.scales["value"]
        return grad_query * (both * key_scale), grad_key * (both / key_scale), grad_value * grad_scale, None, None


class _OutOfAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, scales: dict) -> torch.Tensor:
        ctx.scales = scales
        return to_fp32(output, scales["value"])

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        scales, norms = ctx.scales, norm(grad, -1)
        # Every query may attend to the same key.
        bound = torch.maximum(
            norms.amax(-2, keepdim=True) * scales["per query"], norms.sum(-2, keepdim=True) * scales["summed"]
        )
        grad, scales["grad"] = to_fp16(grad, bound / _ATTENTION_GRADIENT)
        return grad, None


def _is_hidden_states(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.ndim == 3 and value.dtype == FP32 and value.numel() > 0


@dataclass(frozen=True)
class ScaledFp16(Arithmetic):
    # Matches the names of the linear layers that stay in fp32, unless they are quantized.
    fp32_layers: re.Pattern[str] | None = None

    is_stock = False
    frozen_function = _FrozenLinears

    def activations(self, storage: torch.dtype) -> torch.dtype:
        return FP32

    def replaces(self, layer: str) -> bool:
        return not (self.fp32_layers and self.fp32_layers.search(layer))

    def weight_bounds(self, layer: Any) -> torch.Tensor:
        """What a row's norm is multiplied by to give its scale: in the forward pass, and in the backward pass."""
        weight, _ = layer.fp16_weight()
        norms = [torch.linalg.vector_norm(weight, dim=dim, dtype=FP32).max() for dim in (1, 0)]
        return (torch.stack(norms) / _OUTPUT).clamp(min=1 / _INPUT_NORM)

    def prepare_attention(self, denoiser: nn.Module) -> None:
        for layer in denoiser.modules():
            if hasattr(layer, "processor"):
                wrap_method(layer, "forward", _with_scaled_attention)

    def linear(self, input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return _TrainedLinear.apply(input, weight)

    def fuses_lora(self, input: torch.Tensor) -> bool:
        return True

    def checkpointing(self) -> AbstractContextManager[None]:
        """Saves hidden states in scaled fp16, at half the size. The block's matmuls would round them so anyway."""

        def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
            tensor = tensor.detach()
            return to_fp16(tensor, norm(tensor, -1) / _OUTPUT) if _is_hidden_states(tensor) else (tensor, None)

        return saved_tensors_hooks(pack, lambda packed: packed[0] if packed[1] is None else to_fp32(*packed))

    def checkpointed_copies(self, inputs: Sequence[object]) -> int:
        return sum(item.nbytes // 2 for item in inputs if _is_hidden_states(item))

    def cache_key(self, storage: torch.dtype) -> str:
        return f"scaled {storage}"
