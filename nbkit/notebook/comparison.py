"""`Review`'s widget: choosing a run, and runs side by side."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nbkit import markup
from nbkit.config import Config
from nbkit.errors import Error
from nbkit.notebook import parts, widgets
from nbkit.notebook.draft import describe, known_folders
from nbkit.notebook.feedback import LABELS
from nbkit.notebook.figures import (
    COLOURS,
    chart,
    chart_row,
    columns_of_samples,
    setting_as_text,
    settings_table,
    smoothed_losses,
)
from nbkit.storage.run import Run, RunSummary, summaries_of
from nbkit.training.suggestion import likenesses, suggest, validation_losses


class RunChooser:
    def __init__(self, runs_folder: Path, choose: Callable[[str], None]) -> None:
        """`choose` is given a run's folder, or what was typed."""
        self._runs_folder, self._choose, self._shown = runs_folder, choose, runs_folder
        self._others: list[Path] = []
        self.key, self.saved, self._settings = ("review", object()), parts.Static(), ""
        self._state, self._message, self._comparison = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._open, self._compare = widgets.Dropdown(), widgets.Dropdown()
        typed = widgets.Text(placeholder="or type any run's folder, and press Enter", continuous_update=False)
        self._stop = parts.button("Stop comparing", lambda: self._compare_with([]), self._message)
        for entry in (self._open, typed):
            parts.when_chosen(entry, partial(self._acting, choose))
        parts.when_chosen(self._compare, partial(self._acting, self._add))
        rows = parts.row(self._open, typed), parts.row(self._compare, self._stop)
        self.widget = parts.panel(self._state, *rows, self._message, self._comparison, key=self.key)

    def show(self, folder: Path, state: str, settings: dict[str, Any]) -> None:
        self._settings = markup.folded("Settings", settings_table(settings))
        self._shown, self._state.value = folder, markup.notice(state, markup.GOOD)
        self._compare_with([])

    def _acting(self, action: Callable[[str], None], location: str) -> None:
        with parts.reporting_to(self._message):
            action(location.strip())
        self._list_runs()

    def _add(self, location: str) -> None:
        if len(self._others) + 1 == len(COLOURS):
            raise Error(f"Up to {len(COLOURS)} runs fit side by side. Press Stop comparing, and choose again.")
        self._compare_with([*self._others, Path(location)])

    def _compare_with(self, others: list[Path]) -> None:
        self._comparison.value = side_by_side([self._shown, *others]) if others else ""
        self._others = others
        self.saved.set(parts.saved_copy(self.key, self._state.value + self._settings + self._comparison.value))
        parts.set_visible(self._stop, bool(others))
        self._list_runs()

    def _list_runs(self) -> None:
        runs = describe(((str(run), run.folder) for run in trained_runs(self._runs_folder)), self._runs_folder)
        others = {text: str(path) for text, path in runs.items() if path.resolve() != self._shown}
        parts.set_options(self._open, "Open another run…", others)
        parts.set_options(
            self._compare,
            "Compare with…",
            {f"+ {text}": path for text, path in others.items() if Path(path) not in self._others},
        )


def trained_runs(runs_folder: Path) -> list[RunSummary]:
    return [run for run in summaries_of(known_folders(runs_folder)) if run.step]


def side_by_side(folders: Sequence[Path]) -> str:
    """Curves on one scale, each run's best samples on the prompts that they share, and the settings that differ."""
    runs = [_Compared(folder, colour) for folder, colour in zip(folders, COLOURS, strict=False)]
    steps = max(run.details.step for run in runs)
    curves = {
        "Training loss, smoothed": [smoothed_losses(run.history) for run in runs],
        "Validation loss": [validation_losses(run.samples) for run in runs],
        "Likeness to your images": [likenesses(run.samples) for run in runs],
        "Learning rate": [{record.step: record.learning_rate for record in run.history} for run in runs],
    }
    html = markup.row(markup.cell(run.name, run.colour) for run in runs)
    html += chart_row(chart(title, lines, steps) for title, lines in curves.items() if any(lines))
    if len({run.best[0].validation_set for run in runs if run.best}) > 1:
        html += markup.text(
            "Their validation losses are of different images or settings, so compare only the shapes.", markup.MUTED
        )
    return html + _samples(runs) + _differences(runs)


class _Compared:
    def __init__(self, folder: Path, colour: str) -> None:
        self.name, self.colour = folder.name, colour
        self.details, branch = (run := Run(folder)).latest()
        self.history, self.samples = branch.history, run.samples(branch.history)
        suggested = suggest(self.samples, run.kept_steps(branch))
        step = suggested.step if suggested else max((sample.step for sample in self.samples), default=0)
        self.best = [sample for sample in self.samples if sample.step == step]
        self.heading = f"{self.name}, step {step}" + (" ★" if suggested and suggested.is_measured else "")


def _samples(runs: Sequence[_Compared]) -> str:
    shared = set.intersection(*({sample.prompt for sample in run.best} for run in runs))
    columns = [
        (markup.cell(run.heading, run.colour), [sample for sample in run.best if sample.prompt in shared or not shared])
        for run in runs
        if run.best
    ]
    note = (
        "" if shared else markup.text("No prompt has samples in all of these runs. Give them the same sample_prompts.")
    )
    return note + (columns_of_samples(columns, 256, markup.SMALLEST) if columns else "")


def _differences(runs: Sequence[_Compared]) -> str:
    rows = []
    for name, declared in Config.model_fields.items():
        default = None if declared.is_required() else declared.default
        values = [setting_as_text(run.details.settings.get(name, default)) for run in runs]
        if len(set(values)) > 1:
            rows.append([LABELS.get(name, name), *values])
    if len({frozenset(run.details.data.values()) for run in runs}) > 1:
        rows.append(["Images and captions", *(f"{len(run.details.data)}, not the same" for run in runs)])
    if not rows:
        return markup.text("Their settings are the same.")
    return markup.table([["Settings that differ", *(run.name for run in runs)], *rows])
