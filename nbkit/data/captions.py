"""The text of captions: decoding it, shuffling its tags, and finding its trigger words."""

import re
import unicodedata
from collections.abc import Iterable
from random import Random

from nbkit.config import Config

# In the order in which they are preferred.
SUFFIXES = (".txt", ".caption", ".cap", ".tags")
_LEAD_IN = re.compile(r"(an? )?(\w+ )?(photo|photograph|picture|image|portrait|drawing|painting) of (an? |the )?", re.I)
# Windows-1252 makes a row of accents and signs of a Russian, Chinese or Japanese word. No Western word has one so long.
_OTHER_CODE_PAGE = re.compile(rb"[\x80-\x84\x86-\x94\x98-\x9f\xa1-\xff]{4}")


def decode(content: bytes) -> str:
    """In whichever encoding an editor saved it. Raises ValueError if it is not plain text."""
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        text = content.decode("utf-16")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            if _OTHER_CODE_PAGE.search(content):
                raise ValueError("it is in neither Unicode nor Windows-1252; save it as UTF-8") from None
            text = content.decode("cp1252")
    if "\0" in text or text.startswith("{\\rtf"):
        raise ValueError("it is not plain text")
    return text


def one_line(text: str) -> str:
    # Files that were joined keep a byte-order mark inside, and JSON can spell half of a character.
    text = re.sub("[\ufeff\ud800-\udfff]", "", text)
    return unicodedata.normalize("NFC", " ".join(text.split()))


def tags_of(caption: str) -> list[str]:
    """Chinese and Japanese keyboards type their own commas."""
    return [tag.strip() for tag in re.split("[,\uff0c\u3001]", caption) if tag.strip()]


def shuffle_tags(caption: str, keep: int, random: Random) -> str:
    tags = tags_of(caption)
    return ", ".join(tags[:keep] + sorted(tags[keep:], key=lambda _: random.random()))


def trigger_of(config: Config, captions: Iterable[str | None]) -> str | None:
    """The setting; or else the subject of `prompt`; or else the tag that starts every caption."""
    if config.trigger:
        return config.trigger
    for texts in ([config.prompt], captions):
        first_tags = {tags[0] for text in texts if (tags := tags_of(text or ""))}
        if len(first_tags) == 1:
            (tag,) = first_tags
            return tag[lead_in.end() :] if (lead_in := _LEAD_IN.match(tag)) else tag
    return None
