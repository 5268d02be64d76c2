"""The files of a folder or of a zip, without system files. A zip is read in place, so nothing is ever unpacked."""

import os
import posixpath
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nbkit.config.toml import CLASS_IMAGES, RUN_CAPTIONS, RUN_SETTINGS
from nbkit.errors import Error

MOST_ZIP_ENTRIES = 200_000
MOST_ZIP_BYTES = 64 * 2**30
READ_ERRORS = (OSError, EOFError, zipfile.BadZipFile, zlib.error)

_SYSTEM_FILES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_SYSTEM_FILES |= {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
_RUN_FILES = {CLASS_IMAGES, RUN_CAPTIONS, "checkpoints", "snapshots", "receipts", "cache", "exports", "logs", "trials"}


@dataclass(frozen=True)
class File:
    # Its path within its source, with forward slashes and composed accents.
    name: str
    size: int
    open: Callable[[], Any]
    # A cache key that changes with the content, or None if there is none.
    version: Hashable | None = None
    path: Path | None = None

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1].lower()

    def read(self, most: int) -> bytes:
        """Raises ValueError if it is larger than `most` bytes, or cannot be read."""
        if self.size > most:
            raise ValueError(f"it is larger than {most // 2**20} MiB")
        try:
            with self.open() as file:
                return file.read(most)
        except READ_ERRORS as error:
            raise ValueError(getattr(error, "strerror", None) or str(error)) from None


def plain_name(path: str) -> str:
    """Normalizes slashes and accents, so that Windows and macOS spellings of a path compare equal."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")))


def stem_of(name: str) -> str:
    return posixpath.splitext(name)[0]


def folder_files(folder: Path) -> list[File]:
    files = []
    for path in _walk(folder):
        name = _name_in_folder(path.relative_to(folder))
        size, version = 0, None
        with suppress(OSError):
            status = path.stat()
            size, version = status.st_size, (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        # A broken link is kept so that it gets reported. A pipe is dropped, because opening it would block.
        if version is None or path.is_file():
            files.append(File(name, size, partial(path.open, "rb"), version, path))
    return sorted(files, key=lambda file: file.name)


def zip_files(path: Path) -> tuple[str, list[File]]:
    """The one top folder that holds everything, if there is one, and the files within it."""
    archive = _open_zip(path)
    entries = {_name_in_zip(entry): entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))}
    entries = {name: entry for name, entry in entries.items() if not any(map(_is_system_file, name.split("/")))}
    if any(entry.flag_bits & 1 for entry in entries.values()):
        raise Error(f"{path} has a password. Zip the images again without one.")
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries.values()):
        raise Error(f"{path} is compressed with a method other than Deflate. Unpack it, and give the folder.")
    tops = {name.partition("/")[0] if "/" in name else "" for name in entries}
    top = tops.pop() if len(tops) == 1 else ""
    return top, [
        File(name.removeprefix(f"{top}/"), entry.file_size, partial(archive.open, entry), (path, name, entry.CRC))
        for name, entry in sorted(entries.items())
    ]


def _open_zip(path: Path) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, UnicodeError, NotImplementedError):
        raise Error(f"{path} is not a whole zip. Upload it again, and let the upload finish.") from None
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Make it readable, or reconnect Drive.") from None
    # zipfile never reads more than an entry's declared size, so false sizes cannot get around these limits.
    entries, size = len(archive.infolist()), sum(entry.file_size for entry in archive.infolist())
    if entries > MOST_ZIP_ENTRIES or size > MOST_ZIP_BYTES:
        raise Error(
            f"{path} has {entries:,} entries and unpacks to {size / 2**30:,.1f} GiB. The limits are "
            f"{MOST_ZIP_ENTRIES:,} and {MOST_ZIP_BYTES // 2**30} GiB. Unpack it, and give the folder."
        )
    return archive


def _name_in_zip(entry: zipfile.ZipInfo) -> str:
    name = entry.filename
    # macOS writes UTF-8 without the flag that says so.
    if not entry.flag_bits & 0x800:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return plain_name("/" + name).lstrip("/")


def _name_in_folder(path: Path) -> str:
    # Python turns a name that is not UTF-8 into surrogates, which cannot be printed.
    name = os.fsencode(path.as_posix())
    try:
        return plain_name(name.decode())
    except UnicodeDecodeError:
        return plain_name(name.decode("cp1252", "replace"))


def _is_system_file(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_FILES


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise Error(f"Cannot list {error.filename}: {error.strerror}. Make it readable, or reconnect Drive.")

    seen = set()
    for location, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        parent = Path(location)
        if (target := parent.resolve()) in seen:  # a symlink to a folder that was already read
            folders.clear()
            continue
        seen.add(target)
        # If a run folder is inside the data, its generated images must not be trained on.
        own = _RUN_FILES if RUN_SETTINGS in files else set()
        if parent.name == "samples" and (parent.parent / RUN_SETTINGS).exists():
            own = {name for name in files if name.startswith("step-")}
        folders[:] = sorted(name for name in folders if not (_is_system_file(name) or name in own))
        yield from (parent / name for name in files if not (_is_system_file(name) or name in own))
