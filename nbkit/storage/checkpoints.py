"""Checkpoints: one verified safetensors file each. `docs/run-folder.md` describes the format."""

import re
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from nbkit.errors import Error, some_of
from nbkit.storage.files import DamagedFileError, Tensors, read_verified, write_verified, writing

FORMAT = 1
KEPT = 3
_DETAILS = ("step", "model", "settings", "data")


@dataclass(frozen=True)
class Checkpoint:
    step: int
    model: str
    settings: dict[str, Any]
    # A digest of each image with its caption, by the image's name.
    data: dict[str, str]
    # The state of each stateful part of the trainer, by the part's name.
    parts: dict[str, Tensors]


class Checkpoints:
    def __init__(self, folder: Path, read_only: bool) -> None:
        self.folder, self._read_only = folder, read_only
        self.damaged: dict[Path, str] = {}

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that verifies, or None for a run that has never saved."""
        try:
            for _, path in self._newest_first():
                try:
                    return _read(path)
                except DamagedFileError as error:
                    self.damaged[path] = str(error)
        except OSError as error:
            raise Error(f"Cannot read {self.folder}: {error.strerror}. Check output, or reconnect its drive.") from None
        if self.damaged:
            problems = "; ".join(f"{path.name}: {reason}" for path, reason in self.damaged.items())
            raise Error(
                f"No checkpoint in {self.folder} is whole ({problems}). If Drive is still syncing, wait and try "
                "again. To start from step 0, choose another output or delete those files."
            )
        return None

    def at(self, step: int) -> Checkpoint:
        files = dict(self._newest_first())
        if step not in files:
            kept = f"has those of steps {some_of(map(str, sorted(files)))}" if files else "has none"
            raise Error(f"There is no checkpoint of step {step}: {self.folder} {kept}. Change or drop back_to_step.")
        try:
            return _read(files[step])
        except (DamagedFileError, OSError) as error:
            raise Error(f"Cannot go back to {files[step]}: {error}. Change or drop back_to_step.") from None

    def set_aside_after(self, step: int) -> Path | None:
        """Move any later checkpoints into a new folder, and return that."""
        later = [path for number, path in self._newest_first() if number > step]
        if not later or self._read_only:
            return None
        aside = next(path for number in count(1) if not (path := self.folder / f"set-aside-{number}").exists())
        with writing(aside):
            aside.mkdir()
            for path in later:
                path.rename(aside / path.name)
        return aside

    def save(self, checkpoint: Checkpoint) -> Path:
        path = self.folder / f"step-{checkpoint.step:06}.safetensors"
        if self._read_only:
            return path
        tensors = {f"{part}/{key}": value for part, state in checkpoint.parts.items() for key, value in state.items()}
        details = {name: getattr(checkpoint, name) for name in _DETAILS}
        write_verified(path, tensors, {"format": FORMAT, **details})
        self.damaged.pop(path, None)
        earlier = [file for step, file in self._newest_first() if step < checkpoint.step and file not in self.damaged]
        for file in earlier[KEPT - 1 :]:
            file.unlink(missing_ok=True)
        return path

    def _newest_first(self) -> list[tuple[int, Path]]:
        try:
            paths = list(self.folder.iterdir())
        except FileNotFoundError:
            return []
        matches = ((re.fullmatch(r"step-(\d+)\.safetensors", path.name), path) for path in paths)
        return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def _read(path: Path) -> Checkpoint:
    tensors, details = read_verified(path)
    if details["format"] > FORMAT:
        raise Error(f"{path} was written by a newer nbkit (format {details['format']}). Update nbkit to open it.")
    parts: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        part, key = name.split("/", 1)
        parts.setdefault(part, {})[key] = tensor
    return Checkpoint(**{name: details[name] for name in _DETAILS}, parts=parts)
