"""Gallery images as PNG files that carry their own prompt and settings.

A file's name holds the lineage of the weights that drew it. When a run falls back to an earlier checkpoint and
goes another way, its old pictures therefore stay on disk, and out of its gallery.
"""

import io
import json
import re
from dataclasses import dataclass, field, fields
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from nbkit.seeds import digest
from nbkit.storage.files import write_file


@dataclass(frozen=True)
class Sample:
    image: Image.Image = field(repr=False)
    prompt: str
    seed: int
    step: int
    sample_steps: int
    sample_guidance: float
    seconds: float = field(repr=False, compare=False)


def write_sample(folder: Path, sample: Sample, lineage: str) -> None:
    details = {item.name: getattr(sample, item.name) for item in fields(sample) if item.name != "image"}
    text = PngInfo()
    text.add_text("nbkit", json.dumps(details))
    content = io.BytesIO()
    sample.image.save(content, "PNG", pnginfo=text)
    request = digest(sample.prompt, sample.seed, sample.sample_steps, sample.sample_guidance, sample.image.size)
    write_file(folder / f"step-{sample.step:06}-{lineage}-{request[:8]}.png", content.getvalue())


def sampled_steps(folder: Path) -> list[int]:
    matches = (re.match(r"step-(\d+)-", path.name) for path in folder.glob("*.png"))
    return sorted({int(match[1]) for match in matches if match})


def read_samples(folder: Path, step: int, lineage: str) -> list[Sample]:
    """The samples of one step that can still be read."""
    samples = []
    for path in folder.glob(f"step-{step:06}-{lineage}-*.png"):
        try:
            with Image.open(path) as image:
                samples.append(Sample(image.convert("RGB"), **json.loads(image.info["nbkit"])))
        except (OSError, SyntaxError, KeyError, ValueError):
            continue
    return sorted(samples, key=lambda sample: (sample.seed, sample.prompt))
