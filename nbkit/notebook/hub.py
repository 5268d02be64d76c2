"""`nbkit.connect_hub`: a runs folder on the Hugging Face Hub, which Colab, Kaggle and any other machine can share."""

import os
from pathlib import Path

from nbkit import runtime
from nbkit.data.copies import copy_photos
from nbkit.errors import Error
from nbkit.events import say, tracked
from nbkit.interrupts import without_traceback
from nbkit.notebook.runs import Runs, is_taken, read_edits
from nbkit.storage import drive, places
from nbkit.storage.bucket import Bucket
from nbkit.storage.checkpoints import CHECKPOINTS, first_header
from nbkit.storage.files import is_kept, listed, read_chunks, replacing_folder, write_chunks, writing
from nbkit.storage.inputs import holds_a_run
from nbkit.storage.mirror import is_partial, mirror_for
from nbkit.storage.run import Run
from nbkit.storage.uploader import uploader_of


@without_traceback()
def connect_hub(name: str, *, carry_over: str | os.PathLike[str] | None = None) -> Path:
    """Keep runs in the private bucket "owner/name" on Hugging Face, and return the folder to give as their place.

    `carry_over` is a run to copy there with its photos: its name on Drive, or its folder. The original stays.
    """
    mirror = mirror_for(Bucket.opened(name))
    mirror.refresh()
    for folder in listed(mirror.root):
        if is_kept(folder / CHECKPOINTS):
            # A list of runs reads these, and would leave out a run whose header it cannot have.
            first_header(path for _, path in Run(folder).checkpoints.files())
    if carry_over is not None:
        _carry_over(_located(carry_over), mirror.root)
    places.keep_runs_in(mirror.root)
    if uploader := uploader_of(mirror.root):
        # An earlier kernel may have left files.
        uploader.wake()
        if carry_over is not None and not uploader.wait():
            raise Error(f"The run has not arrived in {mirror.bucket.name} yet. {uploader.failure} Run this again.")
    print(f"Runs are kept in https://huggingface.co/buckets/{mirror.bucket.name}, which is private.")
    return mirror.root


def _located(run: str | os.PathLike[str]) -> Path:
    path = Path(run).expanduser()
    if runtime.is_colab() and not holds_a_run(path) and not drive.is_mounted():
        places.mount_or_raise()
    for folder in (places.drive_folder() / path, path.absolute(), Path("runs").absolute() / path):
        if holds_a_run(folder):
            return folder
    raise Error(f"There is no run at {path}. Give carry_over a run's name in MyDrive/nbkit, or its folder.")


def _carry_over(folder: Path, runs: Path) -> None:
    original, copy = Run(folder), runs / folder.name
    original.exists()  # waits for this process's writes
    if is_taken(copy):
        # Run all calls this again, when the copy may be ahead.
        say(
            f"The Hub already has a run called {copy.name}, which stays as it is. "
            f"If {folder} is another, rename it and carry it over again."
        )
        return
    files = [path for path in folder.rglob("*") if path.is_file() and not any(map(is_partial, path.parts))]
    with writing(copy), replacing_folder(copy) as filling:
        for path in tracked(f"Copying {folder.name}", files):
            write_chunks(filling / path.relative_to(folder), read_chunks(path))
        for settings in (original.settings(quiet=True), read_edits(folder)):
            say(*copy_photos(settings, filling, runs))
    Runs(runs).remember_shown("", copy)
    say(f"{folder.name} is copied to the Hub. Train it from there: {folder} will not follow.")
