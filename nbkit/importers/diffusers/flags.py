"""Parses a command's flags as the script's argparse would, and copies them into settings.

Any value could be an access token, so messages name flags and variables and do not quote values.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from nbkit.errors import some_of, suggestion
from nbkit.families.other_trainers import Script
from nbkit.importers.diffusers.tables import DIRECT, NUMBER_TYPES, TAKE_SEVERAL, UNNECESSARY
from nbkit.importers.shell import UNCLOSED_QUOTE, Invocation, Word, grouped
from nbkit.importers.translation import ACCESS_TOKEN, Translation, records

_NO_VALUE = Word("", ("has no value. Give it one, or remove it.",))
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "": False}
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "True or False"}
# A shorter --hub_token is a placeholder, such as "x" or "token", that may also be a word of a prompt.
_SHORTEST_TOKEN = 6


class Flags:
    """The words given to each flag: the script's are in `typed`, and the launcher's in `launcher`.

    A flag is parsed only when a setting needs it, so a bad value in an overridden or unused flag is no error.
    """

    def __init__(self, run: Translation, script: Script, invocation: Invocation) -> None:
        self.run, self.script, self.problems = run, script, run.problems
        self.typed: dict[str, list[Word]] = {}
        self.launcher: dict[str, list[Word]] = {}
        self._tokens: list[str] = []
        scripts = (each for record in records() for each in record.diffusers)
        self._of_any_script = {flag: default for each in scripts for flag, default in each.defaults.items()}
        self._read_launcher(invocation.launcher_words)
        self._read_script(invocation.script_words)
        # Typed flags that nothing has dealt with yet. Whatever stays here is reported.
        self.unread = dict.fromkeys(self.typed)

    def _read_launcher(self, words: list[Word]) -> None:
        for name, values in grouped(words):
            flag = name.lstrip("-").replace("-", "_")
            if flag in self.script.defaults and flag != "mixed_precision":
                self.problems.append(f"{name} stands before the script's name. Move it after {self.script.name}.")
            elif name.startswith("--"):
                self._check_quotes(flag, values)
                self.launcher[flag] = values[:1] or [_NO_VALUE]
            elif not name:
                # An unset variable after the launcher may have been meant to hold its flags.
                self.problems += [f"The launcher {problem}" for word in values[1:] for problem in word.problems]

    def _read_script(self, words: list[Word]) -> None:
        for name, values in grouped(words):
            if not name:
                self._reject_strays(self.script.name, values, "Start each flag with --.")
            elif flag := self._identify(name):
                self._take(flag, values)

    def _identify(self, name: str) -> str | None:
        flag, known = name.removeprefix("--"), self.script.defaults
        candidates = [flag] if flag in known else [other for other in known if other.startswith(flag)]
        if len(candidates) == 1:
            return candidates[0]
        if flag in UNNECESSARY:
            return flag
        if flag in self._of_any_script:
            remedy = f"Remove it, and pass {DIRECT[flag]}=... to from_command." if flag in DIRECT else "Remove it."
            self.problems.append(f"{name} belongs to another script than {self.script.name}. {remedy}")
        elif candidates:
            self.problems.append(f"{name} could be {some_of(f'--{other}' for other in candidates)}. Write it in full.")
        else:
            remedy = suggestion(name, (f"--{other}" for other in known)) or " Remove it."
            self.problems.append(f"{self.script.name} has no flag {name}.{remedy}")
        return None

    def _take(self, flag: str, values: list[Word]) -> None:
        self._check_quotes(flag, values)
        if flag == "hub_token":
            self._tokens += [value.text for value in values if len(value.text) >= _SHORTEST_TOKEN]
        if self._of_any_script[flag] is False:
            self._reject_strays(f"--{flag}", values, "It takes no value: write it alone, or leave it out.")
            values = []
        elif not values:
            values = [_NO_VALUE]
        elif flag not in TAKE_SEVERAL:
            self._reject_strays(f"the value of --{flag}", values[1:], "Put a value that has spaces in quotes.")
            values = values[:1]
        self.typed[flag] = values

    def _check_quotes(self, flag: str, values: list[Word]) -> None:
        """Checked for unused flags too, because a misplaced quote swallows the flags after it."""
        for word in values:
            if UNCLOSED_QUOTE in word.problems:
                self.problems.append(f"--{flag} {UNCLOSED_QUOTE}")
            elif any(inner in self._of_any_script for inner in re.findall(r"--(\w+)", word.text)):
                self.problems.append(f"--{flag} has another flag inside its value. Add the missing quote or space.")

    def _reject_strays(self, place: str, words: list[Word], remedy: str) -> None:
        problems = [f"The text after {place} {problem}" for word in words for problem in word.problems]
        if problems or any(word.text for word in words):
            self.problems += problems or [f"There is a stray word after {place}. {remedy}"]

    def is_overridden(self, setting: str, *flags: str) -> bool:
        """Whether the caller gave this setting. If so, `flags` are marked as read."""
        if setting in self.run.overrides:
            for flag in flags:
                self.unread.pop(flag, None)
        return setting in self.run.overrides

    def value(self, flag: str) -> Any:
        """What was typed, or else the script's default. None if there is neither, or if it is unreadable."""
        default = self.script.defaults.get(flag)
        if flag not in self.typed or flag in self.script.ignores:
            return default
        self.unread.pop(flag, None)
        if default is False:
            return True
        kind = NUMBER_TYPES.get(flag, str if default is None else type(default))
        values = tuple(self.parse(flag, word, kind) for word in self.typed[flag])
        if None in values:
            return None
        return values if flag in TAKE_SEVERAL else values[0]

    def parse(self, flag: str, word: Word, kind: type = str) -> Any:
        problems = word.problems
        if ACCESS_TOKEN.search(word.text) or any(token in word.text for token in ("--hub_token", *self._tokens)):
            problems = ("has an access token in its value, which nbkit must not store. Remove it.",)
        if problems:
            self.problems += [f"--{flag} {problem}" for problem in problems]
            return None
        try:
            value = _BOOLEANS[word.text.lower()] if kind is bool else kind(word.text)
            # Numbers get multiplied before the schema sees them, and must not overflow on the way.
            if kind is int and abs(value) >= 2**64:
                raise ValueError
        except (KeyError, ValueError):
            self.problems.append(f"--{flag} has a value that it cannot take. Give {_TYPE_NAMES[kind]}.")
            return None
        # These flags have argparse's type=bool, to which any text is true.
        if value is False and word.text:
            self.run.notes.append(f"--{flag} is off, as you wrote. The script would have read any value as True.")
        return value

    def put(self, setting: str, value: Any, flag: str) -> None:
        self.run.put(**{setting: value})
        if flag in self.typed:
            self.run.key_of[setting] = f"--{flag}"

    def copy(self, flag: str, setting: str, convert: Callable[[Any], Any] = lambda value: value) -> None:
        if not self.is_overridden(setting, flag):
            value = self.value(flag)
            self.put(setting, None if value is None else convert(value), flag)

    def choose(self, flag: str, text: str | None, choices: Mapping[str, Any]) -> Any:
        if text is not None and text.lower() not in choices:
            self.problems.append(f"--{flag} has a value that nbkit cannot use. Give one of {', '.join(choices)}.")
        return None if text is None else choices.get(text.lower())

    def copy_choice(self, flag: str, setting: str, choices: Mapping[str, Any]) -> None:
        self.copy(flag, setting, lambda text: self.choose(flag, text, choices))
