"""The gallery of a step: when one is due, its samples, its validation loss and their likeness to the images."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch
import transformers
from PIL import Image

from nbkit.config import Config
from nbkit.data.dataset import Example
from nbkit.data.images import without_ends
from nbkit.data.sampler import TrainingItem
from nbkit.errors import Error
from nbkit.events import advance, say, tracked, warning
from nbkit.memory.forecast import MOST_INTERVALS
from nbkit.models.hub import transformers_folder
from nbkit.models.loading import NO_REMOTE_CODE, quiet_transformers, without_progress_bars
from nbkit.seeds import digest
from nbkit.storage.history import History
from nbkit.storage.run import Run, shareable
from nbkit.storage.samples import TRIALS, Sample, read_samples
from nbkit.training.data import TrainingData
from nbkit.training.objectives import Objective
from nbkit.training.sample_requests import SampleRequest
from nbkit.training.sampling import NotFiniteError, SampleGenerator

# The share of a run's time that galleries take, if `sample_every` is left out.
SHARE_OF_TIME = 0.1
# After this many steps their speed counts as known.
STEPS_TIMED = 5
LIKENESS_MODEL = "facebook/dinov2-small"
MOST_REFERENCES, SIDE = 32, 256
_DRAWING = "Drawing samples"
# Left out, these do not enter the validation set's stored name, which format 1 made without them.
_NAMED_IF_SET = ("timestep_shift", "masks", "unmasked_weight", "training_adapter")


class Validator:
    def __init__(self, config: Config, data: TrainingData, run: Run, history: History, objective: Objective) -> None:
        self._config, self._data, self._run, self._history = config, data, run, history
        self._settings = shareable(data.settings())
        self._likeness: Likeness | None = None
        self._scores_likeness = config.likeness
        # A resumed run may change any of these, and its loss then measures something else.
        names = [name for name in ("noise_offset", *objective.settings) if name not in _NAMED_IF_SET]
        settings = [getattr(config, name) for name in names]
        settings += [(name, value) for name in _NAMED_IF_SET if (value := getattr(config, name))]
        self._set_name = digest([(item.seed, item.caption, repr(item.crop)) for item in data.validation], settings)[:8]
        self.first: list[Sample] = []
        self.latest: list[Sample] = []
        self.step_seconds: deque[float] = deque(maxlen=50)
        # What it takes to get the trained model back, after another has drawn the samples.
        self.reload_seconds = 0.0
        # The step of the last gallery that gave no sample, and the seconds that it took. It counts as a gallery.
        self.failed = (0, 0.0)
        files = run.sample_files(history) if history else {}
        # Every sample so far, with a tiny image.
        self.measured = [sample for paths in files.values() for sample in read_samples(paths, largest=1)]
        if self.measured:
            self.first, self.latest = (read_samples(files[self.measured[end].step]) for end in (0, -1))

    @property
    def seconds_a_step(self) -> float:
        """0 until a step has been timed."""
        return statistics.median(self.step_seconds or [0])

    def is_due(self) -> bool:
        step, every, total = len(self._history), self._data.hparams.sample_every, self._data.hparams.steps
        drawn = {sample.prompt for sample in self.latest if sample.step == step}
        if self._run.read_only or every == 0 or drawn >= {request.prompt for request in self._data.samples.gallery}:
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
        cost = max(sum(sample.seconds for sample in self.latest) + self.reload_seconds, self.failed[1])
        intervals = min(MOST_INTERVALS, budget // cost - 1) if cost else MOST_INTERVALS
        return total // max(1, intervals)

    @torch.no_grad()
    def loss(self, losses_of: Callable[[Sequence[TrainingItem], bool], torch.Tensor]) -> float | None:
        if not (items := self._data.validation):
            return None
        losses = [losses_of([item], False) for item in tracked("Measuring the validation loss", items)]
        loss = torch.cat(losses).mean().item()
        return loss if math.isfinite(loss) else None

    def validate(self, generator: SampleGenerator, measure_loss: Callable[[], float | None]) -> list[Sample]:
        """Make the gallery of the step that the run is at, and keep it in the run folder."""
        # Before the clock starts: a download would make galleries look too slow to repeat.
        self._load_likeness()
        step, requests, started = len(self._history), self._data.samples.gallery, time.monotonic()
        loss, samples = measure_loss(), []
        for number, request in enumerate(requests):
            try:
                sample = self._sample(generator, request, step, (number, len(requests)))
            except NotFiniteError as error:
                say(warning(f'the sample of "{request.prompt}" at step {step} is left out, because {error}'))
                continue
            sample = replace(
                sample,
                validation_loss=loss,
                held_out=self._data.held_out,
                validation_set=self._set_name,
                likeness=self._likeness.of(sample.image) if self._likeness else None,
                seconds=time.monotonic() - started,
            )
            started += sample.seconds
            samples.append(sample)
            self._run.write_sample(sample, self._history)
        advance(_DRAWING, 100, 100)
        self.latest = samples
        if not self.first or self.first[0].step >= step:
            self.first = samples
        self.measured = [sample for sample in self.measured if sample.step != step]
        self.measured += [replace(sample, image=sample.image.resize((1, 1))) for sample in samples]
        return samples

    def trials(
        self, generator: SampleGenerator, request: SampleRequest, step: int, strengths: Collection[float]
    ) -> list[Sample]:
        """Pictures that the user asked for. They are kept apart from the gallery."""
        samples = []
        for number, strength in enumerate(strengths):
            try:
                with generator.model.at_strength(strength):
                    sample = self._sample(generator, request, step, (number, len(strengths)))
            except NotFiniteError as error:
                raise Error(f"Cannot draw that at strength {strength:g}: {error}") from None
            samples.append(replace(sample, strength=strength))
            self._run.write_sample(samples[-1], self._history, TRIALS)
        advance(_DRAWING, 100, 100)
        return samples

    def _sample(
        self, generator: SampleGenerator, request: SampleRequest, step: int, position: tuple[int, int]
    ) -> Sample:
        (number, count), prompt, seed, options = position, request.prompt, request.seed, request.options

        def show(share: float) -> None:
            advance(_DRAWING, int(100 * (number + share) / count), 100, "%")

        show(0)
        image = generator.generate(prompt, seed, options, show)
        sample = Sample(image, prompt, seed, step, options.steps, options.guidance, settings=self._settings)
        if options.reference:
            sample = replace(sample, reference=options.reference.image, reference_name=options.reference.name)
        negative = options.negative.text if options.negative else None
        return replace(sample, negative_prompt=negative, sampler=options.sampler)

    def _load_likeness(self) -> None:
        try:
            if self._scores_likeness and not self._likeness:
                self._likeness = Likeness(self._data.dataset.examples)
        except Error as error:
            self._scores_likeness = False
            say(warning(f"likeness is not scored, because {error}"))


class Likeness:
    """How much a sample looks like the user's images: the DreamBooth paper's DINO score, with DINOv2.

    The model stays on the CPU, where it takes 90 MB.
    """

    def __init__(self, examples: Sequence[Example]) -> None:
        folder = transformers_folder(LIKENESS_MODEL)
        try:
            with quiet_transformers(), without_progress_bars():
                self._processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
                self._model = transformers.AutoModel.from_pretrained(folder, use_safetensors=True, **NO_REMOTE_CODE)
        except Exception as error:  # Those of each file's reader.
            raise Error(
                f"{LIKENESS_MODEL} cannot be loaded ({type(error).__name__}). Delete {folder.parent.parent}."
            ) from None
        references = sorted(examples, key=lambda example: example.picture_digest)[:MOST_REFERENCES]
        embeddings = [self._embedding(example.load(SIDE)) for example in tracked("Studying your images", references)]
        self._mean = torch.stack(embeddings).mean(dim=0)

    def of(self, image: Image.Image) -> float:
        """The mean cosine between its embedding and each of theirs."""
        return (self._embedding(image) @ self._mean).item()

    @torch.no_grad()
    def _embedding(self, image: Image.Image) -> torch.Tensor:
        pooled = self._model(**self._processor(images=without_ends(image), return_tensors="pt")).pooler_output[0]
        return torch.nn.functional.normalize(pooled, dim=0)
