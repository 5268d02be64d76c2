"""One step: gradients from every batch and process, and then an update, a repair or a skip."""

import math

import torch

from nbkit.data.sampler import Draw
from nbkit.training.events import Report
from nbkit.training.history import History, StepRecord
from nbkit.training.interrupts import uninterrupted
from nbkit.training.live_model import LiveModel
from nbkit.training.optimizer import Optimizer
from nbkit.training.processes import Processes
from nbkit.training.schedule import learning_rates
from nbkit.training.watchdog import Watchdog
from nbkit.training.weights import Average


class Stepper:
    def __init__(self, model: LiveModel, history: History, processes: Processes, report: Report) -> None:
        self._model, self._history, self._processes, self._report = model, history, processes, report
        self._setup = setup = model.setup
        config = setup.config
        self._learning_rate = learning_rates(config, setup.recipe)
        self.optimizer = Optimizer(setup.weights.parameters, config, setup.recipe, setup.plan)
        self.average = Average(setup.weights, config.ema_decay if config.ema else None)
        self.watchdog = Watchdog(model, history, report)
        self.samplers = [setup.sampler]

    def step(self) -> StepRecord:
        steps_done = len(self._history)
        learning_rate = self._learning_rate(steps_done)
        while not (updated := self._update(learning_rate)) and self._mend():
            pass
        if not updated:
            self._history.append(StepRecord(steps_done + 1, math.nan, learning_rate))
        self._report(record := self._history[-1])
        if updated:
            self.watchdog.require_movement()
        else:
            self.watchdog.skipped(self._batches(steps_done))
        return record

    def _update(self, learning_rate: float) -> bool:
        """Make the step, or change nothing if it is not finite."""
        steps_done = len(self._history)
        while True:
            total = self._accumulate_gradients(steps_done)
            self._model.prefetch(self._batches(steps_done + 1, self._processes.share)[:1])
            with uninterrupted(), self._history.changing():
                loss, is_updated = self.optimizer.update(learning_rate, total)
                if is_updated:
                    self.average.update(steps_done)
                    self._history.append(StepRecord(steps_done + 1, loss, learning_rate))
                    return True
                # Gradients that overflow under a finite loss mean that fp16's loss scale is too high.
                if not (math.isfinite(loss) and self.optimizer.lower_loss_scale()):
                    self.optimizer.reset_loss_scale()
                    return False

    def _accumulate_gradients(self, steps_done: int) -> torch.Tensor:
        with self._processes.stopping_together():
            total = self._model.with_room("training", lambda: self._own_gradients(steps_done))
        return self._processes.summed(total, list(self._setup.weights.parameters.values()))

    @torch.enable_grad()
    def _own_gradients(self, steps_done: int) -> torch.Tensor:
        setup = self._setup
        self.optimizer.clear_gradients()
        text_learns = steps_done < round(setup.config.text_encoder_fraction * setup.recipe.steps, 6)
        total = torch.zeros((), device=setup.plan.device)
        for draws in self._batches(steps_done, self._processes.share):
            loss = self._model.loss(draws, text_learns)
            self.optimizer.backward(loss)
            total += loss.detach()
        return total

    def _mend(self) -> bool:
        mended = False
        with self._processes.stopping_together():
            mended = self._model.with_room("training", lambda: self.watchdog.mend(self._batches(len(self._history))))
        return self._processes.any(mended)

    def _batches(self, steps_done: int, share: slice = slice(None)) -> list[list[Draw]]:
        return self._model.passes(draws for sampler in self.samplers for draws in sampler.batches(steps_done, share))
