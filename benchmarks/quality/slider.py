"""The judge's view of a slider from a small circle to a large one."""

import tempfile
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple

import numpy as np
from PIL import Image

import nbkit
from benchmarks.quality import judge, world
from benchmarks.quality.models import FOLDER, painter_of
from benchmarks.quality.recipes import BATCH_SIZE, RATES, STEPS, Settings
from benchmarks.quality.trials import sheet
from nbkit import events
from nbkit.objectives.slider import Slider

ROWS = 20


class Sweep(NamedTuple):
    # The circles' mean area in cells, at each strength.
    areas: list[float]
    # The shares of the rows in which it grows at each strength, and in which nothing else changes.
    steady: float
    same: float


def sweep(model: str, seed: int, output: Path, changes: Settings) -> Sweep:
    """The prompts name a colour, a place and a background, which the slider's own do not."""
    random, settings = Random(seed), (world.COLOURS, world.PLACES, world.BACKGROUNDS)
    prompts = ["a {} circle at {} on {}".format(*(random.choice([*each]) for each in settings)) for _ in range(ROWS)]
    usual = {"steps": STEPS // 4, "batch_size": BATCH_SIZE, "learning_rate": RATES["nbkit"][model == "flow"]}
    usual |= {"model": FOLDER / model, "resolution": world.SIZE, "sample_every": 0, "sample_steps": 1, "seed": seed}
    with tempfile.TemporaryDirectory() as run, events.redirected(lambda _: None):
        trainer = nbkit.Trainer(
            nbkit.Config(slider=["a small circle", "a large circle"], output=run, **usual | changes)
        )
        trainer.run()
        columns = []
        for strength in Slider.sample_strengths:
            with trainer._state.using(trainer._state.result()), trainer._model.at_strength(strength):
                columns.append(painter_of(str(FOLDER / model)).paint(prompts, trainer._model.denoiser))
    output.mkdir(parents=True, exist_ok=True)
    sheet(columns, ROWS).save(output / f"{model}-slider-{seed}.png")
    rows = [[*map(_area_and_rest, row)] for row in zip(*columns, strict=True)]
    return Sweep(
        areas=[fmean(area for area, _ in column) for column in zip(*rows, strict=True)],
        steady=fmean(all(before[0] < after[0] for before, after in pairwise(row)) for row in rows),
        same=fmean(len({rest for _, rest in row}) == 1 for row in rows),
    )


def _area_and_rest(image: Image.Image) -> tuple[float, judge.Reading]:
    reading = judge.read(image)
    scene = reading.scene
    background = np.array(world.BACKGROUNDS[scene.background])
    contrast = world.COLOURS[scene.colour] - background
    covered = ((np.asarray(image) - background) @ contrast / (contrast @ contrast)).clip(0, 1)
    area = (covered * world.layers("square", 0.0, scene.place, None)[0]).sum() / world.CELL**2
    # A plain shape shows no ink.
    return float(area), replace(reading, scene=replace(scene, form=0.0, ink=""))
