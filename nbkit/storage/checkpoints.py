"""A run's checkpoints: their ids, finding and verifying them, the lease on writing them, and pruning.

`docs/run-folder.md` describes the format.
"""

import json
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from nbkit.errors import Error, label
from nbkit.storage import drive, migrations
from nbkit.storage.bucket import BucketError
from nbkit.storage.checksummed import ChecksummedFile, DamagedFileError
from nbkit.storage.files import cause, is_kept, listed, remove
from nbkit.storage.headers import parse_header, read_header
from nbkit.storage.history import History
from nbkit.storage.mirror import PARTIAL, is_in_bucket, mirror_of
from nbkit.storage.uploader import Uploader
from nbkit.storage.writer import BackgroundWriter

FORMAT = 1
CHECKPOINTS, SNAPSHOTS, SUFFIX = "checkpoints", "snapshots", ".safetensors"
RECEIPTS, RECEIPT_SUFFIX = "receipts", ".txt"
# How many of the newest checkpoints pruning leaves in the run folder, and on the local disk.
KEPT, KEPT_LOCALLY = 3, 2
_RECEIPT = b"This file's name tells nbkit which trainer has the folder, and which checkpoint is the newest.\n"
# Drive adds "Copy of " or " (1)" to the names of copies. "turn" is the lease.
_NAME = re.compile(r"(?:Copy of )?step-(\d+)-save-(\d+)-turn-(\d+)(?: \(\d+\))*(\.\w+)(?: \(\d+\))*")
# What `replacing_file` leaves in a run folder if its process is killed.
_PARTIAL = re.compile(
    rf"(checkpoints|snapshots|receipts|samples|trials|exports|cache)/\..+\.(safetensors|png|txt)\.\d+\{PARTIAL}"
)


@dataclass(frozen=True, order=True)
class CheckpointId:
    """The name of a checkpoint or a receipt, which survives when Drive loses the content.

    Ids order by lease first, so a replaced trainer's late files never outrank its successor's.
    """

    # When the trainer took over the folder, in milliseconds since 1970.
    lease: int
    # How many checkpoints the run had written, with this one.
    save: int
    step: int

    def __str__(self) -> str:
        return f"step-{self.step:06}-save-{self.save}-turn-{self.lease}"


def with_ids(paths: Iterable[Path], suffix: str) -> list[tuple[CheckpointId, Path]]:
    """Newest first, and each before any copy that Drive made of it. Other files are ignored."""
    matches = ((_NAME.fullmatch(path.name), path) for path in sorted(paths, key=lambda path: len(str(path))))
    found = [
        (CheckpointId(lease=int(match[3]), save=int(match[2]), step=int(match[1])), path)
        for match, path in matches
        if match and match[4] == suffix
    ]
    return sorted(found, key=lambda item: item[0], reverse=True)


def ids_of(names: Iterable[str]) -> list[CheckpointId]:
    """Those of the checkpoints that have these file names, newest first."""
    return [checkpoint_id for checkpoint_id, _ in with_ids(map(Path, names), SUFFIX)]


@dataclass(frozen=True)
class Details:
    """What a checkpoint or a snapshot says beside its tensors."""

    step: int
    # See `History.lineage`.
    lineage: str
    model: str
    # The settings as they were given, and with every default filled in.
    config: dict[str, Any]
    settings: dict[str, Any]
    # A digest of each image with its caption, by the image's name.
    data: dict[str, str]
    # What the last steps ran on, in words.
    hardware: str
    fp32_blocks: list[str]
    # The files of the checkpoints that led to this one, oldest first. No other file is ever pruned.
    earlier: list[str]
    # How the frozen weights were stored: `MemoryPlan.base_weights`.
    base_weights: str
    # The commit of each Hub repository that the run uses. See `pins.py`.
    commits: dict[str, str]
    # Which passes were faster when compiled. See `numerics/compiling.py`.
    is_faster: dict[str, bool]
    # The base model's index and configs, by file name, so that an adapter exports when that model has gone.
    # They are filled in only when a file is written.
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Details":
        current = migrations.checkpoint_details(stored)
        return cls(**{item.name: current[item.name] for item in fields(cls)})


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    file: ChecksummedFile
    details: Details
    # None for a snapshot, and for a file that was given by its path.
    id: CheckpointId | None

    @property
    def has_optimizer(self) -> bool:
        return any(name.startswith("optimizer/") for name in self.file.dtypes)

    @property
    def is_rounded(self) -> bool:
        """Whether its weights were stored in fp16, for lack of space."""
        return any(dtype == "F16" for name, dtype in self.file.dtypes.items() if name.startswith("weights/"))


def read_checkpoint(path: Path, checkpoint_id: CheckpointId | None = None) -> Checkpoint:
    file = ChecksummedFile(path)
    if (version := file.details.get("format", 0)) > FORMAT:
        raise Error(
            f"{path} is in checkpoint format {version}, from a newer nbkit, and this one reads up to format {FORMAT}. "
            "Update nbkit to open it."
        )
    if not version or (checkpoint_id and checkpoint_id.step != file.details["step"]):
        raise DamagedFileError("it is not what its name says")
    return Checkpoint(path, file, Details.from_stored(file.details), checkpoint_id)


def first_header(paths: Iterable[Path]) -> tuple[Path, Details] | None:
    """The first of these files whose header can be read. That is quick, because the file is not verified."""
    for path in paths:
        mirror = mirror_of(path) if is_in_bucket(path) and not path.exists() else None
        text = mirror.header(path) if mirror else None
        with suppress(Error, KeyError, ValueError, TypeError, AttributeError):
            header = read_header(path) if text is None else parse_header(text, 0)
            return path, Details.from_stored(json.loads(header.metadata["nbkit"]))
    return None


def checkpoint_name(checkpoint_id: CheckpointId) -> str:
    return f"{CHECKPOINTS}/{checkpoint_id}{SUFFIX}"


def snapshot_name(step: int, lineage: str) -> str:
    return f"{SNAPSHOTS}/step-{step:06}-{lineage}{SUFFIX}"


class Checkpoints:
    """The checkpoints and snapshots of one run folder, with any that still wait on the local disk."""

    def __init__(self, writer: BackgroundWriter) -> None:
        self.folder, self.writer = writer.folder, writer
        # The files that failed to verify, each with the reason.
        self.damaged: dict[Path, str] = {}
        self._listing: list[tuple[CheckpointId, Path]] | None = None

    def listed_once(self) -> "Checkpoints":
        """A view that keeps the checkpoints of this moment, since listing a folder on Drive is slow."""
        view = copy(self)
        view._listing = self.files()
        return view

    def files(self) -> list[tuple[CheckpointId, Path]]:
        """Newest first. Drive can make a "checkpoints (1)", and a file put back by hand may be at the top."""
        if self._listing is not None:
            return self._listing
        with self.reading():
            top = listed(self.folder)
            twins = [path for folder in top if folder.name.startswith(f"{CHECKPOINTS} (") for path in listed(folder)]
            paths = [*self.writer.listed(CHECKPOINTS), *twins, *top]
            return [(checkpoint_id, path) for checkpoint_id, path in with_ids(paths, SUFFIX) if not path.is_dir()]

    def renamed_files(self) -> list[Path]:
        """Those in the checkpoints folder whose name no longer says what they are."""
        with self.reading():
            named = {path for _, path in self.files()}
            paths = listed(self.folder / CHECKPOINTS)
            return [path for path in paths if path.suffix == SUFFIX and path not in named and path.is_file()]

    def ids(self) -> list[CheckpointId]:
        """The ids of every checkpoint and receipt, newest first."""
        with self.reading():
            found = [*with_ids(self.writer.listed(RECEIPTS), RECEIPT_SUFFIX), *self.files()]
        return sorted((checkpoint_id for checkpoint_id, _ in found), reverse=True)

    def snapshots(self) -> list[tuple[int, str, Path]]:
        """The step, lineage and path of each snapshot."""
        with self.reading():
            paths = self.writer.listed(SNAPSHOTS)
        matches = ((re.fullmatch(rf"step-(\d+)-(\w+)( \(\d+\))*\{SUFFIX}", path.name), path) for path in paths)
        return [(int(match[1]), match[2], path) for match, path in matches if match]

    def steps(self) -> list[int]:
        """The steps that have a checkpoint or a snapshot that is not known to be damaged."""
        files = [(checkpoint_id.step, path) for checkpoint_id, path in self.files()]
        files += [(step, path) for step, _, path in self.snapshots()]
        return sorted({step for step, path in files if path not in self.damaged})

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that verifies."""
        return next(self._verified(self.files()), None) or self._renamed()

    def at(self, step: int) -> list[Checkpoint]:
        """This step's files that verify, on any branch of the run: checkpoints, newest first, and then snapshots."""
        files = [(checkpoint_id, path) for checkpoint_id, path in self.files() if checkpoint_id.step == step]
        snapshots = [(None, path) for number, _, path in self.snapshots() if number == step]
        return [*self._verified(files), *self._verified(snapshots)]

    def history_of(self, checkpoint: Checkpoint) -> History:
        with self.reading():
            return History.read(checkpoint.file)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """An I/O error says nothing about the file, so it must never lead to an older checkpoint, or to step 0."""
        try:
            yield
        except BucketError:
            raise
        except OSError as error:
            raise Error(
                f"Cannot read the run in {self.folder}: {cause(error)}. Nothing was changed. Reconnect its drive "
                f"(in Colab, with nbkit.connect_drive()) and try again, "
                f"or choose another {label('output')} for a new run."
            ) from None

    def _renamed(self) -> Checkpoint | None:
        """The furthest of the renamed files that is whole."""
        found = Checkpoints(self.writer)._verified([(None, path) for path in self.renamed_files()])
        if not (furthest := max(found, key=lambda item: item.details.step, default=None)):
            return None
        saves = max((earlier.save for earlier in ids_of(furthest.details.earlier)), default=0)
        return replace(furthest, id=CheckpointId(0, saves + 1, furthest.details.step))

    def _verified(self, files: list[tuple[Any, Path]]) -> Iterator[Checkpoint]:
        for checkpoint_id, path in files:
            try:
                with self.reading():
                    yield read_checkpoint(self.writer.find(path) or path, checkpoint_id)
            except DamagedFileError as error:
                self.damaged[path] = str(error)


class Lease:
    """One trainer's right to write to a run folder. `seen` are the ids that it found there.

    Drive has no locks. So a trainer writes a receipt when it takes over, and another for each checkpoint. A receipt's
    name tells an older trainer to stop, and tells the next one of a checkpoint that never arrived.
    """

    def __init__(self, writer: BackgroundWriter, seen: list[CheckpointId]) -> None:
        self._writer = writer
        # The clock orders trainers that cannot see each other's files yet, and the files do where clocks disagree.
        self.number = max(time.time_ns() // 10**6, seen[0].lease + 1 if seen else 0)
        self.is_lost = False

    def begin(self, last_save: CheckpointId) -> None:
        self._writer.submit(self._clear_partial_files)
        self.write_receipt(CheckpointId(self.number, last_save.save, last_save.step))

    def write_receipt(self, checkpoint_id: CheckpointId) -> None:
        self._writer.send_chunks(
            f"{RECEIPTS}/{checkpoint_id}{RECEIPT_SUFFIX}", lambda: [_RECEIPT], len(_RECEIPT), wanted=self.is_held
        )
        self._writer.submit(self._clear_receipts)

    def is_held(self) -> bool:
        """Looks in the run folder, which may hang, so this belongs in the writer's thread."""
        if self._writer.on_hub:
            self._writer.on_hub.watch(self._writer.folder / RECEIPTS)
        with suppress(OSError):
            receipts = with_ids(listed(self._writer.folder / RECEIPTS), RECEIPT_SUFFIX)
            self.is_lost |= any(checkpoint_id.lease > self.number for checkpoint_id, _ in receipts)
        return not self.is_lost

    def _clear_receipts(self) -> None:
        for folder in (self._writer.folder, self._writer.local):
            with suppress(OSError):
                for _, path in with_ids(listed(folder / RECEIPTS), RECEIPT_SUFFIX)[1:]:
                    if not path.exists() or _RECEIPT.startswith(path.read_bytes()):
                        remove(path)

    def _clear_partial_files(self) -> None:
        """A process that was killed in a write leaves one, which can be as large as a checkpoint."""
        for folder in (self._writer.folder, self._writer.local):
            with suppress(OSError):
                for path in folder.glob(f"*/.*{PARTIAL}"):
                    if _PARTIAL.fullmatch(path.relative_to(folder).as_posix()) and path.is_file():
                        path.unlink()


def as_written(names: list[str]) -> list[str]:
    """Those that nbkit gave. A checkpoint that was renamed or copied is the user's, even if a run resumed from it."""
    own = {f"{checkpoint_id}{SUFFIX}" for checkpoint_id in ids_of(names)}
    return [name for name in names if name in own]


def prune(writer: BackgroundWriter, names: list[str], resumed_from: str | None) -> list[str]:
    """Delete old checkpoints, but never down to those that may not have been uploaded yet.

    `names` are oldest first. Returns the names that may still exist.
    """
    local = [path for name in names if (path := writer.local / CHECKPOINTS / name).exists()]
    with suppress(OSError):
        for path in local[:-KEPT_LOCALLY]:
            path.unlink()
    writer.poll_uploads()
    with suppress(OSError):
        paths = [path for name in names if is_kept(path := writer.folder / CHECKPOINTS / name)]
        for path in set(paths) - _needed(paths, resumed_from, writer.uploads):
            remove(path)
        if not writer.failure:
            return [path.name for path in [*paths, *local] if is_kept(path)]
    return names


def _needed(paths: list[Path], resumed_from: str | None, uploads: drive.UploadQueue | Uploader | None) -> set[Path]:
    if uploads:
        uploaded = [path for path in paths if uploads.is_uploaded(path)]
        # Any of an earlier kernel's files may be the only one that was uploaded, and any may be truncated.
        unknown = [path for path in paths if not uploads.knows(path)]
    else:
        # Something else may be copying this folder away, so it gets the same time.
        uploaded = [path for path in paths if time.time() - path.stat().st_mtime >= drive.UPLOAD_SECONDS]
        unknown = []
    next_to_upload = [path for path in paths if path not in uploaded and path not in unknown][:1]
    needed = {*paths[-KEPT:], *uploaded[-1:], *next_to_upload}
    # These stay until a later one is uploaded, as does the one that the run resumed from.
    for position, path in enumerate(paths):
        if (path in unknown or path.name == resumed_from) and set(paths[position + 1 :]).isdisjoint(uploaded):
            needed.add(path)
    return needed
