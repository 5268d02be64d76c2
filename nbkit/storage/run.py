"""A run folder. The trainer, `Review` and the form all read one through `Run`.

Its settings are in `nbkit.toml`, and in every checkpoint for when that file is damaged.
"""

import io
import re
import time
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbkit import runtime
from nbkit.config import Config
from nbkit.config.toml import FIRST_LINE, LAST_LINE, RUN_SETTINGS, read_settings, to_toml
from nbkit.errors import Error, label, some_of
from nbkit.events import say, warning
from nbkit.storage import drive
from nbkit.storage.checkpoints import CHECKPOINTS, Checkpoint, Checkpoints, Details, first_header, ids_of, snapshot_name
from nbkit.storage.files import listed, modified_at, set_aside, write_file, writing
from nbkit.storage.history import History
from nbkit.storage.inputs import copy_lists, holds_a_run
from nbkit.storage.mirror import fetch, is_in_bucket
from nbkit.storage.samples import (
    SAMPLES,
    Measures,
    Sample,
    json_of,
    measures_name,
    png_of,
    read_measures,
    read_samples,
    reference_file,
    sample_name,
)
from nbkit.storage.settings import is_demo, portable_settings, with_moved_uploads
from nbkit.storage.writer import writer_of

# Generated class images, for prior preservation.
CLASS_IMAGES = "class-images"
_SIZE_AN_EPOCH = ("data", "repeats", "concepts", "resolution", "batch_size", "accumulation", "class_images", "held_out")


@dataclass(frozen=True)
class Branch:
    """The steps and the files that led to a checkpoint. A run that went back to an earlier step has several."""

    history: History
    # File names, oldest first.
    checkpoints: list[str]

    @property
    def checkpoint_steps(self) -> list[int]:
        return sorted(checkpoint_id.step for checkpoint_id in ids_of(self.checkpoints))


@dataclass(frozen=True)
class RunSummary:
    """What a list of runs shows. It is read from headers, so the trainer may yet find the checkpoint damaged."""

    folder: Path
    config: Config
    # When its newest checkpoint was written, or else its settings.
    trained_at: float
    # The rest is from the newest checkpoint. `settings` has every default filled in, and `given` none.
    step: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    given: dict[str, Any] = field(default_factory=dict)
    base_weights: str | None = None

    @property
    def is_demo(self) -> bool:
        return is_demo(self.config.model_dump())

    def steps_with(self, config: Config) -> int | None:
        """The run's length under these settings. None if only a trainer can tell, by counting the images."""
        if config.steps:
            return config.steps
        steps = self.settings.get("steps")
        if not steps or self.given.get("steps") or bool(config.epochs) != bool(self.given.get("epochs")):
            return None
        if not config.epochs:
            return steps if config.goal == self.given.get("goal") else None
        now = portable_settings(config)
        if any(now.get(name) != self.given.get(name) for name in _SIZE_AN_EPOCH):
            return None
        return steps // self.given["epochs"] * config.epochs

    def __str__(self) -> str:
        if not self.step:
            return f"{self.folder.name} (not started)"
        if not (steps := self.steps_with(self.config)):
            return f"{self.folder.name} (step {self.step})"
        if self.step >= steps:
            return f"{self.folder.name} (finished)"
        return f"{self.folder.name} (step {self.step} of {steps})"


class Run:
    def __init__(self, folder: str | Path, read_only: bool = False) -> None:
        # Of several processes, all but one only read.
        self.read_only = read_only
        self._as_given = Path(folder).expanduser()
        self.path = self._as_given.resolve()
        drive.require_connected(self.path)
        self.writer = writer_of(self.path)
        self.checkpoints = Checkpoints(self.writer)
        self.cache, self.class_images, self.logs = self.path / "cache", self.path / CLASS_IMAGES, self.path / "logs"
        # Those that have been written beside the samples.
        self._references: set[str] = set()

    def refresh(self) -> list[str]:
        """Learns what other machines have done to a run on the Hub. Returns what the user should know."""
        if self.writer.on_hub and not self.read_only:
            is_known = bool(self.checkpoints.ids())
            try:
                self.writer.on_hub.mirror.refresh(is_known)
            except Error as error:
                if not is_known:
                    raise
                return [warning(f"the run goes on from what this machine knows of it. {error}")]
        return []

    def exists(self) -> bool:
        """Waits for this process's earlier writes, and raises if the folder cannot be read."""
        with self.checkpoints.reading():
            if not self.writer.is_responsive():
                raise OSError("it does not answer")
            if self.path.is_file():
                raise Error(f"{label('output')} is a file, {self.path}. Give a folder for the run.")
            if is_in_bucket(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
            exists = self.path.is_dir()
        drive.require_connected(self.path)
        return exists

    def settings(self, quiet: bool = False) -> dict[str, Any]:
        """Those that the run was last given, as arguments for `Config`."""
        path = self._as_given / RUN_SETTINGS
        try:
            settings = read_settings(path)
            Config(**settings)
        except Error:
            if not (checkpoint := self.checkpoints.newest()):
                raise
            if not quiet:
                print(f"The settings of {checkpoint.path.name} are used, because {RUN_SETTINGS} is lost or damaged.")
            settings = checkpoint.details.config | {"output": str(self._as_given)}
        return with_moved_uploads(settings, self._as_given)

    def summary(self) -> RunSummary:
        config = Config(**self.settings(quiet=True)).replace(output=self._as_given)
        if not (newest := first_header(path for _, path in self.checkpoints.files())):
            return RunSummary(self._as_given, config, (self.path / RUN_SETTINGS).stat().st_mtime)
        path, details = newest
        of_checkpoint = details.step, details.settings, details.config, details.base_weights
        return RunSummary(self._as_given, config, modified_at(path), *of_checkpoint)

    def latest(self) -> tuple[Details, Branch]:
        """The furthest step that has weights: the newest checkpoint, or a snapshot that follows it."""
        if self.path.name == CHECKPOINTS or (self.writer.is_responsive() and self.path.is_file()):
            raise Error(f"{self.path} is not a run's folder. Give the one that has {RUN_SETTINGS} in it.")
        say(*self.refresh())
        if not self.exists():
            raise Error(f"There is no run folder at {self.path}. If it is on Drive, connect Drive first.")
        store = self.checkpoints.listed_once()
        latest = newest = store.newest()
        for step in sorted({step for step, _, _ in store.snapshots()}, reverse=True):
            later = store.at(step) if not newest or step > newest.details.step else []
            if following := [item for item in later if not newest or newest.path.name in item.details.earlier]:
                latest = following[0]
                break
        if not latest:
            raise Error(
                f"{self.path} has no whole checkpoint or snapshot. Give a run's folder; if this is one, "
                "wait until it has saved, or until Drive has synced."
            )
        return latest.details, Branch(store.history_of(latest), [*latest.details.earlier, latest.path.name])

    def kept_steps(self, branch: Branch) -> list[int]:
        """The steps of this branch that have a checkpoint or a snapshot."""
        files = self.snapshot_files(branch.history)
        files += [(id.step, path) for id, path in self.checkpoints.files() if path.name in branch.checkpoints]
        return sorted({step for step, path in files if path not in self.checkpoints.damaged})

    def checkpoint_at(self, step: int, branch: Branch) -> Checkpoint:
        """The most precise checkpoint or snapshot of this step on this branch."""
        if found := on_lineage(self.checkpoints.at(step), branch.history):
            return min(found, key=lambda item: item.is_rounded)
        if step == 0:
            raise Error("Step 0 is the model before training, so there is nothing to export. Give a later step.")
        others = [number for number in self.kept_steps(branch) if number != step]
        raise no_such_step(self.path, step, others, "Give such a number, or leave step out.")

    def snapshot_files(self, history: History) -> list[tuple[int, Path]]:
        """The step and the path of each snapshot on this history's lineage."""
        snapshots = self.checkpoints.snapshots()
        return [(step, path) for step, lineage, path in snapshots if history.passed_through(step, lineage)]

    def sample_files(self, history: History, folder: str = SAMPLES) -> dict[int, list[Path]]:
        """The pictures and measures on this history's lineage, by step, in order."""
        found: dict[int, list[Path]] = {}
        self.writer.is_responsive()
        fetch(self.path / folder)
        with suppress(OSError):
            for path in self.writer.listed(folder):
                match = re.fullmatch(r"step-(\d+)-(\w+)-.*\.(png|json)", path.name)
                if match and history.passed_through(int(match[1]), match[2]):
                    found.setdefault(int(match[1]), []).append(path)
        return dict(sorted(found.items()))

    def samples(self, history: History, folder: str = SAMPLES) -> list[Sample]:
        return [sample for paths in self.sample_files(history, folder).values() for sample in read_samples(paths)]

    def measures(self, history: History, largest: int | None = None) -> list[Measures]:
        """The samples, and the measures of the steps that have none. `largest` reduces the images."""
        return [each for paths in self.sample_files(history).values() for each in read_measures(paths, largest)]

    def open_for_writing(self, config: Config, existed: bool, has_progress: bool) -> list[str]:
        """Make the folder, and keep the settings in it. Returns what the user should know about it."""
        if self.read_only:
            return []
        notes: list[str] = []
        if not existed and (aside := self._set_unsent_files_aside()):
            notes.append(
                warning(
                    f"an earlier run in {self.path}, which has gone, left checkpoints on this machine. "
                    f'To carry that on, choose another {label("output")} and set branch_from="{aside}".'
                )
            )
        if runtime.is_colab() and not self.writer.uploads:
            notes.append(
                warning(
                    f"{self.path} is not on Google Drive, so the run will be LOST when this runtime ends. "
                    f"Set {label('output')} to a folder within the one that nbkit.connect_drive() returns."
                )
            )
        self.writer.submit(self.writer.retry_unsent)
        if config.branch_from:
            # A run with progress carries on even when its drive is full.
            with suppress(Error) if has_progress else nullcontext():
                copy_lists(config, self.path)
        self._write_settings(config, may_wait=existed and has_progress)
        return notes

    def write_sample(self, sample: Sample, history: History, folder: str = SAMPLES) -> None:
        if self.read_only:
            return
        for reference in sample.references:
            if (name := f"{folder}/{reference_file(reference)}") not in self._references:
                reference.save(content := io.BytesIO(), "PNG")
                self.writer.send(name, content.getvalue())
                self._references.add(name)
        self.writer.send(f"{folder}/{sample_name(sample, history.lineage(sample.step))}", png_of(sample))

    def write_measures(self, measures: Measures, history: History) -> None:
        self.writer.send(f"{SAMPLES}/{measures_name(measures, history.lineage(measures.step))}", json_of(measures))

    def copy_shared_steps(self, origin: "Run", history: History, with_snapshots: bool) -> None:
        """Copy the samples, and the snapshots, of the steps that this branch shares with the run it came from."""
        if self.read_only:
            return
        files = {f"{SAMPLES}/{path.name}": path for paths in origin.sample_files(history).values() for path in paths}
        files |= {f"{SAMPLES}/{path.name}": path for path in (origin.path / SAMPLES).glob("reference-*.png")}
        if with_snapshots:
            files |= {snapshot_name(step, history.lineage(step)): path for step, path in origin.snapshot_files(history)}
        fetch(*files.values())
        for name, path in files.items():
            with suppress(OSError):
                self.writer.send(name, path.read_bytes())

    def _set_unsent_files_aside(self) -> Path | None:
        """Files that waited for a folder which was deleted or moved must not enter a new run of the same name."""
        local = self.writer.local
        self.writer.failure = None
        if not self.writer.unsent():
            return None
        with writing(local):
            aside = local.rename(local.with_name(f"{local.name}-until-{time.time_ns() // 10**6}"))
        return aside if listed(aside / CHECKPOINTS) else None

    def _write_settings(self, config: Config, may_wait: bool) -> None:
        """A new run must have a writable folder. One with progress carries on even when its drive is full."""
        content = (FIRST_LINE + to_toml(portable_settings(config)) + LAST_LINE).encode()
        path = self.writer.find(self.path / RUN_SETTINGS)
        # Each rewrite is another chance for a disconnect to leave Drive with an empty file.
        with suppress(OSError):
            stored = path.read_bytes() if path else b""
            if stored == content:
                return
            # One that does not begin as nbkit's do is the user's own.
            if path and not FIRST_LINE.encode().startswith(stored[: len(FIRST_LINE)]):
                set_aside(path)
        if may_wait:
            self.writer.send(RUN_SETTINGS, content)
        else:
            write_file(self.path / RUN_SETTINGS, content)


def run_in(folder: Path) -> RunSummary | None:
    with suppress(Error, OSError):
        if holds_a_run(folder):
            return Run(folder).summary()
    return None


def summaries_of(folders: Iterable[Path]) -> list[RunSummary]:
    """The user's own runs come before the demo's, and the last trained first."""
    runs = filter(None, map(run_in, folders))
    return sorted(runs, key=lambda run: (run.is_demo, -run.trained_at))


def on_lineage(candidates: list[Checkpoint], history: History) -> list[Checkpoint]:
    """Those that this history passed through."""
    return [item for item in candidates if history.passed_through(item.details.step, item.details.lineage)]


def no_such_step(folder: Path, step: object, steps: list[int], remedy: str) -> Error:
    kept = f"has those of steps {some_of(map(str, steps), most=40)}" if steps else "has none"
    return Error(f"There is no checkpoint of step {step!r} that is whole, and no snapshot: {folder} {kept}. {remedy}")
