"""How much a sample looks like the user's images, and how near it is to one of them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from PIL import Image

from nbkit.data.dataset import Example
from nbkit.data.embedder import SIDE, Embedder
from nbkit.events import tracked

MOST_REFERENCES = 32
# A sample and a photo are compared as this many cells each way.
CELLS = 12


class Likeness:
    """The DreamBooth paper's DINO score, with DINOv2."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._embedder = Embedder()
        references = sorted(examples, key=lambda example: example.picture_digest)[:MOST_REFERENCES]
        embeddings = [self._embedder.embed(each.load(SIDE)) for each in tracked("Studying your images", references)]
        self._mean = torch.stack(embeddings).mean(dim=0)

    def of(self, image: Image.Image) -> float:
        """The mean cosine between its embedding and each of theirs."""
        return (self._embedder.embed(image.convert("RGB")) @ self._mean).item()


class Nearness:
    """By layout and colour, which a copy shares with its photo and a new picture of the subject does not."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._examples = examples

    @cached_property
    def _layouts(self) -> np.ndarray:
        return np.stack([_layout(each.small_image if each.thumbnail else each.load(CELLS)) for each in self._examples])

    def nearest(self, image: Image.Image) -> tuple[Example, float]:
        """And the correlation with it, from -1 to 1."""
        correlations = self._layouts @ _layout(image.convert("RGB"))
        return self._examples[correlations.argmax()], float(correlations.max())


def _layout(image: Image.Image) -> np.ndarray:
    """Each colour has a mean of 0, so that a shared background alone makes no copy."""
    cells = np.asarray(image.resize((CELLS, CELLS), Image.Resampling.BOX), np.float32)
    centred = (cells - cells.mean(axis=(0, 1))).ravel()
    return centred / max(float(np.linalg.norm(centred)), 1)
