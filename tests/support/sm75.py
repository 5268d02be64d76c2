"""What torch.compile makes of a function for a T4, without one. It needs a CUDA build of torch, and Triton.

Inductor is told that the tensors are on such a card, and writes its Triton kernels and the code that launches them.
That code then runs on CPU tensors, and each launch goes to a function of the caller's.
"""

import linecache
import re
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import compile_fx, scheduler
from torch._inductor.runtime.hints import DeviceProperties
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from tests.support.t4 import PROPERTIES, _cuda_module

CUDA, TARGET = torch.device("cuda", 0), GPUTarget("cuda", 75, 32)
CARD = DeviceProperties("cuda", 0, 40, 75, 7, 65536, 1024, warp_size=32)
IN_PLACE_OF_CUDA = {
    r"empty_strided_cuda\(": "empty_strided_cpu(",
    r"torch\.cuda\._DeviceGuard\(0\)": "nullcontext()",
    r"torch\.cuda\.set_device\(0\)": "pass",
    r"get_raw_stream\(0\)": "0",
    r"async_compile\.triton\(": "Kernel(",
}


class Kernel:
    def __init__(self, name, source, on_launch):
        self.name, self.source, self._on_launch = name, source, on_launch

    def run(self, *args, stream):
        self._on_launch(self, args)

    @cached_property
    def _tuner(self):
        """Inductor's own choice of block sizes and warps."""
        # Triton reads a function's source.
        file = f"<kernel {id(self)}>"
        linecache.cache[file] = len(self.source), None, self.source.splitlines(True), file
        with as_if_on_a_t4():
            exec(compile(self.source, file, "exec"), names := {"__name__": self.name, "__file__": file})
        return names[self.name]

    def bytes_moved(self, args, rereads=False):
        """A kernel may go over a row several times. With `rereads`, no cache keeps it meanwhile."""
        body = self.source.partition(f"def {self.name}(")[2]
        loops = body.split("for r0_offset") if rereads else [body]
        return sum(
            tensor.nbytes * sum(f"tl.{verb}({name} " in loop for loop in loops for verb in ("load", "store"))
            for name, tensor in zip(re.findall(r"\w+", body.partition(")")[0]), args, strict=False)
            if isinstance(tensor, torch.Tensor)
        )

    def compile(self):
        """The machine code."""
        tuner = self._tuner
        config, meta = tuner.configs[0], tuner.triton_meta
        source = triton.compiler.ASTSource(
            tuner.fn, meta["signature"], meta["constants"] | config.kwargs, meta["configs"][0]
        )
        options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
        return triton.compile(source, TARGET, options).asm["cubin"]

    def interpret(self, args):
        tuner = self._tuner
        blocks, given = tuner.configs[0].kwargs, dict(zip(tuner.fn.arg_names, args, strict=False))
        grid = [
            triton.cdiv(given[f"{axis}numel"], blocks[f"{axis.upper()}BLOCK"])
            for axis in "xy"
            if f"{axis}numel" in given
        ]

        def within(function, *args, **kwargs):
            # The interpreter would leave its patches in place, and nothing could be compiled afterwards.
            patches = interpreter._patch_lang(function.fn)
            try:
                return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)
            finally:
                patches.restore()

        with (
            mock.patch.object(triton.JITFunction, "__call__", within),
            mock.patch.dict(tuner.fn.fn.__globals__, libdevice=_Libdevice()),
            np.errstate(all="ignore"),
        ):
            interpreter.InterpretedFunction(tuner.fn.fn)[tuple(grid)](*args, **blocks)


class _Libdevice:
    """The interpreter lacks CUDA's mathematical library."""

    def __getattr__(self, name):
        def call(*tensors):
            arrays = np.broadcast_arrays(*(each.handle.data for each in tensors))
            result = getattr(torch, name)(*map(torch.tensor, arrays)).numpy()
            like = max(tensors, key=lambda each: each.handle.data.size)
            return triton.language.tensor(interpreter.TensorHandle(result, like.handle.dtype), like.type)

        return call


@contextmanager
def as_if_on_a_t4():
    card = SimpleNamespace(
        **vars(PROPERTIES),
        warp_size=32,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=1024,
        gcnArchName="",
        L2_cache_size=2**22,
    )
    answers = {
        name: value
        for name, value in _cuda_module(mock.Mock()).items()
        if name.startswith("get_device") or name in ("current_device", "is_bf16_supported")
    }
    with ExitStack() as stack:
        for context in (
            mock.patch.multiple(torch.cuda, **answers | {"get_device_properties": lambda *_: card}),
            mock.patch.object(DeviceProperties, "create", lambda _: CARD),
            mock.patch.object(scheduler, "has_triton", lambda: True),
            mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: "sm_75"),
            mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        ):
            stack.enter_context(context)
        yield


@contextmanager
def compiling_for_a_t4(on_launch):
    """Within it, `torch.compile` with Inductor's options compiles for that card."""
    stock = torch.compile

    def load(source, *_, **__):
        for pattern, replacement in IN_PLACE_OF_CUDA.items():
            source = re.sub(pattern, replacement, source)
        names = {"nullcontext": nullcontext, "Kernel": lambda name, text, **_: Kernel(name, text, on_launch)}
        exec(source, names)
        return names["call"]

    def for_the_card(function, options, **settings):
        guards = {"guard_filter_fn": options.pop("guard_filter_fn")}

        def inductor(graph, inputs):
            for node in graph.graph.nodes:
                if "device" in node.kwargs:
                    node.update_kwarg("device", CUDA)
            graph.recompile()
            with torch._guards.detect_fake_mode(inputs):
                inputs = [
                    torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=CUDA)
                    if isinstance(each, torch.Tensor)
                    else each
                    for each in inputs
                ]

            def module(self):
                code = self.codegen()[0].value
                return SimpleNamespace(call=load(code), runner=None, key="", __file__="")

            with as_if_on_a_t4(), mock.patch.object(compile_fx.GraphLowering, "compile_to_module", module):
                compiled = compile_fx.compile_fx(graph, inputs, config_patches=options | {"fx_graph_cache": False})
            return make_boxed_func(compiled)

        return stock(function, backend=aot_autograd(fw_compiler=inductor), options=guards, **settings)

    with mock.patch.object(torch, "compile", for_the_card):
        yield
