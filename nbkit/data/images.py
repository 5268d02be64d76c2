"""Reading an image file as a viewer shows it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

# Some of these Pillow cannot open. They are listed so that they are reported, not passed over.
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic", ".heif"}
# Pillow would take the small preview in some of these for the photo.
_RAW = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"}
SUFFIXES |= _RAW


def read_image(path: Path) -> Image.Image:
    """The upright RGB picture, or a ValueError that says why there is none."""
    if path.suffix.lower() in _RAW:
        raise ValueError("it is a camera's raw file; export it as JPEG")
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except UnidentifiedImageError:
        raise ValueError("it is empty, damaged or in an unknown format; save it as JPEG or PNG") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"it cannot be read ({error})") from None
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips 16 bits to 8 instead of scaling them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
