"""Safetensors files that can prove that they are whole.

Google Drive can leave a file empty or cut short long after it was closed, so a reader trusts only a checksum, never a
name or a marker. The last tensor of a sealed file is the SHA-256 of every byte before it. It can therefore be written
and checked in one pass, in little memory, and without torch.
"""

import hashlib
import json
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbkit.storage.files import next_chunks

SEAL, SEAL_BYTES = "sha256", 32
_LENGTH_BYTES = 8


class DamagedFileError(Exception):
    """The file was read, and is not what was written."""


def header(tensors: Mapping[str, tuple[str, list[int], int]], details: Mapping[str, Any]) -> bytes:
    """For tensors of these dtypes, shapes and byte counts, in this order, and then the seal."""
    entries: dict[str, Any] = {"__metadata__": {"nbkit": json.dumps(details, sort_keys=True)}}
    offset = 0
    for name, (dtype, shape, size) in {**tensors, SEAL: ("U8", [SEAL_BYTES], SEAL_BYTES)}.items():
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


class SealedFile:
    """Opening one checks all of it. It is read, not mapped: a mapped file kills the process when its drive drops."""

    def __init__(self, path: Path) -> None:
        # Kept open, so that what is read later is what was checked.
        self._file = file = path.open("rb")
        weakref.finalize(self, file.close)
        size, checksum = os.fstat(file.fileno()).st_size, hashlib.sha256()
        for chunk in next_chunks(file, size - SEAL_BYTES):
            checksum.update(chunk)
        if file.read() != checksum.digest():
            raise DamagedFileError("it is cut short or damaged" if size else "it is empty")
        file.seek(0)
        self.entries: dict[str, Any] = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        self._start = file.tell()
        self.details: dict[str, Any] = json.loads(self.entries.pop("__metadata__")["nbkit"])
        del self.entries[SEAL]

    def read_into(self, name: str, buffer: memoryview) -> None:
        self._file.seek(self._start + self.entries[name]["data_offsets"][0])
        if self._file.readinto(buffer) != buffer.nbytes:
            raise OSError("it was cut short while being read")
