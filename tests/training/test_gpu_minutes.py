"""Preparing a run without a GPU, and pausing one in time."""

import math
import os
import shutil
import time
from types import SimpleNamespace

import pytest

import nbkit
from nbkit.__main__ import main
from nbkit.config.toml import to_toml
from tests.support.checks import distance, finished, saved_steps
from tests.support.hub import Fault
from tests.support.t4 import simulated_t4


def weights_in(downloaded):
    return {name.partition("/")[0] for name in downloaded if name.endswith(".safetensors")}


@pytest.mark.parametrize(("family", "denoiser"), [("sdxl", "unet"), ("klein", "transformer")])
def test_a_notebook_without_a_gpu_prepares_and_the_gpu_then_downloads_only_the_denoiser(
    hub, machines, model, configure, monkeypatch, tmp_path, family, denoiser
):
    hub.folders["someone/model"] = model(family)
    config = configure(model="someone/model", output=machines("cpu") / "toy", steps=2)
    monkeypatch.setenv("COLAB_RELEASE_TAG", "stand-in")
    with pytest.raises(nbkit.Error, match=r"toy is prepared.*T4 GPU"):
        nbkit.Trainer(config)
    assert {"vae", "text_encoder"} <= weights_in(hub.downloaded) and denoiser not in weights_in(hub.downloaded)

    hub.downloaded.clear()
    shutil.rmtree(os.environ["HF_HUB_CACHE"])
    with simulated_t4():
        prepared = finished(config.replace(output=machines("gpu") / "toy"))
        assert weights_in(hub.downloaded) == {denoiser}
        unprepared = finished(config.replace(output=tmp_path / "unprepared"))
        assert distance(prepared.weights(), unprepared.weights()) < 0.1
    with pytest.raises(nbkit.Error, match="at step 2 of 2, and needs no preparing"):
        nbkit.Trainer(prepared.config)


def test_from_a_shell_and_with_a_cache_that_is_too_large_to_keep(configure, tmp_path, monkeypatch, capsys):
    (settings := tmp_path / "settings.toml").write_text(to_toml(configure().model_dump(exclude_defaults=True)))
    with monkeypatch.context() as patch:
        patch.setattr("nbkit.storage.cache.SMALL_BYTES", 100)
        assert main(["prepare", str(settings)]) == 0
    assert "too large to keep" in capsys.readouterr().out and not (tmp_path / "run/cache").exists()
    for mistake in ("--target-layers=none_such", "--start-from=gone.safetensors"):
        assert main(["prepare", str(settings), mistake]) == 1
    assert main(["prepare", str(settings)]) == 0
    assert "run is prepared" in capsys.readouterr().out and len(list(tmp_path.glob("run/cache/*"))) == 2


@pytest.fixture
def clock(monkeypatch):
    """A step takes a minute."""
    clock, step = SimpleNamespace(now=time.time()), nbkit.Trainer._compute_gradients

    def slow_step(trainer):
        clock.now += 60
        return step(trainer)

    monkeypatch.setattr(nbkit.Trainer, "_compute_gradients", slow_step)
    monkeypatch.setattr("nbkit.trainer.time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now))
    return clock


def test_minutes_leave_time_for_the_upload(hub, machines, configure, clock):
    trainer = nbkit.Trainer(configure(output=machines("first") / "toy"))
    trainer.run(minutes=3.5)
    assert trainer.global_step == 3 and hub.buckets["someone/runs"].names("checkpoints/step-000003")
    # A second step would end in time, and its upload would not.
    trainer.run(minutes=2.1)
    assert trainer.global_step == 4
    for minutes in (-1, "90", float("nan")):
        with pytest.raises(nbkit.Error, match="minutes cannot be"):
            trainer.run(minutes=minutes)


def test_a_kaggle_job_stops_by_itself_with_its_results_in_the_output_and_the_next_carries_on(
    machines, configure, clock, monkeypatch, tmp_path
):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setattr("nbkit.storage.places.KAGGLE_WORKING", output := tmp_path / "working")
    for job, step in (("first", 4), ("second", 6)):
        started = SimpleNamespace(create_time=lambda: clock.now - 11.5 * 3600 + 270)
        monkeypatch.setattr("nbkit.runtime.psutil.Process", lambda started=started: started)
        trainer = finished(configure(output=machines(job) / "toy", sample_every=100))
        exported = trainer.download()
        assert trainer.global_step == saved_steps(trainer._run.path)[-1] == step
        assert len(list(output.glob(f"toy/exports/toy-step-{exported:06}*"))) == 2
        assert list(output.glob(f"toy/samples/step-{step:06}-*.png")) and not list(output.glob("uploads"))


def test_a_kaggle_job_leaves_in_its_output_the_checkpoint_that_the_hub_does_not_take(
    hub, machines, configure, monkeypatch, tmp_path
):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setattr("nbkit.storage.places.KAGGLE_WORKING", output := tmp_path / "working")
    monkeypatch.setattr("nbkit.storage.places.JOB_PATIENCE_SECONDS", 0)
    trainer = nbkit.Trainer(configure(output=machines("job") / "toy", steps=2))
    hub.faults = [Fault("buckets", math.inf, 503)]
    trainer.run()
    nbkit.flush_drive()
    assert saved_steps(output / "toy") == [2]
