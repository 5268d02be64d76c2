"""The run that the notebook shows, and what was entered for it. The form, its uploads and the preview share one.

Everything that is entered goes to that run's folder at once, and the runs folder records which run is shown. A folder
that a trainer has used is never moved: renaming such a run copies its inputs into a new one.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from itertools import count
from pathlib import Path
from typing import Any

from nbkit import demo
from nbkit.config import Config
from nbkit.config.schema import MODEL, SettingsError, about, is_remote, read_pasted, sources_of
from nbkit.config.toml import (
    DROPPED,
    FORM_EDITS,
    RUN_CAPTIONS,
    UPLOADED_PHOTOS,
    UPLOADS,
    read_settings,
)
from nbkit.data.captions import keep_captions
from nbkit.data.reading import read_sources
from nbkit.data.uploads import keep_caption_files, keep_photos, set_dropped
from nbkit.errors import Error
from nbkit.storage import drive
from nbkit.storage.files import cause, listed, write_file, writing
from nbkit.storage.run import holds_a_run, is_demo, portable_settings, run_in, summaries_of
from nbkit.ui.feedback import DATASETS_URL, Feedback, exists, feedback_on

# In the runs folder: the run that each kind of form shows, and the runs that are outside this folder.
SHOWN = "shown.json"
# All that the user gives a run, beside its settings.
_INPUTS = (UPLOADS, RUN_CAPTIONS, DROPPED)
# The settings that a new run does not take from the one before it.
_OF_ONE_RUN = ("back_to_step", "branch_from")


class Change(Enum):
    SETTING = auto()
    PHOTOS = auto()
    RENAMED = auto()
    OPENED = auto()
    RELOADED = auto()


class Draft:
    def __init__(self, runs_folder: Path, kind: str, defaults: dict[str, Any]) -> None:
        self._runs_folder, self._kind, self.defaults = runs_folder, kind, defaults
        self._demo = runs_folder / (f"{demo.NAME}-{kind}" if kind else demo.NAME)
        self.listeners: list[Callable[[Change], None]] = []
        # What the last action did beyond the obvious, and why the last write failed.
        self.notice = self.failure = ""
        # After photos have begun a new run: the run that was shown, and its edits.
        self._left: tuple[Path, dict[str, Any]] | None = None
        self._import_format_1()
        self._load(self._first_folder())

    @property
    def name(self) -> str:
        """A run in the runs folder goes by its name, and any other by its path."""
        return self.folder.name if self.folder.parent == self._runs_folder else str(self.folder)

    @property
    def settings(self) -> dict[str, Any]:
        """As they are shown: uploads are relative to the run folder, and numbers may still be text."""
        merged = (self._stored if self._run or self._edits else self._fresh()) | self._edits
        return {name: value for name, value in merged.items() if value is not None}

    @property
    def has_begun(self) -> bool:
        return bool(self._run and self._run.step)

    @property
    def previous_name(self) -> str | None:
        """The run that the latest photos could be added to instead."""
        return self._left[0].name if self._left else None

    def config(self) -> Config:
        """What Run all trains."""
        self.reload()
        if not self.feedback.config:
            raise SettingsError(list(self.feedback.mistakes.items()))
        if self.folder != self._demo:
            self._save()
        return self.feedback.config

    def other_runs(self) -> dict[str, Path]:
        """By their descriptions."""
        folders = [folder for folder in known_folders(self._runs_folder) if folder != self.folder]
        drafts = [folder for folder in folders if exists(folder / FORM_EDITS) and not holds_a_run(folder)]
        described = [(f"{folder.name} (not begun)", folder) for folder in drafts]
        return describe([*described, *((str(run), run.folder) for run in summaries_of(folders))], self._runs_folder)

    def reload(self) -> None:
        """Another cell, or another runtime, may have trained the run."""
        self._read_run()
        self._notify(Change.RELOADED)

    def change(self, name: str, value: Any) -> None:
        """None empties the setting."""
        self._begin_action()
        self._edit(**{name: value})
        if self.folder == self._demo and not is_demo(self.settings):
            self._move_to(self._free_folder())
        else:
            self._save()
            self._notify(Change.SETTING)

    def rename(self, name: str) -> None:
        self._begin_action()
        folder = self._folder_called(name)
        if folder == self.folder:
            self._notify(Change.SETTING)
        elif not (_is_taken(folder) or folder == self._demo):
            self._move_to(folder)
        elif exists(self.folder / FORM_EDITS) and not self._run and self.folder != self._demo:
            raise Error(
                f"There is already a run called {name}, so this one is still {self.name}. Open that from the list."
            )
        else:
            self.open(folder)

    def open(self, folder: Path) -> None:
        self._begin_action()
        if not (_is_taken(folder) or folder == self._demo):
            raise Error(f"There is no longer a run in {folder}.")
        self._leave()
        self._load(folder)
        self._remember_shown()
        self._notify(Change.OPENED)

    def new_run(self) -> None:
        """It keeps the base model, and nothing else."""
        self._begin_action()
        of_model = [name for name in Config.model_fields if about(name).group == MODEL]
        of_model += ["model", "sample_model", "allow_cpu"]
        settings = self._fresh() | {name: value for name, value in self.settings.items() if name in of_model}
        if settings["model"] != demo.NAME and "data" not in self.defaults:
            del settings["data"]
        is_blank = self.folder != self._demo and self.settings == settings and not self._run and not self._has_inputs()
        if not is_blank:
            self._start(self._free_folder(), settings)
        self._notify(Change.OPENED)

    def paste(self, text: str) -> list[str]:
        """A command or a config. The run keeps its name and its photos, and if it has begun, a new one is made."""
        self._catch_up()
        is_own = self.folder != self._demo and not self.has_begun
        keeps_photos = is_own and self._sources() not in ([], [demo.NAME])
        config, notes = read_pasted(text, self._kept_photos() if keeps_photos else {}, self._for_presets())
        self._begin_action()
        settings = config.model_dump(mode="json", exclude_defaults=True, exclude={"output"})
        if config.model == self.settings.get("model") and config.adapter != "none":
            settings.setdefault("sample_model", self.settings.get("sample_model"))
        if keeps_photos:
            settings.setdefault("prompt", self.settings.get("prompt"))
            if not config.concepts and _as_list(config.data) == self._located():
                settings["data"] = self.settings["data"]
            notes.append("The run keeps its photos, in place of any that the text names.")
        elif settings["data"] == os.devnull:
            del settings["data"]
            notes.append("The text names no photos. Add them above.")
        elif "--dataset_name" in text:
            settings["data"] = _with_urls([settings["data"]])
        if is_own:
            self._edit(**dict.fromkeys(self.settings) | settings)
            self._save()
            notes.append(f"The run keeps its name, {self.name}.")
        else:
            folder = self._folder_called(config.output)
            if drive.is_mounted() and not drive.is_on_drive(folder):
                folder = self._runs_folder / folder.name
            self._start(self._free_folder(folder), settings)
            notes.append(f"The text has filled in a new run, {self.name}.")
        self._notify(Change.OPENED)
        return notes

    def _kept_photos(self) -> dict[str, Any]:
        """Uploads get no concepts, which name their sources by paths that change with the run's name."""
        has_uploads = self._located() != self._sources()
        return {"data": self._located()} | ({"concepts": ()} if has_uploads else {})

    def _for_presets(self) -> dict[str, Any]:
        """A config that people share often names no model, photos or output."""
        return {"model": self.settings.get("model", demo.NAME), "data": os.devnull, "output": "my-run"}

    def upload_photos(self, name: str, content: Path) -> str:
        """An image or a zip. Returns the name that it is kept under."""
        self._prepare_for_photos()
        source, kept_as = keep_photos(self.folder, name, content)
        self._add_source(source)
        return kept_as

    def upload_captions(self, name: str, content: Path, kept_as: Mapping[str, str]) -> None:
        """`kept_as` has the names that the photos of the same upload got."""
        if self.folder == self._demo:
            self._move_to(self._free_folder())
        keep_caption_files(self.folder, name, content, self._config_for_photos(), kept_as)
        if self.has_begun:
            self.notice = f"These captions are for the photos of {self.name}. For new photos, upload those first."
        self._save()
        self._notify(Change.PHOTOS)

    def add_folder(self, location: Path) -> None:
        self._prepare_for_photos()
        self._add_source(str(location))

    def add_to_previous(self) -> None:
        """Give the photos that began this run, as the preview has them, to the run before it. Remove this one."""
        if not self._left or self._run:
            raise Error("This run has changed since, so upload the photos again in the other run.")
        (previous, edits), new, sources = self._left, self.folder, self._sources()
        given = read_sources(self._config_for_photos())
        for file in (*listed(new / UPLOADED_PHOTOS), *listed(new / UPLOADS)):
            if file.is_file():
                keep_photos(previous, file.name, file)
        self._begin_action()
        self._load(previous)
        self._edit(**edits)
        self._edit(data=list(dict.fromkeys([*self._sources(), *sources])))
        self._save()
        try:
            captioned = (each for each in (*given.examples, *given.dropped) if each.has_own_caption)
            keep_captions(config := self._config_for_photos(), [(each, each.caption or "") for each in captioned], True)
            dropped = {each.content_digest for each in given.dropped}
            for example in read_sources(config).examples if dropped else ():
                if example.content_digest in dropped:
                    set_dropped(config, example, is_dropped=True)
            if not self.failure:
                shutil.rmtree(new, ignore_errors=True)
        finally:
            self._notify(Change.OPENED)

    def _prepare_for_photos(self) -> None:
        """Photos for a run that has begun are more often a new subject than more of the old one."""
        self._catch_up()
        if self.folder == self._demo:
            self._move_to(self._free_folder())
        elif self.has_begun:
            left, edits = self.folder, self._edits
            dropped = ("data", "repeats", *_OF_ONE_RUN)
            self._start(
                self._free_folder(), {name: item for name, item in self.settings.items() if name not in dropped}
            )
            _forget_edits(left)
            self._left = left, edits
            self.notice = (
                f"{left.name} has already trained, so it stays as it was trained, and these photos begin a new run, "
                f"{self.name}, with the settings shown. Check its Run name and Trigger prompt."
            )
            self._notify(Change.OPENED)

    def _add_source(self, source: str) -> None:
        self._edit(data=list(dict.fromkeys([*(each for each in self._sources() if each != demo.NAME), source])))
        self._save()
        self._notify(Change.PHOTOS)

    def _config_for_photos(self) -> Config:
        """It reads the run's photos even while another setting has a mistake."""
        return self._feedback().config or Config(model=demo.NAME, data=self._located() or demo.NAME, output=self.folder)

    def _move_to(self, folder: Path) -> None:
        """The edits and the inputs follow the name. A run that a trainer has used also keeps its own inputs."""
        old, is_copy, settings = self.folder, holds_a_run(self.folder), self.settings
        drive.require_connected(folder)
        if is_copy:
            settings = {name: value for name, value in settings.items() if name not in _OF_ONE_RUN}
        if "data" in settings:
            settings["data"] = _with_urls(self._sources(), only=self._known_sources())
        present = [name for name in _INPUTS if exists(old / name)]
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            _write_json(folder / FORM_EDITS, settings)
            for name in present:
                if is_copy:
                    (shutil.copytree if name == UPLOADS else shutil.copyfile)(old / name, folder / name)
                else:
                    shutil.move(old / name, folder / name)
        if is_copy and old != self._demo:
            self.notice = (
                f"{folder.name} is a new run, with the settings and photos shown. {old.name} stays as it was trained."
            )
        self._load(folder)
        self._remember_shown()
        _forget_edits(old)
        with suppress(OSError):
            old.rmdir()
        self._notify(Change.RENAMED)

    def _start(self, folder: Path, settings: dict[str, Any]) -> None:
        self._leave()
        drive.require_connected(folder)
        _write_json(folder / FORM_EDITS, settings)
        self._load(folder)
        self._remember_shown()

    def _leave(self) -> None:
        if self.failure:
            self._save()
        if self.failure:
            raise Error(f"{self.name} stays open, because what you entered for it is not saved. {self.failure}")

    def _load(self, folder: Path) -> None:
        self._edits = _read_json(folder / FORM_EDITS)
        self.folder, self.failure = folder, ""
        self._read_run()
        self.feedback = self._feedback()

    def _read_run(self) -> None:
        """Edits that the run has been trained with are no longer edits."""
        self._run, self._stored = run_in(self.folder), {}
        if not self._run:
            return
        stored = self._run.config
        self._stored = stored.model_dump(mode="json", exclude_defaults=True, exclude={"output"})
        own = f"{self.folder}/{UPLOADS}/"
        sources = [
            f"{UPLOADS}/{each.removeprefix(own)}" if each.startswith(own) else each for each, _ in sources_of(stored)
        ]
        self._stored["data"] = sources
        if self._edits and (config := self._feedback().config):
            now, then = portable_settings(config), portable_settings(stored)
            if applied := {name for name in self._edits if now.get(name) == then.get(name)}:
                self._edits = {name: value for name, value in self._edits.items() if name not in applied}
                with suppress(Error):
                    self._write_edits()

    def _edit(self, **changes: Any) -> None:
        self._edits = (self._edits if self._run else self.settings) | changes

    def _save(self) -> None:
        """A failure leaves the edits in memory, and the form says so."""
        try:
            self._edit()
            self._write_edits()
            self._remember_shown()
            self.failure = ""
        except Error as error:
            self.failure = str(error)

    def _write_edits(self) -> None:
        if self._edits:
            _write_json(self.folder / FORM_EDITS, self._edits)
        else:
            _forget_edits(self.folder)

    def _remember_shown(self) -> None:
        record = _read_json(self._runs_folder / SHOWN)
        elsewhere = {each for each in record.get("elsewhere", ()) if exists(each)}
        if self.folder.parent != self._runs_folder:
            elsewhere.add(str(self.folder))
        _write_json(
            self._runs_folder / SHOWN, record | {self._kind or "any": self.name, "elsewhere": sorted(elsewhere)}
        )

    def _first_folder(self) -> Path:
        """The run that was last shown, or else the user's own that was last trained, or else the demo."""
        shown = _read_json(self._runs_folder / SHOWN).get(self._kind or "any")
        if shown and (_is_taken(folder := self._runs_folder / shown) or folder == self._demo):
            return folder
        if shown:
            self.notice = f"The run that was open, {shown}, is no longer there."
        elif "output" in self.defaults and _is_taken(folder := self._folder_called(self.defaults["output"])):
            return folder
        # The plain form can make a run of any kind, so it has to reopen any.
        runs = summaries_of(known_folders(self._runs_folder))
        own = (run.folder for run in runs if not run.is_demo and self._kind in ("", kind_of(run.config)))
        if folder_of_own := next(own, None):
            return folder_of_own
        if "output" in self.defaults:
            return self._folder_called(self.defaults["output"])
        return self._demo if is_demo(self._fresh()) else self._free_folder()

    def _import_format_1(self) -> None:
        """There, the one run that had not begun had its settings in a file of the runs folder."""
        path = self._runs_folder / (f"not-begun-{self._kind}.toml" if self._kind else "not-begun.toml")
        with suppress(Error, OSError, KeyError):
            settings = read_settings(path)
            self.folder = self._folder_called(settings.pop("output"))
            if not (holds_a_run(self.folder) or exists(self.folder / FORM_EDITS)):
                sources = [settings["data"]] if isinstance(settings["data"], str) else settings["data"]
                sources = [each.replace(f"{self.folder}/{UPLOADS}/", f"{UPLOADS}/") for each in _with_urls(sources)]
                _write_json(self.folder / FORM_EDITS, settings | {"data": sources})
                runs = summaries_of(known_folders(self._runs_folder))
                if all(run.is_demo or run.trained_at < path.stat().st_mtime for run in runs):
                    self._remember_shown()
            path.unlink()

    def _fresh(self) -> dict[str, Any]:
        settings = _DEMO | {"goal": None if self._kind == "lcm" else "subject"} | self.defaults
        return {name: value for name, value in settings.items() if value is not None and name != "output"}

    def _feedback(self) -> Feedback:
        settings = self.settings | {"output": str(self.folder)}
        if "data" in settings:
            settings["data"] = self._located()
        return feedback_on(settings, self._run, self._known_sources())

    def _notify(self, change: Change) -> None:
        self.feedback = self._feedback()
        for listener in self.listeners:
            listener(change)

    def _begin_action(self) -> None:
        self.notice, self._left = "", None
        self._catch_up()

    def _catch_up(self) -> None:
        """The run may have begun since it was last read. If Drive is away, saving says so."""
        with suppress(Error):
            self._read_run()

    def _sources(self) -> list[str]:
        return _as_list(self.settings.get("data"))

    def _located(self) -> list[str]:
        is_upload = re.compile(f"{UPLOADS}/[^/]+").fullmatch
        return [str(self.folder / each) if is_upload(each) and not exists(each) else each for each in self._sources()]

    def _known_sources(self) -> list[str]:
        return [*_as_list(self._stored.get("data")), *_as_list(self.defaults.get("data"))]

    def _has_inputs(self) -> bool:
        return any(exists(self.folder / name) for name in _INPUTS)

    def _folder_called(self, name: str) -> Path:
        if not name.strip():
            raise Error("A run needs a Run name.")
        folder = Path(os.path.normpath(self._runs_folder / os.path.expanduser(name)))  # noqa: PTH111 (never raises)
        is_nested = any(_is_taken(parent) for parent in folder.parents)
        if "\0" in name or self._runs_folder.is_relative_to(folder) or is_nested or os.path.isfile(folder):  # noqa: PTH113
            raise Error(f"{name} cannot be a run's folder. Give a plain Run name, such as my-toy.")
        return folder

    def _free_folder(self, wanted: Path | None = None) -> Path:
        wanted = wanted or self._runs_folder / "my-run"
        folders = (wanted.with_name(f"{wanted.name}-{number}") if number > 1 else wanted for number in count(1))
        return next(folder for folder in folders if not _is_taken(folder) and folder != self._demo)


_DEMO: dict[str, Any] = {"model": demo.NAME, "data": demo.NAME}
# This kernel's, by runs folder and kind of run, so that running the form's cell again shows the same one.
_drafts: dict[tuple[Path, str], Draft] = {}


def draft_for(runs_folder: Path, defaults: dict[str, Any]) -> Draft:
    """`defaults` are the settings of a new run."""
    config = Config(**_DEMO | {"output": demo.NAME} | defaults)
    key, defaults = (runs_folder, kind_of(config)), config.model_dump(mode="json", include=set(defaults))
    if key in _drafts:
        _drafts[key].defaults = defaults
    else:
        _drafts[key] = Draft(*key, defaults)
    return _drafts[key]


def draft_showing(folder: Path) -> Draft | None:
    return next((draft for draft in _drafts.values() if draft.folder == folder), None)


def known_folders(runs_folder: Path) -> list[Path]:
    """Those in the runs folder, and the runs elsewhere that a form has shown."""
    return [*sorted(runs_folder.glob("*")), *map(Path, _read_json(runs_folder / SHOWN).get("elsewhere", ()))]


def describe(runs: Iterable[tuple[str, Path]], runs_folder: Path) -> dict[str, Path]:
    """Runs outside the runs folder may share a name, so theirs also say where they are."""
    return {text if path.parent == runs_folder else f"{text} in {path.parent}": path for text, path in runs}


def kind_of(config: Config) -> str:
    if config.lcm:
        return "lcm"
    return "finetune" if config.adapter == "none" else ""


def _is_taken(folder: Path) -> bool:
    return holds_a_run(folder) or any(exists(folder / name) for name in (FORM_EDITS, *_INPUTS))


def _as_list(sources: str | Sequence[str] | None) -> list[str]:
    return [sources] if isinstance(sources, str) else list(sources or ())


def _with_urls(sources: list[str], only: Collection[str] | None = None) -> list[str]:
    """Spells datasets' ids as URLs, which the form cannot take for mistyped paths."""
    ids = {each for each in sources if is_remote(each) and "://" not in each and not each.startswith(f"{UPLOADS}/")}
    return [DATASETS_URL + each if each in ids and (only is None or each in only) else each for each in sources]


def _forget_edits(folder: Path) -> None:
    with suppress(OSError):
        (folder / FORM_EDITS).unlink()


def _read_json(path: Path) -> dict[str, Any]:
    """A file that Drive has cut short counts as empty. One that cannot be read does not."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    except OSError as error:
        raise Error(f"Cannot read {path}: {cause(error)}. Reconnect its drive, and try again.") from None
    return content if isinstance(content, dict) else {}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    # Each rewrite is another chance for a disconnect to leave Drive with an empty file.
    if _read_json(path) != content:
        write_file(path, json.dumps(content, indent=1).encode())
