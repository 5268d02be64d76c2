"""Two real processes on the CPU, set up as `accelerate launch` sets them up on two GPUs."""

import os
import socket
import subprocess
import sys
from functools import partial

import psutil
import pytest

import nbkit
from nbkit import events
from nbkit.config.toml import to_toml
from nbkit.memory.forecast import forecast_for
from nbkit.numerics import precision
from nbkit.runtime import Machine
from nbkit.storage.checksummed import read_verified
from nbkit.training.status import Status
from tests.support.checks import distance, finished, on_forward, press_stop, saved_steps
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
    config = configure(precision="fp16", steps=3, batch_size=1)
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


@pytest.fixture
def two_gpus(monkeypatch):
    """As a notebook sees them. The processes that it starts train on the CPU."""
    monkeypatch.setattr("nbkit.training.setup.gpus_for", lambda *_: 2)


def workers():
    return [each for each in psutil.process_iter(["cmdline"]) if "nbkit.worker" in (each.info["cmdline"] or ())]


def test_a_new_run_on_two_gpus_sees_the_same_images_in_half_the_steps_and_keeps_that_on_one(
    configure, monkeypatch, tmp_path, capsys
):
    def defaults(**settings):
        trainer = nbkit.Trainer(configure(steps=None, learning_rate=None, **settings))
        return trainer, (trainer._hparams.steps, trainer._hparams.batch_size, trainer._hparams.learning_rate)

    started_on_one, (steps, _, rate) = defaults(output=tmp_path / "one")
    started_on_one.run(steps=1)
    with monkeypatch.context() as patch:
        patch.setattr("nbkit.training.setup.gpus_for", lambda *_: 2)
        for name, epochs, expected in (("run", None, steps // 2), ("by-epochs", 4, 4 * 3)):
            trainer, found = defaults(output=tmp_path / name, epochs=epochs)
            assert found == (expected, 2, rate) and not trainer._model.is_loaded
            trainer.step(), trainer.save()
        assert defaults(output=tmp_path / "one")[1] == (steps, 1, rate)
        assert "uses 1 of the 2 GPUs" in capsys.readouterr().out
    assert defaults()[1][:2] == (steps // 2, 2)
    assert defaults(output=tmp_path / "by-epochs", epochs=4)[1][:2] == (4 * 3, 2)
    assert forecast_for(configure(), "T4x2").host > 2 * forecast_for(configure(), "T4").host


def test_a_step_in_the_notebooks_own_process_has_its_class_images(configure, monkeypatch, tmp_path):
    config = configure(class_prompt="a toy", class_images=2, batch_size=2)
    expected = nbkit.Trainer(config.replace(output=tmp_path / "alone")).step().loss
    monkeypatch.setattr("nbkit.training.setup.gpus_for", lambda *_: 2)
    assert nbkit.Trainer(config).step().loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_notebook_starts_two_processes_follows_them_and_leaves_none_after_stop_or_a_crash(
    configure, two_gpus, tmp_path
):
    trainer = nbkit.Trainer(configure(steps=10**4, sample_every=2, checkpoint_every=2, adam_epsilon=1e-5))
    seen = []

    def act_at(step, action):
        def listen(event):
            seen.append(event)
            if isinstance(event, Status) and len(event.branch.history) >= step and actions:
                actions.pop()()

        actions = [action]
        return events.redirected(listen)

    with act_at(3, press_stop):
        trainer.run()
    last = [event for event in seen if isinstance(event, Status)][-1]
    assert not workers() and f"Paused at step {trainer.global_step} of" in str(seen)
    assert last.branch.history == trainer._history and last.newest[0].step == trainer.gallery.steps[-1] >= 2
    alone = nbkit.Trainer(trainer.config.replace(output=tmp_path / "alone"))
    for _ in range(trainer.global_step):
        alone.step()
    assert_agree(trainer, alone)

    paused_at = trainer.global_step
    with act_at(paused_at + 3, lambda: workers()[-1].kill()), pytest.raises(nbkit.Error, match="A training process"):
        trainer.run()
    assert not workers() and trainer.global_step == saved_steps(trainer._run.path)[-1] > paused_at
    assert trainer.draw("sks toy")[0].step == trainer.global_step


@pytest.mark.slow
def test_a_fine_tune_that_fits_only_sharded_resumes_on_any_number_of_processes(configure, tmp_path, monkeypatch):
    config = configure(adapter="none", batch_size=2, steps=4, learning_rate=1e-4, adam_epsilon=1e-5)
    monkeypatch.setattr("nbkit.memory.planner.AMPLE_BYTES", 10**9)
    estimator = (trainer := finished(config.replace(output=tmp_path / "alone")))._planner.estimator
    needed = estimator.peak(trainer._planner._smallest("full"))
    small = Machine("a small CPU", False, (needed - 2 * estimator.trained_parameters) / 0.86, 2**40)

    def train(rank):
        monkeypatch.setattr(precision, "this_machine", lambda: small)
        sharded = nbkit.Trainer(config)
        sharded.run(steps=1)
        sharded.save()
        held = sum(parameter.numel() for parameter in sharded._state.optimizer._own.state)
        assert sharded._model.memory.is_sharded and held < 0.6 * estimator.trained_parameters

    on_two_processes(train)
    nbkit.Trainer(config).run(steps=1)
    on_two_processes(train)
    assert_agree(finished(config), trainer)
