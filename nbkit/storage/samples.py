"""Gallery images as PNG files that carry their own prompt and settings.

A file's name holds the lineage of the weights that drew it. When a run falls back to an earlier checkpoint and
goes another way, its old pictures therefore stay on disk, and out of its gallery.
"""

import io
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from nbkit.seeds import digest
from nbkit.storage.outbox import Outbox

SAMPLES = "samples"


@dataclass(frozen=True)
class Sample:
    image: Image.Image = field(repr=False)
    prompt: str
    seed: int
    step: int
    sample_steps: int
    sample_guidance: float
    seconds: float = field(repr=False, compare=False)


def write_sample(outbox: Outbox, sample: Sample, lineage: str) -> None:
    details = {item.name: getattr(sample, item.name) for item in fields(sample) if item.name != "image"}
    text = PngInfo()
    text.add_text("nbkit", json.dumps(details))
    content = io.BytesIO()
    sample.image.save(content, "PNG", pnginfo=text)
    request = digest(sample.prompt, sample.seed, sample.sample_steps, sample.sample_guidance, sample.image.size)
    outbox.send(f"{SAMPLES}/step-{sample.step:06}-{lineage}-{request[:8]}.png", content.getvalue())


def sample_files(outbox: Outbox, lineage_at: Callable[[int], str]) -> dict[int, list[Path]]:
    """Those on this lineage, by step, in order."""
    found: dict[int, list[Path]] = {}
    outbox.answers()
    with suppress(OSError):
        for path in outbox.listed(SAMPLES):
            if (match := re.fullmatch(r"step-(\d+)-(\w+)-.*\.png", path.name)) and match[2] == lineage_at(
                int(match[1])
            ):
                found.setdefault(int(match[1]), []).append(path)
    return dict(sorted(found.items()))


def read_samples(paths: list[Path]) -> list[Sample]:
    """Those that can still be read, each once however many copies Drive has made."""
    samples = {}
    for path in paths:
        try:
            with Image.open(path) as image:
                image.verify()
            with Image.open(path) as image:
                samples[path.stem.partition(" (")[0]] = Sample(image.convert("RGB"), **json.loads(image.info["nbkit"]))
        except (OSError, SyntaxError, KeyError, ValueError):
            continue
    return sorted(samples.values(), key=lambda sample: (sample.seed, sample.prompt))
