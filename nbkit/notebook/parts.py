"""What the widgets share. They use only what both ipywidgets 7 and 8 have."""

import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from IPython.display import display

from nbkit import events, markup
from nbkit.errors import Error
from nbkit.notebook import cells, widgets
from nbkit.notebook.display import Page, run_listeners
from nbkit.notebook.internals import DISCONNECTED, running_cell
from nbkit.seeds import digest

_STYLE = f"""<style>
.nbkit {{ max-width: 62em; width: 100%; }}
.nbkit .nbkit-hidden, .nbkit .nbkit-style {{ display: none !important; }}
.nbkit .widget-box {{ overflow: visible; }}
.nbkit .widget-html, .nbkit .widget-html-content {{ line-height: 1.4 !important; min-width: 0; }}
.nbkit .widget-text, .nbkit .widget-textarea, .nbkit .widget-dropdown {{ width: auto; min-width: 0; }}
.nbkit .nbkit-row {{ flex-wrap: wrap; align-items: flex-end; }}
.nbkit .nbkit-row > :is(.widget-text, .widget-textarea, .widget-dropdown) {{ flex: 1 1 12em; }}
.nbkit .nbkit-row > .widget-text.nbkit-narrow {{ flex: 0 1 7em; }}
.nbkit .nbkit-row > .widget-slider {{ flex: 1 1 20em; }}
.nbkit .nbkit-grid {{ display: grid; gap: 6px 16px; }}
.nbkit .nbkit-grid {{ grid-template-columns: repeat(auto-fill, minmax(min(22em, 100%), 1fr)); }}
.nbkit .nbkit-cards {{ display: grid; gap: 12px; }}
.nbkit .nbkit-cards {{ grid-template-columns: repeat(auto-fill, minmax(min(12em, 45%), 1fr)); }}
.nbkit .nbkit-labelled {{ flex-wrap: wrap; height: auto; }}
.nbkit .nbkit-labelled > label {{ width: 100% !important; text-align: left; font-weight: 600; margin: 0; }}
.nbkit .nbkit-labelled > input, .nbkit .nbkit-labelled > select {{ height: 28px; }}
.nbkit .nbkit-labelled > textarea {{ font-family: inherit; resize: vertical; }}
.nbkit .nbkit-wrong :is(input, select, textarea) {{ border-color: {markup.BAD} !important; }}
.nbkit .widget-dropdown > select {{ appearance: auto; background-image: none; }}
.nbkit .widget-button {{ width: auto; }}
.nbkit .nbkit-busy {{ opacity: .5; pointer-events: none; }}
.nbkit .nbkit-dropped img {{ opacity: .25; }}
.nbkit.{DISCONNECTED} > * {{ display: none !important; }}
.nbkit.{DISCONNECTED}::before {{
  content: "The kernel has restarted. What you entered is kept: run this cell again to see it." !important;
  font: inherit !important; color: inherit !important; align-self: flex-start !important;
  border-left: 3px solid {markup.CAUTION}; padding: 2px 8px !important;
}}
</style>"""


# A second click of a double click arrives at once when the first one's work has ended.
DOUBLE_CLICK_SECONDS = 0.5
# The views of one kind that stay open, and the outputs that go on showing one view.
MOST_VIEWS, MOST_OUTPUTS = 6, 3
# A view's kind, and what it shows.
Key = tuple[str, Hashable]
# For each open view, the outermost box of each of its outputs, oldest first.
_views: dict[Key, list[widgets.VBox]] = {}


class Shown:
    """Shows its `widget` when it is made in a cell, and not again if it is also that cell's result."""

    widget: widgets.Widget

    def _static_html(self) -> str:
        """What a saved notebook shows in place of the widget."""
        raise NotImplementedError

    def _show(self) -> None:
        self._shown_in = running_cell()
        if self._shown_in:
            self._display()

    def _ipython_display_(self) -> None:
        if self._shown_in is None or self._shown_in != running_cell():
            self._display()

    def _display(self) -> None:
        show(self.widget, self._static_html())


def saved_copy(key: Key, html: str) -> str:
    """What a panel shows, for a saved notebook, which keeps no widget. It is hidden while the panel is there."""
    return f'<div class="{class_of(key)}-copy">{markup.page(html)}</div>'


def class_of(key: Key) -> str:
    return f"nbkit-{digest(repr(key))[:8]}"


def show(widget: widgets.Widget, static_html: str) -> None:
    view = view_of(widget) if widget.comm else {}
    display({**view, "text/html": static_html, "text/plain": "Run this cell to see its controls."}, raw=True)


def view_of(widget: widgets.Widget) -> dict[str, Any]:
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view}


def panel(*children: widgets.Widget, key: Key) -> widgets.VBox:
    """The outermost box of a view. It closes the last view with this key, and shows in that one's output too.

    A tab that is reloaded has the outputs that were last saved, which may be of an earlier Run all.
    """
    cells.watch()
    name = class_of(key)
    hiding = f"<style>body:has(.{name}:not(.{DISCONNECTED})) .{name}-copy {{ display: none; }}</style>"
    box = widgets.VBox([widgets.HTML(_STYLE + hiding).add_class("nbkit-style"), *children])
    box.add_class("nbkit").add_class(name)
    older = _views.pop(key, [])
    replaced = older[-1].children if older else ()
    _views[key] = kept = [*older, box][-MOST_OUTPUTS:]
    for each in older:
        each.children = box.children if each in kept else ()
    widgets.close(*replaced, *(each for each in older if each not in kept))
    for oldest in [each for each in _views if each[0] == key[0]][:-MOST_VIEWS]:
        cells.after_each.pop(oldest, None)
        run_listeners.pop(oldest, None)
        widgets.close(*_views.pop(oldest))
    return box


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children).add_class("nbkit-row")


def replace_children(box: widgets.Box, children: list[widgets.Widget]) -> None:
    """Closes those that go."""
    before, box.children = box.children, children
    widgets.close(*(child for child in before if child not in children))


def labelled(entry: widgets.Widget, label: str) -> widgets.Widget:
    """ipywidgets 7 reads `label` as HTML, so it must not be the user's text."""
    entry.description = label
    return entry.add_class("nbkit-labelled")


def folded(title: str, *children: widgets.Widget) -> widgets.Accordion:
    fold = widgets.Accordion([widgets.VBox(children)])
    fold.set_title(0, title)
    fold.selected_index = None
    return fold


def when_chosen(entry: widgets.Widget, action: Callable[[Any], None]) -> None:
    """For an input whose empty value is no choice."""
    entry.observe(lambda change: action(change.new) if change.new else None, "value")


def mark(widget: widgets.Widget, name: str, is_on: bool) -> None:
    (widget.add_class if is_on else widget.remove_class)(f"nbkit-{name}")


def set_visible(widget: widgets.Widget, is_visible: bool) -> None:
    mark(widget, "hidden", not is_visible)


@contextmanager
def reporting_to(message: widgets.HTML) -> Iterator[None]:
    """A callback's progress and errors would otherwise go to a log that nobody has open."""
    message.value = ""
    page = Page(lambda dashboard: setattr(message, "value", dashboard.html()))
    # A cell that runs beside this callback keeps its events.
    has_turn = cells.turn.acquire(blocking=False)
    try:
        with events.redirected(page) if has_turn else nullcontext():
            yield
    except Error as error:
        message.value = markup.notice(str(error), markup.BAD)
    except KeyboardInterrupt:
        message.value = markup.text("Stopped.")
    except Exception as error:
        message.value = markup.notice(f"That failed with {type(error).__name__}.", markup.BAD)
        raise
    finally:
        if has_turn:
            cells.turn.release()


def button(
    label: str,
    action: Callable[..., object],
    message: widgets.HTML,
    style: str = "",
    repeats: bool = False,
    arguments: Callable[[], Iterable[object]] = tuple,
) -> widgets.Button:
    """It acts when no cell is running, with the `arguments` of the moment of the click.

    Unless it `repeats`, a double click acts once.
    """
    ended_at = -math.inf

    def act(*given: object) -> None:
        nonlocal ended_at
        try:
            with reporting_to(message):
                action(*given)
        finally:
            made.remove_class("nbkit-busy")
            ended_at = time.perf_counter()

    def clicked(_: widgets.Button) -> None:
        nonlocal ended_at
        if repeats or time.perf_counter() - ended_at >= DOUBLE_CLICK_SECONDS:
            press, ended_at = partial(act, *arguments()), math.inf
            made.add_class("nbkit-busy")
            cells.between_cells(press)

    made = widgets.Button(description=label, button_style=style)
    made.on_click(clicked)
    return made


def set_options(choice: widgets.Dropdown, prompt: str, options: Mapping[str, str]) -> None:
    """For a dropdown that acts on a choice, and then shows its prompt again. A value of None would show as blank."""
    if choice.options:
        choice.index = 0
    if tuple(choice.options) != (listed := ((prompt, ""), *options.items())):
        choice.options = listed
    choice.index = 0
