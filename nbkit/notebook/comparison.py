"""Runs side by side, as static HTML."""

from collections.abc import Sequence
from pathlib import Path

from nbkit import markup
from nbkit.config import Config
from nbkit.notebook.feedback import LABELS
from nbkit.notebook.figures import COLOURS, chart, chart_row, columns_of_samples, setting_as_text, smoothed_losses
from nbkit.storage.run import Run
from nbkit.storage.samples import Sample
from nbkit.training.suggestion import SIGNALS, curve_of, suggest, validation_losses


def side_by_side(folders: Sequence[Path]) -> str:
    """Curves on one scale, each run's best samples on the prompts that they share, and the settings that differ."""
    runs = [_Compared(folder, colour) for folder, colour in zip(folders, COLOURS, strict=False)]
    steps = max(run.details.step for run in runs)
    curves = {
        "Training loss, smoothed": [smoothed_losses(run.history) for run in runs],
        "Validation loss": [validation_losses(run.measured) for run in runs],
        **{title: [curve_of(run.measured, name) for run in runs] for name, title in SIGNALS.items()},
        "Learning rate": [{record.step: record.learning_rate for record in run.history} for run in runs],
    }
    html = markup.row(markup.cell(run.name, run.colour) for run in runs)
    html += chart_row(chart(title, lines, steps) for title, lines in curves.items() if any(lines))
    if len({run.best[0].validation_set for run in runs if run.best}) > 1:
        html += markup.muted("Their validation losses are of different images or settings, so compare only the shapes.")
    return html + _samples(runs) + _differences(runs)


class _Compared:
    def __init__(self, folder: Path, colour: str) -> None:
        self.name, self.colour = folder.name, colour
        self.details, branch = (run := Run(folder)).latest()
        self.history, self.measured = branch.history, run.measures(branch.history)
        samples = [each for each in self.measured if isinstance(each, Sample)]
        steps, suggested = {sample.step for sample in samples}, suggest(self.measured, run.kept_steps(branch))
        step = suggested.step if suggested and suggested.step in steps else max(steps, default=0)
        self.best = [sample for sample in samples if sample.step == step]
        is_starred = suggested and suggested.is_measured and suggested.step == step
        self.heading = f"{self.name}, step {step}" + (" ★" if is_starred else "")


def _samples(runs: Sequence[_Compared]) -> str:
    shared = set.intersection(*({sample.prompt for sample in run.best} for run in runs))
    columns = [
        (markup.cell(run.heading, run.colour), [sample for sample in run.best if sample.prompt in shared or not shared])
        for run in runs
        if run.best
    ]
    html = columns_of_samples(columns, 256, markup.SMALLEST) if columns else ""
    if not shared:
        return markup.text("No prompt has samples in all of these runs. Give them the same sample_prompts.") + html
    return html


def _differences(runs: Sequence[_Compared]) -> str:
    rows = []
    for name in Config.model_fields:
        values = [setting_as_text(run.details.settings.get(name)) for run in runs]
        if len(set(values)) > 1:
            rows.append([LABELS.get(name, name), *values])
    if len({frozenset(run.details.data.values()) for run in runs}) > 1:
        rows.append(["Images and captions", *(f"{len(run.details.data)}, not the same" for run in runs)])
    if not rows:
        return markup.text("Their settings are the same.")
    return markup.table([["Settings that differ", *(run.name for run in runs)], *rows])
