"""Captions from a metadata table beside the images, and the choice of columns in any table or dataset."""

import csv
import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice
from typing import Any, NamedTuple

from nbkit.config import Config
from nbkit.data.captions import clean_lines, one_line
from nbkit.data.dataset import MOST_CAPTION_BYTES
from nbkit.data.files import File, in_order, plain_name
from nbkit.errors import Error, some_of, suggestion
from nbkit.text import decode_text

USUAL_IMAGES = ("file_name", "filename", "file name", "image", "img", "jpg", "png", "file", "path", "image_path")
USUAL_IMAGES_OF_EDITS = ("edited_image", "target_image", "output_image", "target", "output", "after")
USUAL_CAPTIONS: tuple[str, ...] = ("text", "caption", "captions", "prompt", "txt", "description", "tags")
USUAL_CAPTIONS += ("edit_prompt", "instruction", "edit_instruction")
_USUAL = {"image_column": USUAL_IMAGES + USUAL_IMAGES_OF_EDITS, "caption_column": USUAL_CAPTIONS}
NAMES = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.json")
MOST_BYTES, MOST_LINES = 512 * 2**20, 5_000_000
# DiffSynth's edit_image and kontext_images, musubi-tuner's control_path_0, and those of diffusers' examples.
_REFERENCE_WORDS = "edit|kontext|control|cond|conditioning|ref|reference|source|src|input|original|before|start"
REFERENCE_COLUMN, MASK_COLUMN = (
    re.compile(rf"\s*({words})([_ ](image|img))?([_ ](path|file|file_?name))?s?([_ ]?\d+)?\s*", re.I)
    for words in (_REFERENCE_WORDS, "mask")
)
_SUFFIXES = {".jsonl", ".json1", ".jsonll", ".jsnol", ".ndjson", ".csv", ".tsv", ".xls", ".xlsx", ".ods", ".numbers"}
# The last three are those of sd-scripts' fine-tuning guide.
_USUAL_STEMS = ("metadata", "captions", "meta_cap", "meta_clean", "meta_lat")
_DELIMITERS = ",;\t"
# A table that was copied from a chat has Markdown fences around it.
_CODE_FENCE = re.compile(r"\s*```\w*\s*")
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+")
# No longer text is a file's name, or a table's heading.
_LONGEST_NAME, _LONGEST_HEADING = 4096, 2**16


class Row(NamedTuple):
    """Its paths are within the source."""

    image: str
    # Cleaned, unless it is over the limit.
    caption: str
    references: list[str]
    masks: list[str]


def choose_column(setting: str, config: Config, columns: Sequence[str], where: str) -> str | None:
    """The column that `setting` names, or else the first of the usual ones. Case and outer spaces do not count."""
    by_plain = {_plain(column): column for column in reversed(columns)}
    if (named := getattr(config, setting)) is None:
        return next((by_plain[name] for name in _USUAL[setting] if name in by_plain), None)
    if named in columns:
        return named
    if _plain(named) in by_plain:
        return by_plain[_plain(named)]
    raise Error(
        f"{where} has no column {named!r}, only {list_columns(columns)}."
        + (suggestion(named, columns) or f" Set {setting} to one of them.")
    )


def reference_columns(columns: Sequence[str], result: str) -> list[str]:
    """Those without a number from left to right, and then the others by their numbers.

    Failing those, a column such as `image` beside a `result` such as `output`.
    """
    if found := sorted(filter(REFERENCE_COLUMN.fullmatch, columns), key=lambda name: in_order(name)[1:2]):
        return found
    return [name for name in columns if _plain(name) in USUAL_IMAGES and _plain(result) in USUAL_IMAGES_OF_EDITS][:1]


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
    if is_table(file) or file.is_image:
        return False
    stem = posixpath.basename(file.name).lower().partition(".")[0]
    return (
        file.suffix in _SUFFIXES or stem.startswith("metadata") or bool(get_close_matches(stem, _USUAL_STEMS, 1, 0.8))
    )


def read_rows(table: File, config: Config, source: str) -> list[Row]:
    """Empty for another tool's file of the same name."""
    where = f"{source}/{table.name}"
    try:
        text = decode_text(table.read(MOST_BYTES))
        if max(text.count("\n"), text.count("\r")) > MOST_LINES:
            raise ValueError(f"it has more lines than the limit of {MOST_LINES:,}")
        rows = _json_rows(text) if "json" in table.suffix else _csv_rows(text, config)
    except ValueError as error:
        if table.suffix == ".json":
            return []
        raise Error(f"Cannot read {where}: {error}. Fix it, or move it out of the folder.") from None
    names = list(dict.fromkeys(name for row in rows for name in row if name and len(name) <= _LONGEST_NAME))
    if _known_columns(names, config) < (2 if table.suffix == ".json" else 1):
        return []
    image = choose_column("image_column", config, names, where)
    caption = choose_column("caption_column", config, names, where)
    if image is None:
        raise Error(unclear_column("image_column", "images' names", names, where))
    if caption is None:
        raise Error(unclear_column("caption_column", "captions", names, where))
    folder = posixpath.dirname(table.name)

    def path_of(cell: object) -> str:
        return plain_name(posixpath.join(folder, str(cell).strip()[:_LONGEST_NAME]))

    def paths_in(row: dict[str, Any], columns: list[str]) -> list[str]:
        cells = (cell for name in columns for cell in as_list(row.get(name)) if isinstance(cell, str))
        return [path_of(cell) for cell in cells if cell.strip() and "://" not in cell]

    def caption_in(row: dict[str, Any]) -> str:
        texts = as_list(row.get(caption))
        if not all(isinstance(text, str) for text in texts):
            raise Error(f"The column {caption!r} of {where} is not all text. Give each image one caption.")
        return joined_captions(texts, caption, config, isinstance(row.get(caption), list))

    others = [name for name in names if name not in (image, caption)]
    references, masks = reference_columns(others, image), [*filter(MASK_COLUMN.fullmatch, others)]
    return [
        Row(path_of(row[image]), caption_in(row), paths_in(row, references), paths_in(row, masks))
        for row in rows
        if row.get(image) not in (None, "")
    ]


def joined_captions(texts: list[str], column: str, config: Config, is_list: bool = True) -> str:
    """One cell's captions or tags as one text. It is cleaned, unless it is over the limit."""
    are_tags = _plain(column) == "tags"
    text = ", ".join(texts) if are_tags else "\n".join(texts if config.caption_lines == "random" else texts[:1])
    if len(text) > MOST_CAPTION_BYTES:
        return text[: MOST_CAPTION_BYTES + 1]
    return one_line(text) if are_tags and is_list else clean_lines(text)


def as_list(value: Any) -> list[Any]:
    """For a cell or a setting that may hold no value, one, or several."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _known_columns(cells: list[str], config: Config) -> int:
    """How many of the image column and the caption column are named in `cells`: 0, 1 or 2."""
    plain = set(map(_plain, cells))
    kinds = (config.image_column, *USUAL_IMAGES), (config.caption_column, *USUAL_CAPTIONS)
    has_image, has_caption = (any(name.lower() in plain for name in names if name) for names in kinds)
    # Alone, a word such as "output" does not make a table of captions.
    return has_caption + (has_image or (has_caption and not plain.isdisjoint(USUAL_IMAGES_OF_EDITS)))


def _lines(text: str) -> Iterator[str]:
    """With their ends. A code fence is an empty line."""
    return ("\n" if _CODE_FENCE.fullmatch(line[0]) else line[0] for line in _LINE.finditer(text))


def _json_rows(text: str) -> list[dict[str, Any]]:
    # Also accept one JSON list of all the rows, as json.dump writes it.
    if next(filter(str.strip, _lines(text)), "").lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            whole = json.loads("".join(_lines(text)))
            if all(isinstance(row, dict) for row in whole):
                return whole
    rows = []
    for number, line in enumerate(_lines(text), start=1):
        if line.isspace():
            continue
        try:
            row = json.loads(line)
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
    first = [line[:_LONGEST_HEADING] for line in islice(_lines(text), 10)]
    known = [_known_columns(re.split(f'[{_DELIMITERS}"]', line), config) for line in first]
    if not any(known):
        return []
    # A title such as "Captions" matches one column name, and the real header matches both.
    above = known.index(max(known))
    delimiter = max(_DELIMITERS, key=first[above].count)
    reader = csv.reader(islice(_lines(text), above, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, lines_read, usual_limit = [], above, csv.field_size_limit(MOST_BYTES)
    try:
        heading = next(reader)
        while heading and not heading[-1]:
            heading.pop()
        lines_read = above + reader.line_num
        for cells in reader:
            lines_read = above + reader.line_num
            if any(cells[len(heading) :]):
                raise ValueError(f"line {lines_read} has more cells than the heading; put captions in double quotes")
            if any(cells):
                rows.append(dict(zip(heading, cells, strict=False)))
    except csv.Error:
        raise ValueError(f"a double quote after line {lines_read} is not closed, or not doubled") from None
    finally:
        csv.field_size_limit(usual_limit)
    return [dict.fromkeys(heading), *rows]
