"""What an export is made from. It needs neither the images nor a trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbkit.config import Config
from nbkit.models.families.base import Family
from nbkit.models.tokens import FILE_KEYS, ROWS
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
