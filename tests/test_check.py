"""`python -m nbkit check` passes on a sound machine, and each of its columns can fail."""

import re
import subprocess
import sys

import pytest
import torch

import nbkit
from nbkit import check
from nbkit.__main__ import main
from nbkit.demo import tiny_models
from nbkit.memory.estimate import Estimator
from nbkit.numerics.quantization import Fp8Linear
from nbkit.training.optimizer import Optimizer
from tests.support.t4 import simulated_t4

TOKEN = "hf_" + "a1" * 17


@pytest.fixture
def short(monkeypatch, model):
    """One family on fp8, at the size that a CPU takes."""
    monkeypatch.setattr(tiny_models, "names", lambda: ["sd1"])
    monkeypatch.setattr(check, "TOLERANCES", {"fp8": check.TOLERANCES["fp8"]})
    monkeypatch.setattr(check, "GPU_SIZE", check.CPU_SIZE)
    monkeypatch.setattr(check, "PASS_WIDTH", 128)
    # Enough for the simulated allocator, which rounds each of many small tensors up.
    monkeypatch.setattr(check, "WORKSPACE_BYTES", 2**17)


def rows_of(text):
    heading, _, *rows = (re.split(r"\s*\|\s*", line)[1:-1] for line in text.splitlines() if line.startswith("|"))
    return [dict(zip(heading, row, strict=True)) for row in rows]


@pytest.mark.slow
@pytest.mark.longest
def test_the_whole_check_holds_and_asks_the_hub_for_nothing(hub, tmp_path):
    text = subprocess.check_output([sys.executable, "-m", "nbkit", "check"], text=True)
    families = list(filter(tiny_models.is_installed, tiny_models.FAMILIES))
    assert {(row["Model"], row["Weights"]) for row in rows_of(text)} == {
        (f"tiny {family}", weights) for family in families for weights in ("full", "fp8", "nf4")
    }
    assert f"All {3 * len(families)} rows held" in text and not hub.requests
    assert re.search(r"\d of 6 passes are compiled, and [\d.]+ times as fast", text)


@pytest.mark.slow
def test_on_a_t4_it_runs_in_fp16_and_names_the_card_and_the_versions(short, capsys):
    with simulated_t4():
        assert main(["check"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("nbkit check on Tesla T4 (14.56 GiB), in fp16.") and f"torch {torch.__version__}" in text
    (row,) = rows_of(text)
    assert row["Gradients"].startswith("off by") and row["Resume"] == "exact"


def test_each_fault_fails_its_own_column(short, capsys, monkeypatch):
    training, load_pipeline = Estimator.training, nbkit.load_pipeline

    def at_half_strength(*arguments):
        (pipeline := load_pipeline(*arguments)).set_adapters(pipeline.get_active_adapters(), 0.5)
        return pipeline

    monkeypatch.setattr(Optimizer, "load_state_dict", lambda *_: None)
    monkeypatch.setattr(nbkit, "load_pipeline", at_half_strength)
    monkeypatch.setattr(Estimator, "training", lambda *arguments: training(*arguments) / 2)
    assert main(["check"]) == 1
    (row,) = rows_of(text := capsys.readouterr().out)
    assert [column for column, cell in row.items() if "FAILED" in cell] == ["Resume", "Export", "Peak (forecast)"]
    assert "FAILED: 1 of 1 rows" in text


@pytest.mark.slow
def test_weights_that_unpack_wrongly_fail_the_gradients(short, capsys, monkeypatch):
    dequantize = Fp8Linear.dequantize
    monkeypatch.setattr(Fp8Linear, "dequantize", lambda *arguments: -dequantize(*arguments))
    assert main(["check"]) == 1
    assert rows_of(capsys.readouterr().out)[0]["Gradients"].startswith("FAILED: off by")


@pytest.mark.slow
def test_an_error_is_reported_without_its_token_and_the_other_rows_still_run(short, capsys, monkeypatch):
    def refuse(*_):
        raise RuntimeError(f"no kernel for {TOKEN}")

    monkeypatch.setattr(tiny_models, "build", refuse)
    monkeypatch.setattr(check, "TIMED_STEPS", 1)
    assert main(["check", "--model", "demo"]) == 1
    said = capsys.readouterr()
    broken, real = rows_of(said.out)
    assert (broken["Training"], broken["Export"]) == ("FAILED: see below", "not run")
    assert "tiny sd1 (fp8): RuntimeError: no kernel for ..." in said.out and TOKEN not in said.out + said.err
    assert re.fullmatch(r"\d+\.\d\d s a step of 4 at \d+ px", real["Training"]) and "FAILED" not in str(real)


def test_it_fails_if_nothing_ran(capsys, monkeypatch):
    monkeypatch.setattr(tiny_models, "names", list)
    assert main(["check"]) == 1 and "FAILED: nothing ran" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--model", "/no/such/model"], "/no/such/model"), (["--modle", "x"], "--model")]
)
def test_a_mistake_is_refused_before_the_wait(capsys, arguments, message):
    assert main(["check", *arguments]) == 1
    said = capsys.readouterr()
    assert message in said.err and "tiny" not in said.out + said.err
