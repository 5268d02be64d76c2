"""What has changed since a checkpoint was written: which changes refuse a resume, and what is said of the others."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbkit.config import Config
from nbkit.config.schema import about
from nbkit.errors import Error, label, some_of
from nbkit.events import warning
from nbkit.storage.checkpoints import Checkpoint, Details


def check_changes(before: Details, now: Details, run: Path) -> Iterator[str]:
    """Raises if the run cannot carry on. Otherwise yields a note for each kind of change."""
    yield from _changed_settings(before, now, run)
    _require_same_commit(before, now, run)
    if before.hardware != now.hardware:
        yield f"Step {before.step} ran on {before.hardware}, and the run carries on with {now.hardware}."
    yield from _changed_data(before, now)


def _changed_settings(before: Details, now: Details, run: Path) -> Iterator[str]:
    old, new = _compared_settings(before), _compared_settings(now)
    changed = [name for name in new if name != "model" and _plain(old[name]) != _plain(new[name])]
    # If left out both times, alpha only follows rank, and a default that was off may have become None.
    unchosen = {name for name in changed if name == "alpha" or (new[name] is None and not old[name])}
    changed = [name for name in changed if name not in unchosen or name in before.config | now.config]

    def described(names: list[str]) -> str:
        return "; ".join(
            f"{name} was {old[name]!r} and "
            + ("its weights have changed" if old[name] == new[name] else f"is {new[name]!r}")
            for name in names
        )

    refused = [name for name in changed if about(name).on_resume == "refused"]
    if before.model != now.model:
        refused.append("model")
    if refused:
        raise Error(
            f"The run in {run} cannot carry on from step {before.step}: {described(refused)}. Nothing was changed. "
            f"Set that back to carry on, or choose another {label('output')} for a new run."
        )
    if applied := [name for name in changed if about(name).on_resume == "applies" and name != "back_to_step"]:
        yield f"Since step {before.step} was saved: {described(applied)}."
    if new["start_from"] and "start_from" in changed:
        remedy = f"To start from that LoRA, choose another {label('output')}."
        yield f"start_from has no effect, because the run has started. {remedy}"


def _require_same_commit(before: Details, now: Details, run: Path) -> None:
    """The base model's commit changes only if the Hub has lost the pinned one, as when a history is squashed."""
    for key, commit in before.commits.items():
        is_the_model = f"{now.model}/".startswith(f"{key.partition('@')[0]}/")
        if is_the_model and now.commits.get(key, commit) != commit and before.step < now.settings["steps"]:
            raise Error(
                f"The run in {run} cannot carry on from step {before.step}: it learned on the commit {commit[:7]} of "
                f"{now.model}, which cannot be had. Nothing was changed. To go on with the newest, export the run, "
                f"and give that as start_from (or a fine-tune as model) with another {label('output')}."
            )


def _compared_settings(details: Details) -> dict[str, Any]:
    """Of several resolutions, `settings` has only the largest."""
    sides = details.config.get("resolution")
    settings = {name: value for name, value in details.settings.items() if name in Config.model_fields}
    return settings | ({"resolution": sorted(set(sides))} if isinstance(sides, list) else {})


def _plain(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def _changed_data(before: Details, now: Details) -> Iterator[str]:
    old, new = before.data, now.data
    changes = {
        "added": _only_in(new, old),
        "removed": _only_in(old, new),
        "changed or recaptioned": [name for name in new if old.get(name, new[name]) != new[name]],
    }
    if described := "; ".join(f"{kind}: {some_of(names, most=3)}" for kind, names in changes.items() if names):
        outcome = (
            "The run is finished, so it will NOT learn them unless you raise steps."
            if before.step >= now.settings["steps"]
            else "They will be learned on top of the earlier ones."
        )
        yield warning(
            f"these are not the images that steps 1 to {before.step} learned from ({described}). "
            f"{outcome} For a new subject, choose another {label('output')}."
        )


def _only_in(these: dict[str, str], those: dict[str, str]) -> list[str]:
    """An image that is only in another folder, as when its source gets a second beside it, is no change."""
    moved = Counter((Path(name).name, digest) for name, digest in those.items() if name not in these)
    names = []
    for name in (name for name in these if name not in those):
        moved[key := (Path(name).name, these[name])] -= 1
        if moved[key] < 0:
            names.append(name)
    return names


def inexact_resume(checkpoint: Checkpoint) -> str:
    """The note for resuming from a checkpoint or a snapshot that has no optimizer state."""
    held = "the average of its weights" if checkpoint.details.settings.get("ema") else "its weights"
    if checkpoint.is_rounded:
        held += ", rounded to fp16"
    text = f"Step {checkpoint.details.step} was kept with only {held}, so the optimizer starts afresh."
    if checkpoint.details.settings.get("optimizer") == "prodigy":
        text += " Prodigy has to find its step size again."
    return f"{text} Carrying on from it is not exact."
