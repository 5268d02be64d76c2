"""What a file that is given as weights really is, from its first bytes. Nothing in it is unpickled or run."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nbkit.errors import Error

PICKLE = (
    "is a pickle, which can run code when it is opened, so nbkit does not open it. "
    "Download the .safetensors version of the model."
)
BY_SUFFIX = {".ckpt": PICKLE, ".pt": PICKLE, ".pth": PICKLE, ".bin": PICKLE}
NOT_WEIGHTS = "is not a safetensors file. Download the .safetensors version of the model."
_MOST_HEADER_BYTES = 100 * 2**20


class Place(NamedTuple):
    shape: tuple[int, ...]
    # In bytes from the start of the file.
    start: int
    end: int


@dataclass(frozen=True)
class Header:
    # safetensors' code for each tensor's dtype, by the tensor's name.
    dtypes: dict[str, str]
    metadata: dict[str, str]
    places: dict[str, Place]


def parse_header(text: bytes, start: int) -> Header:
    """From the JSON at the top of a safetensors file, whose tensors follow from byte `start` on."""
    entries = json.loads(text)
    metadata = entries.pop("__metadata__", None) or {}
    places = {
        name: Place(tuple(entry["shape"]), *(start + offset for offset in entry["data_offsets"]))
        for name, entry in entries.items()
    }
    return Header({name: entry["dtype"] for name, entry in entries.items()}, metadata, places)


def read_header(path: Path) -> Header:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(1024)
            file.seek(0)
            start = file.read(max(len(start), header_bytes(start)))
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Make it readable, or reconnect Drive.") from None
    return header_in(start, size, str(path))


def header_bytes(start: bytes) -> int:
    """How many of a file's first bytes are its header. 0 if it is no safetensors file."""
    length = int.from_bytes(start[:8], "little")
    return 8 + length if start[8:9] == b"{" and length <= _MOST_HEADER_BYTES else 0


def header_in(start: bytes, size: float, path: str) -> Header:
    """From the first bytes of a file of this size."""
    if not (end := header_bytes(start)):
        raise Error(f"{path} {_what_it_is(start, Path(path))}")
    try:
        header = parse_header(start[8:end] if len(start) >= end else b"{}", end)
    except (ValueError, LookupError, TypeError):
        raise Error(f"{path} is damaged: its list of tensors cannot be read. Download it again.") from None
    whole = max((place.end for place in header.places.values()), default=end)
    if size < whole:
        of = f" of {whole:,}" if header.places else ""
        raise Error(f"{path} is cut short: it has {size:,}{of} bytes. Let its download or upload end, or repeat it.")
    return header


def sampled_hash(path: Path, places: int = 64, length: int = 2**14) -> str:
    """Changes when the weights do, and reads about a megabyte."""
    size = path.stat().st_size
    checksum = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(length, size // places)):
            file.seek(start)
            checksum.update(file.read(length))
    return checksum.hexdigest()


def _what_it_is(start: bytes, path: Path) -> str:
    text = start.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if len(start) < 9:
        return "is empty, or cut short. Download it again."
    if text.startswith(b"<"):
        return (
            "is an HTML web page, not a model. The link led to a page or a login: "
            "download the file itself, with the page's download button."
        )
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer to the model, not the model. Run `git lfs pull`, or download the file itself."
    if text.startswith(b'{"'):
        return "is a server's message, not a model. The download was refused: log in to the site, and repeat it."
    if start.startswith(b"\x80") or (start.startswith(b"PK") and b".pkl" in start):
        return PICKLE
    if start.startswith(b"PK") and path.suffix.lower() not in BY_SUFFIX:
        return "is a zip. Unpack it, and give the folder or the .safetensors file inside."
    return BY_SUFFIX.get(path.suffix.lower(), NOT_WEIGHTS)
