"""Saving and restoring named stateful parts, and deciding whether a stored run may carry on."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from nbkit.config.schema import about
from nbkit.errors import Error
from nbkit.storage.checkpoints import Checkpoint, Checkpoints
from nbkit.storage.files import Tensors
from nbkit.training.events import Note, Report

DEFAULT_SECONDS = 5 * 60


class Stateful(Protocol):
    def state_dict(self) -> Tensors: ...

    def load_state_dict(self, state: Tensors) -> None: ...


class Checkpointer:
    def __init__(
        self, store: Checkpoints, parts: Mapping[str, Stateful], model: str, settings: dict[str, Any], report: Report
    ) -> None:
        self._store, self._parts, self._model, self._settings, self._report = store, parts, model, settings, report
        self.saved_step = 0
        self._saved_at = time.monotonic()

    def restore(self) -> None:
        checkpoint = self._store.newest()
        for path, reason in self._store.damaged.items():
            self._report(Note(f"Skipped {path.name}: {reason}."))
        if checkpoint:
            self._compare(checkpoint)
            for name, part in self._parts.items():
                part.load_state_dict(checkpoint.parts.get(name, {}))
            self.saved_step = checkpoint.step

    def due(self, step: int) -> bool:
        every = self._settings["checkpoint_every"]
        return step % every == 0 if every else time.monotonic() - self._saved_at >= DEFAULT_SECONDS

    def save(self, step: int) -> Path:
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        path = self._store.save(Checkpoint(step, self._model, self._settings, parts))
        self.saved_step, self._saved_at = step, time.monotonic()
        return path

    def _compare(self, checkpoint: Checkpoint) -> None:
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
