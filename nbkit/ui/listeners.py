"""Showing the trainer's events, in a terminal or in a notebook."""

import time
from typing import Any

from tqdm import tqdm

from nbkit import sheet
from nbkit.training.events import Event, Note, Progress, Report
from nbkit.training.gallery import Gallery
from nbkit.training.history import StepRecord
from nbkit.ui.kernel import notebook_shell, running_cell

SECONDS_BETWEEN_UPDATES = 0.5


def screen() -> Report:
    return NotebookListener() if notebook_shell() else TerminalListener()


class TerminalListener:
    def __init__(self) -> None:
        self._task = ""
        self._bar: Any = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, StepRecord):
            return
        if self._bar is not None and not (isinstance(event, Progress) and event.task == self._task):
            self._bar.close()
            self._bar = None
        match event:
            case Note(text):
                print(text, flush=True)
            case Gallery() if event:
                print(f"Drew the samples of step {event[0].step}.", flush=True)
            case Progress(task, done, total, detail):
                if self._bar is None:
                    # disable=None keeps bars out of log files.
                    self._task, self._bar = task, tqdm(desc=task, initial=done, total=total, leave=False, disable=None)
                self._bar.set_postfix_str(detail, refresh=False)
                self._bar.update(done - self._bar.n)


class NotebookListener:
    """A cell gets a line for each task and one gallery, all updated in place, and none a widget."""

    def __init__(self) -> None:
        self._cell: str | None = None
        self._displays: dict[str, Any] = {}
        self._first_seen: dict[str, tuple[float, int]] = {}
        self._first_gallery = Gallery()
        self._updated_at = 0.0
        self._latest: Progress | None = None

    def __call__(self, event: Event) -> None:
        if self._cell != running_cell():
            self._cell, self._displays, self._first_seen, self._latest = running_cell(), {}, {}, None
            self._first_gallery = Gallery()
        match event:
            case Note(text):
                self._show_progress()
                print(text, flush=True)
            case Gallery():
                self._show("gallery", Gallery(self._first_gallery + event)._repr_html_())
                self._first_gallery = self._first_gallery or event
            case Progress():
                self._first_seen.setdefault(event.task, (time.monotonic(), event.done))
                self._latest = event
                if event.done in (0, event.total) or time.monotonic() - self._updated_at > SECONDS_BETWEEN_UPDATES:
                    self._show_progress()

    def _show_progress(self) -> None:
        if (progress := self._latest) is None:
            return
        self._latest, self._updated_at = None, time.monotonic()
        words = [f"{progress.task}: {progress.done} of {progress.total}", progress.detail]
        since, done_then = self._first_seen[progress.task]
        if progress.done == progress.total:
            del self._first_seen[progress.task]
        elif progress.done > done_then:
            seconds_each = (self._updated_at - since) / (progress.done - done_then)
            words.append(f"{tqdm.format_interval(seconds_each * (progress.total - progress.done))} left")
        bar = f'<progress value="{progress.done}" max="{progress.total}" style="width:min(100%,30em)"></progress>'
        self._show(progress.task, sheet.text(" · ".join(filter(None, words))) + bar)

    def _show(self, name: str, html: str) -> None:
        from IPython.display import HTML, display

        if name in self._displays:
            self._displays[name].update(HTML(html))
        else:
            self._displays[name] = display(HTML(html), display_id=True)
