"""LoRA files in diffusers' format, and the embeddings file that pivotal tuning puts beside one."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open

from nbkit.errors import Error
from nbkit.storage.files import write_chunks
from nbkit.storage.tensor_files import Tensors

# What diffusers' scripts call the LoRA in a checkpoint folder.
SCRIPTS_FILE = "pytorch_lora_weights.safetensors"
_OWN = ("tokens", "lcm", "fp32_blocks", "lineage", "settings")
# Their spellings of a tensor's name, each with the one that nbkit writes.
_SPELLINGS = {
    r"\.lora(_linear_layer)?\.down\.": ".lora_A.",
    r"\.lora(_linear_layer)?\.up\.": ".lora_B.",
    r"\.lora_magnitude_vector$": ".lora_magnitude_vector.weight",
}


@dataclass(frozen=True)
class LoraFile:
    tensors: Tensors
    # peft's settings, by component.
    adapters: dict[str, dict[str, Any]]
    # Each text encoder's rows for `tokens`.
    embeddings: Tensors = field(default_factory=dict)
    tokens: list[str] = field(default_factory=list)
    lcm: bool = False
    # Those that overflowed in fp16.
    fp32_blocks: list[str] = field(default_factory=list)
    # Names the steps that led to it.
    lineage: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    # "kohya" for a file that nbkit wrote for other tools.
    export: str = "diffusers"


def write_lora(path: Path, lora: LoraFile) -> None:
    # Without this metadata, diffusers takes alpha to equal the rank and loads at the wrong strength.
    # Version 0.39 also fails unless the two patterns are there.
    adapters = {
        f"{component}.{name}": value
        for component, settings in lora.adapters.items()
        for name, value in {"rank_pattern": {}, "alpha_pattern": {}, **settings}.items()
    }
    own = {"format": "pt", "nbkit": json.dumps({name: getattr(lora, name) for name in _OWN})}
    if lora.embeddings:
        write_unless_held(embeddings_beside(path), lora.embeddings, own)
    write_unless_held(path, lora.tensors, own | {"lora_adapter_metadata": json.dumps(adapters)})


def write_unless_held(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    """Run all exports again, and a disconnect could tear the file that Drive already has."""
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        is_alike = file.metadata() == metadata and set(file.keys()) == tensors.keys()
        if is_alike and all(file.get_tensor(name).equal(tensor) for name, tensor in tensors.items()):
            return
    write_chunks(path, [safetensors.torch.save(tensors, metadata)])


def read_lora(path: Path) -> LoraFile:
    """An export, or the LoRA in a checkpoint folder of diffusers' scripts."""
    embeddings_file = embeddings_beside(path)
    if path.is_dir():
        embeddings_file = min(path.glob("*_emb.safetensors"), default=embeddings_file)
        path /= SCRIPTS_FILE
    if not path.is_file():
        raise Error(f"There is no LoRA at {path}. Give a .safetensors file, or a checkpoint folder of a LoRA script.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {_respelled(name): file.get_tensor(name) for name in file.offset_keys()}
        embeddings = safetensors.torch.load_file(embeddings_file) if embeddings_file.is_file() else {}
        own, described = (json.loads(metadata.get(name, "{}")) for name in ("nbkit", "lora_adapter_metadata"))
    except (OSError, ValueError, SafetensorError):
        raise Error(f"{path} is not a whole LoRA: it, or its _emb file, is damaged or not safetensors.") from None
    adapters: dict[str, dict[str, Any]] = {}
    for name, value in described.items():
        component, _, setting = name.partition(".")
        adapters.setdefault(component, {})[setting] = value
    return LoraFile(tensors, adapters, embeddings, **{name: own[name] for name in (*_OWN, "export") if name in own})


def embeddings_beside(path: Path) -> Path:
    return path.parent / f"{path.stem}_emb.safetensors"


def _respelled(name: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name
