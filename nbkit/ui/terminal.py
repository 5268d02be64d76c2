"""The trainer's events in a terminal: lines of text, and one plain bar."""

from typing import Any

from tqdm import tqdm

from nbkit.progress import Progress
from nbkit.training.events import Event, Note, RunReturned, Status
from nbkit.training.gallery import Gallery


class Terminal:
    def __init__(self) -> None:
        self._task = ""
        self._bar: Any = None

    def __call__(self, event: Event) -> None:
        match event:
            case Note(text):
                self._close()
                print(text, flush=True)
            case Gallery() if event:
                self._close()
                print(f"Drew the samples of step {event[0].step}.", flush=True)
            case Status(history=history, steps=steps) if history:
                self._show("Training", len(history), steps, "step")
                if self._bar is not None and not self._bar.disable:
                    self._bar.set_postfix_str(f"loss {history.recent_loss():.4f}", refresh=False)
            case Progress() if not event.has_ended:
                self._show(event.task, event.done, event.total, event.detail or "it")
            case Progress() | RunReturned():
                self._close()

    def _show(self, task: str, done: int, total: int | None, unit: str) -> None:
        if task != self._task:
            self._close()
            style = None if total else "{desc}..."
            # disable=None keeps bars out of log files.
            self._bar = tqdm(
                desc=task, initial=done, total=total, unit=unit, bar_format=style, leave=False, disable=None
            )
            self._task = task
        self._bar.update(done - self._bar.n)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._task, self._bar = "", None
