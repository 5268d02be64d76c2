"""An adapter in the format of kohya's sd-scripts, which ComfyUI, Forge and A1111 load.

Layers have the names that sd-scripts gives them: diffusers' for SD and for text encoders, and the original ones for
SDXL and FLUX. FLUX stacks queries, keys and values as one layer, so their adapters become one of a higher rank, in
which each keeps its own block.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from nbkit.models import original_names
from nbkit.models.adapter import MAGNITUDE
from nbkit.models.families.base import Family
from nbkit.models.loading import load_skeleton, published_tensors
from nbkit.models.original_names import Place
from nbkit.models.precision import TRAINED, narrowed
from nbkit.storage.lora_files import write_unless_held
from nbkit.storage.tensor_files import Tensors
from nbkit.training.exports.metadata import lora_metadata
from nbkit.training.exports.result import Result


@dataclass(frozen=True)
class _Member:
    """One of diffusers' layers within one of kohya's."""

    layer: str
    shape: torch.Size
    place: Place


def write(result: Result, dtype: torch.dtype, path: Path) -> None:
    family, tensors = result.family(), Tensors()
    for component in (family.denoiser, *family.clip_encoders):
        if result.layers(component):
            tensors |= _component(result, family, component)
    for word, file in embedding_files(result, path).items():
        write_unless_held(file, narrowed(_embedding(result, family, word), dtype), {"name": word})
    write_unless_held(path, narrowed(tensors, dtype), lora_metadata(result, path.stem))


def embedding_files(result: Result, path: Path) -> dict[str, Path]:
    """One for each placeholder. Those tools call an embedding up by its file's name."""
    files: dict[str, Path] = {}
    for word in result.config.placeholders:
        name = re.sub(r"[^\w-]", "_", word)
        while any(name.casefold() == file.stem.casefold() for file in files.values()):
            name += "_"
        files[word] = path.with_name(f"{path.stem}-embeddings") / f"{name}.safetensors"
    return files


def _embedding(result: Result, family: Family, word: str) -> Tensors:
    each, number = result.config.tokens_per_placeholder, result.config.placeholders.index(word)
    rows = {key: tensor[number * each : (number + 1) * each].clone() for key, tensor in result.new_tokens().items()}
    return rows if len(family.text_encoders) > 1 else {"emb_params": rows["clip_l"]}


def _component(result: Result, family: Family, component: str) -> Tensors:
    config, adapted = result.config, {_either_version(layer): layer for layer in result.layers(component)}
    stacks = {
        name: members
        for name, members in _stacks(family, component).items()
        if any(_either_version(member.layer) in adapted for member in members)
    }

    def trained(layer: str, part: str) -> torch.Tensor | None:
        return result.tensors.get(f"{component}.{adapted.get(_either_version(layer))}.{part}")

    scale = (config.alpha or config.rank) / config.rank
    dora_scales = {}
    if config.adapter == "dora":
        shapes = {f"{member.layer}.weight": member.shape for members in stacks.values() for member in members}
        for name, base in published_tensors(family.source, component, family.plan(config.precision), shapes):
            layer = name.removesuffix(".weight")
            parts = [trained(layer, part) for part in ("lora_A.weight", "lora_B.weight", MAGNITUDE)]
            dora_scales[layer] = _dora_scale(base.to(TRAINED), scale, *parts)

    tensors = {}
    for name, members in stacks.items():
        downs, ups = [], []
        for member in members:
            down, up = trained(member.layer, "lora_A.weight"), trained(member.layer, "lora_B.weight")
            downs += [] if down is None else [down]
            ups.append(torch.zeros(member.shape[0], 0) if up is None else _in_place(up.flatten(1), member))
        down, trailing = torch.cat(downs), [1] * (len(members[0].shape) - 2)
        tensors[f"{name}.lora_down.weight"] = down
        tensors[f"{name}.lora_up.weight"] = torch.block_diag(*ups).reshape(-1, len(down), *trailing)
        tensors[f"{name}.alpha"] = torch.tensor(scale * len(down))
        if dora_scales:
            rows = [_in_place(dora_scales[member.layer], member) for member in members]
            tensors[f"{name}.dora_scale"] = torch.cat(rows).reshape(-1, 1, *trailing)
    return tensors


def _dora_scale(
    base: torch.Tensor,
    scale: float,
    down: torch.Tensor | None,
    up: torch.Tensor | None,
    magnitude: torch.Tensor | None,
) -> torch.Tensor:
    """peft divides each row's magnitude by its norm in W + BA, and ComfyUI and Forge by its norm in W."""
    base = base.flatten(1)
    if down is None or up is None or magnitude is None:
        return base.norm(dim=1)
    merged = torch.addmm(base, up.flatten(1), down.flatten(1), alpha=scale)
    return magnitude.flatten() * base.norm(dim=1) / merged.norm(dim=1).clamp(min=1e-12)


def _stacks(family: Family, component: str) -> dict[str, list[_Member]]:
    """Every layer that could be adapted, by kohya's name, in the order of their rows."""
    stacks: dict[str, list[_Member]] = defaultdict(list)
    for prefix, member in _members(family, component):
        stacks[f"{prefix}_{member.place.key.removesuffix('.weight').replace('.', '_')}"].append(member)
    return {name: sorted(members, key=lambda member: member.place.share or ()) for name, members in stacks.items()}


def _members(family: Family, component: str) -> Iterator[tuple[str, _Member]]:
    is_sd, settings = family.layout in (original_names.SD1, original_names.SD2), family.source.config(component)
    for layer, module in load_skeleton(family.source, component).named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            if component != family.denoiser:
                number = "" if is_sd else family.text_encoders.index(component) + 1
                prefix, place = f"lora_te{number}", original_names.in_clip(layer, settings)
            else:
                original = family.layout.parts[component].place(f"{layer}.weight", settings)
                prefix, place = "lora_unet", Place(layer) if is_sd else original
            yield prefix, _Member(layer, module.weight.shape, place)


def _in_place(rows: torch.Tensor, member: _Member) -> torch.Tensor:
    return rows.roll(len(rows) // 2, dims=0) if member.place.swapped else rows


def _either_version(layer: str) -> str:
    """Before transformers 5.6, every CLIP layer's name had this prefix."""
    return layer.removeprefix("text_model.")
