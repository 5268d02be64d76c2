"""Deleting old checkpoints, but never down to those that Drive may not have uploaded yet."""

import time
from contextlib import suppress
from pathlib import Path

from nbkit.storage.checkpoints import CHECKPOINTS
from nbkit.storage.outbox import Outbox

KEPT, KEPT_LOCALLY = 3, 2
# Drive does not say when a file is uploaded. This is an allowance, and not a measurement.
UPLOAD_SECONDS = 10 * 60.0


def prune(outbox: Outbox, names: list[str], resumed_from: str | None) -> list[str]:
    """Of these checkpoints, oldest first, delete those that are not needed. Returns the names that may remain."""
    local = [path for name in names if (path := outbox.local / CHECKPOINTS / name).exists()]
    with suppress(OSError):
        for path in local[:-KEPT_LOCALLY]:
            path.unlink()
    with suppress(OSError):
        paths = [path for name in names if (path := outbox.folder / CHECKPOINTS / name).exists()]
        for path in set(paths) - _needed(paths, resumed_from):
            path.unlink()
        if not outbox.trouble:
            return [path.name for path in [*paths, *local] if path.exists()]
    return names


def _needed(paths: list[Path], resumed_from: str | None) -> set[Path]:
    settled = [path for path in paths if time.time() - path.stat().st_mtime >= UPLOAD_SECONDS]
    next_to_settle = [path for path in paths if path not in settled][:1]
    needed = {*paths[-KEPT:], *settled[-1:], *next_to_settle}
    # Age says nothing of a file that an earlier runtime left. The one that verified stays until a later one settles.
    for position, path in enumerate(paths):
        if path.name == resumed_from and set(paths[position + 1 :]).isdisjoint(settled):
            needed.add(path)
    return needed
