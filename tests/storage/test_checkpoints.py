import errno
import time
from pathlib import Path

import pytest
from safetensors import safe_open

import nbkit
from nbkit.storage.files import read_verified, write_verified
from tests.support.checks import DENOISERS, calls_to, snapshot

DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[:-100],
    "zero-filled": lambda content: bytes(len(content)),
    "one bit off": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "another step": lambda content: content.replace(b'\\"step\\": 3', b'\\"step\\": 9'),
}


@pytest.fixture
def saved_steps(tmp_path):
    return lambda: sorted(int(path.stem[5:]) for path in (tmp_path / "run/checkpoints").iterdir())


def test_a_checkpoint_is_one_safetensors_file(configure):
    trainer = nbkit.Trainer(configure(precision="fp16"))
    trainer.step()
    with safe_open(trainer.save(), "pt") as file:
        assert set(file.metadata()) == {"nbkit", "sha256"}
        assert {name.split("/")[0] for name in file.keys()} == {"weights", "optimizer", "history"}  # noqa: SIM118


def test_the_newest_three_are_kept(configure, saved_steps):
    nbkit.Trainer(configure(steps=9, checkpoint_every=2)).run()
    assert saved_steps() == [6, 8, 9]


def test_by_default_the_clock_decides(configure, monkeypatch, saved_steps):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: sum(clock))
    trainer = nbkit.Trainer(configure(steps=8))
    with calls_to(*DENOISERS, then=lambda _: clock.append(110.0)):
        trainer.run()
    assert saved_steps() == [3, 6, 8]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over(configure, capsys, damage):
    trainer = nbkit.Trainer(configure(checkpoint_every=1))
    trainer.run(steps=3)
    newest = trainer.save()
    newest.write_bytes(DAMAGE[damage](newest.read_bytes()))
    assert nbkit.Trainer(trainer.config).global_step == 2
    assert f"Skipped {newest.name}" in capsys.readouterr().out


def test_a_run_never_starts_again_unasked(configure, tmp_path):
    nbkit.Trainer(configure(checkpoint_every=1)).run(steps=2)
    for path in (tmp_path / "run/checkpoints").iterdir():
        path.write_bytes(b"")
    with pytest.raises(nbkit.Error, match=r"No checkpoint .* is whole"):
        nbkit.Trainer(configure())


def test_a_folder_that_cannot_be_read_is_not_taken_for_a_new_run(configure, monkeypatch):
    def dropped(path):
        raise OSError(errno.ENOTCONN, "Transport endpoint is not connected")

    config = configure()
    monkeypatch.setattr(Path, "iterdir", dropped)
    with pytest.raises(nbkit.Error, match="not connected"):
        nbkit.Trainer(config)


def test_a_full_disk_costs_no_earlier_file(configure, tmp_path, monkeypatch):
    trainer = nbkit.Trainer(configure())
    trainer.run(steps=1)
    before = snapshot(tmp_path / "run")

    def full(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(nbkit.Error, match="No space left"):
        trainer.save()
    assert snapshot(tmp_path / "run") == before


def test_a_newer_format_is_refused(configure):
    path = nbkit.Trainer(configure()).save()
    tensors, details = read_verified(path)
    write_verified(path, tensors, details | {"format": 2})
    with pytest.raises(nbkit.Error, match="newer nbkit"):
        nbkit.Trainer(configure())


def test_output_must_be_able_to_hold_a_run(configure, photos):
    with pytest.raises(nbkit.Error, match="output is a file"):
        nbkit.Trainer(configure(output=photos / "0.png"))
