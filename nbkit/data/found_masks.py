"""masks="auto": each image's mask is found once, and kept in the run's folder.

A model's output differs a little between machines, so only a kept mask lets a run resume exactly. The file has a line
of JSON for each image: its SHA-256, and either its mask or the doubt for which that was left out.
"""

import base64
import json
import os
import zlib
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from PIL import Image

from nbkit.config import Config
from nbkit.data.dataset import Dataset, Example
from nbkit.errors import Error, label
from nbkit.events import tracked
from nbkit.seeds import digest
from nbkit.storage.files import write_file
from nbkit.storage.inputs import FOUND_MASKS, folder_of, list_files, read_list
from nbkit.storage.run import run_in

# A mask is kept as this many bits, whatever its image's shape.
SIZE = 256, 256
# So that a runtime which ends loses only a few minutes.
KEPT_EVERY = 50


class _Found(NamedTuple):
    # Compressed, in base64. Empty if there is a doubt.
    mask: str = ""
    doubt: str = ""

    def image(self) -> Image.Image:
        bits = zlib.decompressobj().decompress(base64.b64decode(self.mask), SIZE[0] * SIZE[1])
        return Image.frombytes("1", SIZE, bits)


def with_found_masks(dataset: Dataset, config: Config) -> Dataset:
    """Loads the models only if an image lacks its mask, and the run has steps to go."""
    if not (wanted := {example.content_digest: example for example in dataset.examples if _wants_one(example)}):
        return dataset
    found = _read(config)
    if (missing := [example for key, example in wanted.items() if key not in found]) and not _is_finished(config):
        from nbkit.loading.ram import free_memory  # imports torch

        _find(missing, found, config)
        free_memory()
    examples = [
        _with_mask(example, found[key]) if _wants_one(example) and (key := example.content_digest) in found else example
        for example in dataset.examples
    ]
    return replace(dataset, examples=examples)


def _wants_one(example: Example) -> bool:
    return bool(example.concept and example.concept.masks == "auto" and not example.load_mask)


def _is_finished(config: Config) -> bool:
    if config.back_to_step is not None or not (run := run_in(folder_of(config))):
        return False
    return (steps := run.steps_with(config)) is not None and run.step >= steps


def _with_mask(example: Example, found: _Found) -> Example:
    if found.doubt:
        return replace(example, faults=(*example.faults, ("doubtful mask, left out", found.doubt)))

    def load() -> Image.Image:
        return found.image().convert("L").resize(example.size, Image.Resampling.BILINEAR)

    return replace(example, load_mask=load, mask_digest=f"found {digest(found.mask)}")


def _find(examples: list[Example], found: dict[str, _Found], config: Config) -> None:
    """Adds to `found`. What was found before an error or a Stop is kept too."""
    from nbkit.data.segmenter import DoubtfulMaskError, Segmenter

    try:
        segmenter = Segmenter()
    except Error as error:
        raise Error(
            f'{label("masks")} is "auto", and a model that finds them cannot be had: {error} '
            f'To train without it, set {label("masks")} to "none".'
        ) from None
    try:
        for number, example in enumerate(tracked("Finding masks", examples), start=1):
            try:
                bits = segmenter.mask(example.load(segmenter.side)).resize(SIZE).convert("1", dither=Image.Dither.NONE)
                found[example.content_digest] = _Found(base64.b64encode(zlib.compress(bits.tobytes())).decode())
            except DoubtfulMaskError as doubt:
                found[example.content_digest] = _Found(doubt=str(doubt))
            if number % KEPT_EVERY == 0:
                _write(found, config)
    finally:
        _write(found, config)


def _read(config: Config) -> dict[str, _Found]:
    """A damaged line counts as missing, so its mask is found again."""
    found = {}
    for path in list_files(config, FOUND_MASKS):
        for line in read_list(path).splitlines():
            with suppress(ValueError, TypeError, KeyError, zlib.error):
                row = json.loads(line)
                if not (each := _Found(row["mask"], str(row["doubt"]))).doubt:
                    each.image()
                found[row["sha256"]] = each
    return found


def _write(found: dict[str, _Found], config: Config) -> None:
    # `python -m nbkit data` has no run.
    if found and config.output != os.devnull:
        lines = (json.dumps({"sha256": key, **each._asdict()}) + "\n" for key, each in found.items())
        write_file(folder_of(config) / FOUND_MASKS, "".join(lines).encode())
