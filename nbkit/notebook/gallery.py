"""How a notebook shows a gallery: as a static overview, which a saved notebook keeps, and as a widget."""

from collections.abc import Mapping
from pathlib import Path

from nbkit import markup
from nbkit.export.result import Result
from nbkit.notebook.figures import grid, run_charts, validation_charts
from nbkit.results import Gallery, RunGallery

MOST_COLUMNS = 6


def overview(gallery: Gallery) -> str:
    if not gallery:
        return markup.text("No samples yet. trainer.validate() generates some.")
    steps, marked = gallery.steps, gallery.starred_step
    shown = {steps[round(number * (len(steps) - 1) / (MOST_COLUMNS - 1))] for number in range(MOST_COLUMNS)}
    if marked is not None and marked in {*steps} - shown:
        shown.remove(min(shown - {steps[0], steps[-1]}, key=lambda step: abs(step - marked)))
        shown.add(marked)
    return grid([sample for sample in gallery if sample.step in shown], marked, 256)


def run_overview(gallery: RunGallery) -> str:
    steps, suggested = len(gallery.branch.history), gallery.suggested
    html = markup.title(f"{gallery.folder.name}, up to step {steps}") + overview(gallery)
    if suggested and suggested.is_measured:
        html += markup.notice(
            f"★ Suggested: step {suggested.step}{_at(suggested.strength)}. {suggested.reason}", markup.GOOD
        )
    elif suggested:
        html += markup.notice(gallery.why_no_suggestion, markup.ACCENT)
    validation = validation_charts(gallery.measured, steps, gallery.starred_step)
    return markup.page(html + run_charts(gallery.branch, steps, validation))


def _at(strength: float) -> str:
    return "" if strength == 1 else f", at a strength of {strength:g}"


def explore(gallery: RunGallery) -> None:
    from nbkit.notebook.explorer import Explorer  # imports ipywidgets

    Explorer(gallery).show()


def offer_downloads(result: Result, files: Mapping[Path, str]) -> None:
    from nbkit.notebook.download import DownloadSection  # imports ipywidgets

    DownloadSection(result, files)
