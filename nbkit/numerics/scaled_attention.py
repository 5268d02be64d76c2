"""Attention in scaled fp16, with a scale for each head.

Queries and keys are normalised in these models, and so fit fp16. The danger is underflow: a T4's kernel rounds the
scores' gradients to fp16, and among thousands of keys they are tiny. So the output's gradient is made as large as a
bound on every result of the backward pass allows.

Fused blocks call `attend`. In stock blocks this reaches the layers that have a `processor` and call
`scaled_dot_product_attention`. Any other attention stays in fp32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nbkit.numerics.passes import by_rows
from nbkit.numerics.scales import FP16, FP32, INPUT_NORM, OUTPUT, Activation, GradScale, Scaled, norm, power_of_two

Tensor = torch.Tensor

# Upper bounds of the norm of a head's largest value, within a factor of 2, and of every result of the backward pass.
_VALUE_NORM, _GRADIENT = 2.0**7, 30000.0
# Keys are multiplied by this, where they have room, and queries divided.
_KEY_GAIN = 2.0**4
_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def attend(streams: Sequence[Sequence[Activation]], heads: int, mask: Any, **options: Any) -> list[Activation]:
    """See `Arithmetic.attend`. Activations in fp32 give outputs in fp32."""
    inputs = [each for stream in streams for each in stream]
    query = inputs[0].scaled.values
    softmax_scale = options.get("scale") or (query.shape[-1] // heads) ** -0.5
    call = _Call(heads, softmax_scale, query.dtype == FP32, [each.grad for each in inputs])
    call.lengths = [stream[0].scaled.values.shape[1] for stream in streams]
    if mask is not None and mask.is_floating_point():
        mask = mask.clamp(min=torch.finfo(FP16).min).to(FP16)
    query, key, value, value_scale, *bounds = _Into.apply(call, *(part for each in inputs for part in each.scaled))
    output = functional.scaled_dot_product_attention(query, key, value, mask, **options)
    grad_bound = None if call.is_dense else value_scale.new_full((), 1 / INPUT_NORM)
    call.outputs = [GradScale(grad_bound) for _ in streams]
    scale = None if call.is_dense else value_scale.flatten(1).unsqueeze(1)
    outputs = _OutOf.apply(call, output, value_scale, *bounds)
    return [Activation(Scaled(each, scale), grad) for each, grad in zip(outputs, call.outputs, strict=True)]


def with_scaled_attention(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _Intercepted():
        return forward(*args, **kwargs)


class _Intercepted(TorchFunctionMode):
    """Each model has its own code around that one call."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        given = dict(zip(_ARGUMENTS, args, strict=False)) | (kwargs or {})
        query, *others = given.pop("query"), given.pop("key"), given.pop("value")
        heads = query.shape[1]
        if given.pop("enable_gqa", False):
            # A T4's fused kernel takes no shared heads, and the fallback builds the whole attention matrix.
            others = [each.repeat_interleave(heads // each.shape[1], dim=1) for each in others]
        stream = [Activation(Scaled(_by_tokens(each)), GradScale()) for each in (query, *others)]
        (output,) = attend([stream], heads, given.pop("attn_mask", None), **given)
        return _by_heads(output.scaled, heads).values


@dataclass
class _Call:
    """What the two functions around the kernel share. The forward pass's scales are saved, as in `passes.py`."""

    heads: int
    softmax_scale: float
    is_dense: bool
    inputs: list[GradScale]
    outputs: list[GradScale] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    grad_scale: Any = None


class _Into(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Any) -> Any:
        inputs = [_by_heads(Scaled(*tensors[at : at + 3]), call.heads) for at in range(0, len(tensors), 3)]
        queries, keys, values = (inputs[at::3] for at in range(3))
        ctx.call, ctx.lengths = call, [[each.values.shape[2] for each in parts] for parts in (queries, keys, values)]
        largest_key, largest_value = _largest_entry(keys), _largest([*map(_norms, values)])
        value_scale = power_of_two(largest_value / _VALUE_NORM)
        # Larger keys and smaller queries give the same scores, and leave more room for the keys' gradients.
        key_scale = power_of_two((largest_key / OUTPUT).clamp(min=1 / _KEY_GAIN))
        ctx.save_for_backward(key_scale, value_scale)
        bounds = []
        if any(ctx.needs_input_grad):
            # Bounds for an output row whose gradient has norm 1. Its scores' gradients sum to at most the largest
            # value's norm, and none is over half of that. The query's gradient is these times the keys.
            scores = largest_value / value_scale
            bounds.append(scores * (largest_key / key_scale * call.softmax_scale).clamp(min=0.5))
            # Each row also adds these times its query to the keys' gradients, and at most 1 to a value's.
            bounds.append((scores * _largest_entry(queries) * key_scale * (call.softmax_scale / 2)).clamp(min=1))
        ctx.mark_non_differentiable(value_scale, *bounds)
        joined = _joined(queries, key_scale), _joined(keys, 1 / key_scale), _joined(values, 1 / value_scale)
        return *joined, value_scale, *bounds

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call, (key_scale, value_scale) = ctx.call, ctx.saved_tensors
        both = call.grad_scale * value_scale
        results: list[Tensor | None] = [None] * (3 * len(call.inputs))
        for kind, scale in enumerate((both * key_scale, both / key_scale, call.grad_scale)):
            for stream, values in enumerate(_by_tokens(grads[kind]).split(ctx.lengths[kind], dim=1)):
                grad, wanted = Scaled(values, scale.flatten(1).unsqueeze(1)), call.inputs[place := 3 * stream + kind]
                if call.is_dense:
                    grad = Scaled(grad.dense())
                elif wanted.bound is not None:
                    grad = by_rows(grad, wanted.bound)
                results[3 * place], wanted.scale = grad.values, grad.scale
        return None, *results


class _OutOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, output: Tensor, value_scale: Tensor, *bounds: Tensor) -> Any:
        ctx.call = call
        ctx.save_for_backward(*bounds)
        return _by_tokens(output * value_scale if call.is_dense else output).split(call.lengths, dim=1)

    @staticmethod
    def backward(ctx: Any, *values: Tensor) -> tuple[Tensor | None, ...]:
        call, (per_query, summed) = ctx.call, ctx.saved_tensors
        pairs = zip(values, call.outputs, strict=True)
        grads = [_by_heads(Scaled(tensor, each.scale), call.heads) for tensor, each in pairs]
        norms = [*map(_norms, grads)]
        # Every query may attend to the same key.
        total = reduce(torch.add, [each.sum(-2, keepdim=True) for each in norms])
        call.grad_scale = power_of_two(torch.maximum(_largest(norms) * per_query, total * summed) / _GRADIENT)
        return None, _joined(grads, 1 / call.grad_scale), None, None, None


def _by_heads(scaled: Scaled, heads: int) -> Scaled:
    """As (batch, heads, tokens, features). Any scale is a row's."""
    values, scale, bias = scaled
    return Scaled(
        values.unflatten(-1, (heads, -1)).transpose(1, 2),
        None if scale is None else scale.unsqueeze(1),
        None if bias is None else bias.view(heads, 1, -1),
    )


def _by_tokens(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(2)


def _norms(part: Scaled) -> Tensor:
    """A bound on the norm of each token in each head."""
    norms = norm(part.values, -1) if part.scale is None else (norm(part.values, -1) * part.scale).clamp(min=2.0**-56)
    return norms if part.bias is None else norms + norm(part.bias, -1)


def _largest(sizes: Sequence[Tensor]) -> Tensor:
    return reduce(torch.maximum, [each.amax(-2, keepdim=True) for each in sizes])


def _largest_entry(parts: Sequence[Scaled]) -> Tensor:
    """Of queries or keys, which have no scale."""
    return reduce(torch.maximum, [norm(part.values, (-2, -1), torch.inf) for part in parts])


def _joined(parts: Sequence[Scaled], factor: Tensor) -> Tensor:
    """All their tokens times the factor, in fp16."""
    lengths, (batch, heads, _, features) = [part.values.shape[2] for part in parts], parts[0].values.shape
    joined = factor.new_empty(batch, sum(lengths), heads, features, dtype=FP16).transpose(1, 2)
    for (values, scale, bias), out in zip(parts, joined.split(lengths, dim=2), strict=True):
        own = factor if scale is None else scale * factor
        torch.mul(values, own, out=out) if bias is None else torch.addcmul(bias * factor, values, own, out=out)
    return joined
