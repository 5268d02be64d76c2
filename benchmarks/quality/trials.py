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
    # How many galleries follow the first. Without any, the last step is judged, and otherwise the suggested one.
    galleries: int = 0
    judges_each_gallery: bool = False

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
    # At strength 1, by step.
    of_galleries: dict[int, Scores]


def run_all(trials: Sequence[Trial], folder: Path, processes: int) -> list[Outcome]:
    """Each leaves its scores and a sheet of pictures in `folder`, and is not run again while those are there."""
    folder.mkdir(parents=True, exist_ok=True)
    missing = {trial.name: (trial, folder) for trial in trials if not (folder / f"{trial.name}.json").exists()}
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        pool.starmap(run, missing.values(), chunksize=1)
    return [outcome_of(trial, folder) for trial in trials]


def outcome_of(trial: Trial, folder: Path) -> Outcome:
    kept = json.loads((folder / f"{trial.name}.json").read_text())
    of_galleries = {int(step): Scores(*scores) for step, scores in kept["of_galleries"].items()}
    return Outcome(trial, kept["step"], kept["strength"], Scores(*kept["scores"]), of_galleries)


def run(trial: Trial, folder: Path) -> None:
    task: Task | DemoTask = (DemoTask if trial.model == demo.NAME else TASKS[trial.task])(trial.subjects, trial.seed)
    model, settings = demo.NAME if trial.model == demo.NAME else str(FOLDER / trial.model), dict(trial.settings)
    of_data = [settings.pop(name, False) for name in ("exact_masks", "names_backgrounds")]
    timesteps = _stratified() if settings.pop("is_stratified", False) else nullcontext()
    with tempfile.TemporaryDirectory() as work, events.redirected(lambda _: None), timesteps:
        given = task.write(Path(work), *of_data) | {"model": model, "output": Path(work, "run"), "seed": trial.seed}
        every = (
            {"sample_every": math.ceil(settings["steps"] / trial.galleries)} if trial.galleries else {"sample_every": 0}
        )
        # DINOv2 knows nothing of pictures that are 8 cells wide.
        sampling = {"sample_steps": STEPS if trial.galleries else 1, "sample_guidance": GUIDANCE, "likeness": False}
        trainer = nbkit.Trainer(nbkit.Config(**given | every | sampling | settings))
        trainer.run()

        def judged(step: int, strength: float = 1) -> tuple[Scores, list[Image.Image]]:
            with trainer._state.using(trainer._result(step).tensors), trainer._model.at_strength(strength):
                images = painter_of(model).paint(task.prompts, trainer._model.denoiser)
            return task.scores([*map(task.read, images)], [*map(task.read, _of_base(model, task.prompts))]), images

        suggested = trainer.gallery.suggested
        step, strength = (suggested.step, suggested.strength) if suggested else (trainer.global_step, 1)
        scores, images = judged(step, strength)
        steps = trainer.gallery.steps[1:] if trial.judges_each_gallery else []
        kept: dict[str, Any] = {"step": step, "strength": strength, "scores": scores}
        kept["of_galleries"] = {each: judged(each)[0] for each in steps}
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
