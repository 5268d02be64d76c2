"""A model as a sequence of blocks, any of which can be made to run in fp32 within an fp16 model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from nbkit.models.loading import load_skeleton, published_tensors
from nbkit.models.packed import PackedLinear
from nbkit.models.precision import WIDE, Plan
from nbkit.models.source import ModelSource

# A module that has one of these within it is a group of blocks: a UNet's level, or CLIP's encoder.
_GROUPED = {"resnets", "layers"}


def blocks_of(module: nn.Module, name: str) -> dict[str, nn.Module]:
    """Residual blocks, transformer blocks and the layers around them. Every weight is in exactly one."""
    blocks: dict[str, nn.Module] = {}
    for child_name, child in module.named_children():
        inner_names = (inner.rpartition(".")[2] for inner, _ in child.named_modules())
        if isinstance(child, nn.ModuleList) or not _GROUPED.isdisjoint(inner_names):
            blocks |= blocks_of(child, f"{name}.{child_name}")
        elif any(True for _ in child.parameters()):
            blocks[f"{name}.{child_name}"] = child
    return blocks


def run_in_fp32(name: str, model: nn.Module, source: ModelSource, plan: Plan) -> None:
    """The block's output stays in fp32, since it may not fit fp16. Every other block narrows what it is given."""
    component, _, path = name.partition(".")
    blocks, storage = blocks_of(model, component), plan.components[component].storage
    block = blocks[name]
    for each in blocks.values():
        forward = each.forward if isinstance(each.forward, _Converting) else _Converting(each.forward, storage)
        if each is block:
            forward.widen(plan.device)
        each.forward = forward

    # Read again, because a weight too may have been too large or too small for fp16.
    narrow = {
        key.replace(".base_layer.", "."): item for key, item in block.named_parameters(path) if item.dtype != WIDE
    }
    known = dict(load_skeleton(source, component).named_parameters())
    shapes = {key: parameter.shape for key, parameter in narrow.items() if key in known}
    published = dict(published_tensors(source, component, plan, shapes))
    for key, parameter in narrow.items():
        parameter.data = published.get(key, parameter.data).to(plan.device, WIDE, copy=True)
    for layer in block.modules():
        if isinstance(layer, PackedLinear):
            layer.unpacked_dtype = WIDE


class _Converting:
    """A block's forward pass, with its inputs converted."""

    def __init__(self, inner: Callable[..., Any], dtype: torch.dtype) -> None:
        update_wrapper(self, inner)
        self._inner, self._dtype = inner, dtype
        self._context: Callable[[], AbstractContextManager[Any]] = nullcontext

    def widen(self, device: torch.device) -> None:
        self._dtype, self._context = WIDE, partial(torch.autocast, device.type, enabled=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._context():
            return self._inner(*map(self._convert, args), **{key: self._convert(item) for key, item in kwargs.items()})

    def _convert(self, value: Any) -> Any:
        return value.to(self._dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value
