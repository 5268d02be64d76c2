"""Changing how a model's blocks run: in fp32 within an fp16 model, recomputed, compiled, or with xformers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, update_wrapper
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName
from diffusers.models.attention_processor import AttnProcessor2_0, XFormersAttnProcessor
from torch import nn

from nbkit.loading.components import published_reader
from nbkit.loading.source import ModelSource
from nbkit.numerics.precision import WIDE, Plan
from nbkit.numerics.quantization import QuantizedLinear

# A module with one of these inside is a group of blocks, such as a UNet's level or a text encoder's stack.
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
    if plan.components[component].is_scaled:
        return
    blocks, storage = blocks_of(model, component), plan.components[component].storage
    block = blocks[name]
    for module in blocks.values():
        forward = module.forward if isinstance(module.forward, _Converting) else _Converting(module.forward, storage)
        if module is block:
            forward.widen(plan.device)
        module.forward = forward

    # Read the weights again, because fp16 may have overflowed or flushed some of them to zero.
    narrow = {
        key.replace(".base_layer.", "."): item for key, item in block.named_parameters(path) if item.dtype != WIDE
    }
    read = published_reader(source, component, plan)
    for key, parameter in narrow.items():
        published = read(key)
        parameter.data = (parameter.data if published is None else published).to(plan.device, WIDE, copy=True)
    for layer in block.modules():
        if isinstance(layer, QuantizedLinear):
            layer.compute_dtype = WIDE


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


def compile_repeated_blocks(denoiser: Any) -> None:
    """For training only, so that samples come from the stock layers and cost no compilation."""
    for block in denoiser.modules():
        if type(block).__name__ in getattr(denoiser, "_repeated_blocks", ()):
            block.forward = _compiled_in_training(block.forward)


def _compiled_in_training(forward: Callable[..., Any]) -> Callable[..., Any]:
    # With dynamic shapes, one compilation serves every bucket.
    compiled = torch.compile(forward, dynamic=True)

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # A UNet hands its blocks a transposed view, for which torch 2.13's CPU compiler gives wrong gradients.
        return compiled(*(item.contiguous() if isinstance(item, torch.Tensor) else item for item in args), **kwargs)

    return run


def xformers_fault(plan: Plan) -> str | None:
    """Why xformers cannot train under this plan, found by one small call. None if it can."""
    if plan.is_scaled:
        return "does not take scaled products"
    try:
        from xformers.ops import memory_efficient_attention

        with torch.enable_grad():
            probe = torch.ones(1, 8, 1, 64, dtype=plan.compute, device=plan.device, requires_grad=True)
            memory_efficient_attention(probe, probe, probe).sum().backward()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "xformers":
            return "is not installed"
        return f"does not work on {plan.hardware} ({type(error).__name__})"
    return None


def use_xformers(denoiser: Any) -> None:
    # diffusers has two kinds of attention layer, and its switches for whole models each know only one.
    for layer in denoiser.modules():
        if isinstance(processor := getattr(layer, "processor", None), AttnProcessor2_0):
            layer.set_processor(XFormersAttnProcessor())
        elif processor:
            processor._attention_backend = AttentionBackendName.XFORMERS
