"""Keeping the captions that were typed or generated: beside the image if it is a file, and otherwise with the run."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbkit.config import Config
from nbkit.config.toml import RUN_CAPTIONS
from nbkit.data.captions import decode, one_line
from nbkit.data.dataset import Example
from nbkit.errors import Error
from nbkit.storage.drive import require_connected
from nbkit.storage.files import write_file


def run_captions(config: Config) -> dict[str, dict[str, Any]]:
    """Each row of the run's file, by its image's digest."""
    # A branch carries on with the captions that its origin learned from.
    origin = Path(config.branch_from).expanduser() if config.branch_from else None
    origin = origin.parent.parent if origin and origin.suffix == ".safetensors" else origin
    return (_rows_in(origin / RUN_CAPTIONS) if origin else {}) | _rows_in(_file(config))


def _rows_in(path: Path) -> dict[str, dict[str, Any]]:
    try:
        rows = [json.loads(line) for line in decode(path.read_bytes()).split("\n") if line.strip()]
        return {row["sha256"]: row | {"text": one_line(row["text"])} for row in rows}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        require_connected(path)
        raise Error(f"Cannot read {path}: {error.strerror}. Reconnect its drive, and try again.") from None
    except (ValueError, KeyError, TypeError):
        raise Error(f"{path} is damaged. Mend it, or delete it to do without the captions in it.") from None


def keep_captions(config: Config, captions: Sequence[tuple[Example, str]], overwrite: bool) -> None:
    """Without `overwrite`, one that was typed since the images were read stays, and one that comes later wins."""
    rows = run_captions(config)
    before = dict(rows)
    for example, text in captions:
        if not overwrite and (_has_text(example.caption_file) or rows.get(example.content_digest, {}).get("text")):
            continue
        # Kaggle's inputs, and folders that others share, are read-only.
        if example.caption_file and os.access(example.caption_file.parent, os.W_OK):
            write_file(example.caption_file, f"{one_line(text)}\n".encode())
            rows.pop(example.content_digest, None)
        else:
            rows[example.content_digest] = {
                "name": example.label,
                "text": one_line(text),
                "sha256": example.content_digest,
                "only_if_missing": not overwrite,
            }
    if rows != before:
        write_file(_file(config), "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows.values()).encode())


def _has_text(path: Path | None) -> bool:
    try:
        return bool(path and path.exists() and one_line(decode(path.read_bytes())))
    except (OSError, ValueError):
        return True


def _file(config: Config) -> Path:
    return Path(config.output).expanduser().absolute() / RUN_CAPTIONS
