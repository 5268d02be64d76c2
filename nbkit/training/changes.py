"""What has changed since a checkpoint was saved, and whether the run may carry on."""

from collections.abc import Iterator
from pathlib import Path

from nbkit.config.schema import Config, about
from nbkit.errors import Error, some_of
from nbkit.storage.checkpoints import Details


def compare(before: Details, now: Details, run: Path) -> Iterator[str]:
    """Raises if the run cannot carry on. Otherwise gives a note for each kind of change."""
    yield from _settings(before, now, run)
    if before.hardware != now.hardware:
        yield f"Step {before.step} ran on {before.hardware}, and the run carries on with {now.hardware}."
    yield from _data(before, now)


def _settings(before: Details, now: Details, run: Path) -> Iterator[str]:
    old, new = before.settings, now.settings
    # A setting that the checkpoint's nbkit did not have was at its default.
    old = {name: old.get(name, Config.model_fields[name].default) for name in new}
    changed = [name for name in new if name != "model" and _plain(old[name]) != _plain(new[name])]

    if "alpha" not in before.config | now.config:  # it only follows rank
        changed = [name for name in changed if name != "alpha"]

    def described(names: list[str]) -> str:
        return "; ".join(
            f"{name} was {old[name]!r} and "
            + ("its weights have changed" if old[name] == new[name] else f"is {new[name]!r}")
            for name in names
        )

    by_policy = {
        policy: [name for name in changed if about(name).on_resume == policy]
        for policy in ("applies", "refused", "ignored")
    }
    if refused := by_policy["refused"] + ["model"] * (before.model != now.model):
        raise Error(
            f"The run in {run} cannot carry on from step {before.step}: {described(refused)}. Nothing was changed. "
            "Set that back to carry on, or choose another output for a new run."
        )
    if applied := [name for name in by_policy["applies"] if name != "back_to_step"]:
        yield f"Since step {before.step} was saved: {described(applied)}."
    if new["start_from"] and "start_from" in by_policy["ignored"]:
        yield "start_from has no effect, because the run has begun. To start from that LoRA, choose another output."


def _plain(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def _data(before: Details, now: Details) -> Iterator[str]:
    old, new = before.data, now.data
    changes = {
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
        "changed or recaptioned": [name for name in new if old.get(name, new[name]) != new[name]],
    }
    if described := "; ".join(f"{kind}: {some_of(names, most=3)}" for kind, names in changes.items() if names):
        outcome = (
            "The run is finished, so it will NOT learn them unless you raise steps."
            if before.step >= now.settings["steps"]
            else "They will be learned on top of the earlier ones."
        )
        yield (
            f"WARNING: these are not the images that steps 1 to {before.step} learned from ({described}). "
            f"{outcome} For a new subject, choose another output."
        )
