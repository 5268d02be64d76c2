"""Reads the sources in the setting `data` into one training set.

Folders and zips are read here. Parquet files and Hub datasets are read in `rows.py`.
"""

import hashlib
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from random import Random

from PIL import Image

from nbkit import demo
from nbkit.config.schema import Config, require_config
from nbkit.config.toml import UPLOADED_CAPTIONS, decode_text
from nbkit.data import captions, images, pairs, tables, uploads
from nbkit.data.concepts import concepts_of
from nbkit.data.dataset import Dataset, Example, Skipped, example_of, with_findings
from nbkit.data.files import File, folder_files, stem_of, zip_files
from nbkit.demo import pictures
from nbkit.errors import Error, label, some_of
from nbkit.events import tracked, warning

DEMO_IMAGES, DEMO_CONFETTI = 6, 128
_HUB_DATASET = re.compile(r"(?:https://(?:huggingface\.co|hf\.co)/datasets/)?(\w[\w.-]*/\w[\w.-]*?)/?")
MOST_CAPTION_BYTES = 2**20
# kohya's folder names, such as "10_sks toy". A year, or a number such as 01, is not a repeat count.
_REPEATS = re.compile(r"([1-9]\d{0,2})_(.+)")
# Files that are not read, but may hold images or captions that the user expects to be.
_UNREAD = re.compile(r".*\.(zip|rar|7z|tar|tgz|parquet)|(.*/)?(metadata|captions)\.(xlsx?|ods|numbers|json|csv)", re.I)


def read_data(config: Config) -> Dataset:
    """The images that `config` would train on, and what is wrong with them. Loads no model."""
    require_config(config)
    return with_findings(read_sources(config), config, likely_resolution(config))


def likely_resolution(config: Config) -> int:
    """A guess from the model's name. The trainer checks the images again at the model's real resolution."""
    if config.resolution:
        return max(config.resolution) if isinstance(config.resolution, tuple) else config.resolution
    if config.model == demo.NAME:
        return 64
    return 1024 if "xl" in Path(config.model).name.lower() else 512


def read_sources(config: Config) -> Dataset:
    whole, sources = Dataset(), concepts_of(config)
    names = [Path(str(concept.data)).name for concept in sources]
    for number, concept in enumerate(sources):
        assert isinstance(concept.repeats, int)
        part = _read_source(str(concept.data), concept)
        source = names[number] if len(sources) > 1 else ""
        if names.count(names[number]) > 1:
            source += f" #{number + 1}"
        for example in part.examples:
            key = f"{names[number]}/{example.name} {example.content_digest[:12]}"
            repeats = example.repeats * concept.repeats
            whole.examples.append(replace(example, source=source, repeats=repeats, key=key, concept=concept))
        whole.skipped.extend(replace(skipped, source=source) for skipped in part.skipped)
        # type(note) keeps a warning a WarningText.
        whole.notes.extend(type(note)(f"{note} (In {source}.)") if source else note for note in part.notes)
    return _with_the_runs_changes(pairs.with_partners(whole), config)


def _with_the_runs_changes(dataset: Dataset, config: Config) -> Dataset:
    """Applies the captions that were uploaded to the run, then those that were typed, and the dropped images."""
    changed = Dataset([], dataset.skipped, dataset.notes)
    uploaded, written, dropped = (
        _uploaded_captions(dataset, config),
        captions.run_captions(config),
        uploads.dropped_keys(config),
    )
    for example in dataset.examples:
        if caption := uploaded.get(example.name) or uploaded.get(posixpath.basename(example.name)):
            example = replace(example, caption=caption, has_own_caption=True)
        row = written.get(example.content_digest)
        if row and not (example.has_own_caption and row.get("only_if_missing")):
            prompt = (example.concept or config).prompt
            example = replace(example, caption=row["text"] or prompt, has_own_caption=bool(row["text"]))
        (changed.dropped if example.key in dropped else changed.examples).append(example)
    return changed


def _uploaded_captions(dataset: Dataset, config: Config) -> dict[str, str]:
    """By an image's name, with or without its folder. A caption file outranks a table."""
    folders = [folder for run in captions.run_folders(config) if (folder := run / UPLOADED_CAPTIONS).is_dir()]
    if not folders:
        return {}
    files = [*{file.name: file for folder in folders for file in folder_files(folder)}.values()]
    index = _ImageIndex([*{name for each in dataset.examples for name in (each.name, posixpath.basename(each.name))}])
    found = (
        _listed_captions(files, index, str(folders[-1]), config, dataset.notes)
        if any(map(tables.is_table, files))
        else {}
    )
    for name, sidecars in _sidecars(files, index, dataset.notes).items():
        with suppress(ValueError):
            found[name] = _first_caption(sidecars)[0] or found.get(name, "")
    return found


def _read_source(location: str, config: Config) -> Dataset:
    if location == demo.NAME:
        return _demo_dataset(config)
    path, files = Path(location).expanduser().absolute(), list[File]()
    where, hub_dataset = str(path), _HUB_DATASET.fullmatch(location)
    if path.is_dir():
        files = folder_files(path)
        parquet = [file.path for file in files if file.suffix == ".parquet" and file.path]
        if parquet and not any(file.suffix in images.SUFFIXES for file in files):
            dataset = _parquet(parquet, where, config)
        else:
            dataset = read_files(files, path.name, where, config)
    elif path.is_file() and path.suffix.lower() == ".parquet":
        dataset = _parquet([path], where, config)
    elif path.is_file() and path.suffix.lower() == ".zip":
        top, files = zip_files(path)
        dataset = read_files(files, top, where, config)
    elif path.is_file():
        raise Error(
            f"{label('data')} is a file, {path}. Give the folder that holds the images, a .zip, or a .parquet file."
        )
    elif hub_dataset and path.suffix.lower() not in (".zip", ".parquet") and not path.parent.is_dir():
        from nbkit.data.rows import read_hub_dataset

        where = hub_dataset[1]
        dataset = read_hub_dataset(where, config)
    elif "://" in location:
        raise Error(f"{label('data')} is a link, {location}. Download it, and give the folder or the zip.")
    else:
        raise Error(
            f"There is no folder at {path}. Check {label('data')}; if it is on Google Drive, connect Drive first."
        )

    if not dataset.examples:
        heading = f"No usable image in {where}."
        if files:
            heading += f" It holds {some_of(file.name for file in files)}."
        elif not dataset.skipped:
            heading += " It is empty."
        lines = [heading, *map(str, dataset.skipped[:5]), *dataset.notes]
        raise Error(
            "\n".join(
                [*lines, f"Put photos there, such as JPEG, PNG or HEIC, or set {label('data')} to another place."]
            )
        )
    return dataset


def _parquet(paths: list[Path], where: str, config: Config) -> Dataset:
    from nbkit.data.rows import read_parquet  # `datasets` takes seconds to import

    return read_parquet(paths, where, config)


def _demo_dataset(config: Config) -> Dataset:
    """A new subject to learn. Distillation instead needs pictures of what the model already knows."""
    if config.lcm:
        kind, caption = "confetti", pictures.CONFETTI_PROMPT
        drawn = [pictures.confetti(Random(seed)) for seed in range(DEMO_CONFETTI)]
    else:
        kind, caption = "mushroom", config.prompt or pictures.SUBJECT_PROMPT
        drawn = [pictures.subject(number) for number in range(DEMO_IMAGES)]
    return Dataset([_demo_example(f"{kind}-{number}", caption, image) for number, image in enumerate(drawn)])


def _demo_example(name: str, caption: str, image: Image.Image) -> Example:
    checksum = hashlib.sha256(image.tobytes()).hexdigest()
    return Example(name, caption, image.size, checksum, checksum, lambda _: image.copy())


def read_files(files: list[File], top: str, where: str, config: Config) -> Dataset:
    """The images among `files`, with captions and repeats. `top` names the folder that holds them all."""
    dataset = Dataset()
    files, masks = pairs.set_aside(files, config, dataset.notes)
    pictures = list(_pictures(files, where, dataset))
    finder = _ImageIndex([file.name for file, _ in pictures] + [skipped.name for skipped in dataset.skipped])
    listed = _listed_captions(files, finder, where, config, dataset.notes)
    sidecars = _sidecars(files, finder, dataset.notes)
    stems = Counter(stem_of(file.name).casefold() for file, _ in pictures)
    for file, example in pictures:
        try:
            caption, sidecar = (listed[file.name], None) if file.name in listed else _first_caption(sidecars[file.name])
        except ValueError as error:
            dataset.skipped.append(Skipped(file.name, str(error)))
            continue
        folders = (_REPEATS.fullmatch(folder) for folder in reversed([top, *file.name.split("/")[:-1]]))
        repeats, subject = next(((int(match[1]), match[2]) for match in folders if match), (1, None))
        caption_file = sidecar.path if sidecar else None
        if file.path and not caption_file and file.name not in listed:
            is_alone = stems[stem_of(file.name).casefold()] == 1
            caption_file = file.path.with_name((file.path.stem if is_alone else file.path.name) + ".txt")
        fallback = subject if config.prompt is None else config.prompt
        dataset.examples.append(
            replace(
                example,
                caption=caption or fallback,
                has_own_caption=bool(caption),
                repeats=repeats,
                caption_file=caption_file,
            )
        )
    if unread := [file.name for file in files if _UNREAD.fullmatch(file.name) and not tables.is_table(file)]:
        dataset.notes.append(
            f"Not read: {some_of(unread, most=3)}. Give a zip or a Parquet file as data, and call a table metadata.csv."
        )
    if masks and config.masks is None:
        return pairs.with_masks(dataset, dataset.examples, masks, where)
    return dataset


class _ImageIndex:
    """Finds images by name or by stem: an exact match if there is one, and otherwise ignoring case."""

    def __init__(self, names: list[str]) -> None:
        self._found: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name in names:
            for kind, key in (("name", name), ("stem", stem_of(name))):
                self._found[kind, key].append(name)
                self._found[f"loose {kind}", key.casefold()].append(name)

    def find(self, kind: str, key: str) -> list[str]:
        return self._found.get((kind, key)) or self._found.get((f"loose {kind}", key.casefold()), [])


def _pictures(files: list[File], where: str, dataset: Dataset) -> Iterator[tuple[File, Example]]:
    for file in tracked("Reading images", [file for file in files if file.suffix not in captions.SUFFIXES]):
        try:
            yield file, example_of(file, where)
        except ValueError as error:
            if file.suffix in images.SUFFIXES or not isinstance(error, images.NotAnImageError):
                dataset.skipped.append(Skipped(file.name, str(error)))


def _listed_captions(
    files: list[File], names: _ImageIndex, where: str, config: Config, notes: list[str]
) -> dict[str, str]:
    """The tables' captions by image name. Warns of unused rows, since `prompt` would silently replace them."""
    listed: dict[str, str] = {}
    for table in filter(tables.is_table, files):
        rows = tables.read_captions(table, config, where)
        first_caption: dict[str, str] = {}
        absent, twice = [], []
        for name, caption in rows:
            found = names.find("name", name) or names.find("stem", name)
            if not found:
                absent.append(name)
            if first_caption.setdefault(name, caption) != caption:
                twice.append(name)
            if caption:
                listed |= dict.fromkeys(found, caption)
        if not rows:
            notes.append(warning(f"{table.name} is not used. It needs a heading with file_name and text, and rows."))
        if absent:
            notes.append(warning(f"{table.name} has captions for files that are not there: {some_of(absent, most=3)}."))
        if twice:
            notes.append(warning(f"{table.name} has several captions for {some_of(twice, most=3)}. The last is used."))
    if config.caption_column and not any(map(tables.is_table, files)):
        notes.append(f"caption_column has no effect on {where}, which has no metadata.jsonl or metadata.csv.")
    return listed


def _sidecars(files: list[File], names: _ImageIndex, notes: list[str]) -> dict[str, list[File]]:
    """Each image's caption files, the preferred one first: toy.jpg.txt, then toy.txt, then toy.caption."""
    by_name: dict[str, list[File]] = defaultdict(list)
    by_stem: dict[str, list[File]] = defaultdict(list)
    orphans = []
    for file in (file for suffix in captions.SUFFIXES for file in files if file.suffix == suffix):
        whole, stems = names.find("name", stem_of(file.name)), names.find("stem", stem_of(file.name))
        for name in whole or stems:
            (by_name if whole else by_stem)[name].append(file)
        if not (whole or stems):
            orphans.append(file.name)
    if orphans:
        notes.append(warning(f"captions without an image: {some_of(orphans)}."))
    for name, found in by_stem.items():
        by_name[name] += found
    return by_name


def _first_caption(sidecars: list[File]) -> tuple[str, File | None]:
    for file in sidecars:
        try:
            if caption := captions.one_line(decode_text(file.read(MOST_CAPTION_BYTES))):
                return caption, file
        except ValueError:
            name = posixpath.basename(file.name)
            raise ValueError(f"its caption file, {name}, cannot be read as text; save that as plain UTF-8") from None
    return "", None
