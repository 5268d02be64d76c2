"""Events in a terminal: lines, and a progress bar."""

from typing import Any

from tqdm import tqdm

from nbkit.events import Message, Progress
from nbkit.storage.run import Branch
from nbkit.training.status import RunReturned, SamplesGenerated, Status


class Terminal:
    def __init__(self) -> None:
        self._task = ""
        self._verdict: str | None = None
        self._bar: Any = None

    def __call__(self, event: object) -> None:
        match event:
            case Message(lines):
                self._close()
                print(*lines, sep="\n", flush=True)
            case SamplesGenerated(step):
                self._close()
                print(f"Generated the samples of step {step}.", flush=True)
            case Status(branch=Branch(history=history), steps=steps, verdict=verdict) if history:
                if verdict and verdict != self._verdict:
                    self(Message((verdict,)))
                self._verdict = verdict
                self._show("Training", len(history), steps, "step")
                self._bar.set_postfix_str(f"loss {history.recent_loss():.4f}", refresh=False)
            case Progress() if not event.has_ended:
                self._show(event.task, event.done, event.total, event.unit or "it")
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


show_event = Terminal()
