"""Reading a picture back into the `Scene` that it shows, by comparing it with everything that the world can draw."""

from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
from PIL import Image

from benchmarks.quality import world
from benchmarks.quality.world import BACKGROUNDS, BOX, CELL, COLOURS, GRID, INKS, SIZE, Scene

CELLS = SIZE // CELL
# A cell is wrong from this distance in RGB, which is about that of the two nearest colours.
TOLERANCE = 75
# The wrong cells that a whole thing may have among its 16, and a whole background among its 48. With fewer, the
# base models would often fail on a toy that the prompt describes in full.
MOST_IN_THING, MOST_IN_BACKGROUND = 3, 4
_LAYOUTS = [
    (thing, *layout)
    for thing in ("toy", *world.SHAPES)
    for layout in product(world.forms_of(thing), world.PLACES, (None, *world.PATTERNS))
]
_PAINTS = [*product(COLOURS, INKS, BACKGROUNDS)]


@dataclass(frozen=True)
class Reading:
    # The nearest scene, and whether the picture really shows its thing and its background.
    scene: Scene
    has_thing: bool
    has_background: bool


def read(image: Image.Image) -> Reading:
    cells, (shares, paints, norms) = _cells(image), _tables()
    # The squared distance to each layout in each set of paints, less the picture's own norm.
    overlaps = (shares.reshape(-1, CELLS**2) @ cells.reshape(-1, 3)).reshape(len(shares), 9)
    layout, paint = np.unravel_index((norms - 2 * overlaps @ paints.T).argmin(), norms.shape)
    (thing, form, place, pattern), (colour, ink, background) = _LAYOUTS[layout], _PAINTS[paint]
    expected = (shares[layout].T @ paints[paint].reshape(3, 3)).reshape(CELLS, CELLS, 3)
    is_wrong = np.linalg.norm(cells - expected, axis=-1) > TOLERANCE
    is_stone = np.linalg.norm(cells - world.STONE, axis=-1) < TOLERANCE / 2
    if stone := next((spot for spot in world.free_spots(place) if is_stone[_area(spot, GRID)].all()), None):
        is_wrong[_area(stone, GRID)] = False
    in_thing = int(is_wrong[_area(world.PLACES[place], BOX)].sum())
    scene = Scene(thing, form, colour, ink, place, background, pattern, stone)
    return Reading(scene, in_thing <= MOST_IN_THING, bool(is_wrong.sum() - in_thing <= MOST_IN_BACKGROUND))


def _cells(image: Image.Image) -> np.ndarray:
    return np.asarray(image.reduce(CELL), np.float32)


def _area(corner: tuple[int, int], side: int) -> tuple[slice, slice]:
    left, top = (each * GRID // CELL for each in corner)
    return slice(top, top + side // CELL), slice(left, left + side // CELL)


@cache
def _tables() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each layout's three layers, each set of their paints, and the squared norm of each picture that these make."""
    layers = (world.layers(*layout).reshape(3, CELLS, CELL, CELLS, CELL).mean((2, 4)) for layout in _LAYOUTS)
    shares = np.stack(list(layers)).reshape(len(_LAYOUTS), 3, -1)
    paints = np.array(
        [[COLOURS[colour], INKS[ink], BACKGROUNDS[ground]] for colour, ink, ground in _PAINTS], np.float32
    )
    norms = (shares @ shares.swapaxes(1, 2)).reshape(-1, 9) @ (paints @ paints.swapaxes(1, 2)).reshape(-1, 9).T
    return shares, paints.reshape(-1, 9), norms
