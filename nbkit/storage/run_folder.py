"""Where each file of a run lives."""

from pathlib import Path

from nbkit import demo
from nbkit.config import Config
from nbkit.config.toml import CLASS_IMAGES, RUN_SETTINGS, to_toml
from nbkit.errors import Error
from nbkit.storage import drive
from nbkit.storage.checkpoints import Checkpoints
from nbkit.storage.files import write_file


class RunFolder:
    def __init__(self, output: str, read_only: bool = False) -> None:
        # Of several processes, all but one only read.
        self.read_only = read_only
        self.path = Path(output).expanduser().resolve()
        drive.require_connected(self.path)
        if self.path.is_file():
            raise Error(f"output is a file, {self.path}. Give a folder for the run.")
        self.checkpoints = Checkpoints(self.path / "checkpoints", read_only)
        self.cache = self.path / "cache"
        self.samples = self.path / "samples"
        self.class_images = self.path / CLASS_IMAGES
        self.logs = self.path / "logs"

    def export_path(self, step: int, suffix: str) -> Path:
        return self.path / "exports" / f"{self.path.name}-step-{step:06}{suffix}"

    def write_settings(self, config: Config) -> None:
        settings = config.model_dump(exclude_defaults=True, exclude={"output"})
        for name in settings.keys() & {"model", "data", "class_data", "start_from"}:
            location = Path(settings[name]).expanduser()
            if name == "class_data" or (settings[name] != demo.NAME and location.exists()):
                settings[name] = str(location.absolute())
        path, content = self.path / RUN_SETTINGS, to_toml(settings).encode()
        # Each rewrite is another chance for a disconnect to leave Drive with an empty file.
        if not self.read_only and not (path.is_file() and path.read_bytes() == content):
            write_file(path, content)
