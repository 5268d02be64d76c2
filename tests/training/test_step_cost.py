"""What a step does not do."""

from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import nbkit
from tests.support.autocast import cuda_autocast_rules
from tests.support.t4 import simulated_t4


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, args, output := func(*args, **kwargs or {})))
        return output


@pytest.mark.parametrize("family", ["sdxl", "flux-dev"])
@pytest.mark.slow
def test_an_adapter_shares_its_layers_cast_input(configure, family):
    trainer = nbkit.Trainer(configure(family, precision="bf16"))
    with cuda_autocast_rules(), Operators() as operators:
        trainer.step()
    products = [args for func, args, _ in operators.calls if func is torch.ops.aten.mm.default]
    assert {tensor.dtype for args in products for tensor in args} == {torch.bfloat16}
    # Queries, keys and values share one product, of three times the rank.
    assert any(second.shape[1] == 6 for _, second in products)
    casts = [args[0] for func, args, _ in operators.calls if func is torch.ops.aten._to_copy.default]
    assert not any(isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad for tensor in casts)


def test_dora_never_builds_its_full_update(configure):
    trainer = nbkit.Trainer(configure(adapter="dora", target_layers=["ff.net.0.proj"], resolution=24, crop="center"))
    weights = trainer.weights()
    full = {
        (len(weights[name.replace("lora_A", "lora_B")]), weights[name].shape[1]) for name in weights if "_A" in name
    }
    with Operators() as operators:
        trainer.step()
    products = {tuple(output.shape) for func, _, output in operators.calls if func is torch.ops.aten.mm.default}
    assert products and not full & products


class Waits(TorchFunctionMode):
    """Counts the calls that read a number back from the GPU."""

    READS = ("item", "tolist", "cpu", "__bool__", "__float__", "__int__")

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.count = gpu, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in self.READS and self.gpu.holds(args[0])
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit", "prodigy"])
def test_a_step_waits_for_the_gpu_once(configure, optimizer):
    with simulated_t4() as gpu:
        trainer = nbkit.Trainer(configure(optimizer=optimizer, learning_rate=None, target_layers=["attn2.to_v"]))
        trainer.step()
        with Waits(gpu) as waits, mock.patch.object(torch.cuda, "synchronize") as synchronize:
            trainer.step()
    assert waits.count + synchronize.call_count == 1
