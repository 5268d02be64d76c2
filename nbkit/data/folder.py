"""The examples among the files of a folder or a zip: each image with its caption and its repeats."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from nbkit.config import Config
from nbkit.data import captions, images, tables
from nbkit.data.dataset import Dataset, Example, Skipped
from nbkit.data.examples import example_of
from nbkit.data.files import File
from nbkit.errors import some_of
from nbkit.progress import tracked

MOST_CAPTION_BYTES = 2**20
# kohya's "10_sks toy". A year or a number such as 01 only sorts folders.
_REPEATS = re.compile(r"([1-9]\d{0,2})_(.+)")
# These might hold images or captions that the user expects to be read.
_UNREAD = re.compile(r".*\.(zip|rar|7z|tar|tgz|parquet)|(.*/)?(metadata|captions)\.(xlsx?|ods|numbers|json|csv)", re.I)


def read_files(files: list[File], top: str, where: str, config: Config) -> Dataset:
    """`top` is the name of the folder that the files' names start in."""
    dataset = Dataset()
    pictures = list(_pictures(files, where, dataset))
    finder = _Names([file.name for file, _ in pictures] + [skipped.name for skipped in dataset.skipped])
    listed = _listed_captions(files, finder, where, config, dataset.notes)
    sidecars = _sidecars(files, finder, dataset.notes)
    stems = Counter(_stem(file.name).casefold() for file, _ in pictures)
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
            is_alone = stems[_stem(file.name).casefold()] == 1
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
    return dataset


class _Names:
    """Finds images as Windows and macOS do, where letter case does not count."""

    def __init__(self, names: list[str]) -> None:
        self._found: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name in names:
            for kind, key in (("name", name), ("stem", _stem(name))):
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


def _listed_captions(files: list[File], names: _Names, where: str, config: Config, notes: list[str]) -> dict[str, str]:
    """A table that gives no caption must not pass in silence, because `prompt` would take its place."""
    listed: dict[str, str] = {}
    for table in filter(tables.is_table, files):
        rows, absent, seen, twice = tables.read_captions(table, config, where), [], dict[str, str](), []
        for name, caption in rows:
            found = names.find("name", name) or names.find("stem", name)
            absent += [name] * (not found)
            twice += [name] * (seen.setdefault(name, caption) != caption)
            listed |= dict.fromkeys(found if caption else (), caption)
        if not rows:
            notes.append(f"WARNING: {table.name} is not used. It needs a heading with file_name and text, and rows.")
        if absent:
            notes.append(f"WARNING: {table.name} has captions for files that are not there: {some_of(absent, most=3)}.")
        if twice:
            notes.append(f"WARNING: {table.name} has several captions for {some_of(twice, most=3)}. The last is used.")
    if config.caption_column and not any(map(tables.is_table, files)):
        notes.append(f"caption_column has no effect on {where}, which has no metadata.jsonl or metadata.csv.")
    return listed


def _sidecars(files: list[File], names: _Names, notes: list[str]) -> dict[str, list[File]]:
    """Each image's caption files, the preferred one first: toy.jpg.txt, then toy.txt, then toy.caption."""
    by_name: dict[str, list[File]] = defaultdict(list)
    by_stem: dict[str, list[File]] = defaultdict(list)
    orphans = []
    for file in (file for suffix in captions.SUFFIXES for file in files if file.suffix == suffix):
        whole, stems = names.find("name", _stem(file.name)), names.find("stem", _stem(file.name))
        for name in whole or stems:
            (by_name if whole else by_stem)[name].append(file)
        orphans += [file.name] * (not (whole or stems))
    if orphans:
        notes.append(f"WARNING: captions without an image: {some_of(orphans)}.")
    for name, found in by_stem.items():
        by_name[name] += found
    return by_name


def _first_caption(sidecars: list[File]) -> tuple[str, File | None]:
    for file in sidecars:
        try:
            if caption := captions.one_line(captions.decode(file.read(MOST_CAPTION_BYTES))):
                return caption, file
        except ValueError:
            name = posixpath.basename(file.name)
            raise ValueError(f"its caption file, {name}, cannot be read as text; save that as plain UTF-8") from None
    return "", None


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0]
