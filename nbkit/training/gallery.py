"""Samples, as one row of pictures for each step."""

from collections.abc import Iterable
from itertools import groupby

from nbkit import sheet
from nbkit.storage.samples import Sample


class Gallery(tuple[Sample, ...]):
    """Iterate over it for the samples; a notebook shows it as pictures."""

    def __repr__(self) -> str:
        steps = ", ".join(str(step) for step, _ in self._by_step())
        return f"<Gallery of {len(self)} samples, from steps: {steps or 'none'}>"

    def _repr_html_(self) -> str:
        rows = (
            sheet.text(f"Step {step}" if step else "Before training")
            + sheet.row(sheet.figure(sample.image, sample.prompt, largest=384) for sample in samples)
            for step, samples in self._by_step()
        )
        return "".join(rows) or sheet.text("No samples yet. trainer.validate() draws some.")

    def _by_step(self) -> Iterable[tuple[int, Iterable[Sample]]]:
        return groupby(self, key=lambda sample: sample.step)
