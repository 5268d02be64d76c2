"""Safetensors files that end in their own checksum.

Google Drive can leave a file empty or cut short long after it was closed, so a reader trusts only a checksum. The last
tensor is the SHA-256 of every byte before it, so a file is written and verified in one pass and in little memory.
Later formats must keep it as the last 32 bytes. torch is imported only when tensors are read or written.
"""

import hashlib
import json
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbkit.storage.files import CHUNK_BYTES, next_chunks, write_chunks
from nbkit.storage.headers import parse_header

if TYPE_CHECKING:
    import torch

Tensors = dict[str, "torch.Tensor"]
# Tensors that may be read from a file only when they are asked for.
TensorMap = Mapping[str, "torch.Tensor"]

CHECKSUM, CHECKSUM_BYTES = "sha256", 32
_LENGTH_BYTES = 8
# safetensors' code for each of torch's dtypes.
_CODES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_CODES |= {"int64": "I64", "uint8": "U8", "bool": "BOOL"}
_DTYPES = {code: name for name, code in _CODES.items()}


class DamagedFileError(Exception):
    """The file was read, and is not what was written."""


class ChecksummedFile:
    """Opening one verifies it. It is read, not mapped: a mapped file kills the process when its drive drops."""

    def __init__(self, path: Path) -> None:
        # Kept open, so that what is read later is what was checked.
        self._file = file = path.open("rb")
        weakref.finalize(self, file.close)
        size, checksum = os.fstat(file.fileno()).st_size, hashlib.sha256()
        for chunk in next_chunks(file, size - CHECKSUM_BYTES):
            checksum.update(chunk)
        if file.read() != checksum.digest():
            raise DamagedFileError("it is cut short or damaged" if size else "it is empty")
        file.seek(0)
        text = file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little"))
        header = parse_header(text, file.tell())
        self.dtypes, self.places = header.dtypes, header.places
        del self.dtypes[CHECKSUM], self.places[CHECKSUM]
        self.details: dict[str, Any] = json.loads(header.metadata["nbkit"])

    def numbers(self, name: str) -> list[float]:
        """The values of an fp64 or a boolean vector."""
        self.read_into(name, content := memoryview(bytearray(self.places[name].end - self.places[name].start)))
        return [*map(float, content.cast("d") if self.dtypes[name] == "F64" else content)]

    def read_into(self, name: str, buffer: memoryview) -> None:
        self._file.seek(self.places[name].start)
        if self._file.readinto(buffer) != buffer.nbytes:
            raise OSError("it was cut short while being read")


class StoredTensors(TensorMap):
    """The tensors whose names start with `prefix`. Each is read when it is asked for."""

    def __init__(self, file: ChecksummedFile, prefix: str = "", among: Iterable[str] | None = None) -> None:
        self._file = file
        self._names = {name.removeprefix(prefix): name for name in among or file.places if name.startswith(prefix)}

    def __getitem__(self, key: str) -> "torch.Tensor":
        import torch

        file, name = self._file, self._names[key]
        tensor = torch.empty(file.places[name].shape, dtype=getattr(torch, _DTYPES[file.dtypes[name]]), device="cpu")
        file.read_into(name, _bytes_of(tensor).numpy().data)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def chunks_of(
    tensors: TensorMap, details: Mapping[str, Any], stored_as: Mapping[str, "torch.dtype"] | None = None
) -> Iterator[bytes]:
    """The file without its checksum. Each chunk is converted, and copied from the device, when it is asked for."""
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()} | dict(stored_as or {})
    # Wide dtypes first keeps every tensor aligned, for readers that map the file.
    ordered = dict(sorted(tensors.items(), key=lambda item: -dtypes[item[0]].itemsize))
    entries: dict[str, Any] = {"__metadata__": {"nbkit": json.dumps(details, sort_keys=True)}}
    offset = 0
    for name, tensor in ordered.items():
        code, end = _CODES[str(dtypes[name]).removeprefix("torch.")], offset + tensor.numel() * dtypes[name].itemsize
        entries[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [offset, end]}
        offset = end
    entries[CHECKSUM] = {"dtype": "U8", "shape": [CHECKSUM_BYTES], "data_offsets": [offset, offset + CHECKSUM_BYTES]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(_LENGTH_BYTES, "little") + header
    for name, tensor in ordered.items():
        for piece in _bytes_of(tensor.detach().to(dtypes[name]).contiguous()).split(CHUNK_BYTES):
            yield piece.cpu().numpy().tobytes()


def write_verified(path: Path, tensors: TensorMap, details: Mapping[str, Any]) -> None:
    write_chunks(path, chunks_of(tensors, details), add_checksum=True)


def read_verified(path: Path) -> tuple[TensorMap, dict[str, Any]]:
    file = ChecksummedFile(path)
    return StoredTensors(file), file.details


def _bytes_of(tensor: "torch.Tensor") -> "torch.Tensor":
    import torch

    return tensor.reshape(-1).view(torch.uint8) if tensor.numel() else tensor.new_empty(0, dtype=torch.uint8)
