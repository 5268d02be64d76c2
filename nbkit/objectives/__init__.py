"""What a run can learn: one file for each objective. The form reads these, so none imports torch at its top."""

from nbkit.config import Config
from nbkit.config.schema import OBJECTIVE_NAMES
from nbkit.objectives.base import Objective
from nbkit.objectives.denoising import Denoising
from nbkit.objectives.lcm import Consistency
from nbkit.objectives.slider import Slider

# A run takes the one that its settings choose, or else `Denoising`.
OBJECTIVES: list[type[Objective]] = [Consistency, Slider]


def register_objective(kind: type[Objective]) -> None:
    """Make an objective that is defined elsewhere a value of the setting `objective`."""
    # First, so that running a notebook's cell again replaces the class.
    OBJECTIVES.insert(0, kind)
    OBJECTIVE_NAMES.add(kind.name)


def objective_of(config: Config) -> Objective:
    return next((kind for kind in OBJECTIVES if kind.is_chosen(config)), Denoising)(config)
