"""The JSON of the kohya_ss GUI, which is turned into the keys that the GUI would give sd-scripts.

It holds every field of every tab, in use or not, and 0 or "" stands for a field that is not set.
"""

import re
from collections.abc import Mapping
from typing import Any

from nbkit.errors import Error, some_of
from nbkit.importers.commands.shell import find_invocation
from nbkit.importers.trainers import kohya
from nbkit.importers.trainers.keys import Keys, is_among, is_off
from nbkit.importers.trainers.kohya_data import prompt_lines
from nbkit.importers.trainers.kohya_keys import FLOW_KEYS, LYCORIS
from nbkit.importers.trainers.translation import Translation

_SCRIPTS = {
    "sdxl": "sdxl_train_network.py",
    "flux1_checkbox": "flux_train_network.py",
    "anima_checkbox": "anima_train_network.py",
}
_OTHER_MODELS = ("sd3_checkbox", "hunyuan_image_checkbox", "lumina_checkbox")
_RENAMED = {"optimizer": "optimizer_type", "max_resolution": "resolution", "lora_network_weights": "network_weights"}

_EVERY_TYPE = "rank_dropout module_dropout loraplus_*"
_BY_BLOCK = "*_lr_weight block_lr_zero_threshold *block_dims *block_alphas"
_OF_FLUX = "*_attn_dim *_mlp_dim *_mod_dim single_dim in_dims train_*_block_indices split_qkv train_t5xxl"
_CONVOLUTIONS = "conv_dim conv_alpha"
_OF_LYCORIS = f"{_CONVOLUTIONS} dora_wd use_tucker use_scalar train_norm"
_OF_LOKR = "factor use_cp decompose_both"
# For each LoRA_type: its network_module, LyCORIS's algo, and the fields that become its network_args.
_TYPES = {
    "standard": ("networks.lora", None, _BY_BLOCK),
    "kohya locon": ("networks.lora", None, f"{_BY_BLOCK} {_CONVOLUTIONS}"),
    "kohya loha": ("networks.loha", None, f"{_CONVOLUTIONS} use_tucker"),
    "kohya lokr": ("networks.lokr", None, f"{_CONVOLUTIONS} use_tucker factor"),
    "flux1": ("networks.lora_flux", None, _OF_FLUX),
    "anima": ("networks.lora_anima", None, ""),
    "locon": (LYCORIS, "locon", _OF_LYCORIS),
    "lycoris/locon": (LYCORIS, "locon", _OF_LYCORIS),
    "lycoris/loha": (LYCORIS, "loha", _OF_LYCORIS),
    "lycoris/lokr": (LYCORIS, "lokr", f"{_OF_LYCORIS} {_OF_LOKR}"),
}
_READ_HERE = """
    *_checkbox sdxl anima_* lora_type lycoris_preset epoch lr_warmup sample_prompts additional_parameters
    noise_offset_type
"""
# Fields that are no key of sd-scripts: the GUI's own, those of other models, and all that may go into network_args.
_NOT_PASSED_ON = f"""
    {_READ_HERE} {_EVERY_TYPE} {_BY_BLOCK} {_OF_FLUX} {_OF_LYCORIS} {_OF_LOKR} model_list save_as_bool use_wandb
    extra_accelerate_launch_args stop_text_encoder_training* unit constrain rescaled train_on_input bypass_mode
    rank_dropout_scale train_blocks enable_all_linear *ggpo* conv_dims conv_alphas t5xxl_lr t5xxl_d* clip_g*
    pos_emb_* logit_* mode_scale weighting_scheme sd3_* hunyuan_* lumina_* flux1_* sdxl_*
"""
_ONLY_FLUX = f"{FLOW_KEYS} ae clip_l t5xxl* apply_t5_attn_mask model_type"
_OF_NOISE_TYPE = {
    "original": "noise_offset noise_offset_random_strength adaptive_noise_scale",
    "multires": "multires_*",
}


def is_config(document: Mapping[str, Any]) -> bool:
    return any(str(key).lower() in ("lora_type", "max_resolution") for key in document)


def read_config(run: Translation, document: Mapping[str, Any]) -> None:
    fields = Keys({key: value for key, value in document.items() if not is_off(value)}, run)
    fields.skip(*fields.values)
    for key in _OTHER_MODELS:
        if key in fields:
            raise Error(
                f"{key} is on, and nbkit does not train that model. Of the GUI's, it has SD, SDXL, FLUX, Anima."
            )
    script = next((name for key, name in _SCRIPTS.items() if key in fields), "train_network.py")

    unused = _NOT_PASSED_ON if script.startswith("flux") else f"{_NOT_PASSED_ON} {_ONLY_FLUX}"
    noise_type = fields.get("noise_offset_type", str, "Original").lower()
    unused += "".join(f" {names}" for kind, names in _OF_NOISE_TYPE.items() if kind != noise_type)
    values = {_RENAMED.get(key, key): value for key, value in fields.values.items() if not is_among(key, unused)}
    if script.startswith("anima"):
        own = {key: value for key, value in fields.values.items() if key.startswith("anima_") and key not in _SCRIPTS}
        values |= {key.removeprefix("anima_"): value for key, value in own.items()}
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

    network = _network(run, fields)
    used = f"{_READ_HERE} {' '.join(option.partition('=')[0] for option in network['network_args'])}"
    idle = [key for key in fields.values if is_among(key, unused) and not is_among(key, used)]
    if idle:
        run.notes.append(f"Unused with this LoRA_type and model, as in the GUI: {some_of(idle, 12)}.")
    keys = Keys(values | network, run)
    keys.spellings = {new: old for old, new in _RENAMED.items() if old in fields}
    if more := fields.get("additional_parameters", str):
        words = find_invocation(f"python {script} " + re.sub(r"\s+", " ", more)).script_words
        keys = Keys(kohya.flags_in(run, words), run, "--", keys)
    prompts = prompt_lines(fields.get("sample_prompts", str, ""))
    kohya.translate(run, keys, script, 0 if "dataset_config" in keys else epochs, prompts)


def _network(run: Translation, fields: Keys) -> dict[str, Any]:
    kind = fields.get("lora_type", str, "Standard" if "network_dim" in fields else "").strip().lower()
    if not kind and "adapter" not in run.overrides:
        run.problems.append('The config is not from the LoRA tab. Pass adapter="none" for a full fine-tune, or "lora".')
    elif kind not in _TYPES:
        run.refuse("LoRA_type", "trains LoRA, LoCon, DoRA, LoKr and LoHa", "adapter")
    module, algorithm, own = _TYPES.get(kind, _TYPES["standard"])
    options = {key: value for key, value in fields.values.items() if is_among(key, f"{_EVERY_TYPE} {own}")}
    if algorithm:
        options = {"conv_dim": 0, "algo": algorithm, "preset": fields.get("lycoris_preset", str, "full")} | options
    if kind == "flux1" and "split_mode" in fields:
        options["train_blocks"] = "single"
    return {"network_module": module, "network_args": [f"{key}={value}" for key, value in options.items()]}
