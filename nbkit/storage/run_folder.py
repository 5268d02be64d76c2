"""Where each file of a run lives."""

from pathlib import Path

from nbkit import demo
from nbkit.config import Config
from nbkit.config.toml import RUN_SETTINGS, to_toml
from nbkit.errors import Error
from nbkit.storage import drive
from nbkit.storage.checkpoints import Checkpoints
from nbkit.storage.files import write_file


class RunFolder:
    def __init__(self, output: str) -> None:
        self.path = Path(output).expanduser().resolve()
        if self.path.is_relative_to(drive.MOUNT) and not drive.is_mounted():
            # A folder made there now would block the mount, and vanish with the runtime.
            raise Error(f"{self.path} is on Google Drive, which is not connected. Run nbkit.connect_drive() first.")
        if self.path.is_file():
            raise Error(f"output is a file, {self.path}. Give a folder for the run.")
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.cache = self.path / "cache"
        self.samples = self.path / "samples"

    def export_file(self, step: int) -> Path:
        return self.path / "exports" / f"{self.path.name}-step-{step:06}.safetensors"

    def write_settings(self, config: Config) -> None:
        settings = config.model_dump(exclude_defaults=True, exclude={"output"})
        for name in ("model", "data"):
            location = Path(settings[name]).expanduser()
            if settings[name] != demo.NAME and location.exists():
                settings[name] = str(location.absolute())
        path, content = self.path / RUN_SETTINGS, to_toml(settings).encode()
        # Each rewrite is another chance for a disconnect to leave Drive with an empty file.
        if not (path.is_file() and path.read_bytes() == content):
            write_file(path, content)
