"""Gallery images as PNG files that carry their own prompt, settings and measures, and measures alone as JSON.

A file's name holds the lineage of the weights that generated it. When a run falls back to an earlier checkpoint and
goes another way, its old pictures therefore stay on disk, and out of its gallery.
"""

import hashlib
import io
import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from nbkit.seeds import digest

SAMPLES, TRIALS = "samples", "trials"


@dataclass(frozen=True, kw_only=True)
class Measures:
    """What was measured at a step. See `training/signals.py`."""

    step: int
    # The loss on fixed noise and timesteps.
    validation_loss: float | None = None
    drift: float | None = None
    obedience: float | None = None
    # A picture's similarity to the training images, and to the nearest of them, from -1 to 1. None without the trigger.
    likeness: float | None = None
    nearness: float | None = None
    # How many held-out images the loss is of; 0 if it is of training images.
    held_out: int = field(default=0, repr=False)
    # Losses compare only where this is the same.
    validation_set: str = field(default="", repr=False)


@dataclass(frozen=True)
class Sample(Measures):
    image: Image.Image = field(repr=False)
    prompt: str
    seed: int
    sample_steps: int
    sample_guidance: float
    # The adapter's strength.
    strength: float = 1.0
    seconds: float = field(default=0.0, repr=False, compare=False)
    # The run's settings.
    settings: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    negative_prompt: str | None = None
    # None for the model's own.
    sampler: str | None = None
    # For an edit: the images that it starts from, and what to call them.
    references: tuple[Image.Image, ...] = field(default=(), repr=False)
    reference_name: str | None = field(default=None, repr=False)

    @property
    def reference(self) -> Image.Image | None:
        """The first of an edit's references."""
        return self.references[0] if self.references else None


def sample_name(sample: Sample, lineage: str) -> str:
    request = (sample.prompt, sample.seed, sample.sample_steps, sample.sample_guidance, sample.image.size)
    options = (sample.negative_prompt, sample.sampler) if sample.negative_prompt or sample.sampler else ()
    edit = map(reference_file, sample.references)
    return f"step-{sample.step:06}-{lineage}-{digest(*request, sample.strength, *options, *edit)[:8]}.png"


def measures_name(measures: Measures, lineage: str) -> str:
    return f"step-{measures.step:06}-{lineage}-measures.json"


def json_of(measures: Measures) -> bytes:
    return json.dumps(asdict(measures)).encode()


def reference_file(reference: Image.Image) -> str:
    """A file of its own beside the samples, so that sharing one of those does not share the user's photo."""
    return f"reference-{hashlib.sha256(reference.tobytes()).hexdigest()[:16]}.png"


def png_of(sample: Sample) -> bytes:
    details = {item.name: getattr(sample, item.name) for item in fields(sample) if item.name != "image"}
    details["reference"] = " ".join(map(reference_file, details.pop("references"))) or None
    text = PngInfo()
    text.add_text("nbkit", json.dumps(details))
    # As A1111 writes them, which image viewers and sharing sites read.
    size = f"{sample.image.width}x{sample.image.height}"
    negative = f"\nNegative prompt: {sample.negative_prompt}" if sample.negative_prompt else ""
    sampler = f"Sampler: {sample.sampler}, " if sample.sampler else ""
    text.add_text(
        "parameters",
        f"{sample.prompt}{negative}\nSteps: {sample.sample_steps}, {sampler}CFG scale: {sample.sample_guidance}, "
        f"Seed: {sample.seed}, Size: {size}, Training step: {sample.step}, Strength: {sample.strength}",
    )
    sample.image.save(content := io.BytesIO(), "PNG", pnginfo=text)
    return content.getvalue()


def read_samples(paths: list[Path], largest: int | None = None) -> list[Sample]:
    """Those that can still be read, each once however many copies Drive has made.

    `largest` reduces their images, and leaves any references out.
    """
    samples, known = {}, {item.name for item in fields(Sample)}
    for path in paths:
        if not (image := read_png(path)):
            continue
        with suppress(AttributeError, KeyError, ValueError, TypeError):
            stored = json.loads(image.info["nbkit"])
            details = {name: value for name, value in stored.items() if name in known}
            image.thumbnail((largest, largest) if largest else image.size)
            names = "" if largest else stored.get("reference") or ""
            references = tuple(read_png(path.with_name(name)) for name in names.split())
            # With one missing, the others would be shown in the wrong places.
            details["references"] = references if all(references) else ()
            samples[path.stem.partition(" (")[0]] = Sample(image, **details)
    return sorted(samples.values(), key=lambda sample: (sample.seed, sample.prompt, sample.strength))


def read_measures(paths: list[Path], largest: int | None) -> list[Measures]:
    """Those of one step: its samples, or else what was measured without any."""
    if samples := read_samples(paths, largest):
        return [*samples]
    for path in paths:
        with suppress(OSError, ValueError, TypeError):
            return [Measures(**json.loads(path.read_bytes()))]
    return []


def read_png(path: Path) -> Image.Image | None:
    """None if it is gone or damaged. Its checksums are verified, because decoding alone would miss a flipped bit."""
    with suppress(OSError, SyntaxError, ValueError):
        Image.open(content := io.BytesIO(path.read_bytes())).verify()
        image = Image.open(content)
        return image.convert("RGBA" if image.mode == "RGBA" else "RGB")
    return None
