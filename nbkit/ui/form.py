"""The settings form, generated from the schema. It uses only what ipywidgets 7 and 8 share."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from nbkit import demo, sheet
from nbkit.config import Config
from nbkit.config.fields import Field, fields_by_group
from nbkit.config.toml import RUN_SETTINGS
from nbkit.errors import Error
from nbkit.storage.checkpoints import CHECKPOINTS
from nbkit.storage.run_settings import read_run_settings
from nbkit.ui.drive import runs_folder
from nbkit.ui.kernel import running_cell

_YES_OR_NO: dict[str, Any] = {"no": False, "yes": True}
_DEMO = {"model": demo.NAME, "data": demo.NAME, "output": demo.NAME}

# What was entered in this kernel, by runs folder, so that running the form's cell again keeps it.
_entered: dict[Path, dict[str, Any]] = {}


class Form:
    """Shows itself, and gives what it holds as `form.config`.

    Run all reads a form before anyone can touch it, so it opens on what was last entered, or else on the
    latest run in the runs folder, or else on the demo.
    """

    def __init__(self) -> None:
        self._runs = runs_folder()
        groups = fields_by_group()
        self._settings = dict(_entered.get(self._runs) or _latest_run(self._runs) or _DEMO)
        self._status = widgets.HTML()
        first, *others = (widgets.VBox([self._row(field) for field in fields]) for fields in groups.values())
        folded = widgets.Accordion(others)
        for number, title in enumerate(list(groups)[1:]):
            folded.set_title(number, title)
        folded.selected_index = None
        self.widget = widgets.VBox([first, self._status, folded], layout={"max_width": "52em"})

        self._show_status()
        self._shown_in = running_cell()
        if self._shown_in:
            display(self.widget)

    def _ipython_display_(self) -> None:
        if self._shown_in is None or self._shown_in != running_cell():
            display(self.widget)

    @property
    def config(self) -> Config:
        """The form's settings. An `output` that is only a name is a folder in the runs folder."""
        config = Config(**self._settings)
        return config.replace(output=self._runs / Path(config.output).expanduser())

    def _changed(self, field: Field, entered: Any) -> None:
        self._settings[field.name] = _value(field, entered)
        if self._settings[field.name] is None:
            del self._settings[field.name]
        _entered[self._runs] = self._settings
        self._show_status()

    def _show_status(self) -> None:
        try:
            output = Path(self.config.output)
            state = "holds a run, which will carry on" if _holds_a_run(output) else "will hold a new run"
            self._status.value = sheet.text(f"{output} {state}.")
        except Error as error:
            self._status.value = f'<div style="color:#e0443e">{sheet.text(str(error))}</div>'

    def _row(self, field: Field) -> widgets.Widget:
        entry = _input(field, self._settings.get(field.name, field.default))
        entry.observe(lambda change: self._changed(field, change.new), "value")
        hint = field.help + (" One on each line." if field.takes_several else "")
        style = "font-size:85%;line-height:1.3;opacity:.75;margin:0 0 6px calc(12em / .85 + 8px)"
        return widgets.VBox([entry, widgets.HTML(f'<div style="{style}">{sheet.text(hint)}</div>')])


def _input(field: Field, value: Any) -> widgets.Widget:
    common = {"description": field.name, "style": {"description_width": "12em"}, "layout": {"width": "auto"}}
    if field.kind == "boolean" or field.choices:
        options: dict[str, Any] = {"automatic": ""} if field.default is None else {}
        options |= {choice: choice for choice in field.choices} if field.choices else _YES_OR_NO
        return widgets.Dropdown(options=list(options.items()), value="" if value is None else value, **common)
    if field.takes_several:
        return widgets.Textarea(
            "\n".join(map(str, value if isinstance(value, tuple | list) else [value] * bool(value))), **common
        )
    # Numbers are typed as text too, which lets a field be empty, or hold 1e-4.
    return widgets.Text("" if value is None else str(value), **common)


def _value(field: Field, entered: Any) -> Any:
    if not isinstance(entered, str):
        return entered
    if field.takes_several:
        return [line.strip() for line in entered.splitlines() if line.strip()] or None
    return entered.strip() or None


def _holds_a_run(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (RUN_SETTINGS, CHECKPOINTS))  # noqa: PTH110 (never raises)


def _latest_run(runs: Path) -> dict[str, Any] | None:
    """The settings last trained with. The user's own runs come before the demo's."""
    found = []
    for folder in filter(_holds_a_run, runs.glob("*")):
        with suppress(Error, OSError):
            config = Config(**read_run_settings(folder)).replace(output=folder.name)
            is_own = (config.model, config.data) != (demo.NAME, demo.NAME)
            last_used = max(entry.stat().st_mtime for entry in folder.iterdir())
            found.append((is_own, last_used, config.model_dump()))
    return max(found, key=lambda run: run[:2])[2] if found else None
