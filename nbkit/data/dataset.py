"""A training set as it was read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from nbkit import sheet
from nbkit.seeds import digest

PREVIEWED, SKIPS_LISTED = 48, 20


@dataclass(frozen=True)
class Example:
    # Its path within its source.
    name: str
    caption: str | None
    size: tuple[int, int]
    # Of its file, and of what the file shows.
    content_digest: str = field(repr=False)
    picture_digest: str = field(repr=False)
    # Takes the smallest side that will do, or None for every pixel.
    load: Callable[[int | None], Image.Image] = field(repr=False, compare=False)
    # False if the caption is `prompt` or a folder's name.
    has_own_caption: bool = True
    repeats: int = 1
    # Where a new caption goes, if the image is a file and no table captions it.
    caption_file: Path | None = field(default=None, repr=False, compare=False)
    # Empty unless the run has several.
    source: str = ""
    warnings: tuple[str, ...] = ()

    @property
    def image(self) -> Image.Image:
        """Upright RGB, uncropped. Read on each use, so that a large set is never in memory."""
        return self.load(None)

    @property
    def label(self) -> str:
        return f"{self.source}/{self.name}" if self.source else self.name


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str
    source: str = ""

    def __str__(self) -> str:
        return f"Skipped {self.source + '/' * bool(self.source)}{self.name}: {self.reason}."


@dataclass(frozen=True, repr=False)
class Dataset:
    examples: list[Example] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        return "\n".join(self.summary())

    def _repr_html_(self) -> str:
        figures = (
            sheet.figure(example.load(160), example.label, example.caption or "(no caption)", largest=160)
            for example in self.examples[:PREVIEWED]
        )
        more = sheet.text(f"The first {PREVIEWED} are shown.") if len(self.examples) > PREVIEWED else ""
        return "".join(map(sheet.text, self.summary())) + sheet.row(figures) + more

    @property
    def samples(self) -> int:
        """In an epoch."""
        return sum(example.repeats for example in self.examples)

    def digests(self) -> dict[str, str]:
        return {example.label: digest(example.content_digest, example.caption) for example in self.examples}

    def summary(self) -> list[str]:
        count, unlisted = len(self.examples), len(self.skipped) - SKIPS_LISTED
        repeats = f", which with their repeats make an epoch of {self.samples}" * (self.samples != count)
        more = [f"Skipped {unlisted} more, which read_data(config).skipped lists."] * (unlisted > 0)
        return [
            f"{count} image{'s' * (count != 1)}{repeats}.",
            *map(str, self.skipped[:SKIPS_LISTED]),
            *more,
            *self.notes,
        ]
