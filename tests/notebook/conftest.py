import shutil

import pytest

from nbkit.storage import drive
from nbkit.storage.run import Run
from tests.support.widgets import restart


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """The runs folder of a notebook in an empty folder, with no Drive."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(drive, "MOUNT", tmp_path / "drive")
    return tmp_path / "runs"


@pytest.fixture(autouse=True)
def single_clicks(monkeypatch):
    """Tests click faster than a person double-clicks."""
    monkeypatch.setattr("nbkit.notebook.parts.DOUBLE_CLICK_SECONDS", 0)
    yield
    restart()


@pytest.fixture
def copy_run(shared_run, runs):
    """Puts a copy of a shared run in the runs folder."""
    return lambda name, **changes: shutil.copytree(shared_run(**changes)[0], runs / name)


@pytest.fixture
def pretend_to_train(shared_run):
    """Leaves in the run folder what a trainer would, without the wait."""

    def train(config):
        (run := Run(config.output)).open_for_writing(config, existed=True, has_progress=False)
        shutil.copytree(shared_run(until=3)[0] / "checkpoints", run.path / "checkpoints", dirs_exist_ok=True)

    return train
