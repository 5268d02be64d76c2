"""Turning losses into an update: loss scaling, clipping and AdamW, with their state by name."""

import math
from collections.abc import Mapping

import torch
from torch import nn

from nbkit.config import Config
from nbkit.models.precision import Plan
from nbkit.storage.files import Tensors


class Optimizer:
    def __init__(self, parameters: Mapping[str, nn.Parameter], config: Config, plan: Plan) -> None:
        self._parameters = parameters
        self._max_norm = config.max_grad_norm or math.inf
        self._scaler = plan.loss_scaler()
        self._adamw = torch.optim.AdamW(
            parameters.values(),
            betas=(config.adam_beta1, config.adam_beta2),
            eps=config.adam_epsilon,
            weight_decay=config.weight_decay,
            fused=True,
        )

    def clear_gradients(self) -> None:
        self._adamw.zero_grad()

    def backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss).backward()

    def update(self, learning_rate: float) -> bool:
        """Apply the gradients. If they are not finite, change nothing and return False."""
        self._scaler.unscale_(self._adamw)
        finite = bool(nn.utils.clip_grad_norm_(self._parameters.values(), self._max_norm).isfinite())
        if finite:
            self._adamw.param_groups[0]["lr"] = learning_rate
            self._adamw.step()
        self._scaler.update(None if finite else self._scaler.get_scale())
        self.clear_gradients()
        return finite

    def lower_loss_scale(self) -> bool:
        """Halve the scale, or return False if there is none to lower."""
        scale = self._scaler.get_scale()
        if scale > 1:
            self._scaler.update(scale / 2)
        return scale > 1

    def state_dict(self) -> Tensors:
        state = {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._adamw.state.get(parameter, {}).items()
        }
        if scaler := self._scaler.state_dict():
            state["loss_scale"] = torch.tensor(scaler["scale"])
            state["steps_at_loss_scale"] = torch.tensor(scaler["_growth_tracker"])
        return state

    def load_state_dict(self, state: Tensors) -> None:
        """Hyperparameters stay as configured, so that changing them between cells takes effect."""
        numbers = {name: number for number, name in enumerate(self._parameters)}
        moments: dict[int, Tensors] = {}
        for name, value in state.items():
            if "/" in name:
                parameter, key = name.split("/")
                moments.setdefault(numbers[parameter], {})[key] = value.clone()
        self._adamw.load_state_dict(self._adamw.state_dict() | {"state": moments})
        if "loss_scale" in state:
            saved = {"scale": state["loss_scale"].item(), "_growth_tracker": state["steps_at_loss_scale"].item()}
            self._scaler.load_state_dict(self._scaler.state_dict() | saved)
