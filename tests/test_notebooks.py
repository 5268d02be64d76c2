"""The notebooks in a real kernel: in a checkout, and installed from a wheel or a git URL."""

import os
import re
import shutil
import signal
import site
import subprocess
import sys
import venv
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

PROJECT = Path(__file__).parents[1]
NOTEBOOK = "notebooks/train_lora.ipynb"
NAMES = ("train_lora", "finetune", "distill_lcm", "review")
# pip reads the last of these the wrong way round: 0 turns isolation off.
OFFLINE_PIP = {"PIP_NO_INDEX": "1", "PIP_NO_CACHE_DIR": "1", "PIP_NO_BUILD_ISOLATION": "0"}


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    for name in ("nbkit", "notebooks"):
        shutil.copytree(PROJECT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "runs"))
    for name in ("pyproject.toml", "requirements.txt", "README.md", ".gitignore"):
        shutil.copy(PROJECT / name, folder)
    return folder


@pytest.fixture
def run_elsewhere(tmp_path):
    """Runs a notebook outside the checkout, in a new environment that has everything but nbkit."""
    environment, folder = tmp_path / "environment", tmp_path / "elsewhere"
    venv.create(environment, symlinks=True)
    next(environment.glob("lib/*/site-packages")).joinpath("libraries.pth").write_text(site.getsitepackages()[0])
    (folder / "nbkit").mkdir(parents=True)  # must not be mistaken for the package
    (folder / "runs/demo").mkdir(parents=True)
    (folder / "runs/demo/nbkit.toml").write_text('model = "demo"\ndata = "demo"\nsteps = 3')
    program = "import nbclient, nbformat; nbclient.execute(nbformat.read('copy.ipynb', 4))"

    def run(notebook):
        nbformat.write(notebook, folder / "copy.ipynb")
        command = [environment / "bin/python", "-c", program]
        result = subprocess.run(command, cwd=folder, env=os.environ | OFFLINE_PIP, capture_output=True, text=True)
        installed = any(environment.glob("lib/*/site-packages/nbkit/demo/model/unet/*.safetensors"))
        exported = (folder / "runs/demo/exports/demo-step-000003.safetensors").is_file()
        return installed and exported and not result.returncode, result.stderr

    return run


def with_source(source):
    notebook = nbformat.read(PROJECT / NOTEBOOK, 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace('SOURCE = ""', f"SOURCE = {source!r}")
    return notebook


class StopsOnceTraining(NotebookClient):
    stopped = False

    def process_message(self, message, cell, index):
        if not self.stopped and re.search(r"step [1-9]\d* of 400, training", str(message["content"])):
            self.stopped = True
            os.kill(self.km.provisioner.pid, signal.SIGINT)
        return super().process_message(message, cell, index)


def run_all(checkout, name="train_lora", client=NotebookClient):
    """What each cell showed."""
    notebook = nbformat.read(checkout / f"notebooks/{name}.ipynb", 4)
    client(notebook, timeout=900, resources={"metadata": {"path": checkout / "notebooks"}}).execute()
    return {cell.id: str(cell.get("outputs")) for cell in notebook.cells} | {"widgets": str(notebook.metadata.widgets)}


def test_untouched_it_runs_the_demo_and_a_second_run_all_carries_on(checkout):
    first = run_all(checkout, client=StopsOnceTraining)
    paused_at = re.search(r"Paused at step (\d+) of 400", first["train"])[1]
    assert first["settings"].count("widget-view") == 1
    assert first["data"].count("<img ") == 6
    assert "Before training" in first["train"]
    assert "unfinished" in first["export"]

    second = run_all(checkout)
    assert f"carries on from step {paused_at} of 400" in second["train"]
    assert "step 400 of 400, finished" in second["train"]
    assert f"resuming at step {paused_at} of 400" in first["widgets"] and "finished at step 400" in second["widgets"]
    assert second["train"].count("display_data") == 1 and len(second["train"]) < 50_000
    assert "Before training" in second["gallery"]
    assert "Step 400" in second["gallery"]
    assert (checkout / "notebooks/runs/demo/exports/demo-step-000400.safetensors").is_file()
    assert "demo-step-000400-kohya-fp16.safetensors" in second["export"]


@pytest.mark.parametrize(
    ("name", "run", "steps"),
    [("finetune", "demo-finetune", 150), ("distill_lcm", "demo-lcm", 200), ("review", "demo-review", 120)],
)
def test_the_other_notebooks_run_untouched(checkout, name, run, steps):
    shown = run_all(checkout, name)
    assert "Before training" in shown["gallery"] and f"Step {steps}" in shown["gallery"]
    assert len(list(checkout.glob(f"notebooks/runs/{run}/exports/{run}-step-{steps:06}*"))) == 2


def test_without_a_gpu_a_real_model_stops_run_all_with_the_remedy(checkout, hub):
    (run := checkout / "notebooks/runs/toy").mkdir(parents=True)
    (run / "nbkit.toml").write_text('model = "someone/large"\ndata = "demo"')
    with pytest.raises(CellExecutionError) as stopped:
        run_all(checkout)
    assert re.fullmatch(r"(?s).*-\s+nbkit.Error: There is no GPU here[^\n]*T4 GPU[^\n]*\s*", str(stopped.value))
    assert not hub.downloaded


def test_the_colab_copy_installs_the_wheel_that_it_carries(checkout, run_elsewhere):
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", "."]
    subprocess.run(build, cwd=checkout, env=os.environ | OFFLINE_PIP, check=True)
    (wheel,) = checkout.glob("dist/*.whl")
    subprocess.run([sys.executable, "notebooks/embed_wheel.py", wheel, "colab"], cwd=checkout, check=True)
    wheel.unlink()
    worked, errors = run_elsewhere(nbformat.read(checkout / "colab/train_lora.ipynb", 4))
    assert worked, errors


def test_it_installs_from_a_git_url(checkout, run_elsewhere):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "A copy"]):
        subprocess.run(git + arguments, cwd=checkout, check=True)
    worked, errors = run_elsewhere(with_source(checkout.as_uri()))
    assert worked, errors


@pytest.mark.parametrize(("source", "message"), [("", "Set SOURCE, above"), ("nbkit", "elsewhere/nbkit")])
def test_it_never_installs_by_name(run_elsewhere, source, message):
    worked, errors = run_elsewhere(with_source(source))
    assert not worked
    assert message in errors.rpartition("RuntimeError")[2]


@pytest.mark.parametrize("name", NAMES)
def test_each_is_stored_without_outputs_for_a_gpu_and_starts_as_the_others_do(name):
    notebook = nbformat.read(PROJECT / f"notebooks/{name}.ipynb", 4)
    nbformat.validate(notebook)
    assert notebook.metadata.accelerator == "GPU"
    assert notebook.cells[1:5] == nbformat.read(PROJECT / NOTEBOOK, 4).cells[1:5]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
