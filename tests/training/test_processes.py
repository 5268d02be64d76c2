"""Two real processes on the CPU, set up as `accelerate launch` sets them up on two GPUs."""

import os
import socket
import subprocess
import sys
from functools import partial

import pytest

import nbkit
from nbkit.config.toml import to_toml
from nbkit.storage.checksummed import read_verified
from tests.support.checks import distance, finished, on_forward, press_stop
from tests.support.forks import exit_codes


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


def on_two_processes(job):
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}

    def start(rank):
        os.environ.update(shared, RANK=str(rank), LOCAL_RANK=str(rank))
        job(rank)

    assert exit_codes(partial(start, 0), partial(start, 1)) == [0, 0]


def assert_agree(trainer, expected):
    found, wanted = (read_verified(run.save())[0] for run in (trainer, expected))
    assert found["history/loss"].tolist() == pytest.approx(wanted["history/loss"].tolist(), rel=1e-4)
    assert distance(trainer.weights(), expected.weights()) < 1e-4


@pytest.mark.slow
def test_a_run_started_on_two_processes_resumes_on_one_and_only_one_writes(configure, tmp_path, capfd):
    recipe = {"train_text_encoder": True, "adapter_dropout": 0.1, "class_prompt": "a toy", "class_images": 2}
    config = configure(accumulation=3, steps=4, sample_every=3, adam_epsilon=1e-5, **recipe)

    def forbid_writes(event, arguments):
        writes = event in ("os.mkdir", "os.rename", "os.remove") or (event == "open" and "w" in str(arguments[1]))
        assert not (writes and str(arguments[0]).startswith(config.output)), f"the second process wrote {arguments[0]}"

    def train(rank):
        if rank == 1:
            sys.addaudithook(forbid_writes)
        trainer = nbkit.Trainer(config)
        trainer.run(steps=3)
        trainer.validate(), trainer.save(), trainer.export()

    on_two_processes(train)
    assert capfd.readouterr().out.count("Paused at step 3 of 4") == 1
    resumed = nbkit.Trainer(config)
    assert resumed.global_step == 3
    resumed.run()
    assert_agree(resumed, finished(config.replace(output=tmp_path / "alone", sample_every=0)))


@pytest.mark.slow
def test_a_process_that_has_no_sample(configure, tmp_path, capfd):
    config = configure(precision="fp16", steps=3)
    on_two_processes(lambda _: finished(config))
    assert "fewer samples than the 2 processes" in capfd.readouterr().out
    assert_agree(nbkit.Trainer(config), finished(config.replace(output=tmp_path / "alone")))


def test_a_stop_that_reaches_one_process_pauses_both(configure):
    config = configure(accumulation=4)

    def train(rank):
        trainer = nbkit.Trainer(config)
        with on_forward(5 if rank == 1 else 0, press_stop):
            trainer.run()
        assert trainer.global_step == 2

    on_two_processes(train)
    assert nbkit.Trainer(config).global_step == 2


@pytest.mark.slow
def test_the_command_line_under_torchrun(configure, tmp_path):
    config = configure(accumulation=2, steps=3)
    (settings := tmp_path / "settings.toml").write_text(to_toml(config.model_dump(exclude_defaults=True)))
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "nbkit", "train", settings]
    assert subprocess.check_output(command, text=True, timeout=600).count("Exported") == 1
    assert_agree(nbkit.Trainer(config), finished(config.replace(output=tmp_path / "alone")))
