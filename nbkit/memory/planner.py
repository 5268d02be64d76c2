"""Choosing the fastest memory plan that fits, and a smaller one if memory runs out all the same.

Activation checkpointing and smaller micro-batches cost only time, and a model of that chooses between them. Accuracy is
given up last, with fp8 and NF4 weights.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any, Literal, TypeVar

from nbkit.errors import Error
from nbkit.events import say
from nbkit.loading.ram import free_memory, is_out_of_memory
from nbkit.memory.estimate import Estimator
from nbkit.model import MemoryPlan, Model
from nbkit.runtime import GIB

T = TypeVar("T")
Phase = Literal["training", "sampling"]

STORAGES = ("full", "fp8", "nf4")
# The values that a remedy may suggest.
RANKS = (256, 64, 16)
RESOLUTIONS = (1536, 1024, 896, 768, 640, 512, 384, 256)
# A model gets no forecast if the machine has more than this many bytes for each of its parameters.
AMPLE_BYTES = 2000
# After running out, a third more of the blocks are checkpointed at a time.
TRIES_AT_CHECKPOINTING = 3
# The others have hardly any state, or need all of it at once.
SHARDED_OPTIMIZERS = ("adamw", "adamw8bit")


class Planner:
    def __init__(self, estimator: Estimator, kept: str | None = None) -> None:
        """`kept` is how a resumed run stored its base weights. That stays, because the adapter was trained on them."""
        self.estimator, self.kept = estimator, kept
        self._config, self._machine = estimator.config, estimator.plan.machine
        self._is_fine_tune = estimator.plan.components[estimator.family.denoiser].is_trained
        # The storages that the settings allow, most precise first.
        self.storages: tuple[str, ...] = STORAGES
        if self._is_fine_tune:
            self.storages = ("full",)
        elif self._config.base_weights != "auto":
            self.storages = (self._config.base_weights,)
        elif kept:
            self.storages = (kept,)
        elif in_files := estimator.family.quantization_in_files(estimator.family.denoiser):
            # Dequantizing them would gain nothing.
            self.storages = tuple(dict.fromkeys((in_files, "nf4")))

    def choose(self) -> MemoryPlan:
        """A run that fits only without the margin may try. One that cannot fit is refused, with what would fit."""
        estimator, machine = self.estimator, self._machine
        if self._has_ample_memory:
            checkpointed = None if self._config.gradient_checkpointing else frozenset[str]()
            plain = self._smallest(self.storages[0], estimator.batch_size)
            return replace(plain, checkpointed=checkpointed, is_tiled=False, streamed=frozenset(), is_forecast=False)
        plan = self._fastest(machine.room)
        if not plan and estimator.gpus > 1 and self._is_fine_tune and self._config.optimizer in SHARDED_OPTIMIZERS:
            estimator.is_sharded = True
            plan = self._fastest(machine.room)
        if plan := plan or self._fastest(machine.memory, is_last_resort=True):
            return replace(plan, is_sharded=estimator.is_sharded)
        needed = estimator.peak(self._smallest(self.storages[-1]))
        raise Error(
            f"This run needs about {needed / GIB:.1f} GiB, even with every saving that its settings allow, "
            f"and {machine.name} has {machine.memory / GIB:.1f} GiB. No weights were downloaded. "
            + self._remedies(machine.room)
        )

    def choose_for_sampling(self) -> MemoryPlan:
        """For a pipeline, which holds its text encoders too. Only one that no LoRA can change is streamed."""
        estimator, machine = self.estimator, self._machine
        large = estimator.streamable - {each.name for each in estimator.family.text_encoders if each.target_layers}
        # An fp8 file is dequantized where there is room, because only then can a LoRA be fused into it.
        may_dequantize = self._config.base_weights == "auto" and self.storages[0] == "fp8"
        storages = STORAGES if may_dequantize else self.storages
        plans = [
            replace(self._smallest(storage), streamed=streamed, is_tiled=is_tiled)
            for storage, streamed, is_tiled in product(storages, (frozenset[str](), large), (False, True))
        ]
        if self._has_ample_memory:
            return plans[0]
        # Half the margin lets it hold its encoders beside the weights that a trainer chooses on the same card.
        for room in ((machine.room + machine.memory) / 2, machine.memory):
            if plan := next((plan for plan in plans if estimator.pipeline(plan) <= room), None):
                return plan
        raise Error(
            f"The pipeline needs about {estimator.pipeline(plans[-1]) / GIB:.1f} GiB, and {machine.name} has "
            f"{machine.memory / GIB:.1f} GiB. Leave base_weights out, or choose a larger GPU."
        )

    @property
    def _has_ample_memory(self) -> bool:
        return self.estimator.parameters(self.estimator.family.denoiser) * AMPLE_BYTES <= self._machine.memory

    def retry_on_oom(self, model: Model, phase: Phase, action: Callable[[], T]) -> T:
        """Repeat the action under ever smaller plans until it fits. It must be safe to repeat."""
        while True:
            try:
                return action()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # Only after the except block has the traceback released the activations.
            model.clear_gradients()
            free_memory()
            smaller, change = self._shrunk(model.memory, phase)
            say(f"Memory ran out in {phase}, so from now {change}. Nothing was lost.")
            model.replan(smaller)

    def _fastest(self, room: float, is_last_resort: bool = False) -> MemoryPlan | None:
        estimator, spare = self.estimator, min(room, self._machine.room_for_speed)
        storages, sizes = self.storages, [estimator.batch_size]
        while sizes[-1] > 1:
            sizes.append((sizes[-1] + 1) // 2)
        if is_last_resort:
            storages, sizes = storages[-1:], sizes[-1:]
        storage = next((storage for storage in storages if self._can_fit(storage, room)), None)
        if not storage:
            return None
        candidates = (self._smallest(storage, size) for size in sizes)
        plan = next(candidate for candidate in candidates if estimator.peak(candidate) <= room)
        untiled = estimator.sampling(replace(plan, is_tiled=False))
        plan = replace(plan, is_tiled=untiled > (room if is_last_resort else spare))
        large = frozenset(name for name in plan.streamed if estimator.text_encoding(name, is_streamed=False) > spare)
        if estimator.encoding(replace(plan, streamed=large)) <= room:
            plan = replace(plan, streamed=large)
        if self._config.gradient_checkpointing is not None:
            return plan
        plans = [self._least_checkpointing(plan, spare)]
        for size in sizes:
            if size < plan.micro_batch_size and plans[-1].checkpointed != frozenset():
                plans.append(self._least_checkpointing(replace(plan, micro_batch_size=size), spare))
        return min(plans, key=estimator.seconds)

    def _least_checkpointing(self, plan: MemoryPlan, room: float) -> MemoryPlan:
        counts, training = range(len(self.estimator.blocks(plan.micro_batch_size))), self.estimator.training
        fewest = bisect_left(counts, True, key=lambda count: training(self._checkpointing(plan, count)) <= room)
        return self._checkpointing(plan, fewest)

    def _can_fit(self, storage: str, room: float) -> bool:
        # Tracing takes a second or two, so look at the weights first.
        return self.estimator.at_rest(storage) <= room and self.estimator.peak(self._smallest(storage)) <= room

    def _smallest(self, storage: str, micro_batch_size: int = 1) -> MemoryPlan:
        checkpointed = frozenset[str]() if self._config.gradient_checkpointing is False else None
        streamed = self.estimator.streamable
        return MemoryPlan(
            storage, micro_batch_size, checkpointed, is_tiled=True, streamed=streamed, reason=self._reason(storage)
        )

    def _reason(self, storage: str) -> str:
        if self._config.base_weights != "auto":
            return f'base_weights="{self._config.base_weights}"'
        if storage == self.estimator.family.quantization_in_files(self.estimator.family.denoiser):
            return "as in its files"
        return "as in the steps so far" if storage == self.kept else "larger weights would not fit"

    def _checkpointing(self, plan: MemoryPlan, count: int) -> MemoryPlan:
        names = [block.name for block in self.estimator.blocks(plan.micro_batch_size)]
        return replace(plan, checkpointed=frozenset(names[:count]) if count < len(names) else None)

    def _shrunk(self, plan: MemoryPlan, phase: Phase) -> tuple[MemoryPlan, str]:
        """The next smaller plan, and how it differs. Raises if there is none."""
        if phase == "sampling" and not plan.is_tiled:
            return replace(plan, is_tiled=True), "samples are decoded in tiles"
        if phase == "training" and plan.checkpointed is not None and self._config.gradient_checkpointing is None:
            total = len(self.estimator.blocks(plan.micro_batch_size)) if plan.is_forecast else 0
            if (count := len(plan.checkpointed) + math.ceil(total / TRIES_AT_CHECKPOINTING)) < total:
                return self._checkpointing(plan, count), f"{count} of {total} blocks use activation checkpointing"
            return replace(plan, checkpointed=None), "all blocks use activation checkpointing"
        if phase == "training" and plan.micro_batch_size > 1:
            size = (plan.micro_batch_size + 1) // 2
            return replace(plan, micro_batch_size=size), f"a batch is split into micro-batches of {size}"
        # Several processes must all hold the same weights.
        if plan.base_weights != self.storages[-1] and self.estimator.gpus == 1:
            storage = self.storages[self.storages.index(plan.base_weights) + 1]
            smaller = replace(plan, base_weights=storage, reason=self._reason(storage))
            return smaller, f"the frozen weights are stored in {storage}"
        remedy = "Otherwise lower resolution, and leave gradient_checkpointing and base_weights to nbkit."
        if plan.is_forecast:
            # The forecast was too low, so ask for a fifth less than it.
            remedy = self._remedies(self.estimator.peak(replace(plan, is_tiled=True)) * 0.8)
        raise Error(
            f"Memory ran out in {phase} on {self._machine.name}, with every saving that the settings allow. "
            f"If anything else is using it, restart the runtime. {remedy}"
        )

    def _remedies(self, room: float) -> str:
        """A sentence with each change of settings that alone would bring the run within `room`."""
        estimator, family = self.estimator, self.estimator.family
        remedies: list[dict[str, Any]] = []
        for changes in self._possible_changes():
            if any(remedy.keys() <= changes.keys() for remedy in remedies):
                continue
            config = self._config.replace(**changes)
            hparams = replace(estimator.hparams, resolution=changes.get("resolution", estimator.hparams.resolution))
            plan = family.plan_for(config, self._machine)
            other = Planner(
                Estimator(config, hparams, family, plan, estimator.windows, estimator.references, estimator.gpus),
                self.kept,
            )
            if other._can_fit(other.storages[-1], room):
                remedies.append(changes)
        if not remedies:
            return "No one setting is enough: choose a smaller model, or a larger GPU."
        return f"It would fit with {', or with '.join(map(_described, remedies))}."

    def _possible_changes(self) -> Iterator[dict[str, Any]]:
        config, estimator, storage = self._config, self.estimator, self.storages[-1]
        if config.gradient_checkpointing is False:
            yield {"gradient_checkpointing": None}
        if (config.precision == "fp32" and self._machine.is_gpu) or not estimator.plan.has_fused_attention:
            yield {"precision": "auto"}
        if not self._is_fine_tune:
            smaller = STORAGES[STORAGES.index(storage) + 1 :] if storage in STORAGES else ("nf4",)
            yield from ({"base_weights": each} for each in smaller)
        # A started run cannot change these.
        if not self.kept:
            eight_bit = {} if config.optimizer == "adamw8bit" else {"optimizer": "adamw8bit"}
            if eight_bit:
                yield eight_bit
            if config.ema:
                yield {**eight_bit, "ema": False}
            if self._is_fine_tune:
                yield {"adapter": "lora"}
            else:
                yield from ({"rank": rank} for rank in RANKS if rank < config.rank)
        if estimator.at_rest(storage) < self._machine.room:
            yield from ({"resolution": side} for side in RESOLUTIONS if side < estimator.hparams.resolution)


def _described(changes: dict[str, Any]) -> str:
    settings = (f"{name} left out" if value is None else f"{name}={value!r}" for name, value in changes.items())
    return " and ".join(settings).replace("'", '"')
