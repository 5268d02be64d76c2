"""Several processes, each with a share of every step's samples. accelerate starts them and gives each its device.

The model is not wrapped: gradients are summed once a step, and every process then makes the same update.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

import torch
from accelerate import PartialState
from torch import distributed, nn

from nbkit.events import warning
from nbkit.interrupts import Stopped, stop_pressed_twice
from nbkit.numerics.precision import Plan, dtype_name

# The others wait while the main one downloads, encodes or generates class images.
PATIENCE = timedelta(hours=12)
NUMBERS_PER_MESSAGE = 2**25


class Processes:
    def __init__(self) -> None:
        self._state = None
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            # Without cpu=True, processes on CPUs would each train alone.
            self._state = PartialState(cpu=not torch.cuda.is_available(), timeout=PATIENCE)
        self.count: int = self._state.num_processes if self._state else 1
        self.is_main: bool = self._state.is_main_process if self._state else True
        # This process's share of a step's samples.
        self.share = slice(self._state.process_index if self._state else 0, None, self.count)

    def notes(self, samples_per_step: int, plan: Plan, gpus: int) -> Iterator[str]:
        """`gpus` is the number of processes, or of the GPUs on which a notebook could start them."""
        if (used := max(self.count, min(gpus, samples_per_step))) > 1:
            yield f"{used} processes share each step's {samples_per_step} samples."
        if used < gpus:
            yield (
                f"The run uses {used} of the {gpus} GPUs, because a step has no more samples. "
                f"To use all, set batch_size to {gpus}, and lower steps."
            )
        asked = os.environ.get("ACCELERATE_MIXED_PRECISION")
        if asked in ("fp16", "bf16") and asked != dtype_name(plan.compute):
            is_emulated = asked == "bf16" and plan.machine.emulates_bf16
            remedy = f"{plan.hardware} only emulates it." if is_emulated else f"Set precision to {asked}."
            yield f"The launcher's mixed_precision is not used. {remedy}"
        if samples_per_step < self.count:
            yield warning(f"a step has fewer samples than the {self.count} processes. Raise accumulation.")

    def own(self, device: torch.device) -> torch.device:
        return self._state.device if self._state and device.type == "cuda" else device

    def main_first(self) -> AbstractContextManager[None]:
        return self._state.main_process_first() if self._state else nullcontext()

    def any(self, answer: bool) -> bool:
        if not self._state:
            return answer
        votes = torch.tensor([float(answer)], device=self._state.device)
        distributed.all_reduce(votes)
        return bool(votes.item())

    @contextmanager
    def stopping_together(self) -> Iterator[None]:
        """A signal reaches the processes at different times, and one that stopped alone would hang the rest."""
        stopped = False
        try:
            yield
        except Stopped:
            if stop_pressed_twice():
                raise
            stopped = True
        if self.any(stopped):
            raise Stopped

    def summed(self, loss: torch.Tensor, parameters: Sequence[nn.Parameter]) -> torch.Tensor:
        """Give every process the sum of all gradients, and return the sum of the losses."""
        if self.count == 1:
            return loss
        # A process with no sample in this step has no gradients, and learns from the others which ones exist.
        totals = torch.cat([loss.view(1), loss.new_tensor([parameter.grad is not None for parameter in parameters])])
        distributed.all_reduce(totals)
        gradients = []
        for parameter, holders in zip(parameters, totals[1:].tolist(), strict=True):
            if holders:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(parameter.grad)
        for message in _messages(gradients):
            flat = torch.cat([gradient.flatten() for gradient in message])
            distributed.all_reduce(flat)
            for gradient, total in zip(message, flat.split([item.numel() for item in message]), strict=True):
                gradient.copy_(total.view_as(gradient))
        return totals[0]


def _messages(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    start = size = 0
    for end, tensor in enumerate(tensors, start=1):
        size += tensor.numel()
        if size >= NUMBERS_PER_MESSAGE or end == len(tensors):
            yield tensors[start:end]
            start, size = end, 0
