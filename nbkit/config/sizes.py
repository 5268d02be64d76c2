"""Other trainers round a size to one that the model takes, so their configs may hold any."""

from collections.abc import Container, Iterator
from typing import Any

_SMALLEST = 16


def fit_sizes(settings: dict[str, Any], overrides: Container[str], is_unet: bool) -> Iterator[str]:
    """Rounds the sizes in `settings` down, as those trainers do, and yields a note for each that changes."""
    multiple = 8 if is_unet else 16
    for name in ("resolution", "sample_width", "sample_height"):
        if name in overrides or not (value := settings.get(name)):
            continue
        sides = value if isinstance(value, list) else [value]
        fitted = [side - side % multiple if side > _SMALLEST else side for side in sides]
        if fitted != sides:
            settings[name] = fitted if isinstance(value, list) else fitted[0]
            yield f"{name} is rounded to {settings[name]}, because this model takes multiples of {multiple}."
