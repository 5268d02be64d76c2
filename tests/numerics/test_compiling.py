"""Compiled passes: which are kept, and that they give what their eager twins give."""

import shutil
from unittest import mock

import pytest
import torch

import nbkit
from nbkit.demo.tiny_models import is_installed
from nbkit.numerics import compiling
from tests.support.checks import distance, finished, gradients, same_bits
from tests.support.overflowing import make_overflow
from tests.support.precisions import trainers_after_two_steps


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    """A tiny model's passes are compiled, as in a new process."""
    monkeypatch.setattr(compiling, "NARROWEST", 0)
    monkeypatch.setattr(compiling, "TRIAL_SIZES", (3, 35))
    with mock.patch.dict(compiling.trials, clear=True), mock.patch.dict(compiling.is_faster, clear=True):
        yield


@pytest.fixture
def compiler(monkeypatch):
    """In place of the real one: `change` is applied to each result, which takes `seconds` where eager takes 1."""

    def use(change=lambda tensor: tensor, seconds=0.5):
        def compile_alone(function):
            return mock.Mock(
                side_effect=lambda *args: torch.utils._pytree.tree_map_only(torch.Tensor, change, function(*args))
            )

        compiling.trials.clear()
        monkeypatch.setattr(compiling, "compile_alone", compile_alone)
        monkeypatch.setattr(
            compiling, "_timed", lambda run, args: (run(*args), seconds if isinstance(run, mock.Mock) else 1)
        )

    return use


def broken(_):
    raise OSError("no compiler")


@pytest.mark.parametrize(
    ("behaviour", "said"),
    [
        ({"change": lambda tensor: tensor * 1.01}, "because torch.compile gives wrong results for geglu forward"),
        ({"change": lambda tensor: tensor * torch.nan}, "gives wrong results"),
        ({"change": broken}, "because torch.compile fails (OSError)"),
        ({"change": lambda tensor: tensor * 1.0001, "seconds": 2}, "No pass is compiled"),
    ],
    ids=["wrong", "not finite", "failing", "slower"],
)
def test_a_pass_that_is_no_better_compiled_runs_eagerly(configure, compiler, monkeypatch, capsys, behaviour, said):
    compiler(**behaviour)
    found = gradients(nbkit.Trainer(config := configure(compile=True)))
    assert said in capsys.readouterr().out
    monkeypatch.setattr(compiling, "NARROWEST", 10**6)
    assert same_bits(found, gradients(nbkit.Trainer(config)))


def test_a_resumed_run_keeps_its_passes_whatever_the_clock_says_then(configure, compiler, capsys, tmp_path):
    compiler(rounding := lambda tensor: tensor * 1.0001)
    straight = finished(configure(compile=True, steps=3, output=tmp_path / "straight")).weights()
    assert "passes are compiled, and 2.0 times as fast" in capsys.readouterr().out
    nbkit.Trainer(config := configure(compile=True, steps=3)).run(steps=1)
    for output, is_the_same in ((tmp_path / "new", False), (config.output, True)):
        compiler(rounding, seconds=2)
        compiling.is_faster.clear()
        assert same_bits(finished(config.replace(output=output)).weights(), straight) == is_the_same


@pytest.mark.skipif(not shutil.which("g++"), reason="the compiler needs g++")
@pytest.mark.slow
def test_the_real_compiler_serves_every_bucket_with_the_same_kernels(configure, monkeypatch):
    monkeypatch.setattr(compiling, "is_faster", mock.MagicMock())
    set_stance = torch.compiler.set_stance
    monkeypatch.setattr(torch.compiler, "set_stance", lambda _: set_stance("fail_on_recompile"))
    trainer = nbkit.Trainer(config := configure(resolution=64, batch_size=1, max_grad_norm=0, compile=True))
    tried, found = dict(compiling.trials), [gradients(trainer) for _ in range(5)]
    assert tried and tried == compiling.trials and all(trial.compiled for trial in tried.values())
    eager = nbkit.Trainer(config.replace(compile=False))
    assert all(distance(each, gradients(eager)) < 1e-3 for each in found)


@pytest.mark.skipif(not torch.version.cuda or torch.__version__ > "2.12", reason="needs Colab's or Kaggle's torch")
@pytest.mark.slow
@pytest.mark.each_version
def test_every_kernel_compiles_for_a_t4_and_is_right_in_tritons_interpreter(configure, monkeypatch, tmp_path):
    from tests.support.sm75 import compiling_for_a_t4

    def interpret(kernel, args):
        binaries.setdefault(kernel.source, kernel.compile())
        kernel.interpret(args)

    def once_for_each_pass(function, args):
        """Each family gives a pass other widths, for which the same code is written."""
        kinds = compiling.name_of(function, args), *(each for each in args[1] if isinstance(each, bool | str))
        if kinds not in results:
            results[kinds] = try_compiling(function, args)
        return compiling.Trial("", None)

    binaries, results, try_compiling = {}, {}, compiling.try_compiling
    monkeypatch.setattr(compiling, "try_compiling", once_for_each_pass)
    monkeypatch.setattr(compiling, "_timed", lambda run, args: (run(*args), 1))
    monkeypatch.setattr(compiling, "TRIAL_SIZES", (2, 3))
    with compiling_for_a_t4(interpret):
        for family in filter(is_installed, ("sd1", "flux-dev", "klein", "z-image", "anima", "krea")):
            settings = {"precision": "fp16", "base_weights": "fp8", "output": tmp_path / family}
            nbkit.Trainer(configure(family, compile=True, **settings))
    assert {kinds: trial.fault for kinds, trial in results.items() if trial.fault} == {}
    assert len(binaries) >= len(results) >= 20 and all(each.startswith(b"\x7fELF") for each in binaries.values())


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["flux-dev", "klein", "z-image"])
def test_on_a_gpu_every_pass_compiles_and_gradients_are_within_1_percent(configure, model_copy, family):
    config = configure(model=make_overflow(model_copy(family)), max_grad_norm=0, resolution=64, base_weights="fp8")
    fp32, fp16 = trainers_after_two_steps(config.replace(precision="fp32", compile=False), "fp16")
    found = gradients(nbkit.Trainer(fp16.config.replace(compile=None)))
    assert compiling.trials and not [*compiling.faults()] and distance(found, gradients(fp32)) < 0.01
