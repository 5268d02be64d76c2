"""Captions listed in a table beside the images, as Hugging Face's image folders have them."""

import csv
import io
import json
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbkit.data.captions import one_line, read_text
from nbkit.errors import Error, some_of, suggestion

NAMES = ("metadata.jsonl", "metadata.csv")
_FILE_COLUMN = "file_name"
_USUAL_COLUMNS = ("text", "caption", "prompt")


def read_captions(table: Path, column: str | None) -> dict[str, str]:
    """By each image's `key`."""
    try:
        rows = _rows(table)
    except (OSError, ValueError, csv.Error) as error:
        raise Error(f"Cannot read {table}: {error}. Mend it, or move it out of the folder.") from None
    column = column and _plain(column)
    rows = [{_plain(name): value for name, value in row.items()} for row in rows]
    columns = list(dict.fromkeys(name for row in rows for name in row if name))
    # Other tools leave files of these names too.
    if not {_FILE_COLUMN, column, *_USUAL_COLUMNS}.intersection(columns):
        return {}
    column = column or next((name for name in _USUAL_COLUMNS if name in columns), _USUAL_COLUMNS[0])
    remedies = {
        _FILE_COLUMN: f" Call the images' column {_FILE_COLUMN}.",
        column: suggestion(column, set(columns) - {_FILE_COLUMN}) or " Name the captions' column with caption_column.",
    }
    for needed, remedy in remedies.items():
        if needed not in columns:
            raise Error(f"{table} has no column {needed!r}, only {some_of(columns, most=12)}.{remedy}")
    if any(not isinstance(row.get(column), str | None) for row in rows):
        raise Error(f"The column {column!r} of {table} is not all text. Give each image one caption.")
    return {key(table.parent / str(row.get(_FILE_COLUMN))): one_line(row.get(column) or "") for row in rows}


def notes(by_table: dict[Path, dict[str, str]], files: list[Path], column: str | None) -> Iterator[str]:
    """A table that gives no caption must not pass in silence, because `prompt` would take its place."""
    present = set(map(key, files))
    for table, captions in by_table.items():
        if not captions:
            yield f"WARNING: {table.name} is not used. Its first line should name the columns {_FILE_COLUMN} and text."
        elif absent := [os.path.relpath(image, table.parent) for image in captions if image not in present]:
            yield f"WARNING: {table.name} has captions for files that are not there: {some_of(absent, most=3)}."
    if column and not by_table:
        yield f"caption_column has no effect, because there is no {' or '.join(NAMES)}."


def key(image: Path) -> str:
    """The same for a path as Windows or macOS writes it."""
    return unicodedata.normalize("NFC", os.path.normpath(str(image).replace("\\", "/")))


def _plain(column: str) -> str:
    return str(column).strip().lower()


def _rows(table: Path) -> list[dict[str, Any]]:
    lines = io.StringIO(read_text(table), newline=None)
    rows: list[dict[str, Any]] = []
    if table.suffix.lower() == ".csv":
        delimiter = max(",;\t", key=lines.getvalue().partition("\n")[0].count)
        reader = csv.DictReader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                if None in row:
                    raise ValueError(
                        f"line {reader.line_num} has more cells than the first, which must be the heading; "
                        "put captions in double quotes"
                    )
                rows.append(row)
        except csv.Error:
            raise ValueError(f"a double quote after line {reader.line_num} is not closed, or not doubled") from None
        return rows
    for number, line in enumerate(lines, start=1):
        try:
            rows += [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError):
            raise ValueError(f"line {number} is not a JSON object") from None
    return rows
