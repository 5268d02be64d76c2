"""Reading an adapter's file, whoever wrote it. This needs no model, so layers keep the layout that the file has."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from numbers import Real
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from nbkit.adapters.lora import DOWN, MAGNITUDE, UP
from nbkit.adapters.lycoris import FIRST, PAIRS, second_factor
from nbkit.adapters.names import is_of_an_encoder, plain_name, usual_key
from nbkit.adapters.tokens import embedding_key
from nbkit.errors import Error
from nbkit.loading.single_file import lora_at
from nbkit.numerics.precision import TRAINED
from nbkit.storage import headers, migrations
from nbkit.storage.checksummed import Tensors

# What diffusers' scripts call the LoRA in a checkpoint folder. peft keeps its settings in a second file.
_SCRIPTS_FILE = "pytorch_lora_weights.safetensors"
_PEFT_FILE, _PEFT_SETTINGS = "adapter_model.safetensors", "adapter_config.json"
# ComfyUI's counterpart of a DoRA's magnitudes.
DORA_SCALE = "dora_scale"
# The fields of `LoraFile` that nbkit keeps in a file's metadata.
_METADATA_FIELDS = ("tokens", "scheduler", "fp32_blocks")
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
# Each part that has a row for every output, with the part that it multiplies.
LEFT_FACTORS = {UP: DOWN, **PAIRS}
# For each kind, the part that has the rank as its rows.
_RANKED = (DOWN, "hada_w1_b", "lokr_w2_b", "lokr_w1_b")


@dataclass(frozen=True)
class Change:
    """What an adapter does to one layer."""

    # "lora", "lokr" or "loha". A DoRA is a LoRA with one more part.
    kind: str
    # In fp32, by peft's names.
    parts: Tensors
    # What the change to the weight is multiplied by: usually alpha / rank.
    scale: float

    @property
    def rank(self) -> int | None:
        """None for a LoKr whose factors are both whole."""
        return _rank(self.parts)

    @property
    def shape(self) -> tuple[int, int]:
        """That of the layer's weight, as a matrix."""
        if self.kind == "lokr":
            first, second = self.parts[FIRST], second_factor(self.parts)
            return len(first) * len(second), first.shape[1] * second.shape[1]
        left = next(name for name in LEFT_FACTORS if name in self.parts)
        return len(self.parts[left]), self.parts[LEFT_FACTORS[left]].shape[1:].numel()

    @property
    def is_plain(self) -> bool:
        return self.kind == "lora" and not self.is_dora

    @property
    def is_dora(self) -> bool:
        return MAGNITUDE in self.parts or DORA_SCALE in self.parts


@dataclass(frozen=True)
class LoraFile:
    path: Path
    # By the file's name for the layer.
    changes: dict[str, Change]
    # The tensors that are no part of a LoRA, DoRA, LoKr or LoHa, such as changes to biases and norms.
    others: Tensors
    metadata: dict[str, str]
    # Each text encoder's rows for `tokens`.
    embeddings: Tensors
    tokens: list[str] = field(default_factory=list)
    # The diffusers scheduler that it was trained for, if not the model's own.
    scheduler: str | None = None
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
        path /= _PEFT_FILE if (path / _PEFT_FILE).is_file() else _SCRIPTS_FILE
    if not path.is_file():
        raise Error(f"There is no LoRA at {path}. Give a .safetensors file, or a checkpoint folder of a LoRA script.")
    if path.suffix in headers.BY_SUFFIX:
        raise Error(f"{path} is a pickle, which can run code, so nbkit does not open it. Give its .safetensors file.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = _by_usual_key(path, {key: file.get_tensor(key) for key in file.offset_keys()})
        embeddings = safetensors.torch.load_file(embeddings_file) if embeddings_file.is_file() else {}
        own, settings = dict(json.loads(metadata.get("nbkit", "{}"))), _peft_settings(path, metadata)
        if own.get("export") == "kohya":
            embeddings, own = _of_kohya_export(path, own)
        elif "tokens" not in own:
            own["tokens"] = [f"<s{number}>" for number in range(len(embeddings.get(embedding_key("text_encoder"), ())))]
    except (OSError, ValueError, LookupError, TypeError, SafetensorError):
        raise Error(
            f"{path} is not a whole LoRA: it, or a file that goes with it, is damaged or not safetensors."
        ) from None
    own = migrations.export_metadata(own)
    described = {name: own[name] for name in _METADATA_FIELDS if name in own}
    return LoraFile(path, *_changes_and_others(path, tensors, settings), metadata, embeddings, **described)


def added_up(terms: Sequence[Change]) -> Change:
    """Plain LoRAs of one layer, as one whose rank is the sum of theirs."""
    sides, ones = terms[0].parts[DOWN].shape[1:], terms[0].parts[UP].shape[2:]
    # Each matrix takes the root of the scale, so that neither becomes too small for fp16.
    roots = [math.sqrt(abs(term.scale)) for term in terms]
    downs = [term.parts[DOWN].reshape(-1, *sides) * root for term, root in zip(terms, roots, strict=True)]
    ups = [term.parts[UP].flatten(1) * math.copysign(root, term.scale) for term, root in zip(terms, roots, strict=True)]
    up = torch.cat(ups, dim=1)
    return Change("lora", {UP: up.reshape(*up.shape, *ones), DOWN: torch.cat(downs)}, 1.0)


def joined(first: Change | None, second: Change, where: str) -> Change:
    """For a layer that one file names twice. Some trainers save a copy for each tool, which counts once."""
    if first is None:
        return second
    is_alike = first.parts.keys() == second.parts.keys() and math.isclose(first.scale, second.scale, rel_tol=1e-3)
    if is_alike and all(tensor.equal(second.parts[name]) for name, tensor in first.parts.items()):
        return first
    if not (first.is_plain and second.is_plain and first.shape == second.shape):
        raise Error(f"{where} is changed under two names, in ways that cannot be added up. Export the adapter again.")
    return added_up([first, second])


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
    return [*map(lora_at, paths)], [*map(float, numbers)]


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
    return rows, own | {"tokens": tokens}


def _by_usual_key(path: Path, tensors: Tensors) -> Tensors:
    first_keys: dict[str, str] = {}
    for key, tensor in tensors.items():
        if (first := first_keys.setdefault(usual_key(key), key)) != key and not tensor.equal(tensors[first]):
            raise Error(f"{path} holds two adapters, with {first} and {key}. Save each in a file of its own.")
    return {usual: tensors[key] for usual, key in first_keys.items()}


def _changes_and_others(
    path: Path, tensors: Tensors, peft_settings: Mapping[str, Mapping[str, Any]]
) -> tuple[dict[str, Change], Tensors]:
    layers, others, found = defaultdict[str, Tensors](dict), {}, []
    for key, tensor in tensors.items():
        if match := _PART.fullmatch(key):
            layers[match[1]][match[2]] = tensor.to(TRAINED)
        elif key.endswith(".diff") and tensor.ndim > 1:
            found.append((key.removesuffix(".diff"), _change(f"{key} in {path}", _as_factors(tensor.to(TRAINED)), 1.0)))
        else:
            others[key] = tensor
    for name, parts in layers.items():
        if parts.keys() == {"alpha"}:
            others[f"{name}.alpha"] = parts["alpha"]
            continue
        found.append((name, change := _change(f"{name} in {path}", parts, _scale(name, parts, peft_settings))))
        if (bias := f"{name}.lora_B.bias") in others:
            others[bias] = others[bias].to(TRAINED) * change.scale
    changes, first_names = dict[str, Change](), dict[str, str]()
    for name, change in found:
        name = first_names.setdefault(plain_name(name), name)
        changes[name] = joined(changes.get(name), change, f"{name} in {path}")
    return changes, others


def _as_factors(difference: torch.Tensor) -> Tensors:
    """A whole matrix is a LoRA of full rank, one of whose factors is the identity."""
    outputs, inputs, *kernel = difference.shape
    if kernel or outputs <= inputs:
        return {UP: torch.eye(outputs).view(outputs, outputs, *[1] * len(kernel)), DOWN: difference}
    return {UP: difference, DOWN: torch.eye(inputs)}


def _peft_settings(path: Path, metadata: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """By the prefix of the layers that they apply to."""
    if path.name == _PEFT_FILE and (beside := path.with_name(_PEFT_SETTINGS)).is_file():
        return {prefix: dict(json.loads(beside.read_bytes())) for prefix in ("base_model.model.", "")}
    settings = defaultdict[str, dict[str, Any]](dict)
    for name, value in dict(json.loads(metadata.get("lora_adapter_metadata", "{}"))).items():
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
    # A file that was renamed for another tool may have kept its settings under the denoiser's earlier prefix.
    renamed = (each for each in ("unet.", "transformer.") if each in peft_settings and not is_of_an_encoder(layer))
    if (prefix := next(chain(filter(layer.startswith, peft_settings), renamed), None)) is None:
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
        key = key.replace("_orig_mod.", "")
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
        is_whole &= all(parts[name].ndim > 1 for name in parts.keys() - {MAGNITUDE, DORA_SCALE})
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
