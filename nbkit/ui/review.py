"""`nbkit.Review`: any run, to compare its steps and export from."""

import os
from pathlib import Path

import ipywidgets as widgets

from nbkit import demo, sheet
from nbkit.config import Config
from nbkit.errors import Error
from nbkit.training.events import Note
from nbkit.training.gallery import Gallery
from nbkit.training.saved_run import SavedRun
from nbkit.ui import parts
from nbkit.ui.drive import runs_folder
from nbkit.ui.gallery import RunGallery
from nbkit.ui.runs import runs_in
from nbkit.ui.screen import screen
from nbkit.ui.trainer import Trainer

_SHORT_DEMO = {"model": demo.NAME, "data": demo.NAME, "steps": 120, "sample_every": 30}
# The run last chosen in this kernel, by runs folder, so that Run all keeps it.
_chosen: dict[Path, Path] = {}


class Review(SavedRun, parts.Shown):
    """Opens the run in `folder`, or else the latest, and shows a list of the others. It loads no model.

    With no run to open, it trains a short one on the demo.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(folder, str | os.PathLike | None):
            raise Error(f"A run's folder is needed here, not a {type(folder).__name__}.")
        self._runs = runs_folder()
        runs = [run for run in runs_in(self._runs) if run.step]
        self._state, message = widgets.HTML(), widgets.HTML()
        self._open(
            self._located(folder) if folder else _chosen.get(self._runs) or (runs and runs[0].folder) or self._demo()
        )

        def choose(location: str) -> None:
            with parts.reporting_to(message):
                self._open(path := self._located(location.strip()))
                _chosen[self._runs] = path
                message.value = sheet.text("Run the next cell to see its gallery.", sheet.MUTED)

        listed = widgets.Dropdown(options=[("Open another run…", ""), *((str(run), str(run.folder)) for run in runs)])
        typed = widgets.Text(placeholder="or type any run's folder, and press Enter", continuous_update=False)
        for entry in (listed, typed):
            parts.when_chosen(entry, choose)
        self.widget = parts.panel(self._state, parts.row(listed, typed), message)
        self._show()

    @property
    def gallery(self) -> Gallery:
        """Every sample of the run."""
        # Its buttons stay with this run, whichever is opened next.
        return RunGallery.of(super().gallery, None, self._folder.path, self._history)

    def _located(self, location: str | os.PathLike[str]) -> Path:
        """As in the form, a name alone is a folder in the runs folder."""
        path = Path(location).expanduser()
        return path if path.exists() and not (self._runs / path).exists() else self._runs / path

    def _open(self, folder: Path) -> None:
        # All or nothing, so that a folder which cannot be opened leaves the earlier one open.
        vars(self).update(vars(opened := SavedRun(folder, screen())))
        self._state.value = sheet.notice(repr(opened), sheet.GOOD)

    def _demo(self) -> Path:
        screen()(Note("There is no run to open, so this trains a short one on the demo."))
        Trainer(Config(**_SHORT_DEMO, output=(folder := self._runs / "demo-review"))).run()
        return folder
