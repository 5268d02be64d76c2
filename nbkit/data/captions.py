"""Reading and shuffling captions."""

import unicodedata
from pathlib import Path
from random import Random

SUFFIXES = (".txt", ".caption")


def read_caption(path: Path) -> str:
    return one_line(read_text(path))


def read_text(path: Path) -> str:
    """In whichever encoding an editor saved it."""
    content = path.read_bytes()
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        text = content.decode("utf-16")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252")
    if "\0" in text:
        raise ValueError("not text")
    return text


def one_line(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def shuffle_tags(caption: str, keep: int, random: Random) -> str:
    tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
    return ", ".join(tags[:keep] + sorted(tags[keep:], key=lambda _: random.random()))
