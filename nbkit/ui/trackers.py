"""TensorBoard and Weights & Biases as listeners. One that is missing or fails costs a line, and never the run."""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from nbkit.config import Config
from nbkit.errors import Error
from nbkit.storage.files import write_file
from nbkit.storage.run_folder import RunFolder
from nbkit.training.events import Event, Note, Report, RunReturned
from nbkit.training.gallery import Gallery
from nbkit.training.history import StepRecord

WANDB_SECONDS_TO_CONNECT = 20


class Tracker(Protocol):
    def log_step(self, record: StepRecord) -> None: ...

    def log_gallery(self, gallery: Gallery) -> None: ...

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

    def log_gallery(self, gallery: Gallery) -> None:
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
        id_file = folder / "wandb-id.txt"
        if not (id_file.is_file() and id_file.read_bytes().isalnum()):
            write_file(id_file, secrets.token_hex(8).encode())
        self._image = wandb.Image
        self._run = wandb.init(
            project=config.tracker_project,
            name=folder.parent.name,
            id=id_file.read_text(),
            resume="allow",
            reinit="finish_previous",
            config=config.model_dump(mode="json"),
            allow_val_change=True,
            settings=wandb.Settings(init_timeout=WANDB_SECONDS_TO_CONNECT, console="off", quiet=True),
        )
        # W&B's own step cannot go back, as a resumed run's does.
        self._run.define_metric("*", step_metric="step")

    def log_step(self, record: StepRecord) -> None:
        self._run.log({"step": record.step, "loss": record.loss, "learning_rate": record.learning_rate})

    def log_gallery(self, gallery: Gallery) -> None:
        images = [self._image(sample.image, caption=sample.prompt) for sample in gallery]
        self._run.log({"step": gallery[0].step, "samples": images})

    def close(self) -> None:
        self._run.finish()


TRACKERS: dict[str, Callable[[Config, Path], Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


class TrackerListener:
    """Opens its tracker when there is something to log, so a refused run, or a second process, opens none."""

    def __init__(self, name: str, config: Config, report: Report) -> None:
        self._name, self._config, self._report = name, config, report
        self._tracker: Tracker | None = None
        self._failed = False

    def __call__(self, event: Event) -> None:
        if self._failed:
            return
        try:
            match event:
                case StepRecord():
                    self._opened().log_step(event)
                case Gallery() if event:
                    self._opened().log_gallery(event)
                case RunReturned() if self._tracker:
                    tracker, self._tracker = self._tracker, None
                    tracker.close()
        except Exception as error:
            self._failed = True
            self._report(Note(f"Training goes on without {self._name}: {self._cause(error)}."))

    def _opened(self) -> Tracker:
        self._tracker = self._tracker or TRACKERS[self._name](self._config, RunFolder(self._config.output).logs)
        return self._tracker

    def _cause(self, error: Exception) -> str:
        if isinstance(error, ModuleNotFoundError):
            return f"it is not installed; run pip install {self._name}"
        # A library's own message might quote a key.
        return str(error).rstrip(".") if isinstance(error, Error) else f"it failed with {type(error).__name__}"
