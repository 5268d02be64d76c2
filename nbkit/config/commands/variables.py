"""Remembers the variables that a text sets, and fills them in."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nbkit.config.commands.splitting import DOUBLE_QUOTES, SINGLE_QUOTES, Quoting, RawWord, split_statements
from nbkit.config.commands.tokens import is_secret_variable

UNCLOSED_QUOTE = "has a quote that is never closed. Close it."

_BRANCHING = ("if", "elif", "else", "case", "for", "while")
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(
    rf"""
      (?P<directory> \$\(\s*pwd\s*\) | `pwd` )
    | (?P<command> \$\([^)]*\)? | `[^`]+` )
    | \$(?i:env):(?P<powershell>{_NAME}) | %(?P<cmd>{_NAME})%
    | \$(?P<plain>{_NAME}) | \$(?P<positional>\d)
    | \$\{{(?:env:)?(?P<braced>{_NAME}) (?::?[-=](?P<default>(?:[^{{}}]|\{{[^{{}}]*\}})*))? \}}
    | (?P<expression> \$\{{[^}}]*\}} )
    | \{{(?P<python>{_NAME})\}} | (?P<code> \{{[A-Za-z_][^}}]*\}}? )
    """,
    re.VERBOSE,
)
_ASSIGNMENT = re.compile(
    rf"(?:export )?(?:(?P<sigil>\$(?i:env:)?)?(?P<name>{_NAME})|os\.environ\[.(?P<key>{_NAME}).\])"
    r"(?P<equals> ?= ?)(?P<value>.*)"
)
_STRING = re.compile(
    rf"(?P<prefix>[rf]*)(?:[{DOUBLE_QUOTES}](?P<double>(?:\\\"|[^{DOUBLE_QUOTES}])*)[{DOUBLE_QUOTES}]"
    rf"|[{SINGLE_QUOTES}](?P<single>(?:\\'|[^'])*)[{SINGLE_QUOTES}])"
)


@dataclass(frozen=True)
class Word:
    text: str
    # Why the text is not to be trusted. Each completes a sentence about the flag, and matters only if that is needed.
    problems: tuple[str, ...] = ()


def _joined(words: Iterable[Word], separator: str = "") -> Word:
    words = list(words)
    problems = dict.fromkeys(problem for word in words for problem in word.problems)
    return Word(separator.join(word.text for word in words), tuple(problems))


def _unreadable(problem: str) -> Word:
    return Word("", (problem,))


def _computed(name: str) -> Word:
    return _unreadable(f"uses the variable {name}, which is computed by code that nbkit does not run. Write it out.")


class Variables:
    def __init__(self) -> None:
        self._values: dict[str, Word] = {}
        self._set_in_python: set[str] = set()
        self._has_branched = False

    def read(self, statement: list[RawWord]) -> list[Word]:
        """Takes in the statement's assignments, and returns the words that are left."""
        before = dict(self._values)
        self._has_branched |= statement[0].source.rstrip(":") in _BRANCHING
        words = self._read(statement)
        added_to = re.match(rf"\$?({_NAME}) ?[-+*/]=", " ".join(word.source for word in statement))
        uncertain = [name for name in before if self._has_branched and before[name] != self._values[name]]
        for name in [*uncertain, *(added_to.groups() if added_to else ())]:
            self._values[name] = _computed(name)
        return words

    def _read(self, statement: list[RawWord]) -> list[Word]:
        if self._take_whole_line(statement):
            return []
        words: list[Word] = []
        for raw in statement:
            word = self._expand(raw)
            if not words and raw.source in ("export", "env"):
                continue
            if not words and re.match(rf"{_NAME}=", raw.source):
                self._assign(word)
            elif re.fullmatch(r"[$%{]+\w+[%}]?", raw.source) and re.search(r"(^|\s)--\w|^accelerate ", word.text):
                # A variable that holds several flags. Any other stays one word, as whoever set it to a prompt meant.
                parts = (part for inner in split_statements(word.text) for part in inner.words)
                words += [_joined([self._expand(part), Word("", word.problems)]) for part in parts]
            else:
                words.append(word)
        return words

    def _assign(self, word: Word) -> None:
        if parts := re.fullmatch(rf"({_NAME})(?: ?= ?| )(.*)", word.text):
            self._values[parts[1]] = Word(parts[2], word.problems)

    def _take_whole_line(self, statement: list[RawWord]) -> bool:
        if statement[0].source.lower() in ("set", "@set", "%env", "%set_env"):
            self._assign(_joined(map(self._expand, statement[1:]), " "))
            return True
        found = _ASSIGNMENT.fullmatch(" ".join(word.source for word in statement))
        if not found:
            return False
        name, value = found["name"] or found["key"], found["value"]
        is_shell = found["name"] and not found["sigil"] and found["equals"] == "="
        if is_shell and not re.match(r"[rf]+[\"']|[\w.]+\(", value):
            # A line such as A="b" is Python too.
            if len(statement) == 1:
                self._set_in_python.add(name)
            return False
        self._values[name] = self._literal(name, value, in_powershell=bool(found["sigil"]))
        if not found["sigil"]:
            self._set_in_python.add(name)
        return True

    def _literal(self, name: str, source: str, in_powershell: bool) -> Word:
        if string := _STRING.fullmatch(source):
            text = string["double"] or string["single"] or ""
            if in_powershell:
                return self._fill(text, "double" if string["double"] else "single")
            if "r" not in string["prefix"]:
                text = re.sub(r"\\([\\\"'])", r"\1", text)
            return self._fill(text, "bare") if "f" in string["prefix"] else Word(text)
        if re.fullmatch(r"-?[\d.][\d._eE+-]*|True|False", source):
            return Word(source)
        if re.fullmatch(rf"\$?{_NAME}", source):
            return self._look_up(source.removeprefix("$"))
        return _computed(name)

    def _expand(self, raw: RawWord) -> Word:
        return _joined(self._fill(text, quoting) for quoting, text in raw.pieces)

    def _fill(self, text: str, quoting: Quoting) -> Word:
        if quoting == "unclosed":
            return _unreadable(UNCLOSED_QUOTE)
        parts, at = [], 0
        for reference in _REFERENCE.finditer(text):
            if quoting != "escaped" and (value := self._resolve(reference, quoting)):
                parts += [Word(text[at : reference.start()]), value]
                at = reference.end()
        return _joined([*parts, Word(text[at:])])

    def _resolve(self, reference: re.Match[str], quoting: Quoting) -> Word | None:
        """None leaves the text as it is."""
        before, after = reference.string[: reference.start()], reference.string[reference.end() :]
        if name := reference["python"]:
            # A notebook fills in braces before the shell sees any quotes. Otherwise they can be part of a prompt.
            is_whole_or_path = before[-1:] in ("", "/") and after[:1] in ("", "/")
            is_variable = name in self._set_in_python or quoting == "bare" or (quoting == "double" and is_whole_or_path)
            return self._look_up(name) if is_variable else None
        if quoting == "single" or (quoting == "double" and (reference["positional"] or reference["code"])):
            return None
        if reference["directory"]:
            return Word(str(Path.cwd()))
        if reference["command"]:
            return _unreadable("takes the output of a command, and nbkit runs no shell. Write the value out.")
        if reference["expression"] or reference["code"]:
            return _unreadable("has an expression in braces, which nbkit does not evaluate. Write the value out.")
        if name := reference["powershell"] or reference["cmd"]:
            spelling = next((known for known in (*self._values, *os.environ) if known.lower() == name.lower()), None)
            if spelling is None and name.upper() == "CD":
                return Word(str(Path.cwd()))
            is_percentage = spelling is None and before[-1:].isdigit()
            return None if is_percentage else self._look_up(spelling or name)
        name = reference["plain"] or reference["braced"] or reference["positional"]
        if reference["default"] is not None and not is_secret_variable(name):
            value = self._values.get(name, Word(os.environ.get(name, "")))
            if value == Word(""):
                return self._fill(reference["default"].strip("\"'"), "double")
        return self._look_up(name)

    def _look_up(self, name: str) -> Word:
        if is_secret_variable(name):
            return _unreadable(f"uses the variable {name}, which holds a secret that nbkit must not store. Remove it.")
        if name in self._values:
            return self._values[name]
        if name.upper() == "PWD":
            return Word(str(Path.cwd()))
        if name in os.environ:
            return Word(os.environ[name])
        return _unreadable(f"uses the variable {name}, which is not set. Put {name}=... above the command.")
