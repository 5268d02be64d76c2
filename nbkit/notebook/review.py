"""`nbkit.Review`: any run, to compare its steps and export from. It needs no GPU, and disturbs no trainer."""

import os
from collections.abc import Hashable
from pathlib import Path

from nbkit import demo, markup
from nbkit.config import Config
from nbkit.errors import Error
from nbkit.events import say, warning
from nbkit.export.result import Result, stored_result
from nbkit.notebook import parts
from nbkit.notebook.comparison import RunChooser, trained_runs
from nbkit.notebook.display import announce_run
from nbkit.notebook.drive import runs_folder
from nbkit.results import Results, RunGallery
from nbkit.storage.history import History
from nbkit.storage.run import Run
from nbkit.trainer import Trainer

_SHORT_DEMO = {"model": demo.NAME, "data": demo.NAME, "steps": 120, "sample_every": 30}
# The run last chosen in this kernel, by runs folder, so that Run all keeps it.
_chosen: dict[Path, Path] = {}


class Review(Results, parts.Shown):
    """Opens the run in `folder`, or else the last trained, and shows a list of the others. It loads no model.

    With no run to open, it trains a short one on the demo.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(folder, str | os.PathLike | None):
            raise Error(f"A run's folder is needed here, not a {type(folder).__name__}.")
        self._runs_folder = runs_folder()
        self._chooser = RunChooser(self._runs_folder, self._choose)
        if folder:
            self._open(self._located(folder))
        else:
            self._open_the_latest()
        self.widget = self._chooser.widget
        self._show()

    def __repr__(self) -> str:
        steps = max(self._details.settings["steps"], self.global_step)
        return f"The run in {self._run.path} has reached step {self.global_step} of {steps}."

    @property
    def global_step(self) -> int:
        return len(self._branch.history)

    @property
    def gallery(self) -> RunGallery:
        """Every sample of the run."""
        return RunGallery.of(self._run, self._branch, self.config, self)

    @property
    def _subject(self) -> Hashable:
        return self._chooser.key

    @property
    def _history(self) -> History:
        return self._branch.history

    def _version(self) -> Hashable:
        return self._run.path, self._details.lineage

    def _static_html(self) -> str:
        return markup.text("Run this cell to open and compare runs.", markup.MUTED)

    def _display(self) -> None:
        self._chooser.saved.show()
        super()._display()

    def _result(self, step: int | None) -> Result:
        return stored_result(self._run, self._details, self._branch, step)

    def _choose(self, location: str) -> None:
        self._open(path := self._located(location))
        _chosen[self._runs_folder] = path
        # Its gallery follows at once, so that the button there exports the run that is named here.
        parts.run_after_cell()

    def _open_the_latest(self) -> None:
        chosen = [_chosen[self._runs_folder]] if self._runs_folder in _chosen else []
        for folder in dict.fromkeys([*chosen, *(run.folder for run in trained_runs(self._runs_folder))]):
            try:
                return self._open(folder)
            except Error as error:
                say(warning(f"{folder.name} cannot be opened. {error}"))
        self._open(self._demo())

    def _located(self, location: str | os.PathLike[str]) -> Path:
        """As in the form, a name alone is a folder in the runs folder."""
        path = Path(location).expanduser()
        return path if path.exists() and not (self._runs_folder / path).exists() else self._runs_folder / path

    def _open(self, folder: Path) -> None:
        # Read everything first, so that a folder which cannot be opened leaves the earlier one open.
        details, branch = (run := Run(folder)).latest()
        self.config = Config(**details.config, output=run.path)
        self._run, self._details, self._branch = run, details, branch
        self._chooser.show(run.path, repr(self), details.config)
        announce_run(run.path, branch.history)

    def _demo(self) -> Path:
        say("There is no run to open, so this trains a short one on the demo.")
        Trainer(Config(**_SHORT_DEMO, output=(folder := self._runs_folder / "demo-review"))).run()
        return folder
