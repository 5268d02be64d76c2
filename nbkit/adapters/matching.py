"""Matching the layers of anyone's adapter file to a model's, which have diffusers' names.

Files name a layer as diffusers does or as the model's makers do, in one of the spellings of `names.py`. Either layout
may fuse several of diffusers' layers into one, and the makers' may swap the halves of one.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from nbkit.adapters.lora import DOWN, MAGNITUDE, UP
from nbkit.adapters.lora_file import DORA_SCALE, LEFT_FACTORS, Change, LoraFile, joined, read_lora
from nbkit.adapters.lycoris import FIRST, SECOND, second_factor
from nbkit.adapters.names import is_of_an_encoder, plain_name
from nbkit.errors import Error, some_of
from nbkit.families.base import Family
from nbkit.loading.layouts import FileKey
from nbkit.loading.published import published_reader
from nbkit.numerics.arithmetic import Factors
from nbkit.numerics.precision import TRAINED
from nbkit.storage.checksummed import Tensors

# What diffusers' `fuse_qkv_projections` makes of an attention's layers.
_FUSED_IN_DIFFUSERS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
}
# The parts that change a bias or a norm's weight: which of the two, and whether they hold its new value.
_VECTORS = {
    **dict.fromkeys(["diff", "w_norm"], ("weight", False)),
    **dict.fromkeys(["diff_b", "b_norm", "lora_B.bias"], ("bias", False)),
    **dict.fromkeys(["set_weight", "weight", "scale"], ("weight", True)),
    **dict.fromkeys(["base_layer.bias", "bias"], ("bias", True)),
}


@dataclass(frozen=True)
class _Place:
    """One of the model's layers, and where it is within a layer of a file."""

    name: str
    shape: torch.Size
    key: FileKey


def lora_factors(path: Path, family: Family) -> dict[str, Factors]:
    """A plain LoRA's down and up matrices by `component.layer`, with the scale in the second. None is left out."""
    changes, unmatched = match_layers(lora := read_lora(path), family)
    if lora.others or not all(change.is_plain for change in changes.values()):
        has = f" It has {some_of(lora.others, most=2)}." if lora.others else ""
        raise Error(f"{path} is not a plain LoRA, and only such a one can be used here.{has} Give another file.")
    if unmatched or not changes:
        refuse_file(lora, family, f"it has layers that the model lacks: {some_of(unmatched, most=2)}")
    return {name: (change.parts[DOWN], change.parts[UP] * change.scale) for name, change in changes.items()}


def match_layers(lora: LoraFile, family: Family) -> tuple[dict[str, Change], list[str]]:
    """The file's changes by `component.layer`, and the names of its layers that the model lacks or cannot adapt."""
    places, changes, unmatched = _places(family), dict[str, Change](), []
    for name, change in lora.changes.items():
        if not (fused := places.get(plain_name(name))) or len(fused[0].shape) == 1:
            unmatched.append(name)
            continue
        outputs, inputs = sum(place.shape[0] for place in fused), fused[0].shape[1:].numel()
        if change.shape != (outputs, inputs):
            refuse_file(lora, family, f"its {name} is {list(change.shape)}, where the model has {[outputs, inputs]}")
        _require_usable_dora(lora, name, change, outputs)
        for place, rows in _with_rows(fused):
            part = change if len(fused) == 1 and not place.key.swapped else _of_rows(change, rows)
            if part.rank != 0:
                where = f"{place.name} in {lora.path}"
                changes[place.name] = joined(changes.get(place.name), _shaped(part, place.shape), where)
    # A model of the same family may lack a few, such as the layers that embed the guidance.
    of_denoiser = [name for name in unmatched if not is_of_an_encoder(name)]
    if len(of_denoiser) > sum(name.startswith(f"{family.denoiser}.") for name in changes):
        refuse_file(lora, family, f"it has layers that the model lacks: {some_of(of_denoiser, most=2)}")
    return _with_magnitudes(changes, family), unmatched


def match_vectors(lora: LoraFile, family: Family, components: Mapping[str, Any]) -> tuple[Tensors, list[str]]:
    """What the file adds to biases and norms, by `component.parameter`, and the keys of its `others` that remain."""
    places, offsets, unmatched = _places(family) if lora.others else {}, dict[str, torch.Tensor](), []
    for key, tensor in lora.others.items():
        part = next((part for part in _VECTORS if key.endswith(f".{part}")), "")
        fused = places.get(plain_name(key.removesuffix(f".{part}")), []) if part else []
        if not fused or tensor.shape != (sum(place.shape[0] for place in fused),) or not tensor.isfinite().all():
            unmatched.append(key)
            continue
        (attribute, is_new_value), component = _VECTORS[part], fused[0].name.partition(".")[0]
        layers = [components[component].get_submodule(place.name.partition(".")[2]) for place in fused]
        if any(getattr(getattr(layer, attribute, None), "ndim", None) != 1 for layer in layers):
            unmatched.append(key)
            continue
        for layer, (place, rows) in zip(layers, _with_rows(fused), strict=True):
            offset = tensor[rows].to(TRAINED) - (getattr(layer, attribute).cpu() if is_new_value else 0)
            name = f"{place.name}.{attribute}"
            offsets[name] = offset + offsets.get(name, 0)
    return offsets, unmatched


def refuse_file(lora: LoraFile, family: Family, reason: str) -> NoReturn:
    stated = lora.architecture or lora.metadata.get("ss_base_model_version")
    says = f" It says that it is for {stated}." if stated else ""
    raise Error(
        f"{lora.path} is not a whole LoRA for this model, which is {family.title}: {reason}.{says} "
        "Give the model that it was trained on."
    )


def _places(family: Family) -> dict[str, list[_Place]]:
    """The linear layers, convolutions and norms, by each name that a file may give them. Fused ones are in order."""
    places: dict[str, list[_Place]] = {}
    for component in (family.denoiser, *(encoder.name for encoder in family.text_encoders)):
        shapes = {
            name: weight.shape
            for name, layer in family.skeleton(component).named_modules()
            if (weight := getattr(layer, "weight", None)) is not None
            and (isinstance(layer, nn.Linear | nn.Conv2d) or weight.ndim == 1)
        }
        # Where sd-scripts keeps diffusers' names, ComfyUI's own files still have the makers'.
        for key_of in (Family.kohya_key, type(family).kohya_key):
            fused = defaultdict[str, list[_Place]](list)
            for layer, shape in shapes.items():
                with suppress(KeyError):
                    key = key_of(family, component, layer)
                    fused[plain_name(key.key)].append(_Place(f"{component}.{layer}", shape, key))
            places |= {name: sorted(each, key=lambda place: place.key.share or ()) for name, each in fused.items()}
        stacks = {layer: [layer] for layer in shapes}
        for attention in (layer.removesuffix("to_k") for layer in shapes if layer.endswith(".to_k")):
            stacks |= {
                attention + name: [attention + part for part in parts] for name, parts in _FUSED_IN_DIFFUSERS.items()
            }
        for name, layers in stacks.items():
            if all(layer in shapes and shapes[layer][1:] == shapes[layers[0]][1:] for layer in layers):
                stack = [_Place(f"{component}.{layer}", shapes[layer], FileKey(layer)) for layer in layers]
                places[plain_name(f"{component}.{name}")] = stack
                if component == family.denoiser:
                    places[plain_name(name)] = stack
    # XLabs and ComfyUI have a name for the attention's rows alone, in a layer that also has an MLP's.
    return places | {f"{name}_qkv": each[:3] for name, each in places.items() if len(each) > 3}


def _with_rows(fused: list[_Place]) -> Iterator[tuple[_Place, torch.Tensor]]:
    """Each with the numbers of its rows in the file's layer."""
    first = 0
    for place in fused:
        rows = torch.arange(first, first := first + place.shape[0])
        yield place, rows.roll(len(rows) // 2) if place.key.swapped else rows


def _require_usable_dora(lora: LoraFile, name: str, change: Change, outputs: int) -> None:
    if change.is_dora and change.kind != "lora":
        raise Error(f"{lora.path} joins DoRA's magnitudes to a {change.kind}, which peft and nbkit cannot compute.")
    is_by_input = DORA_SCALE in change.parts and change.parts[DORA_SCALE].shape[:1] != (outputs,)
    if is_by_input or (MAGNITUDE in change.parts and change.parts[MAGNITUDE].numel() != outputs):
        raise Error(
            f"{lora.path} is a DoRA with a magnitude for each input of {name}. peft and nbkit have one for each "
            "output, so they cannot compute it. In LyCORIS, train with wd_on_output."
        )


def _of_rows(change: Change, rows: torch.Tensor) -> Change:
    """The change to these rows of a layer, in this order."""
    parts = dict(change.parts)
    if change.kind == "lokr":
        first, second = parts[FIRST], second_factor(parts)
        blocks, within = rows // len(second), rows % len(second)
        if not len(rows) % len(second) and within.equal(torch.arange(len(rows)) % len(second)):
            return replace(change, parts=parts | {FIRST: first[blocks[:: len(second)]]})
        # These rows cut through a copy of the second factor, so they are no Kronecker product of small matrices.
        whole = (first[blocks, :, None] * second[within, None]).flatten(1)
        return replace(change, parts={FIRST: torch.ones(1, 1), SECOND: whole})
    for name in parts.keys() & {*LEFT_FACTORS, DORA_SCALE, MAGNITUDE}:
        parts[name] = (parts[name].flatten() if name == MAGNITUDE else parts[name])[rows]
    # Layers that were trained apart, and then fused, each have their own columns.
    lefts = [name for name in LEFT_FACTORS if name in parts]
    used = torch.stack([parts[name].flatten(1).any(dim=0) for name in lefts]).any(dim=0)
    for left in lefts:
        parts[left], parts[LEFT_FACTORS[left]] = parts[left][:, used], parts[LEFT_FACTORS[left]][used]
    return replace(change, parts=parts)


def _shaped(change: Change, shape: torch.Size) -> Change:
    """In peft's shapes. Some files flatten a kernel, or have a 1 x 1 convolution for a linear layer."""
    kernel, ones = shape[2:], [1] * len(shape[2:])
    parts = {name: tensor.flatten(1) if tensor.ndim > 2 else tensor for name, tensor in change.parts.items()}
    for name, sides in {DOWN: kernel, UP: ones, SECOND: kernel}.items():
        if name in parts:
            parts[name] = parts[name].reshape(len(parts[name]), parts[name].shape[1] // math.prod(sides), *sides)
    for name in parts.keys() & {MAGNITUDE, DORA_SCALE}:
        parts[name] = parts[name].reshape(1, -1, *ones) if kernel else parts[name].flatten()
    return replace(change, parts=parts)


def _with_magnitudes(changes: Mapping[str, Change], family: Family) -> dict[str, Change]:
    """ComfyUI divides `dora_scale` by each row's norm in W, and peft a magnitude by its norm in W + BA."""
    reader: Callable[[str], Any] = cache(lambda name: published_reader(family.source, name, family.plan("auto")))
    converted = dict(changes)
    for name, change in changes.items():
        if DORA_SCALE in (parts := dict(change.parts)):
            component, _, layer = name.partition(".")
            base = reader(component)(f"{layer}.weight").flatten(1).to("cpu", TRAINED)
            merged = torch.addmm(base, parts[UP].flatten(1), parts[DOWN].flatten(1), alpha=change.scale)
            ratio = merged.norm(dim=1) / base.norm(dim=1).clamp(min=1e-12)
            parts[MAGNITUDE] = (scale := parts.pop(DORA_SCALE)) * ratio.view_as(scale)
            converted[name] = replace(change, parts=parts)
    return converted
