"""A file that a user has put in a run folder, or has changed there, is neither deleted nor overwritten."""

import shutil

import pytest

import nbkit
from nbkit.storage.checkpoints import as_written
from nbkit.storage.files import replacing_folder, write_file
from nbkit.storage.writer import writer_of
from tests.support.checks import checkpoints_in, finished, snapshot


@pytest.mark.parametrize("name", ["best.safetensors", "Copy of {}"])
def test_a_resume_prunes_and_tidies_only_its_own_files(configure, saved_run, monkeypatch, name):
    monkeypatch.setattr("nbkit.storage.drive.UPLOAD_SECONDS", 0)
    *older, newest = checkpoints_in(run := saved_run(until=3, checkpoint_every=1))
    kept = newest.rename(newest.with_name(name.format(newest.name)))
    for path in older:
        path.unlink()
    own = ["photos/.a.png.1.partial", "exports/.notes.partial", "receipts/step-000001-save-1-turn-1.txt"]
    for path in [*own, left_by_a_kill := "checkpoints/.step-000004.safetensors.77.partial"]:
        write_file(run / path, b"mine")
    assert finished(configure(steps=8, checkpoint_every=1)).global_step == 8
    assert kept.exists() and all((run / path).read_bytes() == b"mine" for path in own)
    assert len(list(kept.parent.iterdir())) == 4 and not (run / left_by_a_kill).exists()


def test_a_checkpoint_cannot_have_files_of_other_folders_pruned():
    own = "step-000001-save-1-turn-1.safetensors"
    assert as_written(["../photo.jpg", f"../{own}", own]) == [own]


def test_writing_a_folder_again_mends_it_and_keeps_what_was_added_or_edited(tmp_path):
    def export():
        with replacing_folder(folder) as partial:
            for name in ("unet/weights", "vae/weights", "config.json"):
                write_file(partial / name, b"exported")

    folder = tmp_path / "export"
    export()
    shutil.rmtree(folder / "vae")
    for name, content in {"unet/weights": b"exp", "config.json": b"edited", "unet/notes.md": b"mine"}.items():
        write_file(folder / name, content)
    export()
    write_file(folder / "config.json", b"again")
    export()
    assert {str(path): content for path, content in snapshot(tmp_path).items()} == {
        **dict.fromkeys(("export/unet/weights", "export/vae/weights", "export/config.json"), b"exported"),
        "export/unet/notes.md": b"mine",
        "export/config.json.before": b"edited",
        "export/config.json.before-2": b"again",
    }


def test_an_export_that_waited_for_drive_overwrites_nothing_there(configure, saved_run, drive):
    write_file((run := shutil.move(saved_run(), drive.top / "run")) / "exports/run-step-000006.safetensors", b"mine")
    trainer = nbkit.Trainer(configure(output=run))
    drive.fail("unmounted")
    content = trainer.export().read_bytes()
    drive.recover()
    writer_of(run).wait()
    assert sorted(snapshot(run / "exports").values()) == sorted([content, b"mine"])
