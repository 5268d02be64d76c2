"""Reads an image as a viewer shows it, and picks its bucket and crop. Sizes are (width, height)."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from random import Random
from typing import IO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

pillow_heif.register_heif_opener()

Size = tuple[int, int]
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

# What undoes each EXIF orientation. From 5 on, width and height are swapped.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class NotAnImageError(ValueError):
    """The file does not start like any supported image format."""


def read_image(
    file: IO[bytes], at_least: int | None = None, convert: Conversion | None = None
) -> tuple[Image.Image, Size]:
    """The upright sRGB picture and its full size, or a ValueError that says why there is none.

    With `at_least`, a JPEG may be decoded at a smaller size, down to that side, which is several times faster.
    `convert` takes the place of the conversion to sRGB.
    """
    try:
        with _opened(file) as stored:
            width, height = stored.size
            if width * height > MOST_PIXELS:
                raise ValueError(f"it has {width} x {height} pixels, and the limit is {MOST_PIXELS // 10**6} million")
            is_draft = at_least and stored.format in ("JPEG", "MPO") and stored.draft(None, (at_least, at_least))
            stored.load()
            orientation = _orientation(stored)
            image = (convert or _as_srgb)(stored)
    except UnidentifiedImageError:
        raise NotAnImageError("it is empty, damaged or in an unknown format; save it as JPEG or PNG") from None
    except Exception as error:  # Each decoder has its own exceptions for a damaged file.
        raise ValueError(f"it cannot be read ({str(error).strip() or type(error).__name__})") from None
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    # A stale orientation or profile would be applied again by whatever saves the picture.
    image.info = {}
    if not is_draft:
        return image, image.size
    return image, ((height, width) if orientation >= 5 else (width, height))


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


@dataclass(frozen=True)
class Crop:
    """Scale the image to `resized`, mirror it if `flipped`, then cut `size` out at (`left`, `top`).

    Its repr is hashed into stored keys, so the names of the class and its fields must not change.
    """

    original: Size
    resized: Size
    size: Size
    left: int
    top: int
    flipped: bool

    def apply(self, image: Image.Image) -> Image.Image:
        image = image.resize(self.resized, Image.Resampling.LANCZOS)
        if self.flipped:
            image = ImageOps.mirror(image)
        return image.crop((self.left, self.top, self.left + self.size[0], self.top + self.size[1]))


def frame_for(original: Size, crop: str, resolution: int, size_multiple: int) -> Size:
    """The size that an image is trained at, under the setting `crop`."""
    return nearest_bucket(original, resolution, size_multiple) if crop == "bucket" else (resolution, resolution)


def nearest_bucket(original: Size, resolution: int, size_multiple: int) -> Size:
    """The size nearest in shape, up to 4:1, whose area is at most `resolution` squared."""
    # 64 pixels is the grid that SD and SDXL were trained on; small resolutions need a finer one.
    grid = max(size_multiple, min(64, 2 ** int(math.log2(resolution / 8))))
    buckets = [(resolution, resolution)]
    for short in range(math.ceil(resolution / 2 / grid) * grid, resolution, grid):
        long = resolution**2 // short // grid * grid
        if long > short:
            buckets += [(long, short), (short, long)]
    shape = original[0] / original[1]
    return min(buckets, key=lambda size: abs(math.log(size[0] / size[1] / shape)))


def crop_to(original: Size, size: Size, flipped: bool, random: Random | None = None) -> Crop:
    """Scale `original` until it just covers `size`, and cut from the middle or at random."""
    scale = max(size[0] / original[0], size[1] / original[1])
    resized = (round(original[0] * scale), round(original[1] * scale))
    spare = (resized[0] - size[0], resized[1] - size[1])
    left, top = (int(random.random() * (pixels + 1)) if random else pixels // 2 for pixels in spare)
    return Crop(original, resized, size, left, top, flipped)
