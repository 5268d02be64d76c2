"""The JSON of the kohya_ss GUI, which is turned into the keys that the GUI would give sd-scripts.

It holds every field of every tab, in use or not, and 0 or "" stands for a field that is not set.
"""

import re
from collections.abc import Mapping
from typing import Any

from nbkit.config import Config
from nbkit.errors import Error, some_of
from nbkit.families import titles
from nbkit.families.other_trainers import KohyaGui
from nbkit.importers.keys import Keys, is_among, is_off
from nbkit.importers.kohya import fine_tune
from nbkit.importers.kohya.command import flags_in
from nbkit.importers.kohya.data import prompt_lines
from nbkit.importers.kohya.tables import LYCORIS
from nbkit.importers.kohya.training import translate
from nbkit.importers.shell import find_invocation
from nbkit.importers.translation import NO_TEXTUAL_INVERSION, Translation, family_where, records

_OTHER_MODELS = ("sd3_checkbox", "hunyuan_image_checkbox", "lumina_checkbox")
_RENAMED = {"optimizer": "optimizer_type", "max_resolution": "resolution", "lora_network_weights": "network_weights"}

_EVERY_TYPE = "rank_dropout module_dropout loraplus_*"
_BY_BLOCK = "*_lr_weight block_lr_zero_threshold *block_dims *block_alphas"
_CONVOLUTIONS = "conv_dim conv_alpha"
_OF_LYCORIS = f"{_CONVOLUTIONS} dora_wd use_tucker use_scalar train_norm"
_OF_LOKR = "factor use_cp decompose_both"
# For each general LoRA_type: its network_module, LyCORIS's algo, and the fields that become its network_args.
_TYPES = {
    "standard": ("networks.lora", None, _BY_BLOCK),
    "kohya locon": ("networks.lora", None, f"{_BY_BLOCK} {_CONVOLUTIONS}"),
    "kohya loha": ("networks.loha", None, f"{_CONVOLUTIONS} use_tucker"),
    "kohya lokr": ("networks.lokr", None, f"{_CONVOLUTIONS} use_tucker factor"),
    "locon": (LYCORIS, "locon", _OF_LYCORIS),
    "lycoris/locon": (LYCORIS, "locon", _OF_LYCORIS),
    "lycoris/loha": (LYCORIS, "loha", _OF_LYCORIS),
    "lycoris/lokr": (LYCORIS, "lokr", f"{_OF_LYCORIS} {_OF_LOKR}"),
}
_READ_HERE = (
    "*_checkbox lora_type lycoris_preset epoch lr_warmup sample_prompts additional_parameters noise_offset_type"
)
# Fields that are no key of sd-scripts: the GUI's own, those of other models, and all that may go into network_args.
_NOT_PASSED_ON = f"""
    {_EVERY_TYPE} {_BY_BLOCK} {_OF_LYCORIS} {_OF_LOKR} model_list save_as_bool use_wandb
    extra_accelerate_launch_args stop_text_encoder_training* unit constrain rescaled train_on_input bypass_mode
    rank_dropout_scale train_blocks enable_all_linear *ggpo* conv_dims conv_alphas t5xxl_lr t5xxl_d* clip_g*
    pos_emb_* logit_* mode_scale weighting_scheme sd3_* hunyuan_* lumina_*
"""
# Fields that tell the tab which saved a config. The Dreambooth tab has none of its own.
_OF_LORA_TAB = f"lora_type {fine_tune.ADAPTER_KEYS}"
_OF_EMBEDDING_TAB = "token_string num_vectors_per_token"
_OF_FINETUNE_TAB = "image_folder train_dir generate_* create_* *_metadata_filename use_latent_files full_path"
_OF_NOISE_TYPE = {
    "original": "noise_offset noise_offset_random_strength adaptive_noise_scale",
    "multires": "multires_*",
}


def is_config(document: Mapping[str, Any]) -> bool:
    return any(str(key).lower() in ("lora_type", "max_resolution") for key in document)


def read_config(run: Translation, document: Mapping[str, Any]) -> Config:
    fields = Keys({key: value for key, value in document.items() if not is_off(value)}, run)
    fields.skip(*fields.values)
    for key in _OTHER_MODELS:
        if key in fields:
            known = titles(lambda facts: facts.other_trainers.kohya_gui.checkbox or facts.other_trainers.is_assumed)
            raise Error(f"{key} is on, and nbkit does not train that model. Of the GUI's, it has {known}.")
    run.family = family_where(lambda record: _is_ticked(fields, record.kohya_gui.checkbox)) or run.family

    read_here, unused = _fields_kept_back(run, fields)
    values = {_RENAMED.get(key, key): value for key, value in fields.values.items() if not is_among(key, unused)}
    if prefix := run.record.kohya_gui.prefix:
        own = (key for key in fields.values if key.startswith(prefix) and key != run.record.kohya_gui.checkbox)
        values |= {key.removeprefix(prefix): fields.values[key] for key in own}
    for key in ("optimizer_args", "lr_scheduler_args"):
        values[key] = " ".join(fields.several(key, str)).replace('"', "").split()
    if percent := fields.get("lr_warmup", float):
        values.setdefault("lr_warmup_steps", f"{percent}%")
    epochs = fields.get("epoch", int, 1)
    if values.get("lr_scheduler") == "cosine_with_restarts":
        values.setdefault("lr_scheduler_num_cycles", epochs)
    # A rate of 0 freezes its part, unless both are 0.
    denoiser_learns, text_learns = bool(fields.get("unet_lr", float)), bool(fields.get("text_encoder_lr", float))
    values["network_train_unet_only"] = denoiser_learns and not text_learns
    if text_learns and not denoiser_learns:
        run.refuse("A unet_lr of 0", "always trains the denoiser", "learning_rate")

    # The other tabs give a meaning to some fields that are 0.
    saved = Keys(document, run)
    saved.skip(*saved.values)
    network = _network(run, fields) if saved.has_any(_OF_LORA_TAB) else {}
    if not network:
        values = _of_another_tab(run, saved, values)
    used = f"{read_here} {' '.join(option.partition('=')[0] for option in network.get('network_args', ()))}"
    used += "" if network else f" {fine_tune.STOP}"
    idle = [key for key in fields.values if is_among(key, unused) and not is_among(key, used)]
    if idle:
        run.notes.append(
            f"Unused with this {'LoRA_type' if network else 'tab'} and model, as in the GUI: {some_of(idle, 12)}."
        )
    keys = Keys(values | network, run)
    keys.spellings = {new: old for old, new in _RENAMED.items() if old in fields}
    if more := fields.get("additional_parameters", str):
        words = find_invocation(f"python train.py {' '.join(more.split())}", re.compile(r"train\.py")).script_words
        keys = Keys(flags_in(run, words), run, "--", keys)
    prompts = prompt_lines(fields.get("sample_prompts", str, ""))
    counts = "dataset_config" not in keys
    halves = counts and not network and "flip_aug" in fields and saved.has_any(_OF_FINETUNE_TAB)
    return translate(run, keys, True, epochs if counts else 0, prompts, halves)


def _is_ticked(fields: Keys, checkbox: str | None) -> bool:
    """The Finetune tab ends every such name in _checkbox."""
    return checkbox is not None and (checkbox in fields or f"{checkbox}_checkbox" in fields)


def _of_another_tab(run: Translation, saved: Keys, values: dict[str, Any]) -> dict[str, Any]:
    """The script's keys, for a config that is not from the LoRA tab."""
    if saved.has_any(_OF_EMBEDDING_TAB):
        run.refuse("The Textual Inversion tab", NO_TEXTUAL_INVERSION, "adapter")
        return values
    kohya, is_finetune = run.record.kohya, saved.has_any(_OF_FINETUNE_TAB)
    rates = {key: saved.get(key, float) for key in kohya.full_text_rates}
    # The script gets only its own model's rates. A batch_size is that of encoding the images.
    dropped = f"learning_rate_te* network_train_unet_only batch_size {_OF_FINETUNE_TAB}"
    values = {key: value for key, value in values.items() if not is_among(key, dropped)} | rates
    if is_finetune:
        fine_tune.begin(run, text_learns=False)
        # This tab always has buckets, and never gives a number of cycles.
        values |= {"enable_bucket": True, "lr_scheduler_num_cycles": None}
        if "dataset_config" not in values and ("image_folder" in saved or "data" in run.overrides):
            values["datasets"] = [{"image_dir": saved.get("image_folder", str)}]
            run.notes.append("Captions are read from the files beside the images, not from the GUI's metadata.")
        return values
    stop = saved.get(fine_tune.STOP, float, 0) if kohya.full_trains_text_encoder else 0
    fine_tune.begin(run, stop >= 0 if kohya.full_trains_text_encoder else any(rates.values()))
    if 0 < stop < 100:
        run.put(text_encoder_fraction=stop / 100)
        run.notes.append(f"{fine_tune.STOP} is taken as a percentage of the steps, as the GUI labels it.")
    return values


def _fields_kept_back(run: Translation, fields: Keys) -> tuple[str, str]:
    """Lists of those that this module reads, and of all that do not go to the script under their own names."""
    read_here, unused = [_READ_HERE], [_NOT_PASSED_ON]
    for gui in (record.kohya_gui for record in records()):
        read_here += [gui.checkbox or "", f"{gui.prefix}*" if gui.prefix else ""]
        unused += [gui.network_args, gui.unused_fields, "" if gui is run.record.kohya_gui else gui.own_fields]
    noise_type = fields.get("noise_offset_type", str, "Original").lower()
    unused += [names for kind, names in _OF_NOISE_TYPE.items() if kind != noise_type]
    return " ".join(read_here), " ".join(read_here + unused)


def _network(run: Translation, fields: Keys) -> dict[str, Any]:
    kind = fields.get("lora_type", str, "Standard").strip().lower()
    family = family_where(lambda record: record.kohya_gui.lora_type == kind)
    if kind not in _TYPES and not family:
        run.refuse("LoRA_type", "trains LoRA, LoCon, DoRA, LoKr and LoHa", "adapter")
    module, algorithm, own = _TYPES.get(kind, _TYPES["standard"])
    gui = family.other_trainers.kohya_gui if family else KohyaGui()
    if family:
        module, own = family.other_trainers.kohya.module or module, gui.network_args
    options = {key: value for key, value in fields.values.items() if is_among(key, f"{_EVERY_TYPE} {own}")}
    if algorithm:
        options = {"conv_dim": 0, "algo": algorithm, "preset": fields.get("lycoris_preset", str, "full")} | options
    for key, implied in gui.implied_args.items():
        options |= implied if key in fields else {}
    return {"network_module": module, "network_args": [f"{key}={value}" for key, value in options.items()]}
