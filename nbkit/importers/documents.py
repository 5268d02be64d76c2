"""Parses the TOML, JSON and YAML in which trainers keep their configs."""

import json
import re
import textwrap
from pathlib import Path
from typing import Any

import yaml

from nbkit.config.privacy import without_keys
from nbkit.config.toml import MOST_BYTES, MOST_LEVELS, MOST_VALUES, parse_toml, read_text, require_small, too_deep
from nbkit.errors import Error

SYNTAXES = {".toml": "TOML", ".json": "JSON", ".yaml": "YAML", ".yml": "YAML"}


def read_document(path: Path) -> Any:
    return parse(tidied(read_text(path)), SYNTAXES.get(path.suffix.lower(), "TOML"), str(path))


def syntax_of(text: str) -> str | None:
    """None for what may be a command."""
    code = re.sub(r"(?m)^[^\S\n]*#.*", "", text)
    if code.lstrip().startswith("{"):
        return "JSON"
    if re.search(r"(?m)^config:", code):
        return "YAML"
    lines = [line.strip() for line in code.split("\n")]
    # In a TOML, a script's name is within a value's quotes.
    is_command = re.search(r"\.py[\"']?\s+[^\s-]*-", code) or any(
        re.match(r"--\w", line) or (re.search(r"\.py\b", line) and not line.endswith(("'", '"'))) for line in lines
    )
    return "TOML" if any(re.match(r"\w+\s*=", line) for line in lines) and not is_command else None


def tidied(text: str) -> str:
    """Undoes what a chat or a web page adds to a config: fences, indentation, and no-break spaces before a value."""
    text = re.sub(r"(?m)^[ \t]*```\w*[ \t]*$|\ufeff", "", re.sub(r"\r\n?", "\n", text))
    return textwrap.dedent(re.sub(r"(?m)^[^\"'=:\n]*[=:]?[ \xa0]*", lambda start: start[0].replace("\xa0", " "), text))


class _TextLoader(yaml.SafeLoader):
    """Leaves values as text, for their readers to convert. YAML would take a trigger such as 007 for a number."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def parse(text: str, syntax: str, name: str) -> Any:
    """The content without its secrets. `name` is what an error calls the text, and no error quotes a line."""
    text = without_keys(text)
    if syntax == "TOML":
        return parse_toml(text, name)
    try:
        if syntax == "JSON":
            return require_small(json.loads(text), name)
        _require_small_yaml(text, name)
        return require_small(yaml.load(text, _TextLoader), name)
    except RecursionError:
        raise too_deep(name) from None
    except json.JSONDecodeError as error:
        place = f" at line {error.lineno}. Check its commas, quotes and backslashes"
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        advice = "Close each quote before it, indent with spaces, and put Windows paths in single quotes"
        place = f" at line {mark.line + 1}. {advice}" if mark else ""
    raise Error(f"{name} is not valid {syntax}{place}.")


def _require_small_yaml(text: str, name: str) -> None:
    """An alias repeats what its anchor marks, so a few nested ones stand for billions of values. This only counts."""
    values = characters = 0
    # The size of what each anchor marks, or None until it has ended.
    marked: dict[str | None, tuple[int, int] | None] = {}
    opened: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.AliasEvent):
            if not (size := marked.get(event.anchor, (1, 0))):
                raise Error(f"{name} has an alias that refers to itself, within what its anchor marks. Write it out.")
            values, characters = values + size[0], characters + size[1]
        elif isinstance(event, yaml.ScalarEvent):
            marked[event.anchor] = 1, len(event.value)
            values, characters = values + 1, characters + len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            marked[event.anchor] = None
            opened.append((event.anchor, values, characters))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            marked[anchor] = values - values_before, characters - characters_before
        if len(opened) > MOST_LEVELS:
            raise too_deep(name)
        if values > MOST_VALUES or characters > MOST_BYTES:
            raise Error(
                f"{name} is too large for settings: with any aliases written out, it has more than "
                f"{MOST_VALUES:,} values or {MOST_BYTES // 10**6} MB. Give a config."
            )
