"""The events that a trainer emits, beside messages and progress. Displays listen to them from above."""

from dataclasses import dataclass
from pathlib import Path

from nbkit.config import Config
from nbkit.storage.history import History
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
    # The step of the newest checkpoint in the run folder, and of the newest that Drive has had time to upload.
    written_step: int | None
    uploaded_step: int | None
    is_on_drive: bool
    saves_only_locally: bool
    # All that was measured so far; and the first and the newest gallery.
    measured: list[Measures]
    first: list[Sample]
    newest: list[Sample]
    # What is amiss with the run by its newest gallery, and what to do.
    verdict: str | None = None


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
