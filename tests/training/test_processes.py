"""Two real processes on the CPU, started as `accelerate launch` starts them on two GPUs."""

import socket
import subprocess
import sys

import pytest

import nbkit
from nbkit.config.toml import to_toml
from nbkit.storage.tensor_files import read_verified
from tests.support.checks import distance, finished

PROGRAM = """
import os, pathlib, sys
import nbkit
from nbkit.config.toml import read_settings

def watch(event, arguments):
    writes = event in ("os.mkdir", "os.rename", "os.remove") or (event == "open" and "w" in str(arguments[1]))
    assert not (writes and str(arguments[0]).startswith(config.output)), f"the second process wrote {arguments[0]}"

config = nbkit.Config(**read_settings(pathlib.Path(sys.argv[1])))
if os.environ["RANK"] == "1":
    sys.addaudithook(watch)
trainer = nbkit.Trainer(config)
trainer.run(steps=3)
trainer.validate(), trainer.save(), trainer.export()
"""


def launch(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *arguments]
    return subprocess.check_output(command, text=True, timeout=600)


def settings_file(config, tmp_path):
    (path := tmp_path / "settings.toml").write_text(to_toml(config.model_dump(exclude_defaults=True)))
    return path


def assert_agree(trainer, expected):
    found, wanted = (read_verified(run.save())[0] for run in (trainer, expected))
    assert found["history/loss"].tolist() == pytest.approx(wanted["history/loss"].tolist(), rel=1e-4)
    assert distance(trainer.weights(), expected.weights()) < 1e-4


def test_a_run_started_on_two_processes_resumes_on_one_and_only_one_writes(configure, tmp_path, monkeypatch):
    recipe = {"train_text_encoder": True, "adapter_dropout": 0.1, "class_prompt": "a toy", "class_images": 2}
    config = configure("sdxl", accumulation=3, sample_every=2, adam_epsilon=1e-5, **recipe)
    (program := tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", nbkit.__path__[0] + "/..")
    printed = launch(program, settings_file(config, tmp_path))
    assert printed.count("Paused at step 3 of 6") == 1

    resumed = nbkit.Trainer(config)
    assert resumed.global_step == 3
    resumed.run()
    assert_agree(resumed, finished(config.replace(output=tmp_path / "alone")))


def test_the_command_line_with_a_process_that_has_no_sample(configure, tmp_path):
    config = configure(precision="fp16", steps=3)
    printed = launch("-m", "nbkit", "train", settings_file(config, tmp_path))
    assert "fewer samples than the 2 processes" in printed
    assert printed.count("Exported") == 1
    assert_agree(nbkit.Trainer(config), finished(config.replace(output=tmp_path / "alone")))


STOPPED = """
import os, pathlib, signal, sys
import nbkit
from nbkit.config.toml import read_settings
from tests.support.checks import on_pass, press_stop

trainer = nbkit.Trainer(nbkit.Config(**read_settings(pathlib.Path(sys.argv[1]))))
with on_pass(5 if os.environ["RANK"] == "1" else 0, press_stop):
    trainer.run()
print(f"left at step {trainer.global_step}")
"""


def test_a_stop_that_reaches_one_process_pauses_both(configure, tmp_path, monkeypatch):
    (program := tmp_path / "program.py").write_text(STOPPED)
    monkeypatch.setenv("PYTHONPATH", nbkit.__path__[0] + "/..")
    printed = launch(program, settings_file(config := configure(accumulation=4), tmp_path))
    assert printed.count("left at step 2") == 2 and nbkit.Trainer(config).global_step == 2
