"""Warnings about a training set that has been read: what would spoil a run, and what its model cannot learn."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from nbkit.config import Config
from nbkit.config.hyperparameters import resolutions_of
from nbkit.data.backgrounds import shared_backgrounds
from nbkit.data.crops import crop_to, frame_for
from nbkit.data.dataset import Dataset, Example
from nbkit.data.near_duplicates import near_duplicates
from nbkit.data.strays import strays
from nbkit.errors import label, some_of
from nbkit.events import warning
from nbkit.families import titles

MOST_ENLARGEMENT = 1.25
MOST_CROPPED = 0.3
MOST_NAMED = 20
_REMEDIES = {
    "near-duplicate": "Drop one of each pair in the preview, or remove its file.",
    "may not belong": "If one is there by mistake, drop it in the preview, or remove its file.",
    "doubtful mask, left out": "To mask toy.jpg yourself, put toy-masklabel.png beside it, white on the subject.",
}


def edit_models() -> str:
    return titles(lambda facts: facts.takes_references, last="or")


def without_references(dataset: Dataset, model: str) -> Dataset:
    """For a model that learns no edits."""
    if not any(example.references for example in dataset.examples):
        return dataset
    note = warning(
        f"{model} learns no edits, so it learns the results as photos, without their references. "
        f"To learn the edit, choose {edit_models()}."
    )
    examples = [replace(example, references=()) for example in dataset.examples]
    return replace(dataset, examples=examples, notes=[*dataset.notes, note])


def with_findings(dataset: Dataset, config: Config, resolution: int, size_multiple: int = 8) -> Dataset:
    """Adds warnings about copies, strays, backgrounds, small images, heavy crops, odd pairs and missing captions."""
    first_with: dict[Hashable, Example] = {}
    by_kind: dict[str, list[str]] = defaultdict(list)
    examples, originals, odd = [], near_duplicates(dataset.examples), set(strays(dataset.examples, config))
    for example in dataset.examples:
        original = first_with.setdefault((example.picture_digest, *example.partner_digests), example)
        found = [*example.faults, *_findings(example, original, config, resolution, size_multiple)]
        if original is example and example.picture_digest in originals:
            found.append(("near-duplicate", f"nearly the same as {originals[example.picture_digest].label}"))
        if example.picture_digest in odd:
            found.append(("may not belong", "its subject is unlike the others'"))
        for kind, detail in found:
            by_kind[kind].append(f"{example.label} ({detail})")
        examples.append(replace(example, warnings=tuple(f"{kind}: {detail}" for kind, detail in found)))
    headings = {
        "duplicate": "duplicates, which are learned twice as often",
        "near-duplicate": "near-duplicates, whose pose and background are learned twice as often",
        "may not belong": "photos that may not belong, and would be mixed into the subject",
        "too small": f"too small for a resolution of {resolution}, and so blurred",
        "heavily cropped": "heavily cropped",
        "another shape": "paired with a mask of another shape, which is stretched to fit",
        "cropped reference": "paired with a reference of another shape, which is cropped to fit",
        "empty mask": "wholly masked out, although only what is white in a mask is learned",
        "doubtful mask, left out": "learned whole, because the mask that was found is doubtful",
    }
    if config.crop != "bucket":
        headings["heavily cropped"] += ', which crop="bucket" would spare'
    notes = [*dataset.notes]
    notes += [_warning(heading, by_kind[kind], kind) for kind, heading in headings.items() if by_kind[kind]]
    notes += shared_backgrounds(examples, config)
    if len(sides := resolutions_of(config, resolution)) > 1:
        notes.append(f"An epoch shows each at {some_of(map(str, sides))} px: {dataset.samples * len(sides)} samples.")
    return replace(dataset, examples=examples, notes=[*notes, *_uncaptioned(examples)])


def _warning(heading: str, names: list[str], kind: str) -> str:
    """A user who is asked to act on each photo needs more of the names."""
    if kind in _REMEDIES:
        return warning(f"{heading}: {some_of(names, MOST_NAMED)}. {_REMEDIES[kind]}")
    return warning(f"{heading}: {some_of(names)}.")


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
            yield warning(
                f"without a caption: {some_of(names)}. Set {label('prompt')}, or give each a .txt file of its name."
            )
        else:
            yield f'Without a caption of their own, and so given "{caption}": {some_of(names)}.'
