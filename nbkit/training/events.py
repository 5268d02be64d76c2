"""What the trainer reports. It displays nothing itself; listeners do."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from nbkit.training.gallery import Gallery
from nbkit.training.history import StepRecord

T = TypeVar("T")


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Progress:
    task: str
    done: int
    total: int
    detail: str = ""


@dataclass(frozen=True)
class RunReturned:
    """`run()` has paused, finished or failed, and the process may end soon."""


Event = Note | Progress | Gallery | StepRecord | RunReturned
Report = Callable[[Event], None]


def tracked(task: str, items: Sequence[T], report: Report) -> Iterator[T]:
    for done, item in enumerate(items):
        report(Progress(task, done, len(items)))
        yield item
    report(Progress(task, len(items), len(items)))
