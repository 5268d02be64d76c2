"""Frozen linear layers that share an input, each with or without a LoRA, in both directions.

A LoRA's thin matmuls wait on memory. So each writes its result first, and the layer's own matmul adds to that, which
costs it no time.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.nn import functional

from nbkit.numerics.scales import FP16, Scaled, norm, to_fp16, to_fp32

Tensor = torch.Tensor


class Matmuls:
    """Inputs and gradients are matrices, with a row for each token.

    `down` is all the down matrices as one, and a layer without a LoRA has None in `ups`. With `widths`, the one
    layer's outputs come in parts.
    """

    def __init__(
        self, layers: Sequence[Any], down: Tensor | None, ups: Sequence[Tensor | None], widths: Sequence[int] = ()
    ) -> None:
        self.layers, self._ups, self._widths = layers, ups, widths
        self.dtype = self.dtype_of(layers[0])
        self._down: Any = None if down is None else down.to(self.dtype)

    @staticmethod
    def dtype_of(layer: Any) -> torch.dtype:
        return getattr(layer, "compute_dtype", None) or layer.weight.dtype

    def input_bound(self) -> Tensor | None:
        """What the norm of an input's row is multiplied by to give its scale. None if it needs no scale."""
        return None

    def grad_bounds(self) -> list[Tensor | None]:
        """The same for each output's gradient."""
        return [None] * (len(self._widths) or len(self.layers))

    def hidden(self, input: Scaled) -> Any:
        return None if self._down is None else input.values @ self._down.T

    def outputs(self, input: Scaled, hidden: Any) -> list[Scaled]:
        outputs = []
        for layer, parts, up, ranks in self._each():
            weight = layer.weight
            for part in parts:
                bias = None if layer.bias is None else layer.bias[part]
                if up is None:
                    outputs.append(Scaled(functional.linear(input.values, weight[part], bias)))
                else:
                    thin = functional.linear(hidden[:, ranks], up[part].to(self.dtype), bias)
                    outputs.append(Scaled(thin.addmm_(input.values, weight[part].T)))
        return outputs

    def backward(
        self, grads: Sequence[Scaled], hidden: Any, input_scale: Any, needs_input: bool
    ) -> tuple[list[Scaled], Any, list[Tensor | None]]:
        """The terms that sum to the input's gradient, the gradient of `hidden`, and those of the up matrices."""
        grad_hiddens, grad_ups = [], list[Tensor | None]()
        for (_, parts, up, ranks), own in zip(self._each(), self._by_layer(grads), strict=True):
            if up is None:
                grad_ups.append(None)
                continue
            thin = [grad.values @ up[part].to(self.dtype) for grad, part in zip(own, parts, strict=True)]
            grad_hiddens.append(sum(thin[1:], thin[0]))
            grad_ups.append(concatenated([grad.values.T @ hidden[:, ranks] for grad in own], dim=0))
        grad_hidden = concatenated(grad_hiddens, dim=1) if grad_hiddens else None
        if not needs_input:
            return [], grad_hidden, grad_ups
        total: Any = None if grad_hidden is None else grad_hidden @ self._down
        for (layer, parts, _, _), own in zip(self._each(), self._by_layer(grads), strict=True):
            weight = layer.weight
            for grad, part in zip(own, parts, strict=True):
                total = _plus_matmul(total, grad.values, weight[part])
        return [Scaled(total)], grad_hidden, grad_ups

    def grad_down(self, input: Scaled, grad_hidden: Tensor) -> Tensor:
        return grad_hidden.T @ input.values

    def _each(self) -> Iterator[tuple[Any, list[slice], Tensor | None, slice]]:
        """Each layer, with the parts of its outputs, its up matrix, and its share of the rank."""
        ranks = _slices([0 if up is None else up.shape[1] for up in self._ups])
        for layer, up, own in zip(self.layers, self._ups, ranks, strict=True):
            yield layer, _slices(self._widths) or [slice(None)], up, own

    def _by_layer(self, grads: Sequence[Scaled]) -> list[Sequence[Scaled]]:
        return [grads] if self._widths else [[grad] for grad in grads]


class ScaledMatmuls(Matmuls):
    """In scaled fp16. `name_scale` is what the fp16 tensor `name` must be multiplied by, and None means 1."""

    @staticmethod
    def dtype_of(layer: Any) -> torch.dtype:
        return FP16

    def input_bound(self) -> Tensor:
        bounds = [layer.bounds[0] for layer in self.layers]
        return torch.stack(bounds).max() if len(bounds) > 1 else bounds[0]

    def grad_bounds(self) -> list[Tensor | None]:
        return [layer.bounds[1] for layer, parts, _, _ in self._each() for _ in parts]

    def outputs(self, input: Scaled, hidden: Any) -> list[Scaled]:
        outputs = []
        for layer, parts, up, ranks in self._each():
            weight, weight_scale = layer.fp16_weight()
            scale = input.scale if weight_scale is None else input.scale * weight_scale
            up = None if up is None else _in_units_of(weight_scale, up)
            for part in parts:
                thin = None if up is None else hidden[:, ranks] @ up[part].T
                bias = None if layer.bias is None else layer.bias[part]
                outputs.append(Scaled(_plus_matmul(thin, input.values, weight[part].T), scale, bias))
        return outputs

    def backward(
        self, grads: Sequence[Any], hidden: Any, input_scale: Any, needs_input: bool
    ) -> tuple[list[Scaled], Any, list[Tensor | None]]:
        terms, grad_hiddens, grad_ups = [], [], list[Tensor | None]()
        for (layer, parts, up, ranks), own in zip(self._each(), self._by_layer(grads), strict=True):
            own_scaled: list[Any] = [*own]
            thins: list[Any] = [None] * len(parts)
            if up is None:
                grad_ups.append(None)
            else:
                # The up matrix starts at zero, so early in training it underflows fp16.
                up, up_scale = to_fp16(up, norm(up, 0))
                thins = [(grad.values @ up[part]) * up_scale for grad, part in zip(own, parts, strict=True)]
                shares = [thin * grad.scale for thin, grad in zip(thins, own_scaled, strict=True)]
                grad_hiddens.append(sum(shares[1:], shares[0]))
                rows = [_summed_over_rows(each.values, hidden[:, ranks] * (input_scale * each.scale)) for each in own]
                grad_ups.append(concatenated(rows, dim=0))
            if needs_input:
                weight, weight_scale = layer.fp16_weight()
                for grad, part, thin in zip(own_scaled, parts, thins, strict=True):
                    term = None if thin is None else _in_units_of(weight_scale, thin) @ self._down[ranks]
                    scale = grad.scale if weight_scale is None else grad.scale * weight_scale
                    terms.append(Scaled(_plus_matmul(term, grad.values, weight[part]), scale))
        return terms, concatenated(grad_hiddens, dim=1) if grad_hiddens else None, grad_ups

    def grad_down(self, input: Any, grad_hidden: Tensor) -> Tensor:
        return _summed_over_rows(input.values, grad_hidden * input.scale).T


def _in_units_of(scale: Tensor | None, tensor: Tensor) -> Tensor:
    return (tensor if scale is None else tensor / scale).to(FP16)


def _summed_over_rows(large: Tensor, thin: Tensor) -> Tensor:
    """`large.T @ thin`, in fp32. A sum over rows cannot undo their scales afterwards, so `thin` has them in it."""
    thin, thin_scale = to_fp16(thin, 4 * norm(thin, 0))
    return to_fp32(large.T @ thin, thin_scale)


def _plus_matmul(total: Tensor | None, first: Tensor, second: Tensor) -> Tensor:
    return first @ second if total is None else total.addmm_(first, second)


def _slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def concatenated(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat` would copy a single one."""
    return torch.cat([*tensors], dim) if len(tensors) > 1 else tensors[0]
