"""The program that `training/launcher.py` starts for each GPU."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import IO

# A status follows every step, and a dashboard shows one a second.
SECONDS_BETWEEN_STATUSES = 0.5


def stop_when_stdin_closes() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGINT)


def work(folder: Path, pipe: IO[bytes]) -> int:
    from nbkit import Config, Error, errors, events
    from nbkit.config.privacy import without_tokens
    from nbkit.trainer import LaunchedTrainer
    from nbkit.training.launcher import FAILURE, JOB, Done, Job
    from nbkit.training.status import RunChosen, RunReached, RunReturned, Status, StatusRelay

    relay, due = StatusRelay(), 0.0
    skipped: Status | None = None

    def send(report: object) -> None:
        with suppress(BrokenPipeError):  # The kernel has died, and the run must still be saved.
            pickle.dump(report, pipe)
            pipe.flush()

    def listen(event: object) -> None:
        nonlocal due, skipped
        if isinstance(event, Status):
            skipped = event
        if skipped and (event is not skipped or time.monotonic() >= due):
            send(relay.change_to(skipped))
            skipped, due = None, time.monotonic() + SECONDS_BETWEEN_STATUSES
        if not isinstance(event, Status | RunChosen | RunReached | RunReturned):
            send(event)

    job: Job = pickle.loads((folder / JOB).read_bytes())
    errors.labels_on_screen.update(job.labels)
    events.listen(listen)
    try:
        trainer = LaunchedTrainer(Config(**job.settings))
        trainer.run(job.steps, minutes=job.deadline and max(0, job.deadline - time.time()) / 60)
    except Exception as error:
        text = str(error) if isinstance(error, Error) else f"A training process failed.\n{traceback.format_exc()}"
        # The others fail soon after it, for lack of it.
        (folder / f"{FAILURE}-{time.time_ns()}").write_text(without_tokens(text))
        return 1
    if os.environ["RANK"] == "0":
        send(Done())
    return 0


def main() -> None:
    # First, so that nothing that a library prints gets among the reports.
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=stop_when_stdin_closes, daemon=True).start()
    status = 1
    try:
        status = work(Path(sys.argv[1]), pipe)
    except Exception:
        traceback.print_exc()
    finally:
        # A usual exit can wait for ever for a process that has gone.
        os._exit(status)


if __name__ == "__main__":
    main()
