"""What one encoder has produced, kept in memory and in a few files that are each written once."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nbkit.seeds import digest
from nbkit.storage.sealed import DamagedFileError
from nbkit.storage.tensor_files import Tensors, read_verified, write_verified

FILE_BYTES = 256 * 2**20


class Cache:
    """Entries are named by their input, and `encoder` names everything else that decides their bits."""

    def __init__(self, folder: Path, encoder: str, wanted: Iterable[str], read_only: bool) -> None:
        self._folder, self._read_only = folder, read_only
        self._encoder = encoder
        self.entries: dict[str, Tensors] = {}
        wanted = set(wanted)
        for path in sorted(folder.glob(f"{encoder}-*.safetensors")):
            try:
                stored, _ = read_verified(path)
                tensors = {name: stored[name] for name in stored if name.partition("/")[0] in wanted}
            except (DamagedFileError, OSError):
                continue  # Its entries are missing, and so are encoded again.
            for name, tensor in tensors.items():
                key, part = name.split("/")
                self.entries.setdefault(key, {})[part] = tensor

    def add(self, entries: Iterable[tuple[str, Tensors]]) -> None:
        pending: Tensors = {}
        size = 0
        for key, entry in entries:
            self.entries[key] = entry
            pending |= {f"{key}/{part}": tensor for part, tensor in entry.items()}
            size += sum(tensor.nbytes for tensor in entry.values())
            if size >= FILE_BYTES:
                self._write(pending)
                pending, size = {}, 0
        if pending:
            self._write(pending)

    def _write(self, tensors: Tensors) -> None:
        # A cache that cannot be written costs only time, and a run folder that has gone must not be made again.
        with suppress(OSError):
            if not self._read_only and self._folder.parent.is_dir():
                write_verified(self._folder / f"{self._encoder}-{digest(*sorted(tensors))}.safetensors", tensors, {})
