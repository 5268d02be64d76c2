"""A component's tensors as its files have them, under diffusers' names: on demand, or as a download brings them."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch

from nbkit.errors import Error
from nbkit.events import tracked
from nbkit.loading.download import OnBytes
from nbkit.loading.single_file import Stored
from nbkit.loading.source import ModelSource
from nbkit.loading.weight_file import GGUF_HEADER_BYTES, WeightFile, quantization_of
from nbkit.numerics.precision import Plan
from nbkit.numerics.quantization import Weight
from nbkit.storage.headers import read_header


class Published:
    """Of the tensors named in `shapes`, those that the files have. Reading raises ValueError for another shape."""

    def __init__(self, source: ModelSource, component: str, plan: Plan, shapes: Mapping[str, torch.Size]) -> None:
        self._source, self._component, self._shapes = source, component, shapes
        self._is_half = plan.components[component].storage.itemsize == 2

    def index(self, on_bytes: OnBytes | None = None) -> dict[str, Stored]:
        """Downloads the files."""
        return {name: each for path in self.files(on_bytes)[1] for name, each in self._stored_in(path).items()}

    def files(self, on_bytes: OnBytes | None = None) -> tuple[str | None, list[Path]]:
        """The variant, and the files. Downloads them."""
        if self._component in self._source.in_files:
            return None, [self._source.in_files[self._component][0].fetch(on_bytes)]
        folder, name = self._source.folder_of(self._component)
        variant, files = folder.fetch_weights(name, self._is_half, on_bytes)
        for path in files:
            try:
                if path.suffix == ".safetensors":
                    read_header(path)
            except Error as error:
                raise Error(f"Cannot load the {self._component} of {folder.name}: {error}") from None
        return variant, files

    def is_quantized(self) -> bool:
        """Downloads the files, because a folder's config does not say that they are in fp8."""
        headers = (read_header(path) for path in self.files()[1] if path.suffix == ".safetensors")
        return any(quantization_of(header, key) for header in headers for key in header.dtypes)

    def has_bare_clip_names(self) -> bool:
        """As transformers 5.6 writes them, and as earlier releases cannot read them."""
        headers = (read_header(path) for path in self.files()[1] if path.suffix == ".safetensors")
        return any("final_layer_norm.weight" in header.dtypes for header in headers)

    def give_to(self, take: Callable[[str, Weight], None]) -> None:
        """During a download, each tensor is given as soon as it has arrived. One may be given twice."""
        arrivals = _Arrivals(self._stored_in, take)
        rest = {name: each for name, each in self.index(arrivals.received).items() if name not in arrivals.taken}
        for name in tracked(f"Loading the {self._component}", rest):
            take(name, rest[name].read())

    def _stored_in(self, path: Path, size: int | None = None) -> dict[str, Stored]:
        """In the file's order. `size` is given for a file that is still downloading."""
        if self._component in self._source.in_files:
            file, part = self._source.in_files[self._component]
            stored = file.stored(WeightFile(path, size), part, self._source.config(self._component), self._shapes)
        else:
            by_key = {_without_head(key): each for key, each in _by_key(path, size).items()}
            stored = {
                name: Stored(partial(_with_shape, each.read, name, shape), each.end)
                for name, shape in self._shapes.items()
                if (each := by_key.get(_without_head(name)))
            }
        return dict(sorted(stored.items(), key=lambda item: item[1].end))


class _Arrivals:
    """Runs between a download's chunks. Meanwhile the network fills Xet's buffers, or the socket's."""

    def __init__(
        self, stored_in: Callable[[Path, int], dict[str, Stored]], take: Callable[[str, Weight], None]
    ) -> None:
        self._stored_in, self._take = stored_in, take
        self.taken: set[str] = set()
        self._path, self._received = Path(), 0
        # The file's tensors that have not arrived, last first. None until its header has.
        self._waiting: list[tuple[str, Stored]] | None = None

    def received(self, path: Path, received: int, size: int) -> None:
        if path == self._path and received < self._received:
            self.taken.clear()  # The download found its bytes damaged, and began again.
        if path != self._path or received < self._received:
            self._waiting = None
        self._path, self._received = path, received
        try:
            if self._waiting is None and received >= min(size, GGUF_HEADER_BYTES):
                self._waiting = [*reversed(self._stored_in(path, size).items())]
            while self._waiting and self._waiting[-1][1].end <= received:
                name, stored = self._waiting.pop()
                self._take(name, stored.read())
                self.taken.add(name)
        except Exception:
            # It is not the download's failure. If it holds for the whole file, it is raised then.
            self._waiting = []


def _by_key(path: Path, size: int | None) -> dict[str, Stored]:
    if path.suffix == ".bin":
        tensors = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        return {key: Stored(partial(tensors.get, key), math.inf) for key in tensors}
    if path.suffix == ".json":
        return {}
    file = WeightFile(path, size)
    return {key: Stored(partial(file.read, key), file.end_of(key)) for key in file.header.dtypes}


def _with_shape(read: Callable[[], Weight], name: str, shape: torch.Size) -> Weight:
    if (weight := read()).shape != shape:
        raise ValueError(f"{name} does not have the shape that its config gives")
    return weight


def _without_head(name: str) -> str:
    """A language model's file may be of the class with a head, and its index name the class without one."""
    return canonical_name(name).removeprefix("model.")


def canonical_name(name: str) -> str:
    """transformers 5.6 took this prefix off the names in some CLIP models. Their files still have it."""
    return re.sub(r"(^|(?<=\.))text_model\.", "", name)
