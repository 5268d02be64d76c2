"""The events that a trainer emits, beside messages and progress. Displays listen to them from above."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbkit.config import Config
from nbkit.storage.history import History, StepRecord
from nbkit.storage.run import Branch
from nbkit.storage.samples import Measures, Sample


@dataclass(frozen=True)
class Status:
    """Where the run stands. It refers to the trainer's own records, so it costs nothing to make."""

    name: str
    config: Config
    branch: Branch
    steps: int
    # 0 until a step has been timed.
    seconds_a_step: float
    # The step of the newest checkpoint in the run folder, and of the newest that is uploaded.
    written_step: int | None
    uploaded_step: int | None
    is_on_drive: bool
    is_on_hub: bool
    saves_only_locally: bool
    # All that was measured so far; and the first and the newest gallery.
    measured: list[Measures]
    first: list[Sample]
    newest: list[Sample]
    # What is amiss with the run by its newest gallery, and what to do.
    verdict: str | None = None
    # The most bytes that were reserved, and all that the GPU has.
    gpu_memory: tuple[int, int] | None = None


@dataclass(frozen=True)
class StatusChange:
    """How a status differs from the one before. A whole one has the run's history and pictures."""

    values: dict[str, Any]
    # The steps from this number on, and the branch's other parts.
    first: int
    records: list[StepRecord]
    model: str
    checkpoints: list[str]


class StatusRelay:
    """One on each side carries statuses between processes. What has not changed stays the same object."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._branch = Branch(History(""), [])

    def change_to(self, status: Status) -> StatusChange:
        values = {name: value for name, value in vars(status).items() if self._values.get(name, self) is not value}
        values.pop("branch")
        history, known = status.branch.history, self._branch.history
        # Skipped steps may have been taken back.
        first = min(len(history), len(known))
        while first and history[first - 1] is not known[first - 1]:
            first -= 1
        self.applied(change := StatusChange(values, first, history[first:], history.model, status.branch.checkpoints))
        return change

    def applied(self, change: StatusChange) -> Status:
        branch = self._branch
        branch.history[change.first :], branch.checkpoints[:] = change.records, change.checkpoints
        branch.history.model = change.model
        self._values |= change.values
        return Status(branch=branch, **self._values)


@dataclass(frozen=True)
class RunChosen:
    """The events that follow are about this run."""

    folder: Path


@dataclass(frozen=True)
class SamplesGenerated:
    step: int


@dataclass(frozen=True)
class RunReturned:
    """`run()` has paused, finished or failed, and the process may end soon."""


@dataclass(frozen=True)
class RunReached:
    """How far a run has come, for views of it in other cells."""

    folder: Path
    history: History
