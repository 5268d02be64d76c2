"""A training set as it was read."""

from collections.abc import Callable
from dataclasses import dataclass, field

from PIL import Image

from nbkit import sheet
from nbkit.seeds import digest

PREVIEWED = 48


@dataclass(frozen=True)
class Example:
    name: str
    caption: str | None
    size: tuple[int, int]
    content_digest: str = field(repr=False)
    load: Callable[[], Image.Image] = field(repr=False, compare=False)

    @property
    def image(self) -> Image.Image:
        """Upright RGB, uncropped. Read on each use, so that a large set is never in memory."""
        return self.load()


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str

    def __str__(self) -> str:
        return f"Skipped {self.name}: {self.reason}."


@dataclass(frozen=True, repr=False)
class Dataset:
    examples: list[Example]
    skipped: list[Skipped]
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        return "\n".join(self._summary())

    def _repr_html_(self) -> str:
        figures = (
            sheet.figure(example.image, example.name, example.caption or "(no caption)", largest=160)
            for example in self.examples[:PREVIEWED]
        )
        more = sheet.text(f"The first {PREVIEWED} are shown.") if len(self.examples) > PREVIEWED else ""
        return "".join(map(sheet.text, self._summary())) + sheet.row(figures) + more

    def digests(self) -> dict[str, str]:
        return {example.name: digest(example.content_digest, example.caption) for example in self.examples}

    def _summary(self) -> list[str]:
        count = len(self.examples)
        return [f"{count} image{'s' * (count != 1)}.", *map(str, self.skipped), *self.notes]
