"""The examples among the files of a folder or a zip, with the captions in the files and tables beside them."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from nbkit.config import Config
from nbkit.config.toml import decode_text
from nbkit.data import captions, images, pairs, tables
from nbkit.data.dataset import Dataset, Example, Skipped, example_of
from nbkit.data.files import File, stem_of
from nbkit.errors import some_of
from nbkit.events import tracked, warning

MOST_CAPTION_BYTES = 2**20
# kohya's folder names, such as "10_sks toy". A year, or a number such as 01, is not a repeat count.
REPEAT_FOLDER = re.compile(r"([1-9]\d{0,2})_(.+)")
# Files that are not read, but may hold images or captions that the user expects to be.
_ARCHIVES = {".zip", ".rar", ".7z", ".tar", ".tgz", ".parquet"}
_OTHER_CAPTIONS = {".text", ".json", ".md", ".rtf", ".doc", ".docx", ".captions", ".tag", ".wd14"}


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
        folders = (REPEAT_FOLDER.fullmatch(folder) for folder in reversed([top, *file.name.split("/")[:-1]]))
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
                folder_words=subject,
                caption_file=caption_file,
            )
        )
    dataset.notes.extend(_unread(files, dataset.examples))
    if masks and config.masks is None:
        return pairs.with_masks(dataset, dataset.examples, masks, where)
    return dataset


def captions_for(names: list[str], files: list[File], where: str, config: Config, notes: list[str]) -> dict[str, str]:
    """What `files` say about images of these names that are elsewhere. A caption file outranks a table."""
    index = _ImageIndex(names)
    found = _listed_captions(files, index, where, config, notes) if any(map(tables.is_table, files)) else {}
    for name, sidecars in _sidecars(files, index, notes).items():
        with suppress(ValueError):
            found[name] = _first_caption(sidecars)[0] or found.get(name, "")
    return found


def _unread(files: list[File], examples: list[Example]) -> Iterator[str]:
    if archives := [file.name for file in files if file.suffix in _ARCHIVES]:
        yield f"Not read: {some_of(archives, most=3)}. Give a zip or a Parquet file as data."
    stems = {stem_of(example.name).casefold(): example for example in examples}
    apart = [file for file in files if stem_of(file.name).casefold() not in stems]
    if misnamed := [file.name for file in apart if tables.is_misnamed_table(file)]:
        yield warning(
            f"not read: {some_of(misnamed, most=3)}. A table of captions must be called metadata.csv or "
            "metadata.jsonl, with the columns file_name and text."
        )
    bare = {stem for stem, example in stems.items() if not example.has_own_caption}
    if others := [
        file.name for file in files if file.suffix in _OTHER_CAPTIONS and stem_of(file.name).casefold() in bare
    ]:
        yield warning(f"not read: {some_of(others, most=3)}. A caption file must be plain text, and end in .txt.")


class _ImageIndex:
    """Finds images by name or by stem: an exact match if there is one, and otherwise a loose one."""

    def __init__(self, names: list[str]) -> None:
        self._found: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name in names:
            for kind, key in (("name", name), ("stem", stem_of(name))):
                self._found[kind, key].append(name)
                self._found[f"loose {kind}", _loose(key)].append(name)

    def find(self, kind: str, key: str) -> list[str]:
        return self._found.get((kind, key)) or self._found.get((f"loose {kind}", _loose(key)), [])


def _loose(name: str) -> str:
    """Without the differences of letter case, and of no-break spaces from plain ones."""
    return re.sub(r"\s", " ", name).casefold()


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
        if not (whole or stems or tables.is_misnamed_table(file)):
            orphans.append(file.name)
    if orphans:
        notes.append(warning(f"captions without an image: {some_of(orphans)}."))
    for name, found in by_stem.items():
        by_name[name] += found
    return by_name


def _first_caption(sidecars: list[File]) -> tuple[str, File | None]:
    for file in sidecars:
        try:
            if caption := captions.clean_lines(decode_text(file.read(MOST_CAPTION_BYTES))):
                return caption, file
        except ValueError:
            name = posixpath.basename(file.name)
            raise ValueError(f"its caption file, {name}, cannot be read as text; save that as plain UTF-8") from None
    return "", None
