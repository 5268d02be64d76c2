"""Takes tokens and local paths out of text. Settings are stored and shown, and exports and samples get passed on."""

import re
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

# In the links of Civitai, Google Drive, Dropbox and GitHub.
_NAMING = ("modelVersionId", "type", "format", "size", "fp", "id", "resourcekey", "rlkey", "raw")
_SECRET = r"(?:wandb_api_key|huggingface_token)"
_SECRET_VALUE = re.compile(rf"""((?:--{_SECRET}[ \t]|{_SECRET}["']?[ \t]*[=:])[ \t]*["']?)\w[\w-]{{5,}}""", re.I)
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


def without_secrets(location: str) -> str:
    """Drops a URL's credentials, and all of its query but what names a file, since the rest can hold a token."""
    if "://" not in location:
        return location
    url = urlsplit(location)
    query = urlencode([(name, value) for name, value in parse_qsl(url.query) if name in _NAMING])
    checksum = url.fragment if re.fullmatch("sha256=[0-9a-fA-F]{64}", url.fragment) else ""
    plain = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
    return plain + (query and f"?{query}") + (checksum and f"#{checksum}")


def without_tokens(message: str) -> str:
    """Masks Hugging Face access tokens, and the keys in kohya's configs."""
    return re.sub(r"hf_[A-Za-z0-9]{12,}|(?<=--hub_token)\w{2,}", "...", without_keys(message))


def without_keys(text: str) -> str:
    """Masks the secrets that kohya's configs hold. The text can still be parsed."""
    return _SECRET_VALUE.sub(r"\1...", text)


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
