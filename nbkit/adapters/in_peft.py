"""Putting an adapter into a pipeline's models as peft's layers, which the pipeline's own methods then control.

diffusers' loader is not used. It misreads a kohya file whose rank and alpha differ by layer, and knows no LoHa.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from diffusers.utils.peft_utils import set_weights_and_activate_adapters
from torch import nn

from nbkit.adapters.lora import MAGNITUDE
from nbkit.adapters.lora_file import Change


def add_peft_adapters(components: Mapping[str, Any], adapter: str, changes: Mapping[str, Change]) -> list[str]:
    """`changes` are by `component.layer`. Returns the adapters' names: peft needs one for each kind in a file."""
    groups, names = defaultdict[tuple[str, str], dict[str, Change]](dict), dict[str, str]()
    for name, change in changes.items():
        component, _, layer = name.partition(".")
        names.setdefault(change.kind, f"{adapter}_{change.kind}" if names else adapter)
        groups[component, names[change.kind]][layer] = change
    for (component, name), layers in groups.items():
        _add(components[component], name, layers)
    return [*names.values()]


def set_strengths(model: Any, strengths: Mapping[str, float]) -> None:
    """Turns on all of the adapters that are named. peft turns the others off when it adds one."""
    set_weights_and_activate_adapters(model, [*strengths], [*strengths.values()])
    model.requires_grad_(False)


def _add(model: Any, adapter: str, changes: Mapping[str, Change]) -> None:
    import peft

    ranks = {name: change.rank or 1 for name, change in changes.items()}
    alphas = {name: change.scale * ranks[name] for name, change in changes.items()}
    rank, alpha = (Counter(each.values()).most_common(1)[0][0] for each in (ranks, alphas))
    kind, shared = next(iter(changes.values())).kind, {"r": rank, "target_modules": list(changes)}
    if kind == "lora":
        config = peft.LoraConfig(**shared, lora_alpha=alpha, use_dora=any(each.is_dora for each in changes.values()))
    else:
        config = (peft.LoKrConfig if kind == "lokr" else peft.LoHaConfig)(**shared, alpha=alpha)
    # peft draws starting values, which must not move the user's random numbers.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        model.add_adapter(config, adapter)
    for name, change in changes.items():
        layer = model.get_submodule(name)
        layer.r[adapter], (layer.lora_alpha if kind == "lora" else layer.alpha)[adapter] = ranks[name], alphas[name]
        _set_parts(layer, adapter, change)
    # Only now, because peft would match every layer against every pattern, which takes long for a resized LoRA.
    config.rank_pattern = {f"^{name}": value for name, value in ranks.items() if value != rank}
    config.alpha_pattern = {f"^{name}": value for name, value in alphas.items() if value != alpha}


def _set_parts(layer: Any, adapter: str, change: Change) -> None:
    """The file's tensors replace peft's, whose shapes may be others."""
    holders = {name: holder for name in layer.adapter_layer_names if adapter in (holder := getattr(layer, name))}
    if change.kind != "lora":
        like = next(iter(holders.values()))[adapter]
        for holder in holders.values():
            del holder[adapter]
        for part, tensor in change.parts.items():
            getattr(layer, part)[adapter] = nn.Parameter(tensor.to(like).contiguous())
        return
    for part, tensor in change.parts.items():
        module = holders[part.removesuffix(".weight")][adapter]
        module.weight = nn.Parameter(tensor.to(module.weight).contiguous())
    if MAGNITUDE not in change.parts:
        # A plain layer within a DoRA.
        layer.use_dora[adapter] = False
        layer.lora_variant.pop(adapter, None)
