"""Reads an image as a viewer shows it."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from nbkit.data import colours
from nbkit.data.crops import Size

pillow_heif.register_heif_opener()

Conversion = Callable[[Image.Image], Image.Image]

# The largest phone cameras take 200 million.
MOST_PIXELS = 250_000_000
MOST_BYTES = 2**30
# ComfyUI stores its whole workflow in a PNG, as text.
MOST_TEXT_BYTES = 2**26

# Refused, because Pillow would read the embedded thumbnail of some of them as the photo.
RAW_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"}
# A file with one of these is reported if it cannot be read. Any other is read only if it proves to be an image.
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"}
SUFFIXES |= {".heic", ".heif", ".hif", ".jp2", ".jxl", ".psd", ".svg", *RAW_SUFFIXES}
# Pillow's other formats are left out: some have no signature, and EPS runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "JPEG2000", "PSD")


class NotAnImageError(ValueError):
    """The file does not start like any supported image format."""

    def __str__(self) -> str:
        return "it is empty, damaged or in an unknown format; copy it again, or save it as JPEG or PNG"


def starts_as_image(file: IO[bytes]) -> bool:
    """Reads only the signature, so that a video among the photos costs nothing."""
    Image.init()
    start = file.read(16)
    return any(accepts(start) for name in _FORMATS if name in Image.OPEN and (accepts := Image.OPEN[name][1]))


def read_image(
    file: IO[bytes], at_least: int | None = None, convert: Conversion | None = None
) -> tuple[Image.Image, Size]:
    """The upright sRGB picture and its full size, or a ValueError that says why there is none, and what to do.

    With `at_least`, a JPEG may be decoded at a smaller size, down to that side, which is several times faster.
    `convert` takes the place of the conversion to sRGB on white.
    """
    image, size, code_points = decode(file, at_least, convert)
    return (colours.to_srgb(image, code_points) if code_points and convert in (None, as_rgba) else image), size


def decode(
    file: IO[bytes], at_least: int | None = None, convert: Conversion | None = None
) -> tuple[Image.Image, Size, colours.CodePoints | None]:
    """As `read_image`, but any code points are returned, and not yet applied."""
    try:
        header = file.read(colours.HEADER_BYTES)
        file.seek(0)
        with _opened(file) as stored:
            width, height = stored.size
            if width * height > MOST_PIXELS:
                raise Image.DecompressionBombError
            is_draft = at_least and stored.format in ("JPEG", "MPO") and stored.draft(None, (at_least, at_least))
            stored.load()
            orientation, code_points = _orientation(stored), colours.code_points_of(stored, header)
            image = (convert or _as_srgb)(stored)
    except UnidentifiedImageError:
        raise NotAnImageError from None
    except Image.DecompressionBombError:
        limit = MOST_PIXELS // 10**6
        raise ValueError(f"it has {width} x {height} pixels, and the limit is {limit} million; scale it down") from None
    except Exception as error:  # Each decoder has its own exceptions for a damaged file.
        raise ValueError(
            f"it is cut short or damaged ({str(error).strip() or type(error).__name__}); "
            "copy or upload it again from the original, or remove it"
        ) from None
    # A stale profile would be applied again by whatever saves the picture, and Pillow fails on some cameras' EXIF.
    image.info = {}
    if orientation != 1:
        image.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(image, in_place=True)
    # From 5 on, an orientation swaps width and height.
    size = ((height, width) if orientation >= 5 else (width, height)) if is_draft else image.size
    return image, size, code_points


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[Image.Image]:
    """Opens the image without Pillow's pixel limit, which phone photos can exceed, and with room for a PNG's text."""
    limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = None, MOST_TEXT_BYTES
    try:
        Image.init()
        with Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            yield image
    finally:
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = limits


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # Viewers ignore metadata that they cannot parse.
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        return int(orientation) if orientation is not None and orientation in range(1, 9) else 1
    return 1


def _as_srgb(stored: Image.Image) -> Image.Image:
    return on_white(_with_any_alpha(stored))


def as_rgba(stored: Image.Image) -> Image.Image:
    """What is wholly transparent becomes black, as in any resize. It may still hold a background that was removed."""
    return _with_any_alpha(stored).convert("RGBA").convert("RGBa").convert("RGBA")


def on_white(image: Image.Image) -> Image.Image:
    if image.mode != "RGBA":
        return image
    return Image.composite(image.convert("RGB"), Image.new("RGB", image.size, "white"), image.getchannel("A"))


def _with_any_alpha(stored: Image.Image) -> Image.Image:
    """In sRGB."""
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
    if alpha:
        image.putalpha(alpha)
    return image


def as_mask(stored: Image.Image) -> Image.Image:
    """The brightest channel, since sd-scripts reads only the red one. What is transparent is black."""
    image = _in_eight_bits(stored).convert("RGBA")
    return ImageChops.multiply(image.convert("RGB").convert("HSV").getchannel("V"), image.getchannel("A"))


def alpha_of(stored: Image.Image) -> Image.Image:
    return _in_eight_bits(stored).convert("RGBA").getchannel("A")


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit, 32-bit and float greyscale to 8 bits. Pillow's own conversion would clip it."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if image.mode == "F":
        white = 1 if values.max() < 16 else 255
    elif image.mode == "I" and values.max() > 2**16 - 1:
        white = 2**31 - 1
    else:
        white = 2**16 - 1
    grey = Image.fromarray((values * np.float32(255 / white)).clip(0, 255).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey
