"""A frozen LoRA that undoes a model's distillation while it trains, so that the new adapter need not.

It is added to each layer's output and never merged, so samples come from exactly the model that the export is for.
That costs each of its layers two thin matmuls and an addition.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from nbkit.adapters.matching import lora_factors
from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.errors import Error, some_of
from nbkit.events import warning
from nbkit.families.base import Family
from nbkit.loading.single_file import SingleFile
from nbkit.numerics.arithmetic import Factors
from nbkit.numerics.precision import Plan
from nbkit.numerics.quantization import frozen_matmul


class TrainingAdapter:
    def __init__(self, location: str, family: Family) -> None:
        """Reads the file's header alone."""
        try:
            self.file = SingleFile(location, kind="lora")
        except Error as error:
            raise Error(f'training_adapter cannot be opened. {error} To do without, set it to "none".') from None
        self._family = family
        self.parameter_count = sum(math.prod(place.shape) for place in self.file.header.places.values())
        self._is_on = True

    @classmethod
    def of(cls, config: Config, hparams: Hyperparameters, family: Family) -> "TrainingAdapter | None":
        location = config.training_adapter or hparams.usual_training_adapter
        return cls(location, family) if location and location.lower() != "none" else None

    def read(self) -> dict[str, Factors]:
        """By the denoiser's layer."""
        family, prefix = self._family, f"{self._family.denoiser}."
        factors = lora_factors(self.file.fetch(), family)
        if others := [name for name, (down, _) in factors.items() if down.ndim != 2 or not name.startswith(prefix)]:
            raise Error(
                f"training_adapter may change only the {family.denoiser}'s linear layers, and {self.file.name} also "
                f"changes {some_of(others, most=2)}. Give another file."
            )
        return {name.removeprefix(prefix): pair for name, pair in factors.items()}

    def attach(self, denoiser: nn.Module, factors: dict[str, Factors], plan: Plan) -> None:
        """After the trained adapter, so that a DoRA does not rescale it."""
        choice = plan.components[self._family.denoiser]
        for name, pair in factors.items():
            down, up = (frozen_matmul(matrix.to(plan.device), choice) for matrix in pair)
            layer: Any = denoiser.get_submodule(name)
            layer.register_forward_hook(partial(self._add, down, up))
            # A fused block does not call its layers.
            layer.frozen_lora = partial(self._factors, down, up)

    @contextmanager
    def turned_off(self) -> Iterator[None]:
        self._is_on = False
        try:
            yield
        finally:
            self._is_on = True

    def _factors(self, down: nn.Linear, up: nn.Linear) -> Factors | None:
        return (down.weight, up.weight) if self._is_on else None

    def _add(self, down: Callable, up: Callable, _: nn.Module, inputs: tuple, output: torch.Tensor) -> torch.Tensor:
        return output + up(down(inputs[0])) if self._is_on else output


def distillation_notes(adapter: TrainingAdapter | None, family: Family) -> Iterator[str]:
    if adapter:
        yield f"It trains under {adapter.file.name}, which is left out of the samples and the export."
    elif family.is_distilled:
        remedy = "Train on its base model, with this one as sample_model, or give a training_adapter."
        if usual := family.usual_training_adapter():
            remedy = f'To prevent that, set training_adapter="{usual}".'
        yield warning(f"this model is distilled, and a long run weakens its few-step sampling. {remedy}")
