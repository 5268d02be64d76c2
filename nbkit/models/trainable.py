"""Trained tensors, which outlive the base model that they are attached to."""

from abc import ABC, abstractmethod

import torch
from torch import nn

from nbkit.models.precision import TRAINED


class Trainable(ABC):
    """What is trained of one component.

    It is built from a model without weights, so that a run can be checked and restored before any download. A tensor
    that starts from the base weights is therefore empty until a checkpoint, or the first `attach`, fills it.
    """

    def __init__(self, component: str) -> None:
        self.component = component
        self.parameters: dict[str, nn.Parameter] = {}

    @abstractmethod
    def attach(self, model: nn.Module) -> None: ...


class WholeModel(Trainable):
    """A full fine-tune."""

    def __init__(self, component: str, skeleton: nn.Module) -> None:
        super().__init__(component)
        self.parameters = {f"{component}.{name}": empty_parameter() for name, _ in skeleton.named_parameters()}

    def attach(self, model: nn.Module) -> None:
        for name, base in list(model.named_parameters()):
            parameter = self.parameters[f"{self.component}.{name}"]
            if not parameter.numel():
                # A copy, because on a CPU the loaded tensor is a mapping of the model's file.
                parameter.data = base.data.clone()
            base.data = base.new_empty(0)
            layer, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(layer), attribute, parameter)


def empty_parameter() -> nn.Parameter:
    return nn.Parameter(torch.empty(0, dtype=TRAINED))
