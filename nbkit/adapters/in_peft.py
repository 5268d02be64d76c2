"""Putting an adapter into a pipeline's models as peft's layers, which the pipeline's own methods then control.

diffusers' loader is not used. It misreads a kohya file whose rank and alpha differ by layer, and knows no LoHa.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from diffusers.utils.peft_utils import set_weights_and_activate_adapters

from nbkit.adapters.lora_file import Change
from nbkit.workarounds import fill_peft_layer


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
    # peft's random initialization must not advance the user's generator.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        model.add_adapter(config, adapter)
    for name, change in changes.items():
        fill_peft_layer(model.get_submodule(name), adapter, change.parts, ranks[name], alphas[name])
    # Only now, because peft would match every layer against every pattern, which takes long for a resized LoRA.
    config.rank_pattern = {f"^{name}": value for name, value in ranks.items() if value != rank}
    config.alpha_pattern = {f"^{name}": value for name, value in alphas.items() if value != alpha}
