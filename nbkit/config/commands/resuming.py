"""What --resume_from_checkpoint means for a trainer that always carries on."""

import os
import re
from pathlib import Path

from nbkit.config.commands.draft import Draft
from nbkit.config.commands.invocation import base_name

_FLAG = "resume_from_checkpoint"
_FOLDER_NAME = re.compile(r"checkpoint-(\d+)")
_STEP = re.compile(r"(?:checkpoint-|step-)?(\d+)(?:-save-\d+-turn-\d+)?(?:\.safetensors)?")
_SAVED_FILES = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin", "optimizer.bin")


def map_resuming(draft: Draft) -> None:
    if draft.is_overridden("start_from", _FLAG) or draft.is_overridden("back_to_step", _FLAG):
        return
    target = draft.value(_FLAG)
    if not target or not isinstance(draft["output"], str | os.PathLike):
        return
    try:
        folder = _diffusers_checkpoint(target, Path(draft["output"]).expanduser())
    except (OSError, RuntimeError):
        draft.problems.append(f"--{_FLAG} leads to a folder that cannot be read. Check it and the output folder.")
        return
    if folder:
        _start_from(draft, folder)
    elif target == "latest":
        draft.notes.append(f"--{_FLAG}=latest is not needed: a run always carries on from its newest checkpoint.")
    elif step := _STEP.fullmatch(base_name(target)):
        draft.put("back_to_step", int(step[1]), _FLAG)
        draft.notes.append(f"--{_FLAG} names no diffusers folder, so the run goes back to its own step {int(step[1])}.")
    else:
        draft.problems.append(
            f"--{_FLAG} names neither a step nor a diffusers checkpoint folder. "
            'Give "latest", "checkpoint-500" or the path of such a folder.'
        )


def _diffusers_checkpoint(target: str, output: Path) -> Path | None:
    if target == "latest":
        names = ((_FOLDER_NAME.fullmatch(path.name), path) for path in output.glob("checkpoint-*") if path.is_dir())
        by_step = {int(name[1]): path for name, path in names if name}
        return by_step[max(by_step)] if by_step else None
    name = base_name(target)
    candidates = (Path(target).expanduser(), output / name, output / f"checkpoint-{name}")
    return next(filter(_is_checkpoint, candidates), None)


def _is_checkpoint(path: Path) -> bool:
    is_named_so = bool(_FOLDER_NAME.fullmatch(path.name))
    return path.is_dir() and (is_named_so or any((path / name).is_file() for name in _SAVED_FILES))


def _start_from(draft: Draft, folder: Path) -> None:
    if draft["adapter"] == "none":
        draft.problems.append(
            f"--{_FLAG} leads to {folder}, and nbkit cannot carry on a full fine-tune that diffusers began. "
            "Remove the flag; to keep those weights, save them as a diffusers model and pass that as model=..."
        )
    else:
        draft.put("start_from", str(folder), _FLAG)
        draft.notes.append(
            f"A new run starts from the LoRA in {folder}. The optimizer state and step count do not carry over."
        )
