"""Settings as a flat TOML file, and the one decoder for text files that users save."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from nbkit.errors import Error

# Names in a run folder. Its settings leave out `output`, so that the folder can be moved.
RUN_SETTINGS = "nbkit.toml"
# Generated class images, for prior preservation.
CLASS_IMAGES = "class-images"
# Captions that were typed, or that cannot be saved beside their images.
RUN_CAPTIONS = "captions.jsonl"
# The images that the run leaves out.
DROPPED = "dropped.json"
# What was typed into the form, and has not been trained with yet.
FORM_EDITS = "form.json"
# Zips uploaded through the form, and within that, the loose images and captions.
UPLOADS = "uploads"
UPLOADED_PHOTOS, UPLOADED_CAPTIONS = f"{UPLOADS}/photos", f"{UPLOADS}/captions"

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


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(decode_text(path.read_bytes()))
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Give a TOML file or a run folder.") from None
    except tomllib.TOMLDecodeError as error:
        raise Error(
            f"{path} is not valid TOML: {error}. Write one `name = value` a line, with text in straight quotes "
            "and Windows paths in single quotes."
        ) from None
    except ValueError:
        raise Error(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    if path.name == RUN_SETTINGS:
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
