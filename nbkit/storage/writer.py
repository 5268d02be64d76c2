"""The background writer: it gets files into a run folder without holding up training, or losing them if Drive fails.

A thread writes them in order. What cannot be written to the run folder is kept on the local disk, in a folder of the
same layout, and copied over later. The thread only queues its messages, because Colab may drop what threads display.
"""

import errno
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nbkit.errors import Error
from nbkit.events import say, warning
from nbkit.runtime import machine_folder
from nbkit.storage import drive
from nbkit.storage.files import cause, listed, make_way, read_chunks, remove_if_same, write_chunks
from nbkit.storage.mirror import PARTIAL, fetch
from nbkit.storage.uploader import uploader_of

# Files that wait in the host's memory, of which Colab has 12.7 GB. Beyond this they wait on the local disk.
MEMORY_BYTES = 2 * 2**30
RETRY_SECONDS = 30.0
# A mount that drops can hang instead of failing.
STALL_SECONDS = 60.0
# Assumed, for a run that must stop in time.
DISK_BYTES_A_SECOND, UPLOAD_CALLS_SECONDS = 50 * 10**6, 10.0
_NO_ANSWER = "it does not answer"


@dataclass
class _Job:
    do: Callable[[], object]
    # For a file that is held in memory: how to keep it on the local disk instead, and its size.
    rescue: Callable[[], None] | None = None
    size: int = 0


def local_folder(folder: Path) -> Path:
    return machine_folder("unsent").joinpath(*(part.strip("/\\:") for part in folder.parts))


class BackgroundWriter:
    def __init__(self, folder: Path) -> None:
        self.folder, self.local = folder, local_folder(folder)
        # Why writes to the run folder fail, or None while they work.
        self.failure: str | None = None
        # The size of all files so far, whether or not they have arrived or been deleted since.
        self.sent_bytes = 0
        # What takes the folder's files off this machine: Drive's own queue, or an uploader to the Hub.
        self.on_drive, self.on_hub = drive.queue_of(folder), uploader_of(folder)
        self.uploads = self.on_hub or self.on_drive
        self._faults_reported: set[str] = set()
        self._last_write_worked = True
        self._jobs: deque[_Job] = deque()
        self._messages: deque[str] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._progressed_at = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def seconds_to_keep(self, size: int) -> float:
        """An estimate of the time until a file of this size would be safe."""
        seconds = size / DISK_BYTES_A_SECOND
        return seconds + UPLOAD_CALLS_SECONDS + self.uploads.seconds_for(size) if self.uploads else seconds

    def send(self, name: str, content: bytes) -> None:
        self.send_chunks(name, lambda: [content], len(content))

    def send_chunks(
        self,
        name: str,
        chunks: Callable[[], Iterable[bytes]],
        size: int,
        add_checksum: bool = False,
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """Returns once the chunks are copied. The write is dropped if `wanted()` is false when it is due."""
        self.sent_bytes += size
        if self._is_stalled() or size + sum(job.size for job in list(self._jobs)) > MEMORY_BYTES:
            try:
                # Training waits for this, and a local disk reports its failures.
                write_chunks(self.local / name, chunks(), add_checksum, read_back=False)
                self.submit(lambda: self._deliver(name) if wanted() else (self.local / name).unlink(missing_ok=True))
            except OSError:
                self._write(name, chunks, add_checksum)
            return
        held = list(chunks())
        self._add(
            _Job(
                do=lambda: self._write(name, lambda: held, add_checksum) if wanted() else None,
                rescue=lambda: self._keep_locally(name, held, add_checksum),
                size=size,
            )
        )

    def write_now(self, name: str, write: Callable[[Path], None], size: int) -> Path:
        """Have a file or a folder of about this size written now, and return where it went."""
        try:
            if not self.is_responsive():
                raise OSError(errno.ETIMEDOUT, _NO_ANSWER)
            target = self._target(name)
            # Over its quota Drive would take it into its cache, and never upload it.
            if self.on_drive:
                self._require_room(size)
            write(target)
            self.sent_bytes += size
            if self.on_drive:
                self.on_drive.add(size)
            return self.folder / name
        except OSError as error:
            try:
                write(self.local / name)
            except OSError:
                remedy = f"{drive.make_room(self.folder)}, and try again."
                raise Error(f"Cannot write {self.folder / name}: {cause(error)}. {remedy}") from None
            # A notebook's "Run all" on a finished run exports again, and a second copy may not fit.
            if error.errno == errno.ENOSPC and remove_if_same(self.local / name, self.folder / name):
                return self.folder / name
            self._failed(cause(error))
            self.submit(lambda: None)  # starts the thread that retries
            return self.local / name

    def submit(self, action: Callable[[], object]) -> None:
        """Run this in the background, after everything sent so far."""
        self._add(_Job(action))

    def wait(self) -> None:
        """Wait until every file is in the run folder, or else on the local disk."""
        if self.failure:
            self.submit(self.retry_unsent)
        while self._jobs and not self._is_stalled():
            time.sleep(0.002)

    def flush(self) -> None:
        self.wait()
        self.report()

    def is_responsive(self) -> bool:
        """Probe the run folder from the thread, since a call to a dropped mount may never return."""
        self.submit(self._is_reachable)
        self.wait()
        return not self._is_stalled()

    def report(self) -> None:
        """Show the messages that the thread has queued."""
        self._is_stalled()
        for messages in (self._messages, self.on_hub.messages if self.on_hub else None):
            while messages:
                say(messages.popleft())

    def listed(self, subfolder: str) -> list[Path]:
        """The files in the run folder and on the local disk. Local ones go first, so none is missed mid-copy."""
        local = listed(self.local / subfolder)
        there = [] if self._is_stalled() else listed(self.folder / subfolder)
        return list({path.name: path for path in (*local, *there)}.values())

    def find(self, path: Path) -> Path | None:
        """Where a file is now: on the local disk, or else in the run folder, which may hang."""
        name = path.relative_to(self.local if path.is_relative_to(self.local) else self.folder)
        fetch(self.folder / name)
        places = [self.local / name] if self._is_stalled() else [self.local / name, self.folder / name]
        with suppress(OSError):
            return next((place for place in places if place.exists()), None)
        return None

    def unsent(self) -> list[str]:
        """The files that wait on the local disk."""
        names = (Path(top, name).relative_to(self.local) for top, _, files in os.walk(self.local) for name in files)
        return sorted(name.as_posix() for name in names if not any(part.endswith(PARTIAL) for part in name.parts))

    def retry_unsent(self) -> None:
        # The newest checkpoint matters most, and there may be room for only one.
        for name in sorted(self.unsent(), key=lambda name: (name.startswith("checkpoints/"), name), reverse=True):
            self._deliver(name)
        if self.failure and self._last_write_worked and not self.unsent():
            self.failure = None
            self._messages.append(f"{self.folder} takes files again, and has everything that was kept on this machine.")

    def poll_uploads(self) -> None:
        for fault in sorted(self.on_drive.poll() if self.on_drive else ()):
            self._warn_once(fault)

    def _warn_once(self, fault: str) -> None:
        if fault not in self._faults_reported:
            self._faults_reported.add(fault)
            remedy = f"{drive.make_room(self.folder)}. " if fault == drive.FULL else ""
            self._messages.append(
                warning(
                    f"Drive has reported {fault}, so the newest files may not be uploaded. Older checkpoints "
                    f"are kept for longer. {remedy}Before you close the tab, run nbkit.flush_drive()."
                )
            )

    def _write(self, name: str, chunks: Callable[[], Iterable[bytes]], add_checksum: bool) -> None:
        try:
            self._write_there(name, chunks(), add_checksum)
        except OSError as error:
            self._failed(cause(error))
            self._keep_locally(name, chunks(), add_checksum)
        else:
            # An older unsent file of this name would later be copied over the new one.
            with suppress(OSError):
                (self.local / name).unlink()

    def _write_there(self, name: str, chunks: Iterable[bytes], add_checksum: bool = False) -> None:
        target = self._target(name)
        free = drive.free_bytes(self.folder) if self.on_drive else None
        write_chunks(target, chunks, add_checksum, self._progressed)
        self._last_write_worked = True
        if self.on_drive:
            size = target.stat().st_size
            if free is None or size <= free:
                self.on_drive.add(size, target)
            else:
                # It may never leave Drive's cache, however long it waits.
                self._warn_once(drive.FULL)

    def _require_room(self, size: int) -> None:
        if (free := drive.free_bytes(self.folder)) is not None and free < size:
            raise OSError(errno.ENOSPC, "No space left on device")

    def _keep_locally(self, name: str, chunks: Iterable[bytes], add_checksum: bool) -> None:
        try:
            write_chunks(self.local / name, chunks, add_checksum)
        except OSError as error:
            self._messages.append(
                warning(f"{name} is NOT SAVED: the local disk does not take it either ({cause(error)}).")
            )

    def _deliver(self, name: str) -> None:
        source = self.local / name
        try:
            if source.exists():
                # An attempt that fails halfway would add to Drive's Trash, and part of an exported folder is useless.
                whole = self.local.joinpath(*Path(name).parts[:2])
                self._require_room(sum(path.stat().st_size for path in (whole, *whole.rglob("*")) if path.is_file()))
                # Its name was chosen without sight of the run folder.
                if name.startswith("exports/"):
                    make_way(self._target(name), source)
                self._write_there(name, read_chunks(source))
                source.unlink(missing_ok=True)
        except OSError as error:
            self._failed(cause(error))

    def _target(self, name: str) -> Path:
        # A run folder that has gone is never made again: its drive may only be away.
        if not self._is_reachable():
            raise OSError(errno.ENOENT, "Drive is not connected" if drive.is_cut_off(self.folder) else "it is gone")
        return self.folder / name

    def _is_reachable(self) -> bool:
        with suppress(OSError):
            return self.folder.is_dir()
        return False

    def _failed(self, reason: str) -> None:
        if not self.failure:
            self._messages.append(
                warning(
                    f"{self.folder} IS NOT TAKING FILES ({reason}). They are kept in {self.local}, which is lost "
                    f"if this runtime ends. {drive.make_room(self.folder)}, reconnect it, or move the folder back, and "
                    "they are copied over."
                )
            )
        if self.on_drive:
            self.on_drive.start_again()
        self.failure, self._last_write_worked = reason, False

    def _is_stalled(self) -> bool:
        """Whether the thread hangs in a write. If so, this also moves the files in memory to the local disk."""
        if not self._jobs or time.perf_counter() - self._progressed_at < STALL_SECONDS:
            return False
        self._failed(_NO_ANSWER)
        for job in list(self._jobs):
            if job.rescue:
                job.rescue()
                job.rescue = None
        return True

    def _progressed(self) -> None:
        self._progressed_at = time.perf_counter()

    def _add(self, job: _Job) -> None:
        with self._lock:
            if not self._jobs:
                self._progressed()
            self._jobs.append(job)
            if not (self._thread and self._thread.is_alive()):
                # A daemon, so that a second Stop need not wait for it.
                self._thread = threading.Thread(target=self._work, name="nbkit writer", daemon=True)
                self._thread.start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs and not self.failure:
                    self._thread = None
                    return
            if self._jobs:
                self._do_next()
            elif time.perf_counter() - self._progressed_at > RETRY_SECONDS:
                self.submit(self.retry_unsent)
            else:
                time.sleep(0.02)

    def _do_next(self) -> None:
        try:
            self._jobs[0].do()
        except Exception as error:
            self._messages.append(warning(f"a write to {self.folder} failed with {type(error).__name__}: {error}"))
        self._progressed()
        self._jobs.popleft()


_writers: dict[Path, BackgroundWriter] = {}


def writer_of(folder: Path) -> BackgroundWriter:
    """One for each folder, so that a new trainer finds what an earlier one in this process is still writing."""
    return _writers.setdefault(folder, BackgroundWriter(folder))


def all_writers() -> list[BackgroundWriter]:
    return list(_writers.values())
