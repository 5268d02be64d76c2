"""Line charts, as SVG pictures. They hold numbers and fixed titles, and none of the user's text."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from nbkit import sheet
from nbkit.storage.samples import Sample
from nbkit.training.suggestion import Curve, likenesses, validation_losses

if TYPE_CHECKING:
    from nbkit.training.history import StepRecord

MOST_POINTS = 200
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 300, 130, 52, 292, 10, 108
_GREY = "#8a8f98"


def smoothed_losses(history: Sequence["StepRecord"]) -> Curve:
    """Running means over a twentieth of the run."""
    records = [record for record in history if not record.skipped]
    sums, window = [0.0, *accumulate(record.loss for record in records)], max(10, len(records) // 20)
    # The first few means are of too few steps, and would set the scale.
    ends = range(len(records), min(window, len(records)) - 1, -(len(records) // MOST_POINTS + 1)) if records else ()
    return {
        records[end - 1].step: (sums[end] - sums[max(0, end - window)]) / min(window, end) for end in reversed(ends)
    }


def charts(history: Sequence["StepRecord"], samples: Sequence[Sample], steps: int, marked: int | None = None) -> str:
    held_out = max(samples, key=lambda sample: sample.step).held_out if samples else 0
    validation = f"Validation loss ({f'{held_out} held out' if held_out else 'training images'})"
    curves = {
        "Training loss, smoothed": smoothed_losses(history),
        validation: validation_losses(samples),
        "Likeness to your images": likenesses(samples),
    }
    drawn = (_chart(title, curve, steps, marked) for title, curve in curves.items() if len(curve) > 1)
    return sheet.row(drawn, gap="4px 16px")


def _chart(title: str, curve: Curve, steps: int, marked: int | None) -> str:
    low, high = min(curve.values()), max(curve.values())
    steps = max(steps, *curve)

    def x(step: int) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / steps:.1f}"

    def y(value: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * ((value - low) / (high - low) if high > low else 0.5):.1f}"

    def parts() -> Iterable[str]:
        for value in {low, high}:
            yield f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="{_GREY}" stroke-opacity=".3"/>'
            yield f'<text x="{_LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end">{value:.3g}</text>'
        yield f'<text x="{_LEFT}" y="{_HEIGHT - 6}">0</text>'
        yield f'<text x="{_RIGHT}" y="{_HEIGHT - 6}" text-anchor="end">step {steps}</text>'
        if marked is not None:
            yield f'<path d="M{x(marked)} {_TOP}V{_BOTTOM}" stroke="{sheet.GOOD}" stroke-dasharray="4"/>'
        points = " ".join(f"{x(step)},{y(value)}" for step, value in curve.items())
        yield f'<polyline points="{points}" fill="none" stroke="{sheet.ACCENT}" stroke-width="2"/>'
        for step, value in curve.items() if len(curve) <= 12 else ():
            yield f'<circle cx="{x(step)}" cy="{y(value)}" r="3" fill="{sheet.ACCENT}"/>'

    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" height="{_HEIGHT}" '
        f'font-family="sans-serif" font-size="11" fill="{_GREY}">{"".join(parts())}</svg>'
    )
    picture = sheet.embedded(svg.encode(), "svg+xml", "width:100%", title)
    return f'<div style="flex:0 1 {_WIDTH}px">{sheet.text(title, sheet.MUTED)}{picture}</div>'
