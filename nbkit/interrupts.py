"""Stop (SIGINT) and SIGTERM.

A step depends only on its number, so it can be abandoned at any time except while the weights are being updated. But
an exception raised at an arbitrary point can be swallowed by a destructor, or skip a library's clean-up. So within
`run()` the first signal only sets a flag, which is checked before each block of the model, and during downloads.
"""

import _thread
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_received: list[int] = []


class Stopped(KeyboardInterrupt):
    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of a traceback.
        return ["Stopped. No file is harmed; run the cell again to carry on."]


def is_asked_to_stop() -> bool:
    return bool(_received)


def stop_if_asked(*_: object) -> None:
    if _received:
        raise Stopped


def stop_pressed_twice() -> bool:
    """SIGTERM does not count: launchers repeat it, and must not cut the save short."""
    return _received.count(signal.SIGINT) > 1


@contextmanager
def pausable() -> Iterator[None]:
    """A second Stop interrupts at once. SIGTERM has its usual effect when the block has ended."""

    def receive(number: int, _: object) -> None:
        _received.append(number)
        if number == signal.SIGINT and stop_pressed_twice():
            raise Stopped

    try:
        with _handled(signal.SIGINT, receive), _handled(signal.SIGTERM, receive):
            yield
    finally:
        terminated = signal.SIGTERM in _received
        _received.clear()
        if terminated:
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver a Stop that arrives within the block when the block has ended."""
    handler, presses = signal.getsignal(signal.SIGINT), []
    with _handled(signal.SIGINT, lambda *_: presses.append(True)):
        yield
    for _ in presses:
        if callable(handler):
            handler(signal.SIGINT, None)


@contextmanager
def without_traceback() -> Iterator[None]:
    """Outside `run()`, Stop ends the cell with one line in place of a traceback."""
    before = sys.unraisablehook

    def press_again_if_swallowed(failure: Any) -> None:
        if issubclass(failure.exc_type, KeyboardInterrupt):
            # A destructor was running. Raising from here would be swallowed too.
            threading.Timer(0.01, _thread.interrupt_main).start()
        else:
            before(failure)

    try:
        sys.unraisablehook = press_again_if_swallowed
        yield
    except KeyboardInterrupt:
        raise Stopped from None
    finally:
        sys.unraisablehook = before


@contextmanager
def _handled(number: int, handler: Callable[[int, Any], None]) -> Iterator[None]:
    before = signal.getsignal(number)
    if before is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        signal.signal(number, handler)
        yield
    finally:
        signal.signal(number, before)
