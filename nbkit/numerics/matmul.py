"""The matrix products of frozen linear layers and of attention, with their backward passes.

A LoRA's thin products add straight into the layer's output, which spares two passes over it in each direction.

Scaled products run an fp32 model's arithmetic in fp16. Each row of the input is divided by a power of two, multiplied
in fp16, and scaled back in fp32; the backward pass does likewise. The scale comes from the row's norm and the weight's,
whose product bounds every output, so a linear layer cannot overflow. It is exact, and never leaves the device.

Attention is scaled head by head. A T4's kernel rounds the scores' gradients to fp16, and among thousands of keys they
are tiny. So the output's gradient is made as large as a bound on every result of the backward pass allows.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nbkit.numerics.precision import HALF, WIDE

# Upper bounds of a scaled row's norm and of its outputs, within a factor of 2. The rest of the range is the adapter's.
_INPUT_NORM, _OUTPUT = 2.0**8, 2.0**13
# The same for the norm of a head's largest value, and for every result of attention's backward pass.
_VALUE_NORM, _ATTENTION_GRADIENT = 2.0**7, 30000.0
# Keys are multiplied by this, where they have room, and queries divided.
_KEY_GAIN = 2.0**4
# Below this, the squares that make a norm vanish in fp32, and the norm would bound nothing.
_SMALLEST_NORM = 2.0**-56
_EXPONENT_BITS = 0x7F800000
_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")

# A LoRA's down and up matrices, with its scale in the second.
Factors = tuple[torch.Tensor, torch.Tensor]


def frozen_linears(input: torch.Tensor, layers: Sequence[Any], loras: Sequence[Factors] = ()) -> list[torch.Tensor]:
    """The outputs of layers that take the same input. Either each has a LoRA, or none has."""
    dtype = getattr(layers[0], "compute_dtype", None) or layers[0].weight.dtype
    products = _ScaledProducts if is_scaled(layers[0]) else _Products
    rows = input.to(dtype).reshape(-1, input.shape[-1])
    down = _joined([down for down, _ in loras], dim=0) if loras else None
    outputs = products.apply(rows, layers, down, *(up for _, up in loras))
    return [output.view(*input.shape[:-1], -1) for output in outputs]


def is_scaled(layer: nn.Module) -> bool:
    return getattr(layer, "bounds", None) is not None


def bounds_of(matrix: torch.Tensor) -> torch.Tensor:
    """What a row's norm is multiplied by to give its scale: in the forward pass, and in the backward pass."""
    norms = [torch.linalg.vector_norm(matrix, dim=dim, dtype=WIDE).max() for dim in (1, 0)]
    return (torch.stack(norms) / _OUTPUT).clamp(min=1 / _INPUT_NORM)


def cast_together(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
    return _CastTogether.apply(dtype, *tensors)


class _CastTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: torch.Tensor) -> Any:
        ctx.dtype = tensors[0].dtype
        # A layer that is not used, such as a text encoder's last, keeps having no gradient.
        ctx.set_materialize_grads(False)
        return _copies(tensors, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        copies = iter(_copies([gradient for gradient in gradients if gradient is not None], ctx.dtype))
        return None, *(None if gradient is None else next(copies) for gradient in gradients)


def _copies(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    if copies := [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]:
        torch._foreach_copy_(copies, list(tensors))
    return tuple(copies)


class _Products(torch.autograd.Function):
    """It asks for each weight again in the backward pass, so a dequantized one is not kept."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, layers: Sequence[Any], down: Any, *ups: torch.Tensor) -> Any:
        ctx.layers = layers
        outputs = [functional.linear(rows, layer.weight, layer.bias) for layer in layers]
        if ups:
            hidden = rows @ down.T
            for output, part, up in zip(outputs, hidden.chunk(len(ups), dim=1), ups, strict=True):
                output.addmm_(part, up.T)
            ctx.save_for_backward(rows, hidden, down, *ups)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_input = None
        if ctx.needs_input_grad[0]:
            grad_input = gradients[0] @ ctx.layers[0].weight
            for gradient, layer in zip(gradients[1:], ctx.layers[1:], strict=True):
                grad_input = torch.addmm(grad_input, gradient, layer.weight)
        if not (saved := ctx.saved_tensors):
            return grad_input, None, None
        rows, hidden, down, *ups = saved
        of_hidden = _joined([gradient @ up for gradient, up in zip(gradients, ups, strict=True)])
        if grad_input is not None:
            grad_input.addmm_(of_hidden, down)
        of_ups = [gradient.T @ part for gradient, part in zip(gradients, hidden.chunk(len(ups), dim=1), strict=True)]
        return grad_input, None, of_hidden.T @ rows, *of_ups


class _ScaledProducts(torch.autograd.Function):
    """A name that ends in `_scale` is what the fp16 tensor of that name must be multiplied by."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, layers: Sequence[Any], down: Any, *ups: torch.Tensor) -> Any:
        ctx.layers = layers
        bound = torch.stack([layer.bounds[0] for layer in layers]).max() if len(layers) > 1 else layers[0].bounds[0]
        rows, rows_scale = _narrowed(rows, _norm(rows, -1) * bound)
        if ups:
            hidden = rows @ (down := down.to(HALF)).T
            ctx.save_for_backward(rows, rows_scale, hidden, down, *ups)
        outputs = []
        for number, layer in enumerate(layers):
            matrix, factor = layer.operand()
            output = rows @ matrix.T
            if ups:
                up = ups[number] if factor is None else ups[number] / factor
                output.addmm_(hidden.chunk(len(ups), dim=1)[number], up.to(HALF).T)
            outputs.append(_widened(output, rows_scale if factor is None else rows_scale * factor, layer.bias))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_input, of_hiddens, of_ups = None, [], []
        if saved := ctx.saved_tensors:
            rows, rows_scale, hidden, down, *ups = saved
        for number, (gradient, layer) in enumerate(zip(gradients, ctx.layers, strict=True)):
            gradient, gradient_scale = _narrowed(gradient, _norm(gradient, -1) * layer.bounds[1])
            if saved:
                # A young LoRA's up matrix is too small for fp16.
                up, up_scale = _narrowed(ups[number], _norm(ups[number]))
                of_hidden = (gradient @ up) * up_scale
                of_hiddens.append(of_hidden * gradient_scale)
                part = hidden.chunk(len(ups), dim=1)[number] * (rows_scale * gradient_scale)
                of_ups.append(_summed_over_rows(gradient, part))
            if ctx.needs_input_grad[0]:
                matrix, factor = layer.operand()
                product = gradient @ matrix
                if saved:
                    of_hidden = of_hidden if factor is None else of_hidden / factor
                    product.addmm_(of_hidden.to(HALF), down.chunk(len(ups))[number])
                scale = gradient_scale if factor is None else gradient_scale * factor
                grad_input = _widened(product, scale) if grad_input is None else grad_input.addcmul_(product, scale)
        grad_down = _summed_over_rows(rows, _joined(of_hiddens) * rows_scale).T if saved else None
        return grad_input, None, grad_down, *of_ups


def _joined(matrices: list[torch.Tensor], dim: int = 1) -> torch.Tensor:
    return torch.cat(matrices, dim) if len(matrices) > 1 else matrices[0]


def _norm(tensor: torch.Tensor, dim: int | tuple[int, ...] | None = None, order: float = 2) -> torch.Tensor:
    return torch.linalg.vector_norm(tensor, order, dim, keepdim=True).clamp(min=_SMALLEST_NORM)


def _narrowed(tensor: torch.Tensor, size: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The fp16 tensor and its scale, which is `size` rounded down to a power of two."""
    scale = (size.view(torch.int32) & _EXPONENT_BITS).view(WIDE)
    return torch.div(tensor, scale, out=torch.empty_like(tensor, dtype=HALF)), scale


def _widened(tensor: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return tensor * scale if bias is None else torch.addcmul(bias, tensor, scale)


def _summed_over_rows(wide: torch.Tensor, thin: torch.Tensor) -> torch.Tensor:
    """`wide.T @ thin` in fp32, of a scaled fp16 matrix and an fp32 one that holds every row's scale."""
    thin, thin_scale = _narrowed(thin, _norm(thin))
    return (wide.T @ thin) * thin_scale


def scale_attention(denoiser: nn.Module) -> None:
    """Run its attention kernels in fp16. Queries and keys must be of about the size that normalised ones are."""

    def scaled(forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            with _ScaledAttention():
                return forward(*args, **kwargs)

        return run

    for layer in denoiser.modules():
        if hasattr(layer, "processor"):
            layer.forward = scaled(layer.forward)


class _ScaledAttention(TorchFunctionMode):
    """Each model's attention has its own code around this one call."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        given = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | (kwargs or {})
        scales: dict[str, torch.Tensor] = {}
        query, *others = given.pop("query"), given.pop("key"), given.pop("value")
        if given.pop("enable_gqa", False):
            # A T4's fused kernel takes no shared heads, and the fallback builds the whole attention matrix.
            others = [each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in others]
        if (mask := given.get("attn_mask")) is not None and mask.is_floating_point():
            given["attn_mask"] = mask.clamp(min=torch.finfo(HALF).min).to(HALF)
        softmax_scale = given.get("scale") or query.shape[-1] ** -0.5
        inputs = _IntoAttention.apply(query, *others, softmax_scale, scales)
        return _OutOfAttention.apply(func(*inputs, **given), scales)


class _IntoAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, softmax_scale: float, scales: dict
    ) -> Any:
        ctx.scales = scales
        largest_key, largest_value = _norm(key, (-2, -1), torch.inf), _norm(value, -1).amax(-2, keepdim=True)
        value, scales["value"] = _narrowed(value, largest_value / _VALUE_NORM)
        # Larger keys and smaller queries give the same scores, and leave more room for the keys' gradients.
        key, scales["key"] = _narrowed(key, (largest_key / _OUTPUT).clamp(min=1 / _KEY_GAIN))
        query = torch.mul(query, scales["key"], out=torch.empty_like(query, dtype=HALF))
        if any(ctx.needs_input_grad):
            # A query whose output has a gradient of norm 1 gives its scores gradients that sum to at most the largest
            # value's norm, none over half of it. These times the keys are its own gradient.
            scores = largest_value / scales["value"]
            scales["per query"] = scores * (largest_key / scales["key"] * softmax_scale).clamp(min=0.5)
            # It adds them, times itself, to the keys' gradients, and at most 1 to a value's.
            largest_query = _norm(query, (-2, -1), torch.inf)
            scales["summed"] = (scores * largest_query * (softmax_scale / 2)).clamp(min=1)
        return query, key, value

    @staticmethod
    def backward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Any:
        scales = ctx.scales
        both = scales["gradient"] * scales["value"]
        return query * (both * scales["key"]), key * (both / scales["key"]), value * scales["gradient"], None, None


class _OutOfAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, scales: dict) -> torch.Tensor:
        ctx.scales = scales
        return output * scales["value"]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        scales, norms = ctx.scales, _norm(gradient, -1)
        # Every query may attend to the same key.
        bound = torch.maximum(
            norms.amax(-2, keepdim=True) * scales["per query"], norms.sum(-2, keepdim=True) * scales["summed"]
        )
        gradient, scales["gradient"] = _narrowed(gradient, bound / _ATTENTION_GRADIENT)
        return gradient, None


def is_token_stream(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 3 and value.dtype == WIDE and value.numel() > 0


def streams_kept_in_fp16() -> AbstractContextManager[None]:
    """Halves what a recomputed block keeps. Its products would round those inputs to fp16 anyway."""

    def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        tensor = tensor.detach()
        return _narrowed(tensor, _norm(tensor, -1) / _OUTPUT) if is_token_stream(tensor) else (tensor, None)

    return saved_tensors_hooks(pack, lambda packed: packed[0] if packed[1] is None else _widened(*packed))
