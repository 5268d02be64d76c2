"""A path that leads nowhere: where it may be now, and what to say of it."""

import os
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path, PureWindowsPath

from nbkit import runtime
from nbkit.errors import some_of
from nbkit.storage import drive
from nbkit.storage.files import listed
from nbkit.storage.inputs import UPLOADS, exists, is_upload


def remedy_for(location: str) -> str:
    path = Path(os.path.expanduser(location)).absolute()  # noqa: PTH111 (never raises)
    if drive.is_cut_off(path):
        return "Connect Drive first, with nbkit.connect_drive()."
    if is_upload(location):
        place = f"{UPLOADS}/{location.rpartition(f'{UPLOADS}/')[2]}"
        remedy = f"Put {place} in the folder that holds this run, or upload it again and add it to this run."
        return f"Uploads are kept beside the runs. {remedy}"
    if meant := _meant(path, location):
        return f"Did you mean {meant}?"
    if PureWindowsPath(location).drive or (runtime.is_colab() and location.startswith(("/Users/", "/home/"))):
        return "That looks like a path on another computer. Upload its files, or put them on Drive."
    there = next(folder for folder in path.parents if exists(folder))
    return f"Check the path: {there} holds {some_of(_names_in(there), most=8) or 'nothing'}."


def namesake(folder: str, tops: Sequence[str | Path]) -> str | None:
    """Where a folder of another machine is now: in one of `tops`, or one of them. The longest match counts."""
    path = PureWindowsPath(folder)
    names = [name for name in path.parts if name not in (path.anchor, "..")]
    inside = [Path(top, *names[start:]) for start in range(len(names)) for top in tops]
    candidates = [*(Path(top) for top in tops if names and Path(top).name == names[-1]), *inside]
    return next((str(each) for each in candidates if os.path.isdir(os.path.expanduser(each))), None)  # noqa: PTH111, PTH112


def _meant(path: Path, location: str) -> Path | None:
    """The same path on Drive, or one that is spelled nearly the same."""
    within = re.sub(r"^(.*My ?Drive/|/content/(drive/)?|/)", "", location)
    if within and exists(on_drive := drive.MOUNT / "MyDrive" / within):
        return on_drive
    meant = Path(path.anchor)
    for part in path.parts[1:]:
        if not exists(meant / part):
            names = {name.casefold(): name for name in _names_in(meant)}
            if not (close := get_close_matches(part.casefold(), names, 1, 0.75)):
                return None
            part = names[close[0]]
        meant /= part
    return meant


def _names_in(folder: Path) -> list[str]:
    try:
        return [path.name for path in listed(folder) if not path.name.startswith(".")]
    except OSError:
        return []
