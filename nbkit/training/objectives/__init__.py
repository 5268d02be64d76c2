"""The table of objectives."""

import torch

from nbkit.config import Config
from nbkit.config.recipe import Recipe
from nbkit.models.families.base import Family
from nbkit.training.objectives.base import Objective
from nbkit.training.objectives.consistency import Consistency
from nbkit.training.objectives.denoising import Denoising
from nbkit.training.objectives.flow_matching import FlowMatching

OBJECTIVES: dict[str, type[Objective]] = {"denoising": Denoising, "flow_matching": FlowMatching, "lcm": Consistency}


def make_objective(family: Family, config: Config, recipe: Recipe, device: torch.device) -> Objective:
    objective = OBJECTIVES["lcm" if config.lcm else family.objective]
    return objective(family.source.config("scheduler"), config, recipe, device)


def settings_without_effect(objective: Objective, config: Config) -> list[str]:
    of_any = {name for other in OBJECTIVES.values() for name in other.settings}
    return sorted(config.model_dump(include=of_any - set(objective.settings), exclude_defaults=True))
