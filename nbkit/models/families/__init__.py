"""The table of model families."""

from nbkit.config import Config
from nbkit.errors import Error
from nbkit.models.families.base import Family
from nbkit.models.families.flux import Flux
from nbkit.models.families.sd import StableDiffusion
from nbkit.models.families.sdxl import StableDiffusionXL
from nbkit.models.loading import require_weights
from nbkit.models.source import ModelSource

FAMILIES: dict[str, type[Family]] = {
    "StableDiffusionPipeline": StableDiffusion,
    "StableDiffusionXLPipeline": StableDiffusionXL,
    "FluxPipeline": Flux,
}


def open_model(config: Config, needs_weights: bool = True) -> Family:
    """Detect and check a model from its small files alone."""
    source = ModelSource(config)
    kind = str(source.index.get("_class_name"))
    if kind not in FAMILIES:
        supported = ", ".join(family.title for family in FAMILIES.values())
        raise Error(
            f"{source.name} is a {kind}, which nbkit cannot train. Choose a text-to-image model of: {supported}."
        )
    family = FAMILIES[kind](source)
    for component in family.weighted_components if needs_weights else ():
        require_weights(source, component)
    return family
