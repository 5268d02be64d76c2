"""A checkpoint as people download it: one safetensors or GGUF file, in its model's original layout.

It is read a tensor at a time, under diffusers' names. diffusers' own converter takes only whole checkpoints, and works
in one direction. kohya's LoRA files use the same layout.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nbkit.errors import Error
from nbkit.models.download import OnBytes
from nbkit.models.hub import Repository, parse_address
from nbkit.models.quantization import QuantizedLinear, Weight, dense
from nbkit.models.weight_file import GGUF_HEADER_BYTES, WeightFile, gguf_header, header_of, is_readable, quantization_of
from nbkit.seeds import digest
from nbkit.storage import headers

_LORA = re.compile(r"lora[._](down|A|linear_layer)|\.lokr_w1|\.hada_w1|\.oft_blocks")

ComponentConfig = Mapping[str, Any]
DENOISER_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "")


class Stored(NamedTuple):
    read: Callable[[], Weight]
    # How many of its file's bytes that needs.
    end: float


@dataclass(frozen=True)
class FileKey:
    """Where one of diffusers' tensors is in a single file."""

    key: str
    # For layers that are fused into one: this one's first row, and the total rows, in units of the model's width.
    share: tuple[int, int] | None = None
    # Its two halves come in the other order.
    swapped: bool = False
    transposed: bool = False
    # A linear layer that is stored as a 1 x 1 convolution.
    as_convolution: bool = False
    flattened: bool = False


@dataclass(frozen=True)
class FilePart:
    """One component within a single file."""

    # The prefixes that its keys may have. Exports use the first.
    prefixes: tuple[str, ...]
    key_of: Callable[[str, ComponentConfig], FileKey]


@dataclass(frozen=True)
class Layout:
    """The single files of one model."""

    # The repository that has the configs and tokenizers, and any component that a file lacks.
    original: str
    # The architecture's name in Stability's model spec.
    spec_name: str
    # By component, the denoiser first.
    parts: dict[str, FilePart]
    # Whether only the file's name tells `original` from a sibling with the same layers.
    is_guessed: bool = False


def vae_key(name: str, config: ComponentConfig) -> FileKey:
    last_level = len(config["block_out_channels"]) - 1
    attention = {"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out"}
    rules: dict[str, str | Callable[[re.Match[str]], str]] = {
        r"mid_block\.attentions\.0\.(.+)\.": lambda match: f"mid.attn_1.{attention[match[1]]}.",
        r"mid_block\.resnets\.(\d+)": lambda match: f"mid.block_{int(match[1]) + 1}",
        r"up_blocks\.(\d+)": lambda match: f"up.{last_level - int(match[1])}",
        r"down_blocks": "down",
        r"resnets": "block",
        r"samplers\.0": "sample",
        r"conv_shortcut": "nin_shortcut",
        r"conv_norm_out": "norm_out",
    }
    return FileKey(rewritten(name, rules), as_convolution=".to_" in name and name.endswith(".weight"))


def rewritten(name: str, rules: Mapping[str, Any]) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def is_single_file(name: str) -> bool:
    path = Path(name).expanduser()
    return path.is_file() or (
        not path.is_dir() and path.suffix.lower() in (".safetensors", ".sft", ".gguf", *headers.BY_SUFFIX)
    )


class SingleFile:
    """A file on the Hub is checked by its header, and downloaded when a tensor is first needed."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.local_path = name, Path(name).expanduser().absolute()
        self._repository: Repository | None = None
        self.hub_id: str | None = None
        self.url: str | None = None
        address = None if self.local_path.parent.is_dir() else parse_address(name, revision)
        if self.local_path.is_file():
            self.header = header_of(self.local_path)
        elif refusal := headers.BY_SUFFIX.get(self.local_path.suffix.lower()):
            raise Error(f"{name} {refusal}")
        elif address and address.file:
            self._repository, self._file = Repository(address, address.file), address.file
            self.hub_id = f"{address.repo_id}/{address.file}"
            self.url = f"https://huggingface.co/{address.repo_id}/blob/{address.revision or 'main'}/{address.file}"
            if not (header := _header_on_the_hub(self._repository, address.file)):
                raise Error(f"{name} {headers.NOT_WEIGHTS}")
            self.header = header
        elif "://" in name:
            raise Error(f"{name} is not on Hugging Face. Download it, and give the file's path.")
        else:
            raise Error(
                f"There is no file at {self.local_path}. Check the path; if it is on Drive, connect Drive first."
            )
        self.keys = self.header.dtypes.keys()

    def fetch(self, on_bytes: OnBytes | None = None) -> Path:
        return self._repository.download(self._file, on_bytes) if self._repository else self.local_path

    @property
    def is_downloaded(self) -> bool:
        return not self._repository or self._repository.cached(self._file) is not None

    def quantization(self, part: FilePart) -> str | None:
        prefix = self.prefix_of(part) or ""
        kinds = (quantization_of(self.header, key) for key in self.keys if key.startswith(prefix))
        return next(filter(None, kinds), None)

    def has_quantized(self, part: FilePart, config: ComponentConfig, names: Iterable[str]) -> bool:
        """Whether all of these tensors are quantized."""
        keys = (self._key_of(name, self.prefix_of(part) or "", part, config).key for name in names)
        return all(key in self.keys and quantization_of(self.header, key) for key in keys)

    @cached_property
    def bytes_a_quantized_weight(self) -> float:
        """A GGUF file mixes several formats."""
        places = [place for place in self.header.places.values() if len(place.shape) == 2]
        return sum(place.end - place.start for place in places) / sum(math.prod(place.shape) for place in places)

    def download_bytes(self) -> int:
        return self._repository.sizes.get(self._file, 0) if self._repository else 0

    @cached_property
    def fingerprint(self) -> str:
        if self._repository:
            return digest(self._repository.commit, self._file)
        return digest(headers.sampled_hash(self.local_path))

    def has_key(self, pattern: str) -> bool:
        return any(re.search(pattern, key) for key in self.keys)

    def is_named(self, pattern: str) -> bool:
        return bool(re.search(pattern, Path(self.name).name, re.IGNORECASE))

    def require_no_lora(self) -> None:
        if self.has_key(_LORA.pattern):
            raise Error(
                f"{self.name} is a LoRA, not a base model. Set model to the model that it was trained on. "
                "To train an nbkit or diffusers LoRA further, give it as start_from."
            )

    def unrecognised(self, supported: str) -> Error:
        """The error for a file that no family recognises."""
        if self.has_key(r"(^|\.)decoder\.conv_in") and not self.has_key(r"diffusion_model\."):
            return Error(f"{self.name} is a VAE, not a base model. Give it as vae, beside a model.")
        if self.has_key(r"^down_blocks\.|^text_model\.|^encoder\.block\."):
            return Error(
                f"{self.name} is one part of a model. Give the folder or the hub id that has model_index.json."
            )
        return Error(f"{self.name} is not a checkpoint of {supported}. Choose one of those.")

    def prefix_of(self, part: FilePart) -> str | None:
        """None if the file lacks that component."""
        return next((prefix for prefix in part.prefixes if any(key.startswith(prefix) for key in self.keys)), None)

    def vae_part(self) -> FilePart:
        for prefix in ("", "first_stage_model.", "vae."):
            if f"{prefix}decoder.conv_in.weight" in self.keys:
                return FilePart((prefix,), vae_key)
        raise Error(f"vae is {self.name}, which holds no VAE that nbkit reads. Give another, or leave vae out.")

    def require_whole(self, component: str, part: FilePart, config: ComponentConfig, names: Mapping[str, Any]) -> None:
        """Check from the header alone that the file has every tensor in `names`, in a format that nbkit reads."""
        prefix = self.prefix_of(part) or ""
        for name in names:
            file_key = self._key_of(name, prefix, part, config)
            if file_key.key not in self.keys:
                raise Error(
                    f"{self.name} lacks {file_key.key}, so its {component} is not a standard one. Choose a plain "
                    "text-to-image checkpoint, or set components_from to a model of the same architecture."
                )
            if not is_readable(self.header, file_key.key):
                raise Error(
                    f"{self.name} is quantized to integers ({self.header.dtypes[file_key.key]}) in a way that nbkit "
                    "does not know. Download its NF4, fp8, fp16 or bf16 version, or a GGUF such as Q4_K_S or Q8_0."
                )

    def stored(
        self, file: WeightFile, part: FilePart, config: ComponentConfig, shapes: Mapping[str, torch.Size]
    ) -> dict[str, Stored]:
        """The tensors named in `shapes`. Reading raises ValueError if one has another shape."""
        prefix, read_fused = self.prefix_of(part) or "", lru_cache(maxsize=1)(file.read)
        keys = {name: self._key_of(name, prefix, part, config) for name in shapes}
        return {
            name: Stored(
                partial(_unfused, read_fused if key.share else file.read, key, shapes[name]), file.end_of(key.key)
            )
            for name, key in keys.items()
            if key.key in self.keys
        }

    def _key_of(self, name: str, prefix: str, part: FilePart, config: ComponentConfig) -> FileKey:
        """Some files have diffusers' names, early ones no `text_model.`, and ComfyUI's own `weight` for `scale`."""
        file_key = part.key_of(name, config)
        if prefix + file_key.key not in self.keys:
            for other in (name, name.removeprefix("text_model."), re.sub(r"\.scale$", ".weight", file_key.key)):
                if prefix + other in self.keys:
                    return FileKey(prefix + other)
        return replace(file_key, key=prefix + file_key.key)


def _header_on_the_hub(repository: Repository, name: str) -> headers.Header | None:
    if cached := repository.cached(name):
        return header_of(cached)
    if not name.lower().endswith(".gguf"):
        return repository.header(name)
    return gguf_header(name, repository.start_of(name, GGUF_HEADER_BYTES), repository.sizes[name])


def _unfused(read: Callable[[str], Weight], file_key: FileKey, shape: torch.Size) -> Weight:
    """Rows are taken in the file's own format, so a quantized weight stays as it is."""
    weight = read(file_key.key)
    if file_key.share or file_key.swapped:
        rows = torch.arange(weight.shape[0])
        if file_key.share:
            first = file_key.share[0] * len(rows) // file_key.share[1]
            rows = rows[first : first + shape[0]]
        if file_key.swapped:
            rows = rows.roll(len(rows) // 2)
        weight = weight.rows(rows) if isinstance(weight, QuantizedLinear) else weight[rows]
    if file_key.transposed:
        weight = dense(weight).T
    if file_key.flattened and weight.shape.numel() == shape.numel():
        weight = dense(weight).view(shape)
    # Linear layers and 1 x 1 convolutions stand for each other.
    if [side for side in weight.shape if side != 1] != [side for side in shape if side != 1]:
        raise ValueError(f"{file_key.key} is {list(weight.shape)}, where a standard model has {list(shape)}")
    return weight if weight.shape == shape else dense(weight).reshape(shape)
