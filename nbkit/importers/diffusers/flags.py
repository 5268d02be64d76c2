"""Parses a command's flags as the script's argparse would, and copies them into settings.

argparse itself stops at the first mistake, and quotes the value, which could be an access token.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from nbkit.errors import some_of, suggestion
from nbkit.families.other_trainers import Script
from nbkit.importers.diffusers.tables import DIRECT, NUMBER_TYPES, TAKE_SEVERAL, UNNECESSARY
from nbkit.importers.keys import Keys, flag_value
from nbkit.importers.shell import UNCLOSED_QUOTE, Invocation, Word, grouped, joined
from nbkit.importers.translation import ACCESS_TOKEN, Translation, records

_NO_VALUE = Word("", ("has no value. Give it one, or remove it.",))
_HAS_TOKEN = Word("", ("has an access token in its value, which nbkit must not store. Remove it.",))
# A shorter --hub_token is a placeholder, such as "x" or "token", that may also be a word of a prompt.
_SHORTEST_TOKEN = 6


class Flags(Keys):
    """The flags that were typed after the script's name. Those before it are in `launcher`.

    A flag is parsed only when a setting needs it, so a bad value in an overridden or unused flag is no error.
    """

    _UNSET = (None,)

    def __init__(self, run: Translation, script: Script, invocation: Invocation) -> None:
        super().__init__({}, run, "--")
        self.run, self.script, self.problems = run, script, run.problems
        self.launcher = Keys({}, run, "--")
        scripts = (each for record in records() for each in record.diffusers)
        self._of_any_script = {flag: default for each in scripts for flag, default in each.defaults.items()}
        self._read_launcher(invocation.launcher_words)
        self._read_script(invocation.script_words)

    def _read_launcher(self, words: list[Word]) -> None:
        command, flags = grouped(words)
        # An unset variable after the launcher may have been meant to hold its flags.
        self.problems += [f"The launcher {problem}" for problem in joined(command[1:]).problems]
        for name, values in flags:
            flag = name.lstrip("-").replace("-", "_")
            if flag in self.script.defaults and flag != "mixed_precision":
                self.problems.append(f"{name} stands before the script's name. Move it after {self.script.name}.")
            elif name.startswith("--"):
                self._check_quotes(flag, values)
                self.launcher.values[flag] = flag_value(values[:1] or [_NO_VALUE])

    def _read_script(self, words: list[Word]) -> None:
        strays, flags = grouped(words)
        self._reject_strays(self.script.name, strays, "Start each flag with --.")
        typed, tokens = {}, ["--hub_token"]
        for name, values in flags:
            if flag := self._identify(name):
                typed[flag] = self._taken(flag, values)
            if flag == "hub_token":
                tokens += [value.text for value in values if len(value.text) >= _SHORTEST_TOKEN]
        for flag, values in typed.items():
            text = joined(values, " ").text
            has_token = ACCESS_TOKEN.search(text) or any(token in text for token in tokens)
            self.values[flag] = _HAS_TOKEN if has_token else flag_value(values, flag in TAKE_SEVERAL)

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

    def _taken(self, flag: str, values: list[Word]) -> list[Word]:
        """As many words as the flag takes."""
        self._check_quotes(flag, values)
        if self._of_any_script[flag] is False:
            self._reject_strays(f"--{flag}", values, "It takes no value: write it alone, or leave it out.")
            return []
        if flag not in TAKE_SEVERAL:
            self._reject_strays(f"the value of --{flag}", values[1:], "Put a value that has spaces in quotes.")
            values = values[:1]
        return values or [_NO_VALUE]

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
            self.skip(*flags)
        return setting in self.run.overrides

    def value(self, flag: str) -> Any:
        """What was typed, or else the script's default. None if there is neither, or if it is unreadable."""
        default = self.script.defaults.get(flag)
        if flag not in self or flag in self.script.ignores:
            return default
        kind = NUMBER_TYPES.get(flag, str if default is None else type(default))
        # To argparse's type=bool, an empty text is false and any other is true.
        if default is True and self.values[flag] == "":
            self.skip(flag)
            return False
        value = self.get(flag, tuple[str, ...] if flag in TAKE_SEVERAL else kind)
        if value is False:
            self.run.notes.append(f"--{flag} is off, as you wrote. The script would have read any value as True.")
        return value

    def put(self, setting: str, value: Any, flag: str) -> None:
        self.run.put(**{setting: value})
        if flag in self:
            self.run.key_of[setting] = f"--{flag}"

    def copy(self, flag: str, setting: str, convert: Callable[[Any], Any] = lambda value: value) -> None:
        if not self.is_overridden(setting, flag):
            value = self.value(flag)
            self.put(setting, None if value is None else convert(value), flag)

    def copy_choice(self, flag: str, setting: str, choices: Mapping[str, Any]) -> None:
        self.run.choose(self, flag, setting, choices, self.script.defaults.get(flag))
