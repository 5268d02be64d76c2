"""Saving and restoring named stateful parts, and deciding whether a stored run may carry on."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from nbkit.config.schema import about
from nbkit.errors import Error, some_of
from nbkit.storage.checkpoints import Checkpoint, Checkpoints
from nbkit.storage.files import Tensors
from nbkit.training.events import Note, Report

DEFAULT_SECONDS = 5 * 60


class Stateful(Protocol):
    def state_dict(self) -> Tensors: ...

    def load_state_dict(self, state: Tensors) -> None: ...


class Checkpointer:
    def __init__(
        self,
        store: Checkpoints,
        parts: Mapping[str, Stateful],
        model: str,
        settings: dict[str, Any],
        data: dict[str, str],
        report: Report,
    ) -> None:
        self._store, self._parts, self._report = store, parts, report
        self._model, self._settings, self._data = model, settings, data
        self.saved_step = 0
        self._saved_at = time.monotonic()

    def restore(self) -> bool:
        """Load the checkpoint to carry on from. Returns False for a run that has none."""
        checkpoint = self._store.newest()
        for path, reason in self._store.damaged.items():
            self._report(Note(f"Skipped {path.name}: {reason}."))
        back_to = self._settings["back_to_step"]
        # A checkpoint saved under the same setting comes after the going back, which Run all must not repeat.
        if back_to and checkpoint and checkpoint.settings.get("back_to_step") == back_to:
            self._report(Note(f"The run has already gone back to step {back_to} once, and now carries on."))
            back_to = None
        if back_to:
            checkpoint = self._store.at(back_to)
        if not checkpoint:
            return False
        self._compare_settings(checkpoint)
        self._compare_data(checkpoint)
        for name, part in self._parts.items():
            part.load_state_dict(checkpoint.parts.get(name, {}))
        self.saved_step = checkpoint.step
        if back_to and (aside := self._store.set_aside_after(back_to)):
            self._report(Note(f"Went back to step {back_to}. The later checkpoints are kept in {aside}."))
        return True

    def due(self, step: int) -> bool:
        every = self._settings["checkpoint_every"]
        return step % every == 0 if every else time.monotonic() - self._saved_at >= DEFAULT_SECONDS

    def save(self, step: int) -> Path:
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        path = self._store.save(Checkpoint(step, self._model, self._settings, self._data, parts))
        self.saved_step, self._saved_at = step, time.monotonic()
        return path

    def _compare_settings(self, checkpoint: Checkpoint) -> None:
        before, now = checkpoint.settings, self._settings
        changed = [name for name in now if name not in ("model", "output") and before.get(name, now[name]) != now[name]]
        refused = [name for name in changed if about(name).locked] + ["model"] * (checkpoint.model != self._model)

        def described(names: list[str]) -> str:
            return "; ".join(
                f"{name} was {before[name]!r} and "
                + ("has changed" if before[name] == now[name] else f"is {now[name]!r}")
                for name in names
            )

        if refused:
            raise Error(
                f"The run in {self._store.folder.parent} cannot carry on from step {checkpoint.step}: "
                f"{described(refused)}. Set that back, or choose another output for a new run."
            )
        if changed:
            self._report(Note(f"Since step {checkpoint.step} was saved: {described(changed)}."))

    def _compare_data(self, checkpoint: Checkpoint) -> None:
        before, now = checkpoint.data, self._data
        changes = {
            "added": [name for name in now if name not in before],
            "removed": [name for name in before if name not in now],
            "changed or recaptioned": [name for name in now if before.get(name, now[name]) != now[name]],
        }
        if described := "; ".join(f"{kind}: {some_of(names, most=3)}" for kind, names in changes.items() if names):
            outcome = (
                "The run is finished, so it will NOT learn them unless you raise steps."
                if checkpoint.step >= self._settings["steps"]
                else "They will be learned on top of the earlier ones."
            )
            self._report(
                Note(
                    f"WARNING: these are not the images that steps 1 to {checkpoint.step} learned from ({described}). "
                    f"{outcome} For a new subject, choose another output."
                )
            )
