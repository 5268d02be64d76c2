"""Drawing the gallery, keeping it in the run folder, and deciding when to."""

import math
import statistics
import time
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path

from nbkit.storage.outbox import outbox_of
from nbkit.storage.run_folder import RunFolder
from nbkit.storage.samples import SAMPLES, Sample, read_samples, sample_files, write_sample
from nbkit.training.drawing import Easel, NotFiniteError
from nbkit.training.events import Note, Report, tracked
from nbkit.training.gallery import Gallery
from nbkit.training.history import History
from nbkit.training.live_model import LiveModel
from nbkit.training.setup import Setup

SHARE_OF_TIME = 0.1
MOST_INTERVALS = 10
STEPS_TIMED = 5


class Painter:
    def __init__(self, setup: Setup, run: RunFolder, history: History) -> None:
        self._setup, self._recipe, self._prompts = setup, setup.recipe, setup.sample_prompts
        self._outbox, self._read_only, self._history = run.outbox, run.read_only, history
        self._latest = Gallery()
        self._step_seconds: deque[float] = deque(maxlen=50)

    def stored(self) -> Gallery:
        files = sample_files(self._outbox, cache(self._lineage))
        return Gallery(sample for paths in files.values() for sample in read_samples(paths))

    def resume(self) -> None:
        galleries = map(read_samples, reversed(sample_files(self._outbox, cache(self._lineage)).values()))
        self._latest = Gallery(next(filter(None, galleries), ()))

    def inherit(self, run: Path) -> None:
        """Copy another run's pictures of the steps that this one shares with it."""
        for paths in () if self._read_only else sample_files(outbox_of(run), cache(self._lineage)).values():
            for path in paths:
                with suppress(OSError):
                    self._outbox.send(f"{SAMPLES}/{path.name}", path.read_bytes())

    def _lineage(self, step: int) -> str:
        return self._history.lineage(self._setup.family.identity, step)

    def time_step(self, seconds: float) -> None:
        self._step_seconds.append(seconds)

    @property
    def seconds_a_step(self) -> float:
        return statistics.median(self._step_seconds)

    def due(self) -> bool:
        step, every, total = len(self._history), self._recipe.sample_every, self._recipe.steps
        drawn = {sample.prompt for sample in self._latest if sample.step == step}
        if self._read_only or every == 0 or drawn >= set(self._prompts):
            return False
        if step == 0 or step >= total:
            return True
        if every:
            return step % every == 0
        interval = self._affordable_interval()
        since = step - (self._latest[0].step if self._latest else 0)
        return since >= interval and total - step >= interval

    def _affordable_interval(self) -> float:
        """The steps between galleries that keep them, first and last included, within their share of the time."""
        if len(self._step_seconds) < STEPS_TIMED:
            return math.inf
        total = self._recipe.steps
        budget = total * self.seconds_a_step * SHARE_OF_TIME / (1 - SHARE_OF_TIME)
        cost = sum(sample.seconds for sample in self._latest)
        intervals = min(MOST_INTERVALS, budget // cost - 1) if cost else MOST_INTERVALS
        return total // max(1, intervals)

    def draw(self, model: LiveModel, report: Report) -> Gallery:
        recipe, step, started = self._recipe, len(self._history), time.monotonic()
        easel, lineage = Easel(model), self._lineage(step)
        samples = []
        for seed, prompt in enumerate(tracked("Drawing samples", self._prompts, report), self._setup.config.seed):
            try:
                image = easel.draw(prompt, seed)
            except NotFiniteError as error:
                report(Note(f'WARNING: the sample of "{prompt}" at step {step} is left out, because {error}'))
                continue
            seconds = time.monotonic() - started
            samples.append(Sample(image, prompt, seed, step, recipe.sample_steps, recipe.sample_guidance, seconds))
            if not self._read_only:
                write_sample(self._outbox, samples[-1], lineage)
            started += seconds
        self._latest = Gallery(samples)
        return self._latest
