"""Picks each training sample's image, crop and caption, from the seed and the sample's number alone.

Only `Random.random` is used, because it is the one method that Python keeps stable between versions.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import TypeVar

from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters, resolutions_of
from nbkit.data.crops import Crop, Size, crop_to, frame_for
from nbkit.data.dataset import Example
from nbkit.data.templates import variants_of
from nbkit.errors import Error
from nbkit.seeds import derive_seed

T = TypeVar("T")
# An epoch is shuffled in memory.
MOST_SAMPLES = 10**7


@dataclass(frozen=True)
class Variants:
    """Every form in which one example can appear at one resolution. All of them are encoded once, and cached."""

    example: Example
    crops: list[Crop]
    captions: list[str]
    caption_dropout: float


@dataclass(frozen=True)
class TrainingItem:
    """One sample of the run."""

    # Decides its noise, its timestep and its dropout.
    seed: int
    # Multiplies its loss.
    weight: float
    example: Example
    crop: Crop
    caption: str
    # Fixes its timestep, as a number from 0 to 1.
    quantile: float | None = None


class Sampler:
    def __init__(
        self,
        examples: Sequence[Example],
        config: Config,
        hparams: Hyperparameters,
        size_multiple: int,
        weight: float = 1.0,
        length_of: Callable[[str], int] = lambda _: 1,
    ) -> None:
        """Captions share a micro-batch only if `length_of` gives the same for them."""
        self._seed, self._weight = config.seed, weight
        self._batch_size, self._length_of = hparams.batch_size, length_of
        self.samples_per_step = hparams.batch_size * config.accumulation
        self.variants = [
            self._variants(example, example.concept or config, resolution, size_multiple)
            for example in examples
            for resolution in resolutions_of(config, hparams.resolution)
        ]
        # Only the ratios of the repeats matter here, and a shorter cycle spreads each image more evenly.
        common = math.gcd(*(example.repeats for example in examples))
        if (samples := sum(variants.example.repeats // common for variants in self.variants)) > MOST_SAMPLES:
            raise Error(
                f"With their repeats the images make {samples:,} samples, and the limit is {MOST_SAMPLES:,}. "
                "Lower repeats, or the numbers in the folders' names."
            )
        self._cycle = [variants for variants in self.variants for _ in range(variants.example.repeats // common)]
        self._latest_epoch: tuple[int, list[Variants]] = (-1, [])

    def images(self) -> list[tuple[Example, Crop]]:
        return [(variants.example, crop) for variants in self.variants for crop in variants.crops]

    def captions(self) -> list[str]:
        captions = [caption for variants in self.variants for caption in variants.captions]
        if any(variants.caption_dropout for variants in self.variants):
            captions.append("")
        return captions

    def batches(self, steps_done: int, share: slice = slice(None)) -> list[list[TrainingItem]]:
        """The next step's samples, or one process's share of them, in micro-batches of one shape each.

        The samples depend on `batch_size` times `accumulation` alone, and none is dropped or
        repeated to fill a bucket. The cost is a smaller micro-batch where a step spans two buckets.
        """
        first = steps_done * self.samples_per_step
        by_shape: dict[tuple[Size, int, bool], list[TrainingItem]] = defaultdict(list)
        for item in map(self._item, range(first, first + self.samples_per_step)[share]):
            by_shape[item.crop.size, self._length_of(item.caption), item.example.reference is None].append(item)
        return [batch for items in by_shape.values() for batch in _chunks(items, self._batch_size)]

    def _item(self, number: int) -> TrainingItem:
        epoch, position = divmod(number, len(self._cycle))
        if self._latest_epoch[0] != epoch:
            self._latest_epoch = epoch, self._order(epoch)
        variants = self._latest_epoch[1][position]
        random = self._random("variant", number)
        crop, caption = _one_of(variants.crops, random), _one_of(variants.captions, random)
        caption = "" if random.random() < variants.caption_dropout else caption
        return TrainingItem(derive_seed(self._seed, "noise", number), self._weight, variants.example, crop, caption)

    def _order(self, epoch: int) -> list[Variants]:
        """One cycle through the examples, shuffled in groups of one step's samples from the same bucket."""
        random = self._random("order", epoch)
        by_size: dict[Size, list[Variants]] = defaultdict(list)
        for variants in _shuffled(self._cycle, random):
            by_size[variants.crops[0].size].append(variants)
        runs = [run for bucket in by_size.values() for run in _chunks(bucket, self.samples_per_step)]
        return [variants for run in _shuffled(runs, random) for variants in run]

    def _variants(self, example: Example, config: Config, resolution: int, size_multiple: int) -> Variants:
        captions = variants_of(example, config, self._random("tags", example.content_digest))
        crops = self._crops(example, config, resolution, size_multiple)
        return Variants(example, crops, captions, config.caption_dropout)

    def _crops(self, example: Example, config: Config, resolution: int, size_multiple: int) -> list[Crop]:
        size = frame_for(example.size, config.crop, resolution, size_multiple)
        random = self._random("crop", example.content_digest) if config.crop == "random" else None
        flips = (False, True) if config.flip else (False,)
        positions = config.variants if random else 1
        return [crop_to(example.size, size, flipped, random) for _ in range(positions) for flipped in flips]

    def _random(self, *label: object) -> Random:
        return Random(derive_seed(self._seed, *label))


def _one_of(items: Sequence[T], random: Random) -> T:
    return items[int(random.random() * len(items))]


def _shuffled(items: Sequence[T], random: Random) -> list[T]:
    return sorted(items, key=lambda _: random.random())


def _chunks(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
