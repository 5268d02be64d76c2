"""The format, and what a resume makes of damage."""

import errno
import hashlib
import json
import shutil
import tracemalloc
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import nbkit
from nbkit.__main__ import main
from nbkit.storage import writer
from nbkit.storage.checkpoints import Checkpoints
from nbkit.storage.checksummed import ChecksummedFile, DamagedFileError, StoredTensors, read_verified, write_verified
from nbkit.storage.resume import find_start
from nbkit.storage.run import Run
from tests.support.checks import checkpoints_in, same_bits, snapshot

DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[:-100],
    "zero-filled": lambda content: bytes(len(content)),
    "zeros in the middle": lambda content: content[:-2000] + bytes(1000) + content[-1000:],
    "one bit off": lambda content: content[:-99] + bytes([content[-99] ^ 1]) + content[-98:],
    "one bit off in the format": lambda content: content.replace(b'format\\": 1', b'format\\": 3'),
    "missing": lambda content: None,
}

# A run with a gallery and a snapshot at each of its checkpoints but the first, paused one step before its end.
WITH_GALLERY = {"steps": 3, "flip": True, "checkpoint_every": 1, "sample_every": 2, "sample_steps": 1}


def harm(path, damage):
    content = DAMAGE[damage](path.read_bytes())
    path.unlink() if content is None else path.write_bytes(content)


@pytest.fixture
def three_saved(saved_run):
    return checkpoints_in(saved_run(until=3, checkpoint_every=1))


def test_a_checkpoint_is_one_safetensors_file_that_ends_in_its_checksum(three_saved):
    tensors = load_file(path := three_saved[-1])
    assert bytes(tensors.pop("sha256").tolist()) == hashlib.sha256(path.read_bytes()[:-32]).digest()
    assert {name.split("/")[0] for name in tensors} == {"weights", "optimizer", "history"}
    assert same_bits(tensors, read_verified(path)[0])
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["nbkit"])["format"] == 1


def test_no_single_bit_of_a_file_can_change_unnoticed(tmp_path):
    write_verified(
        path := tmp_path / "file", {"a": torch.ones(3), "none": torch.ones(0), "b": torch.tensor(2)}, {"c": 1}
    )
    content = path.read_bytes()
    assert read_verified(path)[0]["b"] == 2
    with path.open("r+b", buffering=0) as file:
        for bit in range(8 * len(content)):
            file.seek(0)
            file.write((int.from_bytes(content) ^ 1 << bit).to_bytes(len(content)))
            with pytest.raises(DamagedFileError):
                read_verified(path)


def test_a_newer_format_is_refused_and_not_passed_over(configure, three_saved, tmp_path):
    write_verified(three_saved[-1], {}, {"format": 2})
    before = snapshot(tmp_path / "run")
    with pytest.raises(nbkit.Error, match=r"format 2, from a newer nbkit.*Update nbkit"):
        nbkit.Trainer(configure())
    assert snapshot(tmp_path / "run") == before


@pytest.mark.slow
def test_a_checkpoint_too_large_for_memory_is_streamed(configure, monkeypatch):
    monkeypatch.setattr(writer, "MEMORY_BYTES", 10_000)
    monkeypatch.setattr("nbkit.storage.files.CHUNK_BYTES", 10_000)
    trainer = nbkit.Trainer(configure(model="demo", adapter="none", resolution=16, steps=2))
    trainer.step()
    tracemalloc.start()
    path = trainer.save()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    assert path.is_relative_to(trainer.config.output)
    assert same_bits(StoredTensors(ChecksummedFile(path), "weights/"), trainer.weights())


@pytest.mark.parametrize("damage", [damage for damage in DAMAGE if damage != "missing"])
def test_each_kind_of_damage_is_seen_and_the_checkpoint_before_is_taken(three_saved, tmp_path, damage):
    harm(three_saved[2], damage)
    checkpoints = Checkpoints(writer.writer_of(tmp_path / "run"))
    assert checkpoints.newest().path == three_saved[1]
    assert list(checkpoints.damaged) == [three_saved[2]]


@pytest.mark.parametrize("damage", [pytest.param("one bit off in the format", marks=pytest.mark.slow), "missing"])
def test_damaged_checkpoints_are_passed_over_and_named(configure, three_saved, straight_weights, capsys, damage):
    harm(three_saved[2], damage)
    harm(three_saved[1], "cut short")
    trainer = nbkit.Trainer(configure())
    assert trainer.global_step == 1
    printed = capsys.readouterr().out
    assert ("step 3: it is missing" if damage == "missing" else f"Skipped {three_saved[2].name}") in printed
    assert f"Skipped {three_saved[1].name}" in printed
    trainer.run()
    assert same_bits(trainer.weights(), straight_weights())


@pytest.mark.slow
def test_copies_and_stray_files_do_no_harm(configure, three_saved, tmp_path):
    folder, newest = three_saved[-1].parent, three_saved[-1]
    (twin := folder.with_name("checkpoints (1)")).mkdir()
    shutil.copy(newest, twin / f"{newest.stem} (1).safetensors")
    shutil.copy(three_saved[0], folder / newest.name.replace("000003-save-3", "000009-save-9"))
    harm(newest, "empty")
    strays = [folder / name for name in ("notes.txt", "step-000999.safetensors", "desktop.ini")]
    for stray in strays:
        stray.write_text("mine")
    (folder / "step-000005-save-5-turn-1.safetensors").mkdir()
    trainer = nbkit.Trainer(configure(steps=12, checkpoint_every=1))
    assert trainer.global_step == 3
    trainer.run()
    assert all(stray.read_text() == "mine" for stray in strays)
    assert nbkit.Trainer(configure(steps=12)).finished


@pytest.mark.parametrize(
    "damage",
    ["cut short", *(pytest.param(each, marks=pytest.mark.slow) for each in ("empty", "zero-filled", "missing"))],
)
def test_a_checkpoint_alone_is_enough(saved_run, straight_weights, tmp_path, damage):
    run = saved_run(until=2, **WITH_GALLERY).rename(tmp_path / "renamed")
    others = set(run.rglob("*.*")) - {checkpoints_in(run)[-1]}
    assert {path.parent.name for path in others} >= {"renamed", "cache", "samples", "snapshots"}
    for path in others:
        harm(path, damage)
    assert main(["train", str(run)]) == 0
    last = ChecksummedFile(checkpoints_in(run)[-1])
    assert same_bits(StoredTensors(last, "weights/"), straight_weights(flip=True, steps=3))
    assert [sample.step for sample in nbkit.Review(run).gallery] == [2, 3]


def test_a_copied_sample_shows_once(saved_run):
    first, last = ((run := saved_run(until=2, **WITH_GALLERY)) / "samples").iterdir()
    for path in (first, last):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    assert [sample.step for sample in nbkit.Review(run).gallery] == [0, 2]


@pytest.mark.parametrize("damages", [["empty"] * 3, ["missing"] * 3, ["missing", "missing", "one bit off"]], ids=str)
def test_a_run_never_starts_again_unasked(configure, three_saved, tmp_path, damages):
    for path, damage in zip(three_saved, damages, strict=True):
        harm(path, damage)
    before = snapshot(tmp_path / "run")
    with pytest.raises(nbkit.Error, match=r"No checkpoint .* is whole.*back_to_step=0.*another output"):
        nbkit.Trainer(configure())
    assert snapshot(tmp_path / "run") == before


def test_a_run_with_no_whole_checkpoint_starts_again_when_asked(configure, three_saved):
    for path, damage in zip(three_saved, ["empty", "missing", "one bit off"], strict=True):
        harm(path, damage)
    trainer = nbkit.Trainer(configure(back_to_step=0))
    assert trainer.global_step == 0
    trainer.run(steps=1)
    assert nbkit.Trainer(trainer.config).global_step == 1


def test_a_snapshot_is_offered_as_a_way_out(configure, saved_run):
    for path in checkpoints_in(saved_run(until=2, **WITH_GALLERY)):
        harm(path, "empty")
    with pytest.raises(nbkit.Error, match="back_to_step=2"):
        nbkit.Trainer(configure())
    assert nbkit.Trainer(configure(back_to_step=2)).global_step == 2


@pytest.mark.parametrize("damage", ["cut short", "missing"])
def test_when_the_very_first_checkpoint_is_torn_the_run_starts_over(configure, saved_run, capsys, damage):
    harm(*checkpoints_in(saved_run(until=1)), damage)
    assert nbkit.Trainer(configure()).global_step == 0
    assert "very first checkpoint, so it starts over" in capsys.readouterr().out


@pytest.mark.parametrize("method", ["iterdir", "open"])
def test_an_error_in_reading_is_not_taken_for_damage_or_for_a_new_run(configure, three_saved, monkeypatch, method):
    real = getattr(Path, method)

    def dropped(path, *args, **kwargs):
        if path in (three_saved[-1], three_saved[-1].parent):
            raise OSError(errno.ENOTCONN, "Transport endpoint is not connected")
        return real(path, *args, **kwargs)

    monkeypatch.setattr(Path, method, dropped)
    with pytest.raises(nbkit.Error, match=r"not connected.*Reconnect"):
        nbkit.Trainer(configure())


def test_a_step_is_written_once_unless_its_file_is_lost(configure, saved_run):
    (path,) = checkpoints_in(saved_run(until=1))
    written_at = path.stat().st_mtime_ns
    trainer = nbkit.Trainer(configure())
    assert trainer.save() == path and path.stat().st_mtime_ns == written_at
    harm(path, "empty")
    assert read_verified(trainer.save())[1]["step"] == 1


def test_output_must_be_able_to_hold_a_run(configure, photos):
    with pytest.raises(nbkit.Error, match="output is a file"):
        nbkit.Trainer(configure(output=photos / "0.png"))
    with pytest.raises(nbkit.Error, match="Cannot write"):
        nbkit.Trainer(configure(output=photos / "0.png/run"))


def test_a_snapshot_alone_shows_that_checkpoints_are_missing(configure, saved_run, tmp_path):
    saved_run(until=2, **WITH_GALLERY)
    for name in ("checkpoints", "receipts"):
        shutil.rmtree(tmp_path / "run" / name)
    with pytest.raises(nbkit.Error, match="step 2: it is missing"):
        nbkit.Trainer(configure())


def test_finding_the_start_lists_the_checkpoints_once(configure, three_saved, tmp_path, monkeypatch):
    listings, real = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda folder: listings.append(folder) or real(folder))
    assert find_start(configure(), Run(tmp_path / "run")).checkpoint.path == three_saved[-1]
    assert listings.count(three_saved[-1].parent) == 1


def test_a_checkpoint_under_another_name_is_still_found(configure, three_saved, capsys):
    three_saved[0].unlink()
    for path, name in zip(three_saved[1:], ("older", "duck"), strict=True):
        path.rename(path.with_stem(name))
    assert nbkit.Trainer(configure()).global_step == 3
    assert "Skipped" not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["run", "Ann's cat [v2]"])
def test_a_run_folder_that_drive_has_renamed_is_pointed_to(configure, three_saved, tmp_path, name):
    (tmp_path / "run").rename(tmp_path / f"{name} (1)")
    with pytest.raises(nbkit.Error, match=r" \(1\) has"):
        nbkit.Trainer(configure(output=tmp_path / name))
