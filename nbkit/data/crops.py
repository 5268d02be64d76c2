"""The geometry of a training image: its bucket, its scale and its crop. Sizes are (width, height)."""

import math
from dataclasses import dataclass
from random import Random

from PIL import Image, ImageOps

Size = tuple[int, int]


@dataclass(frozen=True)
class Crop:
    """Scale the image to `resized`, mirror it if `flipped`, then cut `size` out at (`left`, `top`)."""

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
