"""The record of every step so far. Its length is the run's step count."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from nbkit.seeds import digest
from nbkit.storage.tensor_files import State, Tensors


@dataclass(frozen=True)
class StepRecord:
    step: int
    # NaN for a step that was skipped because its loss or gradients were not finite.
    loss: float
    learning_rate: float

    @property
    def skipped(self) -> bool:
        return math.isnan(self.loss)


class History(list[StepRecord]):
    # An update failed halfway, so the weights belong to no step and must never be saved.
    is_torn = False

    @contextmanager
    def changing(self) -> Iterator[None]:
        self.is_torn = True
        yield
        self.is_torn = False

    def skipped(self, of_the_last: int | None = None) -> int:
        return sum(record.skipped for record in self[-(of_the_last or 0) :])

    def has_updates(self) -> bool:
        return not all(record.skipped for record in self)

    def should_have_learned(self, step: int) -> bool:
        """A warm-up starts at a rate of zero."""
        return any(record.learning_rate for record in self[:step])

    def forget_last_skips(self) -> None:
        while self and self[-1].skipped:
            self.pop()

    def recent_loss(self) -> float:
        """One step's loss is mostly its timestep's, so average the latest."""
        losses = [record.loss for record in self[-50:] if not record.skipped]
        return sum(losses) / len(losses) if losses else math.nan

    def lineage(self, model: str, step: int) -> str:
        """Names the weights at a step by the base model and the losses that led to them."""
        return digest(model, step, [(record.loss, record.learning_rate) for record in self[:step]])[:8]

    def state_dict(self) -> Tensors:
        losses = torch.tensor([record.loss for record in self], dtype=torch.float64)
        rates = torch.tensor([record.learning_rate for record in self], dtype=torch.float64)
        return {"loss": losses.nan_to_num(), "skipped": losses.isnan(), "learning_rate": rates}

    def load_state_dict(self, state: State) -> None:
        losses = state["loss"].masked_fill(state["skipped"], math.nan)
        rows = zip(losses.tolist(), state["learning_rate"].tolist(), strict=True)
        self[:] = [StepRecord(step, loss, rate) for step, (loss, rate) in enumerate(rows, start=1)]
