"""The files of a model in diffusers' format, whether in a folder or on the Hub."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from nbkit import demo
from nbkit.errors import Error
from nbkit.models.hub import INDEX, Repository
from nbkit.seeds import digest

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SINGLE_FILES = (".safetensors", ".ckpt", ".gguf")
_WEIGHTS = re.compile(
    r"(diffusion_pytorch_model|pytorch_model|model)(-\d+-of-\d+)?(\.(?P<variant>fp16|bf16))?"
    r"(-\d+-of-\d+)?\.(?P<format>safetensors|bin)(\.index(\.(?P<index_variant>fp16|bf16))?\.json)?"
)


class ModelSource:
    """Opening one downloads a single small file. The rest is fetched when it is first asked for."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._repository: Repository | None = None
        self.folder = demo.MODEL_FOLDER if name == demo.NAME else Path(name).expanduser().absolute()
        if not self.folder.is_dir():
            if self.folder.is_file() or name.lower().endswith(_SINGLE_FILES):
                raise Error(f"{name} is a single file. Give a model in diffusers' format, as a folder or a hub id.")
            if not _HUB_ID.fullmatch(name):
                # A pasted URL may hold a token, so only a path is repeated.
                where = f" at {self.folder}" if name.startswith(("/", ".", "~")) else " by that name"
                raise Error(f'There is no model folder{where}. Give a folder, a hub id as "owner/name", or "demo".')
            self._repository = Repository(name)
            self.folder = self._repository.folder
        listed = self._repository.files() if self._repository else None
        self._files = listed or {INDEX, *(f"{path.parent.name}/{path.name}" for path in self.folder.glob("*/*"))}
        if not (self.folder / INDEX).is_file():
            raise Error(f"{self.folder} has no {INDEX}. Give the top folder of a model in diffusers' format.")
        self.index = self.read_json(INDEX)

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads(self._fetch(name).read_bytes())
        except (OSError, ValueError):
            raise Error(f"{name} of {self.name} is missing or damaged. Download the model again.") from None

    def config(self, component: str) -> dict[str, Any]:
        return self.read_json(f"{component}/{'scheduler_config' if component == 'scheduler' else 'config'}.json")

    def fetch_all(self, component: str) -> Path:
        """The folder of a component that has no weights, such as a tokenizer."""
        for name in self._files_of(component):
            self._fetch(f"{component}/{name}")
        return self.folder / component

    def weight_files(self, component: str, half: bool) -> tuple[str | None, list[str]]:
        """One set of a component's weights, and its variant. Repositories often hold four or more."""
        sets: dict[tuple[str, str | None], list[str]] = {}
        for name in self._files_of(component):
            if match := _WEIGHTS.fullmatch(name):
                variant = match["variant"] or match["index_variant"]
                sets.setdefault((match["format"], variant), []).append(f"{component}/{name}")
        for file_format in ("safetensors", "bin"):
            for variant in ("fp16", None, "bf16") if half else (None, "fp16", "bf16"):
                if files := sets.get((file_format, variant)):
                    return variant, files
        raise Error(f"{self.name} has no weights in {component}/. Download the model again, or choose another.")

    def fetch_weights(self, component: str, half: bool) -> tuple[str | None, list[Path]]:
        variant, files = self.weight_files(component, half)
        self._fetch(f"{component}/config.json")
        return variant, [self._fetch(name) for name in files]

    def fingerprint(self, component: str) -> str:
        """Changes when a component's weights do. Needs no download, and reads about a megabyte a file."""
        if self._repository:
            return digest(self._repository.commit, component)
        _, files = self.weight_files(component, half=False)
        return digest(*(_sampled_hash(self.folder / name) for name in files))

    @property
    def hub_id(self) -> str | None:
        return self.name.lower() if self._repository else None

    def _files_of(self, component: str) -> list[str]:
        paths = (name.split("/") for name in self._files)
        return sorted(path[1] for path in paths if len(path) == 2 and path[0] == component)

    def _fetch(self, name: str) -> Path:
        if self._repository and name in self._files and not (self.folder / name).exists():
            self._repository.download(name)
        return self.folder / name


def _sampled_hash(path: Path, places: int = 64, length: int = 2**14) -> str:
    size = path.stat().st_size
    checksum = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(length, size // places)):
            file.seek(start)
            checksum.update(file.read(length))
    return checksum.hexdigest()
