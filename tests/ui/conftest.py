import pytest

from nbkit.storage import drive


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """The runs folder of a notebook in an empty folder, with no Drive."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(drive, "MOUNT", tmp_path / "drive")
    return tmp_path / "runs"
