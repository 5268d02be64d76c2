import re
import sys
from types import SimpleNamespace

import pytest

import nbkit
from nbkit.storage import drive as drive_paths
from nbkit.storage import writer


@pytest.fixture
def colab(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(drive_paths, "MOUNT", tmp_path / "drive")
    monkeypatch.setattr("nbkit.storage.places._goes_without_drive", False)

    def install(**functions):
        monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(drive=SimpleNamespace(**functions)))

    return install


def test_in_colab_runs_go_to_drive_and_never_under_an_unmounted_one(colab, configure, tmp_path):
    runs = tmp_path / "drive/MyDrive/nbkit"
    with pytest.raises(nbkit.Error, match="not connected"):
        nbkit.Trainer(configure(output=runs / "toy"))
    assert not (tmp_path / "drive").exists()
    colab(mount=lambda where: (tmp_path / where / "MyDrive").mkdir(parents=True))
    assert nbkit.connect_drive() == runs
    assert nbkit.Form().config.output == str(runs / "demo")


@pytest.mark.parametrize(("error", "warned"), [(ValueError("mount failed"), True), (NotImplementedError(), False)])
def test_without_drive_runs_stay_local(colab, tmp_path, capsys, error, warned):
    def mount(where):
        raise error

    colab(mount=mount)
    assert nbkit.connect_drive() == tmp_path / "runs"
    assert ("will be lost" in capsys.readouterr().out) == warned


@pytest.mark.parametrize("error", [ValueError("mount failed"), NotImplementedError("unsupported here"), None])
def test_a_required_drive_that_does_not_connect_is_an_error_with_the_cause_and_a_way_on(colab, error):
    def mount(where):
        if error:
            raise error

    colab(mount=mount)
    with pytest.raises(nbkit.Error, match=f"{error or 'no MyDrive'}.*WITHOUT_DRIVE"):
        nbkit.connect_drive(mount="require")


def test_consent_is_asked_for_only_when_drive_is_wanted_and_not_yet_there(colab, tmp_path, capsys):
    asked = []

    def mount(where):
        asked.append(where)
        (tmp_path / where / "MyDrive").mkdir(parents=True)

    colab(mount=mount)
    assert nbkit.connect_drive(mount="skip") == tmp_path / "runs"
    assert not asked and "will be lost" in capsys.readouterr().out
    for choice in ("require", "require", "skip"):
        assert nbkit.connect_drive(mount=choice) == tmp_path / "drive/MyDrive/nbkit"
    assert len(asked) == 1 and "will be lost" not in capsys.readouterr().out
    with pytest.raises(nbkit.Error, match="It must be"):
        nbkit.connect_drive(mount=True)


@pytest.mark.parametrize(
    ("run_type", "working", "said"),
    [
        ("Interactive", ".", "Persistence to Files only"),
        ("Batch", ".", "this version's output"),
        ("Interactive", "another", "runs will be lost"),
    ],
)
def test_kaggle_needs_no_drive_and_is_told_what_is_kept(colab, tmp_path, monkeypatch, capsys, run_type, working, said):
    colab()
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", run_type)
    monkeypatch.setattr("nbkit.storage.places.KAGGLE_WORKING", tmp_path / working)
    assert nbkit.connect_drive(mount="require") == tmp_path / "runs"
    nbkit.flush_drive()
    assert capsys.readouterr().out.count(said) == 2


def test_only_colab_warns_of_an_output_that_is_not_on_drive(colab, drive, configure, monkeypatch, capsys):
    def warns(**settings):
        nbkit.Trainer(configure(**settings))
        return "is not on Google Drive" in capsys.readouterr().out

    assert not warns()
    colab()
    assert warns() and not warns(output=drive.top / "run")
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    assert not warns()


@pytest.mark.parametrize("kernel_restarted", [False, True])
def test_the_tab_can_be_closed_only_once_drive_has_everything(
    colab, drive, configure, monkeypatch, capsys, kernel_restarted
):
    at_the_flush = []
    colab(mount=lambda where: None, flush_and_unmount=lambda: at_the_flush.extend(drive.top.glob("run/checkpoints/*")))
    trainer = nbkit.Trainer(configure(output=drive.top / "run"))
    drive.fail("full")
    trainer.run()
    if kernel_restarted:
        monkeypatch.setattr(writer, "_writers", {})
    with pytest.raises(nbkit.Error, match=r"Do not close this tab.*No space left"):
        nbkit.flush_drive()
    assert "can close" not in capsys.readouterr().out
    drive.recover()
    nbkit.flush_drive()
    assert len(at_the_flush) == 1 and "You can close this tab" in capsys.readouterr().out


def test_a_paused_run_carries_on_and_exports_after_a_flush(colab, drive, configure):
    colab(flush_and_unmount=lambda: drive.fail("unmounted"), mount=lambda where: drive.recover())
    (trainer := nbkit.Trainer(configure(output=drive.top / "run", steps=2))).run(steps=1)
    nbkit.flush_drive()
    trainer.run()
    nbkit.flush_drive()
    assert trainer.export().is_relative_to(drive.top) and nbkit.Review(drive.top / "run").global_step == 2


def test_a_drive_that_does_not_come_back_after_a_flush_has_lost_nothing(colab, drive, capsys):
    def mount(where):
        raise ValueError("mount failed")

    colab(flush_and_unmount=lambda: drive.fail("unmounted"), mount=mount)
    nbkit.flush_drive()
    assert re.search(r"(?s)You can close this tab.*mount failed.*press Run all", capsys.readouterr().out)
    with pytest.raises(nbkit.Error, match="nothing can be flushed"):
        nbkit.flush_drive()


def test_who_goes_without_drive_is_told_to_download_and_not_stopped(colab, capsys):
    colab()
    nbkit.connect_drive(mount="skip")
    nbkit.flush_drive()
    assert "download your exports" in capsys.readouterr().out


def test_a_flush_that_fails_says_to_wait(colab, drive):
    def flush_and_unmount():
        raise ValueError("flush failed")

    colab(flush_and_unmount=flush_and_unmount)
    with pytest.raises(nbkit.Error, match="Keep this tab open"):
        nbkit.flush_drive()


def test_elsewhere_there_is_nothing_to_flush(capsys):
    nbkit.flush_drive()
    assert "no Drive to flush" in capsys.readouterr().out
