"""Sends what changes in a runs folder to its bucket on the Hub, from a thread that retries until it has worked.

It stands behind the background writer, where Drive's own uploads do. Unlike those, each of its uploads is confirmed.
"""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from nbkit.errors import Error
from nbkit.events import advance, say, warning
from nbkit.storage.bucket import Bucket, BucketError
from nbkit.storage.drive import BYTES_A_SECOND
from nbkit.storage.mirror import Mirror, mirror_of

# An upload takes about six calls, and a free account has 1,000 in five minutes.
SECONDS_BETWEEN_UPLOADS, SECONDS_BETWEEN_LISTS = 3.0, 20.0
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 2.0, 60.0
# How long `wait` lets uploads fail, unless it is given another time.
PATIENCE_SECONDS = 60.0
# A resume needs nothing in these folders but the newest checkpoint. The rest goes after it, this much at a time.
_BULK, BULK_BYTES = ("cache", "snapshots", "exports", "checkpoints"), 256 * 2**20
_TYPED = ("/captions.jsonl", "/dropped.json")


class Uploader:
    def __init__(self, mirror: Mirror) -> None:
        self.mirror, self._bucket = mirror, Bucket(mirror.bucket.name, in_background=True)
        # Why uploads fail, or None while they work.
        self.failure: str | None = None
        self.messages: deque[str] = deque()
        self._sending: Mapping[str, os.stat_result] = {}
        self._bytes_a_second = float(BYTES_A_SECOND)
        self._watched: set[Path] = set()
        self._watched_at = self._due = self._allowed_from = 0.0
        self._lock, self._is_woken = threading.Lock(), False
        self._thread: threading.Thread | None = None

    def is_uploaded(self, path: Path) -> bool:
        return self.mirror.is_uploaded(path)

    def knows(self, path: Path) -> bool:
        """Whether it has arrived is not known of a file that is on its way."""
        return self.mirror.name_of(path) not in self._sending

    def seconds_for(self, size: int) -> float:
        """Until what is on its way has arrived, and then this many bytes."""
        return (size + _size(self._sending)) / self._bytes_a_second

    def watch(self, folder: Path) -> None:
        """Has the bucket's list of this folder read again, unless it was a moment ago."""
        if time.monotonic() - self._watched_at > SECONDS_BETWEEN_LISTS:
            self._watched_at = time.monotonic()
            self._watched.add(folder)
            self.wake()

    def wake(self) -> None:
        """Something in the folder has changed."""
        with self._lock:
            self._is_woken = True
            if not self._is_busy:
                self._thread = threading.Thread(target=self._work, name="nbkit uploader", daemon=True)
                self._thread.start()

    def wait(self, patience: float | None = None) -> bool:
        """Returns whether the bucket has everything. It gives up when uploads have failed for `patience` seconds."""
        self._due = 0.0
        self.wake()
        return self._wait_until_idle(PATIENCE_SECONDS if patience is None else patience)

    def _wait_until_idle(self, patience: float) -> bool:
        advance(task := f"Uploading to {self._bucket.name}", 0, None)
        worked_at = time.monotonic()
        # An attempt that is under way may take any time. Each failure puts `_allowed_from` forward.
        while self._is_busy and not (self.failure and self._allowed_from > worked_at + patience):
            if not self.failure:
                self._due, worked_at = 0.0, time.monotonic()
            time.sleep(0.01)
        advance(task, 1, None)
        while self.messages:
            say(self.messages.popleft())
        return not self._is_busy

    @property
    def _is_busy(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def _work(self) -> None:
        failures = 0
        while True:
            while time.monotonic() < max(self._due, self._allowed_from):
                time.sleep(0.02)
            with self._lock:
                if not self._is_woken:
                    self._thread = None
                    return
                self._is_woken = False
            try:
                with FileLock(f"{self.mirror.index}.lock"):
                    self._send_next()
            except Exception as error:
                self._is_woken, failures = True, failures + 1
                self._due = time.monotonic() + min(LAST_RETRY_SECONDS, FIRST_RETRY_SECONDS * 2 ** min(9, failures - 1))
                self._allowed_from = time.monotonic() + getattr(error, "retry_after", 0)
                # One failure may be only a file that was pruned on its way.
                if failures > 1 or self._allowed_from > self._due:
                    self._failed(error)
            else:
                if self.failure:
                    self.messages.append(f"{self._bucket.name} takes files again.")
                self.failure, failures = None, 0

    def _send_next(self) -> None:
        mirror, bucket = self.mirror, self._bucket
        for folder in [*self._watched]:
            asked_at, files = time.time(), bucket.files(f"{mirror.name_of(folder)}/")
            if not files and mirror.names_under(folder):
                # The run was deleted there while it trains here. Its newest checkpoint alone would be no run.
                mirror.forget(folder.parent, asked_at)
            mirror.take_list(folder, files, asked_at)
            self._watched.discard(folder)
        # A pruned checkpoint goes first, to make room. Any other file may have moved, and goes once that has arrived.
        discarded, unsent = mirror.discarded(), mirror.unsent()
        self._delete([name for name in discarded if _folder_of(name) == "checkpoints"])
        if unsent:
            self._upload(_most_urgent(unsent))
            self._is_woken, self._due = True, time.monotonic() + SECONDS_BETWEEN_UPLOADS
        self._delete([name for name in discarded if _folder_of(name) != "checkpoints"])

    def _upload(self, files: Mapping[str, os.stat_result]) -> None:
        self._bucket.require_private()
        # Another machine may have written one of the user's lists since.
        for file in self._bucket.among([name for name in files if name.endswith(_TYPED)]):
            if not self.mirror.has_seen(file):
                self._bucket.copy(file, f"{file.path}.before-{file.xet_hash[:8]}")
        self._sending, started = files, time.monotonic()
        try:
            there = self._bucket.upload({name: self.mirror.root / name for name in files}, _size(files))
            arrived = [file for file in there if file.size == files[file.path].st_size]
            self.mirror.record_uploads(arrived, files)
        finally:
            self._sending = {}
        if len(arrived) < len(files):
            raise BucketError("Hugging Face has not kept every file", "Your storage there may be full.")
        # The time of a small upload is that of its calls.
        if _size(files) > BYTES_A_SECOND:
            self._bytes_a_second = _size(files) / (time.monotonic() - started)

    def _delete(self, names: list[str]) -> None:
        if names:
            self._bucket.delete(names)
            self.mirror.record_deletions(names)

    def _failed(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, Error) else f"An upload failed with {type(error).__name__}."
        if not self.failure:
            self.messages.append(
                warning(
                    f"{self._bucket.name} IS NOT TAKING FILES. {cause} They wait on this machine, where they are lost "
                    "if this runtime ends, and are sent again until they arrive."
                )
            )
        self.failure = cause


def _size(files: Mapping[str, os.stat_result]) -> int:
    return sum(status.st_size for status in files.values())


def _folder_of(name: str) -> str | None:
    return next((part for part in name.split("/")[1:-1] if part in _BULK), None)


def _most_urgent(unsent: Mapping[str, os.stat_result]) -> dict[str, os.stat_result]:
    """The newest checkpoint goes together with its receipt, its samples and the inputs, so none arrives without."""
    bulk = {name: _BULK.index(folder) for name in unsent if (folder := _folder_of(name))}
    chosen = {name: status for name, status in unsent.items() if name not in bulk}
    newest_first = sorted(bulk, key=lambda name: -unsent[name].st_mtime_ns)
    if chosen:
        checkpoints = [name for name in newest_first if _folder_of(name) == "checkpoints"]
        return chosen | {name: unsent[name] for name in checkpoints[:1]}
    for name in sorted(newest_first, key=bulk.__getitem__):
        if not chosen or _size(chosen) + unsent[name].st_size <= BULK_BYTES:
            chosen[name] = unsent[name]
    return chosen


_uploaders: dict[Mirror, Uploader] = {}


def uploader_of(path: Path) -> Uploader | None:
    """None for a path that is in no runs folder on the Hub."""
    if not (mirror := mirror_of(path)):
        return None
    return _uploaders.get(mirror) or _uploaders.setdefault(mirror, Uploader(mirror))


def all_uploaders() -> list[Uploader]:
    return [*_uploaders.values()]


@atexit.register
def wait_at_exit() -> None:
    """A script may end right after its export."""
    for uploader in all_uploaders():
        if uploader._is_busy and not uploader._wait_until_idle(PATIENCE_SECONDS):
            say(warning(f"files in {uploader.mirror.root} are not on the Hub. nbkit.connect_hub() sends them."))
