"""From an image's file to an example, which keeps its size and digests and none of its pixels."""

import hashlib
from collections.abc import Hashable

from PIL import Image

from nbkit.data import images
from nbkit.data.crops import Size
from nbkit.data.dataset import Example
from nbkit.data.files import READ_ERRORS, File
from nbkit.errors import Error

_SCANNED_SIDE = 256
# By each file's version, so that the preview, the captioner and the trainer do not each decode every image.
_scanned: dict[Hashable, tuple[Size, str, str]] = {}


def example_of(file: File, where: str) -> Example:
    """One with no caption yet, or a ValueError that says why the file cannot be used."""

    def load(at_least: int | None) -> Image.Image:
        try:
            return _read(file, at_least)[0]
        except ValueError as error:
            raise Error(
                f"{file.name} was there a moment ago, in {where}, but now {error}. Run the cell again."
            ) from None

    facts = _scanned.get(file.version) or _scan(file)
    if file.version is not None:
        _scanned[file.version] = facts
    return Example(file.name, None, *facts, load, has_own_caption=False)


def _scan(file: File) -> tuple[Size, str, str]:
    if file.suffix in images.RAW_SUFFIXES:
        raise ValueError("it is a camera's raw file; export it as JPEG")
    image, size = _read(file, _SCANNED_SIDE)
    try:
        with file.open() as content:
            checksum = hashlib.file_digest(content, "sha256")
    except READ_ERRORS as error:
        raise ValueError(f"it cannot be read ({error})") from None
    picture = hashlib.sha256(repr(size).encode() + image.reduce(max(1, min(image.size) // _SCANNED_SIDE)).tobytes())
    return size, checksum.hexdigest(), picture.hexdigest()


def _read(file: File, at_least: int | None) -> tuple[Image.Image, Size]:
    if file.size > images.MOST_BYTES:
        fault = ValueError if file.suffix in images.SUFFIXES else images.NotAnImageError
        raise fault(f"it has {file.size / 2**30:.1f} GiB, and the limit is {images.MOST_BYTES // 2**30}")
    try:
        with file.open() as content:
            return images.read_image(content, at_least)
    except READ_ERRORS as error:
        raise ValueError(f"it cannot be read ({getattr(error, 'strerror', None) or error})") from None
