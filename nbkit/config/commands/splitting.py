"""Splits text into statements and words, by rules that suit sh, cmd, PowerShell and notebook cells at once."""

import re
from dataclasses import dataclass, field
from typing import Literal

DOUBLE_QUOTES, SINGLE_QUOTES = '"\u201c\u201d\u201e', "'\u2018\u2019"
_DASH = r"[-\u2010-\u2015\u2212]"
_FLAG_START = rf"(?:{_DASH}{{2}}|[\u2013\u2014])[A-Za-z]"

_DASHES = re.compile(rf"(?={_FLAG_START}){_DASH}+")
_CONTINUATION = re.compile(r"(?:\\\\?|[\^`])(?:[ \t]+#.*|[ \t]*)(?:\n|\Z)")
# What is left of a continuation when the lines were joined into one.
_COLLAPSED = re.compile(rf"[\\^`](?:[ \t]*(?={_FLAG_START})|[ \t]+(?=\S*train_\w+\.py))")
_GAP = re.compile(r"[ \t]+|#.*|`#[^`\n]*`|[\\^`](?=[ \t])")
_END = re.compile(r"\n|;|&&|\|[|&]?|&(?=\s|\Z)")
_REDIRECTION = re.compile(r"[\d&*]?>>?(?:&\d|[ \t]*(?:\"[^\"\n]*\"|'[^'\n]*'|\$\(.*?\)|[^\s;|&])*)|<[ \t]+\S+")
# Each stays in one word, whatever is inside.
_GROUP = re.compile(r"\$\{(?:[^{}\n]|\{[^{}\n]*\})*\}|\$\([^)\n]*\)|`[^`\s][^`\n]*`|<\w(?:[\w./-]| (?!-))*>")
_WINDOWS_PATH = re.compile(r"(?:^|=)(?:[A-Za-z]:|\.\.?|%\w+%|\$env:\w+)$|\\")
_AFTER_VALUE = re.compile(rf"[ \t]*(?:$|[\\^`#;|&>]|{_FLAG_START})|[ \t]+[{DOUBLE_QUOTES}{SINGLE_QUOTES}]", re.M)
_FLAG_LINE = re.compile(rf"\n\s*{_FLAG_START}")

Quoting = Literal["bare", "double", "single", "escaped", "unclosed"]


@dataclass
class RawWord:
    """A word whose variables are still to be filled in."""

    source: str = ""
    pieces: list[tuple[Quoting, str]] = field(default_factory=list)

    def add(self, quoting: Quoting, text: str) -> None:
        if self.pieces and self.pieces[-1][0] == quoting:
            text = self.pieces.pop()[1] + text
        self.pieces.append((quoting, text))

    @property
    def text(self) -> str:
        return "".join(text for _, text in self.pieces)


@dataclass
class Statement:
    line: int
    words: list[RawWord] = field(default_factory=list)


def split_statements(text: str) -> list[Statement]:
    statements, at = [Statement(1)], 0
    while at < len(text):
        words = statements[-1].words
        if skipped := _first_match(text, at, _CONTINUATION, _COLLAPSED, _GAP, _REDIRECTION):
            at = skipped.end()
        elif end := _END.match(text, at):
            at = end.end()
            statements.append(Statement(text.count("\n", 0, at) + 1))
        else:
            word, at = _read_word(text, at, after_flag=any(word.text.startswith("--") for word in words))
            words.append(word)
    return [statement for statement in statements if statement.words]


def _first_match(text: str, at: int, *patterns: re.Pattern[str]) -> re.Match[str] | None:
    return next(filter(None, (pattern.match(text, at) for pattern in patterns)), None)


def _read_word(text: str, start: int, after_flag: bool) -> tuple[RawWord, int]:
    word, at = RawWord(), start
    if dashes := _DASHES.match(text, at):
        word.add("bare", "--")
        at = dashes.end()
    while at < len(text):
        character, following = text[at], text[at + 1 : at + 2]
        if character == "\\" and _WINDOWS_PATH.search(word.text):
            word.add("escaped", character)
            at += 1
        elif character in " \t>" or _first_match(text, at, _END, _CONTINUATION, _COLLAPSED):
            break
        elif character == "\\" and following in " \"'$`#&;|()<>!":
            word.add("escaped", following)
            at += 2
        elif character in DOUBLE_QUOTES + SINGLE_QUOTES and not _is_apostrophe(text, at, word):
            # Only a flag's value may span lines, or a quote in a page's prose would swallow the command.
            at = _read_quoted(text, at, word, may_span_lines=after_flag or word.text.startswith("--"))
        else:
            group = _GROUP.match(text, at)
            piece = group[0] if group else character
            word.add("bare", piece)
            at += len(piece)
    word.source = text[start:at]
    return word, at


def _is_apostrophe(text: str, at: int, word: RawWord) -> bool:
    follows_string_prefix = re.search(r"(^|=)[rf]{1,2}$", word.text)
    return _is_within_a_word(text, at) and not follows_string_prefix


def _is_within_a_word(text: str, at: int) -> bool:
    return text[at] in SINGLE_QUOTES and text[at - 1 : at].isalnum() and text[at + 1 : at + 2].isalpha()


def _read_quoted(text: str, opening: int, word: RawWord, may_span_lines: bool) -> int:
    """Adds the quoted text to the word, and returns the position after it."""
    quoting: Quoting = "double" if text[opening] in DOUBLE_QUOTES else "single"
    inside, at = RawWord(pieces=[(quoting, "")]), opening + 1
    while at < len(text):
        character, following = text[at], text[at + 1 : at + 2]
        if character == "\n" and (not may_span_lines or _FLAG_LINE.match(text, at)):
            break
        if _closes(text, opening, at):
            word.pieces += inside.pieces
            return at + 1
        is_escape = quoting == "double" and character == "\\"
        if is_escape and following == "\n" and not _FLAG_LINE.match(text, at + 1):
            at += 2
        elif is_escape and following in ('"', "$", "`") and not _WINDOWS_PATH.search(inside.text):
            inside.add("escaped", following)
            at += 2
        else:
            inside.add(quoting, character)
            at += 1
    word.add("unclosed", "")
    return at


def _closes(text: str, opening: int, at: int) -> bool:
    opener, character = text[opening], text[at]
    if character not in (DOUBLE_QUOTES if opener in DOUBLE_QUOTES else SINGLE_QUOTES) or _is_within_a_word(text, at):
        return False
    if character.isascii():
        return opener.isascii() or bool(_AFTER_VALUE.match(text, at + 1))
    # A curly quote may belong to the prompt, so it closes only where a value can end.
    if opener.isascii() and text[at + 1 : at + 2] == opener:
        return False
    return bool(_AFTER_VALUE.match(text, at + 1)) or (not opener.isascii() and opener in DOUBLE_QUOTES)
