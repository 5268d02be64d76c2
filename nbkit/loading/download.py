"""Large files of a Hub model, downloaded in order by `hf_hub_download` while the caller loads those that have arrived.

The call runs in a child process, because a thread could not be stopped: the library sleeps through rate limits that
last minutes, and Xet does not return to Python until it has finished. Progress is shown from the caller's thread.
"""

import logging
import math
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

from huggingface_hub import constants
from huggingface_hub.hf_api import RepoSibling

from nbkit import network
from nbkit.errors import Error
from nbkit.events import advance
from nbkit.interrupts import stop_if_asked
from nbkit.loading.room import MB

# After this many seconds without a byte from Xet, plain HTTP takes over.
XET_TIMEOUT = 60.0
# The host memory that hf_xet's buffers may take. Newer versions take less on a small machine.
BUFFER_BYTES = 2500 * MB
_POLL_SECONDS = 0.1


class Downloads:
    """Call `wait_for` on each of the files in order, and `close` in any case."""

    def __init__(self, repo_id: str, commit: str, files: dict[str, RepoSibling]) -> None:
        self._repo_id, self._commit, self._waiting = repo_id, commit, files
        self._uses_xet = not constants.HF_HUB_DISABLE_XET
        self._worker: _Worker | None = None
        self._received = 0

    def wait_for(self, name: str) -> None:
        if name in self._waiting:
            self._received = 0
            network.request(self._repo_id, lambda token: self._attempt(name, token), received=lambda: self._received)
            del self._waiting[name]

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def _attempt(self, name: str, token: network.Token) -> None:
        if not self._worker:
            checksums = {name: file.lfs and file.lfs.sha256 for name, file in self._waiting.items()}
            arguments = {"repo_id": self._repo_id, "revision": self._commit, "token": token}
            self._worker = _Worker((checksums, arguments), self._uses_xet)
        try:
            self._follow(self._worker, name, self._waiting[name].size)
        except Exception as error:
            self.close()
            if isinstance(error, Error) or not self._uses_xet:
                raise
            # Xet's errors do not name their cause. Plain HTTP either works, or does name it.
            self._uses_xet = False
            self._attempt(name, token)

    def _follow(self, worker: "_Worker", name: str, size: int | None) -> None:
        task = f"Downloading {name}"
        # Until the transfer starts, the library may be waiting for another process that downloads the same file.
        has_started, silence, shown = False, 0.0, -1
        while True:
            stop_if_asked()
            try:
                (kind, value), silence = worker.reports.get(timeout=_POLL_SECONDS), 0.0
            except Empty:
                kind, silence = None, silence + _POLL_SECONDS
            match kind:
                case "started":
                    self._received, length, free = value
                    has_started, size = True, size or length or 0
                    self._require_room(name, size - self._received, free)
                case "received":  # Xet reports two counts: the bytes transferred, and those written.
                    self._received = max(self._received, value)
                case "waiting":
                    logging.getLogger("nbkit").warning("Downloading %s: %s", name, value)
                case "failed":
                    for error, cause in pairwise(value):
                        error.__cause__ = cause
                    raise value[0] if value else ChildProcessError()
                case None if self._uses_xet and has_started and silence > XET_TIMEOUT:
                    raise TimeoutError
            total = max(1, math.ceil((size or 0) / MB))
            if kind == "done":
                return advance(task, total, total, "MB")
            if size and (done := min(self._received // MB, total - 1)) != shown:
                advance(task, shown := done, total, "MB")

    def _require_room(self, name: str, needed: int, free: int | None) -> None:
        """The library only warns."""
        if free is not None and free < needed:
            raise Error(
                f"The disk is too full for {self._repo_id}: {name} needs {math.ceil(needed / MB):,} MB more in "
                f"{constants.HF_HUB_CACHE}, which has {free // MB:,} MB free. Delete other models there, or set "
                "HF_HOME to a larger disk, and run this again."
            )


class _Worker:
    """A running `download_process.py`. Its job goes through a pipe, so the token is in no command line."""

    def __init__(self, job: object, uses_xet: bool) -> None:
        settings = {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "HF_ENDPOINT": constants.ENDPOINT,
            "HF_HUB_CACHE": str(constants.HF_HUB_CACHE),
            "HF_HUB_DISABLE_XET": str(int(not uses_xet)),
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("download_process.py")],
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Jupyter sends Stop to the kernel's whole process group.
        )
        assert self._process.stdin
        os.write(self._process.stdin.fileno(), pickle.dumps(job))
        self.reports = SimpleQueue[tuple[str, Any]]()
        self._reader = threading.Thread(target=self._read, args=[self._process.stdout], daemon=True)
        self._reader.start()

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        # A process that was forked since, such as a data loader, may hold the pipe open.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self._process.kill()
        self._process.wait()
        self._reader.join()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe, suppress(Exception):
            while True:
                self.reports.put(pickle.load(pipe))
        self.reports.put(("failed", []))
