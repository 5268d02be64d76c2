"""kohya's training TOML. A command's flags and the GUI's fields are turned into its keys."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nbkit.config import Config
from nbkit.errors import Error
from nbkit.families import titles
from nbkit.families.facts import Facts
from nbkit.families.other_trainers import UNET_BLOCKS, UNET_TRANSFORMERS
from nbkit.importers.keys import Keys, Rules, is_among
from nbkit.importers.kohya import fine_tune, tables
from nbkit.importers.kohya.annealing import put_annealing
from nbkit.importers.kohya.data import batches_in_epoch, read_data, read_prompts
from nbkit.importers.layers import put_layers
from nbkit.importers.sources import put_epochs
from nbkit.importers.translation import LARGEST_RANK, PRECISIONS, SQUEEZES, TRACKERS, Translation, family_where, records

_OWN_KEYS = """
    pretrained_model_name_or_path dit network_* dataset_config train_data_dir datasets max_train_* optimizer_type
    output_name output_dir unet_lr train_batch_size
"""
_OF_SCHEDULE = ("lr_scheduler", "lr_warmup_steps", "lr_scheduler_num_cycles", "lr_scheduler_power")
_OF_CUSTOM_SCHEDULE = ("lr_scheduler_type", "lr_scheduler_args")
_RANGE = ("min_timestep", "max_timestep")
_LYCORIS_PRESETS = {
    "full": UNET_BLOCKS,
    "full-lin": rf"{UNET_TRANSFORMERS}|conv_shortcut|time_emb_proj",
    "attn-mlp": UNET_TRANSFORMERS,
    "attn-only": r"\.attn\d\.",
}


def is_config(document: Mapping[str, Any]) -> bool:
    return any(is_among(key.lower(), _OWN_KEYS) for key in flattened(document))


def read_config(run: Translation, document: Mapping[str, Any]) -> Config:
    keys = Keys(flattened(document), run)
    if keys.values.keys() <= {"general", "datasets"}:
        read_data(run, keys)
        remedy = "give the training TOML" if run.beside else "paste the training TOML, and this one below it"
        run.notes.append(f"This is a data set TOML, so all else has nbkit's defaults. For more, {remedy}.")
        return run.finish(_rules())
    run.family = _family(keys) or run.family
    fine_tune.begin_if_told(run, keys)
    return translate(run, keys)


def flattened(document: Mapping[str, Any]) -> dict[str, Any]:
    """The names of a training TOML's sections mean nothing. [general] stays, for a data set in the same text."""
    flat: dict[str, Any] = {}
    for key, value in document.items():
        is_section = isinstance(value, dict) and not (key == "general" and "datasets" in document)
        flat |= value if is_section else {key: value}
    return {str(key): value for key, value in flat.items()}


def translate(
    run: Translation,
    keys: Keys,
    has_script: bool = False,
    gui_epochs: int = 0,
    prompts: list[str] | None = None,
    halves_steps: bool = False,
) -> Config:
    """The GUI has epochs that it counts by itself, holds its sample prompts, and may halve max_train_steps."""
    _model(run, keys)
    epoch = _data_and_length(run, keys, gui_epochs)
    if halves_steps and run.settings.get("steps") and "max_train_epochs" not in keys:
        run.put(steps=math.ceil(run.settings["steps"] / 2))
        run.notes.append(f"With flip_aug, the GUI's Finetune tab halves the steps, to {run['steps']}.")
    if run.settings.get("adapter") != "none":
        _network(run, keys, has_script)
    _optimizer(run, keys)
    if run.is_unet:
        _unet_settings(run, keys)
    else:
        _flow_settings(run, keys)
    _gallery(run, keys, epoch, prompts)
    run.put_precision(keys, "mixed_precision", PRECISIONS)
    run.put(gradient_checkpointing=keys.get("gradient_checkpointing", bool) or None)
    run.put(checkpoint_every=keys.get("save_every_n_steps", int) or None)
    run.copy(keys, "seed", "seed", int)
    return run.finish(_rules())


def _rules() -> Rules:
    of_families = {key: value for record in records() for key, value in record.kohya.harmless.items()}
    return replace(tables.RULES, harmless={**tables.RULES.harmless, **of_families})


def _family(keys: Keys) -> Facts | None:
    """A TOML does not say which script it is for."""
    module = keys.get("network_module", str, "").lower()
    family = family_where(lambda record: record.kohya.module == module)
    if not family and "dit" in keys and module.startswith("networks.lora_"):
        known = titles(lambda facts: facts.other_trainers.kohya.script)
        raise Error(f"network_module is for a model that nbkit does not train. It reads kohya's configs for {known}.")
    family = family or family_where(lambda record: any(key in keys for key in record.kohya.telling_keys))
    if not family and "dit" in keys:
        raise Error("nbkit cannot tell that this config is for a model that it trains. Give its command too.")
    return family


def _model(run: Translation, keys: Keys) -> None:
    key = "dit" if "dit" in keys else "pretrained_model_name_or_path"
    run.put(model=run.path(keys, key, "model"))
    if "output" not in run.overrides:
        run.put_output(keys.get("output_dir", str, "").strip(), keys.get("output_name", str, "").strip())
    keys.skip("output_dir", "output_name")
    if run.is_unet:
        run.put(vae=run.path(keys, "vae", "vae"))
    else:
        given = [keys.name(key) for key in tables.COMPONENTS if key in keys]
        run.list("Not used, because nbkit takes them from the model's repository, or from components_from", given)
        keys.skip(*tables.COMPONENTS)
    _base_weights(run, keys)
    if (word := run.record.kohya.model_version) and word not in keys.get("model_version", str, "").lower():
        run.refuse(keys.name("model_version"), f"trains {run.family.title}, and no other model of that script", "model")


def _base_weights(run: Translation, keys: Keys) -> None:
    """LoRAs that are merged into the model before training, and are not in the result."""
    files, strengths = keys.several("base_weights", str), keys.several("base_weights_multiplier", float)
    if not (files := [file for file in files if file.strip()]) or "training_adapter" in run.overrides:
        return
    name = keys.name("base_weights")
    # A LoRA of a UNet mostly changes text encoders too, which a training adapter cannot.
    if len(files) > 1 or strengths[:1] not in ([], [1]) or run.is_unet:
        run.refuse(name, "trains under one LoRA at full strength, on a flow model", "training_adapter")
        return
    file = Keys({name: files[0]}, run)
    found = run.companion(file, name)
    run.put(training_adapter=str(found) if found else run.path(file, name, "training_adapter"))
    run.notes.append(f"{name} becomes training_adapter, so the samples are generated without it.")


def _data_and_length(run: Translation, keys: Keys, gui_epochs: int) -> int:
    """Returns the steps in an epoch, or 0 if the images cannot be counted."""
    sources = read_data(run, keys)
    processes = _processes(keys)
    if processes < 1:
        keys.reject("num_processes", "1 or more")
    run.put(accumulation=keys.get("gradient_accumulation_steps", int, 1))
    run.put_processes(processes)
    accumulation = max(run.count("accumulation"), 1)
    epoch = math.ceil(batches_in_epoch(run, sources) / accumulation)
    if epochs := keys.get("max_train_epochs", int):
        run.ignore(keys, "max_train_steps")
        put_epochs(run, epochs, epochs * epoch, sources)
    elif gui_epochs and "max_train_steps" not in keys:
        # The GUI doubles the steps for any class folder, even an empty one.
        samples = sum(source.samples for source in sources) * gui_epochs * (2 if "reg_data_dir" in keys else 1)
        steps = math.ceil(samples * processes / max(run.count("batch_size"), 1) / accumulation)
        put_epochs(run, gui_epochs, steps, sources)
    elif "epochs" in run.overrides:
        keys.skip("max_train_steps")
    else:
        run.copy(keys, "max_train_steps", "steps", int, 1600)
    return epoch


def _processes(keys: Keys) -> int:
    return int(keys.get("num_processes", int, keys.get("nproc_per_node", int, 1)))


def _options(run: Translation, keys: Keys, key: str) -> Keys:
    """A list of "name=value"."""
    pairs = [text.partition("=") for text in keys.several(key, str) if text.strip()]
    if not all(equals for _, equals, _ in pairs):
        keys.reject(key, "a list of name=value, without spaces")
    return Keys({name: value.strip("\"' ") for name, equals, value in pairs if equals}, run, f"{keys.name(key)} ")


def _network(run: Translation, keys: Keys, has_script: bool) -> None:
    if not has_script and not keys.has_any("network_*") and "adapter" not in run.overrides:
        run.problems.append('The config has no network_module. Pass adapter="lora", or "none" for a full fine-tune.')
    options, module = _options(run, keys, "network_args"), keys.get("network_module", str, "networks.lora").lower()
    is_lycoris = module == tables.LYCORIS
    adapters = {record.kohya.module: "lora" for record in records()} | tables.ADAPTERS
    if is_lycoris:
        run.choose(options, "algo", "adapter", tables.ALGORITHMS, "lora")
    elif module not in adapters:
        run.refuse(keys.name("network_module"), "trains LoRA, DoRA, LoKr and LoHa, for the models it knows", "adapter")
    run.put(adapter=adapters.get(module))
    if options.get("dora_wd", bool):
        if run.settings.get("adapter") != "lora":
            run.refuse(options.name("dora_wd"), "has DoRA only for a plain LoRA", "adapter")
        run.put(adapter="dora")
    run.copy(keys, "network_dim", "rank", int, 4)
    run.copy(keys, "network_alpha", "alpha", float, 1.0)
    if run.settings.get("alpha") == 0:
        run.settings["alpha"] = run.settings.get("rank")
    run.put(adapter_dropout=options.get("dropout", float, keys.get("network_dropout", float)))
    run.put(start_from=run.path(keys, "network_weights", "start_from"))
    if keys.get("dim_from_weights", bool):
        if "network_dim" not in keys:
            run.refuse(keys.name("dim_from_weights"), "takes no rank from a file", "rank")
        run.notes.append(
            f"{keys.name('dim_from_weights')} is not followed: the rank is {run['rank']} and alpha {run['alpha']}. "
            "Check that the file has that alpha. Another rank is reported before training."
        )
    if (factor := options.get("factor", int, -1)) > 0:
        run.put(lokr_factor=factor)
    if run["adapter"] == "lokr" and (options.get("full_matrix", bool) or run.count("rank") >= LARGEST_RANK):
        run.put_whole_lokr()
    _layers(run, options, is_lycoris)


def _layers(run: Translation, options: Keys, is_lycoris: bool) -> None:
    pattern = run.record.kohya.adapted
    rank = options.get("conv_dim", int, run.settings.get("rank", 0) if is_lycoris else 0)
    alpha = options.get("conv_alpha", float, run.settings.get("alpha") if is_lycoris else 1.0)
    if run.is_unet and is_lycoris and "target_layers" not in run.overrides:
        pattern = options.choice("preset", _LYCORIS_PRESETS, "full") or pattern
        if pattern == UNET_BLOCKS and not rank:
            pattern = _LYCORIS_PRESETS["full-lin"]
        if pattern in (UNET_BLOCKS, _LYCORIS_PRESETS["full-lin"]) and run.record.kohya.lycoris_adapts_more:
            run.notes.append(
                f"In {run.family.title}, LyCORIS also adapts a few layers outside the blocks, and nbkit does not."
            )
    elif run.is_unet and rank:
        pattern = UNET_BLOCKS
    elif is_lycoris and options.get("preset", str, "full") != "full":
        run.refuse(options.name("preset"), "knows LyCORIS's presets only for UNets", "target_layers")
    if pattern == UNET_BLOCKS and rank > 0:
        run.check_convolutions(options.name("conv_dim"), rank, alpha or rank)
    only = options.choice("train_blocks", {"all": "", "double": "transformer", "single": "single"}) or ""
    doubles, singles = (_indices(options, f"train_{kind}_block_indices") for kind in ("double", "single"))

    def is_adapted(layer: str) -> bool:
        indices = singles if layer.startswith("single") else doubles
        if not (re.search(pattern, layer) and layer.startswith(only)):
            return False
        return indices is None or any(layer.split(".")[1:2] == [str(index)] for index in indices)

    put_layers(run, "network_args", is_adapted)


def _indices(options: Keys, key: str) -> list[int] | None:
    """From "0,2,5-8". None stands for all."""
    text = options.get(key, str, "all").replace(" ", "").lower()
    if text == "all":
        return None
    if not re.fullmatch(r"none|\d\d?(-\d\d?)?(,\d\d?(-\d\d?)?)*", text):
        options.reject(key, "numbers and ranges, such as 0,2,5-8")
        return None
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [index for first, last in ranges for index in range(int(first), int(last or first) + 1)]


def _optimizer(run: Translation, keys: Keys) -> None:
    name = keys.get("optimizer_type", str, "AdamW8bit" if keys.get("use_8bit_adam", bool) else "AdamW")
    # A class may be given with its module, as in bitsandbytes.optim.AdamW8bit.
    optimizer = tables.OPTIMIZERS.get(name.strip().lower().rpartition(".")[2])
    if keys.get("use_lion_optimizer", bool) or not optimizer:
        known = "has AdamW, AdamW8bit, AdamWScheduleFree, Adafactor, DAdaptAdam and Prodigy"
        run.refuse(keys.name("optimizer_type"), known, "optimizer")
    run.put(optimizer=optimizer)
    options = _options(run, keys, "optimizer_args")
    is_relative = run.put_adafactor(options, default=True)
    betas = Keys({"betas": re.findall(r"[^\s,()\[\]]+", options.get("betas", str, ""))}, run, "optimizer_args ")
    warm_up = options.get("warmup_steps", int, 0)
    run.put_optimizer_options(options, betas.several("betas", float))
    run.copy(keys, "max_grad_norm", "max_grad_norm", float)
    _rates(run, keys)
    if optimizer == "adamw_schedulefree":
        run.ignore(keys, *_OF_SCHEDULE, *_OF_CUSTOM_SCHEDULE)
        run.put(lr_warmup_steps=warm_up)
    elif is_relative or (optimizer == "adafactor" and keys.get("lr_scheduler", str, "").lower() == "adafactor"):
        # That scheduler only reports the optimizer's own rate.
        run.ignore(keys, *_OF_SCHEDULE, *_OF_CUSTOM_SCHEDULE)
    else:
        _schedule(run, keys)


def _rates(run: Translation, keys: Keys) -> None:
    default = keys.get("learning_rate", float, 2e-6)
    if run.settings.get("adapter") == "none":
        run.put_rates(default, fine_tune.text_rates(run, keys, default))
        return
    rates = keys.several("text_encoder_lr", float) or [keys.get("learning_rate_te", float, default)]
    if run["adapter"] == "none":
        learns = keys.get("train_text_encoder", bool)
    else:
        learns = not keys.get("network_train_unet_only", bool) and run.record.kohya.adapts_text_encoder
    if run.record.kohya.adapts_text_encoder and not run.record.clips:
        # The script stops if the text encoder is both cached and trained, so a cached one is frozen.
        if learns and rates[0] and not keys.get("cache_text_encoder_outputs", bool):
            run.notes.append("Without network_train_unet_only, sd-scripts adapts the text encoder, and nbkit does not.")
        learns = False
    # sd-scripts gives the first rate to every CLIP.
    run.put_rates(keys.get("unet_lr", float, default), rates[:1] if learns else [])


def _schedule(run: Translation, keys: Keys) -> None:
    if "lr_schedule" in run.overrides:
        keys.skip(*_OF_CUSTOM_SCHEDULE)
    elif kind := keys.get("lr_scheduler_type", str):
        name, options = keys.name("lr_scheduler_type"), _options(run, keys, "lr_scheduler_args")
        run.ignore(keys, *_OF_SCHEDULE)
        if kind.strip().removeprefix("torch.optim.lr_scheduler.") == "CosineAnnealingLR":
            put_annealing(run, name, options, _processes(keys))
        else:
            run.refuse(name, "follows only CosineAnnealingLR", "lr_schedule")
        return
    run.choose(keys, "lr_scheduler", "lr_schedule", {name: name for name in tables.SCHEDULES}, "constant")
    run.copy(keys, "lr_scheduler_num_cycles", "lr_cycles", int)
    run.copy(keys, "lr_scheduler_power", "lr_power", float)
    run.ignore(keys, "lr_decay_steps", "lr_scheduler_min_lr_ratio")
    if run.settings.get("lr_schedule") == "constant":
        run.ignore(keys, "lr_warmup_steps")
        return
    text = keys.get("lr_warmup_steps", str, "0").strip()
    if not re.fullmatch(r"(\d{1,12}(\.\d*)?|\.\d+)%?", text):
        keys.reject("lr_warmup_steps", "a number of steps, or a share such as 0.1")
        return
    length = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    run.put_warm_up(keys.name("lr_warmup_steps"), length, is_share=length < 1 or text.endswith("%"))


def _unet_settings(run: Translation, keys: Keys) -> None:
    run.ignore(keys, *tables.FLOW_KEYS.split())
    if run.record.kohya.reads_clip_skip:
        run.put(clip_skip=keys.get("clip_skip", int) or None)
    else:
        run.ignore(keys, "clip_skip")
    run.put(
        prediction_type="v_prediction" if keys.get("v_parameterization", bool) else None,
        zero_terminal_snr=keys.get("zero_terminal_snr", bool) or None,
        min_snr_gamma=keys.get("min_snr_gamma", float) or None,
    )
    run.copy(keys, "noise_offset", "noise_offset", float)
    lowest, highest = _timestep_bounds(keys)
    run.put_timestep_range(keys.either(*_RANGE), lowest, highest + (lowest == highest))
    run.copy(keys, "max_token_length", "caption_tokens", int, 75)
    if sampler := tables.SAMPLERS.get(keys.get("sample_sampler", str, "").lower()):
        run.put(sampler=sampler)
    elif "sample_sampler" in keys:
        run.notes.append(f"nbkit lacks that {keys.name('sample_sampler')}, so samples use the model's own.")


def _timestep_bounds(keys: Keys) -> tuple[int, int]:
    return keys.get(_RANGE[0], int, 0), keys.get(_RANGE[1], int, 1000)


def _flow_range(run: Translation, keys: Keys, sampling: str) -> None:
    (lowest, highest), name = _timestep_bounds(keys), keys.either(*_RANGE)
    if (lowest, highest) == (0, 1000):
        return
    if not run.record.kohya.reads_timestep_range:
        run.ignore(keys, *_RANGE)
    elif sampling == "sigma":
        # They are then places in a table that starts at pure noise.
        run.put_timestep_range(name, 1000 - highest, 1000 - lowest)
    elif run.settings.get("timestep_shift") != 1:
        run.put_timestep_range(name, lowest, highest, "shifts the timesteps after it narrows them, not before")
    else:
        cuts = sampling != "uniform" and keys.get("preserve_distribution_shape", bool)
        run.put_timestep_range(name, lowest, highest, SQUEEZES if cuts else None)


def _flow_settings(run: Translation, keys: Keys) -> None:
    run.ignore(keys, *tables.UNET_KEYS.split())
    by_size = {name: shift for record in records() for name, shift in record.kohya.shifts_by_size.items()}
    samplings = {name: name for name in ("sigma", "uniform", "sigmoid", "shift", *by_size)}
    sampling = "uniform"
    if "timestep_weighting" not in run.overrides:
        sampling = keys.choice("timestep_sampling", samplings, run.record.kohya.timestep_sampling)
    if sampling in ("sigma", "shift"):
        run.copy(keys, "discrete_flow_shift", "timestep_shift", float, run.record.kohya.discrete_flow_shift)
    else:
        run.ignore(keys, "discrete_flow_shift")
        if sampling in by_size:
            run.put_shift_by_size(by_size[sampling])
        else:
            run.put(timestep_shift=1.0)
    _flow_range(run, keys, sampling)
    weighting = keys.choice("weighting_scheme", tables.WEIGHTINGS, "uniform")
    if sampling == "sigma":
        run.put(timestep_weighting=weighting)
        for name in ("logit_mean", "logit_std", "mode_scale"):
            run.copy(keys, name, name, float)
    else:
        run.put(timestep_weighting="uniform" if sampling == "uniform" else "logit_normal")
        run.copy(keys, "sigmoid_scale", "logit_std", float)
        if weighting in ("sigma_sqrt", "cosmap"):
            run.notes.append(f"Left out: {keys.name('weighting_scheme')}, which nbkit has only with sigma sampling.")
    if run.record.embeds_guidance:
        run.copy(keys, "guidance_scale", "train_guidance", float, 3.5)
        if keys.get("model_prediction_type", str, "sigma_scaled").lower() != "raw":
            run.notes.append("nbkit trains as with model_prediction_type raw, which is how the model is sampled.")
    run.ignore(keys, *(key for key in tables.FLOW_KEYS.split() if key not in keys.asked))


def _gallery(run: Translation, keys: Keys, epoch: int, prompts: list[str] | None) -> None:
    if "sample_prompts" not in run.overrides:
        run.put(sample_prompts=read_prompts(run, keys) if prompts is None else prompts)
    keys.skip("sample_prompts")
    steps, epochs = keys.get("sample_every_n_steps", int), keys.get("sample_every_n_epochs", int)
    if epochs and not epoch:
        run.put(sample_epochs=epochs)
    elif "sample_epochs" not in run.overrides:
        run.put(sample_every=epochs * epoch if epochs else steps or None)
    run.choose(keys, "log_with", "trackers", TRACKERS, "tensorboard" if "logging_dir" in keys else None)
    run.copy(keys, "log_tracker_name", "tracker_project", str)
