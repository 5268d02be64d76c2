"""Photos whose subject is not that of the others."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from nbkit import demo
from nbkit.config import Config
from nbkit.data.dataset import Example, by_subject
from nbkit.data.vision_models import EMBEDDING_MODEL, is_downloaded, is_on_offer
from nbkit.errors import Error
from nbkit.events import tracked

# Among fewer, none is the odd one out. Among more, one does little harm, and each takes a fifth of a second.
FEWEST_STUDIED, MOST_STUDIED = 4, 200
# Photos show one subject if their median cosine reaches the first. A stray has less than that share of the median.
ONE_SUBJECT, STRAY_SHARE = 0.7, 0.7
# The embeddings of subjects, by the digest of the picture.
_embeddings: dict[str, np.ndarray] = {}


def study(examples: Sequence[Example], config: Config) -> None:
    """Gives `strays` what it needs, if the model can be had. The demo downloads nothing."""
    photos = [example for group in _groups(examples, config) for example in group]
    if not (missing := [example for example in photos if example.picture_digest not in _embeddings]):
        return
    if is_downloaded(EMBEDDING_MODEL) or (config.model != demo.NAME and is_on_offer(EMBEDDING_MODEL)):
        from nbkit.data.embedder import SIDE, Embedder  # imports torch

        with suppress(Error):
            embedder = Embedder()
            for example in tracked("Comparing your photos", missing):
                _embeddings[example.picture_digest] = embedder.subject(example.load(SIDE)).embedding.numpy()


def strays(examples: Sequence[Example], config: Config) -> Iterator[str]:
    """The digests of their pictures, among the photos that this process has studied."""
    for group in _groups(examples, config):
        digests = [example.picture_digest for example in group if example.picture_digest in _embeddings]
        if len(digests) >= FEWEST_STUDIED:
            rows = np.stack([_embeddings[each] for each in digests])
            # To the second nearest of the others, so that two strays which are alike do not excuse each other.
            cosines = np.sort(rows @ rows.T)[:, -3]
            if (usual := np.median(cosines)) >= ONE_SUBJECT:
                yield from (each for each, own in zip(digests, cosines, strict=True) if own < STRAY_SHARE * usual)


def _groups(examples: Sequence[Example], config: Config) -> list[list[Example]]:
    groups = [group for group in by_subject(examples, config) if len(group) >= FEWEST_STUDIED]
    return groups if sum(map(len, groups)) <= MOST_STUDIED else []
