"""The record of every step so far. Its length is the run's step count."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from nbkit.storage.checksummed import ChecksummedFile

# A short lineage hashes its step's number and then all steps so far, which takes quadratic time over a run's galleries.
# So past this step new files get a long one, from a hash chain. A reader tells the two kinds apart by their length.
_CHAINED_AFTER, _SHORT, _LONG = 4096, 8, 10


@dataclass(frozen=True)
class StepRecord:
    step: int
    # NaN for a step that was skipped because its loss or gradients were not finite.
    loss: float
    learning_rate: float

    @property
    def skipped(self) -> bool:
        return math.isnan(self.loss)


class _Link(NamedTuple):
    record: StepRecord
    # Its loss and its rate as JSON, and the hash chain up to it.
    text: bytes
    chain: bytes


class History(list[StepRecord]):
    def __init__(self, model: str, records: Iterable[StepRecord] = ()) -> None:
        super().__init__(records)
        # The base model's identity.
        self.model = model
        self._links: list[_Link] = []

    @classmethod
    def read(cls, file: ChecksummedFile) -> "History":
        columns = (file.numbers(f"history/{name}") for name in ("loss", "skipped", "learning_rate"))
        rows = enumerate(zip(*columns, strict=True), start=1)
        records = (StepRecord(step, math.nan if skipped else loss, rate) for step, (loss, skipped, rate) in rows)
        return cls(file.details["model"], records)

    def lineage(self, step: int) -> str:
        """Identifies the weights at a step, by the base model and the losses that led to them."""
        return self._lineage(step, is_chained=step > _CHAINED_AFTER)

    def passed_through(self, step: int, lineage: str) -> bool:
        """Whether a file with this step and lineage is of these weights."""
        return lineage == self._lineage(step, is_chained=len(lineage) == _LONG)

    def _lineage(self, step: int, is_chained: bool) -> str:
        links, reached = self._links, min(step, len(self))
        # Steps may have been taken back, or replaced by a checkpoint's.
        if links and (len(links) > len(self) or self[len(links) - 1] is not links[-1].record):
            links.clear()
        for record in self[len(links) : reached]:
            text = json.dumps((record.loss, record.learning_rate)).encode()
            links.append(_Link(record, text, hashlib.sha256((links[-1].chain if links else b"") + text).digest()))
        head = f"[{json.dumps(self.model)}, {step}, [".encode()
        if is_chained:
            return hashlib.sha256(head + (links[reached - 1].chain if reached else b"")).hexdigest()[:_LONG]
        return hashlib.sha256(head + b", ".join(link.text for link in links[:reached]) + b"]]").hexdigest()[:_SHORT]

    def skipped(self, of_the_last: int | None = None) -> int:
        records = self[-of_the_last:] if of_the_last else self
        return sum(record.skipped for record in records)

    def has_updates(self) -> bool:
        return not all(record.skipped for record in self)

    def should_have_learned(self, step: int) -> bool:
        """False while the learning rate has been zero, as at the start of a warm-up."""
        return any(record.learning_rate for record in self[:step])

    def forget_last_skips(self) -> None:
        while self and self[-1].skipped:
            self.pop()

    def recent_loss(self) -> float:
        """A single step's loss depends mostly on its timestep, so average the latest."""
        losses = [record.loss for record in self[-50:] if not record.skipped]
        return sum(losses) / len(losses) if losses else math.nan
