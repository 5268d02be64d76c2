"""ostris's ai-toolkit: a job in YAML, or in the JSON that its web interface keeps."""

import math
import re
from collections.abc import Mapping
from typing import Any

from nbkit.config import Config
from nbkit.errors import Error
from nbkit.events import warning
from nbkit.families import titles
from nbkit.families.other_trainers import UNET_BLOCKS, UNET_TRANSFORMERS
from nbkit.importers.keys import Keys, Rules, is_off
from nbkit.importers.layers import names_a_unet_block, put_layers
from nbkit.importers.sources import Source, put_sources
from nbkit.importers.translation import D_ADAPTATION, SMALLEST_MULTIPLIER, SQUEEZES, Translation, family_where, records

_TRAINERS = ("sd_trainer", "ui_trainer", "diffusion_trainer")
_ADAPTERS = {"lora": "lora", "dora": "dora", "lokr": "lokr"}
_OPTIMIZERS = {
    "adamw": "adamw",
    "adamw8bit": "adamw8bit",
    "adamw8": "adamw8bit",
    "prodigy": "prodigy",
    "prodigy8bit": "prodigy",
    # Its dadaptationadam builds a Lion.
    "dadaptation": D_ADAPTATION,
    "adafactor": "adafactor",
}
# Its cosine_with_restarts has one cycle, and its linear is torch's, which rises.
_SCHEDULES = {name: name for name in ("constant", "constant_with_warmup", "cosine")} | {
    "cosine_with_restarts": "cosine"
}
_TIMESTEPS = {"sigmoid": "logit_normal"} | dict.fromkeys(("linear", "weighted", "shift"), "uniform")
_PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16", "fp32": "fp32", "float32": "fp32"}

_RULES = Rules(
    unneeded="""
        device *_device *dtype sqlite_db_path performance_log_every log_every verbose use_ui_logger run_name
        max_step_saves_to_keep save_format push_to_hub hf_* quantize* qtype* low_vram layer_offloading* auto_memory
        *compile* split_model_* cache_* xformers sdp attention_backend num_workers prefetch_factor
        noise_scheduler *_first_sample sample_start_step sampler format seed walk_seed fps shrink_video_to_frames
        switch_boundary_every diff_output_preservation_* blank_prompt_preservation_* differential_guidance_scale
        inverted_mask_prior_multiplier guidance_loss_* old_lokr_format bucket_tolerance
        do_i2v do_audio audio_* match_target_res full_size_control_images
    """,
    left_out="""
        content_or_style linear_timesteps* flip_y random_scale augment* network_weight loss_multiplier
        prompt_dropout_prob snr_gamma use_feedback eta_min d0 growth_rate network_multiplier guidance_rescale
        attn_masking do_differential_guidance ctrl_* bypass_guidance_embedding
    """,
    refused={
        "does not train that model": "is_* refiner_name_or_path",
        "takes all components from model and components_from": "unet_path te_name_or_path model_paths",
        "merges no LoRA into the model but training_adapter": "lora_path",
        "trains no control adapter, slider or embedding from this file": "adapter slider embedding decorator controls",
        "trains on images": "num_frames",
        "has no such preservation, but class images": "diff_output_preservation blank_prompt_preservation *_prior",
        "trains with the plain mean squared error": "loss_type loss_target do_guidance_loss do_cfg train_turbo",
        "takes captions and masks as they are": "random_triggers replacements invert_mask",
        "starts at step 0, from the LoRA in start_from": "start_step",
        "adapts linear layers and convolutions of the denoiser": "all_layers full_if_contains train_text_conditioner",
    },
    harmless={
        "content_or_style": "balanced",
        "loss_type": "mse",
        "loss_target": "noise",
        "num_frames": 1,
        "network_weight": 1,
        "loss_multiplier": 1,
        "network_multiplier": 1,
    },
)


def is_config(document: Mapping[str, Any]) -> bool:
    return any(str(key).lower() == "config" and isinstance(value, dict) for key, value in document.items())


def read_config(run: Translation, document: Mapping[str, Any]) -> Config:
    top = Keys(document, run)
    top.skip("job", "meta")
    job = Keys(top.get("config", dict, {}), run)
    processes = [Keys(values, run) for values in job.several("process", dict)]
    if len(processes) != 1 or processes[0].get("type", str, _TRAINERS[0]).lower() not in _TRAINERS:
        is_slider = any("slider" in each.get("type", str, "").lower() for each in processes)
        remedy = " Its own sliders have another loss: give the two prompts as the setting slider." * is_slider
        raise Error(
            f"nbkit reads an ai-toolkit job with one entry under config.process, of the type sd_trainer.{remedy}"
        )
    (process,), name = processes, job.get("name", str, "").strip()
    train = process.table("train")
    run.put_output(process.get("training_folder", str, "").strip(), name)
    _model(run, model := process.table("model"))
    _data(run, process, train)
    _network(run, process)
    if run["adapter"] == "none":
        filters = [model.name(key) for key in ("only_if_contains", "ignore_if_contains") if model.several(key, str)]
        run.list("Left out, because nbkit fine-tunes every layer of the denoiser", filters)
    batches_per_step = _length(run, train)
    _optimizer(run, train)
    _loss(run, train)
    _timestep_range(run, train)
    _gallery(run, process.table("sample"), name, batches_per_step)
    if train.get("disable_sampling", bool):
        run.put(sample_every=0)
    run.put(checkpoint_every=process.table("save").get("save_every", int, 0) // batches_per_step or None)
    run.put(gradient_checkpointing=train.get("gradient_checkpointing", bool) or None)
    run.put_precision(train, "dtype", _PRECISIONS)
    run.copy(process, "training_seed", "seed", int)
    logging = process.table("logging")
    run.put(trackers="wandb" if logging.get("use_wandb", bool) else None)
    run.copy(logging, "project_name", "tracker_project", str)
    return run.finish(_RULES)


def _model(run: Translation, model: Keys) -> None:
    run.family = family_where(lambda record: (key := record.ai_toolkit.switch) and model.get(key, bool)) or run.family
    # The web interface adds a variant after a colon.
    name = model.get("arch", str, "").partition(":")[0]
    run.choose_family(model.name("arch"), name, lambda record: record.ai_toolkit.names)
    if original := run.record.ai_toolkit.repacks.get(location := run.path(model, "name_or_path", "model") or ""):
        run.notes.append(f"{location} holds single files, so nbkit takes the same model from {original}.")
    run.put(
        model=original or location or None,
        vae=run.path(model, "vae_path", "vae"),
        components_from=run.path(model, "extras_name_or_path", "components_from"),
        training_adapter=run.path(model, "assistant_lora_path", "training_adapter"),
        prediction_type="v_prediction" if model.get("is_v_pred", bool) else None,
    )
    options = model.table("model_kwargs")
    run.put(distilled=options.get("turbo", bool) or None)
    if (switch := run.record.ai_toolkit.transparency_switch) and not options.get(switch, bool):
        run.notes.append(f"nbkit trains on any transparency in the images, as with {options.name(switch)}.")


def _data(run: Translation, process: Keys, train: Keys) -> None:
    trigger = process.get("trigger_word", str)
    sources, classes, crops = list[Source](), list[Source](), set[str]()
    datasets = process.tables("datasets")
    caches_captions = any([keys.get("cache_text_embeddings", bool) for keys in (train, *datasets)])  # noqa: C419 (asks all)
    if train.get("unload_text_encoder", bool) and not caches_captions:
        run.notes.append(
            warning(
                f"with {train.name('unload_text_encoder')}, ai-toolkit reads no caption, and trains on the trigger "
                "word alone. nbkit trains on the captions. To do without them, move their files away."
            )
        )
    for keys in datasets:
        if caches_captions:
            # Each caption is then encoded once, in one form.
            for key in ("shuffle_tokens", "token_dropout_rate"):
                if not is_off(keys.values.get(key)):
                    run.ignore(keys, key)
                    del keys.values[key]
        is_class = keys.get("is_reg", bool, False)
        (classes if is_class else sources).append(_source(run, keys, None if is_class else trigger, is_class))
        random, square = keys.get("random_crop", bool), keys.get("square_crop", bool)
        crops.add("bucket" if keys.get("buckets", bool, True) and not square else "random" if random else "center")
    run.put(folder_repeats=False)
    put_sources(run, sources, classes)
    run.put(crop=crops.pop() if len(crops) == 1 else "bucket")
    if not sources:
        run.put(trigger=trigger, add_trigger=bool(trigger))


def _source(run: Translation, keys: Keys, trigger: str | None, is_class: bool) -> Source:
    key = "folder_path" if "folder_path" in keys else "dataset_path"
    folder = keys.get(key, str) if "data" in run.overrides and not is_class else run.path(keys, key)
    trigger, shuffles = keys.get("trigger_word", str, trigger), keys.get("shuffle_tokens", bool, False)
    kept = keys.get("keep_tokens", int, 0)
    masks = "alpha" if keys.get("alpha_mask", bool) else run.path(keys, "mask_path", "masks")
    outside_mask = keys.get("mask_min_value", float)
    if masks:
        run.put(unmasked_weight=outside_mask)
    settings = {
        # An image without a caption is trained on the trigger alone.
        "prompt": keys.get("default_caption", str, trigger),
        "trigger": trigger,
        "add_trigger": bool(trigger),
        "shuffle_tags": shuffles,
        # It keeps tags from being dropped, and shuffles them all the same.
        "keep_tags": 0 if shuffles else kept,
        "caption_dropout": keys.get("caption_dropout_rate", float, 0.0),
        "tag_dropout": keys.get("token_dropout_rate", float, 0.0),
        "flip": keys.get("flip_x", bool, False),
        "masks": masks or "none",
        "references": _references(run, keys),
    }
    return Source(
        folder or "",
        repeats=max(1, keys.get("num_repeats", int, 1)),
        settings=settings,
        resolutions=tuple(keys.several("resolution", int) or [512]),
        caption_suffix=keys.get("caption_ext", str, "txt"),
    )


def _references(run: Translation, keys: Keys) -> tuple[str, ...] | None:
    """Its numbered control paths outrank the plain one, which may be a list."""
    controls = [key for key in ("control_path_1", "control_path_2", "control_path_3") if key in keys]
    named = [(keys.name(key), each) for key in controls or ["control_path"] for each in keys.several(key, str)]
    if named and not run.family.takes_references:
        run.refuse(named[0][0], f"learns edits only with {titles(lambda facts: facts.takes_references)}")
    folders = (run.path(Keys({name: folder}, run), name, "references") for name, folder in named)
    return tuple(filter(None, folders)) or None


def _network(run: Translation, process: Keys) -> None:
    if "network" not in process:
        run.put(adapter="none")
        return
    network = process.table("network")
    run.choose(network, "type", "adapter", _ADAPTERS, "lora")
    run.put(rank=network.get("rank", int, network.get("linear", int, 4)))
    alpha = network.get("linear_alpha", float, network.get("alpha", float, 1.0))
    if run.is_unet:
        run.put(alpha=alpha or None)
    elif alpha != run.settings["rank"] and ("linear_alpha" in network or "alpha" in network):
        run.notes.append("alpha is the rank, because ai-toolkit ignores linear_alpha for this model.")
    run.copy(network, "dropout", "adapter_dropout", float)
    run.put(start_from=run.path(network, "pretrained_lora_path", "start_from"))
    factor, is_whole = network.get("lokr_factor", int, -1), network.get("lokr_full_rank", bool, True)
    convolutions = network.get("conv", int, 0)
    convolution_alpha = network.get("conv_alpha", float, convolutions)
    if run["adapter"] == "lokr":
        run.put(lokr_factor=factor if factor > 0 else None)
        if is_whole:
            run.put_whole_lokr()
            convolutions = run.settings["rank"]
    if run.is_unet and convolutions > 0:
        run.check_convolutions(network.name("conv"), convolutions, convolution_alpha)
    pattern = run.record.ai_toolkit.in_blocks if network.get("transformer_only", bool, True) else ""
    if run.is_unet:
        pattern = UNET_BLOCKS if convolutions else UNET_TRANSFORMERS
    _layers(run, network.table("network_kwargs"), pattern)


def _layers(run: Translation, options: Keys, pattern: str) -> None:
    only, ignored = options.several("only_if_contains", str), options.several("ignore_if_contains", str)
    name, words = options.name("only_if_contains" if only else "ignore_if_contains"), " ".join(only + ignored)
    is_renamed = (renamed := run.record.ai_toolkit.renamed) and re.search(renamed, words)
    if is_renamed or (run.is_unet and names_a_unet_block(words)):
        run.refuse(name, "cannot match those words to this model's layers", "target_layers")

    def is_adapted(layer: str) -> bool:
        full_name = f"lora_unet.{layer}" if run.is_unet else f"transformer.{layer}"
        spellings = f"{full_name} {full_name.replace('.', '_' if run.is_unet else '$$')}"
        if not re.search(pattern, layer) or any(word in full_name for word in ignored):
            return False
        return not only or any(word in spellings for word in only)

    put_layers(run, name, is_adapted)


def _length(run: Translation, train: Keys) -> int:
    """Returns how many of its steps make one of nbkit's: under gradient_accumulation_steps, it counts batches."""
    batches_per_step = train.get("gradient_accumulation_steps", int, 1)
    if batches_per_step < 1:
        train.reject("gradient_accumulation_steps", "1 or more")
        batches_per_step = 1
    run.put(accumulation=train.get("gradient_accumulation", int, 1) * batches_per_step)
    run.copy(train, "batch_size", "batch_size", int, 1)
    steps = math.ceil(train.get("steps", int, 1000) / batches_per_step)
    if not run.overrides.keys() & {"steps", "epochs"}:
        run.put(steps=steps)
        if batches_per_step > 1:
            run.notes.append(f"Under gradient_accumulation_steps, ai-toolkit counts batches, so steps is {steps}.")
    return batches_per_step


def _optimizer(run: Translation, train: Keys) -> None:
    run.choose(train, "optimizer", "optimizer", _OPTIMIZERS, "adamw")
    options = train.table("optimizer_params")
    for key in ("relative_step", "scale_parameter", "warmup_init"):
        if options.get(key, bool):
            run.refuse(options.name(key), "uses learning_rate as it is", "learning_rate")
    run.put(adam_epsilon=1e-6)
    run.put_optimizer_options(options, options.several("betas", float))
    run.copy(train, "max_grad_norm", "max_grad_norm", float)
    if not train.get("train_unet", bool, True):
        run.refuse(train.name("train_unet"), "always trains the denoiser")
    default = train.get("lr", float, 1e-6)
    rate, text_rate = train.get("unet_lr", float, default), train.get("text_encoder_lr", float, default)
    text_learns = train.get("train_text_encoder", bool, False)
    if text_learns and not run.record.clips:
        run.refuse(train.name("train_text_encoder"), "trains no text encoder but CLIP", "train_text_encoder")
    if run.settings.get("optimizer") == "prodigy" and rate < SMALLEST_MULTIPLIER:
        rate = 1.0
    run.put_rates(rate, [text_rate] if text_learns else [])
    run.choose(train, "lr_scheduler", "lr_schedule", _SCHEDULES, "constant")
    schedule = train.table("lr_scheduler_params")
    if run.settings.get("lr_schedule") == "constant_with_warmup":
        run.copy(schedule, "num_warmup_steps", "lr_warmup_steps", int, 1000)
    average = train.table("ema_config")
    run.copy(average, "use_ema", "ema", bool)
    run.copy(average, "ema_decay", "ema_decay", float, 0.999)


def _loss(run: Translation, train: Keys) -> None:
    run.copy(train, "noise_offset", "noise_offset", float)
    run.copy(train, "reg_weight", "prior_weight", float)
    if run.is_unet:
        run.put(min_snr_gamma=train.get("min_snr_gamma", float) or None, caption_tokens=75)
        run.ignore(train, "timestep_type")
        return
    run.ignore(train, "min_snr_gamma")
    shifts = {name: "uniform" for record in records() for name in record.ai_toolkit.shift_names}
    run.choose(train, "timestep_type", "timestep_weighting", _TIMESTEPS | shifts, "sigmoid")
    kind = train.get("timestep_type", str, "").lower()
    if not kind.endswith("shift"):
        run.put(timestep_shift=1.0)
    elif shift := run.record.ai_toolkit.shift:
        run.put(timestep_shift=shift)
    else:
        run.put_shift_by_size(run.record.shift_by_size)
    if kind == "weighted":
        run.notes.append("Timesteps are sampled evenly, as with timestep_type weighted, but without its loss weights.")


def _timestep_range(run: Translation, train: Keys) -> None:
    """Its bounds are places in a sorted table that starts at pure noise."""
    first, last = max(train.get("min_denoising_steps", int, 0), 0), min(train.get("max_denoising_steps", int, 999), 999)
    if (first, last) == (0, 999):
        return
    if first == last:
        last += 1
    elif run.is_unet:
        # A diffusion's timesteps keep one place away from each bound.
        first, last = first + 1, last - 1
    name, is_even = train.either("min_denoising_steps", "max_denoising_steps"), run["timestep_weighting"] == "uniform"
    run.put_timestep_range(name, 1000 - last, 1000 - first, None if run.is_unet or is_even else SQUEEZES)


def _gallery(run: Translation, sample: Keys, name: str, batches_per_step: int) -> None:
    guidance = sample.get("guidance_scale", float)
    prompts = sample.several("prompts", str)
    for each in sample.tables("samples"):
        prompts.append(run.sample_line(each, "sample_steps", each.get("guidance_scale", float), "neg"))
    run.put(
        sample_prompts=[prompt.replace("[name]", name) for prompt in prompts],
        sample_guidance=max(0.0, guidance - 1) if guidance and run.record.guidance_from_zero else guidance,
        sample_negative_prompt=run.negative_prompt(sample, "neg", guidance),
    )
    every = sample.get("sample_every", int)
    if every is not None and "sample_epochs" not in run.overrides:
        run.put(sample_every=math.ceil(every / batches_per_step))
    run.copy(sample, "width", "sample_width", int)
    run.copy(sample, "height", "sample_height", int)
    run.copy(sample, "sample_steps", "sample_steps", int)
