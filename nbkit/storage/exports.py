"""The LoRA file that other programs load."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

from nbkit.storage.files import Tensors, write_file


def write_diffusers_lora(path: Path, weights: Tensors, component: str, peft_settings: Mapping[str, Any]) -> None:
    # Without this metadata, diffusers takes alpha to equal the rank and loads at the wrong strength.
    # Version 0.39 also fails unless the two patterns are there.
    settings = {"rank_pattern": {}, "alpha_pattern": {}, **peft_settings}
    adapter = {f"{component}.{name}": value for name, value in settings.items()}
    metadata = {"format": "pt", "lora_adapter_metadata": json.dumps(adapter)}
    write_file(path, safetensors.torch.save(weights, metadata))
