"""An adapter as diffusers loads it, with any new tokens beside it."""

from pathlib import Path

import torch

from nbkit.models.adapter import CLIP_LAYERS, peft_settings
from nbkit.models.precision import narrowed
from nbkit.models.tokens import ROWS, Placeholders
from nbkit.storage.lora_files import LoraFile, write_lora
from nbkit.storage.run_settings import shareable
from nbkit.training.exports.result import Result


def write(result: Result, dtype: torch.dtype, path: Path) -> None:
    config = result.config
    tensors = {name: tensor for name, tensor in result.tensors.items() if not name.endswith(ROWS)}
    adapters = {}
    for component in dict.fromkeys(name.partition(".")[0] for name in tensors):
        endings = sorted(result.layers(component)) if config.target_blocks else result.settings["target_layers"]
        adapters[component] = peft_settings(config, CLIP_LAYERS if component.startswith("text_encoder") else endings)
    lora = LoraFile(
        tensors=narrowed(tensors, dtype),
        adapters=adapters,
        embeddings=narrowed(result.new_tokens(), dtype),
        tokens=Placeholders(config).tokens,
        lcm=config.lcm,
        fp32_blocks=result.fp32_blocks,
        lineage=result.lineage,
        settings=shareable(result.settings),
    )
    write_lora(path, lora)
