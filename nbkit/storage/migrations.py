"""All that reads what earlier releases stored, and turns it into today's form. No other code knows an older format."""

from collections.abc import Sequence
from typing import Any

from nbkit.config import Config
from nbkit.seeds import digest


def export_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Earlier exports have a flag for distillation, and not the scheduler's name."""
    was_distilled = metadata.get("lcm") or metadata.get("settings", {}).get("lcm")
    return {"scheduler": "LCMScheduler" if was_distilled else None} | metadata


def earlier_validation_set(items: object, config: Config, settings: Sequence[str]) -> str:
    """The name that earlier releases gave this validation set. A resumed run keeps it, so that its curve goes on."""
    optional = ("timestep_shift", "masks", "unmasked_weight", "training_adapter")
    values = [getattr(config, name) for name in settings if name not in optional]
    values += [(name, value) for name in optional if (value := getattr(config, name))]
    return digest(items, values)[:8]
