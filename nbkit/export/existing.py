"""What an export does about a file that is already in its place: keep it, replace it, or set it aside."""

import json
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open

from nbkit.errors import Error
from nbkit.export.result import Result
from nbkit.loading.source import INDEX, MODULAR_INDEX
from nbkit.storage.checksummed import Tensors
from nbkit.storage.files import set_aside, write_chunks
from nbkit.storage.headers import read_header

LINEAGE = "_nbkit_lineage"  # diffusers ignores the keys of model_index.json that start with an underscore


def index_in(folder: Path) -> Path | None:
    """None if it is no pipeline's folder."""
    return next((folder / name for name in (INDEX, MODULAR_INDEX) if (folder / name).is_file()), None)


def is_free_for(result: Result, path: Path | None) -> bool:
    """Whether there is nothing at `path`, or an export of these weights, or what is left of a damaged one."""
    if not path:
        return True
    with suppress(Error, OSError, ValueError):
        index = index_in(path)
        own = json.loads(index.read_bytes() if index else read_header(path).metadata.get("nbkit", "{}"))
        return result.history.passed_through(result.step, str(own.get(LINEAGE if index else "lineage", "")))
    # Within a folder, a file that differs from the new one is set aside.
    return path.is_dir() or _is_left_of_an_export(path)


def write_if_changed(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    """A notebook's "Run all" exports again, and a disconnect during a rewrite could damage the file on Drive.

    A file with other tensors or further keys of metadata may have been edited, so it is set aside.
    """
    try:
        with safe_open(path, "pt") as file:
            found, is_alike = file.metadata() or {}, set(file.keys()) == tensors.keys()
            is_alike = is_alike and all(file.get_tensor(name).equal(tensor) for name, tensor in tensors.items())
        if is_alike and found == metadata:
            return
        is_needless = is_alike and found.keys() <= metadata.keys()
    except (OSError, SafetensorError):
        is_needless = not path.exists() or _is_left_of_an_export(path)
    if not is_needless:
        set_aside(path)
    write_chunks(path, [safetensors.torch.save(tensors, metadata)])


def _is_left_of_an_export(path: Path) -> bool:
    """For a file that cannot be read: whether it is empty, or starts with nbkit's metadata."""
    with suppress(OSError), path.open("rb") as file:
        return not (start := file.read(2**16)) or b'"nbkit"' in start
    return False
