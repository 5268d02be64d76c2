"""Google Drive: where Colab mounts it, and which files it has had time to upload.

The mount answers reads from a cache on this machine, and does not say when a file has been uploaded. A file's mtime
does not help: Drive sets it, and the file may be queued behind gigabytes. So this process estimates the upload queue
itself, and reads the errors that Colab logs. A file that this process did not write never counts as uploaded.
"""

import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

from nbkit.errors import Error

MOUNT = Path("/content/drive")
# Drive's top folders, wherever it was mounted.
_TOP_FOLDERS = {"MyDrive", "My Drive", "Shareddrives", "Shared drives", ".shortcut-targets-by-id"}


def is_mounted() -> bool:
    try:
        return (MOUNT / "MyDrive").is_dir()
    except OSError:  # how a mount that has dropped answers
        return False


def is_cut_off(folder: Path) -> bool:
    return folder.is_relative_to(MOUNT) and not is_mounted()


def require_connected(folder: Path) -> None:
    """A folder made under the mount before mounting would block it, and vanish with the runtime."""
    if is_cut_off(folder):
        raise Error(f"{folder} is on Google Drive, which is not connected. Run nbkit.connect_drive() first.")


def is_on_drive(folder: Path) -> bool:
    return mount_of(folder) is not None


def mount_of(folder: Path) -> Path | None:
    return next((place.parent for place in (folder, *folder.parents) if place.name in _TOP_FOLDERS), None)


def make_room(folder: Path) -> str:
    """The remedy for a lack of space. Deleted files count against Drive's quota for 30 days."""
    return "Make room on Drive and empty its Trash" if is_on_drive(folder) else "Make room on that disk"


def free_bytes(folder: Path) -> int | None:
    """None where the file system does not say."""
    with suppress(OSError):
        usage = shutil.disk_usage(folder)
        return usage.free if usage.total else None
    return None


# Assumed, not measured: the queue moves at this rate, and a file counts as uploaded this long after it leaves it.
UPLOAD_SECONDS = 10 * 60.0
BYTES_A_SECOND = 5 * 10**6

# google.colab.drive filters the mount's log into this file, under the home folder, and makes it anew at each mount.
TIMEOUTS = ".config/Google/DriveFS/Logs/timeouts.txt"
_TAIL_BYTES = 2**16
FULL = "that it is full"


class UploadQueue:
    """The estimated upload queue of one mount, shared by all run folders on it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # Each queued file's size, and the time from which it counts as uploaded.
        self._waiting: dict[Path, tuple[int, float]] = {}
        self._uploaded: set[Path] = set()
        self._drained_at = 0.0
        self._logged = _logged_lines()

    def add(self, size: int, path: Path | None = None) -> None:
        """Without a path, the bytes only delay later files."""
        with self._lock:
            self._drained_at = max(self._drained_at, time.monotonic()) + size / BYTES_A_SECOND
            if path:
                self._waiting[path] = size, self._drained_at + UPLOAD_SECONDS

    def seconds_for(self, size: int) -> float:
        """Until what is on its way has arrived, and then this many bytes."""
        return max(0, self._drained_at - time.monotonic()) + size / BYTES_A_SECOND

    def is_uploaded(self, path: Path) -> bool:
        return path in self._uploaded

    def knows(self, path: Path) -> bool:
        with self._lock:
            return path in self._uploaded or path in self._waiting

    def start_again(self) -> None:
        """After a fault, the time that a file has waited counts for nothing."""
        with self._lock:
            self._drained_at = 0.0
            for path, (size, _) in list(self._waiting.items()):
                self.add(size, path)

    def poll(self) -> set[str]:
        """Mark the files that are due as uploaded, unless faults were logged since the last poll. Returns them."""
        with self._lock:
            lines = _logged_lines() - self._logged
            self._logged |= lines
            faults = {_fault_in(line) for line in lines}
            if FULL in faults:
                # These will not be uploaded, however long they wait.
                self._waiting.clear()
            elif not faults:
                self._uploaded |= {path for path, (_, due) in self._waiting.items() if due <= time.monotonic()}
                self._waiting = {path: entry for path, entry in self._waiting.items() if path not in self._uploaded}
        if faults:
            self.start_again()
        return faults


_queues: dict[Path, UploadQueue] = {}


def queue_of(folder: Path) -> UploadQueue | None:
    """None for a folder that is not on Drive."""
    if not (mount := mount_of(folder)):
        return None
    if mount not in _queues:
        _queues[mount] = UploadQueue()
    return _queues[mount]


def _logged_lines() -> set[bytes]:
    """Each line starts with its time, so a line that a new mount copies again is recognised as old."""
    try:
        with (Path.home() / TIMEOUTS).open("rb") as file:
            start = file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            *lines, _unfinished = file.read().split(b"\n")
    except OSError:
        return set()
    if start:
        lines = lines[1:]  # The first may begin in the middle.
    return {line for line in lines if line.strip()}


def _fault_in(line: bytes) -> str:
    """A line can name the user's files, so it is never shown itself."""
    if b"storage quota" in line.lower():
        return FULL
    return "a timeout" if b"timed out" in line.lower() else "an error"
