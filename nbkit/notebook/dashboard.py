"""The dashboard: the events that one cell has received so far, as a page of bounded size."""

import time
from collections import deque
from collections.abc import Iterator

import psutil

from nbkit import markup, runtime
from nbkit.events import Message, Progress
from nbkit.notebook.figures import grid, run_charts, settings_table, smoothed_losses, validation_charts
from nbkit.storage.samples import Sample
from nbkit.training.status import RunReturned, Status

MOST_LINES = 30
CHARTS_SHARE_OF_TIME = 0.004
# The first chart also imports matplotlib, which says nothing of the next one's cost.
SECONDS_AFTER_FIRST_CHARTS = 10.0
FIRST_CHARTED_STEP = 10


class Dashboard:
    def __init__(self) -> None:
        self.task: Progress | None = None
        self.is_training = False
        self._task_started = (0.0, 0)
        self._status: Status | None = None
        self._lines: deque[str] = deque(maxlen=MOST_LINES)
        self._details: deque[str] = deque(maxlen=MOST_LINES)
        self._samples: tuple[tuple[Sample, ...], str] = ((), "")
        self._charts = _Charts()

    def take(self, event: object) -> None:
        match event:
            case Message(lines, is_detail):
                (self._details if is_detail else self._lines).extend(lines)
            case Status():
                # Another trainer has other curves, even at the same step.
                if self._status and self._status.branch is not event.branch:
                    self._charts = _Charts()
                self._status, self.is_training, self.task = event, True, None
            case RunReturned():
                self.is_training, self.task = False, None
            case Progress():
                if not self.task or self.task.task != event.task:
                    self._task_started = (time.monotonic(), event.done)
                self.task = None if event.has_ended else event

    @property
    def has_only_a_task(self) -> bool:
        return not (self._status or self._lines or self._details)

    def update_charts(self) -> None:
        if self._status:
            self._charts.update(self._status, is_final=not self.is_training)

    def text(self) -> str:
        status = self._status
        position = [f"Step {len(status.branch.history)} of {status.steps}", status.verdict] if status else []
        return "\n".join([*self._lines, *filter(None, position)])

    def html(self) -> str:
        html = markup.lines(self._lines)
        if self._details:
            html += markup.folded("Details", "".join(map(markup.muted, self._details)))
        if status := self._status:
            # The task's place is kept, so that nothing jumps when one starts.
            task = f'<div style="height:2.6em">{self._task()}</div>' if self.is_training else ""
            verdict = markup.notice(status.verdict, markup.CAUTION) if status.verdict else ""
            html = self._headline(status) + verdict + task + self._charts.html + self._newest(status) + html
            html += markup.folded("Settings", settings_table(status.config.model_dump(exclude_defaults=True)))
        return markup.page(html if self.is_training else html + self._task())

    def _headline(self, status: Status) -> str:
        done = len(status.branch.history)
        state = "training" if self.is_training else "paused"
        if done >= status.steps:
            state = "finished"
        title = markup.title(f"{status.name}: step {done} of {status.steps}, {state}")
        bar = markup.bar(done / status.steps, markup.GOOD if state == "finished" else markup.ACCENT, height=8)
        return title + bar + markup.facts(self._facts(status))

    def _facts(self, status: Status) -> Iterator[tuple[str, str]]:
        history, seconds = status.branch.history, status.seconds_a_step
        if left := status.steps - len(history):
            yield "Time left", duration(seconds * left) if seconds else "measuring"
        if seconds:
            yield "Speed", f"{seconds:.1f} s a step" if seconds > 1 else f"{1 / seconds:.1f} steps/s"
        if self._charts.smoothed_loss:
            step, loss = self._charts.smoothed_loss
            yield "Loss, smoothed", f"{loss:.4f}" + ("" if step == len(history) else f" at step {step}")
            yield "Learning rate", f"{history[-1].learning_rate:.2g}"
        yield from _memory(status)
        safe = _safe_checkpoint(status)
        if status.saves_only_locally:
            safe += " (later ones are on this machine only)"
        yield "Safe checkpoint", safe

    def _task(self) -> str:
        if not (task := self.task):
            return ""
        if task.total is None:
            return markup.muted(f"{task.task}…") + '<progress style="display:block;height:8px"></progress>'
        amount = f"{task.done}%" if task.unit == "%" else f"{task.done} of {task.total} {task.unit}".strip()
        started, done_then = self._task_started
        if task.done > done_then and (elapsed := time.monotonic() - started) > 2:
            amount += f", {duration(elapsed / (task.done - done_then) * (task.total - task.done))} left"
        return markup.muted(f"{task.task}: {amount}") + markup.bar(task.done / task.total, markup.ACCENT, 4)

    def _newest(self, status: Status) -> str:
        samples = (*status.first, *status.newest)
        # Making the thumbnails is most of an update's cost.
        if [*map(id, samples)] != [*map(id, self._samples[0])]:
            self._samples = samples, grid(samples, suggested=None, largest=224)
        return self._samples[1]


class _Charts:
    """Plotting takes far longer than the rest of the page, so the charts are updated less often."""

    def __init__(self) -> None:
        self.html = ""
        # The step and the loss at which the smoothed curve ends, so that the number and the curve never disagree.
        self.smoothed_loss: tuple[int, float] | None = None
        self._plotted: tuple[int, int, int] | None = None
        self._validation: tuple[int, list[str]] = (0, [])
        self._due = 0.0

    def update(self, status: Status, is_final: bool) -> None:
        history, started = status.branch.history, time.monotonic()
        state = len(history), len(status.measured), len(status.branch.checkpoints)
        if state == self._plotted or not (is_final or (started >= self._due and len(history) >= FIRST_CHARTED_STEP)):
            return
        if len(status.measured) != self._validation[0]:
            self._validation = len(status.measured), validation_charts(status.measured, status.steps)
        is_first = not self.html
        self.html, self._plotted = run_charts(status.branch, status.steps, self._validation[1]), state
        self.smoothed_loss = next(reversed(smoothed_losses(history).items()), None)
        cost = time.monotonic() - started
        self._due = started + (SECONDS_AFTER_FIRST_CHARTS if is_first else cost / CHARTS_SHARE_OF_TIME)


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 90 else f"{seconds / 3600:.1f} h"


def _safe_checkpoint(status: Status) -> str:
    """Drive never confirms an upload, so on Drive this is never certain."""
    written, uploaded = status.written_step, status.uploaded_step
    if written is None:
        return "none yet"
    if status.is_on_hub:
        safe = "none yet" if uploaded is None else f"step {uploaded}"
        return safe if uploaded == written else f"{safe}; step {written} is not uploaded yet"
    if not status.is_on_drive:
        return f"none: step {written} is not on Drive" if runtime.is_colab() else f"step {written}"
    if uploaded == written:
        return f"probably step {uploaded}"
    if uploaded is None:
        return f"not known: step {written} may still be uploading"
    return f"probably step {uploaded}; step {written} may still be uploading"


def _memory(status: Status) -> Iterator[tuple[str, str]]:
    def share(used: int, total: int) -> str:
        return f"{used / 2**30:.1f} of {total / 2**30:.0f} GiB"

    if status.gpu_memory:
        yield "GPU memory, peak", share(*status.gpu_memory)
    # The machine's, since a run on several GPUs has several processes.
    host = psutil.virtual_memory()
    yield "RAM", share(host.total - host.available, host.total)
