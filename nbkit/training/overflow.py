"""Steps that are not finite: skipping one, repairing an fp16 overflow, and stopping a run that is stuck."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from nbkit.data.sampler import TrainingItem
from nbkit.errors import Error, some_of
from nbkit.events import say
from nbkit.storage.history import History
from nbkit.training.losses import Losses, MicroBatch
from nbkit.workarounds import tree_leaves

# An overflow persists if it comes again within this many steps.
RECENT_STEPS = 100
# A run stops at this many skips among the recent steps. In fp16 every skip but the first is a failed repair.
MOST_SKIPPED, MOST_SKIPPED_IN_FP16 = 10, 4
# Values within this factor of fp16's limit will pass it on another image, or in a sample.
HEADROOM = 4


def repair_overflow(losses: Losses, micro_batches: Sequence[MicroBatch], history: History) -> bool:
    """Move blocks to fp32 until these micro-batches are finite. If that cannot be done, change nothing.

    The first overflow in a healthy run is only skipped. This depends on the history and the weights alone, so a
    resumed run decides the same.
    """
    model = losses.model
    persists = history.skipped(RECENT_STEPS) or not history.has_updates()
    if not (model.plan.can_overflow and persists):
        return False
    in_fp32 = model.fp32_blocks
    before, is_repaired = len(in_fp32), False
    try:
        is_repaired = all(_repair(losses, items) for items in micro_batches) and len(in_fp32) > before
    finally:
        if not is_repaired and len(in_fp32) > before:
            del in_fp32[before:]
            model.unload()
    if is_repaired:
        say(f"fp16 overflowed in {some_of(in_fp32[before:])}, so the run computes that in fp32 from now.")
    return is_repaired


def report_skip(losses: Losses, history: History, steps: int) -> None:
    """Report the latest step, and stop the run if there have been too many like it."""
    model, step = losses.model, len(history)
    items = [item for items in losses.micro_batches(step - 1) for item in items]
    say(f"Skipped step {step}, on {_labels(items, most=3)}: its loss or gradients were not finite.")
    most = MOST_SKIPPED_IN_FP16 if model.plan.can_overflow else MOST_SKIPPED
    if (skipped := history.skipped(RECENT_STEPS)) < min(most, steps):
        return
    # They taught nothing, and are tried again once the cause is fixed.
    history.forget_last_skips()
    faults = [(item, blocks) for item in items if (blocks := _faulty_blocks(losses, [item])) is not None]
    block = next((blocks[0] for _, blocks in faults if blocks), "the loss")
    precision = f"set precision to {model.plan.wider_precisions}, " if model.plan.can_overflow else ""
    raise Error(
        f"The run stopped at step {step}, because {skipped} of its recent steps were not finite. "
        f"In that step it began in {block}, on {_labels([item for item, _ in faults] or items)}. "
        "If the skipped steps share an image, remove it. "
        f"Otherwise {precision}go back_to_step with a lower learning_rate, or download the model again."
    )


def _repair(losses: Losses, items: MicroBatch) -> bool:
    model = losses.model
    in_fp32, before = model.fp32_blocks, len(model.fp32_blocks)
    while (suspects := _faulty_blocks(losses, items)) is not None:
        if not (block := next((name for name in suspects if name not in in_fp32), None)):
            return False
        model.run_in_fp32(block)
    if len(in_fp32) > before:
        for block in _blocks_near_the_limit(losses, items):
            if block not in in_fp32:
                model.run_in_fp32(block)
    return True


@torch.no_grad()
def _blocks_near_the_limit(losses: Losses, items: MicroBatch) -> list[str]:
    """The blocks whose inputs or outputs come near fp16's limit."""
    model = losses.model
    near_limit, limit = [], torch.finfo(model.plan.compute).max / HEADROOM

    def check(name: str, _: object, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        # Only the maximum counts, because an attention mask holds the most negative number.
        if any(tensor.is_floating_point() and tensor.max() > limit for tensor in _tensors_in((args, kwargs, output))):
            near_limit.append(name)

    with ExitStack() as stack:
        for name, block in model.blocks().items():
            stack.enter_context(block.register_forward_hook(partial(check, name), with_kwargs=True))
        losses(items, False)
    return list(dict.fromkeys(near_limit))


def _faulty_blocks(losses: Losses, items: MicroBatch) -> list[str] | None:
    """None if the loss and the gradients are finite without loss scaling. Otherwise the suspects, likeliest first.

    The forward pass has one: the first block whose output is not finite. In the backward pass a block can hand on
    a gradient that only fp32 holds, so those that come after the first are suspects too.
    """
    model = losses.model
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

    with ExitStack() as stack, torch.enable_grad():
        stack.callback(model.clear_gradients)
        model.clear_gradients()
        for name, block in blocks.items():
            stack.enter_context(block.register_forward_pre_hook(partial(watch_inputs, name), with_kwargs=True))
            stack.enter_context(block.register_forward_hook(partial(check_output, name)))
        loss = losses(items, True)
        if not loss.isfinite():
            return forward[:1]
        loss.backward()
        if _have_finite_gradients(model.parameters.values()):
            return None
        return backward + [name for name in reversed(blocks) if not _have_finite_gradients(blocks[name].parameters())]


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _have_finite_gradients(parameters: Any) -> bool:
    return all(parameter.grad is None or parameter.grad.isfinite().all() for parameter in parameters)


def _labels(items: Sequence[TrainingItem], most: int = 5) -> str:
    return some_of(dict.fromkeys(item.example.label for item in items), most)
