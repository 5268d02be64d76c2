"""Everything that a run trains, and its running average."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from nbkit.models.adapter import Lora
from nbkit.models.trainable import Trainable
from nbkit.storage.files import Tensors
from nbkit.training.interrupts import uninterrupted


class Weights:
    def __init__(self, parts: Sequence[Trainable], device: torch.device) -> None:
        self.parts, self.device = parts, device
        self.adapters = [part for part in parts if isinstance(part, Lora)]
        self.parameters = {name: parameter for part in parts for name, parameter in part.parameters.items()}

    def state_dict(self) -> Tensors:
        return {name: parameter.detach() for name, parameter in self.parameters.items()}

    def load_state_dict(self, state: Tensors) -> None:
        for name, parameter in self.parameters.items():
            parameter.data = state[name].to(self.device, copy=True)


class Average:
    """The exponential moving average, if the run keeps one. Until the first update it is the weights themselves."""

    def __init__(self, weights: Weights, decay: float | None) -> None:
        self._weights, self._decay = weights, decay
        self._tensors: Tensors = {}

    def update(self, steps_done: int) -> None:
        if self._decay is None:
            return
        current = self._weights.state_dict()
        if not self._tensors:
            self._tensors = {name: tensor.clone() for name, tensor in current.items()}
        # diffusers' ramp, without which a short run would end near the weights that it started from.
        decay = min(self._decay, (1 + steps_done) / (10 + steps_done))
        for name, tensor in self._tensors.items():
            tensor.lerp_(current[name], 1 - decay)

    def result(self) -> Tensors:
        """What the gallery and the export use."""
        return self._tensors or self._weights.state_dict()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Lend the average to the model. Nothing is copied."""
        own = self._weights.state_dict()
        try:
            self._point_at(self.result())
            yield
        finally:
            self._point_at(own)

    def state_dict(self) -> Tensors:
        return self._tensors

    def load_state_dict(self, state: Tensors) -> None:
        self._tensors = {name: tensor.to(self._weights.device, copy=True) for name, tensor in state.items()}

    def _point_at(self, tensors: Tensors) -> None:
        with uninterrupted():
            for name, parameter in self._weights.parameters.items():
                parameter.data = tensors[name]
