"""The record of every step so far. Its length is the run's step count."""

import math
from dataclasses import dataclass

import torch

from nbkit.storage.files import Tensors


@dataclass(frozen=True)
class StepRecord:
    step: int
    # NaN for a step that was skipped because its loss or gradients were not finite.
    loss: float
    learning_rate: float


class History(list[StepRecord]):
    def skipped(self) -> int:
        return sum(math.isnan(record.loss) for record in self)

    def skipped_last(self, count: int) -> bool:
        return len(self) >= count and all(math.isnan(record.loss) for record in self[-count:])

    def recent_loss(self) -> float:
        """One step's loss is mostly its timestep's, so average the latest."""
        losses = [record.loss for record in self[-50:] if not math.isnan(record.loss)]
        return sum(losses) / len(losses) if losses else math.nan

    def state_dict(self) -> Tensors:
        return {
            name: torch.tensor([getattr(record, name) for record in self], dtype=torch.float64)
            for name in ("loss", "learning_rate")
        }

    def load_state_dict(self, state: Tensors) -> None:
        rows = zip(state["loss"].tolist(), state["learning_rate"].tolist(), strict=True)
        self[:] = [StepRecord(step, loss, rate) for step, (loss, rate) in enumerate(rows, start=1)]
