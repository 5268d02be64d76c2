"""Images, captions and zips that were uploaded through the form. They are kept in the run folder."""

import filecmp
import re
import shutil
from itertools import count
from pathlib import Path

from nbkit.config.toml import UPLOADS
from nbkit.storage.files import listed, read_chunks, write_chunks, writing

_LOOSE_FILES = "photos"


def keep_upload(run: Path, name: str, content: Path, may_replace: bool) -> None:
    """Phones call different photos by one name, so without `may_replace` a second one is numbered."""
    # Whatever the browser says, it is a file's name and no path.
    plain = Path(re.sub(r"[\x00-\x1f/\\]", "_", name).lstrip(".") or "_")
    folder = run / UPLOADS if plain.suffix.lower() == ".zip" else run / UPLOADS / _LOOSE_FILES
    paths = (folder / (f"{plain.stem} ({number}){plain.suffix}" if number > 1 else plain) for number in count(1))
    with writing(folder / plain):
        path = next(path for path in paths if may_replace or not path.exists() or filecmp.cmp(path, content, False))
        write_chunks(path, read_chunks(content))


def uploads_in(run: Path) -> list[str]:
    """As the setting `data` takes them."""
    return [str(path) for path in listed(run / UPLOADS) if path.name == _LOOSE_FILES or path.suffix.lower() == ".zip"]


def owner_of(location: str) -> Path | None:
    """The run folder that this was uploaded to, if it was."""
    return path.parents[1] if (path := Path(location)).is_absolute() and path.parent.name == UPLOADS else None


def move_uploads(source: Path, run: Path) -> None:
    with writing(run):
        run.mkdir(parents=True, exist_ok=True)
        shutil.move(source / UPLOADS, run / UPLOADS)
        if not listed(source):
            source.rmdir()
