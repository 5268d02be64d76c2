"""Choosing what checkpoints hold, and how far apart they are, from the sizes and the free space.

Drive's Trash keeps deleted files for 30 days, so every byte that is written counts, and not only those that are kept.
As space runs short, a run gives up in turn: its snapshots, the optimizer's state, fp32 before the last step, and the
room for its export. It never gives up saving before the end.
"""

import math
import threading
import time
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from tqdm import tqdm

from nbkit.config import Config
from nbkit.events import say, warning
from nbkit.storage import drive
from nbkit.storage.checkpoints import CHECKPOINTS, KEPT, Details
from nbkit.storage.files import listed
from nbkit.storage.writer import BackgroundWriter

SHARE_OF_FREE_SPACE = 0.5
SNAPSHOTS_SHARE = 0.25
# A run is short of space if, within its share, a disconnect could cost more than this fraction of its steps.
RISKY_SHARE = 0.3
# It may then take this much of the free space, for at most this many checkpoints unless checkpoint_every is set.
SHARE_WHEN_SHORT, CHECKPOINTS_WHEN_SHORT = 0.98, 4
# The time between checkpoints, if checkpoint_every is left out.
DEFAULT_SECONDS = 5 * 60
# How long a save waits for a report of the free space.
PATIENCE_SECONDS = 1.0

# Beside its numbers, a checkpoint has the settings, and about this much for each tensor, image and step.
_SETTINGS_BYTES, _TENSOR_BYTES, _IMAGE_BYTES, _STEP_BYTES = 8000, 90, 100, 17


@dataclass(frozen=True)
class Sizes:
    """The bytes of the tensors and pictures that a run writes."""

    checkpoint: int
    snapshot: int
    export: int
    # The bytes of all galleries together, and the most galleries that the run generates.
    samples: int
    galleries: int

    @property
    def most_snapshots(self) -> int:
        """The first gallery is of the untrained model, and has none."""
        return max(0, self.galleries - 1)

    @property
    def kept(self) -> int:
        """The bytes in the folder at the end, if there is room for everything."""
        return KEPT * self.checkpoint + self.most_snapshots * self.snapshot + self.samples + self.export


class Content(Enum):
    WHOLE = "whole"
    WEIGHTS = "weights"
    ROUNDED = "weights in fp16"

    @property
    def at_the_end(self) -> "Content":
        """The last step's weights are the run's result, so they are never rounded."""
        return Content.WEIGHTS if self is Content.ROUNDED else self


@dataclass(frozen=True)
class SavingPlan:
    content: Content
    # The fewest steps between checkpoints.
    spacing: int
    # The bytes that are left for the export.
    export: int
    # How many snapshots the whole run can afford.
    snapshots: int = 0
    is_short: bool = True
    fits: bool = True


@dataclass(frozen=True)
class Needs:
    """What a run has yet to write."""

    sizes: Sizes
    file_bytes: dict[Content, int]
    steps: int
    every: int | None
    # The step that the run is at, and whether a checkpoint of it is about to be written.
    step: int
    is_saving: bool
    # Off Drive, pruning gives space back, so no more than this many further checkpoints are there at once.
    most_at_once: int | None

    def plan(self, free: int | None) -> SavingPlan:
        usual = self._usual_plan(2**62 if free is None else free)
        is_often_enough = usual.spacing <= max(1, self.steps * RISKY_SHARE)
        if free is None or (is_often_enough and self.cost(usual) <= free * SHARE_WHEN_SHORT):
            return usual
        return self._short_plan(int(free * SHARE_WHEN_SHORT))

    def cost(self, plan: SavingPlan) -> int:
        """The bytes that the rest of the run takes."""
        count = math.ceil(self._left / max(plan.spacing, self.every or 1))
        if self.is_saving:
            count += 1
        count = min(count, self.most_at_once or count)
        checkpoints = max(0, count - 1) * self.file_bytes[plan.content] + self.file_bytes[plan.content.at_the_end]
        snapshots = min(plan.snapshots, self.sizes.most_snapshots) * self.sizes.snapshot
        return checkpoints + (snapshots + self.sizes.samples) * self._left // self.steps + plan.export

    @property
    def _left(self) -> int:
        return max(0, self.steps - self.step)

    def _usual_plan(self, free: int) -> SavingPlan:
        """Worked out for the whole run, so that resuming again and again spends no more."""
        sizes = self.sizes
        room = max(0, int(free * SHARE_OF_FREE_SPACE) - sizes.export - sizes.samples)
        snapshots = min(self.steps, int(room * SNAPSHOTS_SHARE) // sizes.snapshot)
        room -= min(snapshots, sizes.most_snapshots) * sizes.snapshot
        spacing = 1 if self.every else math.ceil(self.steps / max(1, room // sizes.checkpoint))
        return SavingPlan(Content.WHOLE, spacing, sizes.export, snapshots, is_short=False)

    def _short_plan(self, room: int) -> SavingPlan:
        export = self.sizes.export
        # Best first: the content, the room for the export, and the fewest checkpoints that are worth having.
        choices = [
            (Content.WHOLE, export, 3),
            (Content.WEIGHTS, export, 3),
            (Content.ROUNDED, export, 2),
            (Content.ROUNDED, export // 2, 2),  # an export in fp16
            (Content.ROUNDED, 0, 2),
        ]
        closest = self.every or self._spacing_of(CHECKPOINTS_WHEN_SHORT)
        for content, for_export, fewest in choices:
            spacings = range(closest, self._spacing_of(fewest) + 1, self.every or 1)
            # A wider spacing never costs more.
            first = bisect_left(
                spacings, True, key=lambda each: self.cost(SavingPlan(content, each, for_export)) <= room
            )
            if first < len(spacings):
                return SavingPlan(content, spacings[first], for_export)
        # What does not fit is tried all the same, because the free space is only a hint.
        if room >= self.file_bytes[Content.ROUNDED]:
            return SavingPlan(Content.ROUNDED, self._spacing_of(2), 0, fits=False)
        return SavingPlan(Content.WEIGHTS, self._spacing_of(3), 0, fits=False)

    def _spacing_of(self, checkpoints: int) -> int:
        """The spacing that gives this many checkpoints in the whole run, as a multiple of checkpoint_every."""
        unit = self.every or 1
        return math.ceil(self.steps / checkpoints / unit) * unit


class FreeSpace:
    """How much more a run folder can take.

    What Drive reports is a hint: it may lag behind the uploads, leave out the Trash, or be that of the machine's disk.
    So on Drive the free space is never taken for more than it was at first, less every byte that was sent since.
    """

    def __init__(self, writer: BackgroundWriter) -> None:
        self._writer = writer
        self.is_on_drive = drive.is_on_drive(writer.folder)
        # The number of files in the checkpoints folder.
        self.checkpoints = 0
        self._most_reported = -1
        # What `writer.sent_bytes` may grow to: by the last report, and by the highest.
        self._limit = self._first_limit = math.inf
        self.refresh()
        writer.wait()

    @property
    def free(self) -> int | None:
        """None where the file system does not say."""
        limit = min(self._limit, self._first_limit) if self.is_on_drive else self._limit
        return None if limit == math.inf else max(0, int(limit) - self._writer.sent_bytes)

    def refresh(self) -> None:
        """Training waits neither for earlier writes nor for a mount that hangs. The last report then stands."""
        answered, sent, is_idle = threading.Event(), self._writer.sent_bytes, self._writer.is_idle

        def read() -> None:
            try:
                if (reported := drive.free_bytes(self._writer.folder)) is not None:
                    self._limit = sent + reported
                    # Only the user can have made it more than it ever was.
                    if reported > self._most_reported:
                        self._most_reported, self._first_limit = reported, self._limit
                self.checkpoints = len(listed(self._writer.folder / CHECKPOINTS))
            except OSError:
                pass  # The next write says what is wrong.
            finally:
                answered.set()

        self._writer.submit(read)
        if is_idle:
            answered.wait(PATIENCE_SECONDS)


class Budget:
    """When a run saves and what, as the free space changes, and what the user is told of that."""

    def __init__(
        self, writer: BackgroundWriter, config: Config, sizes: Sizes, now: Details, tensor_names: Iterable[str]
    ) -> None:
        steps_done, self._steps = now.step, now.settings["steps"]
        self._config, self._every, self._sizes = config, config.checkpoint_every, sizes
        self._folder, self._space = writer.folder, FreeSpace(writer)
        self._knows_the_speed = False
        self._saved_step, self._saved_at = steps_done, time.monotonic()

        names = sum(len(name) + _TENSOR_BYTES for name in tensor_names)
        details = _SETTINGS_BYTES + len(now.data) * _IMAGE_BYTES + self._steps * _STEP_BYTES
        self._bytes = {
            # An optimizer has about three tensors for each that is trained.
            Content.WHOLE: sizes.checkpoint + (5 if config.ema else 4) * names + details,
            Content.WEIGHTS: sizes.snapshot + names + details,
            Content.ROUNDED: sizes.snapshot // 2 + names + details,
        }
        self._plan = self._needs(steps_done, is_saving=False).plan(self._space.free)
        self._free_when_planned = self._space.free
        self._told = set(self._drawbacks())

    @property
    def snapshot_spacing(self) -> int:
        """A snapshot is kept of the first gallery in each stretch of this many steps. 0 keeps none."""
        if self._keeps_every_gallery:
            return 1
        return math.ceil(self._steps / self._plan.snapshots) if self._plan.snapshots else 0

    @property
    def checkpoint_bytes(self) -> int:
        return self._bytes[self._plan.content]

    def checkpoint_is_due(self, step: int) -> bool:
        if self._every and self._plan.spacing <= self._every:
            return step % self._every == 0
        is_time = bool(self._every) or time.monotonic() - self._saved_at >= DEFAULT_SECONDS
        return is_time and step - self._saved_step >= self._plan.spacing

    def content_at(self, step: int) -> Content:
        """What the checkpoint that is about to be written can hold, given the current free space."""
        self._space.refresh()
        needs, free, before = self._needs(step, is_saving=True), self._space.free, self._plan
        if free is not None:
            has_grown = before.is_short and free > (self._free_when_planned or 0)
            if has_grown or needs.cost(before) > free:
                self._plan, self._free_when_planned = needs.plan(free), free
                self._tell_of_change(before, step)
        return self._plan.content.at_the_end if step >= self._steps else self._plan.content

    def saved(self, step: int) -> None:
        self._saved_step, self._saved_at = step, time.monotonic()

    def announce(self) -> None:
        plan, sizes, free = self._plan, self._sizes, self._space.free
        others = []
        if snapshots := min(plan.snapshots, sizes.most_snapshots):
            others.append(f"snapshots of {_size(sizes.snapshot)} ({snapshots} at most)")
        if sizes.samples:
            others.append(f"about {_size(sizes.samples)} of samples")
        export = f"an export of {_size(sizes.export)}"
        where = "Drive" if self._space.is_on_drive else "its folder"
        sentences = [
            f"The run writes a checkpoint of {_size(self.checkpoint_bytes)} to {where} {self._when()}.",
            f"It also writes {', '.join(others)} and {export}." if others else f"It also writes {export}.",
        ]
        if free is not None:
            sentences.append(f"{_size(free)} is free.")
        if sizes.samples and not self._keeps_every_gallery:
            sentences.append("There is no room to keep every gallery's weights for export.")
        if not self._every and not plan.is_short:
            sentences.append("For a shorter interval, set checkpoint_every.")
        say(" ".join(sentences), is_detail=True)
        if drawbacks := self._drawbacks():
            say(self._warning(list(drawbacks.values())))

    def announce_long_interval(self, seconds_a_step: float) -> None:
        if self._every or self._knows_the_speed:
            return
        self._knows_the_speed = True
        if (seconds := self._plan.spacing * seconds_a_step) <= DEFAULT_SECONDS:
            return
        say(
            f"At this speed, checkpoints are about {round(seconds / 60)} minutes apart, for lack of space. "
            f"{drive.make_room(self._folder)}, and run the cell again, or set checkpoint_every."
        )

    @property
    def _keeps_every_gallery(self) -> bool:
        return self._plan.snapshots >= max(1, self._sizes.most_snapshots)

    def _needs(self, step: int, is_saving: bool) -> Needs:
        most_at_once = None if self._space.is_on_drive else max(1, KEPT + 2 - self._space.checkpoints)
        return Needs(self._sizes, self._bytes, self._steps, self._every, step, is_saving, most_at_once)

    def _when(self) -> str:
        spacing = self._plan.spacing
        if self._every:
            return f"every {max(self._every, spacing)} steps"
        when = f"about every {DEFAULT_SECONDS // 60} minutes"
        if spacing == 1:
            return when
        why = "for lack of space" if self._plan.is_short else "so that its writes take at most half of the free space"
        return f"{when} but at least {spacing} steps apart, {why}"

    def _drawbacks(self) -> dict[str, str]:
        """What the lack of space costs the user, by a name under which it is said only once."""
        plan, drawbacks = self._plan, {}
        if self._every and plan.spacing > self._every:
            drawbacks["spacing"] = (
                f"A checkpoint every {self._every} steps will not fit, so they are {plan.spacing} steps apart."
            )
        elif not self._every and plan.spacing > max(1, self._steps * RISKY_SHARE):
            drawbacks["spacing"] = f"A disconnect can cost {plan.spacing} of the {self._steps} steps."
        if plan.content is not Content.WHOLE:
            held = "the weights' average" if self._config.ema else "the weights"
            drawbacks["weights"] = (
                f"Checkpoints hold {held} alone, since a whole one takes {_size(self._bytes[Content.WHOLE])}. "
                "Resuming from one is not exact: the optimizer starts afresh."
            )
        if plan.content is Content.ROUNDED:
            drawbacks["rounded"] = "Those before the end are rounded to fp16."
        if not plan.fits:
            drawbacks["fits"] = (
                "Not every checkpoint will fit, so a disconnect may cost the steps since the last that did."
            )
        if not plan.export:
            drawbacks["no export"] = f"No room is left for the export of {_size(self._sizes.export)}."
        elif plan.export < self._sizes.export:
            drawbacks["export"] = 'There is room for only one export, with precision="fp16".'
        return drawbacks

    def _tell_of_change(self, before: SavingPlan, step: int) -> None:
        drawbacks = self._drawbacks()
        if step >= self._steps:
            # Only the last checkpoint and the export are left to speak of.
            drawbacks = {name: text for name, text in drawbacks.items() if name not in ("spacing", "rounded")}
        if new := [text for name, text in drawbacks.items() if name not in self._told]:
            self._told |= drawbacks.keys()
            say(self._warning(new))
        elif before.content is not Content.WHOLE and self._plan.content is Content.WHOLE:
            self._told.clear()
            say("There is room for whole checkpoints again, from which resuming is exact.")

    def _warning(self, drawbacks: list[str]) -> str:
        remedy = drive.make_room(self._folder)
        if self._space.checkpoints > 1:
            remedy += " (this run's older checkpoints can go)"
        if not self._saved_step:
            if self._config.is_full_fine_tune:
                remedy += ', or train a LoRA (adapter="lora"), which is far smaller'
            else:
                remedy += ", or lower rank"
        return warning(f"only {_size(self._space.free or 0)} is free. {' '.join(drawbacks)} {remedy}.")


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")
