"""One setting's place in the form: its input, and under that its help or what is wrong with it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ipywidgets as widgets

from nbkit import sheet
from nbkit.config.commands.tokens import without_tokens
from nbkit.config.declaring import without_secrets
from nbkit.config.fields import Field
from nbkit.storage.run_settings import LOCATIONS
from nbkit.ui import parts

_YES_OR_NO: dict[str, Any] = {"no": False, "yes": True}


class Entry:
    def __init__(self, field: Field, changed: Callable[[str, Any], None], label: str = "", help: str = "") -> None:
        """`changed` is given None for an input that was emptied."""
        self._field, self._changed, self._is_being_set = field, changed, False
        self._help = help or field.help + " One on each line." * field.takes_several
        self.input, self._note = parts.labelled(_input(field), label or field.name), widgets.HTML()
        self.input.observe(self._typed, "value")
        self.widget = widgets.VBox([self.input, self._note])

    def set(self, value: Any) -> None:
        if isinstance(self.input, widgets.Dropdown):
            value = self._field.default if value is None else value
            self._put("" if value is None else value)
        else:
            several = value if isinstance(value, tuple | list) else [] if value is None else [value]
            self._put("\n".join(map(str, several)))

    def say(self, mistake: str | None, caution: str | None) -> None:
        parts.mark(self.widget, "wrong", bool(mistake))
        style = f"font-size:85%;color:{sheet.BAD if mistake else sheet.CAUTION}" if mistake or caution else sheet.MUTED
        self._note.value = sheet.text(mistake or caution or self._help, style)

    def add(self, *beside: widgets.Widget, under: tuple[widgets.Widget, ...] = ()) -> None:
        self.widget.children = [parts.row(self.input, *beside), self._note, *under]

    def _put(self, shown: Any) -> None:
        self._is_being_set = True
        try:
            self.input.value = shown
        finally:
            self._is_being_set = False

    def _typed(self, change: dict[str, Any]) -> None:
        if self._is_being_set:
            return
        if isinstance(value := change["new"], str):
            # A notebook is saved with what its inputs hold.
            lines = [self._without_secrets(line) for line in value.split("\n")]
            self._put("\n".join(lines))
            given = [line.strip() for line in lines if line.strip()]
            value = (given if self._field.takes_several else "".join(given)) or None
        self._changed(self._field.name, value)

    def _without_secrets(self, line: str) -> str:
        with suppress(ValueError):
            if self._field.name in LOCATIONS and ("?" in line or "@" in line):
                line = without_secrets(line)
        return without_tokens(line)


def _input(field: Field) -> widgets.Widget:
    if field.kind == "boolean" or field.choices:
        options: dict[str, Any] = {"automatic": ""} if field.default is None else {}
        options |= {choice: choice for choice in field.choices} if field.choices else _YES_OR_NO
        return widgets.Dropdown(options=list(options.items()))
    usual = "automatic" if field.name == "steps" else "" if field.default in (None, ()) else str(field.default)
    # Numbers are typed as text too, which lets a field be empty, or hold 1e-4.
    return widgets.Textarea(placeholder=usual, rows=2) if field.takes_several else widgets.Text(placeholder=usual)
