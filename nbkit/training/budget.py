"""What a run will write, and how often it can afford to.

Drive's Trash keeps deleted files for 30 days, so every byte that is written counts, and not only those that are kept.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

from tqdm import tqdm

from nbkit.storage import drive
from nbkit.storage.pruning import KEPT
from nbkit.training.sampling import STEPS_TIMED
from nbkit.training.setup import Setup
from nbkit.training.sizes import Sizes

DEFAULT_SECONDS = 5 * 60
SHARE_OF_FREE_SPACE = 0.5
SNAPSHOTS_SHARE = 0.25
RISKY_SHARE = 0.3


class Budget:
    """Spacings are worked out for the whole run, so that resuming again and again spends no more."""

    def __init__(self, setup: Setup, folder: Path, steps_done: int) -> None:
        config, self._steps = setup.config, setup.recipe.steps
        self._every, self._is_whole_model = config.checkpoint_every, config.adapter == "none"
        self._folder, self._free = folder, drive.free_bytes(folder)
        self._first_step, self._saved = steps_done, (steps_done, time.monotonic())
        self._has_spoken = False

        numbers = sum(parameter.numel() for parameter in setup.weights.parameters.values())
        sizes = Sizes.of(config, setup.recipe, setup.family, numbers, len(setup.sample_prompts))
        self._checkpoint, self._snapshot, self._export, self._samples, galleries = astuple(sizes)

        room = 2**62 if self._free is None else int(self._free * SHARE_OF_FREE_SPACE)
        room = max(0, room - self._export - self._samples)
        affordable = min(self._steps, int(room * SNAPSHOTS_SHARE) // self._snapshot)
        self._snapshots = min(affordable, max(0, galleries - 1))
        self._keeps_every_gallery = affordable >= max(1, galleries - 1)
        # A snapshot is kept of the first gallery in each stretch of this many steps.
        self.snapshot_spacing = 1 if self._keeps_every_gallery else affordable and math.ceil(self._steps / affordable)
        checkpoints = (room - self._snapshots * self._snapshot) // self._checkpoint
        self._spacing = math.ceil(self._steps / max(1, checkpoints))

    def checkpoint_is_due(self, step: int) -> bool:
        if self._every:
            return step % self._every == 0
        saved_step, saved_at = self._saved
        return step - saved_step >= self._spacing and time.monotonic() - saved_at >= DEFAULT_SECONDS

    def saved(self, step: int) -> None:
        self._saved = step, time.monotonic()

    def forecast(self) -> Iterator[str]:
        where = "Drive" if drive.is_on_drive(self._folder) else "its folder"
        left = math.ceil((self._steps - self._saved[0]) / (self._every or self._spacing))
        when = f"every {self._every} steps" if self._every else f"about every {DEFAULT_SECONDS // 60} minutes"
        if not self._every and self._spacing > 1:
            when += f" but at least {self._spacing} steps apart, so that its writes take at most half of the free space"
        others = [f"snapshots of {_size(self._snapshot)} ({self._snapshots} at most)"] * bool(self._snapshots)
        others += [f"about {_size(self._samples)} of samples"] * bool(self._samples)
        yield (
            f"The run writes a checkpoint of {_size(self._checkpoint)} to {where} {when}. "
            f"It also writes {', '.join(others) + ' and ' * bool(others)}an export of {_size(self._export)}."
            + (f" {_size(self._free)} is free." if self._free is not None else "")
            + " There is no room to keep every gallery's weights for export."
            * (bool(self._samples) and not self._keeps_every_gallery)
            + " For a shorter interval, set checkpoint_every." * (not self._every)
        )
        counted = left if drive.is_on_drive(self._folder) else min(left, KEPT + 2)
        total = counted * self._checkpoint + self._snapshots * self._snapshot + self._samples + self._export
        remedy = "Make room (on Drive, also empty the Trash)"
        if self._free is not None and self._free < 2 * self._checkpoint:
            smaller = 'train a LoRA (adapter="lora"), which is far smaller' if self._is_whole_model else "lower rank"
            yield (
                f"WARNING: the {_size(self._free)} that is free cannot hold two checkpoints, so a disconnect may "
                f"cost the whole run. {remedy}, or {smaller}."
            )
        elif self._free is not None and self._free < total:
            yield (
                f"WARNING: that comes to {_size(total)}, and will not fit. {remedy}"
                + (", or raise checkpoint_every." if self._every else ".")
            )
        elif not self._every and self._spacing > max(1, self._steps * RISKY_SHARE):
            yield (
                f"WARNING: a disconnect can cost {self._spacing} of the {self._steps} steps. "
                f"{remedy}, or set checkpoint_every."
            )

    def stretched_interval(self, step: int, seconds_a_step: float) -> str | None:
        """Said once, when the speed is known."""
        if self._every or self._has_spoken or step - self._first_step < STEPS_TIMED:
            return None
        self._has_spoken = True
        if (seconds := self._spacing * seconds_a_step) <= DEFAULT_SECONDS:
            return None
        return (
            f"At this speed, checkpoints are about {round(seconds / 60)} minutes apart, for lack of space. "
            "For a shorter interval, make room and run the cell again, or set checkpoint_every."
        )


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")
