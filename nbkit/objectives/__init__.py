"""What a run can learn: one file for each objective. The form reads these, so none imports torch at its top."""

from nbkit.config import Config
from nbkit.objectives.base import Objective
from nbkit.objectives.denoising import Denoising
from nbkit.objectives.lcm import Consistency

# A run takes the first that its settings choose.
OBJECTIVES: list[type[Objective]] = [Consistency, Denoising]


def objective_of(config: Config) -> Objective:
    return next(kind(config) for kind in OBJECTIVES if kind.is_chosen(config))
