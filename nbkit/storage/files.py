"""Files that can prove that they are whole.

Google Drive can leave a file empty or cut short long after it was closed, so a reader trusts only a
checksum over the content, never a name or a marker.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from nbkit.errors import Error

Tensors = dict[str, torch.Tensor]


class DamagedFileError(Exception):
    """The file was read, and is not what was written."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Check that the folder is writable and has room.") from None


def write_file(path: Path, content: bytes) -> None:
    """Write under another name first, so that a failed write costs no earlier file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Gives a folder to fill, which takes the place of `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            yield partial
            if path.exists():
                shutil.rmtree(path)
            partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def write_verified(path: Path, tensors: Mapping[str, torch.Tensor], details: Mapping[str, Any]) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    described = json.dumps(details, sort_keys=True)
    write_file(path, safetensors.torch.save(on_host, {"nbkit": described, "sha256": _checksum(on_host, described)}))


def read_verified(path: Path) -> tuple[Tensors, dict[str, Any]]:
    # Read, not mapped: a mapped file kills the process when its drive drops.
    content = path.read_bytes()
    try:
        tensors = safetensors.torch.load(content)
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        described, checksum = metadata["nbkit"], metadata["sha256"]
    except (SafetensorError, KeyError, ValueError):
        raise DamagedFileError("it is empty, cut short or unreadable") from None
    if checksum != _checksum(tensors, described):
        raise DamagedFileError("its checksum does not match")
    return tensors, json.loads(described)


def _checksum(tensors: Tensors, described: str) -> str:
    checksum = hashlib.sha256(described.encode())
    for name, tensor in sorted(tensors.items()):
        checksum.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        checksum.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()
