"""Where each file of a run lives."""

import time
from contextlib import suppress
from pathlib import Path

from nbkit.config import Config
from nbkit.config.toml import CLASS_IMAGES, RUN_SETTINGS
from nbkit.errors import Error
from nbkit.storage import drive
from nbkit.storage.checkpoints import CHECKPOINTS, Checkpoints
from nbkit.storage.files import listed, write_file, writing
from nbkit.storage.outbox import outbox_of
from nbkit.storage.run_settings import settings_file


class RunFolder:
    def __init__(self, output: str, read_only: bool = False) -> None:
        # Of several processes, all but one only read.
        self.read_only = read_only
        self.path = Path(output).expanduser().resolve()
        drive.require_connected(self.path)
        self.outbox = outbox_of(self.path)
        self.checkpoints = Checkpoints(self.outbox)
        self.existed = False
        self.cache = self.path / "cache"
        self.class_images = self.path / CLASS_IMAGES
        self.logs = self.path / "logs"

    def look(self) -> bool:
        """Whether the folder exists, once earlier writes of this process have ended."""
        with self.checkpoints.reading():
            if not self.outbox.answers():
                raise OSError("it does not answer")
            if self.path.is_file():
                raise Error(f"output is a file, {self.path}. Give a folder for the run.")
            self.existed = self.path.is_dir()
        drive.require_connected(self.path)
        return self.existed

    def open(self, config: Config, has_progress: bool) -> list[str]:
        """Make the folder, and keep the settings in it. Returns what the user should know about it."""
        if self.read_only:
            return []
        notes = []
        if not self.existed and (aside := self._set_local_files_aside()):
            notes.append(
                f"WARNING: an earlier run in {self.path}, which has gone, left checkpoints on this machine. "
                f'To carry that on, choose another output and set branch_from="{aside}".'
            )
        if drive.is_available() and not drive.is_on_drive(self.path):
            notes.append(
                f"WARNING: {self.path} is not on Google Drive, so the run will be LOST when this runtime ends. "
                "Set output to a folder within the one that nbkit.connect_drive() returns."
            )
        self.outbox.then(self.outbox.deliver_kept)
        self._write_settings(settings_file(config), has_progress)
        return notes

    def _set_local_files_aside(self) -> Path | None:
        """What waited for a folder that was deleted or moved must not enter a new run of the same name."""
        local = self.outbox.local
        self.outbox.trouble = None
        if not self.outbox.kept():
            return None
        with writing(local):
            aside = local.rename(local.with_name(f"{local.name}-until-{time.time_ns() // 10**6}"))
        return aside if listed(aside / CHECKPOINTS) else None

    def _write_settings(self, content: bytes, has_progress: bool) -> None:
        """A new run needs a folder that takes files. One with progress carries on even when its drive is full."""
        path = self.outbox.find(self.path / RUN_SETTINGS)
        # Each rewrite is another chance for a disconnect to leave Drive with an empty file.
        with suppress(OSError):
            if path and path.read_bytes() == content:
                return
        if has_progress and self.existed:
            self.outbox.send(RUN_SETTINGS, content)
        else:
            write_file(self.path / RUN_SETTINGS, content)
