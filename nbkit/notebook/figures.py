"""Samples as a grid, and curves plotted with matplotlib. Both are static HTML, which a saved notebook keeps.

A chart is a transparent PNG in colours that read on a light and on a dark page. It holds none of the user's text.
"""

import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from nbkit import markup
from nbkit.notebook.feedback import LABELS
from nbkit.storage.history import StepRecord
from nbkit.storage.run import Branch
from nbkit.storage.samples import Measures, Sample
from nbkit.training.suggestion import SIGNALS, Curve, curve_of, validation_losses

MOST_ROWS = 12
MOST_POINTS = 400
# For the runs of a comparison, in order.
COLOURS = (markup.ACCENT, markup.CAUTION, "#a855f7", markup.GOOD, markup.BAD, "#06b6d4")
_GREY = "#8a8f98"
_INCHES, _DPI = (3.0, 1.8), 150


def grid(
    samples: Sequence[Sample],
    suggested: int | None,
    largest: int,
    smallest: int = markup.SMALLEST,
    chosen: int | None = None,
) -> str:
    """A row for each prompt and seed, and a column for each step and strength. A slider has rows for each step."""
    has_strengths, steps = any(sample.strength != 1 for sample in samples), sorted({each.step for each in samples})
    if len(steps) > 1 and any(sample.strength < 0 for sample in samples):
        of_steps = ([sample for sample in samples if sample.step == step] for step in reversed(steps) if step)
        return "".join(grid(each, suggested, largest, smallest, chosen) for each in of_steps)
    columns = []
    for step, strength in sorted({(sample.step, sample.strength) for sample in samples}):
        heading, colour = f"Step {step}" if step else "Before training", ""
        if has_strengths:
            heading += f", strength {strength:g}"
        if step == suggested:
            heading, colour = f"{heading} ★", markup.GOOD
        if step == chosen:
            heading, colour = f"{heading} (chosen)", markup.ACCENT
        column = [each for each in samples if (each.step, each.strength) == (step, strength)]
        columns.append((markup.cell(heading, colour), column))
    return columns_of_samples(columns, largest, smallest)


def columns_of_samples(columns: Sequence[tuple[str, Sequence[Sample]]], largest: int, smallest: int) -> str:
    """Each column has a heading in HTML. Samples that were asked for in the same way share a row."""
    rows: dict[tuple[int, str], dict[int, Sample]] = {}
    # Steps and guidance may change within a run, so they part rows only where nothing else does.
    is_ambiguous = any(len({*map(description_of, samples)}) < len(samples) for _, samples in columns)
    for number, (_, samples) in enumerate(columns):
        for sample in samples:
            rows.setdefault((sample.seed, description_of(sample, is_ambiguous)), {})[number] = sample
    has_edits = any(sample.reference for row in rows.values() for sample in row.values())
    cells = [markup.cell("Reference")] if has_edits else []
    cells += [heading for heading, _ in columns]
    width = len(cells)
    for (_, description), row in sorted(rows.items())[:MOST_ROWS]:
        if has_edits:
            references = next((sample.references for sample in row.values() if sample.references), None)
            cells.append(markup.picture(markup.tiled(references), largest) if references else "<div></div>")
        cells += [
            markup.picture(row[each].image, largest) if each in row else "<div></div>" for each in range(len(columns))
        ]
        cells.append(markup.text(description, f"grid-column:1/-1;margin-bottom:6px;{markup.MUTED}"))
    widest = max((sample.image.width for row in rows.values() for sample in row.values()), default=0)
    html = markup.grid(cells, width, max(smallest, min(largest, widest)))
    if len(rows) > MOST_ROWS:
        html += markup.text(f"{len(rows) - MOST_ROWS} more rows are in the run's samples folder.")
    return html


def description_of(sample: Sample, in_full: bool = False) -> str:
    details = [f"seed {sample.seed}", "{} x {}".format(*sample.image.size)]
    if in_full:
        details.append(f"{sample.sample_steps} steps, guidance {sample.sample_guidance:g}")
    if in_full and sample.strength != 1:
        details.append(f"strength {sample.strength:g}")
    if sample.reference_name:
        details.append(f"from {sample.reference_name}")
    if sample.sampler:
        details.append(sample.sampler)
    if sample.negative_prompt:
        details.append(f"negative: {sample.negative_prompt}")
    return f"{sample.prompt} ({', '.join(details)})"


def smoothed_losses(history: Sequence[StepRecord]) -> Curve:
    """Running means over a twentieth of the steps so far. The last is what the dashboard gives as a number."""
    records = [record for record in history if not record.skipped]
    if not records:
        return {}
    sums, window = [0.0, *accumulate(record.loss for record in records)], max(10, len(records) // 20)
    # The first few means are of too few steps, and would set the scale.
    ends = range(len(records), min(window, len(records)) - 1, -(len(records) // MOST_POINTS + 1))
    return {
        records[end - 1].step: (sums[end] - sums[max(0, end - window)]) / min(window, end) for end in reversed(ends)
    }


def run_charts(branch: Branch, steps: int, validation: Sequence[str]) -> str:
    """A row of the loss, the `validation` charts, and the learning rate."""
    history, smoothed = branch.history, smoothed_losses(branch.history)
    if not smoothed:
        return chart_row(validation)
    shown = history[::-1][:: len(history) // MOST_POINTS + 1][::-1]
    loss = _axes(steps)
    loss.plot(
        [each.step for each in shown], [each.loss for each in shown], color=markup.ACCENT, alpha=0.3, linewidth=0.6
    )
    _plot(loss, smoothed, markup.ACCENT)
    # A few losses are many times the usual one, and would flatten the rest.
    usual = sorted(each.loss for each in shown if not each.skipped) or [0.0]
    loss.set_ylim(0, 1.1 * max(usual[int(0.97 * len(usual))], *smoothed.values()) or 1)
    saved = branch.checkpoint_steps
    loss.plot(saved, [0] * len(saved), "^", color=markup.GOOD, markersize=5, clip_on=False)
    rate = _axes(steps)
    _plot(rate, {each.step: each.learning_rate for each in shown}, markup.ACCENT)
    rate.set_ylim(0, 1.1 * max(each.learning_rate for each in shown) or 1)
    title = "Training loss, smoothed; ▲ checkpoints"
    return chart_row([_picture(loss, title), *validation, _picture(rate, "Learning rate")])


def validation_charts(measured: Sequence[Measures], steps: int, marked: int | None = None) -> list[str]:
    held_out = max(measured, key=lambda each: each.step).held_out if measured else 0
    images = f"{held_out} held out" if held_out else "training images"
    curves = {f"Validation loss ({images})": validation_losses(measured)}
    curves |= {title: curve_of(measured, name) for name, title in SIGNALS.items()}
    return [chart(title, [curve], steps, marked) for title, curve in curves.items() if len(curve) > 1]


def chart(title: str, curves: Sequence[Curve], steps: int, marked: int | None = None) -> str:
    """The curves on one scale, in the order of `COLOURS`."""
    axes = _axes(steps)
    for curve, colour in zip(curves, COLOURS, strict=False):
        _plot(axes, curve, colour)
    if marked is not None:
        axes.axvline(marked, color=markup.GOOD, linestyle="--", linewidth=1, clip_on=False)
    return _picture(axes, title)


def chart_row(charts: Iterable[str]) -> str:
    return markup.row(charts, gap="4px 12px")


def settings_table(settings: Mapping[str, object]) -> str:
    rows = [(LABELS.get(name, name), setting_as_text(value)) for name, value in settings.items()]
    return markup.table([("Setting", "Value"), *rows])


def setting_as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)


def _axes(steps: int) -> Any:
    # Without pyplot there is no global state, and no backend of the user's is touched.
    from matplotlib.figure import Figure

    axes = Figure(figsize=_INCHES, dpi=_DPI, facecolor="none").add_axes((0.19, 0.22, 0.76, 0.73), facecolor="none")
    axes.set_xlim(0, max(1, steps))
    axes.set_xlabel("step", color=_GREY, fontsize=8, labelpad=1)
    axes.locator_params(axis="x", nbins=4, integer=True)
    axes.locator_params(axis="y", nbins=4)
    axes.yaxis.set_major_formatter("{x:.4g}")
    axes.tick_params(colors=_GREY, labelsize=8)
    axes.grid(axis="y", color=_GREY, alpha=0.25, linewidth=0.5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(_GREY)
    return axes


def _plot(axes: Any, curve: Curve, colour: str) -> None:
    marker = "o" if len(curve) <= 12 else ""
    axes.plot(list(curve), list(curve.values()), color=colour, linewidth=1.5, marker=marker, markersize=3)


def _picture(axes: Any, title: str) -> str:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    FigureCanvasAgg(axes.figure).print_png(content := io.BytesIO(), pil_kwargs={"compress_level": 3})
    picture = markup.embedded(content.getvalue(), "png", "width:100%", title)
    return f'<div style="width:256px;max-width:100%">{markup.muted(title)}{picture}</div>'
