"""Another trainer's keys. Each one that no reader asks for is reported, so none is lost in silence.

Any value could be a secret, so messages name keys and do not quote values.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from nbkit.errors import some_of, suggestion
from nbkit.importers.shell import Word, joined

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a table"}
_OFF = ("", "0", "0.0", "false", "none", "no", "[]", "{}")


@dataclass(frozen=True)
class Rules:
    """What to do with the keys that have no setting. Each text is a list of names, in which * stands for anything."""

    # Speed, memory, logs and files, which nbkit handles itself, and the options of features that are listed below.
    unneeded: str
    # Augmentations and regularisers. A run without them has the same length, rates, scale and layers.
    left_out: str
    # By what completes "nbkit ...".
    refused: Mapping[str, str]
    # The values, beside those that mean "off", that ask for what nbkit does anyway.
    harmless: Mapping[str, object] = field(default_factory=dict)


@dataclass(kw_only=True)
class Findings:
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    tables: list["Keys"] = field(default_factory=list)

    def report_unread(self, rules: Rules) -> None:
        unneeded, left_out, unknown = [], [], []
        for keys in self.tables:
            for key in keys.unread():
                if is_off(keys.values[key]) or _is_same(keys.values[key], rules.harmless.get(key)):
                    continue
                if reason := next((reason for reason, names in rules.refused.items() if is_among(key, names)), None):
                    self.problems.append(f"{keys.name(key)} cannot be followed: nbkit {reason}. Remove it.")
                elif is_among(key, rules.left_out):
                    left_out.append(keys.name(key))
                elif is_among(key, rules.unneeded):
                    unneeded.append(keys.name(key))
                elif keys.is_strict:
                    remedy = suggestion(keys.name(key), map(keys.name, keys.asked)) or " Remove it."
                    self.problems.append(f"nbkit does not know {keys.name(key)}.{remedy}")
                else:
                    close = get_close_matches(key, keys.asked - keys.values.keys(), n=1, cutoff=0.9)
                    unknown.append(keys.name(key) + (f" (did you mean {close[0]}?)" if close else ""))
        self.list("Not needed here", unneeded)
        self.list("Left out, which changes the result a little", left_out)
        self.list("Ignored, because nbkit does not know them", unknown)

    def list(self, heading: str, names: Iterable[str]) -> None:
        if listed := some_of(dict.fromkeys(names), most=200):
            self.notes.append(f"{heading}: {listed}.")


class Keys:
    """One table of a config. A key that it lacks is looked up in `parent`."""

    # The values that count as no value.
    _UNSET: tuple[object, ...] = (None, "")

    def __init__(self, values: Mapping[Any, Any], findings: Findings, prefix: str = "", parent: "Keys | None" = None):
        self.values = {str(key).strip().lower(): value for key, value in values.items()}
        self._findings, self._prefix, self._parent = findings, prefix, parent
        self.asked: set[str] = set()
        # What the user's file calls the keys that were renamed.
        self.spellings: Mapping[str, str] = {}
        # The trainers pass over an unknown key in a file, and stop at an unknown flag.
        self.is_strict = prefix == "--"
        findings.tables.append(self)

    def __contains__(self, key: str) -> bool:
        return self._holder(key) is not None

    def has_any(self, names: str) -> bool:
        """Whether this table itself has such a key, with any value."""
        return any(is_among(key, names) for key in self.values)

    def name(self, key: str) -> str:
        holder = self._holder(key) or self
        return holder._prefix + holder.spellings.get(key, key)[:60]

    def either(self, *keys: str) -> str:
        """The names of those that are given, for a message."""
        return " or ".join(self.name(key) for key in keys if key in self)

    def skip(self, *keys: str) -> None:
        self.asked.update(keys)
        if self._parent:
            self._parent.skip(*keys)

    def unread(self) -> list[str]:
        return [key for key in self.values if key not in self.asked]

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """Text is converted, because commands, YAML and the GUI's JSON give numbers so."""
        self.skip(key)
        if not (holder := self._holder(key)):
            return default
        value = holder.values[key]
        if isinstance(value, Word):
            self._findings.problems += [f"{self.name(key)} {problem}" for problem in value.problems]
            return default
        try:
            if kind not in (int, float) or not isinstance(value, bool):
                return _within_reason(_adapter(kind).validate_python(value))
        except ValueError:
            pass
        self.reject(key, _KINDS.get(kind, "it as the trainer's documentation does"))
        return default

    def several(self, key: str, kind: Any) -> list[Any]:
        """A list, or one value that stands for a list of one."""
        holder = self._holder(key)
        if holder and isinstance(holder.values[key], list):
            return self.get(key, list[kind], [])
        value = self.get(key, kind)
        return [] if value is None else [value]

    def choice(self, key: str, choices: Mapping[str, Any], default: str | None = None) -> Any:
        text = self.get(key, str, default)
        if text is not None and text.strip().lower() not in choices:
            self.reject(key, f"one of {', '.join(choices)}")
        return None if text is None else choices.get(text.strip().lower())

    def reject(self, key: str, wanted: str) -> None:
        self._findings.problems.append(f"{self.name(key)} has a value that nbkit cannot use. Give {wanted}.")

    def table(self, key: str, parent: "Keys | None" = None) -> "Keys":
        return Keys(self.get(key, dict, {}), self._findings, f"{self.name(key)}.", parent)

    def tables(self, key: str, parent: "Keys | None" = None) -> list["Keys"]:
        return [Keys(values, self._findings, f"{self.name(key)}.", parent) for values in self.several(key, dict)]

    def _holder(self, key: str) -> "Keys | None":
        if self.values.get(key) not in self._UNSET:
            return self
        return self._parent._holder(key) if self._parent else None


def flag_value(words: list[Word], takes_several: bool = False) -> Any:
    """A flag's words as a value for `Keys`. An unreadable one stays a `Word`, and is an error only if it is needed."""
    if (whole := joined(words)).problems:
        return whole
    if takes_several:
        return [word.text for word in words]
    return whole.text if words else True


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))


def _within_reason(value: Any) -> Any:
    """Numbers get multiplied before the schema sees them, and must not overflow on the way."""
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, int | float) and abs(each) >= 2**64:
            raise ValueError
    return value


def is_off(value: object) -> bool:
    if isinstance(value, dict | list):
        return not value
    return str(value).strip().lower() in _OFF


def is_among(key: str, names: str) -> bool:
    return any(fnmatchcase(key, name) for name in names.split())


def _is_same(value: Any, harmless: Any) -> bool:
    try:
        return float(value) == float(harmless)
    except (TypeError, ValueError, OverflowError):
        return isinstance(value, str | bool) and str(value).lower() == str(harmless).lower()
