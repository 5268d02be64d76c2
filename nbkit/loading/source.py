"""Where each component of a model comes from: a diffusers folder or repository, a single file, or a separate VAE."""

import json
import re
from collections.abc import Generator, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from nbkit import demo
from nbkit.config import Config
from nbkit.errors import Error, some_of
from nbkit.loading.hub import AbsentError, Repository, has_every_shard, is_cached, parse_address
from nbkit.loading.layouts import FilePart, Layout
from nbkit.loading.single_file import SingleFile, is_single_file
from nbkit.network import HubError
from nbkit.seeds import digest
from nbkit.storage.headers import sampled_hash

INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"
# In order of preference.
_FORMATS = ("safetensors", "bin")
_WEIGHTS = re.compile(
    r"(diffusion_pytorch_model|pytorch_model|model)(-\d+-of-\d+)?(\.(?P<variant>[a-z]\w*))??"
    r"(-\d+-of-\d+)?\.(?P<format>safetensors|bin)(\.index(\.(?P<index_variant>\w+))?\.json)?"
)

# Two VAEs are interchangeable if these agree. The values are diffusers' defaults.
_LATENT_SPACE = {"latent_channels": 4, "scaling_factor": 0.18215}


class ModelFolder:
    """Opening one downloads a single small file. The rest is fetched when it is first asked for.

    A component is a subfolder's name, or "" for a model that is one component, such as a VAE.
    """

    def __init__(
        self, name: str, revision: str | None = None, variant: str | None = None, first_file: str = INDEX
    ) -> None:
        self.name, self._variant, self.first_file = name, variant, first_file
        self._repository: Repository | None = None
        self.path = demo.MODEL_FOLDER if name == demo.NAME else Path(name).expanduser().absolute()
        if not self.path.is_dir():
            if not (address := parse_address(name, revision)):
                where = " by that name" if "://" in name else f" at {self.path}"
                raise Error(
                    f"There is no model folder{where}. Give a folder, a .safetensors file, a Hugging Face id as "
                    '"owner/name", a link, or "demo".'
                )
            try:
                self._repository = Repository(address, first_file)
            except AbsentError:
                raise AbsentError(
                    f"{address.repo_id} has no {first_file}, so it is not a whole model in diffusers' format. If it is "
                    "a LoRA, give its base model. If it has a checkpoint, give that .safetensors file's URL."
                ) from None
            self.path = self._repository.download(first_file).parents[first_file.count("/")]
        listed = set(self._repository.files) if self._repository else None
        present = (*self.path.glob("*"), *self.path.glob("*/*"))
        self._files = listed or {path.relative_to(self.path).as_posix() for path in present}
        if not (self.path / first_file).is_file():
            raise AbsentError(
                f"{self.path} has no {first_file}. Give the top folder of a model in diffusers' format, "
                "or the path of one .safetensors file."
            )
        if variant and variant not in self.variants():
            self._require_listing()

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads(self._fetch(name).read_bytes())
        except (OSError, ValueError):
            self._require_listing()
            raise Error(f"{name} of {self.name} is missing or damaged. Download the model again.") from None

    def config(self, component: str) -> dict[str, Any]:
        name = "scheduler_config.json" if component == "scheduler" else "config.json"
        return self.read_json(_within(component, name))

    def fetch_all(self, component: str) -> Path:
        """The folder of a tokenizer, without any weights in it."""
        if not self._files_of(component):
            self._require_listing()
        for name in self._files_of(component):
            if not _WEIGHTS.fullmatch(name):
                self._fetch(_within(component, name))
        return self.path / component

    def variants(self) -> set[str]:
        matches = (_WEIGHTS.fullmatch(name.rpartition("/")[2]) for name in self._files)
        return {match["variant"] for match in matches if match and match["variant"]}

    def weight_files(self, component: str, half: bool) -> tuple[str | None, list[str]]:
        """One set of a component's weights, and its variant. Repositories often hold four or more."""
        sets: dict[tuple[str, str | None], list[str]] = {}
        for name in self._files_of(component):
            if match := _WEIGHTS.fullmatch(name):
                variant = match["variant"] or match["index_variant"]
                sets.setdefault((match["format"], variant), []).append(_within(component, name))
        usual = ("fp16", None, "bf16") if half else (None, "fp16", "bf16")
        asked = [self._variant] if self._variant else []
        for file_format, variant in (*product(_FORMATS, asked), *product(_FORMATS, usual)):
            if files := sets.get((file_format, variant)):
                if not has_every_shard(files):
                    self._require_listing()
                return variant, files
        self._require_listing()
        raise Error(f"{self.name} has no weights in {component}/. Download the model again, or choose another.")

    def fetch_weights(self, component: str, half: bool) -> Generator[Path, None, None]:
        """Yields each file once it is there. The next one downloads meanwhile, until the generator is closed."""
        _, names = self.weight_files(component, half)
        yield from self._repository.downloads(names) if self._repository else (self.path / name for name in names)

    def is_downloaded(self, component: str, half: bool) -> bool:
        return all((self.path / name).exists() for name in self.weight_files(component, half)[1])

    def missing(self, component: str, half: bool) -> dict[Path, int]:
        return self._repository.missing(self.weight_files(component, half)[1]) if self._repository else {}

    def download_bytes(self, component: str, half: bool) -> int:
        repository = self._repository
        return sum(repository.size_of(name) for name in self.weight_files(component, half)[1]) if repository else 0

    def fingerprint(self, component: str) -> str:
        """Changes when a component's weights do. Needs no download."""
        _, files = self.weight_files(component, half=False)
        if self._repository:
            return digest(self._repository.commit, files)
        return digest(*(sampled_hash(self.path / name) for name in files))

    @property
    def hub_id(self) -> str | None:
        return self._repository.repo_id if self._repository else None

    def _require_listing(self) -> None:
        if self._repository:
            self._repository.require_listing()

    def _files_of(self, component: str) -> list[str]:
        paths = (name.rpartition("/") for name in self._files)
        return sorted(name for folder, _, name in paths if folder == component)

    def _fetch(self, name: str) -> Path:
        if self._repository and name in self._files and not (self.path / name).exists():
            self._repository.download(name)
        return self.path / name


class ModelSource:
    """Opening one reads only small files and headers."""

    def __init__(self, config: Config, file: SingleFile | None = None, layout: Layout | None = None) -> None:
        """`file` and its `layout` are given if the model is a single file."""
        self.name, self.file, self.layout = config.model, file, layout
        self.notes: list[str] = []
        # The components that come from a single file, and those in another folder than the model's.
        self.in_files: dict[str, tuple[SingleFile, FilePart]] = {}
        self._elsewhere: dict[str, tuple[ModelFolder, str]] = {}
        # The family sets these: values that replace those in a component's config, and classes of its own.
        self.overrides: dict[str, dict[str, Any]] = {}
        self.classes: Mapping[str, type] = {}
        self._supplied: dict[str, dict[str, Any]] = {}
        if file and layout:
            self._folder = _components_for(file, config.components_from or layout.original, config.variant)
            parts = layout.parts.items()
            self.in_files = {name: (file, part) for name, part in parts if file.prefix_of(part) is not None}
        else:
            self._folder = _pipeline_folder(config.model, config.revision, config.variant)
        if config.variant and config.variant not in (variants := self._folder.variants()):
            others = f"only {some_of(sorted(variants))}" if variants else "nor any other"
            raise Error(f"{self._folder.name} has no variant {config.variant!r}, {others}. Change or drop variant.")
        if config.revision and not self.hub_id:
            self.notes.append("revision has no effect, because the model is not from Hugging Face.")
        if config.components_from and not self.file:
            self.notes.append("components_from has no effect, because the model is not a single file.")
        self.index = self._folder.read_json(self._folder.first_file)
        if config.distilled is not None and not self.file:
            self.notes.append("distilled has no effect, because the model is not a single file.")
        if config.vae:
            self._take_vae(config.vae)

    @property
    def hub_id(self) -> str | None:
        """The repository's id, followed by the file's path if the model is a single file."""
        return (self.file or self._folder).hub_id

    @property
    def short_name(self) -> str:
        return self.file.file_name if self.file else Path(self.name).name

    def folder_of(self, component: str) -> tuple[ModelFolder, str]:
        """A component's folder, and its name there. That has its config, and its weights unless it is `in_files`."""
        return self._elsewhere.get(component, (self._folder, component))

    def config(self, component: str) -> dict[str, Any]:
        folder, name = self.folder_of(component)
        return (self._supplied.get(component) or folder.config(name)) | self.overrides.get(component, {})

    def supply(self, component: str, config: Mapping[str, Any]) -> None:
        """A component of diffusers' that has no weights, and is not in the index."""
        self._supplied[component], self.index[component] = dict(config), ["diffusers", config["_class_name"]]

    def fingerprint(self, component: str) -> str:
        """Changes when a component's weights do. Needs no download, and reads about a megabyte a file."""
        folder, name = self.folder_of(component)
        return self.in_files[component][0].fingerprint if component in self.in_files else folder.fingerprint(name)

    def quantization(self, component: str) -> str | None:
        """How a component's files store its linear layers: as `Choice.quantization`, or None if not quantized."""
        if component in self.in_files:
            file, part = self.in_files[component]
            return file.quantization(part)
        return "nf4" if is_nf4(self.config(component).get("quantization_config") or {}) else None

    def is_downloaded(self, component: str, half: bool) -> bool:
        if component in self.in_files:
            return self.in_files[component][0].is_downloaded
        folder, name = self.folder_of(component)
        return folder.is_downloaded(name, half)

    def missing(self, components: dict[str, bool]) -> dict[Path, int]:
        """What this runtime has yet to download of these, by where it goes."""
        missing: dict[Path, int] = {}
        for component, half in components.items():
            folder, name = self.folder_of(component)
            missing |= (
                self.in_files[component][0].missing() if component in self.in_files else folder.missing(name, half)
            )
        return missing

    def download_bytes(self, components: dict[str, bool]) -> int:
        """What a new runtime downloads. `components` says of each whether 16-bit weights will do."""
        files = {self.in_files[name][0] for name in components if name in self.in_files}
        folders = ((*self.folder_of(name), half) for name, half in components.items() if name not in self.in_files)
        in_folders = sum(folder.download_bytes(name, half) for folder, name, half in folders)
        return in_folders + sum(file.download_bytes() for file in files)

    def _take_vae(self, name: str) -> None:
        if is_single_file(name):
            self.in_files["vae"] = (file := SingleFile(name, kind="vae"), file.vae_part())
            return
        own = self.config("vae")
        try:
            self._elsewhere["vae"] = ModelFolder(name, first_file="config.json"), ""
        except AbsentError:
            self._elsewhere["vae"] = ModelFolder(name, first_file="vae/config.json"), "vae"
        self.in_files.pop("vae", None)
        other = self.config("vae")
        is_alike = all(other.get(key, usual) == own.get(key, usual) for key, usual in _LATENT_SPACE.items())
        if other.get("_class_name") != own.get("_class_name") or not is_alike:
            raise Error(f"vae is {name}, which is not a VAE for {self.name}. Give one made for the same model family.")


def is_nf4(quantization_config: Mapping[str, Any]) -> bool:
    return bool(quantization_config.get("load_in_4bit")) and quantization_config.get("bnb_4bit_quant_type") == "nf4"


def _pipeline_folder(name: str, revision: str | None, variant: str | None) -> ModelFolder:
    """A modular index says where each component is. nbkit takes them all from beside it."""
    try:
        return ModelFolder(name, revision, variant)
    except (AbsentError, HubError) as error:
        # Without the Hub, only the cache can tell which index a model has.
        if isinstance(error, AbsentError) or is_cached(name, revision, MODULAR_INDEX):
            with suppress(AbsentError):
                return ModelFolder(name, revision, variant, MODULAR_INDEX)
        raise


def _components_for(file: SingleFile, name: str, variant: str | None) -> ModelFolder:
    try:
        return _pipeline_folder(name, None, variant)
    except Error as error:
        remedy = "For the setting model, components_from can name another source of them."
        raise Error(f"{file.name} needs the configs and tokenizers of {name}. {error} {remedy}") from None


def _within(component: str, name: str) -> str:
    return f"{component}/{name}" if component else name
