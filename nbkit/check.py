"""`python -m nbkit check`: the real trainer on this machine's device, with tiny models that are made on the spot."""

import gc
import math
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import nbkit
from nbkit import demo, events
from nbkit.config import Config
from nbkit.config.privacy import without_tokens
from nbkit.demo import tiny_models
from nbkit.demo.pictures import SUBJECT_PROMPT
from nbkit.errors import Error
from nbkit.families.sublayers import head_norm, layer_norm, swiglu
from nbkit.memory.forecast import forecast_for
from nbkit.memory.trace import AllocationTracker
from nbkit.model import unload_models
from nbkit.numerics import compiling
from nbkit.numerics.passes import run_pass
from nbkit.numerics.precision import dtype_name, make_plan
from nbkit.runtime import GIB, MARGIN, require_supported_gpu, this_machine
from nbkit.storage.run import Run
from nbkit.storage.settings import shareable
from nbkit.trainer import Trainer
from nbkit.training.suggestion import SIGNALS, curve_of, suggest, validation_losses, verdict, why_no_suggestion

COLUMNS = ("Model", "Weights", "Training", "Gradients", "Resume", "Export", "Peak (forecast)")
LIBRARIES = ("nbkit", "torch", "diffusers", "transformers", "peft", "accelerate", "bitsandbytes", "huggingface_hub")
TINY_RUN = {"steps": 4, "rank": 4, "learning_rate": 0.05, "held_out": 0, "sample_every": 0, "sample_steps": 2}
# On a GPU the activations must outweigh the kernels' workspaces, which no forecast counts.
GPU_SIZE, CPU_SIZE = {"resolution": 256, "batch_size": 8}, {"resolution": 64, "batch_size": 2}
WORKSPACE_BYTES = 32 * 2**20
# The relative error that is allowed, by how the weights are stored. A broken kernel or export gives about 1 or more,
# and NF4's rounding alone up to 0.25. These were set on a CPU and a simulated T4.
TOLERANCES = {"full": 0.15, "fp8": 0.3, "nf4": 0.6}
# Some of CUDA's kernels are not deterministic.
RESUME_TOLERANCE = 0.1
TIMED_STEPS = 5
PASS_WIDTH = 3072
RECIPE = ("model", "goal", "adapter", "rank", "steps", "batch_size", "learning_rate", "preservation", "held_out")

# What a cell of the table says, and whether that is good enough.
Cell = tuple[str, bool]
SKIPPED: Cell = ("-", True)


@dataclass
class Row:
    model: str
    weights: str
    cells: list[Cell] = field(default_factory=list)
    error: str | None = None

    @property
    def passed(self) -> bool:
        return not self.error and all(passed for _, passed in self.cells)


def check(model: str | None) -> bool:
    """Prints the table, and progress to stderr. Returns whether something ran and all of it passed."""
    require_supported_gpu()
    started, rows = time.monotonic(), []
    # Trainers collect garbage often. This spares them a walk through every imported module.
    gc.freeze()
    with tempfile.TemporaryDirectory() as name, redirect_stdout(sys.stderr):
        folder = Path(name)
        real = None if model is None else Config(model=model, data=demo.NAME, output=folder / "real", allow_cpu=True)
        if real:
            forecast_for(real)  # a mistyped name is refused before the wait
        for family in filter(tiny_models.is_installed, tiny_models.names()):
            tiny = TinyModel(family, folder / family)
            with events.redirected(lambda _: None):
                rows += [_filled(Row(f"tiny {family}", weights), tiny.cells(weights)) for weights in TOLERANCES]
        _try_passes()
        if real:
            rows.append(_filled(row := Row(real.model, "auto"), _real_cells(real, row)))
    print(without_tokens(_report(rows, time.monotonic() - started)))
    return bool(rows) and all(row.passed for row in rows)


def _filled(row: Row, cells: Iterator[Cell]) -> Row:
    try:
        for cell in cells:
            row.cells.append(cell)
    except Exception as error:  # Whatever a library raises here is the finding.
        row.error = f"{type(error).__name__}: {error}"
    print(without_tokens(f"{row.model}, {row.weights}: {'ok' if row.passed else 'FAILED'}"), flush=True)
    return row


class TinyModel:
    def __init__(self, family: str, folder: Path) -> None:
        self._family, self._folder = family, folder
        self._fp32_gradients: torch.Tensor | None = None

    def cells(self, weights: str) -> Iterator[Cell]:
        """One cell for each column after the second."""
        if self._fp32_gradients is None:
            tiny_models.build(self._family, self._folder / "model")
            self._fp32_gradients = _gradients(Trainer(self._config("fp32", precision="fp32")))
        config, tolerance = self._config(weights, base_weights=weights), TOLERANCES[weights]
        others = _bytes_of_others()
        trainer = Trainer(config)
        gradients = _gradients(trainer)
        trainer.save()
        saved = _flat(trainer.weights())
        losses = [trainer.step().loss]
        peak = peak_of_tensors(lambda: losses.append(trainer.step().loss)) - others
        losses.append(trainer.step().loss)
        update = _flat(trainer.weights()) - saved
        yield f"loss {losses[-1]:.3f}", all(map(math.isfinite, losses)) and bool(update.any())

        is_the_reference = trainer.plan.compute == torch.float32 and weights == "full"
        yield SKIPPED if is_the_reference else _compared(gradients, self._fp32_gradients, tolerance)

        resumed = Trainer(config)
        if resumed.global_step != 1:
            raise Error(f"A run that was saved at step 1 resumed at step {resumed.global_step}.")
        while not resumed.finished:
            resumed.step()
        yield _compared(_flat(resumed.weights()) - saved, update, RESUME_TOLERANCE if this_machine().is_gpu else 0)
        yield _compared(*_effects_of_the_adapter(resumed), tolerance)
        yield _against_forecast(peak, trainer)

    def _config(self, name: str, **changes: Any) -> Config:
        settings = TINY_RUN | (GPU_SIZE if this_machine().is_gpu else CPU_SIZE) | changes
        return Config(model=self._folder / "model", data=demo.NAME, output=self._folder / name, **settings)


def _real_cells(config: Config, row: Row) -> Iterator[Cell]:
    others = _bytes_of_others()
    trainer = Trainer(config)
    # The first step also loads kernels and makes the optimizer's state.
    losses, seconds = [trainer.step().loss], []
    for _ in range(TIMED_STEPS):
        started = time.perf_counter()
        losses.append(trainer.step().loss)
        seconds.append(time.perf_counter() - started)
    peak = peak_of_tensors(trainer.step) - others
    row.weights, hparams = trainer._model.memory.base_weights, trainer._planner.estimator.hparams
    speed = f"{statistics.median(seconds):.2f} s a step of {hparams.batch_size} at {hparams.resolution} px"
    yield speed, all(map(math.isfinite, losses))
    yield from [SKIPPED] * 3
    yield _against_forecast(peak, trainer)


def _try_passes() -> None:
    """Tiny models are too narrow to be compiled. These are three of a real one's passes, in both directions."""
    device = "cuda" if this_machine().is_gpu else "cpu"
    states = torch.ones(1, 2, PASS_WIDTH, device=device, requires_grad=True)
    row, gain, turns, bound = (torch.ones(shape, device=device) for shape in ((1, 1, PASS_WIDTH), 128, (1, 2, 128), ()))
    passes = (layer_norm, 1e-6, row, row), (head_norm, 1e-6, gain, turns, turns, False, 1), (swiglu, states)
    for function, *inputs in passes:
        run_pass(function, states, *inputs, dtype=torch.float16, bound=bound).scaled.values.sum().backward()


def _flat(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def _gradients(trainer: Trainer) -> torch.Tensor:
    """Makes a step, and returns what its optimizer was given."""
    given: list[torch.Tensor] = []

    def keep(optimizer: torch.optim.Optimizer, *_: object) -> None:
        gradients = (item.grad for item in optimizer.param_groups[0]["params"] if item.grad is not None)
        given.extend(each.flatten().to("cpu", copy=True) for each in gradients)

    with register_optimizer_step_pre_hook(keep):
        trainer.step()
    if not given:
        raise Error("The first step was not finite.")
    return torch.cat(given)


def _effects_of_the_adapter(trainer: Trainer) -> tuple[torch.Tensor, torch.Tensor]:
    """The adapter's change to a picture's pixels: as an export in the stock pipeline, and in the gallery."""
    without, sample = sorted(trainer.draw(SUBJECT_PROMPT, strengths=[0, 1]), key=lambda sample: sample.strength)
    pipeline = nbkit.load_pipeline(trainer.config.model, trainer.export())
    pipeline.set_progress_bar_config(disable=True)

    def generate() -> Any:
        return trainer._model.family.generate(
            pipeline,
            lambda *_: None,
            prompt=sample.prompt,
            **({"negative_prompt": sample.negative_prompt} if sample.negative_prompt else {}),
            width=sample.image.width,
            height=sample.image.height,
            num_inference_steps=sample.sample_steps,
            guidance_scale=sample.sample_guidance,
            generator=torch.Generator().manual_seed(sample.seed),
        )

    pictures = [generate()]
    pipeline.disable_lora()
    pictures += [generate(), sample.image, without.image]
    pixels = torch.from_numpy(np.stack(pictures)).float()
    return pixels[0] - pixels[1], pixels[2] - pixels[3]


def _compared(values: torch.Tensor, reference: torch.Tensor, tolerance: float) -> Cell:
    # A reference of zeros gives NaN, which fails.
    error = ((values - reference).norm() / reference.norm()).item()
    return "exact" if error == 0 else f"off by {error:.1%}", error <= tolerance


def _against_forecast(peak: int, trainer: Trainer) -> Cell:
    forecast = trainer._planner.estimator.training(trainer._model.memory)
    # The forecast leaves out the cache, which is on the host.
    peak -= 0 if this_machine().is_gpu else trainer._encodings.bytes_in_memory
    allowed = MARGIN * peak + (WORKSPACE_BYTES if this_machine().is_gpu else 0)
    return f"{peak / 2**20:.1f} MiB ({forecast / peak - 1:+.0%})", abs(forecast - peak) <= allowed


def _bytes_of_others() -> int:
    """What stays allocated when no trainer has a model."""
    unload_models()
    return peak_of_tensors(lambda: None)


def peak_of_tensors(action: Callable[[], object]) -> int:
    """The peak bytes of all tensors during `action`, earlier ones included. On the GPU if there is one."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        action()
        return torch.cuda.max_memory_allocated()
    # Not other subclasses: what bitsandbytes compiles for a CPU leaves fake tensors behind.
    plain = (torch.Tensor, torch.nn.Parameter)
    tensors = (item for item in gc.get_objects() if type(item) in plain and not item.is_meta)
    before = sum({item.untyped_storage().data_ptr(): item.untyped_storage().nbytes() for item in tensors}.values())
    with AllocationTracker() as tracker:
        action()
    return before + int(tracker.timeline().max())


def _report(rows: list[Row], seconds: float) -> str:
    errors: dict[str, list[str]] = {}
    for row in rows:
        if row.error:
            errors.setdefault(row.error, []).append(f"{row.model} ({row.weights})")
    lacking = ", ".join(family for family in tiny_models.names() if not tiny_models.is_installed(family))
    failed = sum(not row.passed for row in rows)
    outcome = f"FAILED: {failed} of {len(rows)} rows" if failed else f"All {len(rows)} rows held"
    return "\n\n".join(
        [
            _machine_and_versions(),
            _table([COLUMNS, *map(_texts, rows)]),
            " ".join([compiling.gain(), *compiling.faults()]),
            *(f"{', '.join(names)}: {error}" for error, names in errors.items()),
            *([f"Left out, because this release of diffusers lacks them: {lacking}."] if lacking else []),
            f"{outcome if rows else 'FAILED: nothing ran'}, in {seconds:.0f} s.",
        ]
    )


def signals_of(run: Run) -> str:
    """What a run's galleries measured. It names no prompt, image or path, so it can be passed on."""
    details, branch = run.latest()
    measured, kept = run.measures(branch.history, largest=1), run.kept_steps(branch)
    if not measured:
        raise Error(f"{run.path} has no samples, so nothing was measured. Leave sample_every out, and train on.")
    curves = {"validation loss": validation_losses(measured)} | {name: curve_of(measured, name) for name in SIGNALS}
    rows = [
        (str(step), *(f"{curve[step]:.4f}" if step in curve else "-" for curve in curves.values()))
        for step in sorted({each.step for each in measured})
    ]
    settings = shareable(details.settings)
    recipe = ", ".join(f"{name} {settings[name]}" for name in RECIPE if settings[name] is not None)
    parts = [f"A run on {len(details.data)} images, with {recipe}.", _table([("step", *curves), *rows])]
    if (suggested := suggest(measured, kept)) and suggested.is_measured:
        parts.append(f"Suggested: step {suggested.step}, at a strength of {suggested.strength:g}. {suggested.reason}")
    else:
        parts.append(why_no_suggestion(measured, kept))
    return "\n\n".join(filter(None, [*parts, verdict(measured, details.step >= settings["steps"], kept)]))


def _table(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], tuple("-" * width for width in widths), *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, texts, widths)) + " |" for texts in ruled)


def _texts(row: Row) -> tuple[str, ...]:
    texts = [row.model.replace("|", r"\|"), row.weights]
    texts += [text if passed else f"FAILED: {text}" for text, passed in row.cells]
    if row.error:
        texts.append("FAILED: see below")
    return *texts, *["not run"] * (len(COLUMNS) - len(texts))


def _machine_and_versions() -> str:
    machine, versions = this_machine(), {"Python": platform.python_version(), "CUDA": torch.version.cuda or "none"}
    for name in LIBRARIES:
        versions[name] = "not installed"
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    versions["torch"] = torch.__version__  # It also names the build.
    precision = dtype_name(make_plan("auto", "denoiser", ()).compute)
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"nbkit check on {machine.name} ({machine.memory / GIB:.2f} GiB), in {precision}.\n{listed}"
