"""What a step does not do."""

import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nbkit
from tests.support.autocast import cuda_autocast_rules
from tests.support.checks import distance, finished, gradients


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


@pytest.mark.slow
def test_compiled_blocks_survive_samples_and_buckets(configure, uninterrupted):
    graphs = []

    def counting(graph, _):
        graphs.append(graph)
        return graph

    settings = {"resolution": 64, "steps": 5, "sample_every": 2}
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=counting):
        trainer = finished(configure(compile=True, **settings))
        after_an_epoch = len(graphs)
        trainer.draw("a new prompt", strengths=[0.5])
        longer = finished(configure(compile=True, **settings | {"steps": 10}))
    assert 0 < after_an_epoch == len(graphs) <= 4
    assert distance(longer.weights(), uninterrupted(**settings | {"steps": 10}).weights()) < 1e-3


@pytest.mark.skipif(not shutil.which("g++"), reason="the compiler needs g++")
@pytest.mark.slow
def test_the_real_compiler_gives_the_same_gradients_in_buckets(photos, tmp_path):
    torch.compiler.reset()
    config = nbkit.Config(model="demo", data=photos, prompt="sks toy", batch_size=2, output=tmp_path / "run")
    plain, compiled = (gradients(nbkit.Trainer(config.replace(compile=is_on))) for is_on in (False, True))
    assert distance(compiled, plain) < 1e-4


@pytest.mark.slow
def test_a_compiler_that_gets_the_gradients_wrong_is_refused(configure):
    def doubling(graph, _):
        return lambda *inputs: [2 * output - output.detach() for output in graph(*inputs)]

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=doubling), pytest.raises(nbkit.Error, match="wrong gradients"):
        nbkit.Trainer(configure(compile=True))
