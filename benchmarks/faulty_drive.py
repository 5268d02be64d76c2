"""A folder that behaves as Google Drive does at its worst: while it is written, and when its runtime vanishes."""

import errno
import shutil
import time
from collections import Counter
from pathlib import Path
from random import Random

# A file older than this is certain to have been uploaded.
UPLOAD_SECONDS = 0.6


class FaultyDrive:
    def __init__(self, folder: Path, random: Random, faults: Counter[str]) -> None:
        self.mount, self._trash, self._in_transit = (folder / name for name in ("MyDrive", "trash", "in-transit"))
        self._random, self._faults = random, faults
        for path in (self.mount, self._trash, self._in_transit):
            path.mkdir()

    def misbehave_in_this_process(self, seed: int) -> None:
        """Writes become slow. Some fail halfway, some lose their end silently, and for a while all may fail."""
        random, real_open, real_unlink = Random(seed), Path.open, Path.unlink
        outage_from = time.time() + random.uniform(0, 8)
        outage_until = outage_from + random.uniform(0.2, 1)

        def faulty_open(path: Path, mode: str = "r", *args: object, **kwargs: object) -> object:
            if "w" not in mode or not path.is_relative_to(self.mount):
                return real_open(path, mode, *args, **kwargs)
            time.sleep(random.uniform(0, 0.02))
            if outage_from < time.time() < outage_until:
                print("FAULT refused writes", flush=True)
                raise OSError(errno.ENOTCONN, "Transport endpoint is not connected")
            (fault,) = random.choices([None, "writes that failed halfway", "writes cut silently"], [18, 1, 1])
            if fault:
                print(f"FAULT {fault}", flush=True)
            return _Write(real_open(path, mode, *args, **kwargs), fault, random.uniform(0, 0.03))

        def trashing_unlink(path: Path, missing_ok: bool = False) -> None:
            if path.is_relative_to(self.mount) and path.exists():
                _move(path, self._trash / path.relative_to(self.mount))
            else:
                real_unlink(path, missing_ok)

        Path.open, Path.unlink = faulty_open, trashing_unlink

    def disconnect(self, runtime_started: float) -> None:
        """Each change that was too recent to be safe may be damaged, lost or late, so files arrive in no order."""
        unsafe_from = max(runtime_started, time.time() - UPLOAD_SECONDS)
        late = _files(self._in_transit)
        for path in _files(self.mount):
            if path.stat().st_mtime >= unsafe_from:
                self._upload(path)
        for path in _files(self._trash):
            if path.stat().st_ctime >= unsafe_from and self._random.random() < 0.5:
                self._arrive(path, self._trash, "deletions undone")
        shutil.rmtree(self._trash)
        self._trash.mkdir()
        for path in late:
            if self._random.random() < 0.6:
                self._arrive(path, self._in_transit, "files that arrived a runtime late")

    def kept_run(self) -> Path | None:
        """The run, unless files of it wait on the local disk."""
        return None if _files(self.mount.with_name("local disk")) else self.mount / "run"

    def _upload(self, path: Path) -> None:
        content = path.read_bytes()
        position = self._random.randrange(len(content) or 1)
        damaged = {
            "empty files": b"",
            "files cut short": content[:position],
            "zero-filled files": content[:position].ljust(len(content), b"\0"),
            "files one bit off": content[:position]
            + bytes(byte ^ 1 for byte in content[position:][:1])
            + content[position + 1 :],
        }
        fate = self._random.choice([*damaged, "lost files", "late", "late", "whole", "whole", "whole"])
        if fate in damaged:
            path.write_bytes(damaged[fate])
        elif fate == "lost files":
            path.unlink()
        elif fate == "late":
            _move(path, self._in_transit / path.relative_to(self.mount))
        self._faults.update([fate] if fate not in ("late", "whole") else [])

    def _arrive(self, path: Path, holder: Path, fault: str) -> None:
        target = self.mount / path.relative_to(holder)
        _move(path, target.with_stem(f"{target.stem} (1)") if target.exists() else target)
        self._faults[fault] += 1


class _Write:
    def __init__(self, file: object, fault: str | None, seconds: float) -> None:
        self._file, self._fault, self._seconds = file, fault, seconds

    def __enter__(self) -> "_Write":
        return self

    def write(self, content: bytes) -> int:
        return self._file.write(content)

    def __exit__(self, *_: object) -> None:
        with self._file:
            time.sleep(self._seconds)
            if self._fault:
                self._file.truncate(self._file.tell() // 2)
        if self._fault == "writes that failed halfway":
            raise OSError(errno.ENOSPC, "No space left on device")


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
