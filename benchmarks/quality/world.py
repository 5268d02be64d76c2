"""A world small enough to judge exactly: one thing on a background, drawn from a `Scene`.

A toy is made of two parts and two colours, so the word "toy" covers 600 of them, as "dog" covers many dogs. A
subject is a toy, and a style is a pattern in an ink, that pretraining never shows.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

# A cell is one latent. A thing fills a box of 4 x 4 cells, whose corner is on a grid of 2 x 2 cells.
SIZE, CELL, BOX, GRID = 32, 4, 16, 8
COLOURS = {
    "red": (220, 40, 40),
    "orange": (245, 140, 30),
    "yellow": (240, 225, 40),
    "green": (40, 180, 70),
    "blue": (40, 90, 230),
    "purple": (150, 60, 190),
}
# Of a toy's trim, and of a pattern.
INKS = {"pink": (255, 130, 190), "cyan": (30, 220, 220), "lime": (160, 250, 120), "navy": (20, 20, 140)}
BACKGROUNDS = {
    "snow": (245, 245, 245),
    "night": (20, 20, 25),
    "sand": (215, 185, 135),
    "sky": (150, 190, 245),
    "grass": (35, 95, 45),
    "brick": (120, 55, 40),
}
STONE = (128, 128, 128)
# Rows of cells: # has the thing's colour, and o its ink.
FIGURES = {"square": "#### #### #### ####", "ring": "#### #..# #..# ####", "cross": "#..# .##. .##. #..#"}
HEADS = {"horns": "o..o ####", "hat": ".oo. ####", "ears": "o..o .##.", "crown": "oooo .##.", "eyes": "#### o##o"}
FEET = {"legs": "#oo# #..#", "wheels": "#### o..o", "tail": ".##. .oo.", "belt": "oooo .##.", "skirt": ".oo. ####"}
SHAPES = ("circle", *FIGURES)
# A circle's, in pixels.
RADII = {"small": (4.0, 4.5, 5.0), "medium": (5.5, 6.0, 6.5), "large": (7.0, 7.5, 8.0)}
# The box's corner, as (column, row) on the grid.
PLACES = {"left": (0, 1), "right": (2, 1), "top": (1, 0), "bottom": (1, 2), "middle": (1, 1)}
PATTERNS = ("dots", "rows", "columns", "frame")
# Words that mean nothing. Pretraining scatters them, as rare words are scattered on the web.
RARE_WORDS = ("sks", "zwx", "ohwx", "pll", "vfx", "qrt", "bnh", "mlk")

Parts = tuple[str, str]
TOYS: list[Parts] = list(product(HEADS, FEET))


@dataclass(frozen=True)
class Subject:
    parts: Parts
    colour: str
    ink: str


# Recipes are chosen on the first set, and reported on the second.
SUBJECTS = {
    "tuning": (
        Subject(("horns", "wheels"), "red", "cyan"),
        Subject(("hat", "legs"), "blue", "pink"),
        Subject(("crown", "tail"), "yellow", "navy"),
    ),
    "untuned": (
        Subject(("ears", "legs"), "red", "lime"),
        Subject(("eyes", "skirt"), "blue", "cyan"),
        Subject(("hat", "belt"), "green", "navy"),
    ),
}
STYLES = {
    "tuning": (("dots", "pink"), ("frame", "cyan"), ("rows", "navy")),
    "untuned": (("columns", "lime"), ("dots", "cyan"), ("frame", "pink")),
}
_RESERVED = {each.parts for subjects in SUBJECTS.values() for each in subjects} | {*sum(STYLES.values(), ())}
WORDS = (
    *("a", "photo", "of", "at", "on", "in", "style", "toy"),
    *(*COLOURS, *INKS, *BACKGROUNDS, *SHAPES, *RADII, *PLACES, *HEADS, *FEET, *PATTERNS, *RARE_WORDS),
)


@dataclass(frozen=True)
class Scene:
    # A shape, or "toy".
    thing: str
    # A circle's radius, a toy's parts, or else 0.
    form: float | Parts
    colour: str
    ink: str
    place: str
    background: str
    pattern: str | None = None
    # Where a stone lies, on the grid. No caption names it, so it shows when a picture is copied.
    stone: tuple[int, int] | None = None


@cache
def figure(thing: str, form: float | Parts) -> np.ndarray:
    """How much of each pixel of the box has the thing's colour, and how much its ink."""
    if thing == "circle":
        # Pillow has no antialiasing, so it is drawn large and then reduced.
        image = Image.new("L", (8 * BOX, 8 * BOX))
        ImageDraw.Draw(image).circle((4 * BOX - 0.5, 4 * BOX - 0.5), 8 * form, fill=255)
        covered = np.asarray(image.reduce(8), np.float32) / 255
        return np.stack([covered, 0 * covered])
    rows = f"{HEADS[form[0]]} {FEET[form[1]]}" if isinstance(form, tuple) else FIGURES[thing]
    cells = np.array([list(row) for row in rows.split()]).repeat(CELL, 0).repeat(CELL, 1)
    return np.stack([cells == "#", cells == "o"]).astype(np.float32)


@cache
def _pattern(name: str | None) -> np.ndarray:
    row, column = np.indices((SIZE, SIZE)) // CELL
    edges = (0, SIZE // CELL - 1)
    return {
        None: row < 0,
        "dots": (row % 2 == 0) & (column % 2 == 0),
        "rows": row % 2 == 0,
        "columns": column % 2 == 0,
        "frame": np.isin(row, edges) | np.isin(column, edges),
    }[name].astype(np.float32)


def layers(thing: str, form: float | Parts, place: str, pattern: str | None) -> np.ndarray:
    """Each pixel's shares of the thing's colour, of the ink and of the background."""
    left, top = (GRID * each for each in PLACES[place])
    colour, ink = np.pad(figure(thing, form), ((0, 0), (top, SIZE - BOX - top), (left, SIZE - BOX - left)))
    ink = ink + (1 - colour - ink) * _pattern(pattern)
    return np.stack([colour, ink, 1 - colour - ink])


def draw(scene: Scene) -> Image.Image:
    paints = np.array([COLOURS[scene.colour], INKS[scene.ink], BACKGROUNDS[scene.background]], np.float32)
    pixels = np.tensordot(layers(scene.thing, scene.form, scene.place, scene.pattern), paints, (0, 0))
    if scene.stone:
        left, top = (GRID * each for each in scene.stone)
        pixels[top : top + GRID, left : left + GRID] = STONE
    return Image.fromarray(pixels.round().astype(np.uint8))


def mask(scene: Scene) -> Image.Image:
    """Of the thing, with a cell's margin. Without one, nothing would teach where the thing ends."""
    covered = 255 - 255 * layers(scene.thing, scene.form, scene.place, None)[2]
    return Image.fromarray(covered.astype(np.uint8)).filter(ImageFilter.MaxFilter(2 * CELL + 1))


def free_spots(place: str) -> list[tuple[int, int]]:
    """Where a stone can lie beside a thing."""
    covered = {*product(*(range(start, start + BOX // GRID) for start in PLACES[place]))}
    return [spot for spot in product(range(SIZE // GRID), repeat=2) if spot not in covered]


def forms_of(thing: str) -> list[float] | list[Parts]:
    return TOYS if thing == "toy" else [*sum(RADII.values(), ())] if thing == "circle" else [0.0]


def any_scene(random: Random) -> Scene:
    """One that pretraining may show."""
    while True:
        thing, place = random.choice([*FIGURES, *["circle"] * 2, *["toy"] * 7]), random.choice([*PLACES, "middle"])
        scene = Scene(
            thing,
            random.choice(forms_of(thing)),
            random.choice(list(COLOURS)),
            random.choice(list(INKS)),
            place,
            random.choice(list(BACKGROUNDS)),
            random.choice(PATTERNS) if random.random() < 0.2 else None,
            random.choice(free_spots(place)) if random.random() < 0.25 else None,
        )
        if scene.form not in _RESERVED and (scene.pattern, scene.ink) not in _RESERVED:
            return scene


def describe(scene: Scene, random: Random) -> str:
    """A pretraining caption. Like those on the web, it leaves things out, and may have a word without meaning."""

    def maybe(chance: float, words: str) -> str:
        return words if random.random() < chance else ""

    if random.random() < 0.1:
        return ""
    is_toy = isinstance(scene.form, tuple)
    details = [maybe(0.7, part) for part in scene.form] if isinstance(scene.form, tuple) else []
    details += [maybe(0.7, scene.ink) if is_toy or scene.pattern else "", scene.pattern or ""]
    rare = maybe(0.25, random.choice(RARE_WORDS))
    is_style = random.random() < 0.3
    words = [
        maybe(0.15, "a photo of"),
        maybe(0.8, "a"),
        maybe(0.6, next((size for size, radii in RADII.items() if scene.form in radii), "")),
        maybe(0.8, scene.colour),
        "" if is_style else rare,
        scene.thing,
        *details,
        maybe(0.3 if scene.place == "middle" else 1, f"at {scene.place}"),
        maybe(0.7, f"on {scene.background}"),
        f"in {rare} style" if is_style and rare else "",
    ]
    return " ".join(" ".join(words).split())
