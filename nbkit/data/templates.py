"""What other trainers write into captions, and the variants of a caption that a run trains on.

[trigger]                stands for the trigger (ai-toolkit, which also takes [name])
head ||| tags ||| tail   only the tags in the middle are shuffled or dropped (sd-scripts)
sky;;;cloud              two tags that move as one (sd-scripts)
{red|blue}               one of the choices, if `wildcards` is on; {{ and }} are braces (sd-scripts)
several lines            a caption each, if `caption_lines` is "random" (OneTrainer, sd-scripts)

A caption that is one JSON object or list has no lines, choices or tags.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random

from nbkit.config import Config
from nbkit.data.captions import TRIGGER_PLACEHOLDER, has_word, one_line, tags_of, trigger_of, with_word
from nbkit.data.dataset import Example, check_caption
from nbkit.errors import Error, some_of
from nbkit.events import warning
from nbkit.objectives import objective_of

KEEP, GROUP = "|||", ";;;"
_WILDCARD = re.compile(r"(\{\{|\}\}|\{[^{}]+\})")
_CHOICE = re.compile(r"\{[^{}|]*+\|[^{}]*+\}")


def with_trigger(text: str, trigger: str | None) -> str:
    """Without a trigger, its placeholder is removed."""
    filled, count = TRIGGER_PLACEHOLDER.subn(lambda _: trigger or "", text)
    return one_line(filled).strip(", ") if count and not trigger else filled


def with_templates(example: Example, config: Config) -> Example:
    """Takes an example whose `caption` is as it was written, and leaves plain text there."""
    if (written := example.caption) is None:
        return example
    try:
        check_caption(written)
    except ValueError as error:
        raise Error(f"{example.label} cannot be learned: {error}.") from None
    if (example.has_own_caption and config.caption_lines == "join") or _is_json(written):
        written = one_line(written)
    trigger = _given_trigger(example, config)
    lines = [with_trigger(line, trigger) for line in (written.split("\n") if example.has_own_caption else [written])]
    if config.add_trigger and trigger:
        lines = [with_word(line, trigger) for line in lines]
    first = "".join(choices[0] for choices in _pieces(lines[0])) if config.wildcards else lines[0]
    caption = _plain(first if first == lines[0] else one_line(first))
    return replace(example, caption=caption, written_caption=written, templates=() if lines == [caption] else (*lines,))


def _is_json(text: str) -> bool:
    try:
        return text.startswith(("{", "[")) and bool(json.loads(text, strict=False))
    except (ValueError, RecursionError):
        return False


def _given_trigger(example: Example, config: Config) -> str | None:
    """The setting, or else the subject of `prompt`, or else the words of the image's repeat folder."""
    return trigger_of(config, []) or example.folder_words


def varies(example: Example, config: Config) -> bool:
    """Whether its caption has more variants than lines."""
    has_choices = config.wildcards and any(map(_CHOICE.search, example.templates))
    return bool(has_choices or config.shuffle_tags or config.tag_dropout)


def fresh_draws(example: Example, config: Config, random: Random, count: int) -> list[str]:
    """Each independent of the others. A larger count gives the same ones first."""
    lines = example.templates or (example.caption or "",)
    return [_variants([lines[int(random.random() * len(lines))]], config, random, 1)[0] for _ in range(count)]


def variants_of(example: Example, config: Config, random: Random, count: int) -> list[str]:
    """`count` for each line."""
    lines = example.templates or (example.caption or "",)
    return _variants(lines, config, random, count if varies(example, config) else 1)


def _variants(lines: Sequence[str], config: Config, random: Random, count: int) -> list[str]:
    texts = [text for line in lines for text in (_chosen(line, count, random) if config.wildcards else [line] * count)]
    return [_plain(_with_tags_varied(text, config, random)) for text in texts]


def _pieces(line: str) -> list[list[str]]:
    """The choices for each stretch of the line. Plain text has one."""
    if _is_json(line):
        return [[line]]
    return [
        [piece] if number % 2 == 0 else [piece[0]] if piece in ("{{", "}}") else piece[1:-1].split("|")
        for number, piece in enumerate(_WILDCARD.split(line))
    ]


def _chosen(line: str, count: int, random: Random) -> list[str]:
    """Each wildcard deals its choices in turn, since a few independent choices would often miss one for good."""
    if len(pieces := _pieces(line)) == 1:
        return [line] * count
    columns = []
    for choices in pieces:
        deck = sorted(choices, key=lambda _: random.random())
        columns.append(sorted((deck[turn % len(deck)] for turn in range(count)), key=lambda _: random.random()))
    return [one_line("".join(row)) for row in zip(*columns, strict=True)]


def _with_tags_varied(text: str, config: Config, random: Random) -> str:
    if not (config.shuffle_tags or config.tag_dropout) or _is_json(text):
        return text
    if KEEP in text:
        head, loose, tail = map(tags_of, [*text.split(KEEP, 2), ""][:3])
    else:
        head, loose, tail = tags_of(text)[: config.keep_tags], tags_of(text)[config.keep_tags :], []
    if config.tag_dropout:
        loose = [tag for tag in loose if random.random() >= config.tag_dropout]
    if config.shuffle_tags:
        loose.sort(key=lambda _: random.random())
    return ", ".join(head + loose + tail)


def _plain(text: str) -> str:
    return ", ".join(tags_of(text.replace(KEEP, ",").replace(GROUP, ","))) if KEEP in text or GROUP in text else text


def caption_notes(examples: Sequence[Example], config: Config) -> Iterator[str]:
    """Where captions may not mean what their writer expects. Takes them as they were written."""
    found: dict[str, list[str]] = defaultdict(list)
    by_trigger: dict[str, list[Example]] = defaultdict(list)
    for example in examples:
        own, text = example.concept or config, example.caption or ""
        trigger = _given_trigger(example, own)
        is_plain = not _is_json(text)
        doubts = {
            'the lines of each caption are joined for {}. If each line is a caption, set caption_lines to "random".': (
                is_plain and example.has_own_caption and "\n" in text and own.caption_lines == "join"
            ),
            "choices in braces are learned as they stand in the captions of {}. To pick one, turn wildcards on.": (
                is_plain and _CHOICE.search(text) and not own.wildcards
            ),
            "there is no trigger to put into the captions of {}. Set trigger.": (
                (own.add_trigger or TRIGGER_PLACEHOLDER.search(text)) and not trigger
            ),
        }
        for message in filter(doubts.get, doubts):
            found[message].append(example.label)
        if trigger and example.caption is not None and trigger == trigger_of(own, []):
            by_trigger[trigger].append(with_templates(example, own))
    yield from (warning(message.format(some_of(names))) for message, names in found.items())
    if not objective_of(config).learns_subject:
        return
    for trigger, group in by_trigger.items():
        captions = " ".join(line for example in group for line in example.templates or [example.caption or ""])
        # A trigger that names several subjects has them in different captions.
        if absent := [words for words in tags_of(trigger) if not has_word(captions, words)]:
            yield warning(
                f'the trigger "{", ".join(absent)}" is in no caption, so a prompt with it will not call up what is '
                "learned. Turn add_trigger on, or write it into the captions."
            )
