"""The learning rate as a function of the step, so that a schedule has no state to save."""

from collections.abc import Callable

import torch
from diffusers.optimization import get_scheduler

from nbkit.config import Config
from nbkit.config.recipe import Recipe
from nbkit.errors import Error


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
    return lambda steps_done: recipe.learning_rate * factor(steps_done)
