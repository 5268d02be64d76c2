"""Turns a command's flags into settings, and reports each flag that did not become one."""

import os
import re
from math import prod
from pathlib import Path
from typing import get_args

from nbkit.config import Config
from nbkit.config.schema import Schedule, Weighting
from nbkit.data.tables import reference_columns
from nbkit.errors import Error, suggestion
from nbkit.families import FAMILIES, titles
from nbkit.families.facts import Facts
from nbkit.families.other_trainers import Refusal, Script
from nbkit.importers.diffusers.flags import Flags
from nbkit.importers.diffusers.tables import DIRECT, NOT_DONE, REFUSED, UNNECESSARY
from nbkit.importers.shell import Invocation, base_name
from nbkit.importers.translation import PRECISIONS, TRACKERS, Translation

SCRIPT_PATTERN = r"train_(dreambooth|text_to_image|lcm_distill)\w*\.py"
_REQUIRED = {
    "model": ("pretrained_model_name_or_path", "pretrained_teacher_model"),
    "data": ("instance_data_dir", "train_data_dir", "dataset_name"),
}
_B_LORA_BLOCKS = ("up_blocks.0.attentions.0", "up_blocks.0.attentions.1")
_OFFSET_NOISE = 0.1
# Launcher flags that set the number of processes without stating it.
_IMPLY_PROCESSES = ("config_file", "multi_gpu")

_RESUME = "resume_from_checkpoint"
_CHECKPOINT_FOLDER = re.compile(r"checkpoint-(\d{1,18})")
_CHECKPOINT_STEP = re.compile(r"(?:checkpoint-|step-)?(\d{1,18})(?:-save-\d+-turn-\d+)?(?:\.safetensors)?")
_CHECKPOINT_FILES = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin", "optimizer.bin")


def read_command(run: Translation, invocation: Invocation) -> Config:
    run.family, script = _script_called(invocation.script_name)
    flags = Flags(run, script, invocation)
    for flag, setting in DIRECT.items():
        if flag in script.defaults:
            flags.copy(flag, setting)
    # In this order, because a later part reads the settings of an earlier one.
    of_training = (_data, _length, _adapter, _text_encoders, _prior_preservation, _optimizer, _batch, _schedule, _loss)
    for part in (*of_training, _hardware, _gallery, _checkpoints, _report_unmapped, _report_missing):
        part(run, flags)
    config = run.config(keeps_typed=True)
    _note_differences(run, flags, config)
    return config


def _script_called(name: str) -> tuple[Facts, Script]:
    scripts = {script.name: (facts, script) for facts in FAMILIES for script in facts.other_trainers.diffusers}
    if name in scripts:
        return scripts[name]
    if (of_a_lora := name.replace("_distill_", "_distill_lora_")) in scripts:
        raise Error(f"{name} distils a whole model, and nbkit distils only a LoRA. Use {of_a_lora}.")
    if name.endswith("_flax.py"):
        raise Error(f"{name} is a Flax script, which nbkit does not read. Use {name.replace('_flax', '')}.")
    raise Error(
        f"nbkit does not read commands for {name}: it trains {titles()}. Use a script for one of those."
        + suggestion(name, scripts)
    )


def _listed(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(",") if part.strip())


def _data(run: Translation, flags: Flags) -> None:
    sources = [flag for flag in _REQUIRED["data"] if flag in flags]
    for flag in sources:
        flags.copy(flag, "data")
    if len(sources) > 1 and not flags.is_overridden("data"):
        run.problems.append(f"--{sources[0]} and --{sources[1]} both name the images. Keep one.")
    if "caption_column" in flags:
        flags.copy("caption_column", "caption_column")
    # In the scripts, an image folder's column is always "image", whatever its metadata file calls it.
    if "image_column" in flags:
        flags.copy("image_column", "image_column", lambda name: None if name == "image" else name)
    # The scripts train on every image, equally often and without masks.
    run.put(held_out=0, folder_repeats=False, masks="none")
    if "use_aspect_ratio_buckets" in flags:
        flags.copy("use_aspect_ratio_buckets", "crop", lambda _: "bucket")
    else:
        flags.copy("center_crop", "crop", lambda centered: "center" if centered else "random")
    if "cond_image_column" in flags.script.defaults and not run["references"]:
        remedy = "references=..., a folder of the images before the edit."
        if not (column := flags.value("cond_image_column")):
            run.problems.append(f"The script learns edits. Add --cond_image_column, or pass {remedy}")
        elif not reference_columns([column], run["image_column"] or ""):
            cause = "--cond_image_column cannot be followed: nbkit knows that column by a name such as cond_image."
            run.problems.append(f"{cause} Rename it, or pass {remedy}")


def _length(run: Translation, flags: Flags) -> None:
    # A Config prefers steps to epochs, so --max_train_steps is dropped if epochs is overridden.
    if run["epochs"] is None or not flags.is_overridden("epochs", "max_train_steps"):
        flags.copy("max_train_steps", "steps")
    if run["steps"] is None:
        flags.copy("num_train_epochs", "epochs")


def _adapter(run: Translation, flags: Flags) -> None:
    run.put(adapter="lora" if flags.script.layers else "none", target_layers=flags.script.layers or None)
    flags.copy("use_dora", "adapter", lambda decomposed: "dora" if decomposed else None)
    for flag in ("lora_layers", "lora_target_modules"):
        flags.copy(flag, "target_layers", _listed)
    if "use_blora" in flags:
        flags.copy("use_blora", "target_blocks", lambda _: _B_LORA_BLOCKS)
    else:
        flags.copy("lora_unet_blocks", "target_blocks", _block_names)


def _block_names(text: str) -> tuple[str, ...]:
    return tuple(block.removeprefix("unet.") for block in _listed(text))


def _text_encoders(run: Translation, flags: Flags) -> None:
    # The script counts the layers that are skipped beyond the model's own clip_skip.
    flags.copy("clip_skip", "clip_skip", lambda skipped: skipped + run.record.clip_skip)
    if not flags.is_overridden("placeholders", "train_text_encoder_ti") and flags.value("train_text_encoder_ti"):
        flags.copy("token_abstraction", "placeholders", _listed)
    if run["placeholders"]:
        flags.copy("num_new_tokens_per_abstraction", "tokens_per_placeholder")
    if run["train_text_encoder"]:
        flags.copy("train_text_encoder_frac", "text_encoder_fraction")
    elif run["placeholders"]:
        flags.copy("train_text_encoder_ti_frac", "text_encoder_fraction")


def _prior_preservation(run: Translation, flags: Flags) -> None:
    overridden = flags.is_overridden("class_prompt", "with_prior_preservation", "class_prompt")
    if not overridden and flags.value("with_prior_preservation"):
        flags.copy("class_prompt", "class_prompt")
        if "class_prompt" not in flags:
            run.problems.append('--with_prior_preservation needs a class. Add --class_prompt="a photo of a ...".')
    if run["class_prompt"] is not None:
        flags.copy("class_data_dir", "class_data")
        flags.copy("num_class_images", "class_images")
        flags.copy("prior_loss_weight", "prior_weight")


def _optimizer(run: Translation, flags: Flags) -> None:
    if flags.is_overridden("optimizer", "optimizer", "use_8bit_adam"):
        return
    flags.copy_choice("optimizer", "optimizer", {"adamw": "adamw", "prodigy": "prodigy"})
    if flags.value("use_8bit_adam"):
        if run["optimizer"] == "prodigy":
            run.notes.append("--use_8bit_adam is ignored with Prodigy, as in the script.")
        else:
            run.put(optimizer="adamw8bit")


def _batch(run: Translation, flags: Flags) -> None:
    flags.copy("gradient_accumulation_steps", "accumulation")
    run.put_processes(_processes(run, flags))
    if not flags.is_overridden("learning_rate", "scale_lr") and flags.value("scale_lr"):
        try:
            rate = prod(float(run[setting]) for setting in ("learning_rate", "batch_size", "accumulation"))
        except (TypeError, ValueError):
            run.problems.append("--scale_lr needs a learning rate, a batch size and an accumulation. Give numbers.")
        else:
            flags.put("learning_rate", rate, "learning_rate")
            run.notes.append(f"--scale_lr makes learning_rate {rate:g}.")


def _processes(run: Translation, flags: Flags) -> int:
    """How many processes the launcher starts, or 1 if an override of accumulation already sets the total batch."""
    processes = 1
    for flag in ("num_processes", "nproc_per_node", "nnodes", "num_gpus"):
        if flag in flags.launcher:
            flags.launcher.skip(flag, "multi_gpu")
        count = 1 if "accumulation" in run.overrides else flags.launcher.get(flag, int, 1)
        if count < 1:
            run.problems.append(f"--{flag} starts no process. Give 1 or more.")
        processes *= max(count, 1)
    return processes


def _schedule(run: Translation, flags: Flags) -> None:
    flags.copy_choice("lr_scheduler", "lr_schedule", {name: name for name in get_args(Schedule)})
    if run["lr_schedule"] == "piecewise_constant" and not run["lr_rules"] and "lr_schedule" not in run.overrides:
        run.problems.append(
            '--lr_scheduler=piecewise_constant has no rules in the scripts. Pass lr_rules="1:100,0.1" to from_command.'
        )
    if flags.is_overridden("lr_warmup_steps", "lr_warmup_steps"):
        return
    if run["lr_schedule"] == "constant":
        if flags.value("lr_warmup_steps") and "lr_warmup_steps" in flags:
            run.notes.append(
                "--lr_warmup_steps is ignored with the constant schedule, as in the script. "
                "For a warm-up, pass lr_warmup_steps=... to from_command."
            )
    elif "lr_scheduler" in flags or "lr_warmup_steps" in flags:
        flags.copy("lr_warmup_steps", "lr_warmup_steps")


def _loss(run: Translation, flags: Flags) -> None:
    flags.copy("offset_noise", "noise_offset", lambda offset: _OFFSET_NOISE if offset else None)
    weightings = {"none": "uniform"} | {name: name for name in get_args(Weighting)}
    flags.copy_choice("weighting_scheme", "timestep_weighting", weightings)
    distilled_shift = flags.script.distilled_shift if run.is_distilled(run["model"]) else None
    run.put(timestep_shift=distilled_shift or flags.script.shift)
    run.put(lcm="pretrained_teacher_model" in flags.script.defaults)
    # The scripts' w is guidance_scale - 1.
    flags.copy("w_min", "lcm_guidance_min", lambda w: w + 1)
    flags.copy("w_max", "lcm_guidance_max", lambda w: w + 1)


def _hardware(run: Translation, flags: Flags) -> None:
    run.put_precision(flags if "mixed_precision" in flags else flags.launcher, "mixed_precision", PRECISIONS)
    flags.launcher.skip("mixed_precision")
    flags.copy("gradient_checkpointing", "gradient_checkpointing", lambda on: on or None)
    flags.copy("enable_xformers_memory_efficient_attention", "attention", lambda on: "xformers" if on else None)


def _gallery(run: Translation, flags: Flags) -> None:
    flags.copy_choice("report_to", "trackers", TRACKERS | {"none": ()})
    for flag in ("validation_prompt", "validation_prompts"):
        flags.copy(flag, "sample_prompts", lambda prompts: prompts or None)
    if not run["sample_prompts"] or flags.is_overridden("sample_prompts"):
        flags.copy("final_validation_prompt", "sample_prompts", lambda prompt: prompt or None)
    if run["sample_model"] or "validation_model_path" not in flags.script.defaults:
        flags.copy("validation_num_inference_steps", "sample_steps")
        flags.copy("validation_guidance_scale", "sample_guidance")
    # The LCM scripts validate on prompts of their own, and the others only if they are given one.
    if not (run["sample_prompts"] or run.settings["lcm"]):
        return
    flags.copy("num_validation_images", "samples_per_prompt")
    if run["sample_epochs"] is None or not flags.is_overridden("sample_epochs", "validation_steps"):
        flags.copy("validation_steps", "sample_every")
    if run["sample_every"] is None or not flags.is_overridden("sample_every", "validation_epochs"):
        flags.copy("validation_epochs", "sample_epochs")


def _checkpoints(run: Translation, flags: Flags) -> None:
    # The scripts' default would replace nbkit's checkpoint every five minutes.
    if "checkpointing_steps" in flags:
        flags.copy("checkpointing_steps", "checkpoint_every")
    if flags.is_overridden("start_from", _RESUME) or flags.is_overridden("back_to_step", _RESUME):
        return
    target = flags.value(_RESUME)
    if not target or not isinstance(run["output"], str | os.PathLike):
        return
    try:
        folder = _diffusers_checkpoint(target, Path(run["output"]).expanduser())
    except (OSError, RuntimeError):
        run.problems.append(f"--{_RESUME} leads to a folder that cannot be read. Check it and the output folder.")
        return
    if folder:
        _start_from(run, flags, folder)
    elif target == "latest":
        run.notes.append(f"--{_RESUME}=latest is not needed: a run always carries on from its newest checkpoint.")
    elif step := _CHECKPOINT_STEP.fullmatch(base_name(target)):
        flags.put("back_to_step", int(step[1]), _RESUME)
        run.notes.append(f"--{_RESUME} names no diffusers folder, so the run goes back to its own step {int(step[1])}.")
    else:
        run.problems.append(
            f"--{_RESUME} names neither a step nor a diffusers checkpoint folder. "
            'Give "latest", "checkpoint-500" or the path of such a folder.'
        )


def _diffusers_checkpoint(target: str, output: Path) -> Path | None:
    if target == "latest":
        names = (
            (_CHECKPOINT_FOLDER.fullmatch(path.name), path) for path in output.glob("checkpoint-*") if path.is_dir()
        )
        by_step = {int(name[1]): path for name, path in names if name}
        return by_step[max(by_step)] if by_step else None
    name = base_name(target)
    candidates = (Path(target).expanduser(), output / name, output / f"checkpoint-{name}")
    return next(filter(_is_checkpoint, candidates), None)


def _is_checkpoint(path: Path) -> bool:
    is_named_so = bool(_CHECKPOINT_FOLDER.fullmatch(path.name))
    return path.is_dir() and (is_named_so or any((path / name).is_file() for name in _CHECKPOINT_FILES))


def _start_from(run: Translation, flags: Flags, folder: Path) -> None:
    if run["adapter"] == "none":
        run.problems.append(
            f"--{_RESUME} leads to {folder}, and nbkit cannot carry on a full fine-tune that diffusers started. "
            "Remove the flag; to keep those weights, save them as a diffusers model and pass that as model=..."
        )
    else:
        flags.put("start_from", str(folder), _RESUME)
        run.notes.append(
            f"A new run starts from the LoRA in {folder}. The optimizer state and step count do not carry over."
        )


def _report_unmapped(run: Translation, flags: Flags) -> None:
    """Refuses, or notes as ignored, the flags that have no setting."""
    unnecessary = [flag for flag in flags.launcher.unread() if flag not in _IMPLY_PROCESSES]
    refused = {**REFUSED, **flags.script.refused}
    for flag in flags.values:
        if flag in UNNECESSARY or (flag in refused and _is_tolerable(run, flags, flag, refused[flag])):
            unnecessary.append(flag)
            flags.skip(flag)
    run.list("Not needed here", map(flags.name, unnecessary))
    for action, names in NOT_DONE.items():
        if typed := [flags.name(flag) for flag in names.split() if flag in flags]:
            run.notes.append(f"nbkit does not {action}. Ignored: {', '.join(typed)}.")
        flags.skip(*names.split())
    run.ignore(flags, *flags.unread())


def _report_missing(run: Translation, flags: Flags) -> None:
    for setting, names in _REQUIRED.items():
        if setting not in {*run.overrides, *run.settings, *run.key_of}:
            known = " or ".join(f"--{flag}" for flag in names if flag in flags.script.defaults)
            remedy = f"Add {known}, or pass" if known else "Pass"
            run.problems.append(f"The command names no {setting}. {remedy} {setting}=... to from_command.")
            run.key_of[setting] = known


def _is_tolerable(run: Translation, flags: Flags, flag: str, refusal: Refusal) -> bool:
    """Whether an unsupported flag can be ignored. If not, records the problem."""
    if refusal.replaced_by and flags.is_overridden(refusal.replaced_by):
        return True
    if refusal.harmless:
        text = " ".join(flags.several(flag, str))
        if not text or re.fullmatch(refusal.harmless, text, re.IGNORECASE):
            return True
    remedy = f"Remove it, or pass {refusal.replaced_by}=... to from_command." if refusal.replaced_by else "Remove it."
    run.problems.append(f"--{flag} cannot be followed: nbkit {refusal.reason}. {remedy}")
    return False


def _note_differences(run: Translation, flags: Flags, config: Config) -> None:
    """Says where nbkit will behave differently from the script."""
    script, notes = flags.script, run.notes
    if "image_interpolation_mode" not in script.defaults and "interpolation_type" not in flags:
        notes.append("The script resizes images bilinearly, and nbkit with Lanczos, which is a little sharper.")
    notes += [note for flag, note in script.differences.items() if flag not in flags]
    accumulates = "gradient_accumulation_steps" in flags and config.accumulation > 1
    if script.stretches_schedule and accumulates and config.lr_schedule != "constant":
        notes.append("The script stretches its learning rate schedule by the accumulation, and nbkit does not.")
    if "instance_prompt" in flags and config.caption_column is None and _has_captions(config.data):
        notes.append("The script gives every image --instance_prompt. nbkit prefers the captions in the folder.")
    if hiding := [flags.name(flag) for flag in _IMPLY_PROCESSES if flag in flags.launcher.unread()]:
        notes.append(
            f"nbkit does not look up what {', '.join(hiding)} would set. "
            "Type --num_processes and --mixed_precision if they matter."
        )
    prompts = (config.prompt, config.class_prompt, *config.sample_prompts)
    if any(re.search(r"\{[A-Za-z_].*\}", prompt or "") for prompt in prompts):
        notes.append("A prompt has braces, which stay as they are. If they stand for a variable, write its value out.")


def _has_captions(data: str | tuple[str, ...]) -> bool:
    if not isinstance(data, str):
        return any(map(_has_captions, data))
    try:
        return any(path.suffix == ".txt" or path.stem == "metadata" for path in Path(data).expanduser().iterdir())
    except (OSError, RuntimeError, ValueError):
        return False
