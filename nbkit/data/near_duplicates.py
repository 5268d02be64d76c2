"""Photos that are nearly the same: resized, compressed again, brightened, mirrored or trimmed a little."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from nbkit.data.dataset import THUMBNAIL_SIDE, Example

CELLS = 12
# The shares of a side that a copy may have lost at each end.
TRIMS = (0, 0.02, 0.04, 0.06)
# No cell may differ by more, in standard deviations of the picture. So a subject that moves on its background is no
# copy. Plain pictures can be alike by chance and detailed ones cannot, so the limit rises with detail.
PLAIN_LIMIT, DETAILED_LIMIT = 0.1, 0.65
ORDERS, NEIGHBOURS, GLANCE = 8, 6, 29


def near_duplicates(examples: Sequence[Example]) -> dict[str, Example]:
    """By the digest of each copy's picture, the largest photo that it matches."""
    # The pairs of an edit may well share a result.
    distinct = {each.picture_digest: each for each in reversed(examples) if each.thumbnail and not each.references}
    photos = sorted(distinct.values(), key=lambda each: (-each.size[0] * each.size[1], len(each.label), each.label))
    if len(photos) < 2:
        return {}
    cells = _views(np.stack([np.asarray(photo.small_image) for photo in photos]))
    owners = np.arange(len(cells)) % len(photos)
    limits, originals = _limits(cells), np.arange(len(photos))
    for pairs in _likely_pairs(cells):
        # A few of the values rule out nearly every pair.
        for values in (cells[:, ::GLANCE], cells):
            pairs = pairs[:, np.abs(values[pairs[0]] - values[pairs[1]]).max(axis=1) < limits[pairs].min(axis=0)]
        first, second = np.sort(owners[pairs], axis=0)
        np.minimum.at(originals, second, first)
    return {photos[copy].picture_digest: photos[first] for copy, first in enumerate(originals) if first != copy}


def _views(thumbnails: np.ndarray) -> np.ndarray:
    """Rows of cells with a mean of 0 and a standard deviation of 1: every photo at each trim, and then mirrored."""
    planes = np.ascontiguousarray(thumbnails.transpose(0, 3, 1, 2), np.float32)
    views = [matrix @ planes @ matrix.T for matrix in map(_resampler, TRIMS)]
    cells = np.concatenate([*views, views[0][..., ::-1]]).reshape(-1, 3 * CELLS**2)
    cells -= cells.mean(axis=1, keepdims=True)
    return cells / np.maximum(cells.std(axis=1, keepdims=True), 1)


def _resampler(trim: float) -> np.ndarray:
    """The matrix that resizes a thumbnail's side to CELLS, without its ends."""
    side = THUMBNAIL_SIDE
    identity, box = Image.fromarray(np.eye(side, dtype=np.float32)), (0, trim * side, side, (1 - trim) * side)
    return np.asarray(identity.resize((side, CELLS), Image.Resampling.BILINEAR, box))


def _limits(cells: np.ndarray) -> np.ndarray:
    """Detail is the lower quartile of the differences between neighbouring cells, which a plain background makes 0."""
    planes = cells.reshape(len(cells), 3, CELLS, CELLS)
    steps = np.abs(np.diff(planes, axis=2)).reshape(len(cells), -1)
    detail = np.sort(steps)[:, steps.shape[1] // 4]
    # A picture of one colour has nothing to recognize it by.
    is_blank = np.ptp(planes, axis=(2, 3)).max(axis=1) < PLAIN_LIMIT
    return np.where(is_blank, 0, np.minimum(PLAIN_LIMIT + 10 * detail, DETAILED_LIMIT))


def _likely_pairs(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Indices of rows. Sorting by random hyperplanes brings close rows together, without comparing every pair."""
    random, centred = np.random.default_rng(0), rows - rows.mean(axis=0)
    for _ in range(ORDERS):
        sides = centred @ random.standard_normal((rows.shape[1], 32), np.float32) > 0
        order = np.lexsort(sides.T)
        for distance in range(1, NEIGHBOURS + 1):
            yield np.stack([order[:-distance], order[distance:]])
