"""Where a run resumes: its newest whole checkpoint, an earlier step, or another run. Nothing here writes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from glob import escape
from pathlib import Path

from nbkit.config import Config
from nbkit.errors import Error, label
from nbkit.events import warning
from nbkit.storage.checkpoints import (
    CHECKPOINTS,
    SUFFIX,
    Checkpoint,
    CheckpointId,
    Checkpoints,
    ids_of,
    read_checkpoint,
    with_ids,
)
from nbkit.storage.checksummed import DamagedFileError
from nbkit.storage.history import History
from nbkit.storage.inputs import upload_at
from nbkit.storage.run import Run, no_such_step, on_lineage
from nbkit.storage.settings import portable_settings
from nbkit.storage.writer import local_folder, writer_of

_NONE = CheckpointId(lease=0, save=0, step=0)


@dataclass
class Start:
    folder_existed: bool
    # The ids of its checkpoints and receipts, newest first, whether or not the files are whole.
    seen: list[CheckpointId]
    checkpoint: Checkpoint | None = None
    # The run branches off or goes back, and must save at once so that the next resume follows it.
    is_fork: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def last_save(self) -> CheckpointId:
        """The id whose save number the next checkpoint follows. It is all zeros for a new run."""
        if self.is_fork:
            return max(self.seen, key=lambda checkpoint_id: checkpoint_id.save, default=_NONE)
        return self.checkpoint.id if self.checkpoint and self.checkpoint.id else _NONE


def find_start(config: Config, run: Run) -> Start:
    back_to, exists = config.back_to_step, run.exists()
    store = run.checkpoints.listed_once() if exists else run.checkpoints
    start = Start(exists, store.ids() if exists else [])
    newest = store.newest() if exists else None
    if exists and not newest:
        start.seen = sorted({*start.seen, *_ids_in_snapshots(store)}, reverse=True)
    lost = _lost_checkpoints(store, start.seen, newest)
    start.notes += [f"Skipped {description}." for description in lost]
    has_progress = bool(newest) or any(checkpoint_id.save > 1 for checkpoint_id in start.seen)

    if config.branch_from and not has_progress:
        return _branch(config, run, start)
    origin = newest.details.config.get("branch_from", "") if newest else ""
    if newest and config.branch_from and _origin(config) not in (origin, upload_at(origin, run.path)):
        raise Error(f"{run.path} already holds a run, so it cannot be a new branch. Choose another {label('output')}.")
    # If the newest checkpoint has the same back_to_step, the run has already gone back, and must not do so again.
    if back_to is not None and not (newest and newest.details.settings.get("back_to_step") == back_to):
        start.checkpoint = _at(store, back_to, newest, start) if back_to else None
        start.is_fork = bool(start.seen)
        if start.is_fork:
            start.notes.append(f"Went back to step {back_to}. The later files stay in the run folder.")
    elif newest:
        start.checkpoint = newest
        start.notes += _later_work(store, newest, start.seen)
        if back_to is not None:
            start.notes.append(
                f"The run has been back to step {back_to} once, and now carries on. "
                f"To try yet another way from there, set branch_from to this run, with a new {label('output')}."
            )
    elif has_progress:
        raise _nothing_whole(store, lost)
    elif not start.seen and (twin := _twin_with_checkpoints(run.path)):
        raise Error(
            f"{run.path} has no checkpoint, but {twin} has: Drive may have renamed the run. "
            f"Set {label('output')} to that folder, or to another name for a new run."
        )
    elif lost:
        start.notes.append(warning("that was the run's very first checkpoint, so it starts over from step 0."))
    return start


def _origin(config: Config) -> str:
    return portable_settings(config)["branch_from"]


def _branch(config: Config, run: Run, start: Start) -> Start:
    if (path := Path(_origin(config)).resolve()) == run.path:
        raise Error(f"branch_from and {label('output')} are the same folder. Give the branch a new {label('output')}.")
    start.is_fork = True
    if path.is_file():
        try:
            start.checkpoint = read_checkpoint(path)
        except (DamagedFileError, OSError):
            raise Error(
                f"branch_from is {path}, which is not a whole checkpoint. For an export, use start_from."
            ) from None
        start.notes.append(f"Branching from step {start.checkpoint.details.step}, in {path}.")
        return start
    (writer := writer_of(path)).wait()
    store = Checkpoints(writer).listed_once()
    newest = store.newest()
    start.notes += [f"Skipped {file.name}: {reason}." for file, reason in store.damaged.items()]
    checkpoint = _at(store, config.back_to_step, newest, start) if config.back_to_step is not None else newest
    if not checkpoint:
        raise Error(f"branch_from is {path}, which has no whole checkpoint. Give the output folder of a run.")
    start.checkpoint = checkpoint
    start.notes.append(f"Branching from step {checkpoint.details.step} of {path}, which stays as it is.")
    return start


def _at(store: Checkpoints, step: int, newest: Checkpoint | None, start: Start) -> Checkpoint:
    """The checkpoint of this step. If several branches have one, the newest checkpoint's branch is preferred."""
    if not (candidates := store.at(step)):
        raise no_such_step(store.folder, step, store.steps(), "Change or drop back_to_step.")
    history = store.history_of(newest) if newest else History(candidates[0].details.model)
    chosen = (on_lineage(candidates, history) or candidates)[0]
    others = {item.details.lineage: item.path for item in reversed(candidates)}
    del others[chosen.details.lineage]
    for path in others.values():
        start.notes.append(
            f'Another branch has a step {step} too. For that, set branch_from="{path}" and a new {label("output")}.'
        )
    return chosen


def _lost_checkpoints(store: Checkpoints, seen: list[CheckpointId], newest: Checkpoint | None) -> list[str]:
    """Each checkpoint that is newer than the newest whole one, and what became of it."""
    lost = [f"{path.name}: {reason}" for path, reason in store.damaged.items()]
    present = {(checkpoint_id.save, checkpoint_id.step) for checkpoint_id, _ in store.files()} if seen else set()
    if newest and newest.id:
        present.add((newest.id.save, newest.id.step))
        seen = [checkpoint_id for checkpoint_id in seen if checkpoint_id > newest.id]
    missing = {item.step for item in seen if item.save and (item.save, item.step) not in present}
    return lost + [f"the checkpoint of step {step}: it is missing" for step in sorted(missing, reverse=True)]


def _nothing_whole(store: Checkpoints, lost: list[str]) -> Error:
    snapshots = store.steps()
    from_snapshot = f"set back_to_step={snapshots[-1]} to carry on from that step's snapshot; " if snapshots else ""
    return Error(
        f"No checkpoint in {store.folder} is whole ({'; '.join(lost)}). Nothing was changed. The ways out: "
        f"wait for Drive to finish syncing, or restore the files from its Trash, and try again; {from_snapshot}"
        f"set back_to_step=0 to start again in this folder; or choose another {label('output')}."
    )


def _ids_in_snapshots(store: Checkpoints) -> list[CheckpointId]:
    """The checkpoints that the latest whole snapshot knew of."""
    for step, _, _ in sorted(store.snapshots(), reverse=True):
        for snapshot in Checkpoints(store.writer).at(step):
            return ids_of(snapshot.details.earlier)
    return []


def _twin_with_checkpoints(folder: Path) -> Path | None:
    """Drive gives a folder's name a " (1)" when it believes that the name is taken."""
    with suppress(OSError):
        for path in folder.parent.glob(f"{escape(folder.name)} ([0-9]*)/{CHECKPOINTS}/step-*"):
            return path.parents[1]
    return None


def _later_work(store: Checkpoints, newest: Checkpoint, seen: list[CheckpointId]) -> Iterator[str]:
    step = newest.details.step
    steps = {checkpoint_id.step for checkpoint_id, _ in store.files()}
    later = sorted((number for number in steps if number > step), reverse=True)
    if reached := next((number for number in later if any(item.id for item in store.at(number))), None):
        yield f"An earlier branch of this run reached step {reached}. To return to it, set back_to_step={reached}."

    if not seen:
        return
    # A lease's number identifies one trainer, even if its unsent files wait under the run folder's former path.
    unsent = local_folder(Path()).glob(f"**/{CHECKPOINTS}/*-turn-{seen[0].lease}{SUFFIX}")
    for checkpoint_id, path in with_ids(unsent, SUFFIX):
        if checkpoint_id.step > step and not path.is_relative_to(store.writer.local):
            yield warning(
                f"this folder was moved while it trained, and step {checkpoint_id.step} waits on this machine. To "
                f'carry that on, choose another {label("output")} and set branch_from="{path}".'
            )
            return
