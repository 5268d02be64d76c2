"""A simulated T4, under which real code takes its GPU branches on real CPU tensors.

A tensor is on the GPU if its storage is tagged so. It then says "cuda", cannot be mixed with the host's tensors,
follows CUDA's autocast rules, and counts against the card's memory. The kernels are the CPU's, so this shows nothing of
speed, of CUDA's own numerics, or of workspaces and fragmentation.
"""

import os
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.autocast import cuda_autocast_rules

aten, Tensor = torch.ops.aten, torch.Tensor
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
PROPERTIES = SimpleNamespace(
    name="Tesla T4", major=7, minor=5, total_memory=int(14.56 * 2**30), multi_processor_count=40
)
MIXED = "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu"
ON_THE_GPU = {"device": CUDA, "is_cuda": True, "is_cpu": False}
MOVES = {Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as}
INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
# Beside the pointwise operators, these take a number from the host as a tensor without dimensions.
TAKE_NUMBERS = (aten.fill_, aten.masked_fill, aten.masked_fill_, aten._foreach_mul_, aten._foreach_add_)


class Gpu:
    """The card's memory. Lower `limit` to have something else hold the rest of it."""

    def __init__(self):
        self.limit, self.allocated, self.peak = PROPERTIES.total_memory, 0, 0
        self._sizes = {}
        # Of the call in progress: the device that it names, and whether it was given a tensor on the GPU.
        self.destination, self.is_working = None, False

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return tensor.layout == torch.strided and id(tensor.untyped_storage()) in self._sizes

    def allocate(self, storage):
        if id(storage) in self._sizes:
            return
        size = -(-storage.nbytes() // 512) * 512
        if self.allocated + size > self.limit:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._sizes[id(storage)] = size
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._free, id(storage))

    def _free(self, key):
        self.allocated -= self._sizes.pop(key)

    def reset_peak(self, device=None):
        self.peak = self.allocated


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors(value)


class _Operators(TorchDispatchMode):
    """Refuses mixed devices, and puts each new tensor on its device."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        gpu, kwargs = self.gpu, kwargs or {}
        with torch._C.DisableTorchFunction():
            inputs = [] if func is aten.lift_fresh.default else list(_tensors((*args, *kwargs.values())))
            on_host = [tensor for tensor in inputs if not gpu.holds(tensor)]
            has_gpu_input = len(on_host) < len(inputs)
            if has_gpu_input and on_host and not self._may_mix(func, args, on_host):
                raise RuntimeError(f"{MIXED}, in {func}")
            output = func(*args, **kwargs)
            if gpu.destination == "cuda" or (not gpu.destination and (has_gpu_input if inputs else gpu.is_working)):
                given = {id(tensor.untyped_storage()) for tensor in inputs}
                for tensor in _tensors([output]):
                    if not tensor.is_meta and id(storage := tensor.untyped_storage()) not in given:
                        gpu.allocate(storage)
            return output

    def _may_mix(self, func, args, on_host):
        if func is aten.copy_.default:
            return True
        if func in INDEXING:
            return self.gpu.holds(args[0]) and not any(
                tensor is value and value.ndim for tensor in on_host for value in args[2:3]
            )
        if func._schema.is_mutable and any(tensor is args[0] for tensor in on_host):
            return False
        takes_numbers = torch.Tag.pointwise in func.tags or func.overloadpacket in TAKE_NUMBERS
        return takes_numbers and all(tensor.ndim == 0 for tensor in on_host)


class _Calls(TorchFunctionMode):
    """Shows Python the GPU, and torch's own code the CPU."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            seen = ON_THE_GPU.get(getattr(func.__self__, "__name__", ""))
            return seen if seen is not None and gpu.holds(args[0]) else func(*args)
        if func is Tensor.pin_memory:
            if gpu.holds(args[0]):
                raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
            return args[0].clone()
        if func in (Tensor.numpy, Tensor.__array__) and gpu.holds(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if func in MOVES:
            return self._move(func, *args, **kwargs)
        if func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)

        destination = None if kwargs.get("device") is None else torch.device(_named(kwargs["device"])).type
        if func in (torch.tensor, torch.as_tensor) and destination and isinstance(args[0], Tensor):
            return self._move(Tensor.to, args[0], **kwargs, copy=func is torch.tensor)
        if destination == "cuda":
            kwargs["device"] = CPU
        is_working = any(map(gpu.holds, _tensors((*args, *kwargs.values()))))
        if generator := kwargs.get("generator"):
            needed = destination or ("cuda" if is_working else "cpu")
            is_meta = any(tensor.is_meta for tensor in _tensors(args)) or needed == "meta"
            if generator.device.type != needed and not is_meta:
                raise RuntimeError(f"Expected a '{needed}' device type for generator but found '{generator.device}'")
        if is_working and func is torch.nn.functional.scaled_dot_product_attention:
            with _attention_kernels(args[0] if args else kwargs["query"]):
                return self._call(destination, is_working, func, args, kwargs)
        return self._call(destination, is_working, func, args, kwargs)

    def _move(self, func, tensor, *args, copy=False, **kwargs):
        here = "cuda" if self.gpu.holds(tensor) else tensor.device.type
        if func in (Tensor.cuda, Tensor.cpu):
            device, dtype, layout = torch.device(func.__name__), None, None
        elif args and isinstance(args[0], Tensor):
            device, dtype, layout = CUDA if self.gpu.holds(args[0]) else args[0].device, args[0].dtype, None
        else:
            args = (*map(_named, args[:1]), *args[1:])
            kwargs = {key: _named(value) if key == "device" else value for key, value in kwargs.items()}
            device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        there = device.type if device else here
        arguments = (CPU if there == "cuda" else there, dtype or tensor.dtype)
        options = {"copy": copy or here != there, "memory_format": layout or torch.preserve_format}
        return self._call(there, False, tensor.to, arguments, options)

    def _call(self, destination, is_working, func, args, kwargs):
        gpu = self.gpu
        before = gpu.destination, gpu.is_working
        gpu.destination, gpu.is_working = destination, is_working
        try:
            return func(*args, **kwargs)
        finally:
            gpu.destination, gpu.is_working = before


def _attention_kernels(query):
    """The card has no flash attention, and its memory-efficient attention takes no bf16."""
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    return sdpa_kernel(SDPBackend.MATH) if dtype == torch.bfloat16 else nullcontext()


class RoundedAttention(TorchDispatchMode):
    """The backward pass of the card's fp16 attention, which rounds to fp16 between its matmuls. A CPU's does not."""

    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is not aten._scaled_dot_product_flash_attention_for_cpu_backward.default or args[0].dtype != torch.half:
            return func(*args, **kwargs)
        self.calls += 1
        grad, query, key, value, output = (each.float() for each in args[:5])
        scale, mask = kwargs.get("scale") or query.shape[-1] ** -0.5, kwargs.get("attn_mask")
        weights = (query @ key.mT * scale + (0 if mask is None else mask)).softmax(-1).half().float()
        grad_scores = (weights * (grad @ value.mT - (grad * output).sum(-1, keepdim=True)) * scale).half().float()
        return (grad_scores @ key).half(), (grad_scores.mT @ query).half(), (weights.mT @ grad).half()


def _named(device):
    return CUDA if type(device) is int else device


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator._device = torch.device(device)
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return self._device


def _autocast_switches():
    """CUDA's switch works the CPU's autocast, and the CPU's works nothing, so naming the wrong device shows."""
    cpu = {"enabled": False, "dtype": torch.bfloat16}

    def switch(getter, setter, key):
        real_get, real_set = getattr(torch, getter), getattr(torch, setter)
        return {
            getter: lambda device="cuda": cpu[key] if device == "cpu" else real_get("cpu"),
            setter: lambda device, value: cpu.update({key: value}) if device == "cpu" else real_set("cpu", value),
        }

    enabled = switch("is_autocast_enabled", "set_autocast_enabled", "enabled")
    return enabled | switch("get_autocast_dtype", "set_autocast_dtype", "dtype")


def _checkpoint_metadata(tensor):
    """Without the device, which torch reads once within a call, where it is the CPU, and once outside."""
    return {"shape": tensor.shape, "dtype": tensor.dtype}


def _cuda_module(gpu):
    def answer(value):
        return lambda *_, **__: value

    return {
        "is_available": answer(True),
        "is_initialized": answer(True),
        "device_count": answer(1),
        "current_device": answer(0),
        "get_device_name": answer(PROPERTIES.name),
        "get_device_capability": answer((PROPERTIES.major, PROPERTIES.minor)),
        "get_device_properties": answer(PROPERTIES),
        "is_bf16_supported": lambda including_emulation=True: including_emulation,
        "is_current_stream_capturing": answer(False),
        "synchronize": answer(None),
        "empty_cache": answer(None),
        "mem_get_info": lambda *_: (gpu.limit - gpu.allocated, PROPERTIES.total_memory),
        "reset_peak_memory_stats": gpu.reset_peak,
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_: gpu.allocated),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda *_: gpu.peak),
    }


@contextmanager
def simulated_t4():
    """Holds in the thread that enters it. Gives the `Gpu`."""
    # These choose their kernels on import, by whether there is a GPU.
    import nbkit.workarounds  # noqa: F401, I001
    import bitsandbytes  # noqa: F401
    import peft  # noqa: F401
    from diffusers import AutoencoderKL  # noqa: F401

    gpu, run_backward = Gpu(), torch.autograd._engine_run_backward

    def run_backward_on_the_gpu(*args, **kwargs):
        # A mode is off within the call that it handles, and the backward pass calls back into Python.
        with _Calls(gpu):
            return run_backward(*args, **kwargs)

    with ExitStack() as stack:
        for context in (
            mock.patch.multiple(torch.cuda, **_cuda_module(gpu)),
            # A CUDA build's optimizers ask the driver this.
            mock.patch.object(torch.accelerator, "current_stream", lambda: SimpleNamespace(is_capturing=lambda: False)),
            mock.patch.multiple(torch, Generator=_Generator, **_autocast_switches()),
            mock.patch.object(torch.autograd, "_engine_run_backward", run_backward_on_the_gpu),
            mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=_checkpoint_metadata),
            # transformers would move weights in other threads.
            mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
            cuda_autocast_rules(),
            _Calls(gpu),
            _Operators(gpu),
        ):
            stack.enter_context(context)
        yield gpu
