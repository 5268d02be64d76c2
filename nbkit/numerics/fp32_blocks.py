"""In plain fp16, running the blocks that have overflowed in fp32."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from nbkit.numerics.autocast import without_autocast
from nbkit.numerics.precision import Plan
from nbkit.numerics.quantization import QuantizedLinear
from nbkit.numerics.scales import FP32
from nbkit.workarounds import wrap_method

# A module with one of these inside is a group of blocks, such as a UNet's level or a text encoder's stack.
_GROUPED = {"resnets", "layers"}


def blocks_of(module: nn.Module, prefix: str = "") -> dict[str, Any]:
    """Residual blocks, transformer blocks and the layers around them, by name. Every weight is in exactly one."""
    blocks: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        inner_names = (inner.rpartition(".")[2] for inner, _ in child.named_modules())
        if isinstance(child, nn.ModuleList) or not _GROUPED.isdisjoint(inner_names):
            blocks |= blocks_of(child, f"{prefix}{name}.")
        elif any(True for _ in child.parameters()):
            blocks[prefix + name] = child
    return blocks


def run_in_fp32(name: str, model: nn.Module, plan: Plan, read: Callable[[str], torch.Tensor | None]) -> None:
    """`name` is `component.block`, and `read` gives one of that component's weights from its files.

    The block's output stays in fp32, since it may not fit fp16. So every other block now casts its inputs.
    """
    component, _, path = name.partition(".")
    blocks = blocks_of(model)
    for block in blocks.values():
        if not hasattr(block, "runs_in_fp32"):
            block.runs_in_fp32 = False
            wrap_method(block, "forward", partial(_cast_inputs, block, plan.components[component].storage, plan.device))
    blocks[path].runs_in_fp32 = True

    # Read the weights again, because fp16 may have overflowed or flushed some of them to zero.
    for key, parameter in blocks[path].named_parameters(path):
        if parameter.dtype != FP32:
            published = read(key.replace(".base_layer.", "."))
            parameter.data = (parameter.data if published is None else published).to(plan.device, FP32, copy=True)
    for layer in blocks[path].modules():
        if isinstance(layer, QuantizedLinear):
            layer.compute_dtype = FP32


def _cast_inputs(
    block: Any, storage: torch.dtype, device: torch.device, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    def cast(value: Any) -> Any:
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(FP32 if block.runs_in_fp32 else storage) if is_float else value

    with without_autocast(device) if block.runs_in_fp32 else nullcontext():
        return forward(*map(cast, args), **{key: cast(value) for key, value in kwargs.items()})
