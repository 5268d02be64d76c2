"""`nbkit.Trainer`: the one training loop. It names no model family, no objective and no kind of adapter."""

import math
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from nbkit import events
from nbkit.adapters import is_blank
from nbkit.config import Config
from nbkit.errors import Error
from nbkit.events import say, warning
from nbkit.export.result import Result, stored_weights
from nbkit.interrupts import Stopped, pausable, stop_pressed_twice, without_traceback
from nbkit.loading.ram import free_memory
from nbkit.model import unload_models
from nbkit.numerics.precision import Plan
from nbkit.results import Gallery, Results, RunGallery, trainers
from nbkit.runtime import end_of_job, how_to_stop, is_kaggle_job
from nbkit.storage import drive
from nbkit.storage.budget import Content
from nbkit.storage.history import History, StepRecord
from nbkit.storage.pins import pinned
from nbkit.storage.places import wait_for_uploads
from nbkit.storage.samples import Sample
from nbkit.training.launcher import launch
from nbkit.training.overflow import repair_overflow, report_skip
from nbkit.training.sample_requests import ImagePaths
from nbkit.training.setup import Parts, position, set_up
from nbkit.training.state import Update
from nbkit.training.status import RunChosen, RunReached, RunReturned, SamplesGenerated, Status
from nbkit.training.trackers import Trackers
from nbkit.training.validation import STEPS_TIMED

# By this step an adapter has moved, if it ever will.
STEPS_TO_MOVE = 20


class Trainer(Results):
    """Trains the run that `config` describes, carrying on from the newest checkpoint in its `output`."""

    _is_launched = False

    @without_traceback()
    def __init__(self, config: Config) -> None:
        self._take(set_up(config, self._is_launched))

    def _take(self, parts: Parts) -> None:
        self.config = config = parts.data.config
        self._data, self._hparams, self._launches = parts.data, parts.data.hparams, parts.launches
        self._get_ready = parts.get_ready
        # When `run()` must have returned, in seconds since 1970.
        self._deadline: float | None = None
        self._model, self._planner, self._encodings = parts.model, parts.planner, parts.encodings
        self._losses, self._state, self._processes = parts.losses, parts.state, parts.processes
        self._run, self._checkpointer, self._budget = parts.run, parts.checkpointer, parts.budget
        self._validator, self._trackers = parts.validator, Trackers(config, parts.run)
        trainers[self._run.path] = self
        events.emit(RunReached(self._run.path, self._history))

    def __repr__(self) -> str:
        return position(self._run, self.global_step, self._hparams.steps)

    @property
    def plan(self) -> Plan:
        return self._model.plan

    @property
    def global_step(self) -> int:
        """Steps done so far."""
        return self._state.step

    @property
    def finished(self) -> bool:
        return self.global_step >= self._hparams.steps

    @property
    def gallery(self) -> RunGallery:
        """Every sample of the run so far, earlier runtimes included."""
        return RunGallery.of(self._run, self._checkpointer.branch, self.config, self)

    def weights(self) -> dict[str, torch.Tensor]:
        """A copy of every trained tensor, by name. These are the weights themselves, never their average."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in self._state.weights().items()}

    # One step

    @without_traceback()
    def step(self) -> StepRecord:
        """One optimizer step, with no sample and no checkpoint."""
        if self.finished:
            raise Error(f"The run has done all of its {self._hparams.steps} steps. Raise steps to train further.")
        if self._launches and self._model.memory.is_sharded:
            raise Error("This run fits only on all of the GPUs together, which run() uses. Call run(steps=1).")
        self._checkpointer.poll()
        self._get_ready()
        self._encodings.load(self._model)
        state, processes, step, started = self._state, self._processes, self.global_step, time.monotonic()
        while state.step == step:
            with processes.stopping_together():
                loss = self._planner.retry_on_oom(self._model, "training", self._compute_gradients)
            loss = processes.summed(loss, list(self._model.parameters.values()))
            self._losses.prefetch(step + 1, processes.share)
            # After a lowered loss scale or a repair, the loop repeats the step.
            if state.update(loss) is Update.NOT_FINITE and not self._repair_overflow():
                state.skip()
        self._trackers.log_step(record := state.history[-1])
        if record.skipped:
            report_skip(self._losses, state.history, self._hparams.steps)
        else:
            self._require_movement()
        self._validator.step_seconds.append(time.monotonic() - started)
        return record

    @torch.enable_grad()
    def _compute_gradients(self) -> torch.Tensor:
        """Of this process's share of the step. Returns that share of the loss."""
        self._model.clear_gradients()
        text_learns = self.global_step < round(self.config.text_encoder_fraction * self._hparams.steps, 6)
        total = torch.zeros((), device=self.plan.device)
        for items in self._losses.micro_batches(self.global_step, self._processes.share):
            loss = self._losses(items, text_learns)
            self._state.optimizer.backward(loss)
            total += loss.detach()
        return total

    def _repair_overflow(self) -> bool:
        def repair() -> bool:
            return repair_overflow(self._losses, self._losses.micro_batches(self.global_step), self._history)

        with self._processes.stopping_together():
            is_repaired = self._planner.retry_on_oom(self._model, "training", repair)
        return self._processes.any(is_repaired)

    def _require_movement(self) -> None:
        step = self.global_step
        is_due = step == min(STEPS_TO_MOVE, self._hparams.steps)
        if is_due and self._state.history.should_have_learned(step) and is_blank(self.config, self._state.weights()):
            raise Error(
                f"The run stopped at step {step}, because every gradient so far was zero and the adapter is empty. "
                f"Start a new run with other target_layers, or with precision {self.plan.wider_precisions}."
            )

    # The loop

    @without_traceback()
    def run(self, steps: int | None = None, *, minutes: float | None = None) -> None:
        """Train for `steps` more, or to the end, with samples and checkpoints. Stop pauses it; it saves on leaving.

        With `minutes`, it pauses soon enough to have saved and uploaded by then.
        """
        if steps is not None and (not isinstance(steps, int) or steps < 0):
            raise Error(f"steps cannot be {steps!r}. Give a whole number of further steps, or leave it out.")
        if minutes is not None and not (isinstance(minutes, int | float) and 0 <= minutes < math.inf):
            raise Error(f"minutes cannot be {minutes!r}. Give a number, such as 90, or leave it out.")
        deadlines = [None if minutes is None else time.time() + 60 * minutes, end_of_job()]
        self._deadline = min(filter(None, deadlines), default=None)
        end = self._hparams.steps if steps is None else min(self._hparams.steps, self.global_step + steps)
        events.emit(RunChosen(self._run.path))
        if self._launches and self.global_step < end:
            self._run_in_processes(end)
        else:
            self._run_here(end)

    def _run_in_processes(self, end: int) -> None:
        """They carry on from the run folder, and this trainer then does too."""
        self._checkpointer.poll(wait=True)
        if self._checkpointer.has_unsaved_steps:
            self.save()
        self._state.leave_device()
        unload_models()
        free_memory()
        try:
            with pausable():
                launch(self.config, self._launches, end - self.global_step, self._deadline)
        except KeyboardInterrupt:
            say("Left at once, so the newest steps may not be saved. No file is harmed.")
        finally:
            events.emit(RunReturned())
            self._take(set_up(self.config, is_again=True))
            if self._run.writer.on_hub:
                self._run.writer.on_hub.wake()

    def _run_here(self, end: int) -> None:
        with pausable():
            try:
                self._train_and_save(end)
                # A lease that was lost during the last step has cost its checkpoint.
                self._checkpointer.poll()
                self._wait_for_uploads()
                say(*self._outcome())
            except KeyboardInterrupt:
                say(f"Left at once, at step {self.global_step}, which may not be saved. No file is harmed.")
            finally:
                self._emit_status()
                events.emit(RunReturned())
                self._trackers.close()
                events.emit(RunReached(self._run.path, self._history))

    @without_traceback()
    def save(self) -> Path:
        """Write a checkpoint now, unless this step has one, and return its file."""
        return self._checkpointer.save(self._budget)

    def _train_and_save(self, end: int) -> None:
        # A process that has failed alone cannot gather a sharded state.
        can_save = not self._state.optimizer.is_sharded
        try:
            self._checkpointer.poll(wait=True)
            self._emit_status()
            self._sample_if_due()
            while self.global_step < end and not self._is_time_to_pause():
                record = self.step()
                self._emit_status()
                if len(self._validator.step_seconds) >= STEPS_TIMED:
                    self._budget.announce_long_interval(self._validator.seconds_a_step)
                # Saves of a run that has stopped learning would push out its last good checkpoints.
                is_due = record.step == end or (not record.skipped and self._budget.checkpoint_is_due(record.step))
                if self._checkpointer.agreed(is_due):
                    self._checkpointer.begin_save(self._budget)
                self._sample_if_due()
            can_save = True
        except KeyboardInterrupt:
            if stop_pressed_twice():
                raise
            can_save = True
            say(f"Stopping, and saving step {self.global_step}. Press {how_to_stop()} again to leave at once.")
        finally:
            if not stop_pressed_twice():
                if can_save and self._checkpointer.agreed(self._checkpointer.has_unsaved_steps):
                    self._checkpointer.begin_save(self._budget)
                self._checkpointer.finish()

    def _has_time_for(self, seconds: float) -> bool:
        """And then for a checkpoint and its upload."""
        if not self._deadline:
            return True
        return time.time() + seconds + self._run.writer.seconds_to_keep(self._budget.checkpoint_bytes) < self._deadline

    def _is_time_to_pause(self) -> bool:
        # The slowest of the last steps, since every fifth is longer.
        longest = max(self._validator.step_seconds, default=0)
        if not (self._deadline and self._processes.any(not self._has_time_for(longest))):
            return False
        say(f"The time is up, at step {self.global_step}.")
        if is_kaggle_job() and self._hparams.sample_every != 0 and not self._run.read_only:
            self._sample(wants_gallery=True)
        return True

    def _wait_for_uploads(self) -> None:
        """Drive has to be unmounted for that, so it is waited for only if the runtime is about to end."""
        writer = self._run.writer
        if writer.on_hub and not self._run.read_only:
            self._emit_status()
            writer.on_hub.wait()
        elif writer.on_drive and self._deadline and not writer.failure:
            wait_for_uploads(self._run.path)

    def _emit_status(self) -> None:
        validator, is_on_gpu = self._validator, self._model.plan.device.type == "cuda"
        events.emit(
            Status(
                name=self._run.path.name,
                config=self.config,
                branch=self._checkpointer.branch,
                steps=max(self._hparams.steps, self.global_step),
                seconds_a_step=validator.seconds_a_step,
                written_step=self._checkpointer.written_step,
                uploaded_step=self._checkpointer.uploaded_step,
                is_on_drive=drive.is_on_drive(self._run.path),
                is_on_hub=bool(self._run.writer.on_hub),
                saves_only_locally=bool(self._run.writer.failure),
                measured=validator.measured,
                first=validator.first,
                newest=validator.latest,
                verdict=validator.verdict,
                gpu_memory=(torch.cuda.max_memory_reserved(), int(self.plan.machine.memory)) if is_on_gpu else None,
            )
        )

    def _outcome(self) -> Iterator[str]:
        step, writer = self.global_step, self._run.writer
        if skipped := self._state.history.skipped():
            yield warning(f"{skipped} of {step} steps were not finite, and taught nothing.")
        if writer.failure:
            yield warning(
                f"DO NOT END THIS RUNTIME. Files of the run are only in {writer.local} ({writer.failure}). "
                f"{drive.make_room(writer.folder)}, or reconnect {writer.folder}, and run this again."
            )
        elif writer.on_hub and writer.on_hub.failure:
            yield warning(
                f"DO NOT END THIS RUNTIME. The newest files are not on the Hub. {writer.on_hub.failure} "
                "nbkit.flush_drive() waits until they are."
            )
        elif writer.on_drive and not self._deadline:
            yield "Drive uploads in the background. Before you close the tab, run nbkit.flush_drive()."
        if (content := self._checkpointer.saved_content) is not Content.WHOLE:
            yield (
                f"For lack of space, the checkpoint holds only the {content.value}, "
                "so a new Trainer does not carry on from it exactly."
            )
        if self.finished:
            yield f"Finished at step {step}. To train further, raise steps."
        else:
            yield f"Paused at step {step} of {self._hparams.steps}, and saved. Run it again to carry on."

    # Samples and exports

    @without_traceback()
    def validate(self) -> Gallery:
        """Generate the sample prompts with the weights as they are, and keep the pictures in the run folder."""
        samples = self._validate()
        self._run.writer.flush()
        return Gallery(samples)

    @without_traceback()
    def draw(
        self,
        prompt: str,
        *,
        seed: int | None = None,
        step: int | None = None,
        strengths: Sequence[float] = (1.0,),
        negative_prompt: str | None = None,
        width: int | None = None,
        height: int | None = None,
        sampler: str | None = None,
        reference: ImagePaths | None = None,
    ) -> Gallery:
        """Try a prompt, with the weights of now or of an earlier `step`, once for each strength of the adapter.

        What is left out is as in the gallery. An empty `negative_prompt` or `sampler` turns the gallery's off.
        `reference` is the file of the image that an edit starts from, or a list of several.
        """
        options = {
            "sample_negative_prompt": negative_prompt,
            "sample_width": width,
            "sample_height": height,
            "sampler": sampler,
        }
        request = self._data.trial_request(prompt, seed, reference, options)
        given = strengths if isinstance(strengths, Sequence) else ()
        if not given or not all(isinstance(each, int | float) and math.isfinite(each) for each in given):
            raise Error("strengths must be a list of numbers, such as [0.5, 1].")
        if not self._model.adapters and set(strengths) != {1}:
            raise Error("Only an adapter has a strength, and this run has none. Leave strengths out.")
        if step == 0 and self.global_step:
            remedy = " For the model without the adapter, give strengths=[0]." if self._model.adapters else ""
            raise Error(f"The weights of step 0 are not kept. Give a later step.{remedy}")
        # A step that is not there is refused before anything loads.
        earlier = None if step in (None, self.global_step) else self._result(step)
        if earlier:
            earlier.require_learned()
        distinct = dict.fromkeys(map(float, strengths))
        samples = self._validator.trials(request, distinct, (earlier.step, earlier.tensors) if earlier else None)
        self._run.writer.flush()
        return Gallery(samples)

    @property
    def _history(self) -> History:
        return self._state.history

    def _version(self) -> Hashable:
        return id(self), self.global_step, len(self._validator.measured), len(self._validator.without_pictures)

    def _result(self, step: int | None) -> Result:
        if step is None or step == self.global_step:
            step, tensors = self.global_step, self._state.result()
        else:
            tensors = stored_weights(self._run, self._checkpointer.branch, step)
        details = self._checkpointer.details()
        if (before := self._checkpointer.restored) and 0 < before.step == self.global_step and not self.config.trigger:
            # A prompt that was changed since the last step has taught nothing.
            taught = {name: before.settings[name] for name in ("prompt", "trigger")}
            details = replace(details, settings=details.settings | taught)
        return Result(self._run, self.config, details, self._history, step, tensors, lambda: self._model.family)

    def _validate(self) -> list[Sample]:
        self._checkpointer.save_snapshot(self._budget.snapshot_spacing, self.finished)
        with pinned(self._checkpointer.commits):
            return self._validator.validate()

    def _sample_if_due(self) -> None:
        if self._has_time_for(sum(sample.seconds for sample in self._validator.latest)) or is_kaggle_job():
            self._sample(self._validator.gallery_is_due())

    def _sample(self, wants_gallery: bool) -> None:
        validator, step, started = self._validator, self.global_step, time.monotonic()
        try:
            if wants_gallery:
                if samples := self._validate():
                    events.emit(SamplesGenerated(step))
                    self._trackers.log_gallery(samples)
                else:
                    validator.failed = step, time.monotonic() - started
                self._emit_status()
            elif validator.measuring_is_due():
                self._checkpointer.save_snapshot(self._budget.snapshot_spacing, self.finished)
                validator.measure()
                self._emit_status()
            if suggested := validator.suggested_without_pictures(self._checkpointer.branch):
                with pinned(self._checkpointer.commits):
                    validator.add_pictures(step := suggested, self._result(suggested).tensors)
        except Stopped:
            # The next step stops too, and together with any other processes.
            if stop_pressed_twice():
                raise
        except (Error, OSError) as error:
            # The VAE is read for each gallery, and may be on a drive that has dropped.
            say(warning(f"the gallery of step {step} is left out. {error}"))
            validator.failed = self.global_step, time.monotonic() - started


class LaunchedTrainer(Trainer):
    """That of each process which a notebook's trainer has started."""

    _is_launched = True
