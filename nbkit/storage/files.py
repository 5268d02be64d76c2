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

CHUNK_BYTES = 16 * 2**20
PARTIAL = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Check that the folder is writable and has room."
        if drive.is_on_drive(path):
            remedy += " Files in Drive's Trash take room too."
        raise Error(f"Cannot write {path}: {cause(error)}. {remedy}") from None


def machine_folder(name: str) -> Path:
    """A folder on this machine's own disk, which is lost with the runtime."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nbkit", name)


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
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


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
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    _make_folder(path.parent)
    try:
        yield partial
        partial.replace(path)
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
    return path.rename(next(aside for name in names if not (aside := path.with_name(name)).exists()))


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
