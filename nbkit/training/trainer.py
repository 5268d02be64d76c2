"""The one training loop. It names no model family and no objective."""

import math
import time
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import torch

from nbkit.config.schema import Config, require_config
from nbkit.data.folder import read_data
from nbkit.data.sampler import Sampler
from nbkit.errors import Error, some_of
from nbkit.models.adapter import Lora
from nbkit.models.families import open_model
from nbkit.models.loading import load_skeleton, load_weights
from nbkit.models.precision import TRAINED
from nbkit.models.resident import Resident
from nbkit.storage.exports import write_diffusers_lora
from nbkit.storage.run_folder import RunFolder
from nbkit.training.batches import Batch, make_batch
from nbkit.training.checkpointer import Checkpointer, Stateful
from nbkit.training.encoding import Encoded
from nbkit.training.events import Note, Progress, Report
from nbkit.training.gallery import Gallery
from nbkit.training.history import History, StepRecord
from nbkit.training.interrupts import uninterrupted
from nbkit.training.objectives import OBJECTIVES, settings_without_effect
from nbkit.training.optimizer import Optimizer
from nbkit.training.sampling import Painter
from nbkit.training.schedule import learning_rates, settings_beside_schedule

MOST_SKIPPED_IN_A_ROW = 10


class Trainer:
    def __init__(self, config: Config, report: Report) -> None:
        """Everything that can refuse the run comes before the first write and the first large download."""
        require_config(config)
        self.config, self._report = config, report
        self._folder = RunFolder(config.output)
        dataset = read_data(config)
        if uncaptioned := [example.name for example in dataset.examples if example.caption is None]:
            raise Error(
                f"There is no caption for {some_of(uncaptioned)}. Set prompt, for example to "
                '"a photo of sks toy", or put a .txt file of the same name beside each image.'
            )

        self._family = family = open_model(config.model)
        self._recipe = recipe = family.recipe().overridden_by(config)
        self._sampler = Sampler(dataset.examples, config, recipe, family.size_multiple)
        self._learning_rate = learning_rates(config, recipe)
        skeleton = load_skeleton(family.source, family.denoiser)
        self.plan = family.plan(config.precision, skeleton)
        self._objective = OBJECTIVES[family.objective](family.source.config("scheduler"), config, self.plan.device)
        prompts = config.sample_prompts or (config.prompt or dataset.examples[0].caption or "",)
        self._history = History()
        self._painter = Painter(family, self.plan, config, recipe, prompts, self._folder.samples, self._history)

        alpha, layers = config.alpha or config.rank, sorted(set(recipe.target_layers))
        self._adapter = Lora(family.denoiser, config.rank, alpha, layers)
        self._adapter.initialise(skeleton, config.seed, self.plan.device)
        del skeleton
        self._optimizer = Optimizer(self._adapter.parameters, config, self.plan)
        parts: dict[str, Stateful] = {"weights": self._adapter, "optimizer": self._optimizer, "history": self._history}
        settings = config.model_dump(mode="json") | asdict(recipe) | {"alpha": alpha, "target_layers": layers}
        self._checkpointer = Checkpointer(
            self._folder.checkpoints, parts, family.identity, settings, dataset.digests(), report
        )
        self._checkpointer.restore()
        if self.global_step:
            self._painter.resume()

        self._folder.write_settings(config)
        report(Note(f"{dataset}\n{self.plan}\n{self}"))
        for where, ignored in {
            family.title: settings_without_effect(self._objective, config),
            f"the {config.lr_schedule} schedule": settings_beside_schedule(config),
        }.items():
            if ignored:
                report(Note(f"These settings have no effect on {where}: {', '.join(ignored)}."))
        self._denoiser = Resident(self._load_denoiser)
        # A finished run needs no model to show its gallery or to export.
        if not self.finished:
            self._denoiser.get()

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
        self._denoiser.get()
        started, learning_rate = time.monotonic(), self._learning_rate(self.global_step)
        while True:
            loss = self._accumulate_gradients()
            with uninterrupted():
                updated = self._optimizer.update(learning_rate)
                # Gradients that overflow under a finite loss mean that fp16's loss scale is too high.
                if updated or not (math.isfinite(loss) and self._optimizer.lower_loss_scale()):
                    self._history.append(StepRecord(self.global_step + 1, loss if updated else math.nan, learning_rate))
                    break
        self._painter.time_step(time.monotonic() - started)
        if not updated:
            self._report_skipped_step()
        return self._history[-1]

    def weights(self) -> dict[str, torch.Tensor]:
        """A copy of every trained tensor, under its name in the exported file."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in self._adapter.state_dict().items()}

    def save(self) -> Path:
        """Write a checkpoint now, and return its file."""
        return self._checkpointer.save(self.global_step)

    def validate(self) -> Gallery:
        """Draw the sample prompts with the weights as they are, and keep the pictures in the run folder."""
        return self._painter.draw(self._denoiser.get(), self._encoded, self._report)

    def export(self, format: str = "diffusers") -> Path:
        """Write the LoRA as it is now, for `load_lora_weights`, and return its file."""
        if format != "diffusers":
            raise Error(f'There is no export format {format!r}. Use "diffusers".')
        path = self._folder.export_file(self.global_step)
        write_diffusers_lora(path, self.weights(), self._adapter.component, self._adapter.peft_settings)
        unfinished = (
            "" if self.finished else f" The run is unfinished: step {self.global_step} of {self._recipe.steps}."
        )
        self._report(Note(f"Exported {path}.{unfinished}"))
        return path

    @cached_property
    def _encoded(self) -> Encoded:
        images = [(variants.example, crop) for variants in self._sampler.variants for crop in variants.crops]
        texts = [caption for variants in self._sampler.variants for caption in variants.captions]
        return Encoded(self._family, self.plan, self._folder.cache, images, texts + self._painter.texts(), self._report)

    def _load_denoiser(self) -> torch.nn.Module:
        self._encoded  # noqa: B018 - the encoders must have come and gone before the denoiser arrives
        self._report(Note(f"Loading the {self._family.denoiser}."))
        denoiser = load_weights(self._family.source, self._family.denoiser, self.plan)
        self._adapter.attach(denoiser)
        if self._recipe.gradient_checkpointing:
            denoiser.enable_gradient_checkpointing()
        return denoiser

    @torch.enable_grad()
    def _accumulate_gradients(self) -> float:
        self._optimizer.clear_gradients()
        losses = []
        for draws in self._sampler.batches(self.global_step):
            batch = make_batch(draws, self._encoded, self.config, self.plan.device)
            loss = self._objective.losses(batch, self._predict).sum() / self._sampler.samples_per_step
            self._optimizer.backward(loss)
            losses.append(loss.detach())
        return torch.stack(losses).sum().item()

    def _predict(self, batch: Batch, noisy: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
        with self.plan.autocast():
            noisy = noisy.to(self.plan.compute)
            prediction = self._family.predict(self._denoiser.get(), noisy, timesteps, batch.prompt, batch.extras)
        return prediction.to(TRAINED)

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
