"""Starting a new run from a LoRA that was trained before."""

import math
from pathlib import Path
from typing import Any

from nbkit.errors import Error, some_of
from nbkit.models.precision import TRAINED
from nbkit.models.tokens import FILE_KEYS, ROWS, Placeholders
from nbkit.storage.checkpoints import CHECKPOINTS
from nbkit.storage.lora_files import read_lora
from nbkit.training.setup import Setup


def start_from(location: str, setup: Setup) -> str:
    """Load what fits this run, and return a note of what did not."""
    path, weights = Path(location).expanduser(), setup.weights
    if (path / CHECKPOINTS).is_dir() or path.parent.name == CHECKPOINTS:
        raise Error(f"start_from takes a LoRA, such as a file in a run's exports. To continue {path}, use branch_from.")
    lora = read_lora(path)
    offered = {_either_version(name): tensor.to(TRAINED) for name, tensor in lora.tensors.items()}
    tokens = len(Placeholders(setup.config).tokens)
    for component, key in FILE_KEYS.items():
        if key in lora.embeddings:
            offered[f"{component}.{ROWS}"] = lora.embeddings[key].to(TRAINED)
    strengths = {
        adapter.component: _scale(lora.adapters[adapter.component]) / _scale(adapter.peft_settings)
        for adapter in weights.adapters
        if {"r", "lora_alpha"} <= lora.adapters.get(adapter.component, {}).keys()
    }

    taken, fresh = {}, []
    for name, parameter in weights.parameters.items():
        if (tensor := offered.pop(_either_version(name), None)) is None:
            fresh.append(name)
            continue
        if parameter.numel() and tensor.shape != parameter.shape:
            remedy = (
                f"Set rank to {len(tensor)}" if len(tensor) != len(parameter) else "Give the model it was trained on"
            )
            raise Error(f"{path} does not fit: {name} is {list(tensor.shape)}, not {list(parameter.shape)}. {remedy}.")
        if name.endswith(ROWS) and len(tensor) != tokens:
            raise Error(f"{path} has {len(tensor)} new tokens, and this run {tokens}. Change tokens_per_placeholder.")
        taken[name] = tensor * strengths.get(name.split(".")[0], 1.0) if ".lora_B." in name else tensor
    if not taken:
        raise Error(f"No tensor of {path} fits this run. Give a LoRA of this model, in diffusers' format.")
    weights.load_state_dict(weights.state_dict() | taken)

    note = (
        f"Starting from the LoRA in {path}. Its optimizer state, step count and data order cannot be carried over, "
        f"so this run makes all of its {setup.recipe.steps} steps."
    )
    note += f" Not in that file, and starting afresh: {some_of(fresh, most=2)}." if fresh else ""
    return note + (f" Not trained by this run, and left out: {some_of(offered, most=2)}." if offered else "")


def _scale(settings: dict[str, Any]) -> float:
    return settings["lora_alpha"] / (math.sqrt(settings["r"]) if settings.get("use_rslora") else settings["r"])


def _either_version(name: str) -> str:
    """Before transformers 5.6, every CLIP layer's name had this prefix."""
    return name.replace(".text_model.", ".")
