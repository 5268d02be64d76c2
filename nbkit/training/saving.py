"""Saving a run's state. Training waits only for the copy to the host's memory."""

import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from nbkit.errors import Error
from nbkit.model import Model
from nbkit.numerics.compiling import is_faster
from nbkit.numerics.precision import require_finite, rounded_dtypes
from nbkit.storage import drive, migrations
from nbkit.storage.budget import Budget, Content
from nbkit.storage.changes import check_changes, inexact_resume
from nbkit.storage.checkpoints import (
    FORMAT,
    CheckpointId,
    Details,
    Lease,
    as_written,
    checkpoint_name,
    prune,
    read_checkpoint,
    snapshot_name,
)
from nbkit.storage.checksummed import DamagedFileError, chunks_of
from nbkit.storage.resume import Start
from nbkit.storage.run import Branch, Run
from nbkit.storage.settings import portable_settings
from nbkit.training.data import TrainingData
from nbkit.training.processes import Processes
from nbkit.training.state import TrainState

SECONDS_BETWEEN_POLLS = 5.0


class Checkpointer:
    def __init__(
        self,
        run: Run,
        start: Start,
        state: TrainState,
        model: Model,
        data: TrainingData,
        commits: dict[str, str],
        processes: Processes,
    ) -> None:
        """`commits` are the run's pins, which grow as it opens further Hub repositories."""
        self._run, self._writer, self._state, self._model, self.commits = run, run.writer, state, model, commits
        self._processes = processes
        # Worked out once, because the images and the model may be on a drive that drops.
        self._fixed_details: dict[str, Any] = {
            "config": portable_settings(data.config),
            "settings": data.settings(),
            "data": data.dataset.digests(),
        }
        self.restored = start.checkpoint.details if start.checkpoint else None
        self._lease, self._last_save = Lease(run.writer, start.seen), start.last_save
        self.branch = Branch(state.history, [])
        self.saved_step, self.saved_content = 0, Content.WHOLE
        self._latest: Path | None = None
        self._resumed_from: str | None = None
        self._snapshot_step, self._polled_at = 0, 0.0
        # The writer's thread fills these: the checkpoints that it has pruned, and the step of each that it has written.
        self._pruned: set[str] = set()
        self._written: dict[Path, int] = {}

    def details(self) -> Details:
        """What a checkpoint of this moment records."""
        model, step = self._model, self._state.step
        return Details(
            **self._fixed_details,
            step=step,
            lineage=self._state.history.lineage(step),
            model=model.family.identity,
            hardware=model.plan.summary(model.family.denoiser),
            fp32_blocks=model.fp32_blocks,
            earlier=self.branch.checkpoints,
            base_weights=model.memory.base_weights,
            commits=dict(self.commits),
            is_faster=dict(is_faster),
        )

    def restore(self, start: Start) -> list[str]:
        """Load the start's checkpoint, and return notes on it. Refuses a run that cannot carry on. Writes nothing."""
        if not (checkpoint := start.checkpoint):
            return []
        before, now = checkpoint.details, self.details()
        notes = [*check_changes(before, now, checkpoint.path.parents[1] if start.is_fork else self._run.path)]
        with self._run.checkpoints.reading():
            if fresh := self._state.restore(checkpoint.file):
                notes.append(migrations.left_out_warning(before.step, fresh))
        if before.step and not checkpoint.has_optimizer:
            notes.append(inexact_resume(checkpoint))
        self.saved_step, self._model.fp32_blocks[:] = before.step, before.fp32_blocks
        is_faster.update(before.is_faster)
        if checkpoint.path.is_relative_to(self._run.path):
            self._written[checkpoint.path] = before.step
        if not start.is_fork:
            self._latest, self._resumed_from = checkpoint.path, checkpoint.path.name
            self.branch.checkpoints[:] = [*before.earlier, checkpoint.path.name]
        self._snapshot_step = max((step for step, _ in self._run.snapshot_files(self._state.history)), default=0)
        return notes

    def take_lease(self) -> None:
        """From now on an older trainer of this folder stops when it notices."""
        if not self._run.read_only:
            self._lease.begin(self._last_save)

    @property
    def written_step(self) -> int | None:
        """The step of the newest checkpoint that is in the run folder."""
        return next(reversed(list(self._written.values())), None)

    @property
    def uploaded_step(self) -> int | None:
        """The step of the newest checkpoint that the Hub has confirmed, or that Drive has had time to upload."""
        if not (uploads := self._writer.uploads):
            return None
        return next((step for path, step in reversed(list(self._written.items())) if uploads.is_uploaded(path)), None)

    @property
    def has_unsaved_steps(self) -> bool:
        return self.saved_step != self._state.step and self._may_save

    def poll(self, wait: bool = False) -> None:
        """Report what happened in the background, and raise if this trainer must not go on."""
        if not self._run.read_only and (wait or time.perf_counter() - self._polled_at > SECONDS_BETWEEN_POLLS):
            self._polled_at = time.perf_counter()
            self._writer.submit(self._lease.is_held)
            self._writer.submit(self._writer.poll_uploads)
        if wait:
            self._writer.wait()
        self._writer.report()
        if self._lease.is_lost:
            raise Error(
                f"A newer trainer has taken over {self._run.path}, in this runtime or another, so this one has "
                f"stopped at step {self._state.step} without saving. To take it back, build the Trainer again."
            )
        if self._state.is_inconsistent:
            raise Error("An update failed halfway. Build the Trainer again, to carry on from the last checkpoint.")

    def agreed(self, is_due: bool) -> bool:
        """Whether to save. The processes that share an optimizer's state all save when the first does."""
        return self._processes.any(is_due and self._processes.is_main) if self._state.optimizer.is_sharded else is_due

    def begin_save(self, budget: Budget) -> None:
        checkpoint_id = CheckpointId(self._lease.number, self._last_save.save + 1, self._state.step)
        content, earlier = budget.content_at(checkpoint_id.step), self.branch.checkpoints
        path = self._run.path / (name := checkpoint_name(checkpoint_id))
        earlier[:] = [file for file in earlier if file not in self._pruned]
        with self._state.optimizer.gathered():
            if not self._run.read_only:
                self._send(name, content)
        if not self._run.read_only:
            self._lease.write_receipt(checkpoint_id)
            self._writer.submit(partial(self._after_write, path, checkpoint_id.step, as_written([*earlier, path.name])))
        earlier.append(path.name)
        self._latest, self._last_save = path, checkpoint_id
        self.saved_step, self.saved_content = checkpoint_id.step, content
        budget.saved(checkpoint_id.step)

    def save(self, budget: Budget) -> Path:
        """Returns when the checkpoint of this step is in the run folder, or else on the local disk."""
        self.poll(wait=True)
        if self.agreed(self.has_unsaved_steps or not self._latest_is_whole()):
            self.begin_save(budget)
        budget.saved(self._state.step)
        self.poll(wait=True)
        return self._saved_file()

    def finish(self) -> None:
        """Wait for the writes, and raise if the last checkpoint is nowhere. It must not hide another exception."""
        if not self._may_save:
            self._writer.flush()
            return
        self.poll(wait=True)
        if self._latest and self._latest.name != self._resumed_from:
            self._saved_file()

    def save_snapshot(self, spacing: int, is_finished: bool) -> None:
        """Keep the weights of one gallery in each `spacing` steps. Deleting the others would free nothing on Drive."""
        step, last = self._state.step, self._snapshot_step
        if spacing and (step // spacing > last // spacing or (is_finished and step > last)) and not self._run.read_only:
            self._send(snapshot_name(step, self._state.history.lineage(step)), Content.WEIGHTS)
            self._snapshot_step = step

    @property
    def _may_save(self) -> bool:
        return not (self._state.is_inconsistent or self._lease.is_lost)

    def _send(self, name: str, content: Content) -> None:
        tensors = self._state.tensors(is_whole=content is Content.WHOLE)
        require_finite(tensors, self._state.step)
        details = {"format": FORMAT, **asdict(self.details()), "configs": self._state.base_configs}
        dtypes = {}
        if content is Content.ROUNDED:
            dtypes = rounded_dtypes({key: tensor for key, tensor in tensors.items() if key.startswith("weights/")})
        size = sum(tensor.numel() * dtypes.get(key, tensor.dtype).itemsize for key, tensor in tensors.items())
        chunks = partial(chunks_of, tensors, details, dtypes)
        self._writer.send_chunks(name, chunks, size, add_checksum=True, wanted=self._lease.is_held)

    def _after_write(self, path: Path, step: int, names: list[str]) -> None:
        if self._writer.find(path) == path:
            self._written[path] = step
        if self._lease.is_held():
            self._pruned |= set(names) - set(prune(self._writer, names, self._resumed_from))

    def _saved_file(self) -> Path:
        if self._latest and self._run.read_only:
            return self._latest
        if self._latest and (path := self._writer.find(self._latest)):
            return path
        remedy = drive.make_room(self._run.path)
        raise Error(
            f"Step {self.saved_step} is NOT saved: neither {self._run.path} nor the local disk takes the file "
            f"({self._writer.failure or 'it has gone'}). {remedy}, and call trainer.save()."
        )

    def _latest_is_whole(self) -> bool:
        with suppress(OSError, DamagedFileError):
            return bool(self._latest and (path := self._writer.find(self._latest)) and read_checkpoint(path))
        return False
