"""The record of every step so far. Its length is the run's step count."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass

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


class _Hashes:
    """The losses and rates as JSON, with where each step ends in that, and the hash chain up to each step."""

    def __init__(self) -> None:
        self.text, self.ends, self.chain = bytearray(), [0], [b""]
        self.last: StepRecord | None = None

    def extend(self, records: list[StepRecord]) -> None:
        for record in records:
            pair = json.dumps((record.loss, record.learning_rate)).encode()
            self.text += b", " + pair if self.text else pair
            self.ends.append(len(self.text))
            self.chain.append(hashlib.sha256(self.chain[-1] + pair).digest())
            self.last = record


class History(list[StepRecord]):
    def __init__(self, model: str, records: Iterable[StepRecord] = ()) -> None:
        super().__init__(records)
        # The base model's identity.
        self.model = model
        self._hashes = _Hashes()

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
        # Steps may have been taken back, or replaced by a checkpoint's.
        if (count := len(self._hashes.ends) - 1) and (count > len(self) or self[count - 1] is not self._hashes.last):
            self._hashes, count = _Hashes(), 0
        hashes, step_reached = self._hashes, min(step, len(self))
        if step_reached > count:
            self._hashes = _Hashes()  # in case Stop comes halfway
            hashes.extend(self[count:step_reached])
            self._hashes = hashes
        head = f"[{json.dumps(self.model)}, {step}, [".encode()
        if is_chained:
            return hashlib.sha256(head + hashes.chain[step_reached]).hexdigest()[:_LONG]
        return hashlib.sha256(head + hashes.text[: hashes.ends[step_reached]] + b"]]").hexdigest()[:_SHORT]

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
