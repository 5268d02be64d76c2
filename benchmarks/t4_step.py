"""Model a training step's time on a T4. This is no measurement.

The real layers, adapter and optimizer run in fp16 on tensors without values, so only the model's configs are read. Each
operator costs the most of its arithmetic at what the card sustains under its cap of 70 W, its memory traffic at three
quarters of the card's bandwidth, and a launch. A family that needs scaled fp16 is also modelled in plain fp16.
"""

import argparse
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from nbkit import Config
from nbkit.adapters import make_trainables
from nbkit.families.base import Family
from nbkit.families.opening import open_model
from nbkit.loading.components import load_skeleton
from nbkit.memory.estimate import Estimator
from nbkit.model import prepare_for_training
from nbkit.numerics.precision import Plan, make_plan
from nbkit.numerics.quantization import Fp8Linear, freeze_skeleton, quantizable_layers
from nbkit.objectives import objective_of
from tests.support.autocast import cuda_autocast_rules
from tests.support.matmuls import operations_of

# cuBLAS's rate in fp16 is as users report it. The others are estimates.
OPERATIONS_A_SECOND, ATTENTION_SHARE = {torch.float16: 24e12, torch.float32: 4.05e12}, 0.5
BYTES_A_SECOND, LAUNCH_SECONDS = 240e9, 4e-6


class Costs(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seconds, self.operations, self.operators = Counter[str](), Counter[torch.dtype](), 0
        # What the step would take if it did nothing but its products and its attention.
        self.arithmetic_seconds = 0.0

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


def costs_of(family: Family, config: Config, plan: Plan) -> Costs:
    hparams, choice = objective_of(config).hyperparameters(family), plan.components[family.denoiser]
    (adapter,) = make_trainables(family, config, hparams, torch.device("meta"))
    denoiser = load_skeleton(family.source, family.denoiser)
    freeze_skeleton(denoiser, choice)
    if config.base_weights == "fp8":
        for name, layer in quantizable_layers(denoiser, family.block_lists).items():
            codes = torch.empty(layer.weight.shape, dtype=torch.float8_e4m3fn, device="meta")
            fp8 = Fp8Linear(codes, torch.empty(len(codes) if choice.arithmetic.is_stock else 1, device="meta"))
            fp8.compute_dtype, fp8.bias, fp8.bounds = choice.activations, layer.bias, getattr(layer, "bounds", None)
            fp8.arithmetic, fp8.scales = choice.arithmetic, fp8.scales.to(choice.activations)
            denoiser.set_submodule(name, fp8)
    adapter.attach(denoiser)
    prepare_for_training(denoiser, family, plan)

    def checkpointed(block: torch.nn.Module, *args: Any) -> Any:
        with plan.arithmetic.checkpointing():
            return checkpoint(block, *args, use_reentrant=False, preserve_rng_state=False)

    if config.gradient_checkpointing:
        denoiser.enable_gradient_checkpointing(checkpointed)

    with FakeTensorMode(), cuda_autocast_rules():
        for module in denoiser.modules():
            for tensors in (module._parameters, module._buffers):
                for name, item in tensors.items():
                    if item is not None:
                        tensors[name] = torch.empty(item.shape, dtype=item.dtype, requires_grad=item.requires_grad)
        for module in denoiser.modules():
            if hasattr(module, "trained"):
                module.tensors.update(zip(list(module.tensors), module.trained, strict=True))
        trained = [item for item in denoiser.parameters() if item.requires_grad]
        optimizer, side = torch.optim.AdamW(trained, fused=True), hparams.resolution // family.latents.scale
        prompt = {
            name: torch.empty(1, *shape, dtype=plan.activations) for name, shape in family.prompt_shapes(1).items()
        }
        noisy = torch.empty(1, family.latents.channels, side, side, dtype=plan.activations)
        extras = {"framing": torch.empty(1, 6), "guidance": torch.empty(1)}
        with Costs() as costs:
            with plan.autocast():
                loss = family.predict(denoiser, noisy, torch.empty(1), prompt, extras).float().square().mean()
            loss.backward()
            gradients = [item.grad for item in trained]
            torch._foreach_mul_(gradients, 0.5)  # undoes the loss scale
            torch._foreach_mul_(gradients, torch.stack(torch._foreach_norm(gradients)).norm())  # clips
        optimizer.step()
        with costs:
            optimizer.step()
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--checkpointing", action="store_true", help="activation checkpointing of every block")
    arguments = parser.parse_args()
    settings = {"base_weights": "fp8" if arguments.fp8 else "full", "gradient_checkpointing": arguments.checkpointing}
    config = Config(model=arguments.model, data="none", output="none", **settings)
    family = open_model(config, needs_weights=False)
    plan = replace(family.plan("fp16"), device=torch.device("cpu"))
    costs = costs_of(family, config, plan)
    for name, seconds in costs.seconds.most_common(14):
        print(f"{seconds:8.3f} s  {name}")
    total, operations = costs.seconds.total(), costs.operations.total()
    print(f"Modelled: {total:.3f} s a step, of {operations / 1e12:.1f} TFLOP in {costs.operators:,} operators.")
    print(f"{total / costs.arithmetic_seconds:.2f} times its arithmetic alone, of {costs.arithmetic_seconds:.2f} s.")
    if plan.arithmetic.is_stock:
        return
    plain = costs_of(
        family, config, replace(make_plan("fp16", family.denoiser, ()), device=plan.device)
    ).seconds.total()
    print(f"{total / plain:.2f} times plain fp16's {plain:.3f} s.")
    print(f"{costs.operations[torch.float16] / operations:.1%} of its matmul work is in fp16.")
    size = Estimator(config, objective_of(config).hyperparameters(family), family, plan).weights(family.denoiser, "nf4")
    print(f"A resume downloads its denoiser, which in NF4 is {size / 1e9:.1f} GB, calculated.")


if __name__ == "__main__":
    main()
