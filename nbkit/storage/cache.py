"""What one encoder has produced, in a few files that are each written once.

A small cache is kept with the run, where it outlives the runtime, and in memory, so that no step waits for Drive. A
large one stays on the local disk, and each entry is read when it is needed.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nbkit.errors import Error
from nbkit.runtime import machine_folder
from nbkit.seeds import digest
from nbkit.storage.checksummed import (
    ChecksummedFile,
    DamagedFileError,
    StoredTensors,
    TensorMap,
    Tensors,
    write_verified,
)
from nbkit.storage.files import cause, listed
from nbkit.storage.mirror import fetch

SMALL_BYTES = 512 * 2**20
FILE_BYTES = 256 * 2**20


class TooLargeError(Exception):
    """A cache that is made for another machine would stay on this one."""


class Cache:
    """An entry's key is the digest of its input. `encoder` is a digest of the weights, config and dtype."""

    def __init__(self, folder: Path, encoder: str, wanted: Iterable[str], read_only: bool) -> None:
        self._folder, self._local = folder, machine_folder("encoded") / digest(str(folder))
        self._encoder, self._read_only, self._wanted = encoder, read_only, set(wanted)
        self.entries: dict[str, TensorMap] = {}
        self._sizes: dict[str, int] = {}
        with suppress(OSError):
            fetch(*(path for path in listed(folder) if path.name.startswith(encoder)))
        for place in (self._folder, self._local):
            for path in sorted(place.glob(f"{encoder}-*.safetensors")):
                # Its entries are then missing, and so are encoded again.
                with suppress(DamagedFileError, OSError):
                    self._take(path, in_memory=place == self._folder)

    def add(self, entries: Iterable[tuple[str, Tensors]], must_be_small: bool = False) -> None:
        """What was encoded before an error or a Stop is kept too."""
        # Entries differ in size, so they wait in memory until the cache is complete, or has outgrown a small one.
        files: list[Tensors] = [{}]
        in_file, total = 0, sum(self._sizes.values())
        try:
            for key, entry in entries:
                self.entries[key], self._sizes[key] = entry, sum(tensor.nbytes for tensor in entry.values())
                files[-1] |= {f"{key}/{part}": tensor for part, tensor in entry.items()}
                in_file, total = in_file + self._sizes[key], total + self._sizes[key]
                if must_be_small and not self._is_small(total):
                    files.clear()
                    raise TooLargeError
                if in_file >= FILE_BYTES:
                    files.append({})
                    in_file = 0
                while total > SMALL_BYTES and len(files) > 1:
                    self._write(files.pop(0), is_small=False)
        finally:
            for tensors in filter(None, files):
                self._write(tensors, self._is_small(total))

    def _is_small(self, total: int) -> bool:
        """The entries that are still missing count as average ones."""
        return total * len(self._wanted) <= SMALL_BYTES * len(self._sizes)

    def _take(self, path: Path, in_memory: bool) -> None:
        file = ChecksummedFile(path)
        names: dict[str, list[str]] = {}
        for name in file.places:
            names.setdefault(name.partition("/")[0], []).append(name)
        for key in names.keys() & self._wanted:
            entry = StoredTensors(file, f"{key}/", names[key])
            self.entries[key] = dict(entry) if in_memory else entry
            self._sizes[key] = sum(file.places[name].end - file.places[name].start for name in names[key])

    def _write(self, tensors: Tensors, is_small: bool) -> None:
        if self._read_only:
            return
        name = f"{self._encoder}-{digest(*sorted(tensors))}.safetensors"
        if is_small:
            # A cache that cannot be written costs only time, and a run folder that has gone must not be made again.
            with suppress(OSError):
                if self._folder.parent.is_dir():
                    write_verified(self._folder / name, tensors, {})
            return
        try:
            write_verified(self._local / name, tensors, {})
            self._take(self._local / name, in_memory=False)
        except OSError as error:
            raise Error(
                f"Cannot keep the encoded data in {self._local}: {cause(error)}. Make room on that disk, or lower "
                "variants, or train on fewer images."
            ) from None
