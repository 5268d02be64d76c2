"""`nbkit.Trainer`: the one training loop. It names no model family, no objective and no kind of adapter."""

import math
import os
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from nbkit import events
from nbkit.config import Config
from nbkit.config.schema import idle_settings, is_remote, outranked_settings, require_config
from nbkit.data.sampler import TrainingItem
from nbkit.errors import Error, some_of
from nbkit.events import say, warning
from nbkit.export.diffusers_lora import start_from
from nbkit.export.result import Result, stored_weights
from nbkit.interrupts import Stopped, pausable, stop_pressed_twice, without_traceback
from nbkit.memory.estimate import Estimator
from nbkit.memory.forecast import NOT_COMPILED, file_sizes, forecast_of
from nbkit.memory.planner import Phase, Planner
from nbkit.models import ignore_outdated_torchao
from nbkit.models.adapters import is_blank, make_trainables
from nbkit.models.adapters.tokens import NewTokens, Placeholders
from nbkit.models.families import open_model, open_sample_model
from nbkit.models.model import Model
from nbkit.models.precision import Plan
from nbkit.models.text import Prompt
from nbkit.models.training_adapter import distillation_notes
from nbkit.runtime import how_to_get_a_gpu, how_to_stop, is_interactive, require_supported_gpu
from nbkit.storage import drive
from nbkit.storage.budget import Budget, Content
from nbkit.storage.checkpoints import Details
from nbkit.storage.history import History, StepRecord
from nbkit.storage.pins import pinned, pins_of
from nbkit.storage.resume import Start, find_start
from nbkit.storage.run import Run, portable_settings
from nbkit.storage.samples import Sample
from nbkit.training.batches import BatchLoader, Encodings
from nbkit.training.checkpointing import Checkpointer
from nbkit.training.data import TrainingData, read_captioned
from nbkit.training.objectives import OBJECTIVES
from nbkit.training.optimizer import learning_rate_warnings
from nbkit.training.overflow import repair_overflow, report_skip
from nbkit.training.preflight import check_compiled, check_sample, check_step
from nbkit.training.prior import ClassImages
from nbkit.training.processes import Processes
from nbkit.training.sample_requests import split_options
from nbkit.training.sampling import SampleGenerator
from nbkit.training.state import TrainState, Update
from nbkit.training.validation import STEPS_TIMED, Validator
from nbkit.ui.dashboard import RunChosen, RunReturned, SamplesDrawn, Status
from nbkit.ui.display import announce_run, show_event
from nbkit.ui.gallery import Gallery, Results, RunGallery, trainers
from nbkit.ui.trackers import Trackers

T = TypeVar("T")

# The smallest real denoisers have 860 million.
REAL_PARAMETERS = 10**8
# By this step an adapter has moved, if it ever will.
STEPS_TO_MOVE = 20


class Trainer(Results):
    """Trains the run that `config` describes, carrying on from the newest checkpoint in its `output`."""

    @without_traceback()
    def __init__(self, config: Config) -> None:
        # Everything that can refuse the run comes before the first write and the first large download.
        require_config(config)
        require_supported_gpu()
        self.config, self._processes = config, Processes()
        events.listen(show_event if self._processes.is_main else lambda _: None)
        self._run = Run(config.output, read_only=not self._processes.is_main)
        events.emit(RunChosen(self._run.path))
        if is_interactive() and is_remote(config.model) and not torch.cuda.is_available():
            _require_cpu_allowed(config)
        self._commits = pins_of(config)
        with pinned(self._commits):
            dataset = read_captioned(config)
            self._family = open_model(config)
            self._drawing_family = open_sample_model(config, self._family)
        self._data = TrainingData(dataset, config, self._family, self._drawing_family)
        self._hparams, self._samplers = self._data.hparams, [self._data.sampler]
        self._class_images = ClassImages(config, self._data, self._family, self._run)

        with pinned(self._commits), self._processes.main_first():
            start = find_start(config, self._run)
            self._build(start)
            self._resume(start)
            # A finished run needs no model to show its gallery or to export.
            if not self.finished:
                say(*self._class_images.notes(self.global_step))
                self._preflight()
                if sampler := self._class_images.sampler(self._untrained_generator):
                    self._samplers.append(sampler)
                    self._encodings.add_images(sampler.images())
            # Only now has the cache taken its share of the free space.
            self._budget = self._plan_saves()
            if start.is_fork:
                self._checkpointer.save(self._budget)
        trainers[self._run.path] = self
        announce_run(self._run.path, self._state.history)
        if not self.finished:
            self._budget.announce()

    def __repr__(self) -> str:
        state = "carries on from" if self.global_step else "starts at"
        if self.finished:
            state = "is finished at"
        total = max(self._hparams.steps, self.global_step)
        return f"The run in {self._run.path} {state} step {self.global_step} of {total}."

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
        self._checkpointer.poll()
        self._load(self._model)
        state, processes, step, started = self._state, self._processes, self.global_step, time.monotonic()
        while state.step == step:
            with processes.stopping_together():
                loss = self._retry_on_oom(self._compute_gradients)
            loss = processes.summed(loss, list(self._model.parameters.values()))
            self._loader.prefetch(self._passes(step + 1, processes.share)[:1])
            # After a lowered loss scale or a repair, the loop repeats the step.
            if state.update(loss) is Update.NOT_FINITE and not self._repair_overflow():
                state.skip()
        self._trackers.log_step(record := state.history[-1])
        if record.skipped:
            report_skip(self._model, self._loss, self._passes(step), state.history, self._hparams.steps)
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
        for items in self._passes(self.global_step, self._processes.share):
            loss = self._loss(items, text_learns)
            self._state.optimizer.backward(loss)
            total += loss.detach()
        return total

    def _passes(self, step: int, share: slice = slice(None)) -> list[list[TrainingItem]]:
        """The items of the step after this many, in passes as large as the memory plan allows."""
        batches = [batch for sampler in self._samplers for batch in sampler.batches(step, share)]
        size = self._model.memory.pass_size
        return [batch[first : first + size] for batch in batches for first in range(0, len(batch), size)]

    def _loss(self, items: Sequence[TrainingItem], text_learns: bool) -> torch.Tensor:
        """One pass's share of the step's loss."""
        return self._losses(items, text_learns).sum() * (items[0].weight / self._data.sampler.samples_per_step)

    def _losses(self, items: Sequence[TrainingItem], text_learns: bool) -> torch.Tensor:
        return self._objective.losses(self._loader.batch(items), text_learns)

    def _repair_overflow(self) -> bool:
        def repair() -> bool:
            return repair_overflow(self._model, self._loss, self._passes(self.global_step), self._state.history)

        with self._processes.stopping_together():
            is_repaired = self._retry_on_oom(repair)
        return self._processes.any(is_repaired)

    def _require_movement(self) -> None:
        step = self.global_step
        is_due = step == min(STEPS_TO_MOVE, self._hparams.steps)
        if is_due and self._state.history.should_have_learned(step) and is_blank(self.config, self._state.weights()):
            raise Error(
                f"The run stopped at step {step}, because every gradient so far was zero and the adapter is empty. "
                f"Start a new run with other target_layers, or with precision {self.plan.wider_precisions}."
            )

    def _retry_on_oom(self, action: Callable[[], T], phase: Phase = "training") -> T:
        return self._planner.retry_on_oom(self._model, phase, action)

    def _load(self, model: Model, *new_prompts: Prompt) -> None:
        """The frozen encoders come and go before the denoiser arrives."""

        def encode_and_load() -> None:
            of_classes = map(self._data.prompter.caption, self._class_images.captions)
            self._encodings.add_prompts(model, [*self._data.prompts(), *of_classes, *new_prompts])
            self._encodings.add_images(self._data.images())
            model.load()

        if new_prompts or not model.is_loaded:
            self._planner.retry_on_oom(model, "training", encode_and_load)

    # The loop

    @without_traceback()
    def run(self, steps: int | None = None) -> None:
        """Train for `steps` more, or to the end, with samples and checkpoints. Stop pauses it; it saves on leaving."""
        if steps is not None and (not isinstance(steps, int) or steps < 0):
            raise Error(f"steps cannot be {steps!r}. Give a whole number of further steps, or leave it out.")
        end = self._hparams.steps if steps is None else min(self._hparams.steps, self.global_step + steps)
        events.emit(RunChosen(self._run.path))
        with pausable():
            try:
                self._train_and_save(end)
                say(*self._outcome())
            except KeyboardInterrupt:
                say(f"Left at once, at step {self.global_step}, which may not be saved. No file is harmed.")
            finally:
                self._emit_status()
                events.emit(RunReturned())
                self._trackers.close()
                announce_run(self._run.path, self._state.history)

    @without_traceback()
    def save(self) -> Path:
        """Write a checkpoint now, unless this step has one, and return its file."""
        return self._checkpointer.save(self._budget)

    def _train_and_save(self, end: int) -> None:
        try:
            self._checkpointer.poll(wait=True)
            self._emit_status()
            self._sample_if_due()
            while self.global_step < end:
                record = self.step()
                self._emit_status()
                if len(self._validator.step_seconds) >= STEPS_TIMED:
                    self._budget.announce_long_interval(self._validator.seconds_a_step)
                # Saves of a run that has stopped learning would push out its last good checkpoints.
                if record.step == end or (not record.skipped and self._budget.checkpoint_is_due(record.step)):
                    self._checkpointer.begin_save(self._budget)
                self._sample_if_due()
        except KeyboardInterrupt:
            if stop_pressed_twice():
                raise
            say(f"Stopping, and saving step {self.global_step}. Press {how_to_stop()} again to leave at once.")
        finally:
            if not stop_pressed_twice():
                if self._checkpointer.has_unsaved_steps:
                    self._checkpointer.begin_save(self._budget)
                self._checkpointer.finish()

    def _emit_status(self) -> None:
        validator = self._validator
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
                saves_only_locally=bool(self._run.writer.failure),
                measured=validator.measured,
                first=validator.first,
                newest=validator.latest,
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
        elif writer.uploads:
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
        """Draw the sample prompts with the weights as they are, and keep the pictures in the run folder."""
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
        reference: str | os.PathLike[str] | None = None,
    ) -> Gallery:
        """Try a prompt, with the weights of now or of an earlier `step`, once for each strength of the adapter.

        What is left out is as in the gallery. An empty `negative_prompt` or `sampler` turns the gallery's off.
        `reference` is the file of the image that an edit starts from.
        """
        given_options = {
            "sample_negative_prompt": negative_prompt,
            "sample_width": width,
            "sample_height": height,
            "sampler": sampler,
        }
        changes = {name: None if value == "" else value for name, value in given_options.items() if value is not None}
        if not isinstance(prompt, str) or not (seed is None or (isinstance(seed, int) and 0 <= seed < 2**63)):
            raise Error('Give a prompt, and a whole number as the seed: draw("sks toy on a beach", seed=1).')
        (prompt, options), requests = split_options(prompt), self._data.samples
        prompt = self._data.filled_in(prompt)
        request = requests.request(prompt, options, self.config.seed, requests.reference(reference), **changes)
        request = request if seed is None else replace(request, seed=seed)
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
        say(*request.notes, *self._data.prompter.truncation_notes({}, [prompt]))
        self._load(self._drawing_model, *filter(None, [self._data.prompter.sample(prompt), request.options.negative]))
        result, distinct = earlier or self._result(None), dict.fromkeys(map(float, strengths))
        with self._state.using(result.tensors):
            samples = self._validator.trials(self._generator(self._drawing_model), request, result.step, distinct)
        self._run.writer.flush()
        return Gallery(samples)

    @property
    def _history(self) -> History:
        return self._state.history

    def _version(self) -> Hashable:
        return id(self), self.global_step, len(self._validator.measured)

    def _result(self, step: int | None) -> Result:
        if step is None or step == self.global_step:
            step, tensors = self.global_step, self._state.result()
        else:
            tensors = stored_weights(self._run, self._checkpointer.branch, step)
        details = self._details()
        if (before := self._restored) and 0 < before.step == self.global_step and not self.config.trigger:
            # A prompt that was changed since the last step has taught nothing.
            taught = {name: before.settings.get(name) for name in ("prompt", "trigger")}
            details = replace(details, settings=details.settings | taught)
        return Result(self._run, self.config, details, self._state.history, step, tensors, lambda: self._family)

    def _validate(self) -> list[Sample]:
        self._checkpointer.save_snapshot(self._budget.snapshot_spacing, self.finished)
        self._load(self._model)
        measure_loss = partial(self._retry_on_oom, partial(self._validator.loss, self._losses), "sampling")
        with pinned(self._commits), self._state.using(self._state.result()):
            samples = self._validator.validate(self._generator(self._drawing_model), measure_loss)
        if not (self._model.is_loaded or self.finished):
            started = time.monotonic()
            self._load(self._model)
            self._validator.reload_seconds = time.monotonic() - started
        return samples

    def _sample_if_due(self) -> None:
        if not self._validator.is_due():
            return
        started, samples = time.monotonic(), []
        try:
            if samples := self._validate():
                events.emit(SamplesDrawn(self.global_step))
                self._trackers.log_gallery(samples)
            self._emit_status()
        except Stopped:
            # The next step stops too, and together with any other processes.
            if stop_pressed_twice():
                raise
            return
        except (Error, OSError) as error:
            # The VAE is read for each gallery, and may be on a drive that has dropped.
            say(warning(f"the gallery of step {self.global_step} is left out. {error}"))
        if not samples:
            self._validator.failed = self.global_step, time.monotonic() - started

    def _generator(self, model: Model) -> SampleGenerator:
        return SampleGenerator(model, self._planner, self._encodings, self._data.prompter)

    def _untrained_generator(self) -> SampleGenerator:
        model, prompter = self._model.untrained(), self._data.prompter
        prompts = [*map(prompter.sample, self._class_images.prompts), prompter.negative]
        self._encodings.add_prompts(model, filter(None, prompts))
        return self._generator(model)

    # Setting up

    def _build(self, start: Start) -> None:
        """Make the parts of the run. It downloads no weights and writes nothing."""
        config, hparams, family, data = self.config, self._hparams, self._family, self._data
        plan = family.plan_for(config)
        plan = replace(plan, device=self._processes.own(plan.device))
        estimator = Estimator(config, hparams, family, plan, data.most_windows, data.has_references)
        is_real = estimator.parameters(family.denoiser) > REAL_PARAMETERS
        if is_real and not plan.machine.is_gpu and (family.source.hub_id or is_interactive()):
            _require_cpu_allowed(config)
        self._restored = before = start.checkpoint.details if start.checkpoint else None
        kept = before.base_weights if before and 0 < before.step < hparams.steps else None
        self._planner = Planner(estimator, kept, is_alone=self._processes.count == 1)
        memory = self._planner.choose()

        # Training does not use peft, but a user's next cell may load the export with it.
        ignore_outdated_torchao()
        trainables = make_trainables(family, config, hparams, plan.device)
        if tokens := Placeholders(config).tokens:
            trainables += [NewTokens(name, each, tokens, config.seed) for name, each in data.tokenizers.items()]
        model = Model(family, config, plan, memory, trainables, data.tokenizers, estimator.training_adapter)
        self._model = self._drawing_model = model
        if self._drawing_family is not family:
            self._drawing_model = model.on_sibling(self._drawing_family)
        self._encodings = Encodings(family, plan, self._run)
        self._loader = BatchLoader(self._encodings, data.prompter, config, model)
        self._objective = OBJECTIVES["lcm" if config.lcm else family.objective](model, config, hparams)
        self._state = TrainState(model, config, hparams)
        # Worked out once, because the images and the model may be on a drive that drops.
        self._given, self._settings, self._digests = portable_settings(config), data.settings(), data.dataset.digests()
        self._checkpointer = Checkpointer(self._run, start, self._state, self._details)
        self._trackers = Trackers(config, self._run)

    def _resume(self, start: Start) -> None:
        """Restore the state, take the run folder over, and tell the user where the run stands."""
        config, model, history = self.config, self._model, self._state.history
        notes = [*self._notes(), *start.notes, *self._checkpointer.restore(start)]
        if start.checkpoint:
            model.fp32_blocks[:] = start.checkpoint.details.fp32_blocks
        elif config.start_from and model.adapters:
            tensors, note = start_from(Path(config.start_from).expanduser(), model, config, self._hparams.steps)
            self._state.load_weights(self._state.weights() | tensors)
            notes.append(note)
        if model.fp32_blocks and self.plan.can_overflow:
            notes.append(f"These overflowed in fp16, and run in fp32: {some_of(model.fp32_blocks)}.")

        notes += self._run.open_for_writing(config, start.folder_existed, has_progress=self.global_step > 0)
        if not self.finished:
            self._checkpointer.take_lease()
        self._run.writer.flush()
        if start.is_fork and config.branch_from and start.checkpoint:
            # A whole model's snapshots are too large to copy.
            origin = Run(start.checkpoint.path.parents[1])
            self._run.copy_shared_steps(origin, history, with_snapshots=bool(model.adapters))
        self._validator = Validator(config, self._data, self._run, history, self._objective)

        say(*self._data.dataset.summary())
        say(*str(self.plan).splitlines(), is_detail=True)
        if model.memory.is_forecast and not self.finished:
            say(
                *forecast_of(self._planner, model.memory, len(self._data.samples.gallery), self._drawing_family).lines()
            )
        say(*notes, str(self))

    def _notes(self) -> Iterator[str]:
        """What the user should know about the settings."""
        config, model, processes = self.config, self._model, self._processes
        yield from map(warning, [*self.plan.warnings, *learning_rate_warnings(config, self._hparams)])
        yield from dict.fromkeys([*self._data.notes, *self._family.source.notes, *self._drawing_family.source.notes])
        yield from outranked_settings(config)
        yield from distillation_notes(model.training_adapter, self._family)
        if idle := dict.fromkeys([*self._objective.unused_settings(), *idle_settings(config)]):
            yield f"These settings have no effect in this {self._family.title} run: {', '.join(idle)}."
        yield from processes.notes(self._data.sampler.samples_per_step, self.plan)
        if model.xformers_fault:
            yield f"xformers {model.xformers_fault}, so PyTorch's own attention is used."
        if config.compile and not (model.memory.can_compile(config, self.plan) or model.memory.is_forecast):
            yield NOT_COMPILED

    def _preflight(self) -> None:
        config, hparams, model, step = self.config, self._hparams, self._model, self.global_step
        self._load(model)
        is_finite = self._retry_on_oom(lambda: check_step(model, self._loss, self._passes(step)[0], config, hparams))
        if model.memory.can_compile(config, self.plan):
            self._retry_on_oom(lambda: check_compiled(model, self._loss, self._passes, step))
        # The first step would do the same, but the first gallery and the class images come before it.
        if not step and not is_finite:
            self._retry_on_oom(lambda: repair_overflow(model, self._loss, self._passes(0)[:1], self._state.history))
        # A resumed run has drawn samples before, and its first step should not wait for the VAE's download.
        if not step or self._family.source.is_downloaded("vae", half=False):
            check_sample(self._generator(model), self._data.samples.gallery[0])

    def _plan_saves(self) -> Budget:
        parameters, samples = self._model.parameters, len(self._data.samples.gallery)
        numbers = sum(parameter.numel() for parameter in parameters.values())
        sizes = file_sizes(self.config, self._hparams, self._family, numbers, samples)
        return Budget(self._run.writer, self.config, sizes, self._details(), parameters)

    def _details(self) -> Details:
        """What a checkpoint of this moment records."""
        return Details(
            step=self.global_step,
            lineage=self._state.history.lineage(self.global_step),
            model=self._family.identity,
            config=self._given,
            settings=self._settings,
            data=self._digests,
            hardware=self.plan.summary(self._family.denoiser),
            fp32_blocks=self._model.fp32_blocks,
            earlier=self._checkpointer.branch.checkpoints,
            base_weights=self._model.memory.base_weights,
            commits=dict(self._commits),
        )


def _require_cpu_allowed(config: Config) -> None:
    if not config.allow_cpu:
        raise Error(
            f"There is no GPU here, and without one {config.model} takes days to train. No weights were downloaded. "
            f"{how_to_get_a_gpu()} To train on the CPU all the same, set allow_cpu. To look at a run or export it, "
            "use the review notebook, which needs no GPU."
        )
