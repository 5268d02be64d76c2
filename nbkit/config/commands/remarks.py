"""Refuses or reports every flag that became no setting, and says where nbkit differs from the script."""

import re
from collections.abc import Iterable
from pathlib import Path

from nbkit.config.commands.draft import Draft
from nbkit.config.commands.flags import NOT_DONE, REFUSED, UNNECESSARY, Refusal
from nbkit.config.schema import Config

# Launcher flags after which the text alone does not say how many processes share a step.
_HIDE_THE_BATCH = ("config_file", "multi_gpu")


def _spelled(flags: Iterable[str]) -> str:
    return ", ".join(f"--{flag}" for flag in flags)


def account_for_the_rest(draft: Draft) -> None:
    unnecessary = [flag for flag in draft.arguments.launcher if flag not in _HIDE_THE_BATCH]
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
    """Records the problem if it is not."""
    if refusal.replaced_by and draft.is_overridden(refusal.replaced_by):
        return True
    if refusal.harmless:
        text = draft.parse(flag, draft.typed[flag][0])
        if text is None:
            return False
        if not text or re.fullmatch(refusal.harmless, text, re.IGNORECASE):
            return True
    remedy = f"Remove it, or pass {refusal.replaced_by}=... to from_command." if refusal.replaced_by else "Remove it."
    draft.problems.append(f"--{flag} cannot be followed: nbkit {refusal.reason}. {remedy}")
    return False


def note_differences(draft: Draft, config: Config) -> None:
    script, typed, notes = draft.script, draft.typed, draft.notes
    if without_effect := [*draft.without_effect, *draft.unread]:
        notes.append(f"No effect with the other settings: {_spelled(without_effect)}.")
    if "image_interpolation_mode" not in script.defaults and "interpolation_type" not in typed:
        notes.append("The script resizes images bilinearly, and nbkit with Lanczos, which is a little sharper.")
    if script.defaults.get("max_sequence_length") == 77 and "max_sequence_length" not in typed:
        notes.append("The script gives T5 77 tokens, and nbkit 512, as FLUX's pipeline does.")
    accumulates = "gradient_accumulation_steps" in typed and config.accumulation > 1
    if script.stretches_schedule and accumulates and config.lr_schedule != "constant":
        notes.append("The script stretches its learning rate schedule by the accumulation, and nbkit does not.")
    if "instance_prompt" in typed and config.caption_column is None and _has_captions(config.data):
        notes.append("The script gives every image --instance_prompt. nbkit prefers the captions in the folder.")
    if hiding := [flag for flag in _HIDE_THE_BATCH if flag in draft.arguments.launcher]:
        notes.append(
            f"nbkit does not look up what {_spelled(hiding)} would set. "
            "Type --num_processes and --mixed_precision if they matter."
        )
    prompts = (config.prompt, config.class_prompt, *config.sample_prompts)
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
