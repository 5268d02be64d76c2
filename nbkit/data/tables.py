"""Captions listed in a table beside the images, as Hugging Face's image folders have them."""

import csv
import io
import json
import posixpath
import re
from contextlib import suppress
from typing import Any

from nbkit.config import Config
from nbkit.data import columns
from nbkit.data.captions import decode, one_line
from nbkit.data.files import File, plain_name
from nbkit.errors import Error

NAMES = ("metadata.jsonl", "metadata.csv", "metadata.tsv")
MOST_BYTES = 512 * 2**20
_DELIMITERS = ",;\t"
# Around a table that was copied from a chat.
_CODE_FENCE = re.compile(r"\A\s*```\w*|(?<=[\r\n])```\s*\Z")


def is_table(file: File) -> bool:
    return posixpath.basename(file.name).lower() in NAMES


def read_captions(table: File, config: Config, source: str) -> list[tuple[str, str]]:
    """Each image's path within the source, and its caption. Empty for another tool's file of the same name."""
    where = f"{source}/{table.name}"
    try:
        text = _CODE_FENCE.sub("", decode(table.read(MOST_BYTES)))
        rows = _json_rows(text) if table.suffix == ".jsonl" else _csv_rows(text, config)
    except ValueError as error:
        raise Error(f"Cannot read {where}: {error}. Mend it, or move it out of the folder.") from None
    names = list(dict.fromkeys(name for row in rows for name in row if name))
    if not _known_columns(names, config):
        return []
    image = columns.choose("image_column", config.image_column, columns.USUAL_IMAGES, names, where)
    caption = columns.choose("caption_column", config.caption_column, columns.USUAL_CAPTIONS, names, where)
    if image is None:
        raise Error(columns.unnamed("image_column", "images' names", names, where))
    if caption is None:
        raise Error(columns.unnamed("caption_column", "captions", names, where))
    if any(not isinstance(row.get(caption), str | None) for row in rows):
        raise Error(f"The column {caption!r} of {where} is not all text. Give each image one caption.")
    folder = posixpath.dirname(table.name)
    return [
        (plain_name(posixpath.join(folder, str(row[image]).strip())), one_line(row.get(caption) or ""))
        for row in rows
        if row.get(image)
    ]


def _known_columns(cells: list[str], config: Config) -> int:
    """How many of the two columns these name."""
    plain = {cell.strip().lower() for cell in cells}
    kinds = ((config.image_column, *columns.USUAL_IMAGES), (config.caption_column, *columns.USUAL_CAPTIONS))
    return sum(any(name.lower() in plain for name in names if name) for names in kinds)


def _json_rows(text: str) -> list[dict[str, Any]]:
    # One list of all the rows is what json.dump writes.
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
    """Spreadsheets put a title or `sep=;` above the heading, and empty cells and rows around the table."""
    lines = io.StringIO(text, newline=None).readlines()
    known = [_known_columns(re.split(f'[{_DELIMITERS}"]', line), config) for line in lines[:10]]
    if not any(known):
        return []
    # A title such as "Captions" names one column, and the heading both.
    above = known.index(max(known))
    delimiter = max(_DELIMITERS, key=lines[above].count)
    reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, whole_lines = [], above
    try:
        heading = next(reader)
        while heading and not heading[-1]:
            heading.pop()
        whole_lines = above + reader.line_num
        for cells in reader:
            whole_lines = above + reader.line_num
            if any(cells[len(heading) :]):
                raise ValueError(f"line {whole_lines} has more cells than the heading; put captions in double quotes")
            rows.append(dict(zip(heading, cells, strict=False)))
    except csv.Error:
        raise ValueError(f"a double quote after line {whole_lines} is not closed, or not doubled") from None
    return [dict.fromkeys(heading), *rows]
