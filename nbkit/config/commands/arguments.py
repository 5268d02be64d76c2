"""Pairs the flags of a command with their values, as the script's argparse would."""

import re
from collections.abc import Iterator

from nbkit.config.commands.flags import DIRECT, TAKE_SEVERAL, UNNECESSARY
from nbkit.config.commands.invocation import Invocation, is_flag
from nbkit.config.commands.scripts import SCRIPTS
from nbkit.config.commands.tokens import holds_token
from nbkit.config.commands.variables import UNCLOSED_QUOTE, Word
from nbkit.errors import some_of, suggestion

_EVERY_FLAG = {flag: default for script in SCRIPTS.values() for flag, default in script.defaults.items()}
_NO_VALUE = Word("", ("has no value. Give it one, or remove it.",))


class Arguments:
    def __init__(self, invocation: Invocation) -> None:
        self.script = invocation.script
        self.changes_folder = invocation.changes_folder
        self.problems: list[str] = []
        self.typed: dict[str, list[Word]] = {}
        self.launcher: dict[str, list[Word]] = {}
        self._tokens: list[str] = []
        self._read_launcher(invocation.launcher_words)
        self._read_script(invocation.script_words)

    def problems_with(self, word: Word) -> tuple[str, ...]:
        if holds_token(word.text, self._tokens) or "--hub_token" in word.text:
            return ("has an access token in its value, which nbkit must not store. Remove it.",)
        return word.problems

    def _read_launcher(self, words: list[Word]) -> None:
        for name, values in _grouped(words):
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
        for name, values in _grouped(words):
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
        if flag in _EVERY_FLAG:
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
            self._tokens += [value.text for value in values]
        if _EVERY_FLAG[flag] is False:
            self._reject_strays(f"--{flag}", values, "It takes no value: write it alone, or leave it out.")
            values = []
        elif not values:
            values = [_NO_VALUE]
        elif flag not in TAKE_SEVERAL:
            self._reject_strays(f"the value of --{flag}", values[1:], "Put a value that has spaces in quotes.")
            values = values[:1]
        self.typed[flag] = values

    def _check_quotes(self, flag: str, values: list[Word]) -> None:
        """Even in a flag that is not needed, a quote out of place swallows others that are."""
        for word in values:
            if UNCLOSED_QUOTE in word.problems:
                self.problems.append(f"--{flag} {UNCLOSED_QUOTE}")
            elif any(inner in _EVERY_FLAG for inner in re.findall(r"--(\w+)", word.text)):
                self.problems.append(f"--{flag} has another flag inside its value. Add the missing quote or space.")

    def _reject_strays(self, place: str, words: list[Word], remedy: str) -> None:
        problems = [f"The text after {place} {problem}" for word in words for problem in word.problems]
        if problems or any(word.text for word in words):
            self.problems += problems or [f"There is a stray word after {place}. {remedy}"]


def _grouped(words: list[Word]) -> Iterator[tuple[str, list[Word]]]:
    """Each flag with the words up to the next one. Words before the first flag come under the name ""."""
    name = ""
    values: list[Word] = []
    for word in words:
        if not is_flag(word):
            values.append(word)
            continue
        yield name, values
        name = re.split(r"[^\w-]", word.text, maxsplit=1)[0]
        rest = word.text[len(name) :]
        values = [Word(rest.removeprefix("="), word.problems)] if rest or word.problems else []
    yield name, values
