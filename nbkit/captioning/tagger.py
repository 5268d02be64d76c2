"""Booru tags from a WD14 tagger: an ONNX classifier, and the table that names its outputs."""

import csv
import os
import re
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL import Image, ImageOps

from nbkit.data.crops import without_ends
from nbkit.data.dataset import Example
from nbkit.errors import Error
from nbkit.loading.hub import Address, Repository
from nbkit.runtime import how_to_install

USUAL_TAGGER = "SmilingWolf/wd-swinv2-tagger-v3"
WEIGHTS, TAGS = "model.onnx", "selected_tags.csv"
# The least probability of a general tag and of a character's name, by Danbooru's categories. Ratings are left out.
THRESHOLDS = {"0": 0.35, "4": 0.85}


def is_tagger(name: str) -> bool:
    """A hub id is judged by its name, so that another captioner still loads from the cache without a connection."""
    if (folder := Path(name).expanduser()).is_dir():
        return (folder / TAGS).exists()
    return bool(re.search(r"/wd.*tagger", name, re.I))


class Tagger:
    def __init__(self, name: str) -> None:
        onnxruntime = _import_onnxruntime()
        folder = _folder_of(name)
        providers = [each for each in onnxruntime.get_available_providers() if each.startswith(("CUDA", "CPU"))]
        try:
            with (folder / TAGS).open(encoding="utf-8-sig", newline="") as table:
                self._tags = [(row["name"], row["category"]) for row in csv.DictReader(table)]
            self._session = onnxruntime.InferenceSession(folder / WEIGHTS, providers=providers)
            (self._input,) = self._session.get_inputs()
            self._side = int(self._input.shape[1])
            outputs = len(self._probabilities(Image.new("RGB", (1, 1))))
        except Exception as error:  # onnxruntime's exceptions share no base class.
            raise Error(
                f"Cannot load {name} to write tags ({type(error).__name__}). "
                f"Check that it is a WD14 tagger, with a whole {WEIGHTS} and its {TAGS}."
            ) from None
        if outputs != len(self._tags):
            raise Error(
                f"The {WEIGHTS} of {name} knows {outputs} tags, and its {TAGS} names {len(self._tags)}. "
                "Download both again, from the same model."
            )

    def describe(self, example: Example) -> str:
        """The likeliest tag comes first."""
        probabilities = self._probabilities(without_ends(example.load(self._side)))
        found = []
        for number in np.argsort(-probabilities, kind="stable"):
            tag, category = self._tags[number]
            if category in THRESHOLDS and probabilities[number] > THRESHOLDS[category]:
                found.append(_with_spaces(tag))
        return ", ".join(found)

    def _probabilities(self, image: Image.Image) -> np.ndarray:
        """These models take a square that is padded with white, in BGR from 0 to 255."""
        square = ImageOps.pad(image, (self._side, self._side), Image.Resampling.BICUBIC, color="white")
        pixels = np.asarray(square)[np.newaxis, :, :, ::-1].astype(np.float32)
        return self._session.run(None, {self._input.name: pixels})[0][0]


def _import_onnxruntime() -> ModuleType:
    # It reports its use to Microsoft unless this is set when it starts.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        command = how_to_install("onnxruntime")
        raise Error(f"A WD14 tagger needs onnxruntime. Run `{command}`, and try again.") from None
    return onnxruntime


def _folder_of(name: str) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    repository = Repository(Address(name, None, None), TAGS)
    repository.download(TAGS)
    return repository.download(WEIGHTS).parent


def _with_spaces(tag: str) -> str:
    """Prompts have spaces where tags have underscores. A face such as ^_^ has no word, and keeps its own."""
    return tag.replace("_", " ") if re.search(r"[^\W_]{2}", tag) else tag
