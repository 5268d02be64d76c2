"""The gallery of a step: when one is due, its samples, and what is measured beside them."""

import math
import statistics
import time
from collections import deque
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from nbkit.config.schema import downloads_likeness
from nbkit.data.vision_models import EMBEDDING_MODEL, is_downloaded, is_on_offer
from nbkit.errors import Error
from nbkit.events import advance, say, tracked, warning
from nbkit.memory.forecast import MOST_INTERVALS
from nbkit.model import Model
from nbkit.seeds import digest
from nbkit.storage import migrations
from nbkit.storage.checksummed import Tensors
from nbkit.storage.run import Run
from nbkit.storage.samples import TRIALS, Sample, read_samples
from nbkit.storage.settings import shareable
from nbkit.training.data import TrainingData
from nbkit.training.encodings import Encodings
from nbkit.training.likeness import Likeness, Nearness
from nbkit.training.losses import Losses
from nbkit.training.sample_requests import SampleRequest
from nbkit.training.sampling import NotFiniteError, SampleGenerator
from nbkit.training.signals import Signals
from nbkit.training.state import TrainState

# The share of a run's time that galleries take, if `sample_every` is left out.
SHARE_OF_TIME = 0.1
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
        self._signals, self._nearness = Signals(data, losses), Nearness(data.dataset.examples)
        self.first: list[Sample] = []
        self.latest: list[Sample] = []
        self.step_seconds: deque[float] = deque(maxlen=50)
        # What it takes to get the trained model back, after another has generated the samples.
        self._reload_seconds = 0.0
        # The step of the last gallery that gave no sample, and the seconds that it took. It counts as a gallery.
        self.failed = (0, 0.0)
        files = run.sample_files(state.history) if state.history else {}
        # Every sample so far, with a tiny image.
        self.measured = [sample for paths in files.values() for sample in read_samples(paths, largest=1)]
        if self.measured:
            self.first, self.latest = (read_samples(files[self.measured[end].step]) for end in (0, -1))
        self._set_name = self._validation_set()

    def _validation_set(self) -> str:
        """A name for what the validation loss measures, since a resumed run may change that."""
        config, items = (
            self._data.config,
            [(each.seed, each.caption, repr(each.crop)) for each in self._data.validation],
        )
        of_loss = ["noise_offset", *self._losses.model.schedule.settings]
        earlier = migrations.earlier_validation_set(items, config, of_loss)
        if any(sample.validation_set == earlier for sample in self.measured):
            return earlier
        names = {*of_loss, "masks", "unmasked_weight", "training_adapter"}
        if config.unmasked_weight == 0 and "auto" not in (config.masks, *(each.masks for each in config.concepts)):
            names.remove("unmasked_weight")  # It is the same as leaving it out.
        return digest(items, config.model_dump(include=names, exclude_defaults=True))[:8]

    @property
    def seconds_a_step(self) -> float:
        """0 until a step has been timed."""
        return statistics.median(self.step_seconds or [0])

    def is_due(self) -> bool:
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
        if every:
            return step % every == 0
        interval = self._affordable_interval()
        since = step - max(self.latest[0].step if self.latest else 0, self.failed[0])
        return since >= interval and total - step >= interval

    def _affordable_interval(self) -> float:
        """The steps between galleries that keep them, first and last included, within their share of the time."""
        if len(self.step_seconds) < STEPS_TIMED:
            return math.inf
        total = self._data.hparams.steps
        budget = total * self.seconds_a_step * SHARE_OF_TIME / (1 - SHARE_OF_TIME)
        cost = max(sum(sample.seconds for sample in self.latest) + self._reload_seconds, self.failed[1])
        intervals = min(MOST_INTERVALS, budget // cost - 1) if cost else MOST_INTERVALS
        return total // max(1, intervals)

    def validate(self) -> list[Sample]:
        """Make the gallery of the step that the run is at, and keep it in the run folder."""
        model = self._losses.model
        self._encodings.load(model)
        with self._state.using(self._state.result()):
            samples = self._gallery(SampleGenerator(self.sample_model, self._data, self._encodings))
        if not model.is_loaded and len(self._history) < self._data.hparams.steps:
            started = time.monotonic()
            self._encodings.load(model)
            self._reload_seconds = time.monotonic() - started
        return samples

    @torch.no_grad()
    def _loss(self) -> float | None:
        if not (items := self._data.validation):
            return None
        losses = [self._losses.of_each([item]) for item in tracked("Measuring the validation loss", items)]
        loss = torch.cat(losses).mean().item()
        return loss if math.isfinite(loss) else None

    def _measures(self) -> dict[str, Any]:
        return {"validation_loss": self._loss(), "drift": self._signals.drift(), "obedience": self._signals.obedience()}

    def _resemblance(self, sample: Sample) -> dict[str, Any]:
        if self._data.lacks_trigger(sample.prompt):
            return {}
        is_of_subject = self._data.objective.learns_subject and not sample.reference
        return {
            "likeness": self._likeness.of(sample.image) if self._likeness else None,
            "nearness": self._nearness.nearest(sample.image)[1] if is_of_subject else None,
        }

    def _gallery(self, generator: SampleGenerator) -> list[Sample]:
        # Before the clock starts: a download would make galleries look too slow to repeat.
        self._load_likeness()
        step, requests, started = len(self._history), self._data.samples.gallery, time.monotonic()
        measures, samples = self._encodings.planner.retry_on_oom(self._losses.model, "sampling", self._measures), []
        for number, request in enumerate(requests):
            try:
                sample = self._sample(generator, request, step, (number, len(requests)))
            except NotFiniteError as error:
                say(warning(f'the sample of "{request.prompt}" at step {step} is left out, because {error}'))
                continue
            sample = replace(
                sample,
                **measures,
                **self._resemblance(sample),
                held_out=self._data.held_out,
                validation_set=self._set_name,
                seconds=time.monotonic() - started,
            )
            started += sample.seconds
            samples.append(sample)
            self._run.write_sample(sample, self._history)
        advance(_TASK, 100, 100)
        self.latest = samples
        if not self.first or self.first[0].step >= step:
            self.first = samples
        self.measured = [sample for sample in self.measured if sample.step != step]
        self.measured += [replace(sample, image=sample.image.resize((1, 1))) for sample in samples]
        return samples

    def trials(
        self, request: SampleRequest, strengths: Collection[float], earlier: tuple[int, Tensors] | None
    ) -> list[Sample]:
        """Pictures that the user asked for, of now or of an earlier step and its weights. They are no gallery's."""
        model, prompter, samples = self.sample_model, self._data.prompter, []
        say(*request.notes, *prompter.truncation_notes({}, [request.prompt]))
        self._encodings.load(model, *filter(None, [prompter.sample(request.prompt), request.options.negative]))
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
            image, prompt, seed, step, options.steps, options.guidance, request.strength, settings=self._settings
        )
        if options.reference:
            sample = replace(sample, reference=options.reference.image, reference_name=options.reference.name)
        negative = options.negative.text if options.negative else None
        return replace(sample, negative_prompt=negative, sampler=options.sampler)

    def _load_likeness(self) -> None:
        """Tried once. Only where likeness was asked for is its absence worth retries and a warning."""
        is_wanted, self._scores_likeness = self._scores_likeness, False
        is_asked_for = self._data.config.likeness
        try:
            if is_wanted and (is_asked_for or is_downloaded(EMBEDDING_MODEL) or is_on_offer(EMBEDDING_MODEL)):
                self._likeness = Likeness(self._data.dataset.examples)
        except Error as error:
            say(warning(f"likeness is not scored, because {error}"))
