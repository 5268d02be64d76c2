"""What an export is made from. It needs neither the images nor a trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from nbkit.config import Config
from nbkit.models.families.base import Family
from nbkit.models.tokens import FILE_KEYS, ROWS
from nbkit.storage.run_settings import LOCATIONS
from nbkit.storage.tensor_files import Tensors


@dataclass(frozen=True)
class Result:
    config: Config
    # With every default filled in.
    settings: dict[str, Any]
    tensors: Tensors
    step: int
    lineage: str
    fp32_blocks: list[str]
    # Opens the base model's configs, which a LoRA in diffusers' format does without.
    family: Callable[[], Family]

    @property
    def is_whole_model(self) -> bool:
        return self.config.adapter == "none"

    @property
    def trigger(self) -> str | None:
        return self.settings.get("trigger")

    def layers(self, component: str) -> list[str]:
        """Those of this component that the adapter changes."""
        names = (name.removesuffix(".lora_A.weight") for name in self.tensors if name.endswith(".lora_A.weight"))
        return [name.partition(".")[2] for name in names if name.startswith(f"{component}.")]

    def new_tokens(self) -> Tensors:
        """Each text encoder's rows, under their names in an embeddings file."""
        names = {key: f"{component}.{ROWS}" for component, key in FILE_KEYS.items()}
        return {key: self.tensors[name] for key, name in names.items() if name in self.tensors}

    def shareable_settings(self) -> dict[str, Any]:
        """An export is passed on, so it says nothing of where the user's files lie."""
        settings = {name: value for name, value in self.settings.items() if name not in LOCATIONS}
        return settings | {name: public_name(value) for name in ("model", "vae") if (value := self.settings.get(name))}


def public_name(location: str) -> str:
    """Stored settings have absolute paths, so anything else is a hub id or a URL."""
    return PurePath(location).name if PurePath(location).is_absolute() else location
