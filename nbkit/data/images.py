"""Reading an image file as a viewer shows it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from nbkit.data.crops import Size

pillow_heif.register_heif_opener()

# The largest phone cameras take 200 million.
MOST_PIXELS = 250_000_000
MOST_BYTES = 2**30

# Pillow would take the small preview in some of these for the photo.
RAW_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"}
# A file with one of these is reported if it cannot be read. Any other is read only if it proves to be an image.
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"}
SUFFIXES |= {".heic", ".heif", ".hif", ".jp2", ".jxl", ".psd", ".svg", *RAW_SUFFIXES}
# Pillow knows others, of which some have no signature and one runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "JPEG2000", "PSD")

_TURN = Image.Transpose
# What each EXIF orientation needs. From 5 on, width and height change places.
_UPRIGHT = {2: _TURN.FLIP_LEFT_RIGHT, 3: _TURN.ROTATE_180, 4: _TURN.FLIP_TOP_BOTTOM, 5: _TURN.TRANSPOSE}
_UPRIGHT |= {6: _TURN.ROTATE_270, 7: _TURN.TRANSVERSE, 8: _TURN.ROTATE_90}


class NotAnImageError(ValueError):
    """The file has no image's signature."""


def read_image(file: IO[bytes], at_least: int | None = None) -> tuple[Image.Image, Size]:
    """The upright sRGB picture and its full size, or a ValueError that says why there is none.

    With `at_least`, a JPEG may come smaller, down to that side, which is several times as fast.
    """
    try:
        with _opened(file) as stored:
            width, height = full = stored.size
            if width * height > MOST_PIXELS:
                raise ValueError(f"it has {width} x {height} pixels, and the limit is {MOST_PIXELS // 10**6} million")
            is_draft = at_least and stored.format in ("JPEG", "MPO") and stored.draft(None, (at_least, at_least))
            stored.load()
            orientation = _orientation(stored)
            image = _as_srgb(stored)
    except UnidentifiedImageError:
        raise NotAnImageError("it is empty, damaged or in an unknown format; save it as JPEG or PNG") from None
    except Exception as error:  # Each decoder has its own exceptions for a damaged file.
        raise ValueError(f"it cannot be read ({str(error).strip() or type(error).__name__})") from None
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    # A stale orientation or profile would be applied again by whatever saves the picture.
    image.info = {}
    return image, (((height, width) if orientation >= 5 else full) if is_draft else image.size)


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[Image.Image]:
    """Pillow's own limit is below what phones take."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        Image.init()
        with Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            yield image
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # Viewers pass over metadata that they cannot parse.
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        return int(orientation) if orientation is not None and orientation in _UPRIGHT else 1
    return 1


def _as_srgb(stored: Image.Image) -> Image.Image:
    image = _in_eight_bits(stored)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        alpha = image.getchannel("A")
    image = image.convert({"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB"))
    if profile := stored.info.get("icc_profile"):
        # Viewers also ignore a profile that is damaged, or for another kind of image.
        with suppress(ImageCms.PyCMSError, OSError):
            source, target = ImageCms.getOpenProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys, where it should scale them."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    white = 1 if image.mode == "F" and values.max() < 16 else 255 if image.mode == "F" else 2**16 - 1
    if image.mode == "I" and values.max() > white:
        white = 2**31 - 1
    grey = Image.fromarray((values * np.float32(255 / white)).clip(0, 255).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey
