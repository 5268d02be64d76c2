"""An adapter in diffusers' format, with any new tokens in a file beside it."""

import json
from pathlib import Path
from typing import Any

import torch

from nbkit.adapters.lora_file import embeddings_beside
from nbkit.adapters.tokens import ROWS, Placeholders
from nbkit.export.existing import write_if_changed
from nbkit.export.result import Result
from nbkit.numerics.precision import in_export_dtype
from nbkit.storage.settings import shareable


def write_diffusers_lora(result: Result, dtype: torch.dtype, path: Path) -> None:
    config = result.config
    tensors = {name: tensor for name, tensor in result.tensors.items() if not name.endswith(ROWS)}
    tensors = result.adapter.exported(tensors, config)
    # diffusers 0.39 fails unless the two patterns are there.
    settings = {"rank_pattern": {}, "alpha_pattern": {}, **result.adapter.peft_settings(config)}
    adapters: dict[str, Any] = {}
    for component in dict.fromkeys(name.partition(".")[0] for name in tensors):
        layers = result.adapter.layers_in(tensors, component)
        if component.startswith("text_encoder"):
            targets = sorted({layer.rpartition(".")[2] for layer in layers})
        else:
            # Full names, because an ending may also match a module that peft refuses to adapt.
            targets = sorted(layers)
        of_component = settings | {"target_modules": targets}
        adapters |= {f"{component}.{name}": value for name, value in of_component.items()}
    own = {
        "tokens": Placeholders(config).tokens,
        "scheduler": result.objective.scheduler,
        "fp32_blocks": result.details.fp32_blocks,
        "lineage": result.lineage,
        "settings": shareable(result.settings),
    }
    metadata, tensors = {"format": "pt", "nbkit": json.dumps(own)}, in_export_dtype(tensors, dtype)
    if embeddings := in_export_dtype(result.new_tokens(), dtype):
        write_if_changed(embeddings_beside(path), embeddings, metadata)
    write_if_changed(path, tensors, metadata | {"lora_adapter_metadata": json.dumps(adapters)})
