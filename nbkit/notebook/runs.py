"""The runs folder as the form sees it: the names of runs, the edits of each, and which one is shown."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from nbkit.config import Config
from nbkit.data.uploads import MOST_NAME_BYTES
from nbkit.errors import Error
from nbkit.storage.files import remove, set_aside, write_file
from nbkit.storage.inputs import (
    DROPPED,
    FORM_EDITS,
    FOUND_MASKS,
    RUN_CAPTIONS,
    UPLOADS,
    exists,
    holds_a_run,
    is_there,
    read_list,
)
from nbkit.storage.migrations import OWN_UPLOADS
from nbkit.storage.mirror import mirror_of
from nbkit.storage.run import RunSummary, summaries_of
from nbkit.storage.settings import with_moved_uploads


class Runs:
    def __init__(self, path: Path) -> None:
        self.path = path
        # The run that each kind of form shows, and the runs that are outside this folder.
        self._record = path / "shown.json"

    def name_of(self, folder: Path) -> str:
        """A run in the runs folder goes by its name, and any other by its path."""
        return folder.name if folder.parent == self.path else str(folder)

    def folder_called(self, name: str) -> Path:
        if not name.strip():
            raise Error("A run needs a Run name.")
        folder = Path(os.path.normpath(self.path / os.path.expanduser(name)))  # noqa: PTH111 (never raises)
        is_nested = any(holds_a_run(parent) or has_edits(parent) for parent in folder.parents)
        is_nested |= folder.is_relative_to(self.path / UPLOADS) and not is_taken(folder)
        is_no_name = "\0" in name or re.fullmatch("~[^/]*/?", name) or len(os.fsencode(folder.name)) > MOST_NAME_BYTES
        if is_no_name or is_nested or self.path.is_relative_to(folder) or os.path.isfile(folder):  # noqa: PTH113
            raise Error(f"{name[:100]} cannot be a run's folder. Give a short, plain Run name, such as my-toy.")
        return folder

    def refresh(self) -> None:
        """On the Hub, another machine may have taken a name. In an outage, a trainer has the last word."""
        if mirror := mirror_of(self.path):
            with suppress(Error):
                mirror.refresh(is_known=True)

    def folders(self) -> list[Path]:
        """Those in the runs folder, and the runs elsewhere that a form has shown."""
        return [*sorted(self.path.glob("*")), *map(Path, _read_table(self._record).get("elsewhere", ()))]

    def summaries(self) -> list[RunSummary]:
        return summaries_of(self.folders())

    def described(self, runs: Iterable[tuple[str, Path]]) -> dict[str, str]:
        """As a dropdown's options. Runs outside the runs folder may share a name, so theirs also say where they are."""
        return {text if path.parent == self.path else f"{text} in {path.parent}": str(path) for text, path in runs}

    def last_shown(self, kind: str) -> str | None:
        return _read_table(self._record).get(kind or "any")

    def remember_shown(self, kind: str, folder: Path) -> None:
        record = _read_table(self._record)
        elsewhere = {each for each in record.get("elsewhere", ()) if exists(each)}
        if folder.parent != self.path:
            elsewhere.add(str(folder))
        _write_table(self._record, record | {kind or "any": self.name_of(folder), "elsewhere": sorted(elsewhere)})


def has_edits(folder: Path) -> bool:
    return exists(folder / FORM_EDITS)


def has_inputs(folder: Path) -> bool:
    return any(exists(folder / name) for name in (RUN_CAPTIONS, DROPPED, OWN_UPLOADS))


def is_taken(folder: Path) -> bool:
    return holds_a_run(folder) or has_edits(folder) or has_inputs(folder)


def flat(name: str) -> str:
    """Without the slashes by which a name that is no path would make a folder within a folder."""
    if name.startswith(("/", "./", "../", "~")) or len((path := PureWindowsPath(name)).parts) < 2:
        return name
    return path.name if path.drive else "-".join(path.parts)


def read_edits(folder: Path) -> dict[str, Any]:
    """What was entered for each setting and is not trained with yet. It may be invalid, and None empties a setting."""
    edits = _read_table(path := folder / FORM_EDITS)
    if not edits.keys().isdisjoint(Config.model_fields):
        return with_moved_uploads(edits, folder)
    with suppress(OSError):
        if path.stat().st_size:  # it is the user's own, or what is left of one
            set_aside(path)
    return {}


def write_edits(folder: Path, edits: dict[str, Any]) -> None:
    if edits:
        _write_table(folder / FORM_EDITS, edits)
    else:
        forget(folder)


def forget(folder: Path, with_lists: bool = False) -> None:
    """Removes its edits, once another folder holds what they say. The folder goes too if that empties it."""
    with suppress(OSError):
        for name in (FORM_EDITS, RUN_CAPTIONS, DROPPED, FOUND_MASKS) if with_lists else (FORM_EDITS,):
            remove(folder / name)
        folder.rmdir()


def _read_table(path: Path) -> dict[str, Any]:
    """A file that Drive has cut short counts as empty. One that cannot be read does not."""
    with suppress(ValueError):
        if is_there(path) and isinstance(content := json.loads(read_list(path)), dict):
            return content
    return {}


def _write_table(path: Path, content: dict[str, Any]) -> None:
    # Each rewrite is another chance for a disconnect to leave Drive with an empty file.
    if _read_table(path) != content:
        write_file(path, json.dumps(content, indent=1).encode())
