"""Reads an image as a viewer shows it, and picks its bucket and crop. Sizes are (width, height)."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from random import Random
from typing import IO, NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from nbkit.data import colours

pillow_heif.register_heif_opener()

Size = tuple[int, int]
Conversion = Callable[[Image.Image], Image.Image]

# The largest phone cameras take 200 million.
MOST_PIXELS = 250_000_000
MOST_BYTES = 2**30
# ComfyUI stores its whole workflow in a PNG, as text.
MOST_TEXT_BYTES = 2**26
# Editing tools round a size to their grid, which changes its shape by about this much.
MOST_STRETCH = 1.03
# An image that is more times as long as it is wide, or as its crop, is a strip.
LONGEST_SHAPE = 16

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

    def __str__(self) -> str:
        return "it is empty, damaged or in an unknown format; copy it again, or save it as JPEG or PNG"


class Decoded(NamedTuple):
    # Upright.
    image: Image.Image
    # Its full size.
    size: Size
    # What is left to do to make it sRGB.
    code_points: colours.CodePoints | None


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
    `convert` takes the place of the conversion to sRGB.
    """
    image, size, code_points = decode(file, at_least, convert)
    return (colours.to_srgb(image, code_points) if code_points and not convert else image), size


def decode(file: IO[bytes], at_least: int | None = None, convert: Conversion | None = None) -> Decoded:
    """As `read_image`, but with any code points not yet applied."""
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
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    # A stale orientation or profile would be applied again by whatever saves the picture.
    image.info = {}
    size = ((height, width) if orientation >= 5 else (width, height)) if is_draft else image.size
    return Decoded(image, size, code_points)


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

    def for_partner(self, original: Size) -> "Crop":
        """The crop of an image that goes with this one. Another shape is scaled to cover `size`, and cut likewise."""
        if have_one_shape(original, self.original):
            return self
        middle = crop_to(original, self.size, self.flipped)
        left, top = (
            round(start * (other - side) / (own - side)) if own > side else (other - side) // 2
            for start, own, other, side in zip(
                (self.left, self.top), self.resized, middle.resized, self.size, strict=True
            )
        )
        return replace(middle, left=left, top=top)

    def apply(self, image: Image.Image) -> Image.Image:
        """Takes the image at any scale, or its partner."""
        crop = self.for_partner(image.size)
        if math.prod(crop.resized) > max(LONGEST_SHAPE * math.prod(crop.size), math.prod(image.size)):
            return crop._cut_first(image)
        image = image.resize(crop.resized, Image.Resampling.LANCZOS)
        if crop.flipped:
            image = ImageOps.mirror(image)
        return image.crop((crop.left, crop.top, crop.left + crop.size[0], crop.top + crop.size[1]))

    def _cut_first(self, image: Image.Image) -> Image.Image:
        """A whole strip could take gigabytes once enlarged. This rounds a little differently, so photos avoid it."""
        corner = np.array([self.resized[0] - self.left - self.size[0] if self.flipped else self.left, self.top])
        start, end = (point * image.size / self.resized for point in (corner, corner + self.size))
        # Pillow holds a box in single precision, so it must be near the origin. The filter reaches three pixels out.
        first, last = np.maximum(np.floor(start) - 4, 0), np.minimum(np.ceil(end) + 4, image.size)
        part = image.crop((*first, *last))
        part = part.resize(self.size, Image.Resampling.LANCZOS, box=(*(start - first), *(end - first)))
        return ImageOps.mirror(part) if self.flipped else part


def have_one_shape(one: Size, other: Size) -> bool:
    ratio = (one[0] / one[1]) / (other[0] / other[1])
    return max(ratio, 1 / ratio) <= MOST_STRETCH


def without_ends(image: Image.Image) -> Image.Image:
    """The middle of a strip, for a model whose own processor would scale all of it. Any other image stays whole."""
    width, height = (min(side, LONGEST_SHAPE * min(image.size)) for side in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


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
