"""Settings as a flat TOML file, and the limits on any file of settings."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from nbkit.errors import Error
from nbkit.text import decode_text

# A run folder's settings. They leave out `output`, so that the folder can be moved.
RUN_SETTINGS = "nbkit.toml"
# They show whether that file is whole. TOML that is cut short is often still valid.
FIRST_LINE, LAST_LINE = "# The settings last used. nbkit rewrites this file.\n", "# End of the settings.\n"

# A large config, of OneTrainer with a hundred concepts, has 0.5 MB and 30,000 values, 7 levels deep.
MOST_BYTES, MOST_VALUES, MOST_LEVELS = 2_000_000, 100_000, 32
# tomllib takes quadratic time and memory for a key of many parts.
_LONG_TOML_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{2 * MOST_LEVELS}}}"""
)


def parse_toml(text: str, name: str) -> dict[str, Any]:
    """`name` is what an error calls the text. No error quotes a line, which could hold a secret."""
    if _LONG_TOML_KEY.search(text):
        raise too_deep(name)
    try:
        return require_small(tomllib.loads(text), name)
    except RecursionError:
        raise too_deep(name) from None
    except tomllib.TOMLDecodeError as error:
        raise Error(
            f"{name} is not valid TOML: {error}. Write one `name = value` a line, with text in straight quotes "
            "and Windows paths in single quotes."
        ) from None
    except ValueError:  # a number with thousands of digits
        raise Error(f"{name} is not valid TOML.") from None


def too_deep(name: str) -> Error:
    return Error(f"{name} is nested more than {MOST_LEVELS} levels deep, which no config is. Check its brackets.")


def require_small(document: Any, name: str) -> Any:
    level, count = [document], 0
    for _ in range(MOST_LEVELS + 1):
        tables = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [value for values in tables for value in values]):
            return document
        if (count := count + len(level)) > MOST_VALUES:
            raise Error(f"{name} has more than {MOST_VALUES:,} values, which is too many for settings. Give a config.")
    raise too_deep(name)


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


def read_settings(path: Path) -> dict[str, Any]:
    settings = parse_toml(text := read_text(path), str(path))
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
