"""Turns a command's flags into settings, and reports each flag that did not become one."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from math import prod
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from nbkit.config.sizes import fit_sizes
from nbkit.importers.commands.arguments import Arguments, Draft
from nbkit.importers.commands.scripts import DIRECT, NOT_DONE, REFUSED, UNNECESSARY, Refusal
from nbkit.importers.commands.shell import base_name, find_invocation
from nbkit.runtime import gpu_without_bf16

ConfigT = TypeVar("ConfigT", bound=BaseModel)

_PRECISIONS = {"no": "fp32", "fp16": "fp16", "bf16": "bf16"}
_TRACKERS = {"tensorboard": ("tensorboard",), "wandb": ("wandb",), "all": ("tensorboard", "wandb"), "none": ()}
_B_LORA_BLOCKS = ("up_blocks.0.attentions.0", "up_blocks.0.attentions.1")
_OFFSET_NOISE = 0.1
_TURBO_SHIFT = 3
# Launcher flags that set the number of processes without stating it.
_IMPLY_PROCESSES = ("config_file", "multi_gpu")

_RESUME = "resume_from_checkpoint"
_CHECKPOINT_FOLDER = re.compile(r"checkpoint-(\d{1,18})")
_CHECKPOINT_STEP = re.compile(r"(?:checkpoint-|step-)?(\d{1,18})(?:-save-\d+-turn-\d+)?(?:\.safetensors)?")
_CHECKPOINT_FILES = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin", "optimizer.bin")


def config_from_command(
    text: str,
    overrides: Mapping[str, Any],
    config_class: type[ConfigT],
    idle_settings: Callable[[ConfigT], list[str]],
) -> tuple[ConfigT, list[str]]:
    """The config, and notes for the user. The schema imports this module, so it passes in what is needed of it."""
    draft = Draft(Arguments(find_invocation(text)), overrides, config_class)
    _map_flags(draft)
    _report_unmapped(draft)
    config = draft.validated()

    # A setting without effect is reported if its flag was typed, and reset if it is only the script's default.
    settings, without_effect = config.model_dump(), []
    for name in idle_settings(config):
        if name in overrides:
            continue
        if draft.flag_of.get(name) in draft.typed:
            without_effect.append(draft.flag_of[name])
        else:
            settings[name] = config_class.model_fields[name].default
    if without_effect or draft.unread:
        draft.notes.append(f"No effect with the other settings: {_spelled([*without_effect, *draft.unread])}.")
    _note_differences(draft, settings)
    return config_class(**settings), draft.notes


def _map_flags(draft: Draft) -> None:
    for flag, setting in DIRECT.items():
        if flag in draft.script.defaults:
            draft.copy(flag, setting)
    _data(draft)
    _length(draft)
    _adapter(draft)
    _text_encoders(draft)
    _prior_preservation(draft)
    _optimizer(draft)
    _batch(draft)
    _schedule(draft)
    _loss(draft)
    _hardware(draft)
    _gallery(draft)
    # The scripts' default would replace nbkit's checkpoint every five minutes.
    if "checkpointing_steps" in draft.typed:
        draft.copy("checkpointing_steps", "checkpoint_every")
    _resuming(draft)
    is_unet = "weighting_scheme" not in draft.script.defaults
    draft.notes += fit_sizes(draft.settings, draft.overrides, is_unet)


def _listed(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(",") if part.strip())


def _data(draft: Draft) -> None:
    sources = [flag for flag in ("instance_data_dir", "train_data_dir", "dataset_name") if flag in draft.typed]
    for flag in sources:
        draft.copy(flag, "data")
    if len(sources) > 1 and not draft.is_overridden("data"):
        draft.problems.append(f"--{sources[0]} and --{sources[1]} both name the images. Keep one.")
    if "caption_column" in draft.typed:
        draft.copy("caption_column", "caption_column")
    # In the scripts, an image folder's column is always "image", whatever its metadata file calls it.
    if "image_column" in draft.typed:
        draft.copy("image_column", "image_column", lambda name: None if name == "image" else name)
    # The scripts train on every image, equally often and without masks.
    draft.put("held_out", 0)
    draft.put("folder_repeats", False)
    draft.put("masks", "none")
    if "use_aspect_ratio_buckets" in draft.typed:
        draft.copy("use_aspect_ratio_buckets", "crop", lambda _: "bucket")
    else:
        draft.copy("center_crop", "crop", lambda centered: "center" if centered else "random")
    if "cond_image_column" in draft.script.defaults.keys() - draft.typed.keys() and not draft["references"]:
        draft.problems.append("The script learns edits. Pass references=..., a folder of the images before the edit.")


def _length(draft: Draft) -> None:
    # A Config prefers steps to epochs, so --max_train_steps is dropped if epochs is overridden.
    if draft["epochs"] is None or not draft.is_overridden("epochs", "max_train_steps"):
        draft.copy("max_train_steps", "steps")
    if draft["steps"] is None:
        draft.copy("num_train_epochs", "epochs")


def _adapter(draft: Draft) -> None:
    draft.put("adapter", "lora" if draft.script.layers else "none")
    draft.copy("use_dora", "adapter", lambda decomposed: "dora" if decomposed else None)
    draft.put("target_layers", draft.script.layers or None)
    for flag in ("lora_layers", "lora_target_modules"):
        draft.copy(flag, "target_layers", _listed)
    if "use_blora" in draft.typed:
        draft.copy("use_blora", "target_blocks", lambda _: _B_LORA_BLOCKS)
    else:
        draft.copy("lora_unet_blocks", "target_blocks", _block_names)


def _block_names(text: str) -> tuple[str, ...]:
    return tuple(block.removeprefix("unet.") for block in _listed(text))


def _text_encoders(draft: Draft) -> None:
    # Only an SDXL script has this flag. Its 0 is the second-to-last layer, which is nbkit's 2.
    draft.copy("clip_skip", "clip_skip", lambda skipped: skipped + 2)
    if not draft.is_overridden("placeholders", "train_text_encoder_ti") and draft.value("train_text_encoder_ti"):
        draft.copy("token_abstraction", "placeholders", _listed)
    if draft["placeholders"]:
        draft.copy("num_new_tokens_per_abstraction", "tokens_per_placeholder")
    if draft["train_text_encoder"]:
        draft.copy("train_text_encoder_frac", "text_encoder_fraction")
    elif draft["placeholders"]:
        draft.copy("train_text_encoder_ti_frac", "text_encoder_fraction")


def _prior_preservation(draft: Draft) -> None:
    overridden = draft.is_overridden("class_prompt", "with_prior_preservation", "class_prompt")
    if not overridden and draft.value("with_prior_preservation"):
        draft.copy("class_prompt", "class_prompt")
        if "class_prompt" not in draft.typed:
            draft.problems.append('--with_prior_preservation needs a class. Add --class_prompt="a photo of a ...".')
    if draft["class_prompt"] is not None:
        draft.copy("class_data_dir", "class_data")
        draft.copy("num_class_images", "class_images")
        draft.copy("prior_loss_weight", "prior_weight")


def _optimizer(draft: Draft) -> None:
    if draft.is_overridden("optimizer", "optimizer", "use_8bit_adam"):
        return
    draft.copy_choice("optimizer", "optimizer", {"adamw": "adamw", "prodigy": "prodigy"})
    if draft.value("use_8bit_adam"):
        if draft["optimizer"] == "prodigy":
            draft.notes.append("--use_8bit_adam is ignored with Prodigy, as in the script.")
        else:
            draft.put("optimizer", "adamw8bit")


def _batch(draft: Draft) -> None:
    draft.copy("gradient_accumulation_steps", "accumulation")
    processes = _processes(draft)
    if processes != 1 and draft["accumulation"]:
        draft.put("accumulation", draft["accumulation"] * processes, "gradient_accumulation_steps")
        draft.notes.append(
            f"The launcher's {processes} processes make accumulation {draft['accumulation']}, because batch_size x "
            "accumulation is the whole batch here, on any number of GPUs."
        )
    if not draft.is_overridden("learning_rate", "scale_lr") and draft.value("scale_lr"):
        try:
            rate = prod(float(draft[setting]) for setting in ("learning_rate", "batch_size", "accumulation"))
        except (TypeError, ValueError):
            draft.problems.append("--scale_lr needs a learning rate, a batch size and an accumulation. Give numbers.")
        else:
            draft.put("learning_rate", rate, "learning_rate")
            draft.notes.append(f"--scale_lr makes learning_rate {rate:g}.")


def _processes(draft: Draft) -> int:
    """How many processes the launcher starts, or 1 if an override of accumulation already sets the total batch."""
    processes = 1
    for flag in ("num_processes", "nproc_per_node", "nnodes", "num_gpus"):
        words = draft.arguments.launcher.pop(flag, None)
        if words:
            draft.arguments.launcher.pop("multi_gpu", None)
        if words and not draft.is_overridden("accumulation"):
            count = draft.parse(flag, words[0], int)
            if count is not None and count < 1:
                draft.problems.append(f"--{flag} starts no process. Give 1 or more.")
            processes *= max(count or 1, 1)
    return processes


def _schedule(draft: Draft) -> None:
    draft.copy_choice("lr_scheduler", "lr_schedule", draft.choices_of("lr_schedule"))
    if draft["lr_schedule"] == "piecewise_constant" and not draft["lr_rules"] and "lr_schedule" not in draft.overrides:
        draft.problems.append(
            '--lr_scheduler=piecewise_constant has no rules in the scripts. Pass lr_rules="1:100,0.1" to from_command.'
        )
    if draft.is_overridden("lr_warmup_steps", "lr_warmup_steps"):
        return
    if draft["lr_schedule"] == "constant":
        if draft.value("lr_warmup_steps") and "lr_warmup_steps" in draft.typed:
            draft.notes.append(
                "--lr_warmup_steps is ignored with the constant schedule, as in the script. "
                "For a warm-up, pass lr_warmup_steps=... to from_command."
            )
    elif "lr_scheduler" in draft.typed or "lr_warmup_steps" in draft.typed:
        draft.copy("lr_warmup_steps", "lr_warmup_steps")


def _loss(draft: Draft) -> None:
    draft.copy("offset_noise", "noise_offset", lambda offset: _OFFSET_NOISE if offset else None)
    draft.copy_choice(
        "weighting_scheme", "timestep_weighting", {"none": "uniform"} | draft.choices_of("timestep_weighting")
    )
    draft.put("timestep_shift", _TURBO_SHIFT if _is_z_image_turbo(draft) else draft.script.shift)
    draft.put("lcm", draft.script.distils)
    # The scripts' w is guidance_scale - 1.
    draft.copy("w_min", "lcm_guidance_min", lambda w: w + 1)
    draft.copy("w_max", "lcm_guidance_max", lambda w: w + 1)


def _is_z_image_turbo(draft: Draft) -> bool:
    return "z_image" in draft.script.name and "turbo" in base_name(str(draft["model"])).lower()


def _hardware(draft: Draft) -> None:
    draft.copy_choice("mixed_precision", "precision", _PRECISIONS)
    words = draft.arguments.launcher.pop("mixed_precision", None)
    if words and "mixed_precision" not in draft.typed and not draft.is_overridden("precision"):
        draft.put("precision", draft.choose("mixed_precision", draft.parse("mixed_precision", words[0]), _PRECISIONS))
    if draft["precision"] == "bf16" and not draft.is_overridden("precision") and (gpu := gpu_without_bf16()):
        draft.put("precision", "auto")
        draft.notes.append(f'--mixed_precision=bf16 becomes precision="auto", because {gpu} only emulates bf16.')
    draft.copy("gradient_checkpointing", "gradient_checkpointing", lambda on: on or None)
    draft.copy("enable_xformers_memory_efficient_attention", "attention", lambda on: "xformers" if on else None)


def _gallery(draft: Draft) -> None:
    draft.copy_choice("report_to", "trackers", _TRACKERS)
    for flag in ("validation_prompt", "validation_prompts"):
        draft.copy(flag, "sample_prompts", lambda prompts: prompts or None)
    if not draft["sample_prompts"] or draft.is_overridden("sample_prompts"):
        draft.copy("final_validation_prompt", "sample_prompts", lambda prompt: prompt or None)
    if draft["sample_model"]:
        draft.copy("validation_num_inference_steps", "sample_steps")
        draft.copy("validation_guidance_scale", "sample_guidance")
    # The LCM scripts validate on prompts of their own, and the others only if they are given one.
    if not (draft["sample_prompts"] or draft.script.distils):
        return
    draft.copy("num_validation_images", "samples_per_prompt")
    if draft["sample_epochs"] is None or not draft.is_overridden("sample_epochs", "validation_steps"):
        draft.copy("validation_steps", "sample_every")
    if draft["sample_every"] is None or not draft.is_overridden("sample_every", "validation_epochs"):
        draft.copy("validation_epochs", "sample_epochs")


def _resuming(draft: Draft) -> None:
    if draft.is_overridden("start_from", _RESUME) or draft.is_overridden("back_to_step", _RESUME):
        return
    target = draft.value(_RESUME)
    if not target or not isinstance(draft["output"], str | os.PathLike):
        return
    try:
        folder = _diffusers_checkpoint(target, Path(draft["output"]).expanduser())
    except (OSError, RuntimeError):
        draft.problems.append(f"--{_RESUME} leads to a folder that cannot be read. Check it and the output folder.")
        return
    if folder:
        _start_from(draft, folder)
    elif target == "latest":
        draft.notes.append(f"--{_RESUME}=latest is not needed: a run always carries on from its newest checkpoint.")
    elif step := _CHECKPOINT_STEP.fullmatch(base_name(target)):
        draft.put("back_to_step", int(step[1]), _RESUME)
        draft.notes.append(
            f"--{_RESUME} names no diffusers folder, so the run goes back to its own step {int(step[1])}."
        )
    else:
        draft.problems.append(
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


def _start_from(draft: Draft, folder: Path) -> None:
    if draft["adapter"] == "none":
        draft.problems.append(
            f"--{_RESUME} leads to {folder}, and nbkit cannot carry on a full fine-tune that diffusers began. "
            "Remove the flag; to keep those weights, save them as a diffusers model and pass that as model=..."
        )
    else:
        draft.put("start_from", str(folder), _RESUME)
        draft.notes.append(
            f"A new run starts from the LoRA in {folder}. The optimizer state and step count do not carry over."
        )


def _spelled(flags: Iterable[str]) -> str:
    return ", ".join(f"--{flag}" for flag in flags)


def _report_unmapped(draft: Draft) -> None:
    """Refuses, or notes as ignored, the flags that have no setting."""
    unnecessary = [flag for flag in draft.arguments.launcher if flag not in _IMPLY_PROCESSES]
    for flag in draft.typed:
        if flag in UNNECESSARY or (flag in REFUSED and _is_tolerable(draft, flag, REFUSED[flag])):
            unnecessary.append(flag)
            draft.unread.pop(flag, None)
    if unnecessary:
        draft.notes.append(f"Not needed here: {_spelled(unnecessary)}.")
    for action, flags in NOT_DONE.items():
        if typed := [flag for flag in flags if flag in draft.typed]:
            draft.notes.append(f"nbkit does not {action}. Ignored: {_spelled(typed)}.")
            for flag in typed:
                del draft.unread[flag]


def _is_tolerable(draft: Draft, flag: str, refusal: Refusal) -> bool:
    """Whether an unsupported flag can be ignored. If not, records the problem."""
    if refusal.replaced_by and draft.is_overridden(refusal.replaced_by):
        return True
    if refusal.harmless:
        words = [draft.parse(flag, word) for word in draft.typed[flag]]
        if None in words:
            return False
        text = " ".join(words)
        if not text or re.fullmatch(refusal.harmless, text, re.IGNORECASE):
            return True
    remedy = f"Remove it, or pass {refusal.replaced_by}=... to from_command." if refusal.replaced_by else "Remove it."
    draft.problems.append(f"--{flag} cannot be followed: nbkit {refusal.reason}. {remedy}")
    return False


def _note_differences(draft: Draft, settings: Mapping[str, Any]) -> None:
    """Says where nbkit will behave differently from the script."""
    script, typed, notes = draft.script, draft.typed, draft.notes
    if "image_interpolation_mode" not in script.defaults and "interpolation_type" not in typed:
        notes.append("The script resizes images bilinearly, and nbkit with Lanczos, which is a little sharper.")
    if script.defaults.get("max_sequence_length") == 77 and "max_sequence_length" not in typed:
        notes.append("The script gives T5 77 tokens, and nbkit 512, as FLUX's pipeline does.")
    if "text_encoder_out_layers" in script.defaults.keys() - typed.keys():
        notes.append(
            "The script takes the text encoder's layers 10, 20 and 30, and nbkit the pipeline's: 9, 18 and 27."
        )
    if _is_z_image_turbo(draft) and not draft.is_overridden("training_adapter"):
        notes.append(
            "Unlike the script, nbkit trains Z-Image Turbo under a de-distilling adapter, which keeps its few-step "
            'drawing. For none, pass training_adapter="none".'
        )
    accumulates = "gradient_accumulation_steps" in typed and settings["accumulation"] > 1
    if script.stretches_schedule and accumulates and settings["lr_schedule"] != "constant":
        notes.append("The script stretches its learning rate schedule by the accumulation, and nbkit does not.")
    if "instance_prompt" in typed and settings["caption_column"] is None and _has_captions(settings["data"]):
        notes.append("The script gives every image --instance_prompt. nbkit prefers the captions in the folder.")
    if hiding := [flag for flag in _IMPLY_PROCESSES if flag in draft.arguments.launcher]:
        notes.append(
            f"nbkit does not look up what {_spelled(hiding)} would set. "
            "Type --num_processes and --mixed_precision if they matter."
        )
    prompts = (settings["prompt"], settings["class_prompt"], *settings["sample_prompts"])
    if any(re.search(r"\{[A-Za-z_].*\}", prompt or "") for prompt in prompts):
        notes.append("A prompt has braces, which stay as they are. If they stand for a variable, write its value out.")
    if draft.arguments.changes_folder:
        notes.append("cd is not followed: relative paths start from the current folder.")


def _has_captions(data: str | tuple[str, ...]) -> bool:
    if not isinstance(data, str):
        return any(map(_has_captions, data))
    try:
        return any(path.suffix == ".txt" or path.stem == "metadata" for path in Path(data).expanduser().iterdir())
    except (OSError, RuntimeError, ValueError):
        return False
