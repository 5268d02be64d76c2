"""A runs folder on the Hub: a folder on this machine, and an index of what its bucket holds.

Everything reads and writes the folder. A file that is only in the bucket is listed, and fetched when it is needed. A
file that is only in the folder waits for `uploader.py`. A file's absence here never deletes it there: `discard` does.
The index is SQLite, so that the processes of a run on several GPUs share it.
"""

import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbkit.events import advance
from nbkit.runtime import machine_folder
from nbkit.storage.bucket import Bucket

if TYPE_CHECKING:
    from huggingface_hub import BucketFile

PARTIAL = ".partial"
THERE, DISCARDED, DELETED = "there", "discarded", "deleted"
# `stamp` is that of this machine's copy when it was the same as the bucket's. `changed` is when this machine last
# changed the bucket's, which a list from before then does not show.
_TABLE = "files(name TEXT PRIMARY KEY, state, hash, size, modified, stamp, header, changed DEFAULT 0)"
# The name itself, or one within it. "0" follows "/".
_UNDER = "(:name = '' OR name = :name OR (name > :name || '/' AND name < :name || '0'))"


class Mirror:
    def __init__(self, root: Path) -> None:
        self.root, self.bucket = root, Bucket("/".join(root.parts[-2:]))
        self.index = root.parents[2] / "index" / f"{self.bucket.name}.sqlite"

    def name_of(self, path: Path) -> str:
        return "/".join(path.relative_to(self.root).parts)

    def names_under(self, path: Path) -> list[str]:
        """Of the bucket's files."""
        return [row["name"] for row in self._rows(path)]

    def is_uploaded(self, path: Path) -> bool:
        """Whether the Hub has confirmed this file, as it is now."""
        return any(_stamp(path) in (None, row["stamp"]) for row in self._rows(path))

    def modified(self, path: Path) -> float:
        return max(row["modified"] for row in self._rows(path))

    def refresh(self, is_known: bool = False) -> None:
        """Takes in what other machines have changed, and fetches what a list of runs needs."""
        asked_at, files = time.time(), self.bucket.files(is_known=is_known)
        if not files:
            # The bucket is new, or was deleted and made again. What is here may be the only copy.
            self.forget(self.root, asked_at)
        for path in self.take_list(self.root, files, asked_at):
            # An empty folder of checkpoints would pass for a run.
            with suppress(OSError):
                for folder in path.relative_to(self.root).parents[:-1]:
                    (self.root / folder).rmdir()
        paths = [self.root / name for name in self.names_under(self.root) if name.count("/") < 2]
        self.fetch(*(path for path in paths if path.suffix in (".toml", ".json")))

    def forget(self, folder: Path, asked_at: float) -> None:
        """The bucket has lost it, so what this machine has of it is to be sent again."""
        with self._database() as database:
            database.execute(
                f"DELETE FROM files WHERE changed < :at AND {_UNDER}", self._named(folder) | {"at": asked_at}
            )

    def has_seen(self, file: "BucketFile") -> bool:
        """Whether this machine has had this version of it."""
        with self._database() as database:
            row = database.execute("SELECT * FROM files WHERE name = ?", [file.path]).fetchone()
        return bool(row) and (row["state"] != THERE or (row["hash"] == file.xet_hash and bool(row["stamp"])))

    def take_list(self, folder: Path, files: Iterable["BucketFile"], asked_at: float) -> list[Path]:
        """`files` are all that the bucket had in `folder`. Returns the outdated copies, which it has deleted.

        A file that was changed here too stays as it is here.
        """
        outdated = []
        there = {file.path: file for file in files if {"", ".", ".."}.isdisjoint(file.path.split("/"))}
        with self._database() as database:
            database.execute("BEGIN IMMEDIATE")
            for row in database.execute(f"SELECT * FROM files WHERE {_UNDER}", self._named(folder)).fetchall():
                file, path = there.get(name := row["name"]), self.root / name
                is_same = row["state"] == THERE and file and file.xet_hash == row["hash"]
                if is_same or row["state"] == DISCARDED or row["changed"] >= asked_at:
                    there.pop(name, None)
                    continue
                if row["stamp"] and row["stamp"] == _stamp(path):
                    path.unlink()
                    outdated.append(path)
                database.execute("DELETE FROM files WHERE name = ?", [name])
            for file in there.values():
                self._record(database, file, stamp=None, changed=0)
        return outdated

    def fetch(self, *paths: Path) -> None:
        """These files, and those within these folders, unless they are here."""
        rows = {
            row["name"]: row for path in paths for row in self._rows(path) if not (self.root / row["name"]).exists()
        }
        if not rows:
            return
        partials = {name: partial_of(self.root / name) for name in rows}
        advance(task := f"Fetching from {self.bucket.name}", 0, None)
        try:
            for partial in partials.values():
                partial.parent.mkdir(parents=True, exist_ok=True)
            self.bucket.download(partials, sum(row["size"] for row in rows.values()))
            with self._database() as database:
                for name, partial in partials.items():
                    os.utime(partial, (time.time(), rows[name]["modified"]))
                    database.execute("UPDATE files SET stamp = ? WHERE name = ?", [_stamp(partial), name])
            for name, partial in partials.items():
                partial.replace(self.root / name)
        finally:
            for partial in partials.values():
                partial.unlink(missing_ok=True)
            advance(task, 1, None)

    def header(self, path: Path) -> bytes:
        """Of a safetensors file that is only in the bucket. It is kept, so that an outage hides no run from a list."""
        (row,) = self._rows(path)
        if (header := row["header"]) is None:
            header = self.bucket.header(row["name"])
            with self._database() as database:
                database.execute("UPDATE files SET header = ? WHERE name = ?", [header, row["name"]])
        return header

    def discard(self, path: Path) -> None:
        with self._database() as database:
            database.execute("REPLACE INTO files(name, state) VALUES (?, ?)", [self.name_of(path), DISCARDED])

    def discarded(self) -> list[str]:
        """What the bucket has yet to delete."""
        with self._database() as database:
            names = [row["name"] for row in database.execute("SELECT name FROM files WHERE state = ?", [DISCARDED])]
        return [name for name in names if not (self.root / name).exists()]

    def record_deletions(self, names: Iterable[str]) -> None:
        with self._database() as database:
            rows = [(DELETED, time.time(), name) for name in names]
            database.executemany("UPDATE files SET state = ?, changed = ? WHERE name = ?", rows)

    def unsent(self) -> dict[str, os.stat_result]:
        """The files that the bucket lacks, or has in an older form."""
        with self._database() as database:
            stamps = dict(database.execute("SELECT name, stamp FROM files"))
        unsent = {}
        for top, folders, files in os.walk(self.root):
            folders[:] = [name for name in folders if not is_partial(name)]
            for path in (Path(top, name) for name in files if not is_partial(name)):
                if (status := _status(path)) and _stamp_of(status) != stamps.get(name := self.name_of(path)):
                    unsent[name] = status
        return unsent

    def record_uploads(self, files: Iterable["BucketFile"], sent: Mapping[str, os.stat_result]) -> None:
        with self._database() as database:
            for file in files:
                # One that was discarded meanwhile is still to be deleted.
                if (self.root / file.path).exists():
                    self._record(database, file, _stamp_of(sent[file.path]), time.time())

    def _record(self, database: sqlite3.Connection, file: "BucketFile", stamp: str | None, changed: float) -> None:
        date = file.mtime or file.uploaded_at
        values = [file.path, THERE, file.xet_hash, file.size, date.timestamp() if date else 0, stamp, changed]
        database.execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, NULL, ?)", values)

    def _rows(self, path: Path) -> list[sqlite3.Row]:
        with self._database() as database:
            query = f"SELECT * FROM files WHERE state = '{THERE}' AND {_UNDER}"
            return database.execute(query, self._named(path)).fetchall()

    def _named(self, path: Path) -> dict[str, Any]:
        return {"name": self.name_of(path)}

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.index, timeout=60)) as database, database:
                database.row_factory = sqlite3.Row
                database.execute("PRAGMA synchronous = OFF")  # The disk is lost with the machine anyway.
                database.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE}")
                yield database
        except sqlite3.OperationalError as error:
            raise OSError(f"{self.index} cannot be used ({error})") from None


def mirror_for(bucket: Bucket) -> Mirror:
    """From now on `mirror_of` knows its folder, in every process of this machine."""
    mirror = _mirror(_top() / bucket.name)
    for folder in (mirror.root, mirror.index.parent):
        folder.mkdir(parents=True, exist_ok=True)
    mirror.index.touch()
    return mirror


def mirror_of(path: Path) -> Mirror | None:
    """None for a path that is in no runs folder on the Hub."""
    if not path.is_relative_to(top := _top()) or len(parts := path.relative_to(top).parts) < 2:
        return None
    mirror = _mirror(top.joinpath(*parts[:2]))
    return mirror if os.path.exists(mirror.index) else None  # noqa: PTH110 (never raises)


def fetch(*paths: Path) -> None:
    """Does nothing for a path that is not on the Hub. Raises rather than let an outage look like a missing file."""
    for mirror in {*filter(None, map(mirror_of, paths))}:
        mirror.fetch(*(path for path in paths if path.is_relative_to(mirror.root)))


def is_in_bucket(path: Path) -> bool:
    return bool((mirror := mirror_of(path)) and mirror.names_under(path))


def partial_of(path: Path) -> Path:
    """The name under which a file is written until it is whole."""
    return path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")


def is_partial(name: str) -> bool:
    return name.startswith(".") and name.endswith(PARTIAL)


_mirror = cache(Mirror)


def _top() -> Path:
    return machine_folder("hub").resolve() / "runs"


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _stamp_of(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def _stamp(path: Path) -> str | None:
    return _stamp_of(status) if (status := _status(path)) else None
