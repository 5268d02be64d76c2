"""Drawing the gallery with the stock pipeline around the live denoiser, and deciding when to.

Nothing is cast or moved, and autocast stays off: the pipeline runs as it would on the exported file.
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from nbkit.config import Config
from nbkit.config.recipe import Recipe
from nbkit.models.families.base import Family
from nbkit.models.loading import load_weights
from nbkit.models.precision import Plan
from nbkit.seeds import digest
from nbkit.storage.samples import Sample, read_samples, sampled_steps, write_sample
from nbkit.training.encoding import Encoded
from nbkit.training.events import Note, Report, tracked
from nbkit.training.gallery import Gallery
from nbkit.training.history import History

SHARE_OF_TIME = 0.1
MOST_INTERVALS = 10
STEPS_TIMED = 5


class Painter:
    def __init__(
        self,
        family: Family,
        plan: Plan,
        config: Config,
        recipe: Recipe,
        prompts: Sequence[str],
        folder: Path,
        history: History,
    ) -> None:
        self._family, self._plan, self._config, self._recipe = family, plan, config, recipe
        self._prompts, self._folder, self._history = prompts, folder, history
        self._latest = Gallery()
        self._step_seconds: deque[float] = deque(maxlen=50)

    def texts(self) -> list[str]:
        """Everything that `draw` needs encoded."""
        negative = self._family.negative_prompt()
        return [*self._prompts, *([] if negative is None else [negative])]

    def stored(self) -> Gallery:
        return Gallery(sample for step in sampled_steps(self._folder) for sample in self._stored_at(step))

    def resume(self) -> None:
        galleries = map(self._stored_at, reversed(sampled_steps(self._folder)))
        self._latest = next(filter(None, galleries), Gallery())

    def _stored_at(self, step: int) -> Gallery:
        return Gallery(read_samples(self._folder, step, self._lineage(step)))

    def _lineage(self, step: int) -> str:
        """Names the weights at a step by the losses that led to them."""
        steps = [(record.loss, record.learning_rate) for record in self._history[:step]]
        return digest(self._family.identity, steps)[:8]

    def time_step(self, seconds: float) -> None:
        self._step_seconds.append(seconds)

    def due(self) -> bool:
        step, every, total = len(self._history), self._config.sample_every, self._recipe.steps
        drawn = {sample.prompt for sample in self._latest if sample.step == step}
        if every == 0 or drawn >= set(self._prompts):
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
        budget = total * statistics.median(self._step_seconds) * SHARE_OF_TIME / (1 - SHARE_OF_TIME)
        cost = sum(sample.seconds for sample in self._latest)
        intervals = min(MOST_INTERVALS, budget // cost - 1) if cost else MOST_INTERVALS
        return total // max(1, intervals)

    def draw(self, denoiser: torch.nn.Module, encoded: Encoded, report: Report) -> Gallery:
        family, recipe, step, started = self._family, self._recipe, len(self._history), time.monotonic()
        pipeline = family.pipeline({family.denoiser: denoiser, "vae": load_weights(family.source, "vae", self._plan)})
        pipeline.set_progress_bar_config(disable=True)
        lineage = self._lineage(step)
        samples = []
        for seed, prompt in enumerate(tracked("Drawing samples", self._prompts, report), start=self._config.seed):
            embeddings = encoded.prompt(prompt)
            if (negative := family.negative_prompt()) is not None:
                embeddings |= {f"negative_{name}": tensor for name, tensor in encoded.prompt(negative).items()}
            pixels = pipeline(
                **{name: tensor.to(self._plan.device) for name, tensor in embeddings.items()},
                width=recipe.resolution,
                height=recipe.resolution,
                num_inference_steps=recipe.sample_steps,
                guidance_scale=recipe.sample_guidance,
                generator=torch.Generator().manual_seed(seed),
                output_type="np",
            ).images
            if not np.isfinite(pixels).all():
                report(Note(f'The sample of "{prompt}" at step {step} overflowed, and is left out.'))
                continue
            (image,) = pipeline.numpy_to_pil(pixels)
            seconds = time.monotonic() - started
            samples.append(Sample(image, prompt, seed, step, recipe.sample_steps, recipe.sample_guidance, seconds))
            write_sample(self._folder, samples[-1], lineage)
            started += seconds
        self._latest = Gallery(samples)
        return self._latest
