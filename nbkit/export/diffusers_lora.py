"""An adapter in diffusers' format, with any new tokens in a file beside it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from nbkit.adapters.lora_file import embeddings_beside
from nbkit.adapters.tokens import ROWS, Placeholders
from nbkit.export.result import Result
from nbkit.numerics.precision import in_export_dtype
from nbkit.storage.checksummed import Tensors
from nbkit.storage.files import set_aside, write_chunks
from nbkit.storage.run import shareable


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


def write_if_changed(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    """A notebook's "Run all" exports again, and a disconnect during a rewrite could damage the file on Drive.

    A file with other tensors or keys of metadata may have been edited, so it is set aside.
    """
    try:
        with safe_open(path, "pt") as file:
            found, is_alike = file.metadata() or {}, set(file.keys()) == tensors.keys()
            is_alike = is_alike and all(file.get_tensor(name).equal(tensor) for name, tensor in tensors.items())
        if is_alike and found == metadata:
            return
        is_needless = is_alike and found.keys() == metadata.keys()
    except (OSError, SafetensorError):
        is_needless = not path.exists() or is_left_of_an_export(path)
    if not is_needless:
        set_aside(path)
    write_chunks(path, [safetensors.torch.save(tensors, metadata)])


def is_left_of_an_export(path: Path) -> bool:
    """For a file that cannot be read: whether it is empty, or starts with nbkit's metadata."""
    with suppress(OSError), path.open("rb") as file:
        return not (start := file.read(2**16)) or b'"nbkit"' in start
    return False
