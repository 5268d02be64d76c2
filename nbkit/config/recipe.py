"""The settings whose defaults depend on the model."""

from dataclasses import dataclass, fields, replace

from nbkit.config.schema import Config


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A family states its defaults as a recipe; `overridden_by` gives the values that a run uses."""

    resolution: int
    target_layers: tuple[str, ...]
    sample_steps: int
    sample_guidance: float
    gradient_checkpointing: bool
    steps: int = 800
    batch_size: int = 1
    learning_rate: float = 1e-4

    def overridden_by(self, config: Config) -> "Recipe":
        given = {field.name: getattr(config, field.name) for field in fields(self)}
        return replace(self, **{name: value for name, value in given.items() if value is not None})
