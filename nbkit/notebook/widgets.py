"""ipywidgets' classes, made cheap to keep and easy to close.

A reloaded tab must fetch every open widget from the kernel, and each one usually brings a `Layout` and a `Style` widget
of its own. These share theirs, so style them with a class, and never through `.layout` or `.style`.
"""

from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import ipywidgets
from ipywidgets import Widget as Widget

from nbkit.notebook.internals import running_cell

# By class, with the cell that made it. A page that has lost an earlier cell's widgets can still show this cell's.
_shared: dict[type, tuple[str | None, Widget]] = {}
_made: WeakSet[Widget] = WeakSet()
# The widget that the browser last changed, and the same while `close` leaves it open. Each holds one at most.
_last_used: list[Widget] = []
_spared: list[Widget] = []


class _Sharing(ipywidgets.DOMWidget):
    def __init__(self, *arguments: Any, **traits: Any) -> None:
        for name in ("layout", "style"):
            if name not in traits and (trait := getattr(type(self), name, None)):
                traits[name] = _shared_one(trait.klass)
        super().__init__(*arguments, **traits)
        _made.add(self)

    def set_state(self, sync_data: dict[str, Any]) -> None:
        _last_used[:] = [self]
        super().set_state(sync_data)


class Accordion(_Sharing, ipywidgets.Accordion): ...


class Box(_Sharing, ipywidgets.Box): ...


class Button(_Sharing, ipywidgets.Button): ...


class Checkbox(_Sharing, ipywidgets.Checkbox): ...


class Dropdown(_Sharing, ipywidgets.Dropdown): ...


class HBox(_Sharing, ipywidgets.HBox): ...


class HTML(_Sharing, ipywidgets.HTML): ...


class SelectionSlider(_Sharing, ipywidgets.SelectionSlider): ...


class Text(_Sharing, ipywidgets.Text): ...


class Textarea(_Sharing, ipywidgets.Textarea): ...


class VBox(_Sharing, ipywidgets.VBox): ...


def close(*trees: Widget) -> None:
    """Close these and all within them. ipywidgets itself keeps every widget for as long as the kernel lives."""
    if not trees:
        return
    closing = [*_spared, *(widget for tree in trees for widget in _within(tree))]
    # Shift+Enter in a text box runs its cell again, and the last keys reach the kernel only after that.
    _spared[:] = [widget for widget in _last_used if widget in closing]
    closed = [widget for widget in closing if widget not in _spared]
    for widget in closed:
        widget.close()
    in_use = {part for widget in list(_made) if widget.comm for part in _parts_of(widget)}
    for part in {part for widget in closed for part in _parts_of(widget)} - in_use:
        part.close()


def _shared_one(kind: type) -> Widget:
    cell, part = _shared.get(kind, (None, None))
    if part is None or not part.comm or cell != running_cell():
        _shared[kind] = running_cell(), kind()
    return _shared[kind][1]


def _within(widget: Widget) -> Iterator[Widget]:
    yield widget
    for child in getattr(widget, "children", ()):
        yield from _within(child)


def _parts_of(widget: Widget) -> list[Widget]:
    return [getattr(widget, name) for name in ("layout", "style") if widget.has_trait(name)]
