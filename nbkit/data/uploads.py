"""Checks what is uploaded, and stores it."""

import hashlib
import posixpath
import re
import secrets
import unicodedata
from collections.abc import Iterable
from functools import cache, partial
from itertools import count
from pathlib import Path

from nbkit.data import images, tables
from nbkit.data.dataset import example_of
from nbkit.data.files import CAPTION_SUFFIXES, READ_ERRORS, File, zip_files
from nbkit.errors import Error
from nbkit.storage.files import listed, next_chunks, read_chunks, replacing_folder, write_chunks, writing
from nbkit.storage.inputs import ID_LENGTH, UPLOADS

# Of a file's name. With a number and the marks of a partial file, it must stay within 255.
MOST_NAME_BYTES = 200


def is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def is_caption_file(name: str) -> bool:
    return Path(name).suffix.lower() in CAPTION_SUFFIXES or posixpath.basename(name).lower() in tables.NAMES


def check_upload(name: str, content: Path) -> dict[str, str]:
    """Raises if the file cannot be used. Returns the names of the photos that it brings, by their digests."""
    try:
        if is_zip(name):
            return _check_zip(name, content)
        if is_caption_file(name):
            return {}
        return {example_of(as_file(name, content), "the upload").content_digest: _plain(name)}
    except ValueError as error:
        if isinstance(error, images.NotAnImageError) and Path(name).suffix.lower() not in images.SUFFIXES:
            raise Error(f"{name} was not kept: it is not a photo, a zip, a .txt caption or a metadata.csv.") from None
        raise Error(f"{name} was not kept: {error}.") from None


def _check_zip(name: str, content: Path) -> dict[str, str]:
    try:
        top, files = zip_files(content)
        digests = [file_digest(file) for file in files]  # zipfile verifies an entry when it reaches the end
    except Error as error:
        raise Error(str(error).replace(str(content), name)) from None
    except READ_ERRORS:
        raise ValueError("it is a damaged zip; make it again") from None
    photos = {
        digest: posixpath.join(Path(_plain(name)).stem, top, file.name)
        for digest, file in zip(digests, files, strict=True)
        if file.is_image
    }
    if not photos and not any(is_caption_file(file.name) for file in files):
        raise ValueError("it holds no photo and no caption")
    return photos


def store(runs: Path, name: str, content: Path) -> Path:
    """Keeps a file in a folder named for its bytes, so that no other can replace it, and the same one is kept once."""
    with writing(runs / UPLOADS):
        digest = file_digest(as_file(name, content))
        folder, name = runs / UPLOADS / digest[:ID_LENGTH], _plain(name)
        # Drive may have left an earlier copy empty.
        earlier = (
            path for path in listed(folder) if path.is_file() and path.suffix.lower() == Path(name).suffix.lower()
        )
        if path := next((path for path in earlier if file_digest(as_file(name, path)) == digest), None):
            return path
        write_chunks(folder / name, read_chunks(content))
    return folder / name


def new_album(runs: Path) -> Path:
    """A folder for photos that come one by one."""
    return runs / UPLOADS / secrets.token_hex(ID_LENGTH // 2) / "photos"


def add_to_album(album: Path, name: str, content: Path) -> str:
    """Returns the name that the photo got. Phones give different photos the same name, so a second one is numbered."""
    plain = Path(_plain(name))
    names = (f"{plain.stem} ({number}){plain.suffix}" if number > 1 else plain.name for number in count(1))
    with writing(album):
        # By stem, since a.jpg and a.png would share a.txt.
        taken = {path.stem.casefold() for path in listed(album)}
        kept_as = next(each for each in names if Path(each).stem.casefold() not in taken)
        write_chunks(album / kept_as, read_chunks(content))
    return kept_as


def is_among(uploads: Iterable[Path], name: str, content: Path) -> bool:
    """Whether a photo is in one of these albums, or a zip holds the same files as one of these uploads."""
    try:
        if is_zip(name):
            # A folder may have been unpacked from the zip that lies beside it.
            tops = {top for path in uploads if path.exists() for top in path.parents if top.parent.name == UPLOADS}
            return any(_hold_the_same(path, content) for top in tops for path in listed(top) if is_zip(path.name))
        file = as_file(name, content)
        alike = (path for album in uploads for path in listed(album) if _size_of(path) == file.size)
        return any(file_digest(as_file(name, path)) == file_digest(file) for path in alike)
    except (Error, *READ_ERRORS):  # then the earlier copy is of no use
        return False


def unpacked(runs: Path, archive: Path) -> Path:
    """For a config that names the folders within a zip."""
    top, files = zip_files(kept := store(runs, archive.name, archive))
    if not (folder := kept.parent / _plain(top or kept.stem)).is_dir():
        with writing(folder), replacing_folder(folder) as filling:
            for file in files:
                with file.open() as entry:
                    write_chunks(filling / file.name, next_chunks(entry, file.size))
    return folder


@cache
def _size_of(upload: Path) -> int:
    """It never changes, and each photo of an upload asks for that of all before it."""
    return upload.stat().st_size


def _hold_the_same(*archives: Path) -> bool:
    """Their content is read only if their names and sizes agree."""
    one, other = ({posixpath.join(top, file.name): file for file in files} for top, files in map(zip_files, archives))
    is_alike = one.keys() == other.keys() and all(file.size == other[name].size for name, file in one.items())
    return is_alike and all(file_digest(file) == file_digest(other[name]) for name, file in one.items())


def file_digest(file: File) -> str:
    with file.open() as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _plain(name: str) -> str:
    """Whatever the browser sends is a file's name, and never a path."""
    plain = re.sub(r"[\x00-\x1f/\\\ud800-\udfff]", "_", unicodedata.normalize("NFC", name)).lstrip(".~ ") or "_"
    stem, suffix = posixpath.splitext(plain)
    return stem.encode()[:MOST_NAME_BYTES].decode(errors="ignore") + suffix


def as_file(name: str, content: Path) -> File:
    return File(_plain(name), content.stat().st_size, partial(content.open, "rb"))
