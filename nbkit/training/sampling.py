"""Drawing the gallery, keeping it in the run folder, and deciding when to."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from nbkit.errors import Error
from nbkit.progress import advance
from nbkit.storage.outbox import Outbox, outbox_of
from nbkit.storage.run_folder import RunFolder
from nbkit.storage.run_settings import shareable
from nbkit.storage.samples import SAMPLES, TRIALS, Sample, read_samples, sample_files, write_sample
from nbkit.training.drawing import Easel, NotFiniteError
from nbkit.training.events import Note, Report
from nbkit.training.gallery import Gallery
from nbkit.training.history import History
from nbkit.training.likeness import Likeness
from nbkit.training.live_model import LiveModel
from nbkit.training.setup import Setup
from nbkit.training.sizes import MOST_INTERVALS

SHARE_OF_TIME = 0.1
STEPS_TIMED = 5
_DRAWING = "Drawing samples"


def stored_gallery(outbox: Outbox, lineage_at: Callable[[int], str]) -> Gallery:
    return Gallery(
        sample for paths in sample_files(outbox, cache(lineage_at)).values() for sample in read_samples(paths)
    )


class Painter:
    def __init__(self, setup: Setup, run: RunFolder, history: History, lineage_at: Callable[[int], str]) -> None:
        self._lineage = lineage_at
        self._likeness: Likeness | None = None
        self._setup, self._recipe, self._prompts = setup, setup.recipe, setup.sample_prompts
        self._outbox, self._read_only, self._history = run.outbox, run.read_only, history
        self._settings, self._scores_likeness = shareable(setup.settings()), setup.config.likeness
        self.first, self.latest = Gallery(), Gallery()
        # Every sample so far, with a tiny image.
        self.measured: list[Sample] = []
        self._step_seconds: deque[float] = deque(maxlen=50)

    def resume(self) -> None:
        files = sample_files(self._outbox, cache(self._lineage))
        self.measured = [sample for paths in files.values() for sample in read_samples(paths, largest=1)]
        if self.measured:
            self.first, self.latest = (Gallery(read_samples(files[self.measured[end].step])) for end in (0, -1))

    def inherit(self, run: Path) -> None:
        """Copy another run's pictures of the steps that this one shares with it."""
        for paths in () if self._read_only else sample_files(outbox_of(run), cache(self._lineage)).values():
            for path in paths:
                with suppress(OSError):
                    self._outbox.send(f"{SAMPLES}/{path.name}", path.read_bytes())

    def time_step(self, seconds: float) -> None:
        self._step_seconds.append(seconds)

    @property
    def seconds_a_step(self) -> float:
        """0 until a step has been timed."""
        return statistics.median(self._step_seconds or [0])

    def due(self) -> bool:
        step, every, total = len(self._history), self._recipe.sample_every, self._recipe.steps
        drawn = {sample.prompt for sample in self.latest if sample.step == step}
        if self._read_only or every == 0 or drawn >= set(self._prompts):
            return False
        if step == 0 or step >= total:
            return True
        if every:
            return step % every == 0
        interval = self._affordable_interval()
        since = step - (self.latest[0].step if self.latest else 0)
        return since >= interval and total - step >= interval

    def _affordable_interval(self) -> float:
        """The steps between galleries that keep them, first and last included, within their share of the time."""
        if len(self._step_seconds) < STEPS_TIMED:
            return math.inf
        total = self._recipe.steps
        budget = total * self.seconds_a_step * SHARE_OF_TIME / (1 - SHARE_OF_TIME)
        cost = sum(sample.seconds for sample in self.latest)
        intervals = min(MOST_INTERVALS, budget // cost - 1) if cost else MOST_INTERVALS
        return total // max(1, intervals)

    def draw(self, model: LiveModel, report: Report) -> Gallery:
        """The gallery of the step that the run is at, with its measures."""
        # Before the clock starts: a download would make galleries look too dear to draw again.
        self._load_likeness(report)
        setup, step, started = self._setup, len(self._history), time.monotonic()
        easel, validation = Easel(model), setup.validation
        loss = model.with_room("sampling", lambda: validation.loss(model))
        samples = []
        for number, prompt in enumerate(self._prompts):
            try:
                sample = self._sample(easel, prompt, setup.config.seed + number, step, number, len(self._prompts))
            except NotFiniteError as error:
                report(Note(f'WARNING: the sample of "{prompt}" at step {step} is left out, because {error}'))
                continue
            likeness = self._likeness.of(sample.image) if self._likeness else None
            seconds = time.monotonic() - started
            measures = {"validation_loss": loss, "held_out": validation.held_out, "validation_set": validation.name}
            samples.append(replace(sample, **measures, likeness=likeness, seconds=seconds))  # type: ignore[arg-type]
            self._keep(samples[-1], SAMPLES)
            started += seconds
        advance(_DRAWING, 100, 100)
        self.latest = Gallery(samples)
        self.first = self.first if self.first and self.first[0].step < step else self.latest
        self.measured = [sample for sample in self.measured if sample.step != step]
        self.measured += [replace(sample, image=sample.image.resize((1, 1))) for sample in samples]
        return self.latest

    def trials(self, model: LiveModel, prompt: str, seed: int, step: int, strengths: Collection[float]) -> Gallery:
        """Pictures that the user asked for, with the weights that the model has. They stay out of the gallery."""
        easel, samples = Easel(model), list[Sample]()
        for number, strength in enumerate(strengths):
            try:
                sample = self._sample(easel, prompt, seed, step, number, len(strengths), strength)
            except NotFiniteError as error:
                raise Error(f"Cannot draw that at strength {strength:g}: {error}") from None
            samples.append(replace(sample, strength=strength))
            self._keep(samples[-1], TRIALS)
        advance(_DRAWING, 100, 100)
        return Gallery(samples)

    def _sample(
        self, easel: Easel, prompt: str, seed: int, step: int, number: int, count: int, strength: float = 1
    ) -> Sample:
        def stepped(share: float) -> None:
            advance(_DRAWING, int(100 * (number + share) / count), 100, "%")

        stepped(0)
        image, recipe = easel.draw(prompt, seed, stepped=stepped, strength=strength), self._recipe
        return Sample(image, prompt, seed, step, recipe.sample_steps, recipe.sample_guidance, settings=self._settings)

    def _load_likeness(self, report: Report) -> None:
        try:
            if self._scores_likeness and not self._likeness:
                self._likeness = Likeness(self._setup.dataset.examples)
        except Error as error:
            self._scores_likeness = False
            report(Note(f"WARNING: likeness is not scored, because {error}"))

    def _keep(self, sample: Sample, folder: str) -> None:
        if not self._read_only:
            write_sample(self._outbox, sample, self._lineage(sample.step), folder)
