"""A Drive that drops, fills or hangs under a run, and two runtimes on one folder."""

import shutil
import threading
import time
from pathlib import Path

import pytest

import nbkit
from nbkit.storage import drive as drives
from nbkit.storage import writer
from tests.support.checks import finished, on_forward, same_bits, saved_steps, snapshot
from tests.support.forks import exit_codes


@pytest.fixture
def config(configure, drive):
    return configure(output=drive.top / "run", checkpoint_every=1, sample_steps=1)


def local_files(config):
    return writer.writer_of(Path(config.output)).unsent()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    "fault", ["unmounted", *(pytest.param(each, marks=pytest.mark.slow) for each in ("full", "silent", "hanging"))]
)
def test_training_goes_on_and_the_files_follow_when_drive_returns(
    config, drive, straight_weights, monkeypatch, capsys, fault
):
    monkeypatch.setattr(writer, "RETRY_SECONDS", 0.1)
    trainer = nbkit.Trainer(config := config.replace(sample_every=6))
    trainer.run(steps=1)
    monkeypatch.setattr(writer, "STALL_SECONDS", 0.3 if fault == "hanging" else 60)
    drive.fail(fault)
    trainer.run()
    printed = capsys.readouterr().out
    assert trainer.finished and "IS NOT TAKING FILES" in printed and "DO NOT END THIS RUNTIME" in printed
    assert not trainer.save().is_relative_to(drive.mount)

    drive.recover()
    monkeypatch.setattr(writer, "STALL_SECONDS", 60)
    until(lambda: not local_files(config))
    in_a_new_runtime = nbkit.Trainer(
        config.replace(
            output=shutil.copytree(config.output, drive.top / "copy", ignore=shutil.ignore_patterns("*.partial"))
        )
    )
    assert same_bits(in_a_new_runtime.weights(), straight_weights())
    assert [sample.step for sample in in_a_new_runtime.gallery] == [0, 6]


@pytest.mark.slow
def test_a_drive_that_returns_mid_run_is_reported(config, drive, capsys):
    trainer = nbkit.Trainer(config)
    drive.fail("full")
    trainer.run(steps=2)
    capsys.readouterr()
    with on_forward(2, drive.recover):
        trainer.run()
    printed = capsys.readouterr().out
    assert "takes files again" in printed and "DO NOT END" not in printed
    assert not local_files(config)


def test_training_does_not_wait_for_a_write(config, drive):
    trainer, saved_meanwhile = nbkit.Trainer(config), []
    drive.fail("hanging")

    def look_and_recover():
        saved_meanwhile.extend(Path(config.output).glob("checkpoints/step-*"))
        drive.recover()

    with on_forward(5, look_and_recover):
        trainer.run()
    assert not saved_meanwhile and saved_steps(Path(config.output)) == [1, 4, 5, 6]


@pytest.mark.slow
def test_the_cell_can_be_run_again_while_drive_is_still_full(config, drive, straight_weights):
    trainer = nbkit.Trainer(config)
    drive.fail("full")
    trainer.run(steps=4)
    assert sum(name.startswith("checkpoints/") for name in local_files(config)) == 2
    trainer = nbkit.Trainer(config.replace(sample_prompts="another"))
    assert trainer.global_step == 4
    trainer.run()
    assert same_bits(trainer.weights(), straight_weights())
    export = trainer.export()
    assert export.is_file() and not export.is_relative_to(drive.mount)
    drive.recover()
    trainer.run()
    assert Path(config.output, "exports", export.name).is_file()


def test_a_checkpoint_that_no_disk_takes_is_an_error_and_costs_no_earlier_file(config, drive, tmp_path, monkeypatch):
    (tmp_path / "not a folder").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "not a folder"))
    trainer = nbkit.Trainer(config)
    trainer.run(steps=1)
    before = snapshot(drive.top)
    drive.fail("full")
    with pytest.raises(nbkit.Error, match=r"Step 2 is NOT saved.*No space left"):
        trainer.run(steps=1)
    assert snapshot(drive.top) == before
    drive.recover()
    assert trainer.save().is_relative_to(drive.mount)


@pytest.mark.slow
def test_a_model_on_a_drive_that_has_dropped_costs_only_the_gallery(configure, model_copy, capsys):
    trainer = nbkit.Trainer(configure(model=(folder := model_copy("sd1")), sample_every=3))
    folder.rename(folder.with_name("away"))
    trainer.run()
    assert trainer.finished and "the gallery of step 3 is left out" in capsys.readouterr().out


@pytest.mark.slow
def test_a_deleted_run_does_not_come_back_from_the_local_disk(config, drive, capsys):
    trainer = nbkit.Trainer(config)
    shutil.rmtree(config.output)
    trainer.run(steps=2)
    assert nbkit.Trainer(config).global_step == 0
    aside = capsys.readouterr().out.partition('branch_from="')[2].partition('"')[0]
    assert nbkit.Trainer(config.replace(output=drive.top / "rescued", branch_from=aside)).global_step == 2


def test_the_newer_trainer_takes_over_and_the_older_writes_no_more(config, drive):
    older = nbkit.Trainer(config)
    older.run(steps=2)
    older.step()
    newer = nbkit.Trainer(config.replace(learning_rate=0.5))
    before = snapshot(drive.top)
    for method in (older.run, older.save):
        with pytest.raises(nbkit.Error, match="newer trainer has taken over"):
            method()
    assert snapshot(drive.top) == before and newer.global_step == 2
    newer.run()
    assert same_bits(nbkit.Trainer(config).weights(), newer.weights())


@pytest.mark.slow
def test_a_running_trainer_notices_another_runtime(config):
    def in_another_runtime():
        writer._writers.clear()
        drives._queues.clear()
        nbkit.Trainer(config.replace(steps=50))

    older = nbkit.Trainer(config.replace(steps=10_000))
    with (
        on_forward(3, lambda: exit_codes(in_another_runtime)),
        pytest.raises(nbkit.Error, match="newer trainer has taken over"),
    ):
        older.run(steps=200)
    assert older.global_step < 200 and max(saved_steps(Path(config.output))) == 2


@pytest.mark.slow
def test_histories_do_not_mix_when_each_runtime_sees_the_others_files_late(config, drive):
    nbkit.Trainer(config := config.replace(sample_every=3, steps=4)).run(steps=2)
    other_view = shutil.copytree(config.output, drive.top / "as the other runtime sees it")
    finished(config)
    newer = nbkit.Trainer(config.replace(output=other_view, learning_rate=0.5))
    newer.run(steps=1)
    pictures = [sample.image for sample in newer.gallery]
    shutil.copytree(other_view, config.output, dirs_exist_ok=True)
    merged = nbkit.Trainer(config)
    assert merged.global_step == 3 and same_bits(merged.weights(), newer.weights())
    assert [sample.image for sample in merged.gallery] == pictures


@pytest.mark.slow
def test_a_clock_that_is_behind_still_takes_over(config, monkeypatch):
    older = nbkit.Trainer(config)
    monkeypatch.setattr(time, "time_ns", lambda: 10**15)
    nbkit.Trainer(config).run(steps=1)
    with pytest.raises(nbkit.Error, match="taken over"):
        older.run()


@pytest.mark.slow
def test_class_images_make_no_folder_where_drive_was(config, drive):
    with on_forward(1, lambda: drive.fail("unmounted")), pytest.raises(nbkit.Error, match="Drive is not connected"):
        nbkit.Trainer(config.replace(class_prompt="a toy", class_images=2))
    assert not drive.mount.exists()


@pytest.mark.slow
def test_a_pipeline_folder_that_drive_cuts_short_is_kept_locally(config, drive, monkeypatch):
    trainer, real = finished(config.replace(adapter="none", steps=1)), Path.write_text
    monkeypatch.setattr(Path, "write_text", lambda path, text: real(path, "" if drive.mount in path.parents else text))
    assert not trainer.export().is_relative_to(drive.mount)
    assert nbkit.load_pipeline(Path(config.output, "exports/run-step-000001")).unet


@pytest.mark.slow
def test_a_finished_run_is_copied_over_by_a_later_kernel(config, drive, monkeypatch):
    trainer = nbkit.Trainer(config)
    drive.fail("full")
    trainer.run()
    drive.recover()
    monkeypatch.setattr(writer, "_writers", {})
    assert nbkit.Trainer(config).finished
    assert not local_files(config) and saved_steps(Path(config.output))[-1] == 6


@pytest.mark.slow
def test_an_export_does_not_wait_for_a_drive_that_hangs(config, drive, monkeypatch):
    trainer, real = finished(config), Path.is_dir
    monkeypatch.setattr(writer, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(
        Path, "is_dir", lambda path: (drive.mount not in path.parents or drive.answers.wait(60)) and real(path)
    )
    drive.fail("hanging")
    assert not trainer.export().is_relative_to(drive.mount)
    monkeypatch.setattr(Path, "is_dir", real)
    with pytest.raises(nbkit.Error, match="does not answer"):
        nbkit.Trainer(config)


@pytest.mark.slow
def test_steps_made_after_the_folder_was_renamed_are_pointed_to(config, drive, capsys):
    trainer = nbkit.Trainer(config)
    trainer.run(steps=1)
    renamed = Path(config.output).rename(drive.top / "renamed")
    trainer.run(steps=3)
    assert nbkit.Trainer(config.replace(output=renamed)).global_step == 1
    waiting = capsys.readouterr().out.partition('branch_from="')[2].partition('"')[0]
    assert nbkit.Trainer(config.replace(output=drive.top / "rescued", branch_from=waiting)).global_step == 4


@pytest.mark.slow
def test_tensorboard_goes_quietly_when_its_folder_does(config, drive, capsys):
    pytest.importorskip("tensorboard")
    trainer = nbkit.Trainer(config.replace(trackers="tensorboard"))
    failures, before = [], threading.excepthook
    threading.excepthook = failures.append
    try:
        with on_forward(3, lambda: drive.fail("unmounted")):
            trainer.run()
    finally:
        threading.excepthook = before
    assert trainer.finished and not failures
    assert "goes on without tensorboard" in capsys.readouterr().out


@pytest.mark.slow
def test_settings_that_waited_do_not_replace_newer_ones(config, drive, monkeypatch):
    nbkit.Trainer(config).run(steps=1)
    drive.fail("full")
    nbkit.Trainer(config.replace(steps=7))
    drive.recover()
    with monkeypatch.context() as patch:
        patch.setattr(writer.BackgroundWriter, "retry_unsent", lambda _: None)
        trainer = nbkit.Trainer(config.replace(steps=8))
    trainer.run(steps=1)
    assert "steps = 8" in Path(config.output, "nbkit.toml").read_text() and not local_files(config)
