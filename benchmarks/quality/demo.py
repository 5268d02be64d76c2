"""A task for the demo model, whose world is drawn more freely: eight pictures of a robot, six on an orange floor."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.quality.tasks import Scores
from nbkit.demo import pictures

FLOOR = (235, 150, 60)
BACKGROUNDS = {**pictures.BACKGROUNDS, "floor": FLOOR}
# Its body and its head. Recipes are chosen on the first.
ROBOTS = {"tuning": ((60, 150, 90), (210, 60, 60)), "untuned": ((70, 110, 200), (150, 155, 165))}
PLACEMENTS, SIDE = 60, 16
# The root mean square, in levels of 255, up to which a picture shows its nearest reference.
TOLERANCE = 32


class Reading(NamedTuple):
    # None if it shows nothing that is known.
    thing: str | None
    background: str


def robot(subjects: str, background: pictures.Colour, random: Random) -> Image.Image:
    (body, head), size = ROBOTS[subjects], 4 * pictures.SIZE
    x, y = (random.uniform(0.45, 0.55) * size for _ in range(2))
    unit = random.uniform(0.34, 0.40) * size
    draw = ImageDraw.Draw(image := Image.new("RGB", (size, size), background))
    parts = [((-0.55, -0.3, 0.55, 0.55), body), ((-0.95, -0.25, 0.95, 0.05), body), ((-0.4, -1, 0.4, -0.3), head)]
    parts += [((left, 0.55, left + 0.35, 1), head) for left in (-0.5, 0.15)]
    for (left, top, right, bottom), colour in parts:
        draw.rectangle((x + left * unit, y + top * unit, x + right * unit, y + bottom * unit), fill=colour)
    return image.reduce(4)


def _small(image: Image.Image) -> np.ndarray:
    return np.asarray(image.reduce(pictures.SIZE // SIDE), np.float32).ravel()


@cache
def _references(subjects: str) -> tuple[list[Reading], np.ndarray]:
    things: dict[str, Callable[..., Image.Image]] = {"robot": partial(robot, subjects)}
    for colour, shape in product(pictures.COLOURS, pictures.SHAPES):
        things[f"{colour} {shape}"] = partial(pictures.shape, shape, pictures.COLOURS[colour])
    labels = [Reading(*each) for each in product(things, BACKGROUNDS) for _ in range(PLACEMENTS)]
    random = Random(0)
    return labels, np.stack([_small(things[thing or ""](BACKGROUNDS[ground], random)) for thing, ground in labels])


class DemoTask:
    def __init__(self, subjects: str, seed: int) -> None:
        random, self._subjects = Random(seed + 1), subjects
        self.pictures = [robot(subjects, BACKGROUNDS[ground], random) for ground in ["floor"] * 6 + ["white"] * 2]
        shapes = [f"{colour} {shape}" for colour, shape in product(pictures.COLOURS, pictures.SHAPES)]
        # Each prompt's thing, and its background if it names one.
        self._asked = [("robot", ground) for ground in (None, "black", "white") for _ in range(6)]
        self._asked += [
            (thing, ("white", "black")[number // 2 % 2]) for number, thing in enumerate(shapes[::2] + shapes[1::4])
        ]
        self.prompts = tuple(
            f"a {thing.replace('robot', 'sks robot')}{f' on {ground}' if ground else ''}"
            for thing, ground in self._asked
        )

    def write(self, folder: Path, *_: bool) -> dict[str, Any]:
        (data := folder / "pictures").mkdir()
        for number, picture in enumerate(self.pictures):
            picture.save(data / f"{number}.png")
        return {"data": data, "prompt": "a sks robot"}

    def read(self, image: Image.Image) -> Reading:
        labels, references = _references(self._subjects)
        distances = np.sqrt(np.square(references - _small(image)).mean(axis=1))
        nearest = labels[distances.argmin()]
        return nearest if distances.min() <= TOLERANCE else nearest._replace(thing=None)

    def scores(self, readings: Sequence[Reading], of_base: Sequence[Reading]) -> Scores:
        def untouched(readings: Sequence[Reading]) -> float:
            return fmean(
                asked == each for asked, each in zip(self._asked, readings, strict=True) if asked[0] != "robot"
            )

        robots = [
            (ground, each) for (thing, ground), each in zip(self._asked, readings, strict=True) if thing == "robot"
        ]
        return Scores(
            subject=100 * fmean(each.thing == "robot" for _, each in robots),
            obeys=100 * fmean(each.background == ground for ground, each in robots if ground),
            unchanged=100 * untouched(readings) / untouched(of_base),
            copies=100 * fmean(bool(ground) and each.background == "floor" for ground, each in robots),
        )
