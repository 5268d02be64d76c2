import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import nbkit
from tests.support.checks import files_that_hold, finished


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    """The real client, with no login and nowhere to send to."""
    import wandb

    for name in ("HOME", "WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("WANDB_MODE", "offline")
    yield wandb
    wandb.teardown()


def lines_about(name, capsys):
    return [line for line in capsys.readouterr().out.splitlines() if f"without {name}" in line]


def test_tensorboard_gets_every_step_and_gallery_across_a_resume(configure, tmp_path):
    config = configure(trackers="tensorboard", sample_every=3)
    trainer = nbkit.Trainer(config)
    first = trainer.step()
    trainer.run(steps=1)
    finished(config)
    logs = EventAccumulator(str(tmp_path / "run/logs")).Reload()
    assert [event.step for event in logs.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert logs.Scalars("loss")[0].value == pytest.approx(first.loss)
    assert [(image.step, image.width) for image in logs.Images("samples/seed 0")] == [(3, 32), (6, 32)]


def test_wandb_gets_one_run_across_a_resume_and_its_key_stays_out(configure, wandb, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", key := "1234abcd" * 5)
    config = configure(trackers="wandb", sample_every=6, tracker_project="toys")
    nbkit.Trainer(config).run(steps=2)
    trainer = nbkit.Trainer(config)
    record = trainer.step()
    assert (wandb.run.project, wandb.run.config["rank"]) == ("toys", 2)
    assert str(tmp_path.parent) not in str(dict(wandb.run.config))
    assert (wandb.run.summary["step"], wandb.run.summary["loss"]) == (3, pytest.approx(record.loss))
    trainer.run()
    assert wandb.run is None
    assert len({path.name for path in (tmp_path / "wandb").glob("offline-run-*/*.wandb")}) == 1
    assert len(list((tmp_path / "wandb").rglob("*.png"))) == 2
    assert not lines_about("wandb", capsys)
    assert not files_that_hold(key, tmp_path / "run")


def test_wandb_without_a_login_asks_nothing(configure, wandb, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "online")
    assert finished(configure(trackers="wandb")).finished
    (line,) = lines_about("wandb", capsys)
    assert "not logged in; run wandb.login()" in line


def test_a_missing_tracker_costs_one_line_and_the_other_goes_on(configure, monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert finished(configure(trackers=["wandb", "tensorboard"])).finished
    (line,) = lines_about("wandb", capsys)
    assert "pip install wandb" in line
    assert len(EventAccumulator(str(tmp_path / "run/logs")).Reload().Scalars("loss")) == 6


def test_a_tracker_that_fails_midway_costs_one_line(configure, monkeypatch, capsys):
    trainer = nbkit.Trainer(configure(trackers="tensorboard"))
    trainer.step()
    monkeypatch.setattr(SummaryWriter, "add_scalar", lambda *_: 1 / 0)
    trainer.run()
    assert trainer.finished
    assert lines_about("tensorboard", capsys) == [
        "Training goes on without tensorboard: it failed with ZeroDivisionError."
    ]
