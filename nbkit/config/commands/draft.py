"""The settings, notes and problems that gather while a command is read."""

from collections.abc import Callable, Mapping
from typing import Any

from nbkit.config.commands.arguments import Arguments
from nbkit.config.commands.flags import NUMBER_TYPES, TAKE_SEVERAL
from nbkit.config.commands.variables import Word
from nbkit.config.schema import Config, idle_settings
from nbkit.errors import Error

_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "": False}
_WANTED = {int: "a whole number", float: "a number", bool: "True or False"}
_REQUIRED_FLAGS = {
    "model": ("pretrained_model_name_or_path", "pretrained_teacher_model"),
    "data": ("instance_data_dir", "train_data_dir", "dataset_name"),
}


class Draft:
    """A flag is read only when a setting needs it, so one that is overridden or unnecessary cannot be at fault."""

    def __init__(self, arguments: Arguments, overrides: Mapping[str, Any]) -> None:
        self.arguments, self.script, self.typed = arguments, arguments.script, arguments.typed
        self.overrides = overrides
        self.problems = list(arguments.problems)
        self.notes: list[str] = []
        # Typed flags that nothing has dealt with yet. Whatever stays here is reported.
        self.unread = dict.fromkeys(self.typed)
        self.without_effect: list[str] = []
        self._settings: dict[str, Any] = {}
        self._flag_of: dict[str, str] = {}

    def __getitem__(self, setting: str) -> Any:
        """The value so far, overrides included."""
        return self.overrides.get(setting, self._settings.get(setting))

    def is_overridden(self, setting: str, *flags: str) -> bool:
        """If it is, the flags count as dealt with."""
        if setting in self.overrides:
            for flag in flags:
                self.unread.pop(flag, None)
        return setting in self.overrides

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
        if problems := self.arguments.problems_with(word):
            self.problems += [f"--{flag} {problem}" for problem in problems]
            return None
        try:
            value = _TRUTHS[word.text.lower()] if kind is bool else kind(word.text)
        except (KeyError, ValueError):
            self.problems.append(f"--{flag} has a value that it cannot take. Give {_WANTED[kind]}.")
            return None
        if value is False and word.text:
            self.notes.append(f"--{flag} is off, as you wrote. The script would have read any value as True.")
        return value

    def put(self, setting: str, value: Any, flag: str = "") -> None:
        if value is not None:
            self._settings[setting] = value
        if value is not None or flag in self.typed:
            self._flag_of[setting] = flag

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

    def finish(self) -> Config:
        config = self._validated()
        if config is None or self.problems:
            raise Error("\n".join(dict.fromkeys(self.problems)))
        idle = {name: self._flag_of.get(name, "") for name in idle_settings(config) if name not in self.overrides}
        self.without_effect += [flag for flag in idle.values() if flag in self.typed]
        untyped = [name for name, flag in idle.items() if flag not in self.typed]
        return config.replace(**{name: Config.model_fields[name].default for name in untyped})

    def _validated(self) -> Config | None:
        settings = self._settings | dict(self.overrides)
        for setting in ("model", "data", "output"):
            if setting not in settings:
                # A stand-in lets the other settings be checked in the same pass.
                settings[setting] = "missing"
                if setting not in self._flag_of:
                    flags = [f"--{flag}" for flag in _REQUIRED_FLAGS[setting] if flag in self.script.defaults]
                    remedy = f"Add {' or '.join(flags)}, or pass" if flags else "Pass"
                    self.problems.append(f"The command names no {setting}. {remedy} {setting}=... to from_command.")
        try:
            return Config(**settings)
        except Error as error:
            for line in str(error).splitlines():
                setting = line.split()[0]
                flag = None if setting in self.overrides else self._flag_of.get(setting)
                self.problems.append(f"--{flag}: {line}" if flag else line)
            return None
