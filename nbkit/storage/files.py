"""Writing a file so that a failure, even a silent one, costs no earlier file."""

import errno
import filecmp
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from nbkit.errors import Error
from nbkit.storage import drive
from nbkit.storage.mirror import PARTIAL, is_in_bucket, mirror_of, partial_of
from nbkit.storage.uploader import uploader_of

CHUNK_BYTES = 16 * 2**20


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Check that the folder is writable and has room."
        if drive.is_on_drive(path):
            remedy += " Files in Drive's Trash take room too."
        raise Error(f"Cannot write {path}: {cause(error)}. {remedy}") from None


def cause(error: OSError) -> str:
    return error.strerror or str(error)


def write_file(path: Path, content: bytes) -> None:
    with writing(path):
        write_chunks(path, [content])


def write_chunks(
    path: Path,
    chunks: Iterable[bytes],
    add_checksum: bool = False,
    progressed: Callable[[], None] = lambda: None,
    read_back: bool = True,
) -> None:
    """Write under another name, and read that back: over its quota, Drive loses writes without an error.

    With `add_checksum`, the SHA-256 of the chunks is appended.
    """
    written = hashlib.sha256()
    with replacing_file(path) as partial:
        with partial.open("wb") as file:
            for chunk in chunks:
                file.write(chunk)
                written.update(chunk)
                progressed()
            if add_checksum:
                file.write(checksum := written.digest())
                written.update(checksum)
        if read_back and _checksum(partial, progressed) != written.digest():
            raise OSError(errno.EIO, "what was written does not read back")


def read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from next_chunks(file, os.fstat(file.fileno()).st_size)


def next_chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    while size > 0 and (chunk := file.read(min(size, CHUNK_BYTES))):
        size -= len(chunk)
        yield chunk


def listed(folder: Path) -> list[Path]:
    """A folder that does not exist is empty. One that cannot be read is not, and raises OSError."""
    paths: set[Path] = set()
    with suppress(FileNotFoundError, NotADirectoryError):
        paths.update(folder.iterdir())
    if mirror := mirror_of(folder):
        depth = len(folder.parts) - len(mirror.root.parts)
        paths.update(folder / part for name in mirror.names_under(folder) for part in name.split("/")[depth:][:1])
    return sorted(paths)


def is_kept(path: Path) -> bool:
    """Whether it exists, here or on the Hub."""
    return path.exists() or is_in_bucket(path)


def modified_at(path: Path) -> float:
    mirror = None if path.exists() else mirror_of(path)
    return mirror.modified(path) if mirror and is_in_bucket(path) else path.stat().st_mtime


def remove(path: Path) -> None:
    """Here, and on the Hub."""
    path.unlink(missing_ok=True)
    if uploader := uploader_of(path):
        uploader.mirror.discard(path)
        uploader.wake()


def remove_if_same(copy: Path, original: Path) -> bool:
    """Deletes a file or a folder if the original has every byte of it."""
    with suppress(OSError):
        files = [path for path in (copy, *copy.rglob("*")) if path.is_file()]
        if all(filecmp.cmp(path, original / path.relative_to(copy), shallow=False) for path in files):
            if copy.is_dir():
                shutil.rmtree(copy)
            else:
                copy.unlink()
            return True
    return False


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Gives a name to write under. The file takes the place of `path` only once it is whole."""
    partial = partial_of(path)
    _make_folder(path.parent)
    try:
        yield partial
        partial.replace(path)
        _send(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Gives a folder to fill, whose files go to `path` only once all are whole. What a user put there stays."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    shutil.rmtree(partial, ignore_errors=True)
    _make_folder(partial)
    try:
        yield partial
        if not path.exists():
            partial.rename(path)
        for file in [each for each in partial.rglob("*") if each.is_file()]:
            _make_folder((target := path / file.relative_to(partial)).parent)
            make_way(target, file)
            file.replace(target)
        _send(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def make_way(path: Path, new: Path) -> None:
    """Sets `path` aside if it has anything that `new` lacks. A copy that Drive has cut short has not."""
    if path.exists():
        with new.open("rb") as file:
            is_a_copy = all(chunk == file.read(len(chunk)) for chunk in read_chunks(path))
        if not is_a_copy:
            set_aside(path)


def set_aside(path: Path) -> Path:
    """Frees a name without losing the file that has it, which may be the user's."""
    names = (f"{path.name}.before{f'-{number}' if number > 1 else ''}" for number in count(1))
    aside = path.rename(next(aside for name in names if not is_kept(aside := path.with_name(name))))
    remove(path)
    return aside


def _send(path: Path) -> None:
    if uploader := uploader_of(path):
        uploader.wake()


def _make_folder(path: Path) -> None:
    # It would be made on the local disk, where it would block the mount.
    if drive.is_cut_off(path):
        raise OSError(errno.ENOTCONN, "Drive is not connected")
    path.mkdir(parents=True, exist_ok=True)


def _checksum(path: Path, progressed: Callable[[], None]) -> bytes:
    checksum = hashlib.sha256()
    for chunk in read_chunks(path):
        checksum.update(chunk)
        progressed()
    return checksum.digest()
