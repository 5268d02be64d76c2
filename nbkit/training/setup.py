"""Building a run's parts from its config, and bringing them to the step where the run stands.

The settings, the data and the checkpoint are checked before the first write and the first large download.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import torch

from nbkit import events
from nbkit.adapters import make_trainables
from nbkit.adapters.tokens import NewTokens, Placeholders
from nbkit.adapters.training_adapter import distillation_notes
from nbkit.config import Config
from nbkit.config.schema import idle_settings, is_remote, outranked_settings, require_config
from nbkit.data.found_masks import with_found_masks
from nbkit.errors import Error, some_of
from nbkit.events import say, warning
from nbkit.families.base import Family
from nbkit.families.opening import open_model, open_sample_model
from nbkit.families.schedules import SCHEDULE_SETTINGS
from nbkit.loading.room import require_room
from nbkit.loading.single_file import lora_at
from nbkit.memory.estimate import Estimator
from nbkit.memory.forecast import file_sizes, forecast_of
from nbkit.memory.planner import Planner
from nbkit.model import Model
from nbkit.runtime import how_to_get_a_gpu, is_interactive, require_supported_gpu
from nbkit.storage.budget import Budget
from nbkit.storage.files import listed
from nbkit.storage.pins import pinned, pins_of
from nbkit.storage.places import wait_for_uploads
from nbkit.storage.resume import Start, find_start
from nbkit.storage.run import Run
from nbkit.storage.settings import on_this_machine
from nbkit.training.data import TrainingData, open_run_folder, read_captioned
from nbkit.training.encodings import Encodings
from nbkit.training.launcher import gpus_for
from nbkit.training.losses import Losses
from nbkit.training.optimizer import learning_rate_warnings
from nbkit.training.preflight import preflight
from nbkit.training.preparing import prepare
from nbkit.training.prior import ClassImages
from nbkit.training.processes import Processes
from nbkit.training.saving import Checkpointer
from nbkit.training.starting_point import start_from
from nbkit.training.state import TrainState
from nbkit.training.status import RunChosen
from nbkit.training.validation import Validator
from nbkit.workarounds import ignore_outdated_torchao

# The smallest real denoisers have 860 million.
REAL_PARAMETERS = 10**8


@dataclass(frozen=True)
class Parts:
    run: Run
    processes: Processes
    data: TrainingData
    planner: Planner
    model: Model
    encodings: Encodings
    losses: Losses
    state: TrainState
    checkpointer: Checkpointer
    budget: Budget
    validator: Validator
    # How many processes `run()` starts, or 0 if this one trains.
    launches: int
    # Loads the model and makes any class images, once. A trainer that launches others calls it only for `step()`.
    get_ready: Callable[[], None]


def set_up(config: Config, is_again: bool = False) -> Parts:
    """It `is_again` in the processes that a notebook has started, and in the notebook after them.

    It then repeats no note. In the notebook it also leaves the run to whichever trainer has it by now.
    """
    require_config(config)
    require_supported_gpu()
    if not (processes := Processes()).is_main:
        events.listen(lambda _: None)
    run = Run(config.output, read_only=not processes.is_main)
    events.emit(RunChosen(run.path))
    if is_interactive() and is_remote(config.model) and not torch.cuda.is_available():
        _require_cpu_allowed(config)

    with processes.main_first():
        notes = run.refresh()
        config = on_this_machine(config)
        with pinned(commits := pins_of(config)):
            dataset, family = read_captioned(config), open_model(config)
            sample_family = open_sample_model(config, family)
    gpus = processes.count if processes.count > 1 else gpus_for(config, family)

    with pinned(commits), processes.main_first():
        start = find_start(config, run)
        started = start.checkpoint.details if start.checkpoint else None
        data = TrainingData(with_found_masks(dataset, config), config, family, sample_family, started, gpus)
        class_images = ClassImages(config, data, family, run)
        used = max(processes.count, min(gpus, data.sampler.samples_per_step))
        launches = used if used > processes.count else 0
        planner = _planner(data, family, start, processes, used)
        model = _model(data, planner)
        state = TrainState(model, config, data.hparams)
        checkpointer = Checkpointer(run, start, state, model, data, commits, processes)
        notes += [
            *_notes(data, model, sample_family),
            *processes.notes(data.sampler.samples_per_step, model.plan, gpus),
        ]
        notes += _restore(start, checkpointer, state, model, data)
        is_finished = state.step >= data.hparams.steps
        # A finished run needs no model to show its gallery or to export.
        trains = not (is_finished or launches)

        if not (is_again and launches):
            notes += open_run_folder(run, config, start)
            if not is_finished:
                checkpointer.take_lease()
        run.writer.flush()
        if start.is_fork and config.branch_from and start.checkpoint:
            # A whole model's snapshots are too large to copy.
            origin = Run(start.checkpoint.path.parents[1])
            run.copy_shared_steps(origin, state.history, with_snapshots=bool(model.adapters))

        encodings = Encodings(data, planner, run, lambda: class_images.captions)
        losses = Losses(model, data, encodings)
        sample_model = model if sample_family is family else model.on_sibling(sample_family)
        validator = Validator(data, run, state, losses, encodings, sample_model)
        if not is_again:
            say(*data.dataset.summary())
            say(*str(model.plan).splitlines(), is_detail=True)
            if model.memory.is_forecast and not is_finished:
                say(*forecast_of(planner, model.memory, len(data.samples.gallery), sample_family).lines())
            say(*notes, position(run, state.step, data.hparams.steps))

        @cache
        @pinned(commits)
        def get_ready() -> None:
            _require_room(model, sample_family, run)
            say(*class_images.notes(state.step))
            preflight(losses, data, encodings, state.history)
            if sampler := class_images.sampler(model, encodings):
                losses.samplers.append(sampler)
                encodings.add_images(sampler.images())

        if trains:
            get_ready()
        # Only now has the cache taken its share of the free space.
        numbers = sum(parameter.numel() for parameter in model.parameters.values())
        numbers = numbers or planner.estimator.trained_parameters  # A whole model's are empty until it loads.
        sizes = file_sizes(config, data.hparams, family, numbers, len(data.samples.gallery))
        budget = Budget(run.writer, config, sizes, checkpointer.details(), model.parameters)
        if start.is_fork and not state.optimizer.is_sharded:
            checkpointer.save(budget)
    if state.optimizer.is_sharded and checkpointer.agreed(start.is_fork):
        checkpointer.save(budget)
    if trains:
        budget.announce()
    return Parts(
        run,
        processes,
        data,
        planner,
        model,
        encodings,
        losses,
        state,
        checkpointer,
        budget,
        validator,
        launches,
        get_ready,
    )


def position(run: Run, step: int, steps: int) -> str:
    state = "is finished at" if step >= steps else "carries on from" if step else "starts at"
    return f"The run in {run.path} {state} step {step} of {max(steps, step)}."


def _planner(data: TrainingData, family: Family, start: Start, processes: Processes, gpus: int) -> Planner:
    config, hparams = data.config, data.hparams
    plan = family.plan_for(config)
    plan = replace(plan, device=processes.own(plan.device))
    estimator = Estimator(config, hparams, family, plan, data.most_windows, data.most_references, gpus)
    is_real = estimator.parameters(family.denoiser) > REAL_PARAMETERS
    if is_real and not plan.machine.is_gpu and (is_remote(config.model) or is_interactive()):
        _require_cpu_allowed(config)
    before = start.checkpoint.details if start.checkpoint else None
    kept = before.base_weights if before and 0 < before.step < hparams.steps else None
    return Planner(estimator, kept)


def _model(data: TrainingData, planner: Planner) -> Model:
    """With its trained tensors, and as yet without the base weights."""
    config, estimator, memory = data.config, planner.estimator, planner.choose()
    family, plan = estimator.family, estimator.plan
    # Training does not use peft, but a user's next cell may load the export with it.
    ignore_outdated_torchao()
    trainables = make_trainables(family, config, data.hparams, plan.device)
    if tokens := Placeholders(config).tokens:
        trainables += [NewTokens(name, each, tokens, config.seed) for name, each in data.tokenizers.items()]
    return Model(family, config, plan, memory, trainables, data.tokenizers, estimator.training_adapter)


def _restore(
    start: Start, checkpointer: Checkpointer, state: TrainState, model: Model, data: TrainingData
) -> list[str]:
    """Fill the state from the checkpoint, or from `start_from`. Returns notes for the user."""
    config, notes = data.config, [*start.notes, *checkpointer.restore(start)]
    if not start.checkpoint and config.start_from and model.adapters:
        tensors, note = start_from(lora_at(config.start_from), model, config, data.hparams.steps)
        state.load_weights(state.weights() | tensors)
        notes.append(note)
    if model.fp32_blocks and model.plan.can_overflow:
        notes.append(f"These overflowed in fp16, and run in fp32: {some_of(model.fp32_blocks)}.")
    return notes


def _notes(data: TrainingData, model: Model, sample_family: Family) -> Iterator[str]:
    """What the user should know about the settings."""
    config, family, plan = data.config, model.family, model.plan
    yield from map(warning, [*plan.warnings, *learning_rate_warnings(config, data.hparams)])
    yield from dict.fromkeys([*data.notes, *family.source.notes, *sample_family.source.notes])
    yield from outranked_settings(config)
    yield from distillation_notes(model.training_adapter, family)
    unused = {*SCHEDULE_SETTINGS} - {*(model.schedule.settings if data.objective.uses_add_noise else ())}
    given = sorted(config.model_dump(include=unused, exclude_defaults=True))
    if idle := dict.fromkeys([*given, *idle_settings(config)]):
        yield f"These settings have no effect with {family.title} and the other settings: {', '.join(idle)}."
    if model.xformers_fault:
        yield f"xformers {model.xformers_fault}, so PyTorch's own attention is used."


def _require_room(model: Model, sample_family: Family, run: Run) -> None:
    """For all that the run downloads. One with a cache is taken to need no frozen encoder."""
    family, plan = model.family, model.plan
    cached = {encoder.name for encoder in model.frozen_encoders if listed(run.cache)}
    is_half = {name: plan.components[name].is_half for name in family.weighted_components if name not in cached}
    missing = family.source.missing(is_half)
    missing |= sample_family.source.missing({name: is_half[name] for name in (family.denoiser, "vae")})
    require_room(missing | (model.training_adapter.file.missing() if model.training_adapter else {}))


def _require_cpu_allowed(config: Config) -> None:
    """A notebook first does what needs no GPU, so that no minute of one goes to that."""
    if config.allow_cpu:
        return
    cause = f"There is no GPU here, and without one {config.model} takes days to train."
    done = "No weights were downloaded. `python -m nbkit prepare` does all that needs no GPU."
    if is_interactive():
        say(f"There is no GPU here, so this only prepares the run. You can stop it at any time. {how_to_get_a_gpu()}")
        done = prepare(config)
        wait_for_uploads(Run(config.output).path)
    raise Error(
        f"{cause} {done} {how_to_get_a_gpu()} To train on the CPU all the same, set allow_cpu. To look at a run or "
        "export it, use the review notebook, which needs no GPU."
    )
