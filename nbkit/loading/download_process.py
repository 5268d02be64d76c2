"""The program that `download.py` starts: `hf_hub_download` for each of a list of files.

It reads its job from stdin, reports on stdout as pickled (kind, value) pairs, and ends when stdin closes. It imports
nothing of nbkit, so that it starts quickly.
"""

import hashlib
import logging
import os
import pickle
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download
from tqdm import tqdm


def report(kind: str, value: object = None) -> None:
    os.write(1, pickle.dumps((kind, value)))


class Bar(tqdm):
    # Whether this file's first bytes were left by an earlier process.
    has_resumed = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options | {"disable": True})
        Bar.has_resumed |= self.n > 0
        disk = shutil.disk_usage(constants.HF_HUB_CACHE)
        report("started", (self.n, self.total, disk.free if disk.total else None))

    def update(self, n: float = 1) -> None:
        if n:
            self.n += n
            report("received", int(self.n))


class Retries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The library's other warnings may quote a signed URL.
        if "[Retry " in record.getMessage():
            report("waiting", record.getMessage())


def download(name: str, sha256: str | None, arguments: dict[str, Any]) -> None:
    Bar.has_resumed = False
    path = Path(hf_hub_download(filename=name, tqdm_class=Bar, **arguments))
    if Bar.has_resumed and sha256:  # The library checks only the length.
        with path.open("rb") as file:
            is_intact = hashlib.file_digest(file, "sha256").hexdigest() == sha256
        if not is_intact:
            path.resolve().unlink()
            hf_hub_download(filename=name, tqdm_class=Bar, **arguments)


def causes(error: BaseException | None) -> list[BaseException]:
    """Pickling drops `__cause__`, and some exceptions cannot be unpickled."""
    chain = []
    while error:
        with suppress(Exception):
            chain.append(pickle.loads(pickle.dumps(error)))
        error = error.__cause__
    return chain


def end_when_stdin_closes() -> None:
    """On KeyboardInterrupt the library deletes its temporary file. Some versions do not notice it under Xet."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(1)
    os._exit(1)


def main() -> None:
    checksums, arguments = pickle.load(sys.stdin.buffer)
    sys.stdout = sys.stderr
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=end_when_stdin_closes, daemon=True).start()
    logging.getLogger("huggingface_hub").addHandler(Retries())
    try:
        for name, sha256 in checksums.items():
            download(name, sha256, arguments)
            report("done")
    except Exception as error:
        report("failed", causes(error))


if __name__ == "__main__":
    main()
