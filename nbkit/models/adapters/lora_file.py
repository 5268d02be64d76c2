"""Reading an adapter's file, whoever wrote it. This needs no model, so layers keep the names that the file gives."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from nbkit.errors import Error
from nbkit.models.adapters.lora import DOWN, MAGNITUDE, UP
from nbkit.models.adapters.tokens import embedding_key
from nbkit.models.precision import TRAINED
from nbkit.models.single_file import rewritten
from nbkit.storage.checksummed import Tensors

# What diffusers' scripts call the LoRA in a checkpoint folder. peft keeps its settings in a second file.
SCRIPTS_FILE = "pytorch_lora_weights.safetensors"
_PEFT_FILE, _PEFT_SETTINGS = "adapter_model.safetensors", "adapter_config.json"
# ComfyUI's counterpart of a DoRA's magnitudes.
DORA_SCALE = "dora_scale"
# The fields of `LoraFile` that nbkit keeps in a file's metadata.
_METADATA_FIELDS = ("tokens", "lcm", "fp32_blocks")
# Other spellings in tensors' names, each with the one that nbkit writes for diffusers.
_SPELLINGS = {
    r"\.lora(_linear_layer\.|\.|_)down\.": ".lora_A.",
    r"\.lora(_linear_layer\.|\.|_)up\.": ".lora_B.",
    r"(\.lora_[AB])\.default\.": r"\1.",
    r"\.lora_magnitude_vector$": f".{MAGNITUDE}",
}
_PART = re.compile(
    r"(.+)\.(lora_(?:A|B|mid|magnitude_vector)\.weight|(?:lokr|hada)_[wt][12](?:_[ab])?|dora_scale|alpha)"
)
# The parts that make a whole layer of each kind, apart from a DoRA's.
_KINDS = {
    frozenset({DOWN, UP}): "lora",
    frozenset({"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"}): "loha",
    frozenset({"lokr_w1", "lokr_w2"}): "lokr",
    frozenset({"lokr_w1", "lokr_w2_a", "lokr_w2_b"}): "lokr",
}
# For each kind, the part that has the rank as its rows.
_RANKED = (DOWN, "hada_w1_b", "lokr_w2_b", "lokr_w1_b")


@dataclass(frozen=True)
class Change:
    """What an adapter does to one layer."""

    # "lora", "lokr" or "loha". A DoRA is a LoRA with one more part.
    kind: str
    # In fp32, by peft's names.
    parts: Tensors
    # What their product is multiplied by: usually alpha / rank.
    scale: float

    @property
    def rank(self) -> int | None:
        """None for a LoKr whose factors are both whole."""
        return _rank(self.parts)

    @property
    def is_dora(self) -> bool:
        return MAGNITUDE in self.parts or DORA_SCALE in self.parts


@dataclass(frozen=True)
class LoraFile:
    path: Path
    # By the file's name for the layer.
    changes: dict[str, Change]
    # The tensors that are no part of a LoRA, DoRA, LoKr or LoHa.
    others: Tensors
    metadata: dict[str, str]
    # Each text encoder's rows for `tokens`.
    embeddings: Tensors
    tokens: list[str] = field(default_factory=list)
    lcm: bool = False
    # The blocks that overflowed in fp16.
    fp32_blocks: list[str] = field(default_factory=list)

    @property
    def architecture(self) -> str | None:
        """The model that the file says it is for, in the words of Stability's model spec."""
        return self.metadata.get("modelspec.architecture", "").partition("/")[0] or None


def read_lora(path: Path) -> LoraFile:
    """A file, or the LoRA in a folder that diffusers' scripts or peft saved."""
    embeddings_file = embeddings_beside(path)
    if path.is_dir():
        embeddings_file = min(path.glob("*_emb.safetensors"), default=embeddings_file)
        path /= _PEFT_FILE if (path / _PEFT_FILE).is_file() else SCRIPTS_FILE
    if not path.is_file():
        raise Error(f"There is no LoRA at {path}. Give a .safetensors file, or a checkpoint folder of a LoRA script.")
    if path.suffix in (".pt", ".ckpt", ".bin", ".pth"):
        raise Error(f"{path} is a pickle, which can run code, so nbkit does not open it. Give its .safetensors file.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {rewritten(name, _SPELLINGS): file.get_tensor(name) for name in file.offset_keys()}
        embeddings = safetensors.torch.load_file(embeddings_file) if embeddings_file.is_file() else {}
        own, settings = json.loads(metadata.get("nbkit", "{}")), _peft_settings(path, metadata)
        if own.get("export") == "kohya":
            embeddings, own = _of_kohya_export(path, own)
    except (OSError, ValueError, SafetensorError):
        raise Error(
            f"{path} is not a whole LoRA: it, or a file that goes with it, is damaged or not safetensors."
        ) from None
    layers, others = defaultdict[str, Tensors](dict), {}
    for name, tensor in tensors.items():
        if match := _PART.fullmatch(name):
            layers[match[1]][match[2]] = tensor.to(TRAINED)
        else:
            others[name] = tensor
    changes = {}
    for name, parts in layers.items():
        if parts.keys() == {"alpha"}:
            others[f"{name}.alpha"] = parts["alpha"]
        else:
            changes[name] = _change(f"{name} in {path}", parts, _scale(name, parts, settings))
    described = {name: own[name] for name in _METADATA_FIELDS if name in own}
    return LoraFile(path, changes, others, metadata, embeddings, **described)


def files_with_strengths(files: Any, strength: Any) -> tuple[list[Path], list[float]]:
    """A user's arguments: one file or several, and one number for all or one for each."""
    paths = list(files) if isinstance(files, list | tuple) else [files]
    numbers = list(strength) if isinstance(strength, list | tuple) else [strength] * len(paths)
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise Error(f"The path of a LoRA, or a list of paths, is needed here, not {files!r:.80}.")
    if not all(isinstance(number, Real) and math.isfinite(number) for number in numbers):
        raise Error(f"strength cannot be {strength!r:.80}. Give a number, or a list such as [1.0, 0.5].")
    if len(numbers) != len(paths):
        raise Error(f"There are {len(numbers)} strengths for {len(paths)} files. Give one for each, or one number.")
    return [Path(path).expanduser() for path in paths], [*map(float, numbers)]


def embeddings_beside(path: Path) -> Path:
    return path.parent / f"{path.stem}_emb.safetensors"


def kohya_embeddings(path: Path, placeholders: Sequence[str]) -> dict[str, Path]:
    """One file for each placeholder. ComfyUI, Forge and A1111 refer to an embedding by its file's name."""
    files: dict[str, Path] = {}
    for word in placeholders:
        name = re.sub(r"[^\w-]", "_", word)
        while any(name.casefold() == file.stem.casefold() for file in files.values()):
            name += "_"
        files[word] = path.with_name(f"{path.stem}-embeddings") / f"{name}.safetensors"
    return files


def _of_kohya_export(path: Path, own: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """The new tokens of nbkit's kohya export, and its metadata as a diffusers export has it."""
    settings = own["settings"]
    files = kohya_embeddings(path, settings["placeholders"]).values()
    each = [safetensors.torch.load_file(file) for file in files] if all(map(Path.is_file, files)) else []
    rows = {key: torch.cat([word[key] for word in each]) for key in (each[0] if each else ())}
    if "emb_params" in rows:
        rows = {embedding_key("text_encoder"): rows["emb_params"]}
    tokens = [f"<s{number}>" for number in range(len(files) * settings["tokens_per_placeholder"])]
    return rows, own | {"tokens": tokens, "lcm": settings["lcm"]}


def _peft_settings(path: Path, metadata: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """By the prefix of the layers that they apply to."""
    if path.name == _PEFT_FILE and (beside := path.with_name(_PEFT_SETTINGS)).is_file():
        return {"base_model.model.": json.loads(beside.read_bytes())}
    settings = defaultdict[str, dict[str, Any]](dict)
    for name, value in json.loads(metadata.get("lora_adapter_metadata", "{}")).items():
        component, dot, setting = name.rpartition(".")
        settings[component + dot][setting] = value
    return settings


def _rank(parts: Tensors) -> int | None:
    return next((len(parts[name]) for name in _RANKED if name in parts and parts[name].ndim), None)


def _scale(layer: str, parts: Tensors, peft_settings: Mapping[str, Mapping[str, Any]]) -> float:
    rank = _rank(parts)
    if "alpha" in parts:
        # LyCORIS and ComfyUI ignore the alpha of a LoKr whose factors are both whole. peft does not.
        return parts["alpha"].mean().item() / rank if rank else 1.0
    prefix = next((prefix for prefix in peft_settings if layer.startswith(prefix)), None)
    if prefix is None:
        return 1.0
    settings, layer = peft_settings[prefix], layer.removeprefix(prefix)
    alpha = _for_layer(layer, settings.get("alpha_pattern"), settings.get("lora_alpha", settings.get("alpha")))
    rank = rank or _for_layer(layer, settings.get("rank_pattern"), settings.get("r"))
    if alpha is None or not rank:
        return 1.0
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _for_layer(layer: str, pattern: Mapping[str, Any] | None, usual: Any) -> Any:
    """peft's patterns are regular expressions for the end of a name. Most are plain names, which need no compiling."""
    for key, value in (pattern or {}).items():
        is_plain = re.fullmatch(r"\^?[\w.]+", key)
        if f".^{layer}".endswith((f".{key}", f".^{key}")) if is_plain else re.fullmatch(rf"(.*\.)?({key})", layer):
            return value
    return usual


def _change(where: str, parts: Tensors, scale: float) -> Change:
    parts.pop("alpha", None)
    if not (math.isfinite(scale) and all(tensor.isfinite().all() for tensor in parts.values())):
        raise Error(f"{where} has values that are not finite, so its training had failed. Give an earlier step's file.")
    try:
        _simplify(parts)
        kind = _KINDS[frozenset(parts.keys() - {MAGNITUDE, DORA_SCALE})]
        pairs = [(UP, DOWN), *((name, f"{name[:-1]}b") for name in parts if name.endswith("_a"))]
        is_whole = all(parts[left].shape[1] == len(parts[right]) for left, right in pairs if left in parts)
    except (LookupError, RuntimeError):
        is_whole = False
    if not is_whole:
        raise Error(f"{where} has parts that make no whole layer: {', '.join(sorted(parts))}. Get the file again.")
    return Change(kind, parts, scale)


def _simplify(parts: Tensors) -> None:
    """LyCORIS can keep a convolution's kernel in a core of its own (Tucker), and a LoKr's first factor in two."""
    if "lora_mid.weight" in parts:
        parts[DOWN] = torch.einsum("rshw,si->rihw", parts.pop("lora_mid.weight"), parts[DOWN].flatten(1))
    for core, factor in {"hada_t1": "hada_w1", "hada_t2": "hada_w2", "lokr_t2": "lokr_w2"}.items():
        if core in parts:
            parts[f"{factor}_b"] = torch.einsum("rshw,si->rihw", parts.pop(core), parts[f"{factor}_b"]).flatten(1)
            parts[f"{factor}_a"] = parts[f"{factor}_a"].T
    if "lokr_w1_a" in parts:
        parts["lokr_w1"] = parts.pop("lokr_w1_a") @ parts.pop("lokr_w1_b")
