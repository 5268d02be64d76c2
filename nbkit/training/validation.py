"""When a run is measured and when it gets a gallery, and making those."""

import math
import statistics
import time
from collections import deque
from collections.abc import Collection
from dataclasses import asdict, replace
from operator import attrgetter
from typing import Any

from nbkit.config.schema import downloads_likeness
from nbkit.data.vision_models import EMBEDDING_MODEL, is_downloaded, is_on_offer
from nbkit.errors import Error
from nbkit.events import advance, say, warning
from nbkit.memory.forecast import MOST_INTERVALS
from nbkit.model import Model
from nbkit.storage.checksummed import Tensors
from nbkit.storage.run import Branch, Run
from nbkit.storage.samples import TRIALS, Measures, Sample, read_samples
from nbkit.storage.settings import shareable
from nbkit.training.data import TrainingData
from nbkit.training.encodings import Encodings
from nbkit.training.likeness import Likeness, Nearness
from nbkit.training.losses import Losses
from nbkit.training.sample_requests import SampleRequest
from nbkit.training.sampling import NotFiniteError, SampleGenerator
from nbkit.training.signals import Signals
from nbkit.training.state import TrainState
from nbkit.training.suggestion import suggest, verdict

# The share of a run's time for galleries and measures, if `sample_every` is left out, and the most of it for measures.
SHARE_OF_TIME, SHARE_FOR_MEASURES = 0.1, 0.05
# Training on one sample takes about as long as this many forward passes.
PASSES_A_SAMPLE = 2.5
# After this many steps their speed counts as known.
STEPS_TIMED = 5
_TASK = "Generating samples"


class Validator:
    def __init__(
        self, data: TrainingData, run: Run, state: TrainState, losses: Losses, encodings: Encodings, sample_model: Model
    ) -> None:
        """`sample_model` generates the samples. It is the one that trains, or its distilled sibling."""
        self._data, self._run, self._state, self._history = data, run, state, state.history
        self._losses, self._encodings, self.sample_model = losses, encodings, sample_model
        self._settings = shareable(data.settings())
        self._likeness: Likeness | None = None
        self._scores_likeness = downloads_likeness(data.config) and data.objective.needs_images
        self._nearness = Nearness(data.dataset.examples)
        self.first: list[Sample] = []
        self.latest: list[Sample] = []
        self.step_seconds: deque[float] = deque(maxlen=50)
        # What it takes to get the trained model back, after another has generated the samples.
        self._reload_seconds = 0.0
        # The step of the last gallery that gave no sample, and the seconds that it took. It counts as a gallery.
        self.failed = (0, 0.0)
        # Every sample so far, with a tiny image, and the measures of the steps without any.
        self.measured = run.measures(state.history, largest=1) if state.history else []
        if sampled := [each.step for each in self.measured if isinstance(each, Sample)]:
            files = run.sample_files(state.history)
            self.first, self.latest = (read_samples(files.get(sampled[end], [])) for end in (0, -1))
        self._signals = Signals(data, losses, {each.validation_set for each in self.measured})
        # By whether the run is finished. A status follows every step, and they change only with `measured`.
        self._verdicts: dict[bool, str | None] = {}

    @property
    def verdict(self) -> str | None:
        is_finished = len(self._history) >= self._data.hparams.steps and not self.gallery_is_due()
        if is_finished not in self._verdicts:
            self._verdicts[is_finished] = verdict(self.measured, is_finished)
        return self._verdicts[is_finished]

    @property
    def without_pictures(self) -> dict[int, Measures]:
        return {each.step: each for each in self.measured if not isinstance(each, Sample)}

    @property
    def seconds_a_step(self) -> float:
        """0 until a step has been timed."""
        return statistics.median(self.step_seconds or [0])

    def gallery_is_due(self) -> bool:
        step, every, total = len(self._history), self._data.hparams.sample_every, self._data.hparams.steps
        sampled = {sample.prompt for sample in self.latest if sample.step == step}
        wanted = {request.prompt for request in self._data.samples.gallery}
        if not self._data.config.sample_prompts and self.first and self.first[0].step < step:
            # A finished run does not load its model for a default prompt that it never had.
            wanted = wanted & {sample.prompt for sample in self.first} or wanted
        if self._run.read_only or every == 0 or sampled >= wanted:
            return False
        if step == 0 or step >= total:
            return True
        return step % every == 0 if every else step >= self._next_gallery()

    def measuring_is_due(self) -> bool:
        """Pictures of a real model take so long that few steps have them, and a step must be measured to be chosen."""
        if self._run.read_only or self._data.hparams.sample_every is not None or not self._data.validation:
            return False
        step, interval = len(self._history), self._data.hparams.steps // self._measuring_intervals()
        last = max(self.measured[-1].step if self.measured else 0, self.failed[0])
        return last + interval <= step <= self._next_gallery() - interval

    def suggested_without_pictures(self, branch: Branch) -> int | None:
        """The suggested step of a finished run, if it needs a gallery for the user to see it."""
        step, hparams = len(self._history), self._data.hparams
        if step < hparams.steps or hparams.sample_every == 0 or self._run.read_only or not self.without_pictures:
            return None
        suggested = suggest(self.measured, [*self._run.kept_steps(branch), step])
        return suggested.step if suggested and suggested.step in self.without_pictures else None

    def _next_gallery(self) -> float:
        total, interval = self._data.hparams.steps, self._gallery_interval()
        step = max(len(self._history), max(self.latest[0].step if self.latest else 0, self.failed[0]) + interval)
        return step if step + interval <= total else total

    @property
    def _steps_to_measure(self) -> float:
        """What measuring once costs."""
        return self._signals.passes / (PASSES_A_SAMPLE * self._data.sampler.samples_per_step)

    def _measuring_intervals(self) -> int:
        affordable = self._data.hparams.steps * SHARE_FOR_MEASURES // max(1, self._steps_to_measure)
        return int(min(MOST_INTERVALS, max(1, affordable)))

    def _gallery_interval(self) -> float:
        """The steps between galleries that keep them, first and last included, within their share of the time."""
        if len(self.step_seconds) < STEPS_TIMED:
            return math.inf
        total, for_measures = self._data.hparams.steps, (self._measuring_intervals() - 1) * self._steps_to_measure
        budget = (total * SHARE_OF_TIME / (1 - SHARE_OF_TIME) - for_measures) * self.seconds_a_step
        cost = max(sum(sample.seconds for sample in self.latest) + self._reload_seconds, self.failed[1])
        intervals = min(MOST_INTERVALS, budget // cost - 1) if cost else MOST_INTERVALS
        return max(1, total // max(1, intervals))

    def measure(self) -> None:
        """Measure the step that the run is at, and keep that in the run folder."""
        self._encodings.load(self._losses.model)
        with self._state.using(self._state.result()):
            measures = self._measures()
        self._run.write_measures(measures, self._history)
        self._record(measures.step, [measures])

    def validate(self) -> list[Sample]:
        """Make the gallery of the step that the run is at, and keep it in the run folder."""
        model = self._losses.model
        self._encodings.load(model)
        with self._state.using(self._state.result()):
            self.latest = samples = self._gallery()
        if not self.first or self.first[0].step >= len(self._history):
            self.first = samples
        if not model.is_loaded and len(self._history) < self._data.hparams.steps:
            started = time.monotonic()
            self._encodings.load(model)
            self._reload_seconds = time.monotonic() - started
        return samples

    def add_pictures(self, step: int, weights: Tensors) -> None:
        """Make the gallery of an earlier step, which was measured without one."""
        self._encodings.load(self.sample_model)
        with self._state.using(weights):
            self._gallery(self.without_pictures[step])

    def _measures(self) -> Measures:
        step = len(self._history)
        return self._encodings.planner.retry_on_oom(self._losses.model, "sampling", lambda: self._signals.measure(step))

    def _record(self, step: int, measures: list[Measures]) -> None:
        self.measured = sorted([each for each in self.measured if each.step != step] + measures, key=attrgetter("step"))
        self._verdicts.clear()

    def _resemblance(self, sample: Sample) -> dict[str, Any]:
        if self._data.lacks_trigger(sample.prompt):
            return {}
        is_of_subject = self._data.objective.learns_subject and not sample.reference
        return {
            "likeness": self._likeness.of(sample.image) if self._likeness else None,
            "nearness": self._nearness.nearest(sample.image)[1] if is_of_subject else None,
        }

    def _gallery(self, measures: Measures | None = None) -> list[Sample]:
        # Before the clock starts: a download would make galleries look too slow to repeat.
        self._load_likeness()
        requests, samples, started = self._data.samples.gallery, [], time.monotonic()
        measures = measures or self._measures()
        step, generator = measures.step, SampleGenerator(self.sample_model, self._data, self._encodings)
        for number, request in enumerate(requests):
            try:
                sample = self._sample(generator, request, step, (number, len(requests)))
            except NotFiniteError as error:
                say(warning(f'the sample of "{request.prompt}" at step {step} is left out, because {error}'))
                continue
            sample = replace(sample, **asdict(measures) | self._resemblance(sample), seconds=time.monotonic() - started)
            started += sample.seconds
            samples.append(sample)
            self._run.write_sample(sample, self._history)
        advance(_TASK, 100, 100)
        if samples:
            self._record(step, [replace(sample, image=sample.image.resize((1, 1))) for sample in samples])
        return samples

    def trials(
        self, request: SampleRequest, strengths: Collection[float], earlier: tuple[int, Tensors] | None
    ) -> list[Sample]:
        """Pictures that the user asked for, of now or of an earlier step and its weights. They are no gallery's."""
        model, prompter, samples = self.sample_model, self._data.prompter, []
        say(*request.notes, *prompter.truncation_notes({}, [request.prompt]))
        self._encodings.load(model, *self._data.sample_prompts(request.prompt, request.options))
        step, tensors = earlier or (len(self._history), self._state.result())
        generator = SampleGenerator(model, self._data, self._encodings)
        with self._state.using(tensors):
            for number, strength in enumerate(strengths):
                try:
                    sample = self._sample(
                        generator, replace(request, strength=strength), step, (number, len(strengths))
                    )
                except NotFiniteError as error:
                    raise Error(f"Cannot generate that at strength {strength:g}: {error}") from None
                samples.append(sample)
                self._run.write_sample(samples[-1], self._history, TRIALS)
        advance(_TASK, 100, 100)
        return samples

    def _sample(
        self, generator: SampleGenerator, request: SampleRequest, step: int, position: tuple[int, int]
    ) -> Sample:
        (number, count), prompt, seed, options = position, request.prompt, request.seed, request.options

        def show(share: float) -> None:
            advance(_TASK, int(100 * (number + share) / count), 100, "%")

        show(0)
        with self.sample_model.at_strength(request.strength):
            image = generator.generate(prompt, seed, options, show)
        sample = Sample(
            image, prompt, seed, options.steps, options.guidance, request.strength, step=step, settings=self._settings
        )
        if options.reference:
            sample = replace(sample, references=options.reference.images, reference_name=options.reference.name)
        negative = options.negative.text if options.negative else None
        return replace(sample, negative_prompt=negative, sampler=options.sampler)

    def _load_likeness(self) -> None:
        """Tried once. Only where likeness was asked for is its absence worth retries and a warning."""
        is_wanted, is_asked_for = self._scores_likeness, self._data.config.likeness
        try:
            if is_wanted and (is_asked_for or is_downloaded(EMBEDDING_MODEL) or is_on_offer(EMBEDDING_MODEL)):
                self._likeness = Likeness(self._data.dataset.examples)
        except Error as error:
            say(warning(f"likeness is not scored, because {error}"))
        # Not sooner, so that a download that Stop has cut short is tried again.
        self._scores_likeness = False
