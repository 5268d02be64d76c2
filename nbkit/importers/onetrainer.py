"""Nerogar's OneTrainer: a saved config or a preset, with its concepts and samples inside it or in their own files."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

import regex

from nbkit.config import Config
from nbkit.importers.documents import read_document
from nbkit.importers.keys import Keys, Rules
from nbkit.importers.layers import names_a_unet_block, put_layers
from nbkit.importers.onetrainer_layouts import current_keys
from nbkit.importers.sources import Source, put_epochs, put_sources, side_of
from nbkit.importers.translation import D_ADAPTATION, NO_TEXTUAL_INVERSION, Translation

# For all of layer_filter's regular expressions. Ordinary ones take milliseconds.
FILTER_SECONDS, _MOST_REPEATS = 2, 1000
_OPTIMIZERS = {
    "adamw": "adamw",
    "adamw_8bit": "adamw8bit",
    "prodigy": "prodigy",
    "dadapt_adam": D_ADAPTATION,
    "adafactor": "adafactor",
    "schedule_free_adamw": "adamw_schedulefree",
}
_SCHEDULES = {name: name for name in ("constant", "linear", "cosine")}
_SCHEDULES["cosine_with_hard_restarts"] = "cosine_with_restarts"
_OTHER_METHODS = {"embedding": NO_TEXTUAL_INVERSION, "fine_tune_vae": "does not train a VAE"}
_PRECISIONS = {"float_32": "fp32", "tfloat_32": "fp32", "float_16": "fp16", "bfloat_16": "bf16"}

# Its files hold every option of every model and optimizer, and a key that is not listed here is unused or about speed.
_RULES = Rules(
    unneeded="*",
    left_out="""
        perturbation_noise_weight generalized_offset_noise normalize_masked_area_loss masked_prior_preservation_weight
        enable_random_[!f]* enable_fixed_* caps_randomize_enable loss_weight force_circular_padding attention_mask
        learning_rate_min_factor lokr_decompose_both lokr_use_tucker lokr_weight_decompose
        circular_mask_generation random_rotate_and_crop
    """,
    refused={
        "trains with the plain mean squared error": """
            mse_strength mae_strength log_cosh_strength huber_strength align_prop
        """,
        "scales neither the loss nor the rate by the batch": "loss_scaler learning_rate_scaler",
        "learns new tokens through placeholders": "additional_embeddings",
        "reads captions from the file beside each image": "prompt_source",
        "separates tags by commas": "tag_delimiter",
        "reads an edit's starting images from references": "custom_conditioning_image",
        "has one list of resolutions for all concepts": "enable_resolution_override",
    },
    harmless={
        "mse_strength": 1,
        "loss_weight": 1,
        "prompt_source": "sample",
        "tag_delimiter": ",",
    },
)


def is_config(document: Mapping[str, Any]) -> bool:
    return any(str(key).lower() in ("base_model_name", "training_method") for key in document)


def read_config(run: Translation, document: Mapping[str, Any]) -> Config:
    keys = current_keys(run, document)
    run.choose_family("model_type", keys.get("model_type", str), lambda record: record.onetrainer.names)
    denoiser = keys.table("unet" if run.is_unet else "transformer" if "transformer" in keys else "prior")
    _model(run, keys, denoiser)
    epoch = _data_and_length(run, keys)
    _adapter(run, keys)
    _optimizer(run, keys, denoiser)
    _loss(run, keys, denoiser)
    _gallery(run, keys, epoch)
    run.put_precision(keys, "train_dtype", _PRECISIONS)
    return run.finish(_RULES)


def _model(run: Translation, keys: Keys, denoiser: Keys) -> None:
    base = run.path(keys, "base_model_name", "model")
    own = run.path(denoiser, "model_name", "model")
    run.put(model=own or base, components_from=base if own else None)
    run.put(vae=run.path(keys.table("vae"), "model_name", "vae"))
    destination = PureWindowsPath(keys.get("output_model_destination", str, "").strip())
    if destination.name:
        run.put_output(destination.parent.as_posix(), destination.name.removesuffix(".safetensors"))


def _data_and_length(run: Translation, keys: Keys) -> int:
    """Returns the steps in an epoch, or 0 if the images cannot be counted."""
    concepts = keys.tables("concepts")
    if not concepts and "concept_file_name" in keys:
        concepts = Keys({"concepts": run.companion_with_data(keys, "concept_file_name")}, run).tables("concepts")
    run.put(folder_repeats=False)
    is_masked = keys.get("masked_training", bool, False)
    common = {"caption_lines": "random", "masks": None if is_masked else "none"}
    sources = [_source(run, concept, common) for concept in concepts if _is_trained_on(run, concept)]
    sources = put_sources(run, sources or [Source("", 1, common)], [])
    run.put(
        resolution=_resolutions(keys), crop="bucket" if keys.get("aspect_ratio_bucketing", bool, True) else "center"
    )
    if is_masked:
        run.copy(keys, "unmasked_weight", "unmasked_weight", float, 0.1)
        if keys.get("unmasked_probability", float, 0.1):
            run.notes.append("Left out: unmasked_probability. nbkit uses the masks at every step.")
    run.copy(keys, "batch_size", "batch_size", int, 1)
    run.copy(keys, "gradient_accumulation_steps", "accumulation", int, 1)
    # It drops the images that do not fill a batch, and shows each at one of the resolutions.
    batches = sum(source.samples for source in sources) // max(run.count("batch_size"), 1)
    epochs, accumulation = keys.get("epochs", int, 100), max(run.count("accumulation"), 1)
    put_epochs(run, epochs, batches * epochs // accumulation, sources)
    return batches // accumulation


def _is_trained_on(run: Translation, concept: Keys) -> bool:
    if not concept.get("enabled", bool, True):
        concept.skip(*concept.values)
        return False
    kind = concept.get("type", str, "validation" if concept.get("validation_concept", bool) else "standard").lower()
    if kind == "validation":
        run.notes.append("A validation concept is left out. To measure overfitting, set held_out.")
    elif kind != "standard":
        run.refuse(concept.name("type"), "has class images, and no prior prediction")
    return kind == "standard" and _balancing(concept) > 0


def _balancing(concept: Keys) -> float:
    return float(concept.get("balancing", float, concept.get("repeats", float, 1.0)))


def _source(run: Translation, concept: Keys, common: dict[str, Any]) -> Source:
    # The oldest concepts have these keys outside any table.
    image, text = concept.table("image", concept), concept.table("text", concept)
    settings = {
        "flip": image.get("enable_random_flip", bool, False),
        "shuffle_tags": text.get("enable_tag_shuffling", bool, False),
        "keep_tags": text.get("keep_tags_count", int, 1),
        "tag_dropout": text.get("tag_dropout_probability", float, 0.0) if text.get("tag_dropout_enable", bool) else 0.0,
    }
    if settings["tag_dropout"] and text.get("tag_dropout_mode", str, "full").lower() != "random":
        run.notes.append("nbkit drops each tag on its own, as with the tag_dropout_mode RANDOM.")
    folder = concept.get("path", str) if "data" in run.overrides else run.path(concept, "path")
    balancing, subfolders = _balancing(concept), concept.get("include_subdirectories", bool, False)
    source = Source(folder or "", balancing, settings | common, reads_subfolders=subfolders)
    if concept.get("balancing_strategy", str, "repeats").lower() == "repeats":
        return source
    if not source.images:
        run.refuse(concept.name("balancing_strategy"), "needs the images to turn samples into repeats", "repeats")
    return replace(source, repeats=balancing / max(len(source.images), 1))


def _resolutions(keys: Keys) -> list[int] | None:
    text = keys.get("resolution", str, "512").replace(" ", "").lower()
    if size := re.fullmatch(r"(\d{1,9})x(\d{1,9})", text):
        return [side_of(int(size[1]), int(size[2]))]
    if re.fullmatch(r"\d{1,9}(,\d{1,9})*", text):
        return [int(side) for side in text.split(",")]
    keys.reject("resolution", "sides with commas between them, or a size such as 512x768")
    return None


def _adapter(run: Translation, keys: Keys) -> None:
    if reason := _OTHER_METHODS.get(keys.get("training_method", str, "").lower()):
        run.refuse(keys.name("training_method"), reason, "adapter")
    else:
        run.choose(keys, "training_method", "adapter", {"lora": "lora", "fine_tune": "none"}, "fine_tune")
    if run["adapter"] == "none":
        if keys.get("layer_filter", str):
            run.notes.append(f"Left out: {keys.name('layer_filter')}. nbkit fine-tunes every layer of the denoiser.")
        return
    run.choose(keys, "peft_type", "adapter", {name: name for name in ("lora", "loha", "lokr")}, "lora")
    if keys.get("lora_decompose", bool) and run["adapter"] == "lora":
        run.put(adapter="dora")
    run.copy(keys, "lokr_dim" if run["adapter"] == "lokr" else "lora_rank", "rank", int, 16)
    run.copy(keys, "lora_alpha", "alpha", float, 1.0)
    run.copy(keys, "dropout_probability", "adapter_dropout", float)
    run.put(start_from=run.path(keys, "lora_model_name", "start_from"))
    if run["adapter"] == "lokr":
        run.put(lokr_factor=max(0, keys.get("lokr_decompose_factor", int, -1)) or None)
        if keys.get("lokr_full_matrix", bool):
            run.put_whole_lokr()
    _layers(run, keys)


def _layers(run: Translation, keys: Keys) -> None:
    key = "layer_filter"
    patterns = [text.strip() for text in keys.get(key, str, "").split(",")]
    if not keys.get("layer_filter_regex", bool):
        patterns = [re.escape(text) for text in patterns]
    if run.is_unet and names_a_unet_block(" ".join(patterns)):
        run.refuse(keys.name(key), "cannot match single blocks of a UNet", "target_layers")
    if key not in keys.values:
        patterns = [keys.choice("layer_filter_preset", {**run.record.onetrainer.presets, "full": ""}, "full") or ""]
    deadline = time.process_time() + FILTER_SECONDS
    try:
        put_layers(run, keys.name(key), lambda layer: any(_search(pattern, layer, deadline) for pattern in patterns))
    except (regex.error, RecursionError):
        keys.reject(key, "regular expressions with commas between them")
    except TimeoutError:
        keys.reject(key, f"simpler regular expressions, which match in {FILTER_SECONDS} seconds")


def _search(pattern: str, layer: str, deadline: float) -> object:
    # Compiling has no timeout, and writes out each counted repeat.
    repeats = math.prod(int(count) or 1 for count in re.findall(r"\{(\d{1,18})", pattern))
    if repeats > _MOST_REPEATS or (left := deadline - time.process_time()) <= 0:
        raise TimeoutError
    return regex.search(pattern, layer, timeout=left)


def _optimizer(run: Translation, keys: Keys, denoiser: Keys) -> None:
    options = keys.table("optimizer")
    run.choose(options, "optimizer", "optimizer", _OPTIMIZERS, "adamw")
    run.put_optimizer_options(options, [options.get("beta1", float), options.get("beta2", float)])
    is_relative = run.put_adafactor(options, default=False)
    run.put(max_grad_norm=keys.get("clip_grad_norm", float, 0.0 if "clip_grad_norm" in keys.values else 1.0))
    if not denoiser.get("train", bool, True):
        run.refuse(denoiser.name("train"), "always trains the denoiser")
    if 0 < (_share_of_run(run, keys, denoiser, 0, "never") or 1) < 1:
        run.refuse(denoiser.name("stop_training_after"), "trains the denoiser for the whole run")
    default = keys.get("learning_rate", float, 3e-6)
    encoders = [keys.table(name) for name in ("text_encoder", "text_encoder_2")[: run.record.clips or 1]]
    learning = [each for each in encoders if each.get("train", bool, True)]
    if learning and not run.record.clips:
        run.refuse("text_encoder.train", "trains no text encoder but CLIP", "train_text_encoder")
    elif 0 < len(learning) < run.record.clips:
        run.refuse("Training one text encoder alone", "trains both or neither", "train_text_encoder")
    run.put_rates(
        denoiser.get("learning_rate", float, default), [each.get("learning_rate", float, default) for each in learning]
    )
    run.copy(encoders[0], "dropout_probability", "caption_dropout", float)
    if learning:
        if share := _share_of_run(run, keys, learning[0], 30, "epoch"):
            run.put(text_encoder_fraction=share)
        else:
            run.notes.append("Left out: text_encoder.stop_training_after. Set text_encoder_fraction.")
    run.put(ema=keys.get("ema", str, "off").lower() != "off")
    run.copy(keys, "ema_decay", "ema_decay", float, 0.999)
    if not is_relative:
        _schedule(run, keys)


def _schedule(run: Translation, keys: Keys) -> None:
    if run["optimizer"] != "adamw_schedulefree":
        run.choose(keys, "learning_rate_scheduler", "lr_schedule", _SCHEDULES, "constant")
        run.copy(keys, "learning_rate_cycles", "lr_cycles", float)
    # Its warm-up counts batches, and applies to the constant schedule too.
    length, accumulation = keys.get("learning_rate_warmup_steps", float, 200), max(run.count("accumulation"), 1)
    run.put_warm_up("learning_rate_warmup_steps", length if length <= 1 else length / accumulation, length <= 1)


def _share_of_run(run: Translation, keys: Keys, part: Keys, after: float, unit: str) -> float | None:
    """For which a part learns, or None if that cannot be told. `after` and `unit` are the part's defaults."""
    after, unit = part.get("stop_training_after", float, after), part.get("stop_training_after_unit", str, unit).lower()
    if unit == "never":
        return 1.0
    whole = {"epoch": keys.get("epochs", int, 100), "step": run.count("steps")}.get(unit)
    return min(1.0, after / whole) if whole and after else None


def _loss(run: Translation, keys: Keys, denoiser: Keys) -> None:
    run.copy(keys, "offset_noise_weight", "noise_offset", float)
    bounds = {"min_noising_strength": 0, "max_noising_strength": 1}
    lowest, highest = (int(1000 * keys.get(key, float, default)) for key, default in bounds.items())
    run.put_timestep_range(keys.either(*bounds), lowest, highest)
    weight = keys.get("loss_weight_fn", str, "constant").lower()
    distribution = keys.get("timestep_distribution", str, "uniform").lower()
    if weight == "min_snr_gamma" and run.is_unet:
        run.copy(keys, "loss_weight_strength", "min_snr_gamma", float, 5.0)
    elif weight != "constant":
        run.notes.append("Left out: loss_weight_fn. nbkit has MIN_SNR_GAMMA, for UNets.")
    if run.is_unet:
        if distribution != "uniform" or keys.get("timestep_shift", float, 1.0) != 1:
            run.refuse(f"{keys.name('timestep_distribution')} or timestep_shift", "samples a UNet's timesteps evenly")
        rescaled = keys.get("rescale_noise_scheduler_to_zero_terminal_snr", bool)
        velocity = keys.get("force_v_prediction", bool) or rescaled
        skipped = keys.get("text_encoder_layer_skip", int, 0)
        run.put(prediction_type="v_prediction" if velocity else None, zero_terminal_snr=rescaled or None)
        run.put(clip_skip=run.record.clip_skip + skipped if skipped else None, caption_tokens=75)
        return
    choices = {"uniform": "uniform", "logit_normal": "logit_normal"}
    run.choose(keys, "timestep_distribution", "timestep_weighting", choices, "uniform")
    if distribution == "logit_normal":
        # Its bias favours more noise, and logit_mean less.
        run.put(logit_mean=0 - keys.get("noising_bias", float, 0), logit_std=1 + keys.get("noising_weight", float, 0))
    if keys.get("dynamic_timestep_shifting", bool):
        run.put_shift_by_size(run.record.shift_by_size)
    else:
        run.copy(keys, "timestep_shift", "timestep_shift", float, 1.0)
    if run.record.embeds_guidance:
        run.copy(denoiser, "guidance_scale", "train_guidance", float)


def _gallery(run: Translation, keys: Keys, epoch: int) -> None:
    samples = keys.tables("samples")
    if not samples and (path := run.companion(keys, "sample_definition_file_name")):
        samples = Keys({"samples": read_document(path)}, run).tables("samples")
    shown = [each for each in samples if each.get("enabled", bool, True) and "prompt" in each]
    lines = [
        run.sample_line(each, "diffusion_steps", each.get("cfg_scale", float), "negative_prompt") for each in shown
    ]
    run.put(sample_prompts=lines)
    after, unit = int(keys.get("sample_after", float, 0)), keys.get("sample_after_unit", str, "minute").lower()
    if unit == "epoch" and not epoch:
        run.put(sample_epochs=after or None)
    elif "sample_epochs" not in run.overrides:
        run.put(sample_every={"step": after, "epoch": after * epoch, "never": 0}.get(unit))
