"""Captions that are uploaded apart from their photos. Each is tied to one image on arrival, by its digest."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from nbkit.config import Config
from nbkit.data import captions, tables
from nbkit.data.dataset import Example
from nbkit.data.files import plain_name, stem_of, zip_files
from nbkit.data.folders import read_caption_file
from nbkit.data.uploads import as_file, is_zip
from nbkit.errors import Error, some_of
from nbkit.storage.inputs import folder_of


def read_captions(name: str, content: Path, config: Config) -> dict[str, str]:
    """What a caption file, a table, or those in a zip say, by the path that each gives its photo."""
    top, files = zip_files(content) if is_zip(name) else ("", [as_file(name, content)])
    rows = [row for file in filter(tables.is_table, files) for row in tables.read_captions(file, config, "the upload")]
    # Later rows win, so a caption file outranks a table, and .txt the other endings.
    for file in (file for suffix in reversed(captions.SUFFIXES) for file in files if file.suffix == suffix):
        try:
            rows.append((stem_of(file.name), read_caption_file(file)))
        except ValueError as error:
            raise Error(f"{name} was not kept: {f'in {file.name}, ' if is_zip(name) else ''}{error}.") from None
    if not (found := {plain_name(posixpath.join(top, path)): text for path, text in rows if text}):
        remedy = " A table needs the columns file_name and text." if any(map(tables.is_table, files)) else ""
        raise Error(f"{name} was not kept: it holds no caption.{remedy}")
    return found


def keep_uploaded(
    config: Config, given: Mapping[str, str], examples: Sequence[Example], arrived: Mapping[str, str]
) -> list[str]:
    """Gives captions to their photos, and returns a note for each that is not used. One with no photo waits for it.

    `arrived` has the names, by digest, of the photos of the same upload, which have the first claim.
    """
    before, photos = captions.run_captions(config), _with_paths(examples)
    rows = {key: row for key, row in before.items() if row["sha256"]}
    texts = waiting_captions(config) | dict(given)
    own = [(arrived[each.content_digest], each) for each in examples if each.content_digest in arrived]
    matched, unclear = _match(texts, own)
    more, more_unclear = _match([path for path in texts if path not in matched and path not in unclear], photos)
    matched, unclear = matched | more, unclear | more_unclear
    remedy = "Type it in the preview, or zip it within a folder that is named as its photo's."
    notes = [f"{message} {remedy}" for message in dict.fromkeys(unclear.values())]
    for path, text in texts.items():
        row = {"name": path, "text": text, "sha256": "", "uploaded": True}
        if not (example := matched.get(path)):
            if path not in unclear:
                rows[path] = row
            continue
        earlier = rows.get(digest := example.content_digest)
        if earlier and earlier["text"] and captions.is_typed(earlier):
            notes.append(f'{example.label} keeps the caption that you typed, and does not get "{text[:200]}".')
        elif path not in given and example.has_own_caption:
            notes.append(f'{example.label} keeps its own caption, and does not get "{text[:200]}", uploaded earlier.')
        else:
            rows[digest] = row | {"name": example.label, "sha256": digest}
    if rows != before:
        captions.write_rows(folder_of(config), rows.values())
    return notes


def waiting_captions(config: Config) -> dict[str, str]:
    return {row["name"]: row["text"] for row in captions.run_captions(config).values() if not row["sha256"]}


def _with_paths(examples: Sequence[Example]) -> list[tuple[str, Example]]:
    """Each path starts with the name of the source, and of a zip's top folder."""

    @cache
    def top_of(source: Path) -> str:
        return (
            posixpath.join(source.stem, zip_files(source)[0])
            if is_zip(source.name) and source.is_file()
            else source.name
        )

    sources = (Path(str(each.concept and each.concept.data)).expanduser() for each in examples)
    return [(posixpath.join(top_of(source), each.name), each) for source, each in zip(sources, examples, strict=True)]


def _match(paths: Iterable[str], photos: Sequence[tuple[str, Example]]) -> tuple[dict[str, Example], dict[str, str]]:
    """The photo that each path names, and for a path that could mean several, a message. Others are in neither.

    A path names the photo whose own path ends most like it. Its folder may be any that holds no photo, as in
    captions/1.txt, but dog/1.txt is never for cat/1.jpg if there is a folder called dog.
    """
    by_ending: dict[tuple[str, ...], dict[str, Example]] = defaultdict(dict)
    folders = set[str]()
    for path, example in photos:
        folders.update(_parts(path)[:-1])
        for ending in (*_endings(path), *_endings(stem_of(path))):
            by_ending[ending][example.content_digest] = example
    claims: dict[str, list[tuple[int, str, Example]]] = defaultdict(list)
    unclear = {}
    for path in paths:
        parts, ending = _parts(path), next((each for each in _endings(path) if each in by_ending), ())
        if not ending or (len(ending) == 1 < len(parts) and parts[-2] in folders):
            continue
        first, *others = by_ending[ending].values()
        if others:
            unclear[path] = f"The caption for {path} could be for {some_of(each.label for each in (first, *others))}."
        else:
            claims[first.content_digest].append((len(ending), path, first))
    matched: dict[str, Example] = {}
    for rivals in claims.values():
        longest = max(length for length, _, _ in rivals)
        best = {path: example for length, path, example in rivals if length == longest}
        if len(set(map(posixpath.dirname, best))) == 1:
            matched |= best
        else:
            message = f"The captions for {some_of(best)} could each be for {rivals[0][2].label}."
            unclear |= dict.fromkeys(best, message)
    return matched, unclear


def _parts(path: str) -> list[str]:
    return re.sub(r"\s", " ", path).casefold().split("/")


def _endings(path: str) -> Iterator[tuple[str, ...]]:
    """The longest first."""
    parts = _parts(path)
    return (tuple(parts[start:]) for start in range(len(parts)))
