"""Cells and buttons take turns: JupyterLab can run a widget's callback in a thread, beside a cell that trains."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache

from nbkit.errors import Error
from nbkit.runtime import notebook_shell

# Held while a cell or a button works.
turn = threading.RLock()
# What views do to follow their runs, by a key for each.
after_each: dict[Hashable, Callable[[], None]] = {}
_waiting: deque[Callable[[], None]] = deque()


@cache
def watch() -> None:
    """From the running cell on."""
    if shell := notebook_shell():
        shell.events.register("pre_run_cell", _cell_starts)
        shell.events.register("post_run_cell", _cell_ends)
        _cell_starts()


def between_cells(action: Callable[[], None]) -> None:
    """Acts now, or else when the running cell ends."""
    _waiting.append(action)
    _run_waiting()


def refresh_views() -> None:
    for action in list(after_each.values()):
        # Its view shows the cause when it is next used. Here it would appear under an unrelated cell.
        with suppress(Error, OSError):
            action()


def _cell_starts(_: object = None) -> None:
    turn.acquire()


def _cell_ends(_: object = None) -> None:
    try:
        refresh_views()
    finally:
        # IPython does not always pair its two events.
        with suppress(RuntimeError):
            while True:
                turn.release()
        _run_waiting()


def _run_waiting() -> None:
    while _waiting and turn.acquire(blocking=False):
        try:
            _waiting.popleft()()
        finally:
            turn.release()
