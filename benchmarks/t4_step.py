"""Model a training step's time on a T4. This is no measurement. It needs a CUDA build of torch, and no GPU.

The real layers, adapter and optimizer run in fp16 on tensors without values, so only the model's configs are read. Each
operator costs the most of its arithmetic at what the card sustains under its cap of 70 W, its memory traffic at three
quarters of the card's bandwidth, and a launch. The fused passes are compiled for the card, and each kernel's traffic is
read from its code.
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.measure import setting
from nbkit import Config
from nbkit.adapters import make_trainables
from nbkit.families.base import Family
from nbkit.families.opening import open_model
from nbkit.loading.components import load_skeleton
from nbkit.memory.estimate import Estimator
from nbkit.memory.planner import Planner
from nbkit.model import MemoryPlan, checkpointed, prepare_for_training
from nbkit.numerics import compiling
from nbkit.numerics.quantization import Fp8Linear, freeze_skeleton, quantizable_layers
from nbkit.objectives import objective_of
from nbkit.runtime import NAMED
from nbkit.workarounds import compile_alone
from tests.support.autocast import cuda_autocast_rules
from tests.support.matmuls import operations_of
from tests.support.sm75 import Kernel, compiling_for_a_t4

# cuBLAS's rate in fp16 is as users report it. The others are estimates.
OPERATIONS_A_SECOND, ATTENTION_SHARE = {torch.float16: 24e12, torch.float32: 4.05e12}, 0.5
BYTES_A_SECOND, LAUNCH_SECONDS = 240e9, 4e-6
# The most that a step may take, as a multiple of its arithmetic, by the family's title.
TARGETS = {"SDXL": 1.15, "FLUX.2 klein": 1.25, "Anima": 1.25, "Z-Image": 1.3, "FLUX.1": 1.3}
COMPILING_TARGET = 60
CAPTION_TOKENS = 32


class Costs(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seconds, self.operations, self.operators = Counter[str](), Counter[torch.dtype](), 0
        # What the step would take if it did nothing but its products and its attention.
        self.arithmetic_seconds = 0.0
        # What it would take more, if a kernel that goes over a row twice never found it in the cache.
        self.rereading_seconds = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        output, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if func.is_view or func.namespace != "aten" or "empty" in name or name == "_unsafe_view":
            return output
        tensors = [item for item in tree_leaves((args, output)) if isinstance(item, torch.Tensor)]
        moved = sum(min(item.numel() * item.element_size(), item.untyped_storage().nbytes()) for item in tensors)
        seconds = [LAUNCH_SECONDS, moved / BYTES_A_SECOND]
        if operations := operations_of(func, args, output):
            self.operations[args[1].dtype] += operations
            rate = OPERATIONS_A_SECOND[args[1].dtype] * (ATTENTION_SHARE if "attention" in name else 1)
            seconds.append(operations / rate)
            self.arithmetic_seconds += seconds[2]
            name += " (waits on memory)" if seconds[2] < max(seconds) else ""
        self.seconds[name] += max(seconds)
        self.operators += 1
        return output


class Compiler:
    """Takes the place of the trial on a real card, and keeps every pass."""

    def __init__(self) -> None:
        self.seconds, self.functions, self.kernels = 0.0, 0, 0
        self._launches: list[tuple[Kernel, tuple]] = []

    def __call__(self, function: Callable[..., Any], args: tuple) -> compiling.Trial:
        with _disable_current_modes():
            probe, started = compiling.made_up(args), time.perf_counter()
            with compiling_for_a_t4(lambda *launch: self._launches.append(launch)):
                (compiled := compile_alone(function))(*probe)
            for kernel in {kernel for kernel, _ in self._launches}:
                self.kernels += bool(kernel.compile())
            self.seconds, self.functions = self.seconds + time.perf_counter() - started, self.functions + 1
        self._launches.clear()
        name = compiling.name_of(function, args)
        return compiling.Trial(name, partial(self._run, name, compiled))

    def _run(self, name: str, compiled: Callable[..., Any], *args: Any) -> Any:
        costs: Any = _get_current_dispatch_mode()
        with _disable_current_modes(), torch.compiler.set_stance("fail_on_recompile"):
            outputs = compiled(*tree_map_only(torch.Tensor, _blank, args))
        for kernel, given in self._launches:
            once, each_time = (kernel.bytes_moved(given, rereads) / BYTES_A_SECOND for rereads in (False, True))
            costs.seconds[f"fused {name}"] += max(LAUNCH_SECONDS, once)
            costs.rereading_seconds += each_time - once
            costs.operators += 1
        self._launches.clear()
        return tree_map_only(torch.Tensor, _blank, outputs)


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, requires_grad=like.requires_grad)


class Denoiser:
    """A model with its adapter, as a run on a T4 has it, on tensors without values."""

    def __init__(self, family: Family, config: Config) -> None:
        self.family, self.config = family, config
        self.hparams = hparams = objective_of(config).hyperparameters(family, epoch=20)
        self.plan = plan = replace(family.plan_for(config, NAMED["T4"]), device=torch.device("cpu"))
        self.estimator = Estimator(config, hparams, family, plan, self.windows)
        self.memory: MemoryPlan = Planner(self.estimator).choose()
        (adapter,) = make_trainables(family, config, hparams, torch.device("meta"))
        self.model = model = load_skeleton(family.source, family.denoiser)
        freeze_skeleton(model, choice := plan.components[family.denoiser])
        # NF4's kernel is only CUDA's, and moves about as much as fp8's.
        for name, layer in quantizable_layers(model, family.block_lists).items():
            if self.memory.base_weights != "full":
                codes = torch.empty(layer.weight.shape, dtype=torch.float8_e4m3fn, device="meta")
                fp8 = Fp8Linear(codes, torch.empty(len(codes), device="meta", dtype=choice.activations))
                fp8.compute_dtype, fp8.arithmetic = choice.activations, choice.arithmetic
                fp8.bias, fp8.bounds = layer.bias, getattr(layer, "bounds", None)
                model.set_submodule(name, fp8)
        adapter.attach(model)
        prepare_for_training(model, family, plan, config)
        names = {module: name for name, module in model.named_modules()}
        model.enable_gradient_checkpointing(
            lambda block, *args: (
                checkpointed(plan, block, *args) if self.memory.checkpoints(names[block]) else block(*args)
            )
        )
        self._fake = FakeTensorMode()
        frozen = self.estimator.training_adapter
        factors = frozen.read() if frozen else {}
        with self._fake:
            without_values(model)
            if frozen:
                frozen.attach(model, tree_map_only(torch.Tensor, _blank, factors), plan)
        for module in model.modules():
            if hasattr(module, "trained"):
                module.tensors.update(zip(list(module.tensors), module.trained, strict=True))

    @property
    def windows(self) -> int:
        return CAPTION_TOKENS if self.family.text_encoders[0].is_ragged else 1

    @contextmanager
    def costs(self) -> Iterator[Costs]:
        with self._fake, cuda_autocast_rules(), Costs() as costs:
            yield costs

    def predict(self, images: int = 1) -> torch.Tensor:
        family, dtype = self.family, self.plan.activations
        shapes, side = family.shapes_without_padding(self.windows), self.hparams.resolution // family.latents.scale
        prompt = {name: torch.empty(images, *shape, dtype=dtype) for name, shape in shapes.items()}
        noisy = torch.empty(images, family.latents.channels, side, side, dtype=dtype)
        extras = {"framing": torch.empty(images, 6), "guidance": torch.empty(images)}
        with self.plan.autocast():
            return family.predict(self.model, noisy, torch.empty(images), prompt, extras)

    def step(self) -> Costs:
        trained = [item for item in self.model.parameters() if item.requires_grad]
        optimizer = torch.optim.AdamW(trained, fused=True)
        with self.costs() as costs:
            self.predict().float().square().mean().backward()
            gradients = [item.grad for item in trained if item.grad is not None]
            torch._foreach_mul_(gradients, 0.5)  # undoes the loss scale
            torch._foreach_mul_(gradients, torch.stack(torch._foreach_norm(gradients)).norm())  # clips
        with self.costs():
            optimizer.step()  # makes its state
        with self._fake, costs:
            optimizer.step()
        return costs


def without_values(model: torch.nn.Module) -> None:
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            tensors.update({name: _blank(item) for name, item in tensors.items() if item is not None})


@contextmanager
def compiler_for_a_t4() -> Iterator[Compiler]:
    """With empty caches, as in a new runtime."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict("os.environ", TRITON_CACHE_DIR=folder, TORCHINDUCTOR_CACHE_DIR=folder),
        mock.patch.object(compiling, "try_compiling", compiler := Compiler()),
    ):
        yield compiler


def denoiser_from_the_command_line(description: str) -> Denoiser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model")
    parser.add_argument("settings", nargs="*", type=setting, metavar="NAME=VALUE", help="such as resolution=768")
    arguments = parser.parse_args()
    settings = {"data": "none", "output": "none", "prompt": "sks", "training_adapter": "none"}
    config = Config(model=arguments.model, **settings | dict(arguments.settings))
    return Denoiser(open_model(config, needs_weights=False), config)


def verdict(result: float, target: float | None) -> str:
    return "" if target is None else f" Target: {target:g}, {'met' if round(result, 2) <= target else 'MISSED'}."


def main() -> None:
    with compiler_for_a_t4() as compiler:
        denoiser = denoiser_from_the_command_line(__doc__)
        costs, memory = denoiser.step(), denoiser.memory
    for name, seconds in costs.seconds.most_common(20):
        print(f"{seconds:8.3f} s  {name}")
    blocks = len(denoiser.estimator.blocks(1))
    count = blocks if memory.checkpointed is None else len(memory.checkpointed)
    print(f"Weights: {memory.base_weights}. Checkpointed blocks: {count} of {blocks}.")
    total, operations, floor = costs.seconds.total(), costs.operations.total(), costs.arithmetic_seconds
    print(f"Modelled: {total:.3f} s a step, of {operations / 1e12:.1f} TFLOP in {costs.operators:,} operators.")
    target = TARGETS.get(denoiser.family.title)
    print(f"{total / floor:.2f} times its arithmetic alone, of {floor:.2f} s.{verdict(total / floor, target)}")
    if compiler.functions:
        print(f"{(total + costs.rereading_seconds) / floor:.2f} times, if no row stays in the cache within a kernel.")
        compiled = f"{compiler.functions} functions compile to {compiler.kernels} kernels in {compiler.seconds:.0f} s"
        print(f"Measured on this CPU: {compiled}.{verdict(compiler.seconds, COMPILING_TARGET)}")


if __name__ == "__main__":
    main()
