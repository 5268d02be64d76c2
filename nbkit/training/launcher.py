"""Training on several GPUs from a notebook: torch's launcher starts a fresh `nbkit.worker` for each.

The first reports its events as pickles on stdout. All of them stop and save when stdin closes, as it also does when
the kernel dies.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

import psutil

from nbkit import demo, events, runtime
from nbkit.adapters import ADAPTERS
from nbkit.config import Config
from nbkit.config.privacy import without_tokens
from nbkit.errors import Error, labels_on_screen
from nbkit.families.base import Family
from nbkit.interrupts import is_asked_to_stop
from nbkit.objectives import objective_of
from nbkit.training.status import StatusChange, StatusRelay

JOB, FAILURE = "job.pickle", "failure"
_ENDED = "ended"


@dataclass(frozen=True)
class Job:
    settings: dict[str, Any]
    steps: int | None
    # In seconds since 1970.
    deadline: float | None
    labels: dict[str, str]


@dataclass(frozen=True)
class Done:
    """The first process has saved, and the others have nothing to save."""


def gpus_for(config: Config, family: Family) -> int:
    """How many a notebook's run can use. Fresh processes would not know a class that the notebook has defined."""
    kinds = type(family), type(objective_of(config)), ADAPTERS.get(config.adapter, Config)
    is_built_in = all(kind.__module__.startswith("nbkit.") for kind in kinds)
    return runtime.gpu_count() if runtime.notebook_shell() and is_built_in and config.model != demo.NAME else 1


def launch(config: Config, count: int, steps: int | None, deadline: float | None) -> None:
    """Returns when no process is left, and raises what the first of them to fail did."""
    with tempfile.TemporaryDirectory() as name:
        folder, relay = Path(name), StatusRelay()
        (folder / JOB).write_bytes(pickle.dumps(Job(config.model_dump(), steps, deadline, labels_on_screen)))
        with _started(count, folder) as (stdin, reports):
            report: object = None
            while report != _ENDED:
                if is_asked_to_stop():
                    stdin.close()
                try:
                    report = reports.get(timeout=0.1)
                except Empty:
                    continue
                if isinstance(report, Done):
                    return
                if report != _ENDED:
                    events.emit(relay.applied(report) if isinstance(report, StatusChange) else report)
        if not is_asked_to_stop():
            raise _failure(folder)
        events.say("Stopped. No file is harmed; run the cell again to carry on.")


@contextmanager
def _started(count: int, folder: Path) -> Iterator[tuple[IO[bytes], SimpleQueue[object]]]:
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", *meeting]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), runtime.STOP_BUTTON: runtime.how_to_stop()}
    events.advance(f"Starting {count} processes", 0, None)
    with (folder / "log").open("wb") as log:
        # In a session of its own, because Jupyter sends Stop to the kernel's whole process group.
        launcher = psutil.Popen(
            [*command, "-m", "nbkit.worker", str(folder)],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    reports = SimpleQueue[object]()
    try:
        threading.Thread(target=_read, args=[launcher.stdout, reports], daemon=True).start()
        yield launcher.stdin, reports
    finally:
        processes = [launcher]
        with suppress(psutil.Error):
            launcher.suspend()  # or it might start one more
            processes += launcher.children(recursive=True)
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        launcher.stdin.close()
        # A GPU's memory is free only when its process has ended.
        for process in processes:
            with suppress(psutil.Error):
                while process.status() != psutil.STATUS_ZOMBIE:
                    psutil.wait_procs([process], timeout=0.05)
        launcher.wait()


def _read(pipe: IO[bytes], reports: SimpleQueue[object]) -> None:
    with pipe, suppress(Exception):
        while True:
            reports.put(pickle.load(pipe))
    reports.put(_ENDED)


def _failure(folder: Path) -> Error:
    if failures := sorted(folder.glob(f"{FAILURE}-*")):
        return Error(failures[0].read_text())
    log = without_tokens((folder / "log").read_text(errors="replace"))
    cause = "was killed, probably because the host's memory ran out" if "SIGKILL" in log else "ended unexpectedly"
    return Error(
        f"A training process {cause}. Run this again to carry on from the last checkpoint. To use one GPU, restart, "
        f"and first run %env CUDA_VISIBLE_DEVICES=0.\n{log[-1500:]}"
    )
