"""The images that belong to a photo and are not learned as one: its mask, and the references of an edit."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from PIL import Image

from nbkit.config import Config
from nbkit.config.schema import MASK_KEYWORDS, reference_folders
from nbkit.data import edits, images
from nbkit.data.crops import have_one_shape
from nbkit.data.dataset import Dataset, Example, Skipped, example_of
from nbkit.data.files import File, files_in, stem_of
from nbkit.errors import Error, some_of
from nbkit.events import tracked, warning

# OneTrainer keeps these beside each image, and ai-toolkit writes _controls into the folder that it trains on.
_MASK_LABEL = re.compile(r".*-masklabel[^/]*", re.I)
_CONTROL = re.compile(r".*-condlabel[^/]*|(.*/)?_controls/.*", re.I)
_CONTROL_WORDS = "controls?|ctrl|cond|conditioning|depth|canny|openpose"
_PARTNER_FOLDER = re.compile(rf"(.*/)?(masks?|ref(erence)?s?|{_CONTROL_WORDS})([ _-]?(images|data|\d))?/", re.I)
# What may follow an image's name in that of its partner, by setting.
_ENDINGS = {
    "masks": re.compile(r"[-_.](masklabel|mask)$"),
    "references": re.compile(rf"[-_.](condlabel|{_CONTROL_WORDS})$"),
}
_ANY_ENDING = re.compile("|".join(ending.pattern for ending in _ENDINGS.values()))
# Label maps, of zeros and ones, are darker than this throughout.
DARKEST_MASK = 16
# By a file's digest, and by how it is read as a mask.
_histograms: dict[tuple[str, images.Conversion], list[int]] = {}


def uses_masks_in_data(config: Config) -> bool:
    """With "auto", only the images that have none get one from the model."""
    return config.masks in (None, "auto")


def without_given(files: list[File], config: Config) -> list[File]:
    """The files of a source, without any folder or zip in it that `masks` or `references` names."""
    source = _resolved(config.data)
    inside = [path for path in _partner_locations(config) if source in path.parents]
    # With a slash, so that a folder's name matches whole. A zip matches by itself.
    prefixes = tuple(f"{path.relative_to(source).as_posix()}/" for path in inside if path.exists())
    return [file for file in files if not f"{file.name}/".startswith(prefixes)]


def set_aside(files: list[File], config: Config, where: str, notes: list[str]) -> tuple[list[File], list[File]]:
    """The files of a source without its masks and control images, and the masks among those."""
    masks = [file for file in files if _MASK_LABEL.fullmatch(file.name) and file.is_image]
    aside = {file.name for file in files if _CONTROL.fullmatch(file.name)}
    aside |= _in_partner_folders(files) | _named_as_partners(files) | {file.name for file in masks}
    if not masks and uses_masks_in_data(config):
        masks = [file for file in files if file.name in aside and _is_mask(file, where)]
    controls = aside - {file.name for file in masks}
    if controls and _resolved(config.data) not in _partner_locations(config):
        notes.append(
            f"Not learned, because they look like masks or control images: {some_of(sorted(controls), most=3)}. "
            "To use them, set masks or references to their folder. If they are photos, rename them."
        )
    return [file for file in files if file.name not in aside], masks


def _is_mask(file: File, where: str) -> bool:
    """It must have some white. Outside a folder of masks, a_mask.jpg could be a photo, so it must have few greys."""
    in_folder = (folder := _PARTNER_FOLDER.match(file.name)) and folder[2].lower().startswith("mask")
    if not file.is_image or not (in_folder or _ENDINGS["masks"].search(file.folded_stem)):
        return False
    try:
        counts = _histogram(example_of(file, where), images.as_mask)
    except ValueError:
        return True  # Its image is then skipped, with the reason.
    return any(counts[DARKEST_MASK:]) and bool(in_folder or sum(counts[32:-32]) < sum(counts) / 2)


def _partner_locations(config: Config) -> list[Path]:
    masks = [config.masks, *(own.masks for own in config.concepts)]
    references = [*reference_folders(config), *(each for own in config.concepts for each in reference_folders(own))]
    locations = [each for each in masks if each not in MASK_KEYWORDS] + references
    return [_resolved(each) for each in locations if each]


def _resolved(location: object) -> Path:
    return Path(str(location)).expanduser().resolve()


def _named_as_partners(files: list[File]) -> set[str]:
    """Such as a_mask.png beside a.jpg. With a caption file, it is a photo of someone in a mask."""
    pictures = [file for file in files if file.is_image]
    names = {name.casefold() for file in pictures for name in (file.name, stem_of(file.name))}
    names |= {edits.pair_name(file.name).root for file in pictures}
    captioned = {file.folded_stem for file in files if file.is_caption}
    found = set()
    for file in pictures:
        has_caption = file.folded_stem in captioned or file.name.casefold() in captioned
        if (owner := _partner_stem(file)) != file.folded_stem and owner in names and not has_caption:
            found.add(file.name)
    return found


def _in_partner_folders(files: list[File]) -> set[str]:
    """A folder called masks may hold photos of masks, so most of its images must also be named as others are."""
    folders: dict[str, list[File]] = defaultdict(list)
    for file in files:
        if file.is_image:
            folders[match[0] if (match := _PARTNER_FOLDER.match(file.name)) else ""].append(file)
    photos = {posixpath.basename(stem_of(file.name)).casefold() for file in folders.pop("", [])}
    partners = {
        folder
        for folder, held in folders.items()
        if sum(posixpath.basename(_partner_stem(file)) in photos for file in held) > len(held) / 2
    }
    return {file.name for file in files if (match := _PARTNER_FOLDER.match(file.name)) and match[0] in partners}


def with_partners(dataset: Dataset) -> Dataset:
    """Applies each concept's `masks` and `references`. Several concepts may share a folder."""
    concepts = [example.concept for example in dataset.examples if example.concept]
    for folders in dict.fromkeys(map(reference_folders, concepts)):
        if folders:
            dataset = _with_references_in(dataset, folders)
    for location in dict.fromkeys(concept.masks for concept in concepts):
        chosen = [example for example in dataset.examples if example.concept and example.concept.masks == location]
        if location == "alpha":
            dataset = _with_alpha(dataset, chosen)
        elif location and location not in MASK_KEYWORDS:
            dataset = with_masks(dataset, chosen, _images_in(location, "masks", chosen), location)
    return dataset


def _with_references_in(dataset: Dataset, folders: tuple[str, ...]) -> Dataset:
    chosen = [each for each in dataset.examples if each.concept and reference_folders(each.concept) == folders]
    found, where = [_references_in(folder, chosen, dataset.notes) for folder in folders], " or ".join(folders)
    files = {each.label: [file for partners in found for file in partners.get(each.label, [])] for each in chosen}
    wanted = {each.label: files[each.label] for each in chosen if files[each.label] or not each.references}
    paired = with_references(dataset, wanted, where)
    if not paired.examples:
        raise Error("\n".join([f"No image has a usable reference in {where}.", *map(str, paired.skipped[-5:])]))
    return paired


def _references_in(location: str, chosen: list[Example], notes: list[str]) -> dict[str, list[File]]:
    files = _images_in(location, "references", chosen)
    partners = _partners(chosen, files, "references", notes)
    if not partners and not any(example.references for example in chosen):
        if not files and chosen[0].concept and _resolved(chosen[0].concept.data) == _resolved(location):
            raise Error(
                f"{location} holds only the images of data. Set references to the folder of images before the edit."
            )
        raise Error(
            f"No image in {location} is named as one in data, such as {chosen[0].name}. It holds "
            f"{some_of(file.name for file in files) or 'no other images'}. Give each pair the same name."
        )
    return partners


def with_references(dataset: Dataset, references: dict[str, list[File]], where: str) -> Dataset:
    """`references` are by label. An image that is listed with none, or with too many, is skipped."""

    def paired(example: Example) -> Example:
        if not (files := references[example.label]):
            raise ValueError(f"there is no reference of that name in {where}; add one, or remove the image")
        return as_edit(example, files, where)

    chosen = [example for example in dataset.examples if example.label in references]
    return _changed(dataset, chosen, paired, "Reading references")


def as_edit(example: Example, files: Sequence[File], where: str) -> Example:
    """With these references in place of any that it had. Raises a ValueError if they cannot be used."""
    if len(files) > edits.MOST_REFERENCES:
        raise ValueError(
            f"it has {len(files)} references ({some_of((file.name for file in files), most=3)}), and the limit is "
            f"{edits.MOST_REFERENCES}; remove some, or join them side by side in one image"
        )
    references = tuple(_partner_example(file, "reference", where) for file in files)
    faults = [fault for fault in example.faults if fault[0] != "cropped reference"]
    for each in references:
        kind = f"reference {each.name}" if len(references) > 1 else "reference"
        faults += [("cropped reference", detail) for detail in _other_shape(example, each, kind)]
    return replace(example, references=references, faults=tuple(faults))


def with_masks(
    dataset: Dataset,
    chosen: list[Example],
    files: list[File],
    where: str,
    listed: dict[str, list[File]] | None = None,
    finds_the_rest: bool = False,
) -> Dataset:
    """`listed` has those that a table names, by label."""
    partners = _partners(chosen, files, "masks", dataset.notes)
    partners |= {label: each for label, each in (listed or {}).items() if each}
    if not finds_the_rest and (bare := [example.label for example in chosen if example.label not in partners]):
        dataset.notes.append(warning(f"without a mask, and so learned whole: {some_of(bare)}."))

    def masked(example: Example) -> Example:
        mask = _partner_example(partners[example.label][0], "mask", where)
        faults = tuple(("another shape", detail) for detail in _other_shape(example, mask, "mask"))
        example = replace(example, faults=example.faults + faults)
        return _masked(example, mask, images.as_mask, f"mask {mask.content_digest}")

    return _changed(dataset, [example for example in chosen if example.label in partners], masked, "Reading masks")


def _with_alpha(dataset: Dataset, chosen: list[Example]) -> Dataset:
    opaque = []

    def masked(example: Example) -> Example:
        if example.file and any(_histogram(example, images.alpha_of)[:255]):
            return _masked(example, example, images.alpha_of, "alpha")
        opaque.append(example.label)
        return example

    dataset = _changed(dataset, chosen, masked, "Reading masks")
    if opaque:
        dataset.notes.append(warning(f"without transparency, and so learned whole: {some_of(opaque)}."))
    return dataset


def _masked(example: Example, mask: Example, convert: images.Conversion, checksum: str) -> Example:
    def load() -> Image.Image:
        return mask.load(None, convert).resize(example.size, Image.Resampling.BILINEAR)

    is_black = not any(_histogram(mask, convert)[DARKEST_MASK:])
    faults = example.faults + ((("empty mask", "it has no white"),) if is_black else ())
    return replace(example, load_mask=load, mask_digest=checksum, faults=faults)


def _histogram(mask: Example, convert: images.Conversion) -> list[int]:
    if (key := (mask.content_digest, convert)) not in _histograms:
        _histograms[key] = mask.load(256, convert).histogram()
    return _histograms[key]


def _changed(dataset: Dataset, chosen: list[Example], change: Callable[[Example], Example], task: str) -> Dataset:
    """An example for which `change` raises a ValueError is skipped."""
    examples = {example.label: example for example in dataset.examples}
    for example in tracked(task, chosen):
        try:
            examples[example.label] = change(example)
        except ValueError as error:
            dataset.skipped.append(Skipped(example.name, str(error), example.source))
            del examples[example.label]
    return replace(dataset, examples=[*examples.values()])


def _partner_example(file: File, kind: str, where: str) -> Example:
    try:
        return example_of(file, where)
    except ValueError as error:
        raise ValueError(f"its {kind}, {file.name}, cannot be used: {error}") from None


def _other_shape(example: Example, partner: Example, kind: str) -> list[str]:
    detail = "its {} is {} x {}, and it is {} x {}".format(kind, *partner.size, *example.size)
    return [] if have_one_shape(example.size, partner.size) else [detail]


def _images_in(location: str, setting: str, examples: Sequence[Example]) -> list[File]:
    """Without the photos themselves and the references that they have, which may be in that folder too."""
    path = Path(location).expanduser().absolute()
    if not (found := files_in(path)):
        others = ', or "auto", "alpha" or "none"' if setting == "masks" else ""
        raise Error(
            f"There is no folder or zip at {path}. Set {setting} to one{others}; if it is on Google Drive, "
            "connect Drive first."
        )
    known = (each for example in examples for each in (example, *example.references))
    photos = {_identity(each.file) for each in known if each.file}
    return [file for file in found[1] if file.is_image and _identity(file) not in photos]


def _identity(file: File) -> Hashable:
    return file.path.resolve() if file.path else file.version


def _partners(examples: Sequence[Example], files: list[File], kind: str, notes: list[str]) -> dict[str, list[File]]:
    """By label. The same path outranks the same name in another subfolder, which counts only if it is unambiguous."""
    by_path: dict[str, list[File]] = defaultdict(list)
    by_name: dict[str, list[File]] = defaultdict(list)
    for file in files:
        for stem in {file.folded_stem, _ENDINGS[kind].sub("", file.folded_stem)}:
            by_path[stem].append(file)
            by_name[posixpath.basename(stem)].append(file)
    paths = {(example.source, stem_of(example.name).casefold()) for example in examples}
    namesakes = Counter(posixpath.basename(stem) for _, stem in paths)
    found = {}
    for example in examples:
        stems = (stem_of(example.label), example.name, stem_of(example.name))
        candidates = next(filter(None, (by_path.get(stem.casefold()) for stem in stems)), [])
        name = posixpath.basename(stems[-1]).casefold()
        if not candidates and namesakes[name] == len(by_name[name]) == 1:
            candidates = by_name[name]
        if candidates:
            found[example.label] = [max(candidates, key=partial(_likeness, example))]
    used = {file.name for (file,) in found.values()}
    # Masks and references may share a folder.
    (other,) = (ending for setting, ending in _ENDINGS.items() if setting != kind)
    spare = [file for file in files if file.name not in used and not other.search(file.folded_stem)]
    for label, akin in _akin(examples, spare, kind).items():
        if label not in found:
            found[label] = edits.by_name(akin) if kind == "references" else akin[:1]
            used.update(file.name for file in found[label])
    if unused := [file for file in spare if file.name not in used]:
        notes.append(warning(f"{kind} without an image: {some_of(file.name for file in unused)}."))
    if kind == "references" and (several := _akin(examples, unused, kind)):
        notes.append(
            warning(
                f"several references for {some_of(several)}. Only the one of the same name is used for each. "
                "To use them all, number them all, as in x_0.png and x_1.png."
            )
        )
    return found


def _akin(examples: Sequence[Example], files: Iterable[File], kind: str) -> dict[str, list[File]]:
    """By label, the files that fit one image alone but for a role or a number: a_start for a_end, a_0 for a."""
    owners: dict[str, set[str]] = defaultdict(set)
    for example in examples:
        for root, _, _ in map(edits.pair_name, (example.name, example.label)):
            owners[root].add(example.label)
            owners[f"/{posixpath.basename(root)}"].add(example.label)
    found: dict[str, list[File]] = defaultdict(list)
    for file in files:
        roots = [_ENDINGS[kind].sub("", edits.pair_name(file.name).root)]
        if kind == "references":
            roots.append(edits.NUMBERED.sub("", roots[0]))
            roots += [f"/{posixpath.basename(root)}" for root in roots]
        if len(labels := next(filter(None, map(owners.get, roots)), set[str]())) == 1:
            found[min(labels)].append(file)
    return found


def _likeness(example: Example, file: File) -> tuple[bool, bool]:
    return file.name == example.name, stem_of(file.name) == stem_of(example.name)


def _partner_stem(file: File) -> str:
    """The stem of the image that it would be the partner of."""
    return _ANY_ENDING.sub("", file.folded_stem)
