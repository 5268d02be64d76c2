"""The way that a run is being run: chosen beforehand, and made more frugal if memory runs out all the same."""

import re
from dataclasses import replace
from typing import Literal

import torch

from nbkit.errors import Error
from nbkit.models.precision import Plan
from nbkit.training.fitting.choosing import choose, peak, remedies, storages
from nbkit.training.fitting.memory import Fit, Memory

NOT_COMPILED = "compile has no effect with adapter_dropout, or with weights in fp8 or nf4."
Phase = Literal["training", "sampling"]
# A model this many times smaller than the memory is not worth a forecast.
TRIFLING = 2000
# After running out, a third more of the blocks are recomputed at a time.
TRIES_AT_RECOMPUTING = 3


class Fitter:
    def __init__(self, memory: Memory, is_alone: bool = True) -> None:
        self.memory, self._is_alone = memory, is_alone
        self.is_forecast = memory.parameters(memory.family.denoiser) * TRIFLING > memory.plan.machine.memory
        self.keep(None)

    def keep(self, base_weights: str | None) -> None:
        """Choose, for a run whose steps so far had this storage: its adapter has learned to suit it."""
        memory, self.kept = self.memory, base_weights
        recomputed = None if memory.config.gradient_checkpointing else frozenset[str]()
        plain = Fit(storages(memory, base_weights)[0], memory.recipe.batch_size, recomputed)
        self.fit = choose(memory, base_weights) if self.is_forecast else plain

    @property
    def plan(self) -> Plan:
        config = self.memory.config
        why = "as in the steps so far" if self.kept == self.fit.base_weights else "larger weights would not fit"
        why = why if config.base_weights == "auto" else f'base_weights="{config.base_weights}"'
        return self.memory.plan.with_packing(self.memory.family.denoiser, self.fit.base_weights, why)

    @property
    def compiles(self) -> bool:
        """A compiler would keep every unpacked weight, and compile again for each sample's dropout."""
        config = self.memory.config
        return config.compile and self.fit.base_weights == "full" and not config.adapter_dropout

    def shrink(self, phase: Phase) -> str:
        """Move to the next plan, and say how it differs. Raises if there is none."""
        memory, fit = self.memory, self.fit
        allowed = storages(memory, self.kept)
        if phase == "sampling" and not fit.is_tiled:
            self.fit, change = replace(fit, is_tiled=True), "pictures are decoded in tiles"
        elif phase == "training" and fit.recomputed is not None and memory.config.gradient_checkpointing is None:
            names = [block.name for block in memory.blocks(fit.pass_size)] if self.is_forecast else []
            count = len(fit.recomputed) + -(-len(names) // TRIES_AT_RECOMPUTING)
            self.fit = replace(fit, recomputed=frozenset(names[:count]) if count < len(names) else None)
            change = (
                f"{count} of {len(names)} blocks are recomputed" if count < len(names) else "all blocks are recomputed"
            )
        elif phase == "training" and fit.pass_size > 1:
            self.fit = replace(fit, pass_size=(fit.pass_size + 1) // 2)
            change = f"a batch is split into passes of {self.fit.pass_size}"
        # Several processes must all hold the same weights.
        elif fit.base_weights != allowed[-1] and self._is_alone:
            self.fit = replace(fit, base_weights=allowed[allowed.index(fit.base_weights) + 1])
            change = f"the frozen weights are stored in {self.fit.base_weights}"
        else:
            remedy = "Otherwise lower resolution, and leave gradient_checkpointing and base_weights to nbkit."
            if self.is_forecast:
                # The forecast was too low, so ask for a fifth less than it.
                remedy = remedies(memory, self.kept, peak(memory, replace(fit, is_tiled=True)) * 0.8)
            raise Error(
                f"Memory ran out in {phase} on {memory.plan.hardware}, with every saving that the settings allow. "
                f"If anything else is using it, restart the runtime. {remedy}"
            )
        return f"Memory ran out in {phase}, so from now {change}. Nothing was lost."


def is_out_of_memory(error: BaseException) -> bool:
    """cuBLAS and cuDNN allocate for themselves, and fail in their own words."""
    said = isinstance(error, RuntimeError) and re.search(
        r"out of memory|ALLOC_FAILED|can't allocate memory", str(error)
    )
    return isinstance(error, torch.OutOfMemoryError) or bool(said)
