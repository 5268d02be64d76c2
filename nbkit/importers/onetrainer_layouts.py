"""OneTrainer's older configs, in its present layout. They are told by their keys, because presets have no version."""

from collections.abc import Mapping
from typing import Any

from nbkit.importers.keys import Keys, is_off
from nbkit.importers.translation import Translation

_RENAMED = {
    "lora_layers": "layer_filter",
    "lora_layer_preset": "layer_filter_preset",
    "lora_layers_regex": "layer_filter_regex",
}
# The keys that later moved into a table, with that table and their name in it.
_MOVED = {"vae_model_name": ("vae", "model_name"), "weight_decay": ("optimizer", "weight_decay")} | {
    old.format(part): (part, new)
    for part in ("unet", "text_encoder", "text_encoder_2")
    for old, new in {
        "train_{}": "train",
        "train_{}_epochs": "stop_training_after",
        "{}_learning_rate": "learning_rate",
    }.items()
}
# Later versions always save a layer filter.
_LAST_WITHOUT_FILTER = 4


def current_keys(run: Translation, document: Mapping[str, Any]) -> Keys:
    keys = Keys(document, run)
    values = keys.values
    is_early = keys.has_any("train_unet* train_text_encoder*") or keys.get("__version", int, 99) <= _LAST_WITHOUT_FILTER
    keys.spellings = {new: old for old, new in _RENAMED.items() if old in values and new not in values}
    values |= {new: values.pop(old) for new, old in keys.spellings.items()}
    if is_early and not values.keys() & {"layer_filter", "layer_filter_preset"}:
        # What a LoRA adapted before there was a choice.
        values["layer_filter_preset"] = "attn-mlp"
    _into_tables(values)
    if "loss_weight_fn" not in keys and not is_off(gamma := values.pop("min_snr_gamma", None)):
        values |= {"loss_weight_fn": "min_snr_gamma", "loss_weight_strength": gamma}
    if "timestep_distribution" not in keys and not is_off(values.get("noising_weight")):
        values["timestep_distribution"] = "sigmoid"
        keys.spellings = {**keys.spellings, "timestep_distribution": "noising_weight"}
    return keys


def _into_tables(values: dict[str, Any]) -> None:
    if isinstance(values.get("optimizer"), str):
        values["optimizer"] = {"optimizer": values["optimizer"]}
    options = (key for key in values if key.startswith("optimizer_") and key != "optimizer_defaults")
    moved = _MOVED | {key: ("optimizer", key.removeprefix("optimizer_")) for key in options}
    for old, (table, new) in moved.items():
        if old in values and isinstance(inner := values.setdefault(table, {}), dict) and new not in inner:
            inner[new] = values.pop(old)
            if new == "stop_training_after":
                inner["stop_training_after_unit"] = "epoch"
