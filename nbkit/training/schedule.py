"""The learning rate as a function of the step, so that a schedule has no state to save."""

from collections.abc import Callable, Iterator

import torch
from diffusers.optimization import get_scheduler

from nbkit.config import Config
from nbkit.config.recipe import Recipe
from nbkit.errors import Error


def learning_rates(config: Config, recipe: Recipe) -> Callable[[int], float]:
    """Maps the number of steps done to the rate of the next one."""
    name: str = config.lr_schedule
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


def learning_rate_warnings(config: Config, recipe: Recipe) -> Iterator[str]:
    if config.lr_warmup_steps >= recipe.steps and config.lr_schedule != "piecewise_constant":
        yield f"lr_warmup_steps is {config.lr_warmup_steps}, so all {recipe.steps} steps of the run are warm-up."
    if config.lr_schedule == "piecewise_constant" and not learning_rates(config, recipe)(recipe.steps - 1):
        yield f"lr_rules {config.lr_rules!r} ends at a rate of zero, so the run's last steps will learn nothing."
    rates = {"learning_rate": recipe.learning_rate, "text_encoder_lr": config.text_encoder_lr}
    # Wide on purpose: these catch a rate meant for another optimizer, or for another kind of training.
    if config.optimizer == "prodigy":
        lowest, highest, usual, rates["text_encoder_lr"] = 0.1, 10.0, "Prodigy needs about 1", None
    elif config.adapter == "none":
        lowest, highest, usual = 1e-8, 5e-4, "a full fine-tune with AdamW usually takes about 1e-5"
    else:
        lowest, highest, usual = 1e-6, 1e-2, "an adapter with AdamW usually takes about 1e-4"
    for name, rate in rates.items():
        if rate and not lowest <= rate <= highest:
            outcome = "learn almost nothing" if rate < lowest else "diverge"
            yield f"{name} is {rate:g}, but {usual}. The run will probably {outcome}."
