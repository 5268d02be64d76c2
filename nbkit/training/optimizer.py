"""Turning losses into an update: loss scaling, clipping, the optimizer and its learning rate.

The rate is a function of the step, so a schedule has no state to save.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from diffusers.optimization import get_scheduler
from torch import distributed, nn

from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.config.schema import in_effect
from nbkit.errors import Error
from nbkit.model import Model
from nbkit.storage.checksummed import TensorMap, Tensors
from nbkit.training.d_adaptation import DAdaptation
from nbkit.training.prodigy import Prodigy
from nbkit.workarounds import without_waiting

# Prodigy keeps its estimate of the step size among its hyperparameters. Schedule-free AdamW also has the count `k`.
_PRODIGY_STATE = ("d", "d_numerator", "k")
# What schedule-free AdamW keeps there. It differs between groups whose rates do.
_SCHEDULE_FREE_STATE = ("weight_sum", "lr_max")
# How a checkpoint holds the state that is a Python number. No optimizer has tensors of these dtypes.
_NUMBERS = {int: torch.int64, float: torch.float64}


class Optimizer:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        model: Model,
        config: Config,
        hparams: Hyperparameters,
        is_sharded: bool = False,
    ) -> None:
        """If it `is_sharded`, each process of a group holds a share of its state, and one alone has it on the host."""
        plan = model.plan
        self._parameters, self._device = parameters, plan.device
        self._max_norm = config.max_grad_norm or math.inf
        self._scaler = plan.loss_scaler()
        self._first_scale = self._scaler.get_scale()
        # The scaler starts on first use, which a process with no samples would never make.
        self._scaler.scale(torch.zeros((), device=plan.device))
        # Schedule-free AdamW's weights lie between its average and its fast point, this far towards the average.
        self._momentum = config.adam_beta1 if config.optimizer == "adamw_schedulefree" else None
        self._config = config
        self.is_sharded = is_sharded and distributed.is_initialized()
        self._state_device = "cpu" if is_sharded and not self.is_sharded else plan.device
        self._optimizer = _build(_groups(parameters, model.family.denoiser, config, hparams), config)
        # The optimizer that has this process's state, and during a save that of the other processes.
        self._own = self._optimizer
        self._gathered: dict[str, Any] = {}

    def _shard(self) -> None:
        """Not before it gets a state: the shares go by size, and a whole model's tensors are empty until it loads."""
        if self.is_sharded and self._own is self._optimizer:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            build: Any = partial(_build, config=self._config)
            self._optimizer = sharded = ZeroRedundancyOptimizer(self._own.param_groups, build)
            self._own = sharded.optim

    def backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss).backward()

    def update(self, learning_rate: float, loss: torch.Tensor) -> tuple[float, bool]:
        """Apply the gradients, unless they or their loss are not finite. Returns the loss, and whether it did."""
        self._shard()
        self._scaler.unscale_(self._optimizer)
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), self._max_norm)
        # The step's one wait for the device.
        loss_value, norm_value = torch.stack([loss, norm.to(loss.device)]).tolist()
        if finite := math.isfinite(loss_value + norm_value):
            for group in self._optimizer.param_groups:
                group["lr"] = learning_rate * group["lr_ratio"]
            self._optimizer.step()
        self._scaler.update(None if finite else self._scaler.get_scale())
        self._optimizer.zero_grad()
        return loss_value, finite

    def averaged(self, weights: Tensors) -> Tensors:
        """What to sample with and to export. The library's `eval` would convert in place, and so round the run."""
        if self._momentum is None:
            return weights
        states = {name: self._optimizer.state.get(self._parameters[name], {}) for name in weights}
        return {name: _average(tensor, states[name].get("z"), self._momentum) for name, tensor in weights.items()}

    def lower_loss_scale(self) -> bool:
        """Halve the scale, or return False if there is none to lower."""
        scale = self._scaler.get_scale()
        if scale > 1:
            self._scaler.update(scale / 2)
        return scale > 1

    def reset_loss_scale(self) -> None:
        """For when the scale was not at fault. Left low, it would lose small gradients for thousands of steps."""
        self._scaler.update(self._first_scale)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """All processes enter this together, and the first then has every share for `state_dict`.

        torch's own gathering would send each whole share through a GPU, which has no room for it.
        """
        try:
            for name, parameter in self._parameters.items() if self.is_sharded else ():
                is_first = distributed.get_rank() == 0
                own = {} if is_first else self._own.state.get(parameter, {})
                on_host = {key: each.cpu() if torch.is_tensor(each) else each for key, each in own.items()}
                shares: list[Any] = [None] * distributed.get_world_size() if is_first else []
                distributed.gather_object(on_host, shares or None)
                self._gathered |= {f"{name}/{key}": value for share in shares for key, value in share.items()}
            yield
        finally:
            self._gathered = {}

    def forget_state(self) -> None:
        self._own.state.clear()

    def state_dict(self) -> Tensors:
        state = self._gathered | {
            # 8-bit AdamW shares its code books between tensors, and a file cannot.
            f"{name}/{key}": value.clone() if key.startswith("qmap") else value
            for name, parameter in self._parameters.items()
            for key, value in self._own.state.get(parameter, {}).items()
        }
        state |= {key: value for key, value in self._optimizer.param_groups[0].items() if key in _PRODIGY_STATE}
        if self._momentum is not None:
            state["momentum"] = self._momentum
            for number, group in enumerate(self._optimizer.param_groups):
                state |= {f"{key}.{number}": group[key] for key in _SCHEDULE_FREE_STATE}
        if scaler := self._scaler.state_dict():
            state |= {"loss_scale": scaler["scale"], "steps_at_loss_scale": scaler["_growth_tracker"]}
        return {
            name: value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=_NUMBERS[type(value)])
            for name, value in state.items()
        }

    def load_state_dict(self, state: TensorMap) -> None:
        """Hyperparameters stay as configured, so that changing them between cells takes effect.

        torch's own loading is not used, because it would cast 8-bit state to the parameters' dtype.
        """
        if any("/" in name for name in state):
            self._shard()
        own = {parameter for group in self._own.param_groups for parameter in group["params"]}
        names = (name for name in state if "/" not in name or self._parameters[name.partition("/")[0]] in own)
        values: dict[str, Any] = {
            name: tensor.item() if tensor.dtype in _NUMBERS.values() else tensor.to(self._state_device, copy=True)
            for name, tensor in ((name, state[name]) for name in names)
        }
        for name, value in values.items():
            if name in _PRODIGY_STATE:
                for group in self._optimizer.param_groups:
                    group[name] = value
            elif "/" in name:
                parameter, key = name.split("/")
                self._own.state[self._parameters[parameter]][key] = value
        if self._momentum is not None and "momentum" in values:
            for number, group in enumerate(self._optimizer.param_groups):
                group |= {key: values[f"{key}.{number}"] for key in _SCHEDULE_FREE_STATE}
            if values["momentum"] != self._momentum:
                self._keep_average(values["momentum"], self._momentum)
        if "loss_scale" in values:
            saved = {"scale": values["loss_scale"], "_growth_tracker": values["steps_at_loss_scale"]}
            self._scaler.load_state_dict(self._scaler.state_dict() | saved)

    def _keep_average(self, old_momentum: float, momentum: float) -> None:
        """After adam_beta1 has changed, the same average needs other weights."""
        for parameter, state in self._optimizer.state.items():
            parameter.data = state["z"].lerp(_average(parameter.data, state["z"], old_momentum), momentum)


def stored_average(weights: TensorMap, state: TensorMap) -> TensorMap:
    """`Optimizer.averaged`, of a checkpoint's weights and optimizer state."""
    if "momentum" not in state:
        return weights
    momentum = state["momentum"].item()
    return {name: _average(tensor, state.get(f"{name}/z"), momentum) for name, tensor in weights.items()}


def _average(weights: torch.Tensor, fast: torch.Tensor | None, momentum: float) -> torch.Tensor:
    return weights if fast is None else weights.lerp(fast, 1 - 1 / momentum)


def _groups(
    parameters: Mapping[str, nn.Parameter], denoiser_name: str, config: Config, hparams: Hyperparameters
) -> list[dict[str, Any]]:
    denoiser: dict[str, Any] = {"params": [], "lr_ratio": 1.0, "weight_decay": config.weight_decay}
    text: dict[str, Any] = denoiser | {"params": []}
    if config.text_encoder_lr and config.optimizer != "prodigy":
        text["lr_ratio"] = config.text_encoder_lr / hparams.learning_rate
    if config.text_encoder_weight_decay is not None:
        text["weight_decay"] = config.text_encoder_weight_decay
    for name, parameter in parameters.items():
        (denoiser if name.startswith(f"{denoiser_name}.") else text)["params"].append(parameter)
    return [group for group in (denoiser, text) if group["params"]]


def _build(groups: list[dict[str, Any]], config: Config) -> torch.optim.Optimizer:
    adam: dict[str, Any] = {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_epsilon}
    if config.optimizer == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit

        return without_waiting(AdamW8bit)(groups, **adam)
    if config.optimizer == "prodigy":
        return DAdaptation(groups, config) if config.d_adaptation else Prodigy(groups, config)
    if config.optimizer == "adafactor":
        return _adafactor(groups, config.adafactor_relative_step)
    if config.optimizer == "adamw_schedulefree":
        if not config.adam_beta1:
            raise Error("adamw_schedulefree needs an adam_beta1 above 0. Leave it out, which gives 0.9.")
        from schedulefree import AdamWScheduleFree

        # Updating all tensors at once takes another copy of them, which a whole model has no room for.
        optimizer = AdamWScheduleFree(groups, **adam, foreach=not config.is_full_fine_tune)
        optimizer.train()
        return optimizer
    return torch.optim.AdamW(groups, **adam, fused=True)


def _adafactor(groups: list[dict[str, Any]], is_relative: bool) -> torch.optim.Optimizer:
    """transformers'. Even a relative step gets its rate from `learning_rates`, so that the logged rate is the true one.

    It factors a tensor's last two sides. Those of a convolution are its kernel, which would save next to nothing, so
    each is a matrix for the time of the update.
    """
    from transformers.optimization import Adafactor

    optimizer = Adafactor(groups, scale_parameter=is_relative, relative_step=False)
    shapes: list[tuple[torch.Tensor, torch.Size]] = []

    def flatten(*_: object) -> None:
        for parameter in (each for group in groups for each in group["params"]):
            if parameter.ndim > 2 and parameter.grad is not None:
                shapes.append((parameter, parameter.shape))
                parameter.data, parameter.grad.data = parameter.data.flatten(1), parameter.grad.flatten(1)

    def restore(*_: object) -> None:
        while shapes:
            parameter, shape = shapes.pop()
            parameter.data = parameter.data.view(shape)

    optimizer.register_step_pre_hook(flatten)
    optimizer.register_step_post_hook(restore)
    return optimizer


def learning_rates(config: Config, hparams: Hyperparameters) -> Callable[[int], float]:
    """Maps the number of steps done to the rate of the next one."""
    name: str = config.lr_schedule
    if name == "constant":
        name = "constant_with_warmup"  # diffusers' own "constant" would ignore the warm-up.
    try:
        scheduler = get_scheduler(
            name,
            torch.optim.SGD([torch.zeros(1)], lr=hparams.learning_rate),
            step_rules=config.lr_rules or "",
            num_warmup_steps=config.lr_warmup_steps,
            num_training_steps=hparams.steps,
            num_cycles=config.lr_cycles,
            power=config.lr_power,
        )
    except ValueError as error:
        remedy = 'Give lr_rules such as "1:100,0.1".' if name == "piecewise_constant" else "Raise learning_rate."
        raise Error(f"The {name} schedule cannot be built ({error}). {remedy}") from None
    (factor,) = scheduler.lr_lambdas
    if name == "piecewise_constant":
        # The rate changes only at the steps that the rules name.
        changes = [0, *(int(rule.partition(":")[2]) for rule in (config.lr_rules or "").split(",")[:-1])]
        if not all(factor(step) >= 0 for step in changes if 0 <= step < hparams.steps):
            raise Error(f"lr_rules {config.lr_rules!r} makes the learning rate negative. Give factors of 0 or more.")
    if in_effect(config, "adafactor_relative_step"):
        return lambda steps_done: min(hparams.learning_rate * factor(steps_done), (steps_done + 1) ** -0.5)
    return lambda steps_done: hparams.learning_rate * factor(steps_done)


def learning_rate_warnings(config: Config, hparams: Hyperparameters) -> Iterator[str]:
    if config.lr_warmup_steps >= hparams.steps and config.lr_schedule != "piecewise_constant":
        yield f"lr_warmup_steps is {config.lr_warmup_steps}, so all {hparams.steps} steps of the run are warm-up."
    if config.lr_schedule == "piecewise_constant" and not learning_rates(config, hparams)(hparams.steps - 1):
        yield f"lr_rules {config.lr_rules!r} ends at a rate of zero, so the run's last steps will learn nothing."
    title, boost, more = "Adafactor" if config.optimizer == "adafactor" else "AdamW", 1, ""
    if config.optimizer == "adamw_schedulefree":
        title, boost, more = "schedule-free AdamW", 5, ", or up to ten times that"
        if config.lr_schedule not in ("constant", "constant_with_warmup"):
            yield (
                f"lr_schedule is {config.lr_schedule}, but schedule-free AdamW averages its weights in place of a "
                "decay. Leave lr_schedule out; lr_warmup_steps still applies."
            )
    rates = {"learning_rate": hparams.learning_rate, "text_encoder_lr": config.text_encoder_lr}
    # Wide on purpose: these catch a rate meant for another optimizer, or for another kind of training.
    if config.optimizer == "prodigy":
        lowest, highest, usual = 0.1, 10.0, "Prodigy needs about 1"
        del rates["text_encoder_lr"]  # It has no effect with Prodigy.
    elif in_effect(config, "adafactor_relative_step"):
        lowest, highest, usual = 5e-4, 0.1, "Adafactor's relative step usually takes about 0.01"
    elif config.is_full_fine_tune:
        lowest, highest, usual = 1e-8, 5e-4 * boost, f"a full fine-tune with {title} usually takes about 1e-5{more}"
    else:
        lowest, highest, usual = 1e-6, 1e-2 * boost, f"an adapter with {title} usually takes about 1e-4{more}"
    for name, rate in rates.items():
        if rate and not lowest <= rate <= highest:
            outcome = "learn almost nothing" if rate < lowest else "diverge"
            yield f"{name} is {rate:g}, but {usual}. The run will probably {outcome}."
