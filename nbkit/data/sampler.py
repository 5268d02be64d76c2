"""Picks each training sample's image, crop and caption, from the seed and the sample's number alone.

Only `Random.random` is used, because it is the one method that Python keeps stable between versions.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple, TypeVar

from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters, resolutions_of
from nbkit.data.crops import Crop, Size, crop_to, frame_for
from nbkit.data.dataset import Example
from nbkit.data.templates import fresh_draws, variants_of, varies
from nbkit.errors import Error
from nbkit.seeds import derive_seed

T = TypeVar("T")
# An epoch is shuffled in memory.
MOST_SAMPLES = 10**7
# Of random crops. Also of a caption, if there is no room for the fewest draws that may be left to chance.
VARIANTS, FEWEST_FRESH_DRAWS = 4, 16
# Output preservation costs about 1.5 steps, so at this interval a run costs 1.3 times as much.
PRESERVATION_INTERVAL = 5


@dataclass(frozen=True)
class Variants:
    """Every form in which one example can appear at one resolution. All of them are encoded once, and cached."""

    example: Example
    crops: list[Crop]
    captions: list[str]
    caption_dropout: float
    # Whether `captions` are taken in turn, and not at random.
    is_fresh: bool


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
    # Whether it is held to the base model's prediction, and not to its image.
    preserves: bool = False


class Turn(NamedTuple):
    """One of the times that an epoch shows an example."""

    variants: Variants
    number: int
    of: int


class Sampler:
    def __init__(
        self,
        examples: Sequence[Example],
        config: Config,
        hparams: Hyperparameters,
        size_multiple: int,
        weight: float = 1.0,
        length_of: Callable[[str], int] = lambda _: 1,
        most_captions: int = MOST_SAMPLES,
        class_caption: Callable[[Example], str | None] = lambda _: None,
    ) -> None:
        """Captions share a micro-batch only if `length_of` gives the same for them.

        `most_captions` is the cache's room for their variants. `class_caption` is for output preservation.
        """
        self._seed, self._weight = config.seed, weight
        self._batch_size, self._length_of = hparams.batch_size, length_of
        self.samples_per_step = hparams.batch_size * config.accumulation
        self._hparams, self._class_caption = hparams, class_caption if hparams.preservation else lambda _: None
        resolutions = resolutions_of(config, hparams.resolution)
        # Only the ratios of the repeats matter here, and a shorter cycle spreads each image more evenly.
        common = math.gcd(*(example.repeats for example in examples))
        if (samples := len(resolutions) * sum(example.repeats // common for example in examples)) > MOST_SAMPLES:
            raise Error(
                f"With their repeats the images make {samples:,} samples, and the limit is {MOST_SAMPLES:,}. "
                "Lower repeats, or the numbers in the folders' names."
            )
        epochs = math.ceil(hparams.steps * self.samples_per_step / samples)
        room = most_captions // max(1, sum(varies(example, example.concept or config) for example in examples))
        self.variants: list[Variants] = []
        self._cycle: list[Turn] = []
        # The draws that a caption has, if any is shown more often than that.
        self.draws_reused: int | None = None
        for example in examples:
            own, copies = example.concept or config, example.repeats // common
            turns = copies * len(resolutions)
            captions, is_fresh = self._captions(example, own, epochs * turns, room)
            for number, resolution in enumerate(resolutions):
                crops = self._crops(example, own, resolution, size_multiple)
                self.variants.append(variants := Variants(example, crops, captions, own.caption_dropout, is_fresh))
                self._cycle += [Turn(variants, number * copies + copy, turns) for copy in range(copies)]
        self._latest_epoch: tuple[int, list[Turn]] = (-1, [])

    def images(self) -> list[tuple[Example, Crop]]:
        return [(variants.example, crop) for variants in self.variants for crop in variants.crops]

    def captions(self) -> list[str]:
        captions = [caption for variants in self.variants for caption in variants.captions]
        if any(variants.caption_dropout for variants in self.variants):
            captions.append("")
        of_classes = (self._class_caption(variants.example) for variants in self.variants)
        return captions + [caption for caption in of_classes if caption is not None]

    def batches(self, steps_done: int, share: slice = slice(None)) -> list[list[TrainingItem]]:
        """The next step's samples, or one process's share of them, in micro-batches of one shape each.

        The samples depend on `batch_size` times `accumulation` alone, and none is dropped or
        repeated to fill a bucket. The cost is a smaller micro-batch where a step spans two buckets.
        """
        first = steps_done * self.samples_per_step
        items = [self._item(number) for number in range(first, first + self.samples_per_step)[share]]
        if (steps_done + 1) % PRESERVATION_INTERVAL == 0:
            items += [
                replace(item, caption=caption, weight=self._hparams.preservation, preserves=True)
                for item in items
                if (caption := self._class_caption(item.example)) is not None
            ]
        by_shape: dict[Hashable, list[TrainingItem]] = defaultdict(list)
        for item in items:
            references = len(item.example.references)
            by_shape[item.crop.size, self._length_of(item.caption), references, item.preserves].append(item)
        return [batch for items in by_shape.values() for batch in _chunks(items, self._batch_size)]

    def _item(self, number: int) -> TrainingItem:
        epoch, position = divmod(number, len(self._cycle))
        if self._latest_epoch[0] != epoch:
            self._latest_epoch = epoch, self._order(epoch)
        variants, turn, turns = self._latest_epoch[1][position]
        random = self._random("variant", number)
        crop, caption = _one_of(variants.crops, random), _one_of(variants.captions, random)
        if variants.is_fresh:
            caption = variants.captions[(epoch * turns + turn) % len(variants.captions)]
        caption = "" if random.random() < variants.caption_dropout else caption
        return TrainingItem(derive_seed(self._seed, "noise", number), self._weight, variants.example, crop, caption)

    def _order(self, epoch: int) -> list[Turn]:
        """One cycle through the examples, shuffled in groups of one step's samples from the same bucket."""
        random = self._random("order", epoch)
        by_size: dict[Size, list[Turn]] = defaultdict(list)
        for turn in _shuffled(self._cycle, random):
            by_size[turn.variants.crops[0].size].append(turn)
        runs = [run for bucket in by_size.values() for run in _chunks(bucket, self.samples_per_step)]
        return [turn for run in _shuffled(runs, random) for turn in run]

    def _captions(self, example: Example, config: Config, showings: int, room: int) -> tuple[list[str], bool]:
        """And whether they are fresh draws. Nothing but their number depends on `showings`, so steps can be raised."""
        random, count = self._random("tags", example.content_digest), self._hparams.variants
        if count or not varies(example, config):
            return variants_of(example, config, random, count or 1), False
        if room < showings:
            self.draws_reused = max(room, VARIANTS)
        if room < FEWEST_FRESH_DRAWS:
            return variants_of(example, config, random, max(room // max(1, len(example.templates)), VARIANTS)), False
        return fresh_draws(example, config, random, min(showings, room)), True

    def _crops(self, example: Example, config: Config, resolution: int, size_multiple: int) -> list[Crop]:
        size = frame_for(example.size, config.crop, resolution, size_multiple)
        random = self._random("crop", example.content_digest) if config.crop == "random" else None
        flips = (False, True) if config.flip else (False,)
        positions = (self._hparams.variants or VARIANTS) if random else 1
        return [crop_to(example.size, size, flipped, random) for _ in range(positions) for flipped in flips]

    def _random(self, *label: object) -> Random:
        return Random(derive_seed(self._seed, *label))


def _one_of(items: Sequence[T], random: Random) -> T:
    return items[int(random.random() * len(items))]


def _shuffled(items: Sequence[T], random: Random) -> list[T]:
    return sorted(items, key=lambda _: random.random())


def _chunks(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
