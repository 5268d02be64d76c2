"""A run on the Hub keeps a copy of photos from elsewhere, since the next machine will not have their folder."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbkit.data.files import File, folder_files
from nbkit.data.uploads import as_file, file_digest
from nbkit.events import tracked, warning
from nbkit.seeds import digest
from nbkit.storage.files import is_kept, read_chunks, write_chunks, write_file, writing
from nbkit.storage.inputs import COPIES, ID_LENGTH, UPLOADS, copies_of, is_upload
from nbkit.storage.settings import locations_in

MOST_BYTES = 2 * 10**9
_OF_IMAGES = ("data", "masks", "references", "class_data")
_TABLES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")


def copy_photos(settings: dict[str, Any], run: Path, runs: Path) -> Iterator[str]:
    """Like any upload, a copy is named for its content, and is never changed. Yields what the user should know."""
    paths = {Path(location) for name, location in locations_in(settings) if name in _OF_IMAGES}
    paths = {path for path in paths if path.is_absolute() and not path.is_relative_to(runs) and path.exists()}
    copies = before = copies_of(run)
    for path in sorted(path for path in paths if paths.isdisjoint(path.parents)):
        files = _files_in(path)
        if sum(file.size for file in files.values()) > MOST_BYTES:
            yield warning(f"{path} has over {MOST_BYTES // 10**9} GB, and is not kept with the run. Bring it along.")
            continue
        with writing(runs / UPLOADS):
            content = digest([(name, file_digest(file)) for name, file in files.items()])
            folder = runs / UPLOADS / (path.parent.name if is_upload(str(path)) else content[:ID_LENGTH])
            missing = [name for name in files if not is_kept(folder / name)]
            for name in tracked("Copying the photos", missing):
                write_chunks(folder / name, read_chunks(files[name].path or path))
        copies = copies | {str(path): str((folder / path.name).relative_to(runs))}
        if missing:
            yield f"The run keeps a copy of {path} on the Hub, for other machines."
    if copies != before:
        write_file(run / COPIES, json.dumps(copies, indent=1).encode())


def _files_in(path: Path) -> dict[str, File]:
    """By their names from its parent on. Whatever else a folder holds is none of a run's business."""
    if path.is_file():
        return {path.name: as_file(path.name, path)}
    files = (file for file in folder_files(path) if file.version)
    return {
        f"{path.name}/{file.name}": file for file in files if file.is_image or file.is_caption or file.suffix in _TABLES
    }
