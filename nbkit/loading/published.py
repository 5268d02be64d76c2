"""A component's tensors as its files have them, under diffusers' names."""

import re
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from functools import cache, cached_property, partial
from pathlib import Path

import torch

from nbkit.errors import Error
from nbkit.events import tracked
from nbkit.loading.components import explaining_load, load_skeleton, shapes_of
from nbkit.loading.source import ModelSource
from nbkit.loading.weight_file import Reader, WeightFile
from nbkit.numerics.precision import Plan
from nbkit.numerics.quantization import Weight, dense
from nbkit.storage.headers import Header, read_header

Shapes = Mapping[str, torch.Size]


class Published:
    """Reading the tensors or the headers downloads the files."""

    def __init__(self, source: ModelSource, component: str, plan: Plan) -> None:
        self._source, self._component = source, component
        self.is_half = plan.components[component].storage.itemsize == 2

    @cached_property
    def headers(self) -> list[Header]:
        """Of a component in a folder."""
        with closing(self._files()) as files:
            return [read_header(path) for path in files if path.suffix == ".safetensors"]

    def readers(self, shapes: Shapes) -> dict[str, Reader]:
        """Of the tensors named in `shapes`, those that the files have. Reading raises ValueError for another shape."""
        return {name: read for readers in self._by_file(shapes) for name, read in readers.items()}

    def give_to(self, take: Callable[[str, Weight], None], shapes: Shapes) -> None:
        """Each file is read while the next one downloads."""
        with closing(self._by_file(shapes)) as files:
            for readers in filter(None, files):
                for name in tracked(f"Loading the {self._component}", readers):
                    take(name, readers[name]())

    def _by_file(self, shapes: Shapes) -> Generator[dict[str, Reader], None, None]:
        """Each file's tensors are in its own order, so that it is read from start to end."""
        if self._component in self._source.in_files:
            file, part = self._source.in_files[self._component]
            yield file.readers(part, self._source.config(self._component), shapes)
            return
        with closing(self._files()) as files:
            for path in files:
                by_key = {_without_head(key): read for key, read in _readers_in(path).items()}
                order = {key: number for number, key in enumerate(by_key)}
                names = (name for name in shapes if _without_head(name) in by_key)
                yield {
                    name: partial(_with_shape, by_key[_without_head(name)], name, shapes[name])
                    for name in sorted(names, key=lambda name: order[_without_head(name)])
                }

    def _files(self) -> Generator[Path, None, None]:
        folder, name = self._source.folder_of(self._component)
        with closing(folder.fetch_weights(name, self.is_half)) as files:
            for path in files:
                try:
                    if path.suffix == ".safetensors":
                        read_header(path)
                except Error as error:
                    raise Error(f"Cannot load the {self._component} of {folder.name}: {error}") from None
                yield path


def published_reader(source: ModelSource, component: str, plan: Plan) -> Callable[[str], torch.Tensor | None]:
    """Returns a function that reads one tensor by name, or None if the files lack it. Its first call downloads them."""

    @cache
    def readers() -> dict[str, Reader]:
        return Published(source, component, plan).readers(shapes_of(load_skeleton(source, component)))

    def read(name: str) -> torch.Tensor | None:
        with explaining_load(source, component):
            return dense(reader()) if (reader := readers().get(name)) else None

    return read


def _readers_in(path: Path) -> dict[str, Reader]:
    if path.suffix == ".bin":
        tensors = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        return {key: partial(tensors.get, key) for key in tensors}
    if path.suffix == ".json":
        return {}
    places = (file := WeightFile(path)).header.places
    return {key: partial(file.read, key) for key in sorted(places, key=lambda key: places[key].start)}


def _with_shape(read: Reader, name: str, shape: torch.Size) -> Weight:
    if (weight := read()).shape != shape:
        raise ValueError(f"{name} does not have the shape that its config gives")
    return weight


def _without_head(name: str) -> str:
    """A language model's file may be of the class with a head, and its index name the class without one."""
    return canonical_name(name).removeprefix("model.")


def canonical_name(name: str) -> str:
    """transformers 5.6 took this prefix off the names in some CLIP models. Their files still have it."""
    return re.sub(r"(^|(?<=\.))text_model\.", "", name)
