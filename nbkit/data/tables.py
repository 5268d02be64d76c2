"""Captions listed in a table beside the images, as Hugging Face's image folders have them."""

import csv
import io
import json
import os
import unicodedata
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
    columns = list(dict.fromkeys(name for row in rows for name in row if name))
    # Other tools leave files of these names too.
    if not {_FILE_COLUMN, column, *_USUAL_COLUMNS}.intersection(columns):
        return {}
    column = column or next((name for name in _USUAL_COLUMNS if name in columns), _USUAL_COLUMNS[0])
    for needed in (_FILE_COLUMN, column):
        if needed not in columns:
            remedy = " Name the captions' column with caption_column." if needed == column else ""
            raise Error(
                f"{table} has no column {needed!r}, only {some_of(columns, most=12)}."
                + (suggestion(needed, set(columns) - {_FILE_COLUMN}) or remedy)
            )
    if any(not isinstance(row.get(column), str | None) for row in rows):
        raise Error(f"The column {column!r} of {table} is not all text. Give each image one caption.")
    return {key(table.parent / str(row.get(_FILE_COLUMN))): one_line(row.get(column) or "") for row in rows}


def key(image: Path) -> str:
    """The same for a path as Windows or macOS writes it."""
    return unicodedata.normalize("NFC", os.path.normpath(str(image).replace("\\", "/")))


def _rows(table: Path) -> list[dict[str, Any]]:
    lines = io.StringIO(read_text(table), newline=None)
    if table.suffix.lower() == ".csv":
        delimiter = max(",;\t", key=lines.getvalue().partition("\n")[0].count)
        rows = list(csv.DictReader(lines, delimiter=delimiter, skipinitialspace=True))
        if any(None in row for row in rows):
            raise ValueError("a row has more cells than the heading; put captions in double quotes")
        return rows
    rows = []
    for number, line in enumerate(lines, start=1):
        try:
            rows += [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError):
            raise ValueError(f"line {number} is not a JSON object") from None
    return rows
