"""The one training loop. It names no model family, no objective and no kind of adapter."""

import math
import time
from pathlib import Path

import torch

from nbkit.config import Config
from nbkit.errors import Error
from nbkit.storage.run_folder import RunFolder
from nbkit.training.checkpointer import Checkpointer, Stateful
from nbkit.training.encoding import Encoded
from nbkit.training.events import Note, Progress, Report, RunReturned
from nbkit.training.exporting import export, how_to_use
from nbkit.training.gallery import Gallery
from nbkit.training.history import History, StepRecord
from nbkit.training.interrupts import uninterrupted
from nbkit.training.live_model import LiveModel
from nbkit.training.optimizer import Optimizer
from nbkit.training.prior import ClassImages
from nbkit.training.processes import Processes
from nbkit.training.rehearsal import rehearse
from nbkit.training.sampling import Painter
from nbkit.training.schedule import learning_rates
from nbkit.training.setup import prepare
from nbkit.training.starting import start_from
from nbkit.training.weights import Average

MOST_SKIPPED_IN_A_ROW = 10


class Trainer:
    def __init__(self, config: Config, report: Report) -> None:
        """Everything that can refuse the run comes before the first write and the first large download."""
        self.config, self._processes = config, Processes()
        self._report = report if self._processes.is_main else lambda _: None
        self._folder = RunFolder(config.output, read_only=not self._processes.is_main)
        self._setup = setup = prepare(config, self._processes)
        self.plan, self._recipe = setup.plan, setup.recipe
        class_images = ClassImages(setup, config.class_prompt, self._folder) if config.class_prompt else None

        self._learning_rate = learning_rates(config, setup.recipe)
        self._optimizer = Optimizer(setup.weights.parameters, config, setup.recipe, setup.plan)
        self._average = Average(setup.weights, config.ema_decay if config.ema else None)
        self._history = History()
        self._painter = Painter(setup, self._folder, self._history)
        self._samplers = [setup.sampler]
        encoded = Encoded(setup.family, setup.plan, self._folder, self._report)
        texts = [*setup.sampler.captions(), *setup.sample_prompts, *filter(None, [config.class_prompt])]
        self._model = LiveModel(setup, encoded, texts, self._report)

        with self._processes.main_first():
            self._checkpointer = self._restore()
            self._folder.write_settings(config)
            self._report(Note("\n".join([str(setup.dataset), str(self.plan), *setup.notes, str(self)])))
            # A finished run needs no model to show its gallery or to export.
            if not self.finished:
                rehearse(self._model, self.global_step, self._report)
                self._samplers += [class_images.sampler(encoded, self._report)] if class_images else []

    def __repr__(self) -> str:
        state = "is finished at" if self.finished else "carries on from" if self.global_step else "starts at"
        return f"The run in {self._folder.path} {state} step {self.global_step} of {self._recipe.steps}."

    @property
    def global_step(self) -> int:
        """Steps done so far."""
        return len(self._history)

    @property
    def finished(self) -> bool:
        return self.global_step >= self._recipe.steps

    @property
    def gallery(self) -> Gallery:
        """Every sample of the run so far, earlier runtimes included."""
        return self._painter.stored()

    def run(self, steps: int | None = None) -> None:
        """Train for `steps` more, or to the end, with samples and checkpoints. Stop pauses it; it saves on leaving."""
        if steps is not None and (not isinstance(steps, int) or steps < 0):
            raise Error(f"steps cannot be {steps!r}. Give a whole number of further steps, or leave it out.")
        end = self._recipe.steps if steps is None else min(self._recipe.steps, self.global_step + steps)
        try:
            self._sample_if_due()
            while self.global_step < end:
                self.step()
                detail = f"loss {self._history.recent_loss():.4f}"
                self._report(Progress("Training", self.global_step, self._recipe.steps, detail))
                # Saves of a run that has stopped learning would push out its last good checkpoints.
                healthy = not self._history.skipped_last(1)
                if self.global_step == end or (healthy and self._checkpointer.due(self.global_step)):
                    self.save()
                self._sample_if_due()
        except KeyboardInterrupt:
            pass
        finally:
            if self._checkpointer.saved_step != self.global_step:
                self.save()
            self._report(RunReturned())
        if skipped := self._history.skipped():
            self._report(Note(f"WARNING: {skipped} of {self.global_step} steps were not finite, and taught nothing."))
        if self.finished:
            self._report(Note(f"Finished at step {self.global_step}. To train further, raise steps."))
        else:
            self._report(Note(f"Paused at step {self.global_step} of {self._recipe.steps}. Run it again to carry on."))

    def step(self) -> StepRecord:
        """One optimizer step, with no sample and no checkpoint."""
        if self.finished:
            raise Error(f"The run has done all of its {self._recipe.steps} steps. Raise steps to train further.")
        self._model.components()
        started, learning_rate = time.monotonic(), self._learning_rate(self.global_step)
        while True:
            loss = self._accumulate_gradients()
            with uninterrupted():
                if updated := self._optimizer.update(learning_rate):
                    self._average.update(self.global_step)
                # Gradients that overflow under a finite loss mean that fp16's loss scale is too high.
                if updated or not (math.isfinite(loss) and self._optimizer.lower_loss_scale()):
                    self._history.append(StepRecord(self.global_step + 1, loss if updated else math.nan, learning_rate))
                    break
        self._painter.time_step(time.monotonic() - started)
        self._report(self._history[-1])
        if not updated:
            self._report_skipped_step()
        return self._history[-1]

    def weights(self) -> dict[str, torch.Tensor]:
        """A copy of every trained tensor, by name. These are the weights themselves, never their average."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in self._setup.weights.state_dict().items()}

    def save(self) -> Path:
        """Write a checkpoint now, and return its file."""
        return self._checkpointer.save(self.global_step)

    def validate(self) -> Gallery:
        """Draw the sample prompts with the weights as they are, and keep the pictures in the run folder."""
        with self._average.in_use():
            return self._painter.draw(self._model, self._report)

    def export(self, format: str = "diffusers") -> Path:
        """Write the result as it is now, and return its path: a LoRA file, or a full fine-tune's pipeline folder."""
        if format != "diffusers":
            raise Error(f'There is no export format {format!r}. Use "diffusers".')
        path = export(self._setup, self._average.result(), self._folder, self.global_step)
        unfinished = (
            [] if self.finished else [f"The run is unfinished: step {self.global_step} of {self._recipe.steps}."]
        )
        self._report(Note(" ".join([f"Exported {path}.", *unfinished, *how_to_use(self._setup)])))
        return path

    def _restore(self) -> Checkpointer:
        setup = self._setup
        parts: dict[str, Stateful] = {"weights": setup.weights, "ema": self._average}
        parts |= {"optimizer": self._optimizer, "history": self._history}
        checkpointer = Checkpointer(
            self._folder.checkpoints,
            parts,
            setup.family.identity,
            setup.settings(),
            setup.dataset.digests(),
            self._report,
        )
        if not checkpointer.restore() and self.config.start_from and setup.weights.adapters:
            self._report(Note(start_from(self.config.start_from, setup)))
        if self.global_step:
            self._painter.resume()
        return checkpointer

    @torch.enable_grad()
    def _accumulate_gradients(self) -> float:
        self._optimizer.clear_gradients()
        text_learns = self.global_step < round(self.config.text_encoder_fraction * self._recipe.steps, 6)
        total = torch.zeros((), device=self.plan.device)
        for sampler in self._samplers:
            for draws in sampler.batches(self.global_step, self._processes.share):
                loss = self._model.loss(draws, text_learns)
                self._optimizer.backward(loss)
                total += loss.detach()
        return self._processes.summed(total, list(self._setup.weights.parameters.values())).item()

    def _sample_if_due(self) -> None:
        if self._painter.due():
            self._report(self.validate())

    def _report_skipped_step(self) -> None:
        self._report(Note(f"Skipped step {self.global_step}: its loss or gradients were not finite."))
        if self._history.skipped_last(min(MOST_SKIPPED_IN_A_ROW, self._recipe.steps)):
            raise Error(
                f"Step after step is not finite, so the run stopped at step {self.global_step}. "
                'If it runs in fp16, set precision to "bf16" or "fp32". Otherwise the weights have diverged: '
                "choose another output, and a lower learning_rate."
            )
