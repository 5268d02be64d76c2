"""`nbkit.Review`: any run, to compare its steps and export from. It needs no GPU, and disturbs no trainer."""

import os
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path

from nbkit import demo, markup
from nbkit.config import Config
from nbkit.errors import Error
from nbkit.events import say, warning
from nbkit.export.result import Result, stored_result
from nbkit.notebook import cells, parts, widgets
from nbkit.notebook.comparison import side_by_side
from nbkit.notebook.display import announce_run
from nbkit.notebook.figures import COLOURS, settings_table
from nbkit.notebook.live import LiveOutput
from nbkit.notebook.runs import Runs
from nbkit.results import Results, RunGallery
from nbkit.storage.history import History
from nbkit.storage.places import runs_folder
from nbkit.storage.run import Run, RunSummary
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
        self._runs, self._key, self._saved = Runs(runs_folder()), ("review", object()), LiveOutput()
        self._compared: list[Path] = []
        self._state, self._message, self._comparison = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._to_open, self._to_compare = widgets.Dropdown(), widgets.Dropdown()
        typed = widgets.Text(placeholder="or type any run's folder, and press Enter", continuous_update=False)
        for entry, action in ((self._to_open, self._choose), (typed, self._choose), (self._to_compare, self._compare)):
            parts.when_chosen(entry, partial(self._acting, action))
        self._stop = parts.button("Stop comparing", lambda: self._show_beside([]), self._message)
        rows = parts.row(self._to_open, typed), parts.row(self._to_compare, self._stop)
        self.widget = parts.panel(self._state, *rows, self._message, self._comparison, key=self._key)
        if folder:
            self._open(self._located(folder))
        else:
            self._open_the_latest()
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
        return self._key

    @property
    def _history(self) -> History:
        return self._branch.history

    def _version(self) -> Hashable:
        return self._run.path, self._details.lineage

    def _static_html(self) -> str:
        return markup.muted("Run this cell to open and compare runs.")

    def _display(self) -> None:
        self._saved.show()
        super()._display()

    def _result(self, step: int | None) -> Result:
        return stored_result(self._run, self._details, self._branch, step)

    def _acting(self, action: Callable[[str], None], location: str) -> None:
        with parts.reporting_to(self._message):
            action(location.strip())
        self._list_runs()

    def _choose(self, location: str) -> None:
        self._open(path := self._located(location))
        _chosen[self._runs.path] = path
        # Its gallery follows at once, so that the button there exports the run that is named here.
        cells.refresh_views()

    def _open_the_latest(self) -> None:
        chosen = [_chosen[self._runs.path]] if self._runs.path in _chosen else []
        for folder in dict.fromkeys([*chosen, *(run.folder for run in self._trained_runs())]):
            try:
                return self._open(folder)
            except Error as error:
                say(warning(f"{folder.name} cannot be opened. {error}"))
        self._open(self._demo())

    def _located(self, location: str | os.PathLike[str]) -> Path:
        """As in the form, a name alone is a folder in the runs folder."""
        path = Path(location).expanduser()
        is_a_path = path.exists() or len(path.parts) > 1
        return path if is_a_path and not (self._runs.path / path).exists() else self._runs.path / path

    def _open(self, folder: Path) -> None:
        # Read everything first, so that a folder which cannot be opened leaves the earlier one open.
        details, branch = (run := Run(folder)).latest()
        self.config = Config(**details.config, output=run.path)
        self._run, self._details, self._branch = run, details, branch
        self._state.value = markup.notice(repr(self), markup.GOOD)
        self._show_beside([])
        announce_run(run.path, branch.history)

    def _compare(self, location: str) -> None:
        if len(self._compared) + 1 == len(COLOURS):
            raise Error(f"Up to {len(COLOURS)} runs fit side by side. Press Stop comparing, and choose again.")
        self._show_beside([*self._compared, Path(location)])

    def _show_beside(self, others: list[Path]) -> None:
        self._comparison.value = side_by_side([self._run.path, *others]) if others else ""
        self._compared, settings = others, markup.folded("Settings", settings_table(self._details.config))
        self._saved.set(parts.saved_copy(self._key, self._state.value + settings + self._comparison.value))
        parts.set_visible(self._stop, bool(others))
        self._list_runs()

    def _list_runs(self) -> None:
        runs = (run for run in self._trained_runs() if run.folder.resolve() != self._run.path)
        others = self._runs.described((str(run), run.folder) for run in runs)
        parts.set_options(self._to_open, "Open another run…", others)
        addable = {f"+ {text}": path for text, path in others.items() if Path(path) not in self._compared}
        parts.set_options(self._to_compare, "Compare with…", addable)

    def _trained_runs(self) -> list[RunSummary]:
        return [run for run in self._runs.summaries() if run.step]

    def _demo(self) -> Path:
        say("There is no run to open, so this trains a short one on the demo.")
        Trainer(Config(**_SHORT_DEMO, output=(folder := self._runs.path / "demo-review"))).run()
        return folder
