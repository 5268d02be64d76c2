"""A full fine-tune, as a diffusers pipeline folder or as a single file. One component is loaded at a time."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from nbkit.errors import Error
from nbkit.export.existing import LINEAGE
from nbkit.export.kohya import model_metadata
from nbkit.export.result import Result
from nbkit.loading.components import load_scheduler, load_tokenizer, without_progress_bars
from nbkit.loading.layouts import FilePart
from nbkit.loading.ram import free_memory
from nbkit.loading.source import INDEX, MODULAR_INDEX
from nbkit.loading.weights import load_weights
from nbkit.numerics.precision import in_export_dtype
from nbkit.storage.checksummed import Tensors
from nbkit.storage.files import replacing_file, replacing_folder
from nbkit.storage.headers import read_header


def write_pipeline(result: Result, dtype: torch.dtype, path: Path) -> None:
    family = result.family()
    source = family.source
    with replacing_folder(path) as folder, without_progress_bars(), _read_back(folder):
        for component in family.weighted_components:
            model = _trained(result, component, dtype)
            # It would name the folder that the base model was loaded from.
            if hasattr(model, "register_to_config"):
                model.register_to_config(_name_or_path="")
            model.save_pretrained(folder / component)
            del model
            free_memory()
        for encoder in family.text_encoders:
            load_tokenizer(source, encoder.tokenizer).save_pretrained(folder / encoder.tokenizer)
        load_scheduler(source).save_pretrained(folder / "scheduler")
        written = {item.name for item in folder.iterdir()}
        index = source.index | family.pipeline_options() | {LINEAGE: result.lineage}
        index.pop("_name_or_path", None)
        for name in (name for name, entry in source.index.items() if isinstance(entry, list)):
            if name in written and family.is_modular:
                # The base model's index says where its own components are, and would load those.
                place = {"pretrained_model_name_or_path": ".", "subfolder": name, "revision": None, "variant": None}
                index[name] = [*index[name][:2], place | {"type_hint": index[name][:2]}]
            elif name not in written and name not in family.pipeline_options():
                index[name] = [None, None]
        (folder / (MODULAR_INDEX if family.is_modular else INDEX)).write_text(json.dumps(index, indent=2))


def write_single_file(result: Result, dtype: torch.dtype, path: Path) -> None:
    """A text encoder that can never learn, such as T5, is left out: other tools keep it in a file of its own."""
    family = result.family()
    tensors: Tensors = {}
    if not family.layout:
        raise Error(f'{family.title} has no single-file format. Export this fine-tune as "diffusers".')
    left_out = {encoder.name for encoder in family.text_encoders if not (encoder.target_layers or encoder.reads)}
    for component, part in family.layout.parts.items():
        if component not in left_out:
            tensors |= in_original_layout(_trained(result, component, dtype), part, family.source.config(component))
            free_memory()
    scheduler = family.source.config("scheduler")
    marks = {
        "v_pred": scheduler.get("prediction_type") == "v_prediction",
        "ztsnr": scheduler.get("rescale_betas_zero_snr"),
    }
    tensors |= {mark: torch.empty(0) for mark, applies in marks.items() if applies}
    with replacing_file(path) as partial, _read_back(partial):
        safetensors.torch.save_file(tensors, partial, model_metadata(result, path.stem))


def in_original_layout(model: torch.nn.Module, part: FilePart, config: dict[str, Any]) -> Tensors:
    stacks: dict[str, dict[Any, torch.Tensor]] = defaultdict(dict)
    for name, parameter in model.named_parameters():
        file_key, tensor = part.key_of(name, config), parameter.detach()
        if file_key.swapped:
            tensor = tensor.roll(len(tensor) // 2, dims=0)
        if file_key.transposed:
            tensor = tensor.T
        if file_key.flattened:
            tensor = tensor.flatten()
        if file_key.as_convolution:
            tensor = tensor[..., None, None]
        stacks[part.prefixes[0] + file_key.key][file_key.share] = tensor
    return {
        key: torch.cat([stack[share] for share in sorted(stack)]) if None not in stack else stack[None].contiguous()
        for key, stack in stacks.items()
    }


def _trained(result: Result, component: str, dtype: torch.dtype) -> Any:
    family = result.family()
    model = load_weights(family.source, component, family.plan("auto").for_export(dtype))
    for name, parameter in model.named_parameters():
        if (key := f"{component}.{name}") in result.tensors:
            parameter.data = in_export_dtype({key: result.tensors[key]}, dtype)[key]
    return model


@contextmanager
def _read_back(place: Path) -> Iterator[None]:
    """Check the files that a library wrote: over its quota, Drive truncates files without an error."""
    try:
        yield
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from None
    try:
        for path in place.rglob("*.json"):
            json.loads(path.read_bytes())
        for path in [place] if place.is_file() else place.rglob("*.safetensors"):
            read_header(path)
    except (ValueError, Error):
        raise OSError("what was written does not read back") from None
