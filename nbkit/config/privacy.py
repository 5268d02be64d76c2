"""Takes tokens and local paths out of text. Settings are stored and shown, and exports and samples get passed on."""

import re
from typing import Any

_LINK = re.compile(r"(?P<scheme>\w+://)([^/?#]*@)?(?P<place>[^?#]*)(\?(?P<query>[^#]*))?(?P<fragment>#.*)?", re.DOTALL)
# People leave out the scheme of these. The Hub's links need no query.
_SITE = re.compile(r"(www\.)?(civitai\.(com|red|green)|drive\.google\.com|dropbox\.com)/", re.I)
_HUB = re.compile(r"(www\.)?(huggingface|hf)\.co/", re.I)
_SECRET_NAME, _SHORTEST_TOKEN = re.compile("token|key|secret|sig|auth|pass|pwd|cred|session|code|^x-", re.I), 16
# These name a file in the share links of Google Drive and Dropbox.
_NAMING = ("id", "resourcekey", "rlkey")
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
    """A link as it was pasted, without its credentials and whatever in its query may be a token.

    The form applies it to each keystroke, so all else stays as it is, even if it is unfinished.
    """
    text = location.strip("\"'<>")
    if not (link := _LINK.fullmatch(f"https://{text}" if _SITE.match(text) else text)):
        return location
    pairs = link["query"].split("&") if link["query"] is not None and not _HUB.match(link["place"]) else []
    query = [pair for pair in pairs if not _may_be_secret(*pair.partition("=")[::2])]
    fragment = link["fragment"] or ""
    checksum = fragment if "#sha256=".startswith(fragment.lower()[:8]) else ""
    return link["scheme"] + link["place"] + (f"?{'&'.join(query)}" if query else "") + checksum


def _may_be_secret(name: str, value: str) -> bool:
    is_suspect = bool(value and _SECRET_NAME.search(name)) or len(value or name) >= _SHORTEST_TOKEN
    return is_suspect and name not in _NAMING


def without_tokens(message: str) -> str:
    """Masks Hugging Face access tokens, a link's token, and the keys in kohya's configs."""
    return re.sub(r"hf_[A-Za-z0-9]{12,}|(?<=--hub_token)\w{2,}|(?<=[?&]token=)[\w-]+", "...", without_keys(message))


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
