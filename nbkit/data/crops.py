"""Picks an image's bucket and crop. Sizes are (width, height)."""

import math
from dataclasses import dataclass, replace
from random import Random

import numpy as np
from PIL import Image, ImageOps

Size = tuple[int, int]

# Editing tools round a size to their grid, which changes its shape by about this much.
MOST_STRETCH = 1.03
# An image that is more times as long as it is wide, or as its crop, is a strip.
LONGEST_SHAPE = 16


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
    # 64 pixels is the grid that most models' buckets were trained on; small resolutions need a finer one.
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
