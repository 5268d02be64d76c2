"""Signs that a run came further than its newest checkpoint says."""

from collections.abc import Iterator
from contextlib import suppress
from glob import escape
from pathlib import Path

from nbkit.storage.checkpoints import CHECKPOINTS, SUFFIX, Checkpoint, Checkpoints
from nbkit.storage.outbox import local_folder
from nbkit.storage.stamps import Stamp, stamped


def stamps_in_snapshots(store: Checkpoints) -> list[Stamp]:
    """The checkpoints that the latest whole snapshot knew of."""
    for step, _, _ in sorted(store.snapshots(), reverse=True):
        for snapshot in Checkpoints(store.outbox).at(step):
            return [stamp for stamp, _ in stamped(map(Path, snapshot.details.earlier), SUFFIX)]
    return []


def twin_with_checkpoints(folder: Path) -> Path | None:
    """Drive gives a folder's name a " (1)" when it believes that the name is taken."""
    with suppress(OSError):
        for path in folder.parent.glob(f"{escape(folder.name)} ([0-9]*)/{CHECKPOINTS}/step-*"):
            return path.parents[1]
    return None


def later_work(store: Checkpoints, newest: Checkpoint, seen: list[Stamp]) -> Iterator[str]:
    step = newest.details.step
    later = sorted({stamp.step for stamp, _ in store.files() if stamp.step > step}, reverse=True)
    if reached := next((number for number in later if any(item.stamp for item in store.at(number))), None):
        yield f"An earlier branch of this run reached step {reached}. To return to it, set back_to_step={reached}."

    # A turn's number names one trainer, wherever its files are.
    unsent = local_folder(Path())
    for stamp, path in stamped(unsent.glob(f"**/{CHECKPOINTS}/*-turn-{seen[0].turn}{SUFFIX}") if seen else (), SUFFIX):
        if stamp.step > step and not path.is_relative_to(store.outbox.local):
            yield (
                f"WARNING: this folder was moved while it trained, and step {stamp.step} waits on this machine. To "
                f'carry that on, choose another output and set branch_from="{path}".'
            )
            return
