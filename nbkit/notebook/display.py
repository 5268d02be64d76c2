"""Events in a notebook: a dashboard for each cell and run."""

import time
from collections.abc import Callable, Hashable
from pathlib import Path

from nbkit.events import Message
from nbkit.notebook.dashboard import Dashboard
from nbkit.notebook.internals import running_cell
from nbkit.notebook.live import LiveOutput
from nbkit.storage.history import History
from nbkit.training.status import RunChosen, RunReached, RunReturned

SECONDS_BETWEEN_UPDATES = 1.0
# Slow updates come less often, to stay within this share of the time.
SHARE_OF_TIME = 0.002

# Views that are told which run the notebook has turned to, and how far that has come.
run_listeners: dict[Hashable, Callable[[Path, History], None]] = {}


class Page:
    """A dashboard, and when to show it again."""

    def __init__(self, show: Callable[[Dashboard], None]) -> None:
        self._dashboard, self._show = Dashboard(), show
        self._due: float | None = None
        self._shows_a_task = False

    def __call__(self, event: object) -> None:
        dashboard, now = self._dashboard, time.monotonic()
        was_training, task_before = dashboard.is_training, dashboard.task
        dashboard.take(event)
        # A task that is over within a second is not worth a display of its own.
        if self._due is None:
            self._due = now + SECONDS_BETWEEN_UPDATES if dashboard.has_only_a_task else now
        # These are shown at once, because the next event may be minutes away.
        is_urgent = (
            isinstance(event, Message | RunReturned)
            or dashboard.is_training != was_training
            or (dashboard.task and dashboard.task.total is None and dashboard.task != task_before)
            or (self._shows_a_task and not dashboard.task and not dashboard.is_training)
        )
        if is_urgent or (now >= self._due and (dashboard.task or dashboard.is_training)):
            dashboard.update_charts()  # They keep to a share of the time of their own.
            started = time.monotonic()
            self._show(dashboard)
            cost = time.monotonic() - started
            self._shows_a_task = dashboard.task is not None
            self._due = now + max(SECONDS_BETWEEN_UPDATES, cost / SHARE_OF_TIME)


class _Display:
    """One for the process, so that a trainer which was made in one cell reports to the cell that uses it."""

    def __init__(self) -> None:
        self._cell: str | None = None
        # This cell's, by run folder. What comes before any run is chosen joins the first run's page.
        self._pages: dict[Path, Page] = {}
        self._page = _new_page()

    def __call__(self, event: object) -> None:
        if isinstance(event, RunReached):
            announce_run(event.folder, event.history)
            return
        if self._cell != running_cell():
            self._cell, self._page, self._pages = running_cell(), _new_page(), {}
        if isinstance(event, RunChosen):
            self._page = self._pages.setdefault(event.folder, _new_page() if self._pages else self._page)
        else:
            self._page(event)


def _new_page() -> Page:
    output = LiveOutput()

    def show(dashboard: Dashboard) -> None:
        output.set(dashboard.html(), dashboard.text(), is_final=not dashboard.is_training)
        if not output.is_shown:
            output.show()

    return Page(show)


show_event = _Display()


def announce_run(folder: Path, history: History) -> None:
    for listener in list(run_listeners.values()):
        listener(folder, history)
