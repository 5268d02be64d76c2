"""Stop and SIGTERM, as real signals, at each kind of instant."""

import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from diffusers.models.resnet import ResnetBlock2D
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import nbkit
from nbkit.__main__ import main
from nbkit.config.toml import to_toml
from nbkit.training.data import VALIDATION_ITEMS
from nbkit.training.signals import NOISE_LEVELS
from tests.support.checks import calls_to, finished, on_forward, press_stop, same_bits, saved_steps, snapshot
from tests.support.forks import exit_codes


@pytest.mark.parametrize(("nth_pass", "paused_at"), [(1, 0), (6, 1)])
@pytest.mark.slow
def test_stop_does_not_wait_out_an_accumulation(configure, straight_weights, capsys, nth_pass, paused_at):
    trainer = nbkit.Trainer(configure(accumulation=4, steps=2))
    with on_forward(nth_pass, press_stop) as calls:
        trainer.run()
    assert len(calls) == nth_pass
    assert f"Paused at step {paused_at} of 2" in capsys.readouterr().out
    trainer.run()
    assert same_bits(trainer.weights(), straight_weights(accumulation=4, steps=2))


@pytest.mark.slow
def test_stop_does_not_wait_for_the_next_block(configure):
    trainer = nbkit.Trainer(configure(gradient_checkpointing=True))
    with calls_to(ResnetBlock2D, then=lambda _: press_stop()) as calls:
        trainer.run()
    assert len(calls) == 1


@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.parametrize("register", [register_optimizer_step_pre_hook, register_optimizer_step_post_hook])
def test_stop_within_the_update_lets_it_finish(configure, straight_weights, register, presses):
    trainer = nbkit.Trainer(configure(ema=True))
    with register(lambda *_: [press_stop() for _ in range(presses)] and None):
        trainer.run()
    assert trainer.global_step == 1
    assert bool(list(Path(trainer.config.output).glob("checkpoints/*"))) == (presses == 1)
    trainer.run()
    assert same_bits(trainer.weights(), straight_weights(ema=True))


@pytest.mark.slow
def test_stop_within_a_sample_saves_the_weights_and_not_their_average(configure, straight_weights):
    trainer = nbkit.Trainer(config := configure(ema=True, sample_every=2))
    # The first gallery also tries the base model on the three prompts of drift and obedience.
    signals = 3 * len(NOISE_LEVELS)
    with on_forward((VALIDATION_ITEMS + 2 * signals + 3) + 2 + (VALIDATION_ITEMS + signals + 2), press_stop):
        trainer.run()
    assert [sample.step for sample in trainer.gallery] == [0]
    resumed = nbkit.Trainer(config)
    assert resumed.global_step == 2
    resumed.run()
    assert [sample.step for sample in resumed.gallery] == [0, 2, 4, 6]
    assert same_bits(resumed.weights(), straight_weights(ema=True))


def test_stop_within_a_save_lets_it_finish(configure, monkeypatch, tmp_path):
    trainer, real = nbkit.Trainer(configure(checkpoint_every=2)), torch.Tensor.numpy

    def copying(tensor):
        monkeypatch.undo()
        press_stop()
        return real(tensor)

    monkeypatch.setattr(torch.Tensor, "numpy", copying)
    trainer.run()
    assert (trainer.global_step, saved_steps(tmp_path / "run")) == (2, [2])


@pytest.mark.slow
def test_a_second_stop_does_not_wait_for_drive(configure, drive, straight_weights, capsys):
    trainer = nbkit.Trainer(config := configure(output=drive.top / "run"))
    trainer.run(steps=1)
    drive.fail("hanging")
    again = threading.Timer(1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    with on_forward(2, lambda: (press_stop(), again.start())):
        trainer.run()
    assert "Left at once" in capsys.readouterr().out and saved_steps(drive.top / "run") == [1]
    drive.recover()
    assert same_bits(finished(config).weights(), straight_weights())


def test_stop_before_training_shows_a_line_in_a_notebook(configure):
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with on_forward(1, press_stop), pytest.raises(KeyboardInterrupt) as stop:
        nbkit.Trainer(configure())
    assert len(stop.value._render_traceback_()) == 1
    assert finished(configure()).finished
    assert handlers == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))


def test_a_stop_that_lands_in_a_destructor_is_not_lost(configure):
    class Doomed:
        def __del__(self):
            press_stop()

    def destroy_and_go_on():
        Doomed()
        threading.Event().wait(0.2)

    with on_forward(1, destroy_and_go_on), pytest.raises(KeyboardInterrupt):
        nbkit.Trainer(configure())


def test_an_export_after_a_pause_says_so(configure, capsys):
    trainer = nbkit.Trainer(configure())
    with on_forward(3, press_stop):
        trainer.run()
    assert trainer.export().name == f"run-step-{trainer.global_step:06}.safetensors"
    assert f"unfinished: step {trainer.global_step} of 6" in capsys.readouterr().out


@pytest.mark.parametrize(("number", "times", "code"), [(signal.SIGINT, 1, 130), (signal.SIGTERM, 2, -signal.SIGTERM)])
@pytest.mark.slow
def test_a_process_saves_and_ends_without_a_traceback(configure, tmp_path, capfd, number, times, code):
    (settings := tmp_path / "settings.toml").write_text(to_toml(configure().model_dump(exclude_defaults=True)))
    updates = []

    def signal_in_the_third_step(*_):
        updates.append(True)
        if len(updates) == 2 + 3:  # the preflight makes two
            for _ in range(times):
                signal.raise_signal(number)

    with register_optimizer_step_post_hook(signal_in_the_third_step):
        assert exit_codes(lambda: sys.exit(main(["train", str(settings)]))) == [code]
    printed, errors = capfd.readouterr()
    assert "Paused at step 3 of 6" in printed and "Traceback" not in errors
    assert saved_steps(tmp_path / "run") == [3]


def test_a_crash_saves_the_steps_before_it(configure):
    trainer = nbkit.Trainer(configure())
    with on_forward(3, lambda: 1 / 0), pytest.raises(ArithmeticError):
        trainer.run()
    assert nbkit.Trainer(configure()).global_step == 2


def test_an_update_that_fails_halfway_is_never_saved(configure, tmp_path):
    trainer = nbkit.Trainer(configure())
    trainer.run(steps=1)
    trainer.step()
    before = snapshot(tmp_path / "run")
    with register_optimizer_step_post_hook(lambda *_: 1 / 0), pytest.raises(ArithmeticError):
        trainer.run()
    with pytest.raises(nbkit.Error, match="failed halfway"):
        trainer.save()
    assert snapshot(tmp_path / "run") == before


@pytest.mark.slow
def test_a_short_run_of_the_kill_benchmark():
    project = Path(__file__).parents[2]
    command = [sys.executable, "-m", "benchmarks.kills", "--kills=4", "--seed=1"]
    ended = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert ended.returncode == 0 and "    4 kills" in ended.stdout, ended.stdout + ended.stderr
