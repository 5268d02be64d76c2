import os
import subprocess
import sys

import pytest

import nbkit
from tests.support.checks import distance, gradients
from tests.support.xformers import lend_a_kernel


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
