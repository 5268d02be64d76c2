"""Fused layers and xformers."""

import os
import subprocess
import sys

import pytest
import torch

import nbkit
from tests.support.autocast import cuda_autocast_rules
from tests.support.checks import calls_to, distance, gradients
from tests.support.precisions import trainers_after_two_steps
from tests.support.xformers import lend_a_kernel


@pytest.mark.parametrize(
    "settings",
    [
        {"alpha": 5, "goal": "style"},
        pytest.param(
            {"adapter": "dora", "base_weights": "fp8", "gradient_checkpointing": True}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_fused_layers_give_fp32s_gradients_and_upcast_nothing(configure, settings):
    config = configure("sdxl", max_grad_norm=0, train_text_encoder=True, **settings)
    with cuda_autocast_rules():
        fp32, fp16 = trainers_after_two_steps(config, "fp16")
        with calls_to(torch.nn.LayerNorm, torch.nn.GroupNorm) as calls:
            found = gradients(fp16)
        in_unet = set(fp16._model.denoiser.modules())
        assert distance(found, gradients(fp32)) < 0.01 and "scaled" not in fp16.plan.components["unet"].reason
    assert {call.output.dtype for call in calls if call.module in in_unet} == {torch.float16}


def lines_about_xformers(printed):
    return [line for line in printed.splitlines() if line.startswith("xformers")]


@pytest.mark.parametrize("family", ["sdxl", "flux-dev"])
def test_xformers_is_used_only_on_request_and_learns_the_same(configure, monkeypatch, family):
    calls = lend_a_kernel(monkeypatch)
    expected = gradients(nbkit.Trainer(configure(family)))
    assert not calls
    trainer = nbkit.Trainer(configure(family, attention="xformers"))
    calls.clear()
    assert distance(gradients(trainer), expected) < 1e-5
    assert calls


def test_without_a_kernel_or_the_package_one_line_says_so(configure, capsys):
    assert nbkit.Trainer(configure(attention="xformers")).step().step == 1
    (line,) = lines_about_xformers(capsys.readouterr().out)
    assert ("does not work on the CPU" if "xformers.ops" in sys.modules else "is not installed") in line


@pytest.mark.slow
def test_an_xformers_that_cannot_even_be_imported(configure, tmp_path):
    files = {
        "xformers/__init__.py": "",
        "xformers/ops.py": "raise OSError('undefined symbol')",
        "xformers-0.0.35.dist-info/METADATA": "Name: xformers\nVersion: 0.0.35",
    }
    for name, content in files.items():
        (path := tmp_path / "packages" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    program = f"from nbkit import *; Trainer({configure(attention='xformers')!r}).step()"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "packages")}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert lines_about_xformers(printed) == [
        "xformers does not work on the CPU (OSError), so PyTorch's own attention is used."
    ]
