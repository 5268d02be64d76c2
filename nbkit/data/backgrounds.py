"""A background that most photos of a subject share, as seen by the colours along their edges."""

import colorsys
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from nbkit.config import Config
from nbkit.data.dataset import Example, by_subject
from nbkit.errors import label, some_of
from nbkit.events import warning
from nbkit.families import titles

FEWEST_PHOTOS, LEAST_SHARE = 4, 0.6
# An edge is this many stretches of colour. Two edges match if all but two do, since the subject may cover those.
STRETCHES, EXCUSED = 8, 2
# In levels of 255, in any channel.
MOST_DIFFERENCE = 28
# What most photos share, some of these few have too.
MOST_TRIED = 32
# Each name holds up to that hue, in degrees.
_HUES = {15: "red", 45: "orange", 70: "yellow", 170: "green", 255: "blue", 295: "purple", 345: "pink", 361: "red"}


def shared_backgrounds(examples: Sequence[Example], config: Config) -> Iterator[str]:
    """A warning for each subject that has one. A mask already keeps a photo's background from being learned."""
    for photos in by_subject(examples, config):
        if len(bare := [photo for photo in photos if not photo.load_mask]) < FEWEST_PHOTOS:
            continue
        sharing, colour = _commonest_edge(np.stack([_edges(photo.small_image) for photo in bare]))
        if len(sharing) < max(FEWEST_PHOTOS, LEAST_SHARE * len(photos)):
            continue
        if _name_of(colour) == "white" and _is_cut_out(bare[sharing[0]]):
            yield warning(
                f"{len(sharing)} of {len(photos)} photos have a transparent background. "
                f"{titles(lambda facts: facts.learns_transparency)} learns it as it is. Other models see white, and "
                f'may learn that as part of the subject: for them, set {label("masks")} to "alpha".'
            )
        else:
            has_tried = photos[0].concept and photos[0].concept.masks == "auto"
            masks = "give them masks of your own" if has_tried else f'set {label("masks")} to "auto"'
            yield warning(
                f"{len(sharing)} of {len(photos)} photos have the same {_name_of(colour)} background, which may be "
                f"learned as part of the subject: {some_of(bare[number].label for number in sharing)}. "
                f"Add photos from other places, name the background in their captions, or {masks}."
            )


def _is_cut_out(photo: Example) -> bool:
    return bool(np.median(_edges(photo.image_in("RGBA"))[..., 3]) < MOST_DIFFERENCE)


def _edges(image: Image.Image) -> np.ndarray:
    """By edge, stretch and channel. The edges count apart, because a floor may be shared where the walls are not."""
    cells = np.asarray(image.resize((STRETCHES, STRETCHES), Image.Resampling.BOX), np.int16)
    return np.stack([cells[0], cells[-1], cells[:, 0], cells[:, -1]])


def _commonest_edge(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the photos that have it, and its colour."""
    tried = edges[np.random.default_rng(0).permutation(len(edges))[:MOST_TRIED]]
    differing = np.stack([(np.abs(edges - each).max(axis=3) > MOST_DIFFERENCE).sum(axis=2) for each in tried])
    matches = (differing <= EXCUSED).transpose(0, 2, 1)
    best, edge = np.unravel_index(matches.sum(axis=2).argmax(), matches.shape[:2])
    sharing = np.flatnonzero(matches[best, edge])
    return sharing, np.median(edges[sharing, edge], axis=(0, 1))


def _name_of(colour: np.ndarray) -> str:
    hue, saturation, value = colorsys.rgb_to_hsv(*colour / 255)
    if value < 0.2:
        return "black"
    if saturation < 0.15:
        return "white" if value > 0.85 else "grey"
    name = next(name for limit, name in _HUES.items() if hue * 360 < limit)
    return {"orange": "brown", "yellow": "olive"}.get(name, name) if value < 0.7 else name
