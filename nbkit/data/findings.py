"""What would spoil a run without stopping it: duplicates, small images, heavy crops and missing captions."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from nbkit.config import Config
from nbkit.data.crops import crop_to, frame_for
from nbkit.data.dataset import Dataset, Example
from nbkit.errors import some_of

MOST_ENLARGEMENT = 1.25
MOST_CROPPED = 0.3


def with_findings(dataset: Dataset, config: Config, resolution: int, size_multiple: int = 8) -> Dataset:
    """Each example gets its own warnings, and the set a note for each kind."""
    first_with: dict[str, Example] = {}
    by_kind: dict[str, list[str]] = defaultdict(list)
    examples = []
    for example in dataset.examples:
        original = first_with.setdefault(example.picture_digest, example)
        found = list(_findings(example, original, config, resolution, size_multiple))
        for kind, detail in found:
            by_kind[kind].append(f"{example.label} ({detail})")
        examples.append(replace(example, warnings=tuple(f"{kind}: {detail}" for kind, detail in found)))
    headings = {
        "duplicate": "duplicates, which are learned twice as often",
        "too small": f"too small for a resolution of {resolution}, and so blurred",
        "heavily cropped": "heavily cropped" + ', which crop="bucket" would spare' * (config.crop != "bucket"),
    }
    notes = [f"WARNING: {heading}: {some_of(by_kind[kind])}." for kind, heading in headings.items() if by_kind[kind]]
    return Dataset(examples, dataset.skipped, [*dataset.notes, *notes, *_uncaptioned(examples)])


def _findings(
    example: Example, original: Example, config: Config, resolution: int, size_multiple: int
) -> Iterator[tuple[str, str]]:
    if original is not example:
        yield "duplicate", f"the same as {original.label}"
    crop = crop_to(example.size, frame_for(example.size, config.crop, resolution, size_multiple), flipped=False)
    if crop.resized[0] > example.size[0] * MOST_ENLARGEMENT:
        yield "too small", "{} x {}".format(*example.size)
    if (lost := 1 - crop.size[0] * crop.size[1] / (crop.resized[0] * crop.resized[1])) > MOST_CROPPED:
        yield "heavily cropped", f"loses {lost:.0%}"


def _uncaptioned(examples: list[Example]) -> Iterator[str]:
    by_caption: dict[str | None, list[str]] = defaultdict(list)
    for example in examples:
        if not example.has_own_caption:
            by_caption[example.caption].append(example.label)
    for caption, names in by_caption.items():
        if caption is None:
            yield f"WARNING: without a caption: {some_of(names)}. Set prompt, or give each a .txt file of its name."
        else:
            yield f'Without a caption of their own, and so given "{caption}": {some_of(names)}.'
