"""Settings as a flat TOML file, and the one decoder and parser for text files that users save."""

import json
import re
import textwrap
import tomllib
from pathlib import Path
from typing import Any

import yaml

from nbkit.errors import Error

# Names in a run folder. Its settings leave out `output`, so that the folder can be moved.
RUN_SETTINGS = "nbkit.toml"
# They show whether that file is whole. TOML that is cut short is often still valid.
FIRST_LINE, LAST_LINE = "# The settings last used. nbkit rewrites this file.\n", "# End of the settings.\n"
# Generated class images, for prior preservation.
CLASS_IMAGES = "class-images"
# Captions that were typed, or that cannot be saved beside their images.
RUN_CAPTIONS = "captions.jsonl"
# The images that the run leaves out.
DROPPED = "dropped.json"
# What was typed into the form, and has not been trained with yet.
FORM_EDITS = "form.json"
# Beside the runs: what was uploaded through the form.
UPLOADS = "uploads"
# In a run: the caption files that earlier releases kept by name.
UPLOADED_CAPTIONS = f"{UPLOADS}/captions"

# In the order of preference.
CAPTION_SUFFIXES = (".txt", ".caption", ".cap", ".tags")
# kohya's folder names, such as "10_sks toy". A year, or a number such as 01, is not a repeat count.
REPEAT_FOLDER = re.compile(r"([1-9]\d{0,2})_(.+)")

SYNTAXES = {".toml": "TOML", ".json": "JSON", ".yaml": "YAML", ".yml": "YAML"}
# A large config, of OneTrainer with a hundred concepts, has 0.5 MB and 30,000 values, 7 levels deep.
MOST_BYTES, MOST_VALUES, MOST_LEVELS = 2_000_000, 100_000, 32
# tomllib takes quadratic time and memory for a key of many parts.
_LONG_TOML_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{2 * MOST_LEVELS}}}"""
)
_SECRET = r"(?:wandb_api_key|huggingface_token)"
_SECRET_VALUE = re.compile(rf"""((?:--{_SECRET}[ \t]|{_SECRET}["']?[ \t]*[=:])[ \t]*["']?)\w[\w-]{{5,}}""", re.I)

# Four accented letters or symbols in a row: Russian, Chinese or Japanese in its own code page, not a Western word.
_OTHER_CODE_PAGE = re.compile(rb"[\x80-\x84\x86-\x94\x98-\x9f\xa1-\xff]{4}")


def decode_text(content: bytes) -> str:
    """Decodes UTF-8, UTF-16 with a byte-order mark, or Windows-1252. Raises ValueError for anything else."""
    # The order is fixed because charset detectors misread short captions, even in valid UTF-8.
    try:
        text = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        if error.encoding != "utf-8" or _OTHER_CODE_PAGE.search(content):
            raise ValueError("it is in neither Unicode nor Windows-1252; save it as UTF-8") from None
        text = content.decode("cp1252")
    if "\0" in text or text.startswith("{\\rtf"):
        raise ValueError("it is not plain text")
    return text


def without_keys(text: str) -> str:
    """Masks the secrets that kohya's configs hold. The text can still be parsed."""
    return _SECRET_VALUE.sub(r"\1...", text)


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
    """`name` is what an error calls the text. No error quotes a line, which could hold a secret."""
    try:
        if syntax == "YAML":
            _require_small_yaml(text, name)
            document = yaml.load(text, _TextLoader)
        elif syntax == "JSON":
            document = json.loads(text)
        elif _LONG_TOML_KEY.search(text):
            raise _too_deep(name)
        else:
            document = tomllib.loads(text)
        _require_small(document, name)
        return document
    except RecursionError:
        raise _too_deep(name) from None
    except tomllib.TOMLDecodeError as error:
        raise Error(
            f"{name} is not valid TOML: {error}. Write one `name = value` a line, with text in straight quotes "
            "and Windows paths in single quotes."
        ) from None
    except json.JSONDecodeError as error:
        place = f" at line {error.lineno}. Check its commas, quotes and backslashes"
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}. Indent with spaces, and put Windows paths in single quotes" if mark else ""
    raise Error(f"{name} is not valid {syntax}{place}.")


def _too_deep(name: str) -> Error:
    return Error(f"{name} is nested more than {MOST_LEVELS} levels deep, which no config is. Check its brackets.")


def _require_small(document: Any, name: str) -> None:
    level, count = [document], 0
    for _ in range(MOST_LEVELS + 1):
        tables = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [value for values in tables for value in values]):
            return
        if (count := count + len(level)) > MOST_VALUES:
            raise Error(f"{name} has more than {MOST_VALUES:,} values, which is too many for settings. Give a config.")
    raise _too_deep(name)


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
            raise _too_deep(name)
        if values > MOST_VALUES or characters > MOST_BYTES:
            raise Error(
                f"{name} is too large for settings: with any aliases written out, it has more than "
                f"{MOST_VALUES:,} values or {MOST_BYTES // 10**6} MB. Give a config."
            )


def require_short(length: int, name: str) -> None:
    if length > MOST_BYTES:
        raise Error(f"{name} is too large to hold settings: the limit is {MOST_BYTES // 10**6} MB. Give a config.")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        require_short(len(content), str(path))
        return decode_text(content)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Give a config file or a run folder.") from None
    except ValueError:
        raise Error(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def read_document(path: Path) -> Any:
    """Another trainer's file, without its secrets."""
    return parse(without_keys(tidied(read_text(path))), SYNTAXES.get(path.suffix.lower(), "TOML"), str(path))


def read_settings(path: Path) -> dict[str, Any]:
    settings = parse(text := read_text(path), "TOML", str(path))
    if path.name == RUN_SETTINGS:
        if text.startswith(FIRST_LINE.strip()) and LAST_LINE.strip() not in text:
            raise Error(f"{path} is cut short. Give the settings again.")
        settings.setdefault("output", str(path.parent))
    return settings


def to_toml(settings: dict[str, Any]) -> str:
    return "".join(f"{name} = {toml_value(value)}\n" for name, value in settings.items())


def toml_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml_value(item)}" for key, item in value.items() if item is not None) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    # JSON's scalars are valid TOML, except that TOML needs DEL escaped.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
