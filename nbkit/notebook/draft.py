"""The run that the notebook shows, and what was entered for it. The form, its uploads and the preview share one.

Everything that is entered is stored at once, and the runs folder records which run is shown. Uploads stay where they
were first put, so renaming a run only carries its lists to another folder. One that a trainer has used keeps its own.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum, auto
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from nbkit import demo
from nbkit.config import Config
from nbkit.config.schema import MODEL, about, is_remote, sources_of
from nbkit.config.validation import SettingsError
from nbkit.data.dataset import Example
from nbkit.data.reading import read_sources
from nbkit.data.tables import as_list
from nbkit.data.uploaded_captions import has_waiting_captions, keep_uploaded
from nbkit.errors import Error
from nbkit.notebook import runs
from nbkit.notebook.feedback import Feedback, feedback_on
from nbkit.notebook.sources import settings_of, with_urls
from nbkit.objectives import Denoising, objective_of
from nbkit.storage import drive, migrations
from nbkit.storage.files import writing
from nbkit.storage.inputs import copy_lists, exists, holds_a_run
from nbkit.storage.run import RunSummary, run_in, summaries_of
from nbkit.storage.settings import fetch_inputs, is_demo, portable_settings, with_locations

# The settings that a new run does not take from the one before it.
OF_ONE_RUN = ("back_to_step", "branch_from")
_DEMO: dict[str, Any] = {"model": demo.NAME, "data": demo.NAME}


class Change(Enum):
    SETTING = auto()
    PHOTOS = auto()
    RENAMED = auto()
    OPENED = auto()
    RELOADED = auto()


class EarlyCaptions(NamedTuple):
    """Captions that came alone to a started run. They may turn out to be for photos that come next."""

    run: Path
    rows_before: dict[str, dict[str, Any]]
    texts: dict[str, str]


class Draft:
    def __init__(self, runs_folder: Path, kind: str, defaults: dict[str, Any]) -> None:
        self.runs, self._kind, self.defaults = runs.Runs(runs_folder), kind, defaults
        self._demo = runs_folder / (f"{demo.NAME}-{kind}" if kind else demo.NAME)
        # By the kind of view, so that a newer one replaces the older.
        self.listeners: dict[str, Callable[[Change], None]] = {}
        # What a trainer has stored in the folder, and what was entered since.
        self.run: RunSummary | None = None
        self.edits: dict[str, Any] = {}
        # What the last action did beyond the obvious, and why the last write failed.
        self.notice = self.failure = ""
        # What one upload leaves for the next: the folder of loose photos, and captions that came ahead of theirs.
        self.album: Path | None = None
        self.early_captions: EarlyCaptions | None = None
        # From when photos make a new run until the next action: the run that was shown, and its edits.
        self.previous: tuple[Path, dict[str, Any]] | None = None
        migrations.adopt_unstarted_run(runs_folder, kind, self._adopt)
        self.load(self._first_folder())

    @property
    def name(self) -> str:
        return self.runs.name_of(self.folder)

    @property
    def settings(self) -> dict[str, Any]:
        """As they are shown: numbers may still be text."""
        merged = (self._stored if self.run or self.edits else self._fresh()) | self.edits
        return {name: value for name, value in merged.items() if value is not None}

    @property
    def has_started(self) -> bool:
        return bool(self.run and self.run.step)

    @property
    def is_the_demo(self) -> bool:
        return self.folder == self._demo

    def config(self) -> Config:
        """What Run all trains."""
        self.reload()
        if not (config := self.feedback.config):
            raise SettingsError(list(self.feedback.mistakes.items()))
        if not self.is_the_demo:
            self.save()
        self.early_captions = None
        if has_waiting_captions(config):  # their photos' folder may have been typed since
            keep_uploaded(config, {}, self.examples(), {})
        return config

    def other_runs(self) -> dict[str, str]:
        folders = [folder for folder in self.runs.folders() if folder != self.folder]
        unstarted = (folder for folder in folders if runs.has_edits(folder) and not holds_a_run(folder))
        drafts = [(f"{folder.name} (not started)", folder) for folder in unstarted]
        return self.runs.described([*drafts, *((str(run), run.folder) for run in summaries_of(folders))])

    # The user's actions.

    def reload(self) -> None:
        """Another cell, or another runtime, may have trained the run."""
        self._read_run()
        self.notify(Change.RELOADED)

    def change(self, name: str, value: Any) -> None:
        """None empties the setting."""
        self.begin_action()
        self.edit({name: value})
        if self.is_the_demo and not is_demo(self.settings):
            self.move_to(self.free_folder())
        else:
            self.save()
            self.notify(Change.SETTING)

    def rename(self, name: str) -> None:
        self.begin_action()
        self.runs.refresh()
        folder, flat = self.runs.folder_called(name), runs.flat(name)
        if flat != name and not runs.is_taken(folder):
            raise Error(f"A Run name cannot have a slash. Try {flat}, or give a whole path that starts with /.")
        if folder == self.folder:
            self.notify(Change.SETTING)
        elif not self._can_open(folder):
            self.move_to(folder)
        elif runs.has_edits(self.folder) and not self.run and not self.is_the_demo:
            raise Error(
                f"There is already a run called {name}, so this one is still {self.name}. Open that from the list."
            )
        else:
            self.open(folder)

    def open(self, folder: Path) -> None:
        self.begin_action()
        if not self._can_open(folder):
            raise Error(f"There is no longer a run in {folder}.")
        self._require_saved()
        self._show(folder)
        self.notify(Change.OPENED)

    def new_run(self) -> None:
        """It keeps the base model, and nothing else."""
        self.begin_action()
        of_model = [name for name in Config.model_fields if about(name).group == MODEL]
        of_model += ["model", "sample_model", "allow_cpu"]
        settings = self._fresh() | {name: value for name, value in self.settings.items() if name in of_model}
        if settings["model"] != demo.NAME and "data" not in self.defaults:
            del settings["data"]
        if self.is_the_demo or self.run or self.settings != settings or runs.has_inputs(self.folder):
            self.create(self.free_folder(), settings)
        self.notify(Change.OPENED)

    # The steps of an action. Pasting and uploading are made of them too.

    def begin_action(self) -> None:
        self.notice, self.previous = "", None
        self.catch_up()

    def catch_up(self) -> None:
        """The run may have started since it was last read. If Drive is away, saving says so."""
        with suppress(Error):
            self._read_run()

    def edit(self, changes: Mapping[str, Any]) -> None:
        """Until a trainer has stored the run's settings, its edits hold them all."""
        self.edits = {**(self.edits if self.run else self.settings), **changes}

    def save(self) -> None:
        """A failure leaves the edits in memory, and the form says so."""
        try:
            self.edit({})
            runs.write_edits(self.folder, self.edits)
            self.runs.remember_shown(self._kind, self.folder)
            self.failure = ""
        except Error as error:
            self.failure = str(error)

    def notify(self, change: Change) -> None:
        self.feedback = self._feedback()
        for listener in self.listeners.values():
            listener(change)

    def load(self, folder: Path) -> None:
        self.edits = runs.read_edits(folder)
        self.folder, self.failure = folder, ""
        self._read_run()
        fetch_inputs(self.settings)
        self.feedback = self._feedback()

    def create(self, folder: Path, settings: dict[str, Any]) -> None:
        """Turns to a new run."""
        self._require_saved()
        drive.require_connected(folder)
        runs.write_edits(folder, settings)
        self._show(folder)

    def move_to(self, folder: Path) -> None:
        """The edits and the lists follow the name. A run that a trainer has used also keeps its own lists."""
        old, is_copy, settings = self.folder, holds_a_run(self.folder), self.settings
        drive.require_connected(folder)
        if is_copy:
            settings = {name: value for name, value in settings.items() if name not in OF_ONE_RUN}
        if "data" in settings:
            settings["data"] = with_urls(self.sources(), only=self._known_sources())
        moved = with_locations(settings, lambda _, location: migrations.with_own_upload_moved(location, old, folder))
        runs.write_edits(folder, moved)
        try:
            with writing(folder):
                migrations.copy_own_uploads(old, folder)
            config = self.config_for_photos()
            copy_lists(config if is_copy else config.replace(branch_from=None), folder)
        except Error:
            runs.forget(folder)
            raise
        self._show(folder)
        if not is_copy:
            migrations.remove_copied_uploads(old, folder)
        runs.forget(old, with_lists=not is_copy)
        if is_copy and old != self._demo:
            self.notice = (
                f"{folder.name} is a new run, with the settings and photos shown. {old.name} stays as it was trained."
            )
        self.notify(Change.RENAMED)

    def free_folder(self, wanted: Path | None = None) -> Path:
        self.runs.refresh()
        wanted = wanted or self.runs.path / "my-run"
        folders = (wanted.with_name(f"{wanted.name}-{number}") if number > 1 else wanted for number in count(1))
        return next(folder for folder in folders if not self._can_open(folder))

    # Its photos.

    def sources(self) -> list[str]:
        return as_list(self.settings.get("data"))

    def missing_sources(self) -> list[str]:
        """Those that lead nowhere. One on a Drive that is away may come back."""
        known = [each for each in self._known_sources() if is_remote(each)]
        local = (each for each in self.sources() if each not in (demo.NAME, *known) and "://" not in each)
        return [each for each in local if not (exists(each) or drive.is_cut_off(Path(each)))]

    def present_sources(self) -> list[str]:
        missing = self.missing_sources()
        return [each for each in self.sources() if each not in missing]

    def config_for_photos(self) -> Config:
        """It reads the run's photos and lists even while another setting has a mistake."""
        return self._feedback().config or Config(
            model=demo.NAME,
            data=self.present_sources() or demo.NAME,
            output=self.folder,
            branch_from=self.settings.get("branch_from"),
        )

    def examples(self) -> list[Example]:
        """Those of each source that can be read, dropped or not."""
        config, examples = self.config_for_photos(), list[Example]()
        with suppress(Error):
            dataset = read_sources(config)
            return [*dataset.examples, *dataset.dropped]
        for source, _ in sources_of(config):
            with suppress(Error):
                dataset = read_sources(config.replace(data=source, repeats=1, concepts=()))
                examples += [*dataset.examples, *dataset.dropped]
        return examples

    def _known_sources(self) -> list[str]:
        return [*as_list(self._stored.get("data")), *as_list(self.defaults.get("data"))]

    def _can_open(self, folder: Path) -> bool:
        return folder == self._demo or runs.is_taken(folder)

    def _show(self, folder: Path) -> None:
        self.load(folder)
        self.runs.remember_shown(self._kind, folder)

    def _require_saved(self) -> None:
        if self.failure:
            self.save()
        if self.failure:
            raise Error(f"{self.name} stays open, because what you entered for it is not saved. {self.failure}")

    def _read_run(self) -> None:
        """Edits that the run has been trained with are no longer edits."""
        self.run, self._stored = run_in(self.folder), {}
        if not self.run:
            return
        stored = self.run.config
        self._stored = settings_of(stored) | {"data": as_list(stored.data)}
        if self.edits and (config := self._feedback().config):
            now, then = portable_settings(config), portable_settings(stored)
            if applied := {name for name in self.edits if now.get(name) == then.get(name)}:
                self.edits = {name: value for name, value in self.edits.items() if name not in applied}
                with suppress(Error):
                    runs.write_edits(self.folder, self.edits)

    def _first_folder(self) -> Path:
        """The run that was last shown, or else the user's own that was last trained, or else the demo."""
        if shown := self.runs.last_shown(self._kind):
            if self._can_open(folder := self.runs.path / shown):
                return folder
            self.notice = f"The run that was open, {shown}, is no longer there."
        elif "output" in self.defaults and runs.is_taken(folder := self._default_folder()):
            return folder
        for run in self.runs.summaries():
            # The plain form can make a run of any kind, so it has to reopen any.
            if not run.is_demo and self._kind in ("", _kind_of(run.config)):
                return run.folder
        if "output" in self.defaults:
            return self._default_folder()
        return self._demo if is_demo(self._fresh()) else self.free_folder()

    def _default_folder(self) -> Path:
        folder = self.runs.folder_called(name := self.defaults["output"])
        return folder if runs.is_taken(folder) else self.runs.folder_called(runs.flat(name))

    def _adopt(self, name: str, settings: dict[str, Any], saved_at: float) -> None:
        """Gives settings a run's folder, unless that has its own, and shows it unless another was trained since."""
        folder = self.runs.folder_called(name)
        if not (holds_a_run(folder) or runs.has_edits(folder)):
            runs.write_edits(folder, settings | {"data": with_urls(as_list(settings["data"]))})
            if all(run.is_demo or run.trained_at < saved_at for run in self.runs.summaries()):
                self.runs.remember_shown(self._kind, folder)

    def _fresh(self) -> dict[str, Any]:
        settings = _DEMO | self.defaults
        return {name: value for name, value in settings.items() if value is not None and name != "output"}

    def _feedback(self) -> Feedback:
        return feedback_on(self.settings | {"output": str(self.folder)}, self.run, self._known_sources())


# This kernel's, by runs folder and kind of run, so that running the form's cell again shows the same one.
_drafts: dict[tuple[Path, str], Draft] = {}


def draft_for(runs_folder: Path, given: dict[str, Any]) -> Draft:
    """`given` has the settings of a new run."""
    config = Config(**_DEMO | {"output": demo.NAME} | given)
    goal = "subject" if objective_of(config).learns_subject else None
    key, defaults = (runs_folder, _kind_of(config)), {"goal": goal} | config.model_dump(mode="json", include=set(given))
    if key in _drafts:
        _drafts[key].defaults = defaults
    else:
        _drafts[key] = Draft(*key, defaults)
    return _drafts[key]


def draft_showing(folder: Path) -> Draft | None:
    return next((draft for draft in _drafts.values() if draft.folder == folder), None)


def _kind_of(config: Config) -> str:
    """Each notebook's form keeps to runs of its own kind. The runs folder records this name."""
    if not isinstance(objective := objective_of(config), Denoising):
        return objective.name
    return "finetune" if config.is_full_fine_tune else ""
