"""Settings as a flat TOML file."""

import json
import tomllib
from pathlib import Path
from typing import Any

from nbkit.errors import Error

# A run folder's own settings. They leave out `output`, so that the folder can be moved.
RUN_SETTINGS = "nbkit.toml"
# Beside them, the folder of the class images that the run drew for itself.
CLASS_IMAGES = "class-images"
# And the captions that were written for images in a zip or a dataset.
RUN_CAPTIONS = "captions.jsonl"
# And the images and zips that were uploaded through the form.
UPLOADS = "uploads"


def read_settings(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
        settings = tomllib.loads(content.decode(encoding))
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Give a TOML file or a run folder.") from None
    except UnicodeError:
        raise Error(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise Error(
            f"{path} is not valid TOML: {error}. Write one `name = value` a line, with text in straight quotes "
            "and Windows paths in single quotes."
        ) from None
    if path.name == RUN_SETTINGS:
        settings.setdefault("output", str(path.parent))
    return settings


def to_toml(settings: dict[str, Any]) -> str:
    # JSON's scalars and lists are also TOML's, but for one control character.
    lines = (f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in settings.items())
    return "".join(lines).replace("\x7f", "\\u007f")
