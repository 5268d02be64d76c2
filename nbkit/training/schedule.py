"""The learning rate as a function of the step, so that a schedule has no state to save."""

from collections.abc import Callable

import torch
from diffusers.optimization import get_scheduler

from nbkit.config import Config
from nbkit.config.recipe import Recipe
from nbkit.errors import Error

_OWN_SETTINGS = {"cosine_with_restarts": "lr_cycles", "polynomial": "lr_power", "piecewise_constant": "lr_rules"}


def learning_rates(config: Config, recipe: Recipe) -> Callable[[int], float]:
    """Maps the number of steps done to the rate of the next one."""
    name: str = config.lr_schedule
    if config.lr_warmup_steps >= recipe.steps:
        raise Error(
            f"lr_warmup_steps is {config.lr_warmup_steps}, and the run has only {recipe.steps} steps. Lower it."
        )
    if name == "constant":
        name = "constant_with_warmup"  # diffusers' own "constant" would ignore the warm-up.
    try:
        scheduler = get_scheduler(
            name,
            torch.optim.SGD([torch.zeros(1)], lr=recipe.learning_rate),
            step_rules=config.lr_rules or "",
            num_warmup_steps=config.lr_warmup_steps,
            num_training_steps=recipe.steps,
            num_cycles=config.lr_cycles,
            power=config.lr_power,
        )
    except ValueError as error:
        remedy = 'Give lr_rules such as "1:100,0.1".' if name == "piecewise_constant" else "Raise learning_rate."
        raise Error(f"The {name} schedule cannot be built ({error}). {remedy}") from None
    (factor,) = scheduler.lr_lambdas
    if name == "piecewise_constant" and not all(factor(step) >= 0 for step in range(recipe.steps)):
        raise Error(f"lr_rules {config.lr_rules!r} makes the learning rate negative. Give factors of 0 or more.")
    return lambda steps_done: recipe.learning_rate * factor(steps_done)


def settings_beside_schedule(config: Config) -> list[str]:
    """Those that were given, and that the chosen schedule does not read."""
    unread = {setting for name, setting in _OWN_SETTINGS.items() if name != config.lr_schedule}
    if config.lr_schedule == "piecewise_constant":
        unread.add("lr_warmup_steps")
    return sorted(config.model_dump(include=unread, exclude_defaults=True))
