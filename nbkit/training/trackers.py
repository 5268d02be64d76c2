"""TensorBoard and Weights & Biases. One that is missing or fails costs a line, and never the run."""

import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from nbkit.config import Config
from nbkit.errors import Error
from nbkit.events import say
from nbkit.runtime import how_to_install
from nbkit.storage import drive
from nbkit.storage.files import write_file
from nbkit.storage.history import StepRecord
from nbkit.storage.mirror import fetch
from nbkit.storage.run import Run
from nbkit.storage.samples import Sample
from nbkit.storage.settings import portable_settings, shareable

WANDB_SECONDS_TO_CONNECT = 20


class Tracker(Protocol):
    def log_step(self, record: StepRecord) -> None: ...

    def log_gallery(self, gallery: Sequence[Sample]) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class _QuietAboutTensorBoard:
    """Its thread's exception is raised again at the next call, and is reported in a line from there."""

    otherwise: Callable[[threading.ExceptHookArgs], object]

    def __call__(self, failure: threading.ExceptHookArgs) -> None:
        if not type(failure.thread).__module__.startswith("tensorboard."):
            self.otherwise(failure)


class TensorBoard:
    def __init__(self, config: Config, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # With a short queue, a drive that hangs would hold up the training.
        self._writer = SummaryWriter(str(folder), max_queue=2**20)
        if not isinstance(threading.excepthook, _QuietAboutTensorBoard):
            threading.excepthook = _QuietAboutTensorBoard(threading.excepthook)

    def log_step(self, record: StepRecord) -> None:
        self._writer.add_scalar("loss", record.loss, record.step)
        self._writer.add_scalar("learning_rate", record.learning_rate, record.step)

    def log_gallery(self, gallery: Sequence[Sample]) -> None:
        for sample in gallery:
            self._writer.add_image(
                f"samples/seed {sample.seed}", np.array(sample.image), sample.step, dataformats="HWC"
            )

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, config: Config, folder: Path) -> None:
        import wandb

        # Left to itself, wandb would wait for a key to be typed.
        if wandb.setup().settings.mode in ("online", "shared") and not wandb.api.api_key:
            raise Error("it is not logged in; run wandb.login(), or set WANDB_MODE=offline")
        # One nbkit run is one W&B run, over any number of runtimes.
        fetch(id_file := folder / "wandb-id.txt")
        if not (id_file.is_file() and id_file.read_bytes().isalnum()):
            write_file(id_file, secrets.token_hex(8).encode())
        self._image = wandb.Image
        self._run = wandb.init(
            project=config.tracker_project,
            name=folder.parent.name,
            id=id_file.read_text(),
            resume="allow",
            reinit="finish_previous",
            config=shareable(config.model_dump(mode="json", exclude={"output"}) | portable_settings(config)),
            allow_val_change=True,
            settings=wandb.Settings(init_timeout=WANDB_SECONDS_TO_CONNECT, console="off", quiet=True),
        )
        # W&B's own step cannot go back, as a resumed run's does.
        self._run.define_metric("*", step_metric="step")

    def log_step(self, record: StepRecord) -> None:
        self._run.log({"step": record.step, "loss": record.loss, "learning_rate": record.learning_rate})

    def log_gallery(self, gallery: Sequence[Sample]) -> None:
        images = [self._image(sample.image, caption=sample.prompt) for sample in gallery]
        self._run.log({"step": gallery[0].step, "samples": images})

    def close(self) -> None:
        self._run.finish()


TRACKERS: dict[str, Callable[[Config, Path], Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


class Trackers:
    """Opens each when there is something to log, so a refused run opens none."""

    def __init__(self, config: Config, run: Run) -> None:
        self._config, self._folder = config, run.logs
        # Those that have not failed. Of several processes, only the main one logs.
        self._trackers: dict[str, Tracker | None] = dict.fromkeys(() if run.read_only else config.trackers)

    def log_step(self, record: StepRecord) -> None:
        for name in list(self._trackers):
            with self._surviving(name):
                self._opened(name).log_step(record)

    def log_gallery(self, gallery: Sequence[Sample]) -> None:
        for name in list(self._trackers):
            with self._surviving(name):
                self._opened(name).log_gallery(gallery)

    def close(self) -> None:
        for name, tracker in list(self._trackers.items()):
            self._trackers[name] = None
            with self._surviving(name):
                if tracker:
                    tracker.close()

    def _opened(self, name: str) -> Tracker:
        if not (tracker := self._trackers[name]):
            drive.require_connected(self._folder)
            tracker = self._trackers[name] = TRACKERS[name](self._config, self._folder)
        return tracker

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # A library's own message might quote a key.
            cause = str(error).rstrip(".") if isinstance(error, Error) else f"it failed with {type(error).__name__}"
            if isinstance(error, ModuleNotFoundError):
                cause = f"it is not installed; run {how_to_install(name)}"
            del self._trackers[name]
            say(f"Training goes on without {name}: {cause}.")
