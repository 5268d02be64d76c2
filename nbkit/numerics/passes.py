"""The passes between a block's matmuls, each of which reads and writes its tensors once.

Norms, gates and activation functions do little arithmetic, and wait on memory. Run one operator at a time, they take
two fifths of a step in scaled fp16, where they work in fp32. A *pass* is all that lies between two matmuls, written as
a small function of fp32 tensors. This module puts the conversions around it: scaling the last matmul's fp16 output
back and adding its bias, and then finding the next one's row scales and casting. `compiling.py` fuses the whole.

The backward pass is derived from the same function, and fused alike. It recomputes the function from its inputs. So a
block keeps only what its matmuls and attention gave, in 16 bits, and its residual stream.

Tensors are (batch, tokens, features), where either of the first two may be 1, or vectors of features.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import torch

from nbkit.numerics.arithmetic import Factors, arithmetic_of
from nbkit.numerics.compiling import fused
from nbkit.numerics.matmuls import concatenated
from nbkit.numerics.scales import FP32, Activation, GradScale, Scaled, divided, norm, power_of_two

Tensor = torch.Tensor
# It gives a tensor, or several that the next matmul takes side by side.
Pass = Callable[..., Any]

_is_recomputing = ContextVar("is_recomputing", default=False)


def unchanged(input: Tensor) -> Tensor:
    return input


def run_pass(
    function: Pass, *inputs: Any, dtype: torch.dtype, bound: Tensor | None = None, linear_in: Sequence[int] = ()
) -> Activation:
    """`inputs` are activations, tensors and constants. With a `bound`, the output's rows are scaled.

    `linear_in` has the places of inputs on whose values no gradient depends. They must have the output's shape, and
    the other inputs must be small.
    """
    return _Call(function, dtype, bound=bound, linear_in=linear_in).run(inputs, None, ())[0]


def into_linears(layers: Sequence[Any], function: Pass, *inputs: Any, ends_block: bool = False) -> list[Activation]:
    """A pass, and the frozen linear layers that take its output, with their LoRAs.

    If it `ends_block`, no gradient depends on its outputs. A checkpointed block that is recomputed then gets none.
    """
    return _with_layers(layers, function, inputs, skips_outputs=ends_block and _is_recomputing.get())


def branch_off(
    states: Tensor, layers: Sequence[Any], function: Pass, *inputs: Any, widths: Sequence[int] = ()
) -> tuple[Tensor, list[Activation]]:
    """`into_linears` for the residual stream, which comes back too, so that one pass adds both of its gradients.

    `widths` splits a single layer's outputs.
    """
    *outputs, carried = _with_layers(layers, function, (states, *inputs), widths=widths, carries=True)
    return carried.scaled.values, outputs


def _with_layers(layers: Sequence[Any], function: Pass, inputs: Sequence[Any], **options: Any) -> list[Activation]:
    bases, loras = [getattr(layer, "base_layer", layer) for layer in layers], [*map(_lora_of, layers)]
    downs, ups = [lora[0] for lora in loras if lora], [lora[1] if lora else None for lora in loras]
    call = _Call(function, arithmetic_of(bases[0]).matmuls.dtype_of(bases[0]), bases, **options)
    return call.run(inputs, concatenated(downs, dim=0) if downs else None, ups)


@contextmanager
def recomputing() -> Iterator[None]:
    token = _is_recomputing.set(True)
    try:
        yield
    finally:
        _is_recomputing.reset(token)


def by_rows(scaled: Scaled, bound: Tensor) -> Scaled:
    """The same numbers, with the row scales that a matmul needs."""
    return fused(_forward, unchanged, [scaled], bound, scaled.values.dtype)


def _lora_of(layer: Any) -> Factors | None:
    """A layer may have two methods that give a LoRA, if it is in force. Together they are one of a higher rank."""
    loras = [lora for name in ("lora", "frozen_lora") if hasattr(layer, name) and (lora := getattr(layer, name)())]
    if not loras:
        return None
    return concatenated([down for down, _ in loras], dim=0), concatenated([up for _, up in loras], dim=1)


# What is compiled.


class _Wanted(NamedTuple):
    """An input whose gradient is needed, and the form to give it in."""

    place: int
    bound: Tensor | None
    dtype: torch.dtype


def _forward(function: Pass, inputs: Sequence[Any], bound: Tensor | None, dtype: torch.dtype) -> Scaled:
    return _scaled(function(*[_upcast(each) for each in inputs]), bound, dtype)


def _backward(
    function: Pass, inputs: Sequence[Any], grads: Sequence[Scaled], wanted: Sequence[_Wanted], again: Any, carried: Any
) -> list[Scaled]:
    """The wanted gradients. `again` has a scale and a dtype in which to give the output too, for a LoRA's gradient.

    `carried` is added to the first.
    """
    values = [_upcast(each) for each in inputs]

    def of_wanted(*chosen: Tensor) -> tuple[Tensor, ...]:
        given = [*values]
        for each, tensor in zip(wanted, chosen, strict=True):
            given[each.place] = tensor
        return _parts(function(*given))

    parts, pull_back = _vjp(of_wanted, [values[each.place] for each in wanted])
    grad = reduce(torch.add, [_upcast(each) for each in grads])
    found = pull_back(grad.split([part.shape[-1] for part in parts], dim=-1))
    found = found if carried is None else (found[0] + carried, *found[1:])
    results = [_scaled(tensor, each.bound, each.dtype) for tensor, each in zip(found, wanted, strict=True)]
    return [*results, Scaled(_cast(parts, *again), again[0])] if again else results


def _vjp(function: Pass, inputs: Sequence[Tensor]) -> Any:
    """The compiler traces only `torch.func`, whose tensors have no storage for a forecast to count."""
    if torch.compiler.is_compiling():
        return torch.func.vjp(function, *inputs)
    with torch.enable_grad():
        outputs = function(*(leaves := [input.detach().requires_grad_() for input in inputs]))

    def pull_back(grads: Sequence[Tensor]) -> Sequence[Tensor]:
        pairs = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if output.requires_grad]
        return torch.autograd.grad([output for output, _ in pairs], leaves, [grad for _, grad in pairs])

    return [output.detach() for output in outputs], pull_back


def _upcast(input: Any) -> Any:
    return input.dense().to(FP32) if isinstance(input, Scaled) else input


def _parts(output: Any) -> tuple[Tensor, ...]:
    return output if isinstance(output, tuple) else (output,)


def _scaled(output: Any, bound: Tensor | None, dtype: torch.dtype) -> Scaled:
    parts = _parts(output)
    scale = None if bound is None else power_of_two(reduce(torch.hypot, [norm(part, -1) for part in parts]) * bound)
    return Scaled(_cast(parts, scale, dtype), scale)


def _cast(parts: Sequence[Tensor], scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Each part before they are joined, so that none is written in fp32."""
    return concatenated([part.to(dtype) if scale is None else divided(part, scale) for part in parts], dim=-1)


# Its place in autograd.


@dataclass
class _Call:
    """All of a call but its tensors. Those must be saved, scales included: a recomputed block may find other ones."""

    function: Pass
    dtype: torch.dtype
    layers: Sequence[Any] = ()
    widths: Sequence[int] = ()
    bound: Tensor | None = None
    linear_in: Sequence[int] = ()
    skips_outputs: bool = False
    # Whether its first input is also its last output.
    carries: bool = False
    # For each input, a constant or where its gradient's scale goes. And where those of the outputs come from.
    inputs: list[Any] = field(default_factory=list)
    outputs: list[GradScale] = field(default_factory=list)

    def run(self, inputs: Sequence[Any], down: Tensor | None, ups: Sequence[Tensor | None]) -> list[Activation]:
        given = [Activation(Scaled(each), GradScale()) if isinstance(each, Tensor) else each for each in inputs]
        self.inputs = [each.grad if isinstance(each, Activation) else each for each in given]
        tensors = [part for each in given for part in (each.scaled if isinstance(each, Activation) else [None] * 3)]
        rest: list[tuple[Any, Any]] = []
        values = _Node.apply(self, rest, down, *ups, *tensors)
        outputs = zip(values, rest, self.outputs, strict=False)
        return [Activation(Scaled(tensor, *others), grad) for tensor, others, grad in outputs]

    def unpacked(self, down: Any, tensors: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Its `Matmuls`, if it has layers, and the pass's inputs."""
        ups, flat = tensors[: len(self.layers)], tensors[len(self.layers) :]
        inputs = [
            Scaled(*flat[3 * place : 3 * place + 3]) if isinstance(each, GradScale) else each
            for place, each in enumerate(self.inputs)
        ]
        matmuls = arithmetic_of(self.layers[0]).matmuls(self.layers, down, ups, self.widths) if self.layers else None
        return matmuls, inputs

    def is_idle(self, inputs: Sequence[Any], bound: Tensor | None) -> bool:
        """Whether the pass would only copy its input, as after attention in plain arithmetic."""
        return self.function is unchanged and bound is None and inputs[0].values.dtype == self.dtype

    def output(self, inputs: Sequence[Any], bound: Tensor | None) -> Scaled:
        return inputs[0] if self.is_idle(inputs, bound) else fused(_forward, self.function, inputs, bound, self.dtype)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, rest: list, down: Any, *tensors: Any) -> Any:
        """Gives the outputs' values, and puts their scales and biases in `rest`."""
        ctx.call, (matmuls, inputs) = call, call.unpacked(down, tensors)
        ctx.dtypes = [each.values.dtype if isinstance(each, Scaled) else None for each in inputs]
        hidden, scale, outputs = None, None, []
        if not matmuls:
            outputs, call.outputs = [call.output(inputs, call.bound)], [GradScale()]
        elif down is not None or not call.skips_outputs:
            output = call.output(inputs, matmuls.input_bound())
            hidden, scale = matmuls.hidden(rows := _rows(output)), None if down is None else output.scale
            if not call.skips_outputs:
                outputs = [_like(each, output.values) for each in matmuls.outputs(rows, hidden)]
                call.outputs = [*map(GradScale, matmuls.grad_bounds())]
        if call.carries:
            outputs.append(Scaled(inputs[0].values.view_as(inputs[0].values)))
            call.outputs.append(GradScale())
            if not ctx.needs_input_grad[3 + len(call.layers)]:
                ctx.mark_non_differentiable(outputs[-1].values)
        rest += [output[1:] for output in outputs]
        if call.linear_in:
            # Not saved, so that a recomputed block can leave this node out.
            ctx.kept = [None if at // 3 in call.linear_in else each for at, each in enumerate(tensors)]
        else:
            ctx.save_for_backward(hidden, scale, down, *tensors)
        # Autograd saves nothing for a node without outputs.
        return tuple(output.values for output in outputs) or (inputs[0].values.new_empty(0),)

    @staticmethod
    def backward(ctx: Any, *values: Tensor) -> tuple[Tensor | None, ...]:
        call = ctx.call
        hidden, scale, down, *tensors = (None, None, None, *ctx.kept) if call.linear_in else ctx.saved_tensors
        matmuls, inputs = call.unpacked(down, tensors)
        grads = [Scaled(tensor, each.scale) for tensor, each in zip(values, call.outputs, strict=True)]
        places = [place for place, is_needed in enumerate(ctx.needs_input_grad[3 + len(call.layers) :: 3]) if is_needed]
        wanted = [_Wanted(place, call.inputs[place].bound, ctx.dtypes[place]) for place in places]
        carried = grads.pop().values if call.carries else None
        inputs = [grads[0] if place in call.linear_in else each for place, each in enumerate(inputs)]
        grad_down, grad_hidden, grad_ups = None, None, []
        if matmuls:
            row_scale = None if scale is None else scale.flatten(0, 1)
            terms, grad_hidden, grad_ups = matmuls.backward([*map(_rows, grads)], hidden, row_scale, bool(wanted))
            grads = [_like(term, values[0]) for term in terms]
        if not wanted:
            found = [call.output(inputs, matmuls.input_bound())]
        elif call.is_idle(inputs, grads[0].scale):
            found = [*grads, *inputs]
        else:
            again = None if down is None else (scale, call.dtype)
            found = fused(_backward, call.function, inputs, grads, wanted, again, carried if 0 in places else None)
        if down is not None:
            grad_down = matmuls.grad_down(_rows(found[-1]), grad_hidden)
        results: list[Tensor | None] = [None] * (3 * len(inputs))
        for place, grad in zip(places, found, strict=False):
            results[3 * place], call.inputs[place].scale = grad.values, grad.scale
        return None, None, grad_down, *grad_ups, *results


def _rows(scaled: Scaled) -> Scaled:
    return Scaled(scaled.values.flatten(0, 1), None if scaled.scale is None else scaled.scale.flatten(0, 1))


def _like(rows: Scaled, tokens: Tensor) -> Scaled:
    """The opposite of `_rows`."""
    scale = None if rows.scale is None else rows.scale.unflatten(0, tokens.shape[:2])
    return Scaled(rows.values.unflatten(0, tokens.shape[:2]), scale, rows.bias)
