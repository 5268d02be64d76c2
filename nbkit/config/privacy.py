"""Local paths in the text of a setting. They hold a user's name, and exports and samples get passed on."""

import re
from typing import Any

_FILE = r"\.(?i:png|jpe?g|webp|bmp|gif|tiff?|heic|avif|jxl|txt|json|toml|ya?ml|safetensors|ckpt|pt|bin|zip)\b"
_NAMES_A_FILE = re.compile(rf"[/\\]|{_FILE}")
# An option with its value, which may have spaces. That of --n is a prompt.
_OPTION = re.compile(r"(?:^|\s)--(?![nN]2?\s)[A-Za-z](?:(?!\s--[A-Za-z]).)*", re.DOTALL)
# Tags such as \m/, :/ and "w/ a hat", and f/1.8, are no paths.
_PATH = re.compile(
    rf"""
    (?<![^\s"'(\[<=,;])
    (?: (?:file://)?/[\w.][^\s/]*/(?=[\w.]) | (?:~\w*|\.\.?|[A-Za-z]:)[/\\]+(?=[\w.]) | \\\\\w[\w.-]*\\(?=\w) )
    (?:(?:(?!\s--)[^/\\,"\n])*[/\\])*  [^\s,"]*
    | (?<![^\s,"]) (?=[^\s,"]*[/\\]) [^\s,"]*{_FILE}
    """,
    re.VERBOSE,
)


def without_paths(value: Any) -> Any:
    """Removes paths, and the options of a prompt that name a file, from a text or from all texts within."""
    if isinstance(value, dict):
        return {name: without_paths(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(without_paths, value))
    if not isinstance(value, str):
        return value
    text = _PATH.sub("", _OPTION.sub(lambda option: "" if _NAMES_A_FILE.search(option[0]) else option[0], value))
    return value if text == value else " ".join(text.split())
