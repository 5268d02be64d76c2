"""What a run will take of each kind of memory, of Drive and of the network, and why it is run as it is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.config.schema import downloads_likeness
from nbkit.data.vision_models import EMBEDDING_MODEL, is_downloaded
from nbkit.errors import Error
from nbkit.events import warning
from nbkit.families.base import Family
from nbkit.families.opening import open_model, open_sample_model
from nbkit.loading.download import BUFFER_BYTES
from nbkit.memory.estimate import Estimator, state_bytes
from nbkit.memory.planner import Planner
from nbkit.model import MemoryPlan
from nbkit.numerics.precision import TRAINED
from nbkit.objectives import objective_of
from nbkit.runtime import GIB, MARGIN, NAMED, Machine, gpu_count, notebook_shell, this_machine
from nbkit.storage.budget import Sizes
from nbkit.storage.pins import pinned, pins_of
from nbkit.storage.run import run_in
from nbkit.storage.writer import MEMORY_BYTES

# The host memory that Python and its libraries take. The figure with a GPU is an assumption.
_LIBRARIES_WITH_GPU, _LIBRARIES_WITHOUT_GPU = 2.5 * GIB, 0.7 * GIB
# A forecast reads no images, and assumes this many.
USUAL_IMAGES = 20
PNG_BYTES_PER_PIXEL = 2
# The model that scores likeness is downloaded too, and stays on the CPU.
_LIKENESS_BYTES = 90 * 10**6
# The most intervals between galleries, if `sample_every` is left out.
MOST_INTERVALS = 10


@dataclass(frozen=True, repr=False)
class Forecast:
    """All sizes are in bytes."""

    machine: Machine
    encode: float
    train: float
    sample: float
    host: float
    drive: float
    download: float
    # Before a resumed run's first step, if its cache is whole.
    resume_download: float
    choices: list[str]

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        machine, phases = self.machine, {"encode": self.encode, "train": self.train, "sample": self.sample}
        peaks = ", ".join(f"{phase} {size / GIB:.1f}" for phase, size in phases.items())
        limit = f"of {machine.memory / GIB:.2f} less a margin of {MARGIN:.0%}"
        download = f"{self.download / 1e9:.1f} GB, and {self.resume_download / 1e9:.1f} GB to resume in a new runtime"
        rows = {
            "GPU memory" if machine.is_gpu else "Tensors": f"{peaks} GiB, {limit}",
            "Host RAM": f"{self.host / GIB:.1f} GiB, of {machine.host_memory / GIB:.1f}",
            "Run folder": f"{self.drive / 1e9:.1f} GB",
            "Download": download if self.download else "none",
        }
        table = (f"  {name}: {value}" for name, value in rows.items())
        return [f"Forecast for {machine.name}:", *table, *self.choices]


def forecast_for(config: Config, machine_name: str | None = None) -> Forecast:
    """Reads the model's configs and the run's newest checkpoint's header, but neither weights nor images."""
    if machine_name and machine_name.upper() not in NAMED:
        raise Error(f"There is no machine called {machine_name!r}. Choose one of {', '.join(NAMED)}, or leave it out.")
    here = None if machine_name else replace(this_machine(), gpus=gpu_count() if notebook_shell() else 1)
    with pinned(pins_of(config)):
        return _forecast_on(here or NAMED[str(machine_name).upper()], config)


def _forecast_on(machine: Machine, config: Config) -> Forecast:
    family, run = open_model(config, needs_weights=False), run_in(Path(config.output).expanduser())
    plan = family.plan_for(config, machine)
    objective, kept = objective_of(config), None
    if run and run.step and run.config.model == config.model:
        kept = family.kept_defaults(config, run.given, run.settings)
    hparams = objective.hyperparameters(family, epoch=USUAL_IMAGES, gpus=machine.gpus, kept=kept)
    gpus = min(machine.gpus, hparams.batch_size * config.accumulation)
    estimator = Estimator(config, hparams, family, plan, gpus=gpus)
    planner = Planner(estimator, kept=run.base_weights if run and run.step else None)
    prompts = len(config.sample_prompts) or (2 + len(objective.goal.new_settings) if objective.goal else 1)
    samples = prompts * config.samples_per_prompt * len(objective.sample_strengths)
    sample_family = open_sample_model(config, family, needs_weights=False)
    forecast = forecast_of(planner, planner.choose(), samples, sample_family)
    # `forecast_of` leaves these out, because a trainer shows them itself.
    terms = [family.known.terms] if family.known and family.known.terms else []
    return replace(forecast, choices=[*forecast.choices, *terms, *map(warning, plan.warnings)])


def forecast_of(planner: Planner, memory: MemoryPlan, samples: int, sample_family: Family) -> Forecast:
    """`samples` is the number of samples in one gallery, and `sample_family` the model that generates them."""
    estimator = planner.estimator
    family, machine = estimator.family, estimator.plan.machine
    sizes = file_sizes(estimator.config, estimator.hparams, family, estimator.trained_parameters, samples)
    if machine.is_gpu:
        # Weights go through the host one tensor at a time.
        host = _LIBRARIES_WITH_GPU + 2 * max(estimator.largest_tensor(each.name) for each in family.text_encoders)
    else:
        host = _LIBRARIES_WITHOUT_GPU + estimator.peak(memory)
    if estimator.gpus > 1:
        # Each has a process. The notebook's own waits beside them, with a copy of the trained tensors.
        host = estimator.gpus * host + _LIBRARIES_WITH_GPU + sizes.snapshot
    # A checkpoint waits in memory until it is written, and a sharded one is first gathered there.
    host += min(sizes.checkpoint, MEMORY_BYTES) + (sizes.checkpoint - sizes.snapshot if memory.is_sharded else 0)
    is_half = {name: estimator.plan.components[name].is_half for name in family.weighted_components}
    choices = list(_choices(planner, memory))
    for_training = estimator.training_adapter.file.download_bytes() if estimator.training_adapter else 0
    for_sampling = 0
    if sample_family is not family:
        for_sampling = sample_family.source.download_bytes({name: is_half[name] for name in (family.denoiser, "vae")})
        choices.append(f"{sample_family.source.name} generates the samples, in the trained model's place.")
    download = family.source.download_bytes(is_half) + for_training + for_sampling
    for_likeness = (
        _LIKENESS_BYTES if downloads_likeness(estimator.config) and estimator.hparams.sample_every != 0 else 0
    )
    host += (BUFFER_BYTES if download else 0) + for_likeness
    if host > machine.host_memory:
        choices.append(warning("the host's memory may run out, which ends the runtime."))
    on_resume = {name: half for name, half in is_half.items() if name not in ("vae", *estimator.frozen_encoders)}
    return Forecast(
        machine=machine,
        encode=estimator.encoding(memory),
        train=estimator.training(memory),
        sample=estimator.sampling(memory),
        host=host,
        drive=sizes.kept,
        download=download + (0 if is_downloaded(EMBEDDING_MODEL) else for_likeness),
        resume_download=for_training + family.source.download_bytes(on_resume),
        choices=choices,
    )


def file_sizes(
    config: Config, hparams: Hyperparameters, family: Family, trained_parameters: int, samples: int
) -> Sizes:
    snapshot = trained_parameters * TRAINED.itemsize
    export = family.parameter_count() * TRAINED.itemsize if config.is_full_fine_tune else snapshot
    if hparams.sample_every is None:
        galleries = 1 + min(MOST_INTERVALS, hparams.steps)
    else:
        galleries = 1 + math.ceil(hparams.steps / hparams.sample_every) if hparams.sample_every else 0
    sample_bytes = galleries * samples * hparams.resolution**2 * PNG_BYTES_PER_PIXEL
    return Sizes(state_bytes(config, trained_parameters), snapshot, export, sample_bytes, galleries)


def _choices(planner: Planner, memory: MemoryPlan) -> Iterator[str]:
    estimator = planner.estimator
    config, blocks = estimator.config, estimator.blocks(memory.micro_batch_size)

    def needs(**changes: Any) -> str:
        return f"{estimator.peak(replace(memory, **changes)) / GIB:.1f} GiB"

    count = len(blocks) if memory.checkpointed is None else len(memory.checkpointed)
    if config.gradient_checkpointing is not None:
        yield f"{'All' if count else 'No'} blocks use activation checkpointing, as gradient_checkpointing says."
    elif count:
        without = needs(checkpointed=frozenset())
        yield f"{count} of {len(blocks)} blocks use activation checkpointing: without it, the run would take {without}."
    else:
        yield "No block needs activation checkpointing, because every activation fits."
    if memory.micro_batch_size < (batch := estimator.batch_size):
        size = memory.micro_batch_size
        yield f"A batch of {batch} is split into micro-batches of {size}, which learn the same in less memory."
    if config.base_weights == "auto" and memory.base_weights != "full":
        why = memory.reason
        if place := planner.storages.index(memory.base_weights):
            larger = planner.storages[place - 1]
            why = f"{larger} weights would take {needs(base_weights=larger, checkpointed=None, is_tiled=True)}"
        yield f"Frozen weights are stored in {memory.base_weights}: {why}."
    if memory.is_sharded:
        yield f"Each of the {estimator.gpus} GPUs holds its share of the optimizer's state: all of it would not fit."
    if memory.is_tiled:
        yield f"Samples are decoded in tiles: whole, they would take {needs(is_tiled=False)}."
    for name in sorted(memory.streamed):
        yield f"The {name} is read a block at a time: whole, it would take {estimator.weights(name) / GIB:.1f} GiB."
    if estimator.peak(memory) > estimator.plan.machine.room:
        yield warning("this fits with no margin, and may run out of memory.")
