"""The files of a folder or of a zip, without system files. A zip is read in place, so nothing is ever unpacked."""

import io
import os
import posixpath
import re
import struct
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from nbkit.config.toml import RUN_SETTINGS
from nbkit.data import images
from nbkit.errors import Error
from nbkit.storage.inputs import FOUND_MASKS, RUN_CAPTIONS
from nbkit.storage.run import CLASS_IMAGES

MOST_ZIP_ENTRIES = 200_000
MOST_ZIP_BYTES = 64 * 2**30
READ_ERRORS = (OSError, EOFError, zipfile.BadZipFile, zlib.error)
# In the order of preference.
CAPTION_SUFFIXES = (".txt", ".caption", ".cap", ".tags")
# kohya's folder names, such as "10_sks toy". A year, or a number such as 01, is not a repeat count.
REPEAT_FOLDER = re.compile(r"([1-9]\d{0,2})_(.+)")

# Those in which Windows writes a zip's names, outside the United States.
_CODE_PAGES = ("gbk", "cp932", "cp950", "cp949", "cp866", "cp850", "cp852", "cp857", "cp737", "cp862", "cp874")
_UNICODE_PATH, _UTF8_FLAG = 0x7075, 0x800
_SYSTEM_FILES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_SYSTEM_FILES |= {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
_RUN_FILES = {CLASS_IMAGES, RUN_CAPTIONS, "checkpoints", "snapshots", "receipts", "cache", "exports", "logs", "trials"}
_RUN_FILES |= {FOUND_MASKS}


@dataclass(frozen=True)
class File:
    # Its path within its source, with forward slashes and composed accents.
    name: str
    size: int
    open: Callable[[], Any]
    # A cache key that changes with the content, or None if there is none.
    version: Hashable | None = None
    path: Path | None = None
    # Its path as it is stored, if that is in a code page that nothing names. `name` is then a guess.
    stored_name: bytes | None = None

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1].lower()

    @property
    def folded_stem(self) -> str:
        """Its path without the suffix or letter case, which a caption and a partner share with their image."""
        return stem_of(self.name).casefold()

    @property
    def is_image(self) -> bool:
        """By its name. A file of another name may still prove to be one."""
        return self.suffix in images.SUFFIXES

    @property
    def is_caption(self) -> bool:
        return self.suffix in CAPTION_SUFFIXES

    @property
    def other_names(self) -> set[str]:
        """What `name` would be in the other code pages, whole or below the folder of a table."""
        parts, stored = self.name.split("/"), self.stored_name
        paths = [plain_name(stored.decode(page, "replace")).split("/") for page in _CODE_PAGES] if stored else []
        return {"/".join(parts[:-depth] + path[-depth:]) for path in paths for depth in {1, 2, len(parts)}}

    @contextmanager
    def reading(self) -> Iterator[IO[bytes]]:
        """Raises a ValueError with the cause and the remedy if it cannot be read."""
        try:
            with self.open() as file:
                yield file
        except FileNotFoundError:
            raise ValueError("it is gone, or is a broken link; put it back, or reconnect Drive") from None
        except OSError as error:
            raise ValueError(
                f"it cannot be read ({error.strerror or error}); make it readable, or reconnect Drive"
            ) from None
        except READ_ERRORS as error:
            raise ValueError(f"its zip is damaged or has changed ({error}); make or upload the zip again") from None

    def read(self, most: int) -> bytes:
        """Raises ValueError if it is larger than `most` bytes, or cannot be read."""
        content = io.BytesIO()
        if self.size <= most:
            # It may have grown since it was listed.
            with self.reading() as file:
                while content.tell() <= most and content.write(file.read(2**20)):
                    pass
        if max(self.size, content.tell()) > most:
            raise ValueError(f"it is larger than the limit of {most // 2**20:,} MiB; make it smaller")
        return content.getvalue()


def plain_name(path: str) -> str:
    """Normalizes slashes and accents, so that Windows and macOS spellings of a path compare equal."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")))


def loose_name(name: str) -> str:
    """Without the differences of letter case, and of no-break spaces from plain ones."""
    return re.sub(r"\s", " ", name).casefold()


def in_order(name: str) -> list[str]:
    """A key by which 2.png comes before 10.png."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def stem_of(name: str) -> str:
    return posixpath.splitext(name)[0]


def files_in(path: Path) -> tuple[str, list[File]] | None:
    """The name of the top folder and the files within it, or None if this is neither a folder nor a zip."""
    if path.is_dir():
        return path.name, folder_files(path)
    return zip_files(path) if path.is_file() and path.suffix.lower() == ".zip" else None


def folder_files(folder: Path) -> list[File]:
    files = []
    for path in _walk(folder):
        # Python turns a name that is not UTF-8 into surrogates, which cannot be printed.
        stored = os.fsencode(path.relative_to(folder).as_posix())
        name = plain_name(stored.decode() if _is_utf8(stored) else _in_code_page(stored, "cp1252"))
        size, version = 0, None
        with suppress(OSError):
            status = path.stat()
            size, version = status.st_size, (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        # A broken link is kept so that it gets reported. A pipe is dropped, because opening it would block.
        if version is None or path.is_file():
            files.append(
                File(name, size, partial(path.open, "rb"), version, path, None if _is_utf8(stored) else stored)
            )
    return sorted(files, key=lambda file: file.name)


def zip_files(path: Path) -> tuple[str, list[File]]:
    """The one top folder that holds everything, if there is one, and the files within it."""
    archive = _open_zip(path)
    stored = {entry: _stored_name(entry) for entry in archive.infolist()}
    # macOS writes UTF-8 without the flag that says so. A short name in a code page can pass for UTF-8 by chance.
    is_unicode = all(_is_utf8(name) for name in stored.values() if isinstance(name, bytes))
    entries, guessed = {}, {}
    for entry, name in stored.items():
        if isinstance(name, bytes) and not (is_unicode or name.isascii()):
            guessed[entry], name = name, _in_code_page(name, "cp437")
        name = name.decode() if isinstance(name, bytes) else name
        if not name.endswith(("/", "\\")):
            entries[plain_name("/" + name).lstrip("/")] = entry
    entries = {name: entry for name, entry in entries.items() if not any(map(_is_system_file, name.split("/")))}
    if any(entry.flag_bits & 1 for entry in entries.values()):
        raise Error(f"{path} has a password. Zip the images again without one.")
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries.values()):
        raise Error(f"{path} is compressed with a method other than Deflate. Unpack it, and give the folder.")
    tops = {name.partition("/")[0] if "/" in name else "" for name in entries}
    top = tops.pop() if len(tops) == 1 else ""
    return top, [
        File(
            name.removeprefix(f"{top}/"),
            entry.file_size,
            partial(archive.open, entry),
            (path, name, entry.file_size, entry.CRC),
            stored_name=guessed.get(entry),
        )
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


def _stored_name(entry: zipfile.ZipInfo) -> str | bytes:
    """Text if the zip says that it is Unicode, by a flag or in Info-ZIP's extra field."""
    if entry.flag_bits & _UTF8_FLAG:
        return entry.filename
    stored, start = entry.orig_filename.encode("cp437"), 0
    while start + 4 <= len(entry.extra):
        kind, size = struct.unpack_from("<HH", entry.extra, start)
        field, start = entry.extra[start + 4 : start + 4 + size], start + 4 + size
        if kind == _UNICODE_PATH and field[5:] and field[:5] == struct.pack("<BI", 1, zlib.crc32(stored)):
            return field[5:].decode(errors="replace")
    return stored


def _is_utf8(name: bytes) -> bool:
    return name.decode(errors="ignore").encode() == name


def _in_code_page(name: bytes, code_page: str) -> str:
    """Different names stay different. In Shift JIS and GBK, a character's second byte may be that of a backslash."""
    text = re.sub(r"(?<=[^\x00-\x7f])\\", "\uff3c", name.decode(code_page, "surrogateescape"))
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:X}", text)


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
