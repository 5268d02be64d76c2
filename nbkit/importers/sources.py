"""Another trainer's folders of images, as `data`, `repeats` and `concepts`.

The images are counted here, because each trainer has its own idea of an epoch.
"""

import hashlib
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from nbkit.config import Config
from nbkit.data.drops import Drops, read_drops
from nbkit.data.files import CAPTION_SUFFIXES, REPEAT_FOLDER
from nbkit.errors import Error, some_of
from nbkit.importers.keys import is_off
from nbkit.importers.translation import Translation
from nbkit.storage.missing import namesake

_IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif", ".jxl", ".tif", ".tiff", ".heic")
_NOT_A_PHOTO = re.compile(r".*-(mask|cond)label\.\w+|(.*/)?(\.|_controls/|(?i:masks?)/|__MACOSX/).*")


@dataclass(frozen=True)
class Source:
    folder: str
    # None leaves it to the names of the folders, as in 10_toy.
    repeats: float | None = None
    # Those of a `Concept`.
    settings: dict[str, Any] = field(default_factory=dict)
    resolutions: tuple[int, ...] = ()
    batch_size: int = 1
    caption_suffix: str = ".txt"
    reads_subfolders: bool = True
    # From an image's file. Images with different values never share one of that trainer's batches.
    bucket_of: Callable[[Path], Hashable] = field(default=lambda _: None, compare=False)
    # The photos that the run leaves out.
    drops: Drops = field(default_factory=dict, compare=False)

    @cached_property
    def files(self) -> list[Path]:
        """Relative to the folder."""
        top = os.path.expanduser(self.folder)  # noqa: PTH111 (never raises)
        if not os.path.isdir(top):  # noqa: PTH112
            return []
        found = (Path(parent, name).relative_to(top) for parent, _, names in os.walk(top) for name in names)
        files = [file for file in found if not _NOT_A_PHOTO.fullmatch(file.as_posix())]
        # A kohya project folder also holds class images and samples.
        in_project = [file for file in files if file.parts[0] == "img" and _repeats_in(file.parent.parts)]
        return in_project if in_project and self.reads_subfolders else files

    @cached_property
    def images(self) -> list[Path]:
        images = (file for file in self.files if file.suffix.lower() in _IMAGES)
        return self._without_dropped([image for image in images if self.reads_subfolders or len(image.parts) == 1])

    def _without_dropped(self, images: list[Path]) -> list[Path]:
        copies, dropped = Counter[str](), set[Path]()
        for image in images if self.drops else ():
            with suppress(OSError), Path(self.folder, image).expanduser().open("rb") as file:
                copies[digest := hashlib.file_digest(file, "sha256").hexdigest()[:12]] += 1
                if digest in self.drops and copies[digest] > len(self.drops[digest]):
                    dropped.add(image)
        return [image for image in images if image not in dropped]

    @property
    def named_repeats(self) -> int:
        """What nbkit reads from the folder's name, and multiplies by the setting."""
        return _repeats_in([PureWindowsPath(self.folder).name]) or 1

    def repeats_of(self, image: Path) -> float:
        return (_repeats_in(image.parent.parts) or self.named_repeats) if self.repeats is None else self.repeats

    @property
    def samples(self) -> int:
        """In one epoch of the other trainer. 0 if the images are not here."""
        return int(round(sum(map(self.repeats_of, self.images)), 6))


def _repeats_in(folders: Sequence[str]) -> int | None:
    return next((int(match[1]) for match in map(REPEAT_FOLDER.fullmatch, reversed(folders)) if match), None)


def side_of(width: int, height: int) -> int:
    """Of the square with that area."""
    return width if width == height else max(64, 64 * round(math.sqrt(abs(width * height)) / 64))


def put_sources(run: Translation, sources: list[Source], classes: list[Source]) -> list[Source]:
    """Returns the sources that the run's length is counted from, or none if some cannot be counted."""
    # An empty class folder is common, because the GUI makes one. Those trainers then train without it.
    empty = [each for each in classes if os.path.isdir(each.folder) and not each.images]  # noqa: PTH112
    if empty and "class_data" not in run.overrides:
        run.list("Left out, because it has no class images", (Path(each.folder).name for each in empty))
        classes = [each for each in classes if each not in empty]
    run.has_class_images = bool(classes)
    if "data" in run.overrides:
        sources = _in_other_folders(run, sources or [Source("")])
    classes = _classes_here(run, classes, sources)
    if not sources:
        return []
    with suppress(Error):  # a wrong output or a damaged list is reported later
        drops = read_drops(Config(model="none", data="none", output=run["output"]))
        sources = [replace(source, drops=drops) for source in sources]
    # A folder is listed once for each resolution.
    by_folder = {source.folder: source for source in sources}
    resolutions = {side for source in sources for side in source.resolutions}
    pairs = {(source.folder, side) for source in sources for side in source.resolutions}
    if len(pairs) < len(by_folder) * len(resolutions) and "resolution" not in run.overrides:
        run.notes.append("The data sets differ in resolution, and nbkit shows every image at each one.")
    if any(replace(source, resolutions=()) != replace(by_folder[source.folder], resolutions=()) for source in sources):
        run.notes.append("A folder is listed twice with different settings, and nbkit uses the last.")
    distinct = list(by_folder.values())
    repeats = _repeats(distinct, names_count=run["folder_repeats"] is None or not is_off(run["folder_repeats"]))
    run.put(resolution=sorted(resolutions) or None, repeats=repeats, held_out=0)
    if all(by_folder):
        run.put(data=list(by_folder))
        _put_concepts(run, distinct, classes)
    else:
        run.put(**distinct[0].settings)
    for source in distinct:
        _compare_files(run, source)
    return sources if all(source.samples for source in sources) and "repeats" not in run.overrides else []


def _in_other_folders(run: Translation, sources: list[Source]) -> list[Source]:
    given = run.overrides["data"]
    given = [str(each) for each in given] if isinstance(given, list | tuple) else [str(given)]
    folders = list(dict.fromkeys(source.folder for source in sources))
    found = list(dict.fromkeys(filter(None, (namesake(folder, given) for folder in folders))))
    # These two overrides refer to the sources as they were given.
    is_fixed = "concepts" in run.overrides or isinstance(run.overrides.get("repeats"), list | tuple)
    uses_all = all(any(Path(each).is_relative_to(top) for each in found) for top in given)
    if len(found) == len(folders) and uses_all and not is_fixed:
        if set(map(Path, found)) != set(map(Path, given)):
            run.notes.append(f"Of data, the run takes the folders that the config names: {some_of(found)}.")
        run.overrides = {**run.overrides, "data": (given := found)}
    if len(folders) == len(given):
        pairs = [(source, given[folders.index(source.folder)]) for source in sources]
    else:
        pairs = [(source, folder) for source in sources if source.folder == folders[0] for folder in given]
        if len(folders) > 1:
            run.notes.append(f"data replaces {len(folders)} folders, and gets the repeats and settings of the first.")
    return [replace(source, folder=folder, reads_subfolders=True) for source, folder in pairs]


def _classes_here(run: Translation, classes: list[Source], sources: list[Source]) -> list[Source]:
    """If the photos have moved, their class images have most likely moved with them."""
    if classes and run.overrides.keys() & {"concepts", "class_prompt"}:
        run.notes.append("The config's class folder is left out. A kohya project's reg folder in data is still read.")
        return []
    if classes and run.overrides.get("class_data"):
        return [replace(classes[0], folder=str(run.overrides["class_data"]))]
    if "data" not in run.overrides:
        return classes
    photos = [Path(source.folder) for source in sources]
    tops = [top for folder in photos for top in (folder, folder.parent, folder.parent.parent)]
    here = []
    for source in classes:
        found = source.folder if source.files else namesake(source.folder, tops)
        if found and Path(found) not in tops:
            here.append(replace(source, folder=found))
        if not source.files:
            where = f"is taken to be {found}" if found and Path(found) not in tops else "is not here, and is left out"
            run.notes.append(f"The class folder {PureWindowsPath(source.folder).name} {where}. class_data sets it.")
    return here


def _repeats(sources: list[Source], names_count: bool) -> int | list[int]:
    """Whole numbers that give the sources the same shares, after nbkit has multiplied them by the folders' names."""
    wanted = [Fraction(each.repeats or each.named_repeats) for each in sources]
    if names_count:
        wanted = [share / each.named_repeats for share, each in zip(wanted, sources, strict=True)]
    scale = min(100, math.lcm(*(share.limit_denominator(1000).denominator for share in wanted)))
    repeats = [max(1, round(share * scale)) for share in wanted]
    return repeats if len(set(repeats)) > 1 else repeats[0]


def _put_concepts(run: Translation, sources: list[Source], classes: list[Source]) -> None:
    """What all sources share becomes the run's own setting."""
    concepts: list[dict[str, Any]] = [{"data": source.folder} for source in sources]
    for name in dict.fromkeys(name for source in sources for name in source.settings):
        values = [source.settings.get(name) for source in sources]
        if len(set(values)) == 1:
            run.put(**{name: values[0]})
        elif name not in run.overrides:
            for concept, value in zip(concepts, values, strict=True):
                concept[name] = value
    if "concepts" in run.overrides and any(len(concept) > 1 for concept in concepts):
        run.notes.append("The settings in which the config's folders differ are left out. Set them in concepts.")
    if classes:
        _add_classes(run, concepts, list({source.folder: source for source in classes}.values()))
    run.put(concepts=[concept for concept in concepts if len(concept) > 1])


def _add_classes(run: Translation, concepts: list[dict[str, Any]], classes: list[Source]) -> None:
    """nbkit pools the class images of all concepts, so it does not matter which concept has which."""
    if len(classes) > len(concepts):
        run.refuse("The list of class folders", "takes at most one for each folder of photos", "class_data")
    for concept, source in zip(concepts, classes, strict=False):
        concept["class_data"] = source.folder
        captioned = {file.with_suffix("") for file in source.files if file.suffix in CAPTION_SUFFIXES}
        if source.settings.get("prompt") and any(image.with_suffix("") not in captioned for image in source.images):
            # With a class_prompt, nbkit generates more images until it has class_images of them.
            concept |= {"class_prompt": source.settings["prompt"], "class_images": len(source.images)}


def _compare_files(run: Translation, source: Source) -> None:
    """Says where nbkit would read other files in the folder than that trainer."""
    name, suffix = PureWindowsPath(source.folder).name, "." + source.caption_suffix.lower().lstrip(".")
    if len(replace(source, reads_subfolders=True).images) > len(source.images):
        run.notes.append(f"nbkit also trains on the images in the subfolders of {name}. To avoid that, move them.")
    stems = {image.with_suffix("") for image in source.images}
    present = {file.suffix.lower() for file in source.files if file.with_suffix("") in stems}
    read = next((each for each in CAPTION_SUFFIXES if each in present), None)
    if suffix in present and suffix not in CAPTION_SUFFIXES:
        run.problems.append(f"The captions in {name} end in {suffix}, which nbkit does not read. Rename them to .txt.")
    elif read and read != suffix:
        run.notes.append(f"nbkit reads the {read} captions in {name}, where that trainer would look for {suffix}.")


def put_epochs(run: Translation, epochs: int, steps: int, sources: list[Source]) -> None:
    """`steps` is that trainer's count for `sources`. Without those, nbkit counts the epochs when the run starts."""
    if run.overrides.keys() & {"steps", "epochs"}:
        return
    if sources:
        run.put(steps=max(1, steps))
        samples = sum(source.samples for source in sources)
        whose = "that trainer's run" if run.has_class_images else "the run"
        run.notes.append(f"An epoch has {samples} images, repeats included, so {whose} has {max(1, steps)} steps.")
    else:
        run.put(epochs=epochs)
        run.notes.append("The images cannot be counted yet, so nbkit counts the epochs its own way. Check the steps.")
