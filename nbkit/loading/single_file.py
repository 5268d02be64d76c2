"""A checkpoint as people download it: one safetensors or GGUF file, read a tensor at a time under diffusers' names."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path

import torch

from nbkit.config.privacy import without_secrets
from nbkit.errors import Error, some_of
from nbkit.loading import formats
from nbkit.loading.civitai import Kind
from nbkit.loading.formats import quantization_of
from nbkit.loading.hub import Repository, parse_address
from nbkit.loading.layouts import VAE_PREFIXES, ComponentConfig, FileKey, FilePart, rewritten, unwrapped, vae_key
from nbkit.loading.links import Link
from nbkit.loading.weight_file import Reader, WeightFile, gguf_header, header_of
from nbkit.numerics.quantization import QuantizedLinear, Weight, dense
from nbkit.seeds import digest
from nbkit.storage import headers
from nbkit.storage.files import listed
from nbkit.storage.mirror import fetch, mirror_of

# A denoiser's GGUF header takes about 60 kB.
_GGUF_HEADER_BYTES = 2**20
_LORA = r"lora[._](down|A|linear_layer)|\.lokr_w1|\.hada_w1|\.oft_blocks"
_ENCODER = r"^text_model\.|^encoder\.block\.|embed_tokens\."
# Other names of a tensor: in early CLIP files, in diffusers' first VAEs, and in VAEs that nest their quant_conv.
_OTHER_NAMES = (
    {r"^text_model\.": ""},
    {"to_q": "query", "to_k": "key", "to_v": "value", r"to_out\.0": "proj_attn"},
    {"^quant_conv": "encoder.quant_conv", "^post_quant_conv": "decoder.post_quant_conv"},
)
# What files keep that inference does not use: schedules, training state, tables, the heads of text encoders, and the
# last block of an OpenCLIP encoder that is read one block earlier.
_NEEDLESS = re.compile(
    r"^[^.]*$|(^|\.)(model_ema|loss|pos_embedder|embedding_manager)\.|(sigmas|_ids|_mask|_extra_state|comfy_quant)$"
    r"|comfy_attention\.config$|lm_head|repa_projectors"
    r"|text_projection|embed_tokens|^(cond_stage_model|conditioner\.embedders\.0)\.model\.transformer\.resblocks\."
)


def is_single_file(name: str) -> bool:
    path = Path(name).expanduser()
    has_suffix = path.suffix.lower() in (".safetensors", ".sft", ".gguf", *headers.BY_SUFFIX)
    return path.is_file() or (has_suffix and not path.is_dir()) or _is_link(name)


def lora_at(location: str | os.PathLike[str]) -> Path:
    """The LoRA's path, once any link is downloaded."""
    if "://" not in (name := without_secrets(os.fspath(location))):
        path = Path(name).expanduser()
        # On the Hub, with any files of new tokens beside it.
        if mirror_of(path):
            fetch(*(each for each in listed(path.parent) if each.name.startswith(path.stem)))
        return path
    file = SingleFile(name, kind="lora")
    if not file.has_key(_LORA):
        raise Error(f"{file.name} is no LoRA, and was not downloaded. If it is a whole model, give it as model.")
    return file.fetch()


def _is_link(name: str) -> bool:
    return "://" in name and not parse_address(name, None)


class SingleFile:
    """A file on the Hub or behind a link is checked by its header, and downloaded when a tensor is first needed."""

    def __init__(self, name: str, revision: str | None = None, kind: Kind = "model") -> None:
        self.name, self.local_path = name, Path(name).expanduser().absolute()
        self._repository: Repository | None = None
        self._link: Link | None = None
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
            self.header = self._header_on_the_hub(self._repository)
        elif address and "://" in name:
            raise Error(f"{name} is a whole repository. Give the link of one .safetensors file in it.")
        elif "://" in name:
            self._link = Link(name, kind)
            self.header = self._header_behind(self._link)
        else:
            of_hub = " A file on the Hub is written as owner/name/file.safetensors." if address else ""
            remedy = f"Check the path; if it is on Drive, connect Drive first.{of_hub}"
            raise Error(f"There is no file at {self.local_path}. {remedy}")
        self.file_name = self._link.name if self._link else Path(name).name
        self.keys = self.header.dtypes.keys()
        self._by_name = {unwrapped(key): key for key in self.keys}

    def _header_on_the_hub(self, repository: Repository) -> headers.Header:
        if cached := repository.cached(file := self._file):
            return header_of(cached)
        if file.lower().endswith(".gguf"):
            return gguf_header(file, repository.start_of(file, _GGUF_HEADER_BYTES), repository.size_of(file))
        if not (header := repository.header(file)):
            raise Error(f"{self.name} {headers.NOT_WEIGHTS}")
        return header

    def _header_behind(self, link: Link) -> headers.Header:
        if link.path:
            return header_of(link.path)
        if link.start.startswith(b"GGUF"):
            return gguf_header(self.name, link.start, link.size)
        return headers.header_in(link.start, link.size or math.inf, self.name)

    def fetch(self) -> Path:
        if self._link:
            return self._link.fetch()
        return self._repository.download(self._file) if self._repository else self.local_path

    @property
    def is_downloaded(self) -> bool:
        return not self.missing()

    def missing(self) -> dict[Path, int]:
        """The bytes that it has yet to download, by where they go."""
        if self._link:
            return self._link.missing()
        return self._repository.missing([self._file]) if self._repository else {}

    def quantization(self, part: FilePart) -> str | None:
        prefix = self.prefix_of(part) or ""
        kinds = (quantization_of(self.header, key) for name, key in self._by_name.items() if name.startswith(prefix))
        return "+".join(sorted(set(filter(None, kinds)))) or None

    def quantized_bytes(self, part: FilePart, config: ComponentConfig, names: Iterable[str]) -> dict[str, float]:
        """Those of these tensors that are quantized, each with its bytes per weight."""
        keys = {name: each.key for name, each in self._keys_of(names, part, config).items() if each.key in self.keys}
        return {name: size for name, key in keys.items() if (size := formats.bytes_per_weight(self.header, key))}

    def download_bytes(self) -> int:
        if self._link:
            return self._link.path.stat().st_size if self._link.path else self._link.size
        return self._repository.size_of(self._file) if self._repository else 0

    @cached_property
    def fingerprint(self) -> str:
        if self._link:
            return digest(self._link.sha256)
        if self._repository:
            return digest(self._repository.commit, self._file)
        return digest(headers.sampled_hash(self.local_path))

    @property
    def published_sha256(self) -> str | None:
        """As its site lists it. A local file has none, because reading gigabytes from Drive takes minutes."""
        if self._link:
            return self._link.known_sha256
        entry = self._repository.files.get(self._file) if self._repository else None
        return entry.lfs.sha256 if entry and entry.lfs else None

    def has_key(self, pattern: str) -> bool:
        return any(re.search(pattern, name) for name in self._by_name)

    def is_named(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.file_name, re.IGNORECASE))

    def require_no_lora(self) -> None:
        if self.has_key(_LORA):
            raise Error(
                f"{self.name} is a LoRA, not a base model. Set model to the model that it was trained on. "
                "To train an nbkit or diffusers LoRA further, give it as start_from."
            )

    def unrecognised(self, supported: str) -> Error:
        """The error for a file that no family recognises."""
        if self.has_key(r"(^|\.)decoder\.conv(_in|1)\.") and not self.has_key(r"diffusion_model\."):
            return Error(f"{self.name} is a VAE, not a base model. Give it as vae, beside a model.")
        if self.has_key(_ENCODER):
            return Error(f"{self.name} is a text encoder, not a base model. Give it as text_encoder, beside a model.")
        if self.has_key(r"^down_blocks\."):
            return Error(
                f"{self.name} is one part of a model. Give the folder or the hub id that has model_index.json."
            )
        return Error(f"{self.name} is not a checkpoint of {supported}. Choose one of those.")

    def prefix_of(self, part: FilePart) -> str | None:
        """None if the file lacks that component."""
        present = (prefix for prefix in part.prefixes if any(name.startswith(prefix) for name in self._by_name))
        return next(present, None)

    def depths(self, part: FilePart) -> dict[str, int]:
        """How many blocks each list has. People add blocks to a model, and prune them."""
        prefix, depths = re.escape(self.prefix_of(part) or ""), {}
        for entry, blocks in part.depths.items():
            matches = map(re.compile(rf"{prefix}(?:{blocks})\.(?P<number>\d+)\.").match, self._by_name)
            if numbers := {match["number"] for match in matches if match}:
                depths[entry] = len(numbers)
        return depths

    def vae_part(self) -> FilePart:
        for prefix in ("", *VAE_PREFIXES):
            if any(f"{prefix}decoder.{first}.weight" in self._by_name for first in ("conv_in", "conv1")):
                return FilePart((prefix,), vae_key)
        remedy = "Give it as text_encoder" if self.has_key(_ENCODER) else "Give another"
        raise Error(f"vae is {self.name}, which holds no VAE that nbkit reads. {remedy}, or leave vae out.")

    def holds(self, part: FilePart, config: ComponentConfig, shapes: Mapping[str, torch.Size]) -> bool:
        """Whether it has all of these tensors, with vectors of the same lengths. Formats pack matrices in many ways."""
        keys = {name: each.key for name, each in self._keys_of(shapes, part, config).items()}
        vectors = (name for name, shape in shapes.items() if len(shape) == 1)
        return self.keys >= {*keys.values()} and all(
            self.header.places[keys[name]].shape == shapes[name] for name in vectors
        )

    def require_whole(
        self, component: str, part: FilePart, config: ComponentConfig, shapes: Mapping[str, torch.Size]
    ) -> set[str]:
        """The keys of these tensors. The header alone shows whether all are there, in sizes and formats that fit."""
        keys = self._keys_of(shapes, part, config)
        remedy = "Choose a plain text-to-image checkpoint, or set components_from to a model of the same architecture."
        if component == "vae":
            remedy = "Give a VAE of the model's family as vae."
        # ComfyUI's repacks of such files fuse layers.
        may_be_plain = part.has_plain_nvfp4 and not any(each.share for each in keys.values())
        for name, file_key in keys.items():
            key = file_key.key
            if key not in self.keys:
                raise Error(f"{self.name} lacks {key}, so its {component} is not a standard one. {remedy}")
            formats.require_readable(self.name, self.header, key, formats.description_in(self.header, key))
            kind, found = quantization_of(self.header, key), formats.shape_of(self.header, key)
            if kind == "nvfp4" and not (formats.is_described(self.header, key) or may_be_plain):
                raise formats.unreadable(self.name, key, "as nvfp4 without a description of its layout")
            # Only its size tells such a layer from int8, if its description is not in the header.
            if kind == "int8" and 2 * found[-1] == shapes[name][-1]:
                raise formats.unreadable(self.name, key, "to 4-bit integers")
            # Fused and NF4 tensors are checked as they load.
            if not file_key.share and kind != "nf4" and math.prod(found) != shapes[name].numel():
                raise Error(
                    f"In {self.name}, {key} is {list(found)}, where a standard model has {list(shapes[name])}. {remedy}"
                )
        return {file_key.key for file_key in keys.values()}

    def unused(self, used: Collection[str], within: str, not_within: tuple[str, ...]) -> list[str]:
        """The weights under the prefix `within` that the model has no place for. Further blocks are refused."""
        quantized = {key.removesuffix(".weight") for key in used if quantization_of(self.header, key)}
        unused = [
            key
            for name, key in self._by_name.items()
            if key not in used and name.startswith(within) and not name.startswith(not_within)
            if math.prod(self.header.places[key].shape) > 1 and not _NEEDLESS.search(name)
            if key.endswith(".bias") or re.sub(r"\.(weight\..+|\w+)$", "", key) not in quantized
        ]
        numbered = {_unnumbered(key) for key in used}
        if more := [key for key in unused if len(self.header.places[key].shape) > 1 and _unnumbered(key) in numbered]:
            raise Error(
                f"{self.name} has more blocks or layers than its model's config, such as {some_of(more, most=2)}. "
                "Choose a standard file, or set components_from to a model of the same architecture."
            )
        return unused

    def readers(self, part: FilePart, config: ComponentConfig, shapes: Mapping[str, torch.Size]) -> dict[str, Reader]:
        """Of the tensors named in `shapes`, in the file's order. Reading raises ValueError if one has another shape."""
        file, keys = WeightFile(self.fetch()), self._keys_of(shapes, part, config)
        read_fused = lru_cache(maxsize=1)(file.read)
        present = (name for name, key in keys.items() if key.key in self.keys)
        return {
            name: partial(_unfused, read_fused if keys[name].share else file.read, keys[name], shapes[name])
            for name in sorted(present, key=lambda name: file.header.places[keys[name].key].start)
        }

    def _keys_of(self, names: Iterable[str], part: FilePart, config: ComponentConfig) -> dict[str, FileKey]:
        prefix = self.prefix_of(part) or ""
        return {name: self._key_of(name, prefix, part.key_of(name, config)) for name in names}

    def _key_of(self, name: str, prefix: str, file_key: FileKey) -> FileKey:
        """Some files have diffusers' names or `_OTHER_NAMES`, and ComfyUI's own `weight` for `scale`."""
        for each in (file_key, *file_key.otherwise):
            if key := self._by_name.get(prefix + each.key):
                return replace(each, key=key)
        others = (*(rewritten(name, rules) for rules in _OTHER_NAMES), re.sub(r"\.scale$", ".weight", file_key.key))
        key = next(filter(None, (self._by_name.get(prefix + other) for other in (name, *others))), None)
        return FileKey(key) if key else replace(file_key, key=prefix + file_key.key)


def _unnumbered(key: str) -> str:
    return re.sub(r"\.\d+(?=\.)", ".", key)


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
