"""Turning losses into an update: loss scaling, clipping and the optimizer, with their state by name."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from nbkit.config import Config
from nbkit.config.recipe import Recipe
from nbkit.models.precision import Plan
from nbkit.storage.tensor_files import State, Tensors

# What each optimizer keeps for every trained number.
STATE_BYTES = {"adamw": 8, "adamw8bit": 2, "prodigy": 16}
# Prodigy keeps its estimate of the step size among its hyperparameters.
_PRODIGY_STATE = ("d", "d_max", "d_numerator", "k")
# How a checkpoint holds the state that is a Python number. No optimizer has tensors of these dtypes.
_NUMBERS = {int: torch.int64, float: torch.float64}


class Optimizer:
    def __init__(self, parameters: Mapping[str, nn.Parameter], config: Config, recipe: Recipe, plan: Plan) -> None:
        self._parameters, self._device = parameters, plan.device
        self._max_norm = config.max_grad_norm or math.inf
        self._scaler = plan.loss_scaler()
        self._first_scale = self._scaler.get_scale()
        # The scaler starts on first use, which a process with no samples would never make.
        self._scaler.scale(torch.zeros((), device=plan.device))
        self._optimizer = _build(_groups(parameters, config, recipe), config)

    def clear_gradients(self) -> None:
        self._optimizer.zero_grad()

    def backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss).backward()

    def update(self, learning_rate: float, loss: torch.Tensor) -> tuple[float, bool]:
        """Apply the gradients, unless they or their loss are not finite. Returns the loss, and whether it did."""
        self._scaler.unscale_(self._optimizer)
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), self._max_norm)
        # The step's one wait for the device.
        loss_value, norm_value = torch.stack([loss, norm.to(loss.device)]).tolist()
        if finite := math.isfinite(loss_value + norm_value):
            for group in self._optimizer.param_groups:
                group["lr"] = learning_rate * group["lr_ratio"]
            self._optimizer.step()
        self._scaler.update(None if finite else self._scaler.get_scale())
        self.clear_gradients()
        return loss_value, finite

    def lower_loss_scale(self) -> bool:
        """Halve the scale, or return False if there is none to lower."""
        scale = self._scaler.get_scale()
        if scale > 1:
            self._scaler.update(scale / 2)
        return scale > 1

    def reset_loss_scale(self) -> None:
        """For when the scale was not at fault. Left low, it would lose small gradients for thousands of steps."""
        self._scaler.update(self._first_scale)

    def state_dict(self) -> Tensors:
        state = {
            # 8-bit AdamW shares its code books between tensors, and a file cannot.
            f"{name}/{key}": value.clone() if key.startswith("qmap") else value
            for name, parameter in self._parameters.items()
            for key, value in self._optimizer.state.get(parameter, {}).items()
        }
        state |= {key: value for key, value in self._optimizer.param_groups[0].items() if key in _PRODIGY_STATE}
        if scaler := self._scaler.state_dict():
            state |= {"loss_scale": scaler["scale"], "steps_at_loss_scale": scaler["_growth_tracker"]}
        return {
            name: value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=_NUMBERS[type(value)])
            for name, value in state.items()
        }

    def load_state_dict(self, state: State) -> None:
        """Hyperparameters stay as configured, so that changing them between cells takes effect.

        torch's own loading is not used, because it would cast 8-bit state to the parameters' dtype.
        """
        values: dict[str, Any] = {
            name: tensor.item() if tensor.dtype in _NUMBERS.values() else tensor.to(self._device, copy=True)
            for name, tensor in state.items()
        }
        for name, value in values.items():
            if name in _PRODIGY_STATE:
                for group in self._optimizer.param_groups:
                    group[name] = value
            elif "/" in name:
                parameter, key = name.split("/")
                self._optimizer.state[self._parameters[parameter]][key] = value
        if "loss_scale" in values:
            saved = {"scale": values["loss_scale"], "_growth_tracker": values["steps_at_loss_scale"]}
            self._scaler.load_state_dict(self._scaler.state_dict() | saved)


def _groups(parameters: Mapping[str, nn.Parameter], config: Config, recipe: Recipe) -> list[dict[str, Any]]:
    denoiser: dict[str, Any] = {"params": [], "lr_ratio": 1.0, "weight_decay": config.weight_decay}
    text: dict[str, Any] = denoiser | {"params": []}
    if config.text_encoder_lr and config.optimizer != "prodigy":
        text["lr_ratio"] = config.text_encoder_lr / recipe.learning_rate
    if config.text_encoder_weight_decay is not None:
        text["weight_decay"] = config.text_encoder_weight_decay
    for name, parameter in parameters.items():
        (text if name.startswith("text_encoder") else denoiser)["params"].append(parameter)
    return [group for group in (denoiser, text) if group["params"]]


def _build(groups: list[dict[str, Any]], config: Config) -> torch.optim.Optimizer:
    adam: dict[str, Any] = {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_epsilon}
    if config.optimizer == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, **adam)
    if config.optimizer == "prodigy":
        from prodigyopt import Prodigy

        return Prodigy(
            groups,
            **adam,
            beta3=config.prodigy_beta3,
            d_coef=config.prodigy_d_coef,
            decouple=config.prodigy_decouple,
            use_bias_correction=config.prodigy_bias_correction,
            safeguard_warmup=config.prodigy_safeguard_warmup,
        )
    return torch.optim.AdamW(groups, **adam, fused=True)
