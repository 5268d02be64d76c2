"""Matching the layers of anyone's adapter file to a model's, which have diffusers' names.

Files name a layer as diffusers does or as the model's makers do, with dots or with underscores, after one of several
prefixes. The makers' layout may fuse several of diffusers' layers into one, or swap the halves of one.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from nbkit.errors import Error, some_of
from nbkit.models.adapters.lora import DOWN, MAGNITUDE, UP
from nbkit.models.adapters.lora_file import DORA_SCALE, Change, LoraFile, read_lora
from nbkit.models.adapters.lycoris import FIRST, PAIRS, SECOND, second_factor
from nbkit.models.families.base import Family
from nbkit.models.loading import published_reader
from nbkit.models.precision import TRAINED
from nbkit.models.products import Factors
from nbkit.models.single_file import FileKey

_DENOISER_PREFIXES = re.compile(
    r"(base_model\.model\.)?(lora_unet[._]|lora_transformer_|lycoris_|(model\.)?diffusion_model\.|unet\.|transformer\.)?"
)
# Each part that has a row for every output, with the part that it multiplies.
_LEFT_FACTORS = {UP: DOWN, **PAIRS}


@dataclass(frozen=True)
class _Place:
    """One of the model's layers, and where it is within a layer of a file."""

    name: str
    shape: torch.Size
    key: FileKey


def lora_factors(path: Path, family: Family) -> dict[str, Factors]:
    """A plain LoRA's down and up matrices by `component.layer`, with the scale in the second. None is left out."""
    changes, unmatched = match_layers(lora := read_lora(path), family)
    if lora.others or any(change.kind != "lora" or change.is_dora for change in changes.values()):
        raise Error(f"{path} is not a plain LoRA, and only such a one can be used here. Give another file.")
    if unmatched or not changes:
        refuse_file(lora, family, f"it has layers that the model lacks: {some_of(unmatched, most=2)}")
    return {name: (change.parts[DOWN], change.parts[UP] * change.scale) for name, change in changes.items()}


def match_layers(lora: LoraFile, family: Family) -> tuple[dict[str, Change], list[str]]:
    """The file's changes by `component.layer`, and the names of its layers that the model lacks or cannot adapt."""
    places, changes, unmatched = _places(family), {}, []
    for name, change in lora.changes.items():
        if not (fused := places.get(plain_name(name))):
            unmatched.append(name)
            continue
        outputs, inputs = sum(place.shape[0] for place in fused), fused[0].shape[1:].numel()
        if (found := _matrix_shape(change)) != (outputs, inputs):
            refuse_file(lora, family, f"its {name} is {list(found)}, where the model has {[outputs, inputs]}")
        _require_usable_dora(lora, name, change, outputs)
        first = 0
        for place in fused:
            rows = torch.arange(first, first := first + place.shape[0])
            rows = rows.roll(len(rows) // 2) if place.key.swapped else rows
            part = change if len(fused) == 1 and not place.key.swapped else _of_rows(change, rows)
            if part.rank != 0:
                changes[place.name] = _shaped(part, place.shape)
    # A few may be missing from a model of the same family, as schnell lacks the guidance layers of FLUX.1 dev.
    of_denoiser = [name for name in unmatched if not re.match(r"lora_te|text_encoder", name)]
    if len(of_denoiser) > sum(name.startswith(f"{family.denoiser}.") for name in changes):
        refuse_file(lora, family, f"it has layers that the model lacks: {some_of(of_denoiser, most=2)}")
    return _with_magnitudes(changes, family), unmatched


def refuse_file(lora: LoraFile, family: Family, reason: str) -> NoReturn:
    stated = lora.architecture or lora.metadata.get("ss_base_model_version")
    says = f" It says that it is for {stated}." if stated else ""
    raise Error(
        f"{lora.path} is not a whole LoRA for this model, which is {family.title}: {reason}.{says} "
        "Give the model that it was trained on."
    )


def _places(family: Family) -> dict[str, list[_Place]]:
    """By each name that a file may give them. Fused layers are in the order of their rows."""
    places: dict[str, list[_Place]] = {}
    # Other trainers also adapt Anima's conditioner, which reads its encoder.
    encoders = (encoder.name for encoder in family.text_encoders if encoder.target_layers or encoder.reads)
    for component in (family.denoiser, *encoders):
        modules = family.skeleton(component).named_modules()
        shapes = {name: layer.weight.shape for name, layer in modules if isinstance(layer, nn.Linear | nn.Conv2d)}
        # Where sd-scripts keeps diffusers' names, ComfyUI's own files still have the makers'.
        for key_of in (Family.kohya_key, type(family).kohya_key):
            fused = defaultdict[str, list[_Place]](list)
            for layer, shape in shapes.items():
                with suppress(KeyError):
                    key = key_of(family, component, layer)
                    fused[plain_name(key.key)].append(_Place(f"{component}.{layer}", shape, key))
            places |= {name: sorted(each, key=lambda place: place.key.share or ()) for name, each in fused.items()}
        for layer, shape in shapes.items():
            name = plain_name(layer if component == family.denoiser else f"{component}.{layer}")
            places[name] = [_Place(f"{component}.{layer}", shape, FileKey(layer))]
    return places


def plain_name(name: str) -> str:
    """What all spellings of a layer's name have in common."""
    name = _DENOISER_PREFIXES.sub("", name, count=1).replace(".", "_")
    return name.replace("lora_te1_", "lora_te_").replace("text_model_", "").replace("to_out_0", "to_out")


def _matrix_shape(change: Change) -> tuple[int, int]:
    parts = change.parts
    if change.kind == "lokr":
        first, second = parts[FIRST], second_factor(parts)
        return len(first) * len(second), first.shape[1] * second.shape[1]
    left = next(name for name in _LEFT_FACTORS if name in parts)
    return len(parts[left]), parts[_LEFT_FACTORS[left]].shape[1:].numel()


def _require_usable_dora(lora: LoraFile, name: str, change: Change, outputs: int) -> None:
    if change.is_dora and change.kind != "lora":
        raise Error(f"{lora.path} joins DoRA's magnitudes to a {change.kind}, which peft and nbkit cannot compute.")
    if DORA_SCALE in change.parts and change.parts[DORA_SCALE].shape[:1] != (outputs,):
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
    for name in parts.keys() & {*_LEFT_FACTORS, DORA_SCALE, MAGNITUDE}:
        parts[name] = parts[name][rows]
    # Layers that were trained apart, and then fused, each have their own columns.
    lefts = [name for name in _LEFT_FACTORS if name in parts]
    used = torch.stack([parts[name].flatten(1).any(dim=0) for name in lefts]).any(dim=0)
    for left in lefts:
        parts[left], parts[_LEFT_FACTORS[left]] = parts[left][:, used], parts[_LEFT_FACTORS[left]][used]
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
