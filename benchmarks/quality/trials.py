"""One run of the real trainer on one task, and the judge's verdict on it."""

import json
import math
import multiprocessing
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from PIL import Image

import nbkit
from benchmarks.quality.demo import DemoTask
from benchmarks.quality.models import FOLDER, GUIDANCE, STEPS, painter_of
from benchmarks.quality.recipes import BATCH_SIZE, Settings
from benchmarks.quality.tasks import TASKS, Scores, Task
from nbkit import demo, events
from nbkit.data.sampler import Sampler, TrainingItem
from nbkit.seeds import digest
from nbkit.training.validation import Validator

COLUMNS = 16


@dataclass(frozen=True)
class Trial:
    label: str
    # "unet", "flow" or "demo".
    model: str
    task: str
    subjects: str
    seed: int
    settings: Settings = field(hash=False)
    # Whether the suggested step and strength are judged, beside each step that was measured, or only the last step.
    takes_suggestion: bool = False

    def with_changes(self, settings: Settings | None = None, **changes: Any) -> "Trial":
        return replace(self, settings=self.settings | (settings or {}), **changes)

    @property
    def name(self) -> str:
        return f"{self.model}-{self.task}-{self.seed}-{digest(asdict(replace(self, label='')))[:8]}"


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    step: int
    strength: float
    scores: Scores
    # At strength 1.
    by_step: dict[int, Scores]


def run_all(trials: Sequence[Trial], folder: Path, processes: int) -> list[Outcome]:
    """Each leaves its scores and a sheet of pictures in `folder`, and is not run again while those are there."""
    folder.mkdir(parents=True, exist_ok=True)
    missing = {trial.name: (trial, folder) for trial in trials if not (folder / f"{trial.name}.json").exists()}
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        pool.starmap(run, missing.values(), chunksize=1)
    return [outcome_of(trial, folder) for trial in trials]


def outcome_of(trial: Trial, folder: Path) -> Outcome:
    kept = json.loads((folder / f"{trial.name}.json").read_text())
    by_step = {int(step): Scores(*scores) for step, scores in kept["by_step"].items()}
    return Outcome(trial, kept["step"], kept["strength"], Scores(*kept["scores"]), by_step)


def run(trial: Trial, folder: Path) -> None:
    task: Task | DemoTask = (DemoTask if trial.model == demo.NAME else TASKS[trial.task])(trial.subjects, trial.seed)
    model, settings = demo.NAME if trial.model == demo.NAME else str(FOLDER / trial.model), dict(trial.settings)
    of_data = [settings.pop(name, False) for name in ("exact_masks", "names_backgrounds")]
    timesteps = _stratified() if settings.pop("is_stratified", False) else nullcontext()
    every = None if trial.takes_suggestion else 0
    # As on a real model, pictures take too long for any gallery between the first and the last.
    slow_galleries = patch.object(Validator, "_gallery_interval", lambda _: math.inf)
    with tempfile.TemporaryDirectory() as work, events.redirected(lambda _: None), timesteps, slow_galleries:
        given = task.write(Path(work), *of_data) | {"model": model, "output": Path(work, "run"), "seed": trial.seed}
        # DINOv2 knows nothing of pictures that are 8 cells wide.
        sampling = {"sample_steps": STEPS, "sample_guidance": GUIDANCE, "likeness": False}
        trainer = nbkit.Trainer(nbkit.Config(**given | settings, **sampling, sample_every=every))
        trainer.run()

        @cache
        def judged(step: int, strength: float) -> tuple[Scores, list[Image.Image]]:
            with trainer._state.using(trainer._result(step).tensors), trainer._model.at_strength(strength):
                images = painter_of(model).paint(task.prompts, trainer._model.denoiser)
            return task.scores([*map(task.read, images)], [*map(task.read, _of_base(model, task.prompts))]), images

        gallery = trainer.gallery
        step, strength = (best.step, best.strength) if (best := gallery.suggested) else (trainer.global_step, 1)
        by_step = {each: judged(each, 1)[0] for each in sorted({each.step for each in gallery.measured} - {0})}
        scores, images = judged(step, strength)
        kept = {"step": step, "strength": strength, "scores": scores, "by_step": by_step}
    sheet([task.pictures[:COLUMNS], images]).save(folder / f"{trial.name}.png")
    (folder / f"{trial.name}.json").write_text(json.dumps(kept))


@cache
def _of_base(model: str, prompts: tuple[str, ...]) -> list[Image.Image]:
    return painter_of(model).paint(prompts)


@contextmanager
def _stratified() -> Iterator[None]:
    """Each sample of a step gets its own range of timesteps."""
    item = Sampler._item

    def with_quantile(sampler: Sampler, number: int) -> TrainingItem:
        quantile = (number % BATCH_SIZE + sampler._random("timestep", number).random()) / BATCH_SIZE
        return replace(item(sampler, number), quantile=quantile)

    with patch.object(Sampler, "_item", with_quantile):
        yield


def sheet(groups: Sequence[Sequence[Image.Image]], columns: int = COLUMNS, side: int = 64) -> Image.Image:
    """Each group starts a row."""
    rows = [group[first : first + columns] for group in groups for first in range(0, len(group), columns)]
    page = Image.new("RGB", (columns * (side + 2), len(rows) * (side + 2)), "grey")
    for top, row in enumerate(rows):
        for left, image in enumerate(row):
            page.paste(image.resize((side, side), Image.Resampling.NEAREST), (left * (side + 2), top * (side + 2)))
    return page
