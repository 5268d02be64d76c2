"""How a notebook shows a gallery: as a static overview, which a saved notebook keeps, and as a widget."""

from collections.abc import Mapping
from pathlib import Path

from nbkit import markup
from nbkit.export.result import Result
from nbkit.notebook.figures import chart_row, grid, training_charts, validation_charts
from nbkit.results import Gallery, RunGallery

MOST_COLUMNS = 6


def overview(gallery: Gallery) -> str:
    if not gallery:
        return markup.text("No samples yet. trainer.validate() generates some.")
    steps, suggested = gallery.steps, gallery.suggested
    marked = suggested.step if suggested and suggested.is_measured else None
    shown = {steps[round(number * (len(steps) - 1) / (MOST_COLUMNS - 1))] for number in range(MOST_COLUMNS)}
    if marked is not None and marked not in shown:
        shown.remove(min(shown - {steps[0], steps[-1]}, key=lambda step: abs(step - marked)))
        shown.add(marked)
    return grid([sample for sample in gallery if sample.step in shown], marked, 256)


def run_overview(gallery: RunGallery) -> str:
    steps, suggested = len(gallery.branch.history), gallery.suggested
    parts, marked = [markup.title(f"{gallery.folder.name}, up to step {steps}"), overview(gallery)], None
    if suggested and suggested.is_measured:
        marked = suggested.step
        parts.append(markup.notice(f"★ Suggested: step {marked}. {suggested.reason}", markup.GOOD))
    elif suggested:
        parts.append(markup.notice(gallery.why_no_suggestion, markup.ACCENT))
    loss, rate = training_charts(gallery.branch, steps)
    parts.append(chart_row([loss, *validation_charts(gallery, steps, marked), rate]))
    return f'<div style="max-width:62em">{"".join(parts)}</div>'


def explore(gallery: RunGallery) -> None:
    from nbkit.notebook.explorer import Explorer  # imports ipywidgets

    Explorer(gallery).show()


def offer_downloads(result: Result, files: Mapping[Path, str]) -> None:
    from nbkit.notebook.download import DownloadSection  # imports ipywidgets

    DownloadSection(result, files).show()
