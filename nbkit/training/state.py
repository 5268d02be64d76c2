"""All that a checkpoint holds of a run: the trained tensors, their average, the optimizer and the history."""

import math
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from itertools import chain
from typing import Any

import torch

from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.families.base import Family
from nbkit.interrupts import uninterrupted
from nbkit.loading.source import INDEX
from nbkit.model import Model
from nbkit.numerics.precision import TRAINED
from nbkit.storage import migrations
from nbkit.storage.checksummed import ChecksummedFile, StoredTensors, TensorMap, Tensors
from nbkit.storage.history import History, StepRecord
from nbkit.training.optimizer import Optimizer, learning_rates


class Update(Enum):
    APPLIED = auto()
    # Only fp16's loss scale was too high. It has been lowered, and the step should be repeated.
    RESCALED = auto()
    NOT_FINITE = auto()


class TrainState:
    def __init__(self, model: Model, config: Config, hparams: Hyperparameters) -> None:
        self._parameters, self._device = model.parameters, model.plan.device
        self._learning_rate = learning_rates(config, hparams)
        self.optimizer = Optimizer(model.parameters, model, config, hparams, model.memory.is_sharded)
        self.history = History(model.family.identity)
        self.base_configs = _configs(model.family)
        # The exponential moving average. It is empty until the first update, and without `ema`.
        self._average: Tensors = {}
        self._decay = config.ema_decay if config.ema else None
        # True after an update failed halfway, or `leave_device`. The state then is no step's, and must never be saved.
        self.is_inconsistent = False

    @property
    def step(self) -> int:
        return len(self.history)

    def weights(self) -> Tensors:
        return {name: parameter.detach() for name, parameter in self._parameters.items()}

    def result(self) -> Tensors:
        """What the gallery and the export use: the moving average or the optimizer's own, or else the weights."""
        return self._average or self.optimizer.averaged(self.weights())

    def update(self, loss: torch.Tensor) -> Update:
        """Apply the gradients and record the step, or change no weight if they are not finite."""
        learning_rate = self._learning_rate(self.step)
        with uninterrupted():
            self.is_inconsistent = True
            value, is_applied = self.optimizer.update(learning_rate, loss)
            if is_applied:
                self._update_average()
                self.history.append(StepRecord(self.step + 1, value, learning_rate))
                outcome = Update.APPLIED
            elif math.isfinite(value) and self.optimizer.lower_loss_scale():
                outcome = Update.RESCALED
            else:
                self.optimizer.reset_loss_scale()
                outcome = Update.NOT_FINITE
            self.is_inconsistent = False
        return outcome

    def skip(self) -> None:
        self.history.append(StepRecord(self.step + 1, math.nan, self._learning_rate(self.step)))

    @contextmanager
    def using(self, tensors: Tensors) -> Iterator[None]:
        """Within the block the model uses these in place of its weights. Nothing is copied."""
        own = self.weights()
        try:
            self._point_at(tensors)
            yield
        finally:
            self._point_at(own)

    def tensors(self, is_whole: bool) -> Tensors:
        """The state, by its names in a checkpoint. Unless `is_whole`, that is only the result and the history."""
        if is_whole:
            parts = {"weights": self.weights(), "ema": self._average, "optimizer": self.optimizer.state_dict()}
        else:
            parts = {"weights": self.result()}
        losses = torch.tensor([record.loss for record in self.history], dtype=torch.float64)
        rates = torch.tensor([record.learning_rate for record in self.history], dtype=torch.float64)
        parts["history"] = {"loss": losses.nan_to_num(), "skipped": losses.isnan(), "learning_rate": rates}
        return {f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def restore(self, file: ChecksummedFile) -> list[str]:
        """Returns the tensors that it lacks, which start afresh."""
        weights, stored = self.weights(), StoredTensors(file, "weights/")
        fresh = {name: weights[name] for name in migrations.left_out_weights(weights, stored)}
        self.load_weights(ChainMap(fresh, stored))  # type: ignore[arg-type]
        if self._decay is not None and (average := StoredTensors(file, "ema/")):
            self._average = {
                name: tensor.to(self._device, copy=True) for name, tensor in chain(average.items(), fresh.items())
            }
        self.optimizer.load_state_dict(StoredTensors(file, "optimizer/"))
        self.history[:] = History.read(file)
        return list(fresh)

    def leave_device(self) -> None:
        """Makes room for other processes. The result can still be exported."""
        self.is_inconsistent = True
        self._average = {name: tensor.cpu() for name, tensor in self.result().items()}
        for name, parameter in self._parameters.items():
            parameter.data = self._average[name]
        self.optimizer.forget_state()

    def load_weights(self, tensors: TensorMap) -> None:
        for name, parameter in self._parameters.items():
            parameter.data = tensors[name].to(self._device, TRAINED, copy=True)

    def _update_average(self) -> None:
        if self._decay is None:
            return
        current = self.optimizer.averaged(self.weights())
        if not self._average:
            self._average = {name: tensor.clone() for name, tensor in current.items()}
        # diffusers' ramp, without which a short run would end near the weights that it started from.
        decay = min(self._decay, (1 + self.step) / (10 + self.step))
        for name, tensor in self._average.items():
            tensor.lerp_(current[name], 1 - decay)

    def _point_at(self, tensors: Tensors) -> None:
        with uninterrupted():
            for name, parameter in self._parameters.items():
                parameter.data = tensors[name].to(self._device)


def _configs(family: Family) -> dict[str, dict[str, Any]]:
    """See `Details.configs`."""
    source = family.source
    files = {f"{name}/config.json": source.config(name) for name in family.weighted_components}
    files |= {"scheduler/scheduler_config.json": source.config("scheduler"), INDEX: source.index}
    return {file: {key: each[key] for key in each if key != "_name_or_path"} for file, each in files.items()}
