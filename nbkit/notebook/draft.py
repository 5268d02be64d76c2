"""The run that the notebook shows, and what was entered for it. The form, its uploads and the preview share one.

Everything that is entered is stored at once, and the runs folder records which run is shown. Uploads stay where they
were first put, so renaming a run only carries its lists to another folder. One that a trainer has used keeps its own.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from enum import Enum, auto
from itertools import count
from pathlib import Path, PureWindowsPath
from typing import Any

from nbkit import demo
from nbkit.config import Config
from nbkit.config.schema import MODEL, SettingsError, about, is_remote, read_pasted, sources_of
from nbkit.config.toml import DROPPED, FORM_EDITS, RUN_CAPTIONS, UPLOADS, read_settings
from nbkit.data import captions, drops, uploads
from nbkit.data.dataset import Example
from nbkit.data.reading import read_sources
from nbkit.data.uploaded_captions import has_waiting_captions, keep_uploaded, names_any, read_captions
from nbkit.data.uploads import MOST_NAME_BYTES
from nbkit.errors import Error, some_of
from nbkit.notebook.feedback import DATASETS_URL, Feedback, feedback_on
from nbkit.notebook.sources import (
    as_list,
    read_pasted_for,
    settings_of,
    with_source,
    without_missing_classes,
    without_sources,
)
from nbkit.objectives import Denoising, objective_of
from nbkit.storage import drive
from nbkit.storage.files import cause, remove_if_same, set_aside, write_file, writing
from nbkit.storage.inputs import copy_lists, exists, holds_a_run, is_upload
from nbkit.storage.run import is_demo, portable_settings, run_in, summaries_of, with_locations, with_moved_uploads

# In the runs folder: the run that each kind of form shows, and the runs that are outside this folder.
SHOWN = "shown.json"
# What a run holds of the user's, beside its settings. Only earlier releases kept uploads there.
_INPUTS = (RUN_CAPTIONS, DROPPED, UPLOADS)
# The settings that a new run does not take from the one before it.
_OF_ONE_RUN = ("back_to_step", "branch_from")
# Nor these, if it has new photos: those of the sources, and unless they were typed since it trained, of the subject.
_OF_SOURCES = ("data", "repeats", "concepts")
_OF_SUBJECT = {"trigger", "placeholders", "sample_prompts", "class_prompt", "class_data", "start_from", "masks"}
_OF_SUBJECT |= {"references", "image_column", "caption_column", "data_subset"}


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
        # Where loose photos go. Once a trainer has used it, it must not change.
        self._album: Path | None = None
        # The missing sources that the current upload has not taken the place of, and will not keep waiting.
        self._outdated: list[str] = []
        # Captions that have just come alone to a run that has begun: its folder, its rows before them, and their texts.
        self._early: tuple[Path, dict[str, dict[str, Any]], Mapping[str, str]] | None = None
        self._import_format_1()
        self._load(self._first_folder())

    @property
    def name(self) -> str:
        """A run in the runs folder goes by its name, and any other by its path."""
        return self.folder.name if self.folder.parent == self._runs_folder else str(self.folder)

    @property
    def settings(self) -> dict[str, Any]:
        """As they are shown: numbers may still be text."""
        merged = (self._stored if self._run or self._edits else self._fresh()) | self._edits
        return {name: value for name, value in merged.items() if value is not None}

    @property
    def has_started(self) -> bool:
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
        self._early = None
        if has_waiting_captions(self.feedback.config):  # their photos' folder may have been typed since
            self._match_captions({}, {})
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
        if _has_slash(name) and not _is_taken(folder):
            raise Error(f"A Run name cannot have a slash. Try {_flat(name)}, or give a whole path that starts with /.")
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
        is_own = self.folder != self._demo and not self.has_started
        photos = [each for each in self._present() if each != demo.NAME] if is_own else []
        if is_own:
            config, notes = read_pasted_for(photos, text, self._for_presets(), self._runs_folder)
        else:
            config, notes = read_pasted(text, {}, self._for_presets())
        self._begin_action()
        settings = settings_of(config)
        if config.model == self.settings.get("model") and not config.is_full_fine_tune:
            settings.setdefault("sample_model", self.settings.get("sample_model"))
        if photos:
            settings.setdefault("prompt", self.settings.get("prompt"))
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
            folder = self._folder_called(_flat(config.output))
            if drive.is_mounted() and not drive.is_on_drive(folder):
                folder = self._runs_folder / folder.name
            self._start(self._free_folder(folder), settings)
            notes.append(f"The text has filled in a new run, {self.name}.")
        self._notify(Change.OPENED)
        return notes

    def _for_presets(self) -> dict[str, Any]:
        """A config that people share often names no model, photos or output."""
        return {"model": self.settings.get("model", demo.NAME), "data": os.devnull, "output": "my-run"}

    def begin_upload(self) -> None:
        runs = summaries_of(known_folders(self._runs_folder)) if self._album else []
        if any(str(self._album) in as_list(run.config.data) for run in runs):
            self._album = None

    def upload_photos(self, name: str, content: Path) -> str | None:
        """An image or a zip. Returns what the user should know of it, or None if the run has it already."""
        kept = uploads.store(self._runs_folder, name, content) if uploads.is_zip(name) else None
        self._catch_up()
        own = [Path(each) for each in self._sources() if is_upload(each)]
        if uploads.is_among(own, name, content):
            self._notify(Change.PHOTOS)
            return None
        if kept:
            self._prepare_for_photos()
            is_namesake = any(Path(each).name == kept.name for each in self._sources() if exists(each))
            self._add_source(kept)
            both = f"The run now has two zips called {kept.name}. To leave one out, delete its line under Photos."
            return both if is_namesake else ""
        if self.has_started or self._album not in own:
            self._album = None
        album = self._album or uploads.new_album(self._runs_folder)
        kept_as = uploads.add_to_album(album, name, content)
        self._prepare_for_photos()
        self._album = album
        self._add_source(album)
        return f"{name} is kept as {kept_as}." if kept_as != name else ""

    def store_captions(self, name: str, content: Path) -> dict[str, str]:
        """Returns what the file says, for `finish_upload`."""
        texts = read_captions(name, content, self._config_for_photos())
        uploads.store(self._runs_folder, name, content)
        return texts

    def finish_upload(self, texts: Mapping[str, str], arrived: Mapping[str, str]) -> list[str]:
        """Takes all its captions, and its photos' names by digest. Returns a note for whatever is not used."""
        self._catch_up()
        if self.folder == self._demo:
            self._move_to(self._free_folder())
        notes = self._leave_out_missing() if arrived or not texts else []
        early, self._early = self._early, None
        if early and self._left and early[0] == self._left[0] and names_any(early[2], arrived.values()):
            _take_back_captions(*early[:2])
            texts = {**early[2], **texts}
            notes.append(
                f"The captions that came just before go to these photos, and {early[0].name} has its own back."
            )
        elif self.has_started and texts:
            before = (
                early[1:]
                if early and early[0] == self.folder
                else (captions.run_captions(self._config_for_photos()), {})
            )
            self._early = self.folder, before[0], {**before[1], **texts}
            self.notice = f"These captions go to {self.name}. If they are for new photos, upload those next."
        notes += self._match_captions(texts, arrived)
        self._save()
        self._notify(Change.PHOTOS)
        return notes

    def add_folder(self, location: Path) -> None:
        if str(location) not in self._sources():
            self._prepare_for_photos()
            self._add_source(location)
            arrived = {each.content_digest: each.name for each in self._examples()} if self._early else {}
            notes = self.finish_upload({}, arrived)
            self.notice = " ".join([self.notice, *notes]).strip()
        self._notify(Change.PHOTOS)

    def add_to_previous(self) -> None:
        """Give the photos that began this run, as the preview has them, to the run before it."""
        self._catch_up()
        if not self._left or self._run:
            raise Error("This run has changed since, so upload the photos again in the other run.")
        (previous, edits), new, sources = self._left, self.folder, self._sources()
        config = self._config_for_photos()
        rows, dropped = captions.run_captions(config), drops.read_drops(config)
        self._begin_action()
        self._load(previous)
        try:
            self._edit(**edits)
            self._give_lists({key: row for key, row in rows.items() if not row.get("only_if_missing")}, dropped)
            for source in sources:
                self._add_source(Path(source))
            self._leave_out_missing()
            self._save()
            if not self.failure:
                _remove(new, FORM_EDITS, RUN_CAPTIONS, DROPPED)
        finally:
            self._notify(Change.OPENED)

    def _prepare_for_photos(self) -> None:
        """Photos for a run that has begun are more often a new subject than more of the old one."""
        self._catch_up()
        if self.folder == self._demo:
            self._move_to(self._free_folder())
        elif self.has_started:
            left, edits, settings, config = self.folder, self._edits, self.settings, self._config_for_photos()
            # If some of the photos are the same, so are their captions and drops.
            rows = captions.run_captions(config)
            rows = {
                key: row if captions.is_typed(row) else row | {"only_if_missing": True}
                for key, row in rows.items()
                if row["sha256"] and (captions.is_typed(row) or row.get("uploaded"))
            }
            dropped = drops.read_drops(config)
            left_out = {*_OF_ONE_RUN, *_OF_SOURCES, *(_OF_SUBJECT - edits.keys())}
            self._start(self._free_folder(), {name: item for name, item in settings.items() if name not in left_out})
            self._give_lists(rows, {digest: [] for digest, kept in dropped.items() if not kept})
            _remove(left, FORM_EDITS)
            self._left = left, edits
            self.notice = (
                f"{left.name} has already trained, so it stays as it was trained, and these photos begin a new run, "
                f"{self.name}, with the settings shown. Check its Run name and Trigger prompt."
            )
            self._notify(Change.OPENED)

    def _give_lists(self, rows: dict[str, dict[str, Any]], dropped: drops.Drops) -> None:
        config = self._config_for_photos()
        if rows:
            captions.write_rows(self.folder, (captions.run_captions(config) | rows).values())
        if dropped:
            drops.write_drops(self.folder, drops.read_drops(config, self._examples()) | dropped)

    def _add_source(self, source: Path) -> None:
        """It takes the place of folders that are not there, such as a pasted config's."""
        if str(source) not in self._sources():
            changes, places = with_source(self.settings, source, missing := self._missing(), self._runs_folder)
            self._edit(**changes)
            # After a folder has been found by its name, more may come. Otherwise these photos stand for them all.
            if any(PureWindowsPath(old).name != Path(new).name for old, new in places.items()):
                self._outdated = missing
            if places:
                self.notice = f"These photos take the place of {some_of(places)}, which this machine does not have."
        self._save()
        self._notify(Change.PHOTOS)

    def _leave_out_missing(self) -> list[str]:
        gone, self._outdated = [each for each in self._missing() if each in self._outdated], []
        if gone:
            self._edit(**without_sources(self.settings, gone))
        if not (self.has_started or self._missing()):
            changes, class_folders = without_missing_classes(self.settings)
            self._edit(**changes)
            gone += class_folders
        return [f"The folder {each} is not here, and is left out with its settings." for each in gone]

    def _match_captions(self, texts: Mapping[str, str], arrived: Mapping[str, str]) -> list[str]:
        config = self._config_for_photos()
        return keep_uploaded(config, texts, self._examples(), arrived) if texts or has_waiting_captions(config) else []

    def _examples(self) -> list[Example]:
        """Those of each source that can be read, dropped or not."""
        config, examples = self._config_for_photos(), list[Example]()
        with suppress(Error):
            dataset = read_sources(config)
            return [*dataset.examples, *dataset.dropped]
        for source, _ in sources_of(config):
            with suppress(Error):
                dataset = read_sources(config.replace(data=source, repeats=1, concepts=()))
                examples += [*dataset.examples, *dataset.dropped]
        return examples

    def _config_for_photos(self) -> Config:
        """It reads the run's photos and lists even while another setting has a mistake."""
        return self._feedback().config or Config(
            model=demo.NAME,
            data=self._present() or demo.NAME,
            output=self.folder,
            branch_from=self.settings.get("branch_from"),
        )

    def _move_to(self, folder: Path) -> None:
        """The edits and the lists follow the name. A run that a trainer has used also keeps its own lists."""
        old, is_copy, settings = self.folder, holds_a_run(self.folder), self.settings
        drive.require_connected(folder)
        if is_copy:
            settings = {name: value for name, value in settings.items() if name not in _OF_ONE_RUN}
            self._album = None
        if "data" in settings:
            settings["data"] = _with_urls(self._sources(), only=self._known_sources())
        # Earlier releases kept uploads within the run.
        within = f"{old}/{UPLOADS}/", f"{folder}/{UPLOADS}/"
        _write_json(folder / FORM_EDITS, with_locations(settings, lambda _, location: location.replace(*within)))
        try:
            with writing(folder):
                if exists(old / UPLOADS):
                    shutil.copytree(old / UPLOADS, folder / UPLOADS)
            config = self._config_for_photos()
            copy_lists(config if is_copy else config.replace(branch_from=None), folder)
        except Error:
            _remove(folder, FORM_EDITS)
            raise
        if is_copy and old != self._demo:
            self.notice = (
                f"{folder.name} is a new run, with the settings and photos shown. {old.name} stays as it was trained."
            )
        self._load(folder)
        self._remember_shown()
        if not is_copy and exists(old / UPLOADS):
            remove_if_same(old / UPLOADS, folder / UPLOADS)
        _remove(old, FORM_EDITS, *(() if is_copy else (RUN_CAPTIONS, DROPPED)))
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
        self._edits = with_moved_uploads(_read_edits(folder), folder)
        self.folder, self.failure = folder, ""
        self._read_run()
        self.feedback = self._feedback()

    def _read_run(self) -> None:
        """Edits that the run has been trained with are no longer edits."""
        self._run, self._stored = run_in(self.folder), {}
        if not self._run:
            return
        stored = self._run.config
        self._stored = settings_of(stored) | {"data": as_list(stored.data)}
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
            _remove(self.folder, FORM_EDITS)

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
        elif "output" in self.defaults and _is_taken(folder := self._default_folder()):
            return folder
        # The plain form can make a run of any kind, so it has to reopen any.
        runs = summaries_of(known_folders(self._runs_folder))
        own = (run.folder for run in runs if not run.is_demo and self._kind in ("", kind_of(run.config)))
        if folder_of_own := next(own, None):
            return folder_of_own
        if "output" in self.defaults:
            return self._default_folder()
        return self._demo if is_demo(self._fresh()) else self._free_folder()

    def _default_folder(self) -> Path:
        folder = self._folder_called(name := self.defaults["output"])
        return folder if _is_taken(folder) else self._folder_called(_flat(name))

    def _import_format_1(self) -> None:
        """There, the one run that had not begun had its settings in a file of the runs folder."""
        path = self._runs_folder / (f"not-begun-{self._kind}.toml" if self._kind else "not-begun.toml")
        with suppress(Error, OSError, KeyError):
            settings = read_settings(path)
            self.folder = self._folder_called(settings.pop("output"))
            if not (holds_a_run(self.folder) or exists(self.folder / FORM_EDITS)):
                _write_json(self.folder / FORM_EDITS, settings | {"data": _with_urls(as_list(settings["data"]))})
                runs = summaries_of(known_folders(self._runs_folder))
                if all(run.is_demo or run.trained_at < path.stat().st_mtime for run in runs):
                    self._remember_shown()
            path.unlink()

    def _fresh(self) -> dict[str, Any]:
        settings = _DEMO | {"goal": None if self._kind == "lcm" else "subject"} | self.defaults
        return {name: value for name, value in settings.items() if value is not None and name != "output"}

    def _feedback(self) -> Feedback:
        return feedback_on(self.settings | {"output": str(self.folder)}, self._run, self._known_sources())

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
        return as_list(self.settings.get("data"))

    def _missing(self) -> list[str]:
        """The sources that lead nowhere. One on a Drive that is away may come back."""
        known = [each for each in self._known_sources() if is_remote(each)]
        local = (each for each in self._sources() if each not in (demo.NAME, *known) and "://" not in each)
        return [each for each in local if not (exists(each) or drive.is_cut_off(Path(each)))]

    def _present(self) -> list[str]:
        missing = self._missing()
        return [each for each in self._sources() if each not in missing]

    def _known_sources(self) -> list[str]:
        return [*as_list(self._stored.get("data")), *as_list(self.defaults.get("data"))]

    def _has_inputs(self) -> bool:
        return any(exists(self.folder / name) for name in _INPUTS)

    def _folder_called(self, name: str) -> Path:
        if not name.strip():
            raise Error("A run needs a Run name.")
        folder = Path(os.path.normpath(self._runs_folder / os.path.expanduser(name)))  # noqa: PTH111 (never raises)
        is_nested = any(holds_a_run(parent) or exists(parent / FORM_EDITS) for parent in folder.parents)
        is_nested |= folder.is_relative_to(self._runs_folder / UPLOADS) and not _is_taken(folder)
        is_no_name = "\0" in name or re.fullmatch("~[^/]*/?", name) or len(os.fsencode(folder.name)) > MOST_NAME_BYTES
        if is_no_name or is_nested or self._runs_folder.is_relative_to(folder) or os.path.isfile(folder):  # noqa: PTH113
            raise Error(f"{name[:100]} cannot be a run's folder. Give a short, plain Run name, such as my-toy.")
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
    if not isinstance(objective := objective_of(config), Denoising):
        return objective.name
    return "finetune" if config.is_full_fine_tune else ""


def _is_taken(folder: Path) -> bool:
    return holds_a_run(folder) or any(exists(folder / name) for name in (FORM_EDITS, *_INPUTS))


def _has_slash(name: str) -> bool:
    """Whether a name that is no path would make a folder within a folder."""
    return not name.startswith(("/", "./", "../", "~")) and len(PureWindowsPath(name).parts) > 1


def _flat(name: str) -> str:
    path = PureWindowsPath(name)
    return (path.name if path.drive else "-".join(path.parts)) if _has_slash(name) else name


def _with_urls(sources: list[str], only: Collection[str] | None = None) -> list[str]:
    """Spells datasets' ids as URLs, which the form cannot take for mistyped paths."""
    ids = {each for each in sources if is_remote(each) and "://" not in each}
    return [DATASETS_URL + each if each in ids and (only is None or each in only) else each for each in sources]


def _remove(folder: Path, *names: str) -> None:
    """Only for the form's own files, once another folder holds what they say. The folder goes if that empties it."""
    with suppress(OSError):
        for name in names:
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()


def _take_back_captions(run: Path, before: dict[str, dict[str, Any]]) -> None:
    """Undoes an upload of captions, and keeps what was typed since."""
    now = captions.run_captions(Config(model=demo.NAME, data=demo.NAME, output=run))
    captions.write_rows(run, (before | {key: row for key, row in now.items() if captions.is_typed(row)}).values())


def _read_edits(folder: Path) -> dict[str, Any]:
    edits = _read_json(path := folder / FORM_EDITS)
    if not edits.keys().isdisjoint(Config.model_fields):
        return edits
    with suppress(OSError):
        if path.stat().st_size:  # it is the user's own, or what is left of one
            set_aside(path)
    return {}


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
