"""Where events are shown: in a terminal, or in a notebook as one display for each cell, updated in place."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nbkit import progress
from nbkit.training.events import Event, Note, Report, RunReturned
from nbkit.ui.dashboard import Dashboard
from nbkit.ui.kernel import notebook_shell, running_cell
from nbkit.ui.terminal import Terminal

SECONDS_BETWEEN_UPDATES = 1.0
# Updates thin out as they get dearer, to stay within this share of the time.
SHARE_OF_TIME = 0.003

Show = Callable[[Dashboard], None]


class _Page:
    """A dashboard, and when to show it again."""

    def __init__(self, show: Show) -> None:
        self._dashboard, self._show = Dashboard(), show
        self._due: float | None = None
        self._shows_a_task = False

    def __call__(self, event: Event) -> None:
        dashboard, now = self._dashboard, time.monotonic()
        was_training, task_before = dashboard.is_training, dashboard.task
        dashboard.take(event)
        # A task that is over within a second is not worth a display of its own.
        self._due = self._due or now + SECONDS_BETWEEN_UPDATES * dashboard.has_only_a_task
        # No event may follow these for minutes.
        is_urgent = (
            isinstance(event, Note | RunReturned)
            or dashboard.is_training != was_training
            or (dashboard.task and dashboard.task.total is None and dashboard.task != task_before)
            or (self._shows_a_task and not dashboard.task and not dashboard.is_training)
        )
        if is_urgent or (now >= self._due and (dashboard.task or dashboard.is_training)):
            self._show(dashboard)
            self._shows_a_task = dashboard.task is not None
            self._due = now + max(SECONDS_BETWEEN_UPDATES, (time.monotonic() - now) / SHARE_OF_TIME)


class _CellDisplay:
    """Plain HTML and no widget, so a saved notebook still shows it."""

    def __init__(self) -> None:
        self._handle = None

    def __call__(self, dashboard: Dashboard) -> None:
        from IPython.display import display

        content = {"text/html": dashboard.html(), "text/plain": dashboard.text()}
        if self._handle is None:
            self._handle = display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)


class _Screen:
    """One for the process, so that a trainer which was made in one cell reports to the cell that uses it."""

    def __init__(self) -> None:
        self.diverted: Report | None = None
        self._terminal, self._page = Terminal(), _Page(_CellDisplay())
        self._cell: str | None = None

    def __call__(self, event: Event) -> None:
        if self.diverted:
            self.diverted(event)
        elif notebook_shell() is None:
            self._terminal(event)
        else:
            if self._cell != running_cell():
                self._cell, self._page = running_cell(), _Page(_CellDisplay())
            self._page(event)


_screen = _Screen()


def screen() -> Report:
    progress.watch(_screen)
    return _screen


@contextmanager
def diverted(show: Show) -> Iterator[None]:
    """For a widget's callback, which has no cell to show anything in."""
    before, _screen.diverted = _screen.diverted, _Page(show)
    try:
        screen()
        yield
    finally:
        _screen.diverted = before
