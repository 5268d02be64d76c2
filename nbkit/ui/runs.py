"""The runs in a folder, at a glance: from their settings and the headers of their checkpoints, without torch."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from nbkit import demo
from nbkit.config import Config
from nbkit.config.toml import RUN_SETTINGS
from nbkit.errors import Error
from nbkit.storage.checkpoints import CHECKPOINTS, Checkpoints
from nbkit.storage.headers import read_header
from nbkit.storage.outbox import outbox_of
from nbkit.storage.run_settings import read_run_settings


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Config
    last_used: float
    # Of its newest checkpoint. The trainer checks all of that file, and may have to fall back to an earlier one.
    step: int
    # That checkpoint's settings, with every default filled in. Empty if there is none.
    filled_in: dict[str, Any]
    base_weights: str | None

    @property
    def is_demo(self) -> bool:
        return is_demo(self.config.model_dump())

    def __str__(self) -> str:
        steps = self.config.steps or self.filled_in.get("steps")
        state = (
            "not begun"
            if not self.step
            else "finished"
            if self.step >= (steps or 0)
            else f"step {self.step} of {steps}"
        )
        return f"{self.folder.name} ({state})"


def is_demo(settings: dict[str, Any]) -> bool:
    return all(settings.get(name) in (demo.NAME, [demo.NAME]) for name in ("model", "data"))


def holds_a_run(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (RUN_SETTINGS, CHECKPOINTS))  # noqa: PTH110 (never raises)


def run_in(folder: Path) -> Run | None:
    with suppress(Error, OSError):
        if holds_a_run(folder):
            config = Config(**read_run_settings(folder)).replace(output=folder)
            last_used = max(entry.stat().st_mtime for entry in folder.iterdir())
            return Run(folder, config, last_used, *_newest_checkpoint(folder))
    return None


def runs_in(folder: Path) -> list[Run]:
    """The user's own come before the demo's, and the latest first."""
    runs = filter(None, map(run_in, folder.glob("*")))
    return sorted(runs, key=lambda run: (run.is_demo, -run.last_used))


def free_name(folder: Path) -> str:
    names = ("my-run" + f"-{number}" * (number > 1) for number in count(1))
    return next(name for name in names if not os.path.exists(folder / name))  # noqa: PTH110


def _newest_checkpoint(folder: Path) -> tuple[int, dict[str, Any], str | None]:
    for stamp, path in Checkpoints(outbox_of(folder.resolve())).files():
        with suppress(Error, KeyError, ValueError):
            details = json.loads(read_header(path).metadata["nbkit"])
            return stamp.step, details["settings"], details.get("base_weights")
    return 0, {}, None
