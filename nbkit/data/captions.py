"""Captions: cleaning them, finding their trigger words, and saving new ones.

A typed caption belongs to one run, and is saved in its folder. A generated one goes beside its image if possible.
The run's captions.jsonl has a row for each image: `name`, `text`, the image's `sha256` (empty while an uploaded caption
waits for its photo), and `only_if_missing` (true of a generated caption) or `uploaded`.
"""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbkit.config import Config
from nbkit.data.dataset import MOST_CAPTION_BYTES, Example, check_caption
from nbkit.errors import Error
from nbkit.storage.files import write_file
from nbkit.storage.inputs import RUN_CAPTIONS, folder_of, list_files, read_list
from nbkit.text import decode_text

TRIGGER_PLACEHOLDER = re.compile(r"\[(?:trigger|name)\]", re.I)
_LEAD_IN = re.compile(r"(an? )?(\w+ )?(photo|photograph|picture|image|portrait|drawing|painting) of (an? |the )?", re.I)
# As in "a photo of sks toy on a beach". After "of a", the rare word might be anywhere.
_BEFORE_A_SETTING = re.compile(r"(?<=of )\S+ \S+(?= (?:on|in|at) (?:an?|the) (?!style\b))", re.I)


def one_line(text: str) -> str:
    # Concatenated files can have a byte-order mark inside, and JSON can hold unpaired surrogates.
    text = re.sub("[\ufeff\ud800-\udfff]", "", text)
    # In pieces, because normalizing a run of combining marks takes quadratic time.
    return re.sub(r"\S{1,1000}", lambda word: unicodedata.normalize("NFC", word[0]), " ".join(text.split()))


def clean_lines(text: str) -> str:
    return "\n".join(filter(None, map(one_line, text.splitlines())))


def tags_of(caption: str) -> list[str]:
    """Splits at commas, including the Chinese and Japanese ones."""
    return [tag.strip() for tag in re.split("[,\uff0c\u3001]", caption) if tag.strip()]


def has_word(caption: str, word: str) -> bool:
    return bool(_word_pattern(word).search(caption))


def with_word(caption: str, word: str) -> str:
    """As its first tag, unless it has the word already."""
    return caption if has_word(caption, word) else ", ".join(filter(None, [word, caption]))


def with_word_replaced(caption: str, word: str, replacement: str) -> str:
    """An empty replacement removes the word, and any comma that it leaves behind."""
    replaced, count = _word_pattern(word).subn(lambda _: replacement, caption)
    return one_line(", ".join(tags_of(replaced))) if count and not replacement else replaced


def _word_pattern(word: str) -> re.Pattern[str]:
    # Chinese and Japanese have no spaces, so there a word may touch its neighbours.
    letter = r"[^\W\u2e80-\u9fff]"
    return re.compile(rf"(?<!{letter}){re.escape(word)}(?!{letter})", re.IGNORECASE)


def trigger_of(config: Config, captions: Iterable[str | None]) -> str | None:
    """The setting `trigger`, or else the subject of `prompt`, or else the tag that starts every caption."""
    if config.trigger:
        return config.trigger
    prompt = None if TRIGGER_PLACEHOLDER.search(config.prompt or "") else config.prompt
    for texts in ([prompt], captions):
        first_tags = {tags[0] for text in texts if (tags := tags_of(text or ""))}
        if len(first_tags) == 1:
            (tag,) = first_tags
            if not (lead_in := _LEAD_IN.match(tag)):
                return tag
            return subject[0] if (subject := _BEFORE_A_SETTING.match(tag, lead_in.end())) else tag[lead_in.end() :]
    return None


def class_of(trigger: str) -> str:
    """The second of two words, as in "sks toy" or "a sks toy". A capital makes it a name, and no class.

    Any word of a longer trigger may be its rare one.
    """
    words = re.fullmatch(r"(an? |the )?(?!(?:an?|the) )[^\s,]+ ([^\s,]+)", trigger, re.IGNORECASE)
    return (words[1] or "") + words[2] if words and not words[2][0].isupper() else ""


def shared_tags(captions: Iterable[str | None]) -> list[str]:
    tags = [set(tags_of(caption or "")) for caption in captions]
    return sorted(set.intersection(*tags))


def without_triggers(caption: str, triggers: Iterable[str]) -> str | None:
    """With each replaced by its class, or taken out. None if it has none."""
    plain = caption
    for trigger in sorted((tag for each in triggers for tag in tags_of(each)), key=len, reverse=True):
        plain = with_word_replaced(plain, trigger, class_of(trigger))
    return None if plain == caption else plain


def shared_trigger(config: Config, examples: Iterable[Example]) -> str | None:
    """Like `trigger_of`. But if there is only one caption, a long tag just describes its image."""
    captions = [example.caption for example in examples if example.caption]
    trigger = trigger_of(config, captions)
    is_description = trigger and len(captions) == 1 and len(trigger.split()) > 2 and trigger != trigger_of(config, [])
    return None if is_description else trigger


def triggers_of(config: Config, examples: Sequence[Example]) -> list[str]:
    """The one that all images share, or else that of each source and repeat folder which has one."""
    if not config.concepts and (trigger := trigger_of(config, (example.caption for example in examples))):
        return [trigger]
    groups: dict[tuple[str, str | None], list[Example]] = defaultdict(list)
    for example in examples:
        groups[example.source, example.folder_words].append(example)
    return [*dict.fromkeys(filter(None, (shared_trigger(each[0].concept or config, each) for each in groups.values())))]


def with_caption(example: Example, text: str, config: Config) -> Example:
    """An empty one gives way to the prompt, or else to the words of the repeat folder."""
    prompt = (example.concept or config).prompt
    fallback = example.folder_words if prompt is None else prompt
    return replace(example, caption=text or fallback, has_own_caption=bool(text))


def run_captions(config: Config) -> dict[str, dict[str, Any]]:
    """The rows of the run's captions file, by image digest. An uploaded one that waits for its photo has none."""
    return {key: row for path in list_files(config, RUN_CAPTIONS) for key, row in _rows_in(path).items()}


def is_typed(row: dict[str, Any]) -> bool:
    return not (row.get("only_if_missing") or row.get("uploaded"))


def _rows_in(path: Path) -> dict[str, dict[str, Any]]:
    try:
        rows = [json.loads(line) for line in decode_text(read_list(path)).split("\n") if line.strip()]
        return {row["sha256"] or row["name"]: row | {"text": clean_lines(row["text"])} for row in rows}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Error(f"{path} is damaged. Fix it, or delete it to do without the captions in it.") from None


def keep_captions(config: Config, captions: Sequence[tuple[Example, str]], overwrite: bool) -> None:
    """Saves captions. Without `overwrite`, they never replace a caption that the user adds, now or later."""
    rows = run_captions(config)
    before = dict(rows)
    for example, text in captions:
        try:
            check_caption(text)
        except ValueError as error:
            raise Error(f"Nothing was saved for {example.label}: {error}.") from None
        if not overwrite and (_has_text(example.caption_file) or rows.get(example.content_digest, {}).get("text")):
            continue
        # Kaggle's inputs, and folders that others share, are read-only.
        if not overwrite and example.caption_file and os.access(example.caption_file.parent, os.W_OK):
            write_file(example.caption_file, f"{one_line(text)}\n".encode())
            rows.pop(example.content_digest, None)
        else:
            rows[example.content_digest] = {
                "name": example.label,
                "text": clean_lines(text),
                "sha256": example.content_digest,
                "only_if_missing": not overwrite,
            }
    if rows != before:
        write_rows(folder_of(config), rows.values())


def write_rows(run: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_file(run / RUN_CAPTIONS, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())


def _has_text(path: Path | None) -> bool:
    try:
        if not (path and path.exists()):
            return False
        return path.stat().st_size > MOST_CAPTION_BYTES or bool(one_line(decode_text(path.read_bytes())))
    except (OSError, ValueError):
        return True
