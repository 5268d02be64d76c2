"""When checkpoints and snapshots are written, which are kept, and what the user is told of the space."""

import os
import re
import shutil
import time
from types import SimpleNamespace

import pytest

import nbkit
from tests.support.checks import DENOISERS, calls_to, checkpoints_in, finished, saved_steps


@pytest.fixture
def run_at_110_seconds_a_step(monkeypatch):
    def run(config):
        clock = [0.0]
        monkeypatch.setattr(time, "monotonic", lambda: sum(clock))
        trainer = nbkit.Trainer(config.replace(preservation=0))  # so that a step is one pass
        with calls_to(*DENOISERS, then=lambda _: clock.append(110.0)):
            trainer.run()

    return run


@pytest.fixture
def leave_room_for(shared_run, monkeypatch):
    """Makes the free space that many checkpoints, and returns it."""

    def leave(checkpoints, **settings):
        (probe,) = checkpoints_in(shared_run(until=1, **settings)[0])
        free = int(checkpoints * probe.stat().st_size)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10 * free, free=free))
        return free

    return leave


def age(paths):
    for path in paths:
        os.utime(path, (time.time() - 3600,) * 2)


def test_the_newest_three_are_kept_with_one_that_has_had_time_to_upload(configure, tmp_path):
    trainer, run = nbkit.Trainer(configure(steps=30, checkpoint_every=1)), tmp_path / "run"
    trainer.run(steps=7)
    assert saved_steps(run) == [1, 5, 6, 7]
    age(checkpoints_in(run)[:2])
    trainer.run(steps=5)
    assert saved_steps(run) == [5, 6, 10, 11, 12]
    age(checkpoints_in(run))
    trainer.run(steps=1)
    assert saved_steps(run) == [11, 12, 13]


def test_the_checkpoint_that_verified_outlives_an_old_one_that_is_torn(configure, saved_run, tmp_path):
    (torn := checkpoints_in(saved_run(until=3, checkpoint_every=1))[0]).write_bytes(b"")
    age([torn])
    finished(configure(steps=12, checkpoint_every=1))
    assert 3 in saved_steps(tmp_path / "run")


def test_by_default_the_clock_decides(configure, run_at_110_seconds_a_step, tmp_path, capsys):
    run_at_110_seconds_a_step(configure(steps=8))
    assert saved_steps(tmp_path / "run") == [3, 6, 8]
    printed = capsys.readouterr().out
    assert "about every 5 minutes." in printed and "For a shorter interval, set checkpoint_every" in printed


@pytest.mark.slow
def test_the_interval_stretches_to_half_of_the_free_space(
    configure, drive, leave_room_for, run_at_110_seconds_a_step, capsys
):
    free = leave_room_for(9, rank=64)
    run_at_110_seconds_a_step(configure(steps=30, rank=64, output=drive.top / "run"))
    # The first of the four has been pruned, and is in the Trash.
    assert saved_steps(drive.top / "run") == [16, 24, 30]
    assert 4 * checkpoints_in(drive.top / "run")[-1].stat().st_size < free / 2
    printed = capsys.readouterr().out
    assert "at least 8 steps apart" in printed and "about 15 minutes apart" in printed


@pytest.mark.slow
def test_the_forecast_is_close_to_what_is_written(configure, capsys):
    trainer = finished(configure("sd2", adapter="none", ema=True, steps=1))
    sizes = re.search(r"checkpoint of ([\d.]+)MB.*export of ([\d.]+)(.)B", capsys.readouterr().out)
    assert float(sizes[1]) * 1e6 == pytest.approx(trainer.save().stat().st_size, rel=0.15)
    exported = sum(path.stat().st_size for path in trainer.export().rglob("*.safetensors"))
    assert float(sizes[2]) * {"k": 1e3, "M": 1e6}[sizes[3]] == pytest.approx(exported, rel=0.15)


@pytest.mark.slow
def test_on_drive_deleted_checkpoints_count_too(configure, drive, leave_room_for, capsys):
    leave_room_for(12, rank=64)
    config = configure(steps=30, rank=64, checkpoint_every=1)
    nbkit.Trainer(config)
    assert "WARNING" not in capsys.readouterr().out
    nbkit.Trainer(config.replace(output=drive.top / "run"))
    assert "will not fit" in capsys.readouterr().out


@pytest.mark.slow
def test_a_full_fine_tune_that_drive_cannot_hold_twice_is_offered_lora(configure, leave_room_for, capsys):
    leave_room_for(1.5, adapter="none")
    nbkit.Trainer(configure(adapter="none"))
    assert re.search(r"WARNING: only .* is free.*LoRA", capsys.readouterr().out)


def test_space_for_few_checkpoints_is_spent_on_them_and_warned_of(configure, leave_room_for, capsys):
    leave_room_for(4, rank=64)
    nbkit.Trainer(configure(rank=64))
    assert "A disconnect can cost 2 of the 6 steps" in capsys.readouterr().out


@pytest.mark.slow
def test_every_gallery_keeps_its_weights_unless_space_is_short(configure, leave_room_for, tmp_path, capsys):
    def kept(run, steps):
        finished(configure(output=run, steps=steps, rank=64, sample_every=1, sample_steps=1, resolution=16))
        return sorted(int(path.name.split("-")[1]) for path in (run / "snapshots").iterdir())

    assert kept(tmp_path / "roomy", 3) == [1, 2, 3]
    assert "no room" not in capsys.readouterr().out
    leave_room_for(12, rank=64)
    assert kept(tmp_path / "run", 12) == [3, 6, 9, 12]
    assert "no room to keep every gallery's weights" in capsys.readouterr().out
