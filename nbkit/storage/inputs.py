"""Where a user's inputs are kept.

An upload is stored once, beside the runs, in `uploads/<id>/`, and is never moved, replaced or deleted. A run only has
lists: `data` names its uploads, and its captions, dropped photos and found masks are each in a file, by image
digest.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nbkit.config import Config
from nbkit.config.toml import RUN_SETTINGS, read_settings
from nbkit.errors import Error
from nbkit.storage import migrations
from nbkit.storage.checkpoints import CHECKPOINTS
from nbkit.storage.drive import require_connected
from nbkit.storage.files import cause, listed, write_file
from nbkit.storage.mirror import fetch, is_in_bucket, mirror_of

# Beside the runs: what was uploaded through the form.
UPLOADS, ID_LENGTH = "uploads", 12
# In a run: the captions that were typed or cannot be saved beside their images, and the images that it leaves out.
RUN_CAPTIONS, DROPPED = "captions.jsonl", "dropped.json"
# In a run: the masks that masks="auto" has found.
FOUND_MASKS = "found-masks.jsonl"
# In a run: what was typed into the form, and has not been trained with yet.
FORM_EDITS = "form.json"
# In a run on the Hub: for each folder of photos from elsewhere, its copy among the uploads.
COPIES = "copies.json"
_UPLOAD = re.compile(rf"(.*/)?{UPLOADS}/[0-9a-f]{{{ID_LENGTH}}}/.+")


def is_upload(location: str) -> bool:
    return bool(_UPLOAD.fullmatch(location))


def exists(location: str | Path) -> bool:
    """Unlike Path's methods, these never raise, whatever was typed."""
    path = os.path.expanduser(location)  # noqa: PTH111
    return os.path.exists(path) or is_in_bucket(Path(path))  # noqa: PTH110


def holds_a_run(folder: Path) -> bool:
    return any(exists(folder / name) for name in (RUN_SETTINGS, CHECKPOINTS))


def upload_at(location: str, run: Path) -> str:
    """Where an upload is after its run has moved. On the Hub, also any file of the runs folder, or a run's copy."""
    run, path = run.absolute(), Path(location)
    names = re.findall(f"(?=/{UPLOADS}/+(.*))", f"/{location}")
    places = [top / name for name in names for top in (run / migrations.OWN_UPLOADS, run.parent / UPLOADS)]
    if mirror := mirror_of(run):
        places += [mirror.root / name for name in location.split(f"/{Path(*mirror.root.parts[-5:])}/", 1)[1:]]
        for source, copy in copies_of(run).items():
            if path.is_relative_to(source):
                places.append(mirror.root / copy / path.relative_to(source))
            elif source.endswith(f"/{path}"):  # It was given from that machine's working directory.
                places.append(mirror.root / copy)
    # A new runtime's first cell may have made the folder again.
    if not places or (exists(location) and not (mirror and path.is_dir() and not listed(path))):
        return location
    return next((str(place) for place in places if exists(place)), location)


def source_of(location: str, run: Path) -> str:
    """The folder that this is the run's copy of, or within. A run's settings go on naming that."""
    if mirror := mirror_of(run):
        for source, copy in copies_of(run).items():
            if Path(location).is_relative_to(mirror.root / copy) and not is_upload(source):
                return str(source / Path(location).relative_to(mirror.root / copy))
    return location


def copies_of(run: Path) -> dict[str, str]:
    with suppress(FileNotFoundError, ValueError):
        return json.loads((run / COPIES).read_bytes())
    return {}


def folder_of(config: Config) -> Path:
    return Path(config.output).expanduser().absolute()


def list_files(config: Config, name: str) -> list[Path]:
    """The files of this name that count for the run, its own last. A branch reads its origin's until it has a copy."""
    files: list[Path] = []
    folder, origin, seen = folder_of(config), config.branch_from, set[Path]()
    while folder not in seen:
        seen.add(folder)
        require_connected(folder)
        if is_there(folder / name):
            files.insert(0, folder / name)
            if holds_a_run(folder):
                break
        if origin:
            path, origin = Path(origin).expanduser().absolute(), None
            folder = path.parent.parent if path.suffix == ".safetensors" else path
            with suppress(Error):
                origin = read_settings(folder / RUN_SETTINGS).get("branch_from")
    return files


def is_there(path: Path) -> bool:
    """An I/O error never means that there is no such file: the next edit would replace it."""
    with _reading(path), suppress(FileNotFoundError, NotADirectoryError):
        path.stat()
        return True
    return False


def read_list(path: Path) -> bytes:
    with _reading(path):
        return path.read_bytes()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    fetch(path)
    try:
        yield
    except OSError as error:
        raise Error(f"Cannot read {path}: {cause(error)}. Reconnect its drive, and try again.") from None


def copy_lists(config: Config, folder: Path) -> None:
    """Gives `folder` the lists that count for `config`."""
    # A branch gets empty ones too, so that later edits of its origin stay there.
    lists = {RUN_CAPTIONS: b"", DROPPED: b"{}"} if config.branch_from else {}
    for name in (RUN_CAPTIONS, FOUND_MASKS):
        if files := list_files(config, name):
            lists[name] = b"\n".join(map(read_list, files))
    if files := list_files(config, DROPPED):
        lists[DROPPED] = read_list(files[-1])
    for source in list_files(config, subfolder := migrations.CAPTION_FILES):
        lists |= {f"{subfolder}/{path.name}": read_list(path) for path in listed(source) if path.is_file()}
    for name, content in lists.items():
        if not exists(folder / name) or read_list(folder / name) != content:
            write_file(folder / name, content)
