"""Samples, as a grid of prompts by steps."""

from collections.abc import Collection, Iterable, Sequence

from nbkit import sheet
from nbkit.storage.samples import Sample
from nbkit.training.suggestion import Suggestion, suggest

MOST_COLUMNS, MOST_ROWS = 6, 12


class Gallery(tuple[Sample, ...]):
    """Iterate over it for the samples; a notebook shows it as pictures."""

    # The steps that can be exported, where that is known.
    kept: Collection[int] | None = None

    @property
    def steps(self) -> list[int]:
        return sorted({sample.step for sample in self})

    @property
    def suggested(self) -> Suggestion | None:
        """The `.step` that is likely to be best, and the `.reason`."""
        return suggest(self, self.kept)

    def __repr__(self) -> str:
        return f"<Gallery of {len(self)} samples, from steps: {', '.join(map(str, self.steps)) or 'none'}>"

    def _repr_html_(self) -> str:
        if not self:
            return sheet.text("No samples yet. trainer.validate() draws some.")
        steps, suggested = self.steps, len(self.steps) > 1 and self.suggested
        shown = {steps[round(number * (len(steps) - 1) / (MOST_COLUMNS - 1))] for number in range(MOST_COLUMNS)}
        if suggested and suggested.step not in shown:
            shown.remove(min(shown - {steps[0], steps[-1]}, key=lambda step: abs(step - suggested.step)))
            shown.add(suggested.step)
        return grid([sample for sample in self if sample.step in shown], suggested.step if suggested else None, 256)


def grid(samples: Sequence[Sample], marked: int | None, largest: int, smallest: int = sheet.SMALLEST) -> str:
    """A row for each prompt and seed, and a column for each step and strength."""
    columns = sorted({(sample.step, sample.strength) for sample in samples})
    rows: dict[tuple[int, str], dict[tuple[int, float], Sample]] = {}
    for sample in samples:
        rows.setdefault((sample.seed, sample.prompt), {})[sample.step, sample.strength] = sample
    has_strengths = any(strength != 1 for _, strength in columns)

    def heading(step: int, strength: float) -> str:
        if has_strengths:
            return f"Strength {strength:g}"
        return f"Step {step}{' ★' * (step == marked)}" if step else "Before training"

    def cells() -> Iterable[str]:
        yield from (sheet.cell(heading(*column), is_marked=column[0] == marked) for column in columns)
        for (seed, prompt), row in sorted(rows.items())[:MOST_ROWS]:
            yield from (
                sheet.picture(row[column].image, largest) if column in row else "<div></div>" for column in columns
            )
            yield sheet.caption_row(f"{prompt} (seed {seed})")

    more = sheet.text(f"{len(rows) - MOST_ROWS} more rows are in the run's samples folder.") * (len(rows) > MOST_ROWS)
    width = max(smallest, min(largest, max((sample.image.width for sample in samples), default=0)))
    return sheet.grid(cells(), len(columns), width) + more
