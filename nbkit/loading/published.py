"""A component's tensors as its files have them, under diffusers' names."""

import re
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from functools import cache, partial
from pathlib import Path

import torch

from nbkit.errors import Error
from nbkit.loading.components import explaining_load, load_skeleton, shapes_of
from nbkit.loading.source import ModelSource
from nbkit.loading.weight_file import Reader, WeightFile
from nbkit.numerics.precision import Plan
from nbkit.numerics.quantization import Weight, dense
from nbkit.storage.headers import read_header

Shapes = Mapping[str, torch.Size]


def published_files(source: ModelSource, component: str, plan: Plan) -> Generator[Path, None, None]:
    """Of a component in a folder. Yields each file once it is there and whole, while the next one downloads."""
    folder, name = source.folder_of(component)
    with closing(folder.fetch_weights(name, plan.components[component].is_half)) as files:
        for path in files:
            try:
                if path.suffix == ".safetensors":
                    read_header(path)
            except Error as error:
                raise Error(f"Cannot load the {component} of {folder.name}: {error}") from None
            yield path


def readers_by_file(
    source: ModelSource, component: str, plan: Plan, shapes: Shapes
) -> Generator[dict[str, Reader], None, None]:
    """Of the tensors named in `shapes`, those that each file has, in the file's order.

    Reading raises ValueError for another shape.
    """
    if component in source.in_files:
        file, part = source.in_files[component]
        yield file.readers(part, source.config(component), shapes)
        return
    names = defaultdict(list)
    for name in shapes:
        names[_without_head(name)].append(name)
    with closing(published_files(source, component, plan)) as files:
        for path in files:
            yield {
                name: partial(_with_shape, read, name, shapes[name])
                for key, read in _readers_in(path).items()
                for name in names[_without_head(key)]
            }


def all_readers(source: ModelSource, component: str, plan: Plan, shapes: Shapes) -> dict[str, Reader]:
    return {name: read for file in readers_by_file(source, component, plan, shapes) for name, read in file.items()}


def published_reader(source: ModelSource, component: str, plan: Plan) -> Callable[[str], torch.Tensor | None]:
    """Returns a function that reads one tensor by name, or None if the files lack it. Its first call downloads them."""
    readers = cache(lambda: all_readers(source, component, plan, shapes_of(load_skeleton(source, component))))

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
