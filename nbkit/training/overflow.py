"""Finding the block of the model in which values stop being finite, by watching one pass."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from nbkit.data.sampler import Draw
from nbkit.training.live_model import LiveModel

# Values within this factor of fp16's limit will pass it on another image, or in a sample.
HEADROOM = 4


@torch.no_grad()
def crowded_blocks(model: LiveModel, draws: Sequence[Draw]) -> list[str]:
    """Those that take or give values near fp16's limit."""
    crowded, limit = [], torch.finfo(model.setup.plan.compute).max / HEADROOM

    def check(name: str, _: object, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        # An attention mask is the most negative number there is.
        if any(tensor.is_floating_point() and tensor.max() > limit for tensor in _tensors_in((args, kwargs, output))):
            crowded.append(name)

    with ExitStack() as stack:
        for name, block in model.blocks().items():
            stack.enter_context(block.register_forward_hook(partial(check, name), with_kwargs=True))
        model.loss(draws, text_learns=False)
    return list(dict.fromkeys(crowded))


def faulty_blocks(model: LiveModel, draws: Sequence[Draw]) -> list[str] | None:
    """None if the loss and the gradients are finite without loss scaling. Otherwise the suspects, likeliest first.

    The forward pass has one: the first block whose output is not finite. In the backward pass a block can hand on
    a gradient that only fp32 holds, so those that come after the first are suspects too.
    """
    blocks, forward, backward = model.blocks(), [], []

    def check_output(name: str, _: object, __: object, output: Any) -> None:
        if not all(tensor.isfinite().all() for tensor in _tensors_in(output)):
            forward.append(name)

    def watched(name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.requires_grad:
            # An alias, whose gradient is this block's alone.
            value = value.view_as(value)
            value.register_hook(lambda gradient: None if gradient.isfinite().all() else backward.append(name))
        return value

    def watch_inputs(name: str, _: object, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        return tuple(watched(name, item) for item in args), {key: watched(name, item) for key, item in kwargs.items()}

    weights = model.setup.weights
    with ExitStack() as stack, torch.enable_grad():
        stack.callback(weights.clear_gradients)
        weights.clear_gradients()
        for name, block in blocks.items():
            stack.enter_context(block.register_forward_pre_hook(partial(watch_inputs, name), with_kwargs=True))
            stack.enter_context(block.register_forward_hook(partial(check_output, name)))
        loss = model.loss(draws, text_learns=True)
        if not loss.isfinite():
            return forward[:1]
        loss.backward()
        if _have_finite_gradients(weights.parameters.values()):
            return None
        return backward + [name for name in reversed(blocks) if not _have_finite_gradients(blocks[name].parameters())]


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


def _have_finite_gradients(parameters: Any) -> bool:
    return all(parameter.grad is None or parameter.grad.isfinite().all() for parameter in parameters)
