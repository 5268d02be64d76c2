"""Running the real layers on meta tensors, which have shapes and no values, to see when each is allocated and freed."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nbkit.numerics.arithmetic import Arithmetic
from nbkit.numerics.scales import FP32
from nbkit.workarounds import TorchDispatchMode, allocates, tree_leaves, tree_map_only, unfused_attention

NEVER = -1
# Shape inference on meta tensors is slow, and a model repeats the same few calls. These are their outputs.
_meta_outputs: dict[Any, Any] = {}


@dataclass
class Allocation:
    size: int
    # When it was allocated and freed, counted in allocations.
    start: int
    end: int = NEVER


class AllocationTracker(TorchDispatchMode):
    """Records the storages that are made while it is active. It works on real tensors too."""

    def __init__(self) -> None:
        super().__init__()
        self.all: list[Allocation] = []
        self._live: dict[int, Allocation] = {}

    def of(self, value: Any) -> list[Allocation]:
        """The live allocations behind the tensors in `value`."""
        keys = {id(item.untyped_storage()) for item in tree_leaves(value) if isinstance(item, torch.Tensor)}
        return [self._live[key] for key in keys if key in self._live]

    def timeline(self, allocations: list[Allocation] | None = None) -> np.ndarray:
        """The bytes that are alive after each allocation."""
        if allocations is None:
            allocations = self.all
        # The extra last slot is index NEVER, so an allocation that is never freed is never subtracted.
        changes = np.zeros(len(self.all) + 2, dtype=np.int64)
        for allocation in allocations:
            changes[allocation.start] += allocation.size
            changes[allocation.end] -= allocation.size
        return changes.cumsum()[:-1]

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, is_meta = kwargs or {}, args and isinstance(args[0], torch.Tensor) and args[0].is_meta
        if not allocates(func):
            # Such as `add_`, which has nothing to do to a tensor without values.
            is_in_place = func.overloadpacket.__name__.endswith("_") and torch.Tag.inplace_view not in func.tags
            return args[0] if is_meta and is_in_place else func(*args, **kwargs)
        output = _cached_call(func, args, kwargs) if is_meta else func(*args, **kwargs)
        outputs = output if isinstance(output, tuple | list) else (output,)
        for item in outputs:
            if isinstance(item, torch.Tensor) and id(storage := item.untyped_storage()) not in self._live:
                self.all.append(self._live.setdefault(id(storage), Allocation(storage.nbytes(), len(self.all))))
                weakref.finalize(storage, self._freed, id(storage))
        return output

    def _freed(self, key: int) -> None:
        self._live.pop(key).end = len(self.all)


def _cached_call(func: Any, args: tuple, kwargs: dict) -> Any:
    if (key := (func, _layout(args), _layout(tuple(kwargs.items())))) not in _meta_outputs:
        _meta_outputs[key] = func(*args, **kwargs)
    known = _meta_outputs[key]
    return tuple(map(_alike, known)) if isinstance(known, tuple) else _alike(known)


def _layout(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_layout, value)) if isinstance(value, tuple | list) else (type(value), value)


def _alike(value: Any) -> Any:
    return value.new_empty_strided(value.shape, value.stride()) if isinstance(value, torch.Tensor) else value


class _FusedAttention(torch.autograd.Function):
    """Allocates what a GPU's fused kernels do. On meta tensors, PyTorch would build the whole attention matrix."""

    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        output = torch.empty_like(query)
        ctx.save_for_backward(query, key, value, output, query.new_empty(query.shape[:-1], dtype=FP32))
        return output

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


class MetaKernels(TorchFunctionMode):
    """Imitates autocast and fused attention, which ignore meta tensors, and counts the forward pass's FLOPs."""

    _IN_16_BITS = (functional.linear, functional.conv2d, functional.scaled_dot_product_attention)
    _IN_FP32_ON_A_GPU = (functional.layer_norm, functional.group_norm, functional.rms_norm, functional.interpolate)

    def __init__(self, compute: torch.dtype, is_gpu: bool, has_fused_attention: bool = True) -> None:
        super().__init__()
        self.flops, self._has_fused_attention = 0, has_fused_attention
        # In bytes. It stays 0 if attention is fused.
        self.largest_attention_matrix = 0
        self._dtypes: dict[Callable[..., Any], torch.dtype] = dict.fromkeys(self._IN_16_BITS, compute)
        if is_gpu:
            self._dtypes |= dict.fromkeys(self._IN_FP32_ON_A_GPU, FP32)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if (dtype := self._dtypes.get(func)) and torch.is_autocast_enabled("cpu"):
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), (args, kwargs))
        if func is functional.scaled_dot_product_attention:
            query, key, value = (*args, *(kwargs[name] for name in ("query", "key", "value") if name in kwargs))[:3]
            self.flops += 4 * query.numel() * key.shape[-2]
            if self._has_fused_attention:
                return _FusedAttention.apply(query, key, value)
            matrix = query.shape[:-1].numel() * key.shape[-2] * FP32.itemsize
            self.largest_attention_matrix = max(self.largest_attention_matrix, matrix)
            return unfused_attention(query, key, value)
        output = func(*args, **kwargs)
        if func in self._IN_16_BITS:
            self.flops += 2 * output.numel() * args[1].shape[1:].numel()
        elif func in (torch.Tensor.matmul, torch.Tensor.__matmul__):
            self.flops += 2 * output.numel() * args[0].shape[-1]
        elif func is torch.Tensor.addmm_:
            self.flops += 2 * output.numel() * args[1].shape[-1]
        return output


@dataclass(frozen=True)
class Block:
    """Checkpointing this block frees `saving` bytes from `start` to `end`, and costs `flops`."""

    name: str
    saving: int
    start: int
    end: int
    flops: int


@contextmanager
def blocks_traced(
    denoiser: Any, tracker: AllocationTracker, kernels: MetaKernels, arithmetic: Arithmetic
) -> Iterator[list[Block]]:
    """The list fills when the context ends, which must be after the backward pass."""
    names = {module: name for name, module in denoiser.named_modules()}
    calls, blocks = [], list[Block]()

    def run(module: torch.nn.Module, *args: Any) -> Any:
        first, before, inputs = len(tracker.all), kernels.flops, tracker.of(args)
        output = module(*args)
        returned = {allocation.start for allocation in tracker.of(output)}
        saved = [item for item in tracker.all[first:] if item.end == NEVER and item.start not in returned]
        copies = arithmetic.checkpointed_copies(args)
        calls.append((names[module], inputs, copies, saved, len(tracker.all), kernels.flops - before))
        return output

    denoiser.enable_gradient_checkpointing(run)
    yield blocks
    for name, inputs, copies, saved, start, flops in calls:
        # The block's backward pass frees what it saved, from `end` to `last`.
        end = min((allocation.end for allocation in saved), default=start)
        last = max((allocation.end for allocation in saved), default=start)
        if copies:
            # Checkpointed, it holds these, and lets go of any input that it would have saved for that pass.
            held = copies - sum(allocation.size for allocation in inputs if end <= allocation.end <= last)
        else:
            # Checkpointed, it holds even the inputs that would have been freed before that pass.
            held = sum(allocation.size for allocation in inputs if NEVER < allocation.end < end)
        blocks.append(Block(name, sum(allocation.size for allocation in saved) - held, start, end, flops))
