"""Resizing a LoRA, and merging several. Neither needs a model, so the result names its layers as the inputs do."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch

from nbkit.adapters import ADAPTERS
from nbkit.adapters.lora import DOWN, UP
from nbkit.adapters.lora_file import Change, LoraFile, added_up, embeddings_beside, files_with_strengths, read_lora
from nbkit.adapters.names import is_of_an_encoder, layout_of, plain_name
from nbkit.errors import Error, some_of
from nbkit.events import say, warning
from nbkit.loading.single_file import lora_at
from nbkit.numerics.precision import EXPORTED, in_export_dtype
from nbkit.seeds import derive_seed
from nbkit.storage.checksummed import Tensors
from nbkit.storage.files import write_file
from nbkit.storage.headers import read_header

Location = str | os.PathLike[str]

# In nbkit's metadata, the names of the files that this one was made from.
_MADE_FROM = "made_from"


def resize_lora(lora: Location, rank: int, output: Location | None = None) -> Path:
    """Write the LoRA of this rank that is closest to the file `lora`, say what is lost, and return the new file.

    It goes beside `lora` unless `output` names it.
    """
    if not isinstance(lora, str | os.PathLike):
        raise Error(f"resize_lora takes the path of one file, not a {type(lora).__name__}.")
    _require_rank(rank)
    file = _read(lora_at(lora))
    if rank >= (highest := max(change.rank or 0 for change in file.changes.values())):
        raise Error(f"{file.path} has a rank of {highest} already. Give a lower rank.")
    path = _free_path(output or file.path.with_name(f"{file.path.stem}-rank-{rank}.safetensors"), [file])
    changes, loss = _truncated(file.changes, rank)
    _write(path, changes, [file], like=file)
    say(f"Wrote {path}, at rank {rank} in place of {highest}. {loss}")
    return path


def merge_loras(
    loras: Sequence[Location], output: Location, strength: float | Sequence[float] = 1.0, rank: int | None = None
) -> Path:
    """Write one LoRA that does what these do together, and return it. `strength` is one number, or one for each.

    That is exact, because the ranks add up. With `rank`, the sum is then resized.
    """
    paths, strengths = files_with_strengths(loras, strength)
    if not paths:
        raise Error("There is nothing to merge. Give a list of LoRA files.")
    if rank is not None:
        _require_rank(rank)
    path = _free_path(output, files := [*map(_read, paths)])
    like = _require_mergeable(files)
    names, terms = {plain_name(name): name for name in like.changes}, defaultdict[str, list[Change]](list)
    for file, factor in zip(files, strengths, strict=True):
        for name, change in file.changes.items():
            terms[names.setdefault(plain_name(name), name)].append(Change("lora", change.parts, change.scale * factor))
    if len(files) > 1 and all(len(each) == 1 for each in terms.values()):
        say(warning("these LoRAs have no layer in common. Check that they are for the same model."))
    changes, loss = {name: _sum(name, each) for name, each in terms.items()}, "It is their exact sum."
    if rank:
        changes, loss = _truncated(changes, rank)
    _write(path, changes, files, like)
    say(f"Wrote {path}, at rank {max(change.rank or 0 for change in changes.values())}. {loss}")
    return path


def _require_rank(rank: object) -> None:
    if not isinstance(rank, int) or isinstance(rank, bool) or rank < 1:
        raise Error(f"rank cannot be {rank!r}. Give a whole number, such as 8.")


def _read(path: Path) -> LoraFile:
    if not (file := read_lora(path)).changes:
        raise Error(f"{path} has no layer of a LoRA. Give a LoRA's .safetensors file.")
    if kinds := {change.kind for change in file.changes.values()} - {"lora"}:
        raise Error(
            f"{path} is a {ADAPTERS[min(kinds)].title}, and only LoRAs can be resized or merged. "
            "To generate with several adapters of any kind, give them to load_pipeline."
        )
    if file.tokens and not file.embeddings:
        raise Error(f"{path} was trained with new tokens. Keep the files that were exported with it beside it.")
    return file


def _free_path(output: object, inputs: Sequence[LoraFile]) -> Path:
    """Only an earlier result is ever replaced, so that a notebook's cell can run again."""
    if not isinstance(output, str | os.PathLike) or (path := Path(output).expanduser()).suffix != ".safetensors":
        raise Error(f"output cannot be {output!s:.200}. Give the name of a new file that ends in .safetensors.")
    for each in (path, embeddings_beside(path)):
        if not each.exists():
            continue
        if any(each.samefile(file.path) for file in inputs):
            raise Error(f"{each} is also an input, and is left as it is. Choose another output.")
        is_result = False
        with suppress(Error, OSError, ValueError):
            is_result = _MADE_FROM in json.loads(read_header(each).metadata.get("nbkit", "{}"))
        if not is_result:
            raise Error(f"{each} exists, and is left as it is. Choose another output, or move that file.")
    return path


def _require_mergeable(files: Sequence[LoraFile]) -> LoraFile:
    """Returns the file whose names the result takes."""
    for file in files:
        if file.others or any(change.is_dora for change in file.changes.values()):
            parts = some_of(file.others, most=2) or "a DoRA's magnitudes"
            raise Error(f"{file.path} has {parts}, which cannot be added up. Give the files to load_pipeline instead.")
    if len(with_tokens := [file.path.name for file in files if file.tokens]) > 1:
        raise Error(f"{some_of(with_tokens)} each bring a new token called <s0>. Merge only one of them with others.")
    if len(models := {file.architecture.lower() for file in files if file.architecture}) > 1:
        say(warning(f"these LoRAs say that they are for different models: {some_of(sorted(models))}."))
    layouts = {layout_of(name) for file in files for name in file.changes} - {None}
    if len(layouts) <= 1 and len({_naming(file) for file in files} - {None}) <= 1:
        return max(files, key=lambda file: _naming(file) is not None)
    # Spellings can be mixed where one file has a name for every layer.
    layers = {plain_name(name) for file in files for name in file.changes}
    if like := next((file for file in files if layers <= {*map(plain_name, file.changes)}), None):
        return like
    examples = some_of(dict.fromkeys(min(file.changes, key=is_of_an_encoder) for file in files), most=2)
    raise Error(
        f"These LoRAs name their layers in different ways, such as {examples}, and only their model could match "
        "those. Export them in one format, or give them to load_pipeline together."
    )


def _naming(file: LoraFile) -> str | None:
    """How its names for the denoiser's layers start."""
    starts = (re.match(r"lora_[a-z]+|lycoris|\w+", name) for name in file.changes if not is_of_an_encoder(name))
    return max((start[0] for start in starts if start), default=None)


def _sum(name: str, terms: Sequence[Change]) -> Change:
    if len({term.shape for term in terms}) > 1:
        raise Error(f"{name} has different sizes in these LoRAs, so they are for different models. Merge those of one.")
    return added_up(terms)


def _truncated(changes: Mapping[str, Change], rank: int) -> tuple[dict[str, Change], str]:
    """Each layer keeps its largest singular values, which is the best that its rank allows. Also says what is lost."""
    truncated, whole, lost = {}, {}, {}
    for name, change in changes.items():
        # The singular values of up @ down are those of this small core, so the full matrix is never built.
        left, left_factor = torch.linalg.qr(change.parts[UP].flatten(1))
        right, right_factor = torch.linalg.qr(change.parts[DOWN].flatten(1).T)
        columns, values, rows = torch.linalg.svd(left_factor @ right_factor.T * change.scale, full_matrices=False)
        roots = values[:rank].sqrt()
        up = (left @ columns[:, :rank] * roots).reshape(len(left), -1, *change.parts[UP].shape[2:])
        down = (roots[:, None] * rows[:rank] @ right.T).reshape(-1, *change.parts[DOWN].shape[1:])
        truncated[name] = Change("lora", change.parts | {UP: up, DOWN: down}, 1.0)
        whole[name], lost[name] = values.norm().item(), values[rank:].norm().item()
    if not any(lost.values()):
        return truncated, "Nothing is lost."
    share = math.hypot(*lost.values()) / math.hypot(*whole.values())
    worst = max(lost, key=lambda name: lost[name] / (whole[name] or 1))
    return truncated, (
        f"What is lost is {share:.1%} of its change to the weights, by norm, and at most "
        f"{lost[worst] / whole[worst]:.1%} of a layer's, in {worst}."
    )


def _write(path: Path, changes: Mapping[str, Change], inputs: Sequence[LoraFile], like: LoraFile) -> None:
    """Every scale is 1, which is what programs assume of a file that says nothing."""
    rank, tensors = max(change.rank or 0 for change in changes.values()), dict(like.others)
    for name, change in changes.items():
        parts = _in_kohyas_names(change) if name.startswith(("lora_", "lycoris_")) else _padded(name, change, rank)
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    with_tokens = next((file for file in inputs if file.tokens), like)
    own = {
        _MADE_FROM: [file.path.name for file in inputs],
        "tokens": with_tokens.tokens,
        "scheduler": next(filter(None, (file.scheduler for file in inputs)), None),
        "fp32_blocks": [*dict.fromkeys(block for file in inputs for block in file.fp32_blocks)],
    }
    # Hashes and titles would be untrue of the new file, and how one input was trained is untrue of a merge.
    kept = r"modelspec\.(?!hash|title)|ss_(?!output_name)" if len(inputs) == 1 else r"modelspec\.arch|ss_base_model_v"
    metadata = {key: value for key, value in like.metadata.items() if re.match(kept, key)}
    metadata |= dict.fromkeys(metadata.keys() & {"ss_network_dim", "ss_network_alpha"}, str(rank))
    metadata |= {"format": "pt", "nbkit": json.dumps(own)}
    stored = {code for file in inputs for key, code in read_header(file.path).dtypes.items() if key.endswith(".weight")}
    dtype = EXPORTED["fp32" if "F32" in stored else "fp16"]
    for file, content in {embeddings_beside(path): with_tokens.embeddings, path: tensors}.items():
        if content:
            write_file(file, safetensors.torch.save(in_export_dtype(content, dtype), metadata))


def _in_kohyas_names(change: Change) -> Tensors:
    names = {DOWN: "lora_down.weight", UP: "lora_up.weight"}
    parts = {names.get(part, part): tensor for part, tensor in change.parts.items()}
    return parts | {"alpha": torch.tensor(float(change.rank or 0))}


def _padded(name: str, change: Change, rank: int) -> Tensors:
    """diffusers gives every layer the same alpha, so all get the same rank. The added part can learn, as a new one."""
    up, down, added = change.parts[UP], change.parts[DOWN], rank - (change.rank or 0)
    generator = torch.Generator().manual_seed(derive_seed(0, "padding", name))
    fresh = down.new_empty(added, *down.shape[1:]).normal_(std=1 / rank, generator=generator)
    zeros = up.new_zeros(len(up), added, *up.shape[2:])
    return change.parts | {UP: torch.cat([up, zeros], dim=1), DOWN: torch.cat([down, fresh])}
