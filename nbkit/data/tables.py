"""Captions from a metadata table beside the images, and the choice of columns in any table or dataset."""

import csv
import io
import json
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from nbkit.config import Config
from nbkit.config.toml import decode_text
from nbkit.data import images
from nbkit.data.captions import clean_lines
from nbkit.data.files import File, plain_name
from nbkit.errors import Error, some_of, suggestion

USUAL_IMAGES = ("file_name", "filename", "file name", "image", "img", "jpg", "png", "file", "path", "image_path")
USUAL_CAPTIONS = ("text", "caption", "captions", "prompt", "txt", "description", "tags")
NAMES = ("metadata.jsonl", "metadata.csv", "metadata.tsv")
MOST_BYTES = 512 * 2**20
_SUFFIXES = {".jsonl", ".json1", ".jsonll", ".jsnol", ".ndjson", ".csv", ".tsv", ".xls", ".xlsx", ".ods", ".numbers"}
# The last three are those of sd-scripts' fine-tuning guide.
_USUAL_STEMS = ("metadata", "captions", "meta_cap", "meta_clean", "meta_lat")
_DELIMITERS = ",;\t"
# A table that was copied from a chat has Markdown fences around it.
_CODE_FENCE = re.compile(r"\A\s*```\w*|(?<=[\r\n])```\s*\Z")


def choose_column(
    setting: str, named: str | None, usual: Sequence[str], columns: Sequence[str], where: str
) -> str | None:
    """The column that `setting` names, or else the first of the `usual` ones. Case and outer spaces do not count."""
    by_plain = {_plain(column): column for column in reversed(columns)}
    if named is None:
        return next((by_plain[name] for name in usual if name in by_plain), None)
    if named in columns:
        return named
    if _plain(named) in by_plain:
        return by_plain[_plain(named)]
    raise Error(
        f"{where} has no column {named!r}, only {list_columns(columns)}."
        + (suggestion(named, columns) or f" Set {setting} to one of them.")
    )


def unclear_column(setting: str, what: str, columns: Sequence[str], where: str) -> str:
    names = list_columns(columns)
    return f"It is not clear which column of {where} has the {what}: it has {names}. Set {setting} to one."


def list_columns(columns: Sequence[str]) -> str:
    return some_of(columns, most=20)


def _plain(column: str) -> str:
    return column.strip().lower()


def is_table(file: File) -> bool:
    return posixpath.basename(file.name).lower() in NAMES


def is_misnamed_table(file: File) -> bool:
    """Such as metadata.json1, "metadata (1).csv", or the metadata.jsonl.txt that Notepad saves."""
    if is_table(file) or file.suffix in images.SUFFIXES:
        return False
    stem = posixpath.basename(file.name).lower().partition(".")[0]
    return (
        file.suffix in _SUFFIXES or stem.startswith("metadata") or bool(get_close_matches(stem, _USUAL_STEMS, 1, 0.8))
    )


def read_captions(table: File, config: Config, source: str) -> list[tuple[str, str]]:
    """Each image's path within the source, and its caption. Empty for another tool's file of the same name."""
    where = f"{source}/{table.name}"
    try:
        text = _CODE_FENCE.sub("", decode_text(table.read(MOST_BYTES)))
        rows = _json_rows(text) if table.suffix == ".jsonl" else _csv_rows(text, config)
    except ValueError as error:
        raise Error(f"Cannot read {where}: {error}. Fix it, or move it out of the folder.") from None
    names = list(dict.fromkeys(name for row in rows for name in row if name))
    if not _known_columns(names, config):
        return []
    image = choose_column("image_column", config.image_column, USUAL_IMAGES, names, where)
    caption = choose_column("caption_column", config.caption_column, USUAL_CAPTIONS, names, where)
    if image is None:
        raise Error(unclear_column("image_column", "images' names", names, where))
    if caption is None:
        raise Error(unclear_column("caption_column", "captions", names, where))
    if any(not isinstance(row.get(caption), str | None) for row in rows):
        raise Error(f"The column {caption!r} of {where} is not all text. Give each image one caption.")
    folder = posixpath.dirname(table.name)
    return [
        (plain_name(posixpath.join(folder, str(row[image]).strip())), clean_lines(row.get(caption) or ""))
        for row in rows
        if row.get(image)
    ]


def _known_columns(cells: list[str], config: Config) -> int:
    """How many of the image column and the caption column are named in `cells`: 0, 1 or 2."""
    plain = set(map(_plain, cells))
    kinds = ((config.image_column, *USUAL_IMAGES), (config.caption_column, *USUAL_CAPTIONS))
    return sum(any(name.lower() in plain for name in names if name) for names in kinds)


def _json_rows(text: str) -> list[dict[str, Any]]:
    # Also accept one JSON list of all the rows, as json.dump writes it.
    with suppress(ValueError, RecursionError):
        if isinstance(whole := json.loads(text), list) and all(isinstance(row, dict) for row in whole):
            return whole
    rows = []
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        try:
            row = json.loads(line) if line.strip() else {}
        except json.JSONDecodeError as error:
            fault = f"{error.msg.lower().removesuffix(' at')} at character {error.pos + 1}"
            raise ValueError(f"line {number} is not a JSON object ({fault})") from None
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise ValueError(f"line {number} is not a JSON object")
        rows.append(row)
    return rows


def _csv_rows(text: str, config: Config) -> list[dict[str, Any]]:
    """Spreadsheets put a title or `sep=;` above the header, and empty cells and rows around the table.

    The header and its delimiter are found by the column names, because csv.Sniffer is misled by titles and captions.
    """
    lines = io.StringIO(text, newline=None).readlines()
    known = [_known_columns(re.split(f'[{_DELIMITERS}"]', line), config) for line in lines[:10]]
    if not any(known):
        return []
    # A title such as "Captions" matches one column name, and the real header matches both.
    above = known.index(max(known))
    delimiter = max(_DELIMITERS, key=lines[above].count)
    reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, lines_read = [], above
    try:
        heading = next(reader)
        while heading and not heading[-1]:
            heading.pop()
        lines_read = above + reader.line_num
        for cells in reader:
            lines_read = above + reader.line_num
            if any(cells[len(heading) :]):
                raise ValueError(f"line {lines_read} has more cells than the heading; put captions in double quotes")
            rows.append(dict(zip(heading, cells, strict=False)))
    except csv.Error:
        raise ValueError(f"a double quote after line {lines_read} is not closed, or not doubled") from None
    return [dict.fromkeys(heading), *rows]
