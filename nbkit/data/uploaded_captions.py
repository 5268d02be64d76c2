"""Captions that are uploaded apart from their photos. Each is tied to one image on arrival, by its digest."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from nbkit.config import Config
from nbkit.data import captions, tables
from nbkit.data.dataset import Example, check_caption
from nbkit.data.files import CAPTION_SUFFIXES, loose_name, plain_name, stem_of, zip_files
from nbkit.data.folders import read_caption_file
from nbkit.data.uploads import as_file, is_zip
from nbkit.errors import Error, some_of
from nbkit.storage.inputs import folder_of, is_upload


def read_captions(name: str, content: Path, config: Config) -> dict[str, str]:
    """What a caption file, a table, or those in a zip say, by the path that each gives its photo."""
    top, files = zip_files(content) if is_zip(name) else ("", [as_file(name, content)])
    rows = []
    for table in filter(tables.is_table, files):
        for image, caption, _, _ in tables.read_rows(table, config, "the upload"):
            try:
                rows.append((image, check_caption(caption)))
            except ValueError as error:
                raise Error(f"The row for {image} in the upload/{table.name} cannot be used: {error}.") from None
    # Later rows win, so a caption file outranks a table, and .txt the other endings.
    for file in (file for suffix in reversed(CAPTION_SUFFIXES) for file in files if file.suffix == suffix):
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
    """Gives captions to their photos, and returns notes for the user. A caption with no photo waits for it.

    `arrived` has the names, by digest, of the photos of the same upload, which have the first claim.
    """
    before = captions.run_captions(config)
    rows = {key: row for key, row in before.items() if row["sha256"]}
    loose = {row["name"]: row for row in before.values() if not row["sha256"]}
    loose |= {path: {"name": path, "text": text, "sha256": "", "uploaded": True} for path, text in given.items()}
    matched, unclear, passed_over = _match(loose, examples, arrived)
    remedy = "Type it in the preview, or upload it together with its photo."
    notes = [f"{message} {remedy}" for message in dict.fromkeys(unclear.values())]
    # Once captions have found their photos, those left over beside them are for no other source.
    source_of = {posixpath.dirname(path): example.location for path, example in matched.items()}
    for path, row in loose.items():
        if not (example := matched.get(path)):
            if path not in unclear:
                source = row.get("source") or source_of.get(posixpath.dirname(path))
                rows[path] = row | {"source": source, "not_for": passed_over[path]}
            continue
        earlier, text = rows.get(digest := example.content_digest), row["text"][:200]
        if earlier and earlier["text"] and captions.is_typed(earlier):
            notes.append(f'{example.label} keeps the caption that you typed, and does not get "{text}".')
        elif path not in given and (example.has_own_caption or row.get("source") not in (None, example.location)):
            notes.append(f'{example.label} does not get "{text}", which came earlier. If it should, upload that again.')
        else:
            if example.has_own_caption and captions.one_line(example.written_caption) != captions.one_line(row["text"]):
                notes.append(f'{example.label} gets "{text}" in place of "{example.written_caption[:200]}".')
            rows[digest] = {"name": example.label, "text": row["text"], "sha256": digest, "uploaded": True}
    if rows != before:
        captions.write_rows(folder_of(config), rows.values())
    return notes


def has_waiting_captions(config: Config) -> bool:
    return not all(row["sha256"] for row in captions.run_captions(config).values())


def names_any(paths: Iterable[str], photos: Iterable[str]) -> bool:
    names = {ending for photo in photos for ending in (_parts(photo)[-1], _parts(stem_of(photo))[-1])}
    return any(_parts(path)[-1] in names for path in paths)


def _match(
    rows: Mapping[str, Mapping[str, Any]], examples: Sequence[Example], arrived: Mapping[str, str]
) -> tuple[dict[str, Example], dict[str, str], dict[str, list[str]]]:
    """By each caption's path: its photo; or a message, if it could have several; or the namesakes that it is not for.

    A path names the photo whose own path ends most like it. Their folders may differ, as for captions/1.txt, but
    dog/1.txt is not for cat/1.jpg if there are photos in a folder dog, or captions in a folder cat.
    """
    photos = [*_paths_of(examples, arrived)]
    by_ending: dict[tuple[str, ...], list[tuple[str, Example]]] = defaultdict(list)
    for path, example in photos:
        for ending in {*_endings(path), *_endings(stem_of(path))}:
            by_ending[ending].append((_folder(path), example))
    of_photos, of_captions = {part for path, _ in photos for part in _parts(path)[:-1]}, {*map(_folder, rows)} - {""}
    claims: dict[str, list[tuple[int, str, Example]]] = defaultdict(list)
    unclear, passed_over = {}, {}
    for path, row in rows.items():
        ending = next((each for each in _endings(path) if each in by_ending), ())
        namesakes = by_ending.get(ending, [])
        refused = set(row.get("not_for", ()))
        passed_over[path] = sorted(refused | {each.content_digest for _, each in namesakes})
        if len(ending) == 1 and (folder := _folder(path)):
            namesakes = [each for each in namesakes if folder not in of_photos and each[0] not in of_captions]
        found = {each.content_digest: each for _, each in namesakes if each.content_digest not in refused}
        candidates = [each for digest, each in found.items() if digest in arrived] or [*found.values()]
        if len(candidates) > 1:
            unclear[path] = f"The caption for {path} could be for {some_of(each.label for each in candidates)}."
        elif candidates:
            claims[candidates[0].content_digest].append((len(ending), path, candidates[0]))
    matched: dict[str, Example] = {}
    for rivals in claims.values():
        longest = max(length for length, _, _ in rivals)
        best = {path: example for length, path, example in rivals if length == longest}
        if len(set(map(posixpath.dirname, best))) == 1:
            matched |= best
        else:
            message = f"The captions for {some_of(best)} could each be for {rivals[0][2].label}."
            unclear |= dict.fromkeys(best, message)
    return matched, unclear, passed_over


def _paths_of(examples: Sequence[Example], arrived: Mapping[str, str]) -> Iterator[tuple[str, Example]]:
    """Each path that a photo goes by. They start with the name of its source, and of a zip's top folder."""

    @cache
    def top_of(source: Path) -> str:
        if is_zip(source.name) and source.is_file():
            return posixpath.join(source.stem, zip_files(source)[0])
        return source.name

    for example in examples:
        path = posixpath.join(top_of(Path(source := example.location).expanduser()), example.name)
        yield path, example
        if is_upload(source) and not is_zip(source):  # it may have been numbered on arrival
            yield re.sub(r" \(\d+\)(?=\.\w+$)", "", path), example
        if example.content_digest in arrived:
            yield arrived[example.content_digest], example


def _folder(path: str) -> str:
    return ["", *_parts(path)][-2]


def _parts(path: str) -> list[str]:
    return loose_name(path).split("/")


def _endings(path: str) -> Iterator[tuple[str, ...]]:
    """The longest first."""
    parts = _parts(path)
    return (tuple(parts[start:]) for start in range(len(parts)))
