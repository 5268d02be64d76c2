"""The one exception that a user's mistake raises."""

from collections.abc import Iterable
from difflib import get_close_matches

# A form fills this in when it shows itself in a notebook.
labels_on_screen: dict[str, str] = {}


class Error(Exception):
    """A problem that the user can fix. The message gives the cause, then the remedy."""

    __module__ = "nbkit"

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of a traceback through nbkit's insides.
        return [f"nbkit.Error: {self}"]


def label(setting: str) -> str:
    """What a message calls a setting: the label that the form gives it, if a form is on the screen."""
    return labels_on_screen.get(setting, setting)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no known name is close."""
    matches = get_close_matches(name, list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def listed(names: Iterable[str], last: str = "and") -> str:
    *others, final = names
    return f"{', '.join(others)} {last} {final}" if others else final


def some_of(names: Iterable[str], most: int = 5) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
