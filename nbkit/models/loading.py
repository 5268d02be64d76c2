"""Loading one component at a time, in the plan's dtype and straight to its device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open

from nbkit.errors import Error, some_of
from nbkit.models.packed import PACKED, packable_layers
from nbkit.models.precision import Plan, accept_any_latents
from nbkit.models.source import ModelSource

_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}


def component_class(source: ModelSource, component: str) -> Any:
    library, name = source.index.get(component) or (None, None)
    found = getattr(_LIBRARIES[library], str(name), None) if library in _LIBRARIES else None
    if found is None:
        raise Error(
            f"{source.name} has no {component} that diffusers or transformers provides, and nbkit runs no "
            "code that comes with a model. Choose a standard text-to-image model."
        )
    return found


def pipeline_class(source: ModelSource) -> Any:
    # Importing a pipeline warns about torchvision, which only the safety checker and image prompts use.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        return getattr(diffusers, source.index["_class_name"])
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_weights(source: ModelSource, component: str, plan: Plan) -> Any:
    """A frozen component that has weights."""
    choice = plan.components[component]
    variant, files = source.fetch_weights(component, half=choice.storage.itemsize == 2)
    with _loading(source, component):
        if choice.packing:
            model, missing = _load_packed(source, component, files, plan)
        else:
            model, report = component_class(source, component).from_pretrained(
                source.folder / component,
                variant=variant,
                local_files_only=True,
                device_map={"": plan.device},
                output_loading_info=True,
                **{"dtype" if _is_transformers(source, component) else "torch_dtype": choice.storage},
            )
            missing = report["missing_keys"]
        # The libraries would only warn, and go on with random values.
        if missing:
            raise ValueError(f"its file lacks {some_of(sorted(missing), most=3)}")
    if component == "vae":
        accept_any_latents(model)
    return model.eval().requires_grad_(False)


def published_tensors(source: ModelSource, component: str, plan: Plan, within: str) -> dict[str, torch.Tensor]:
    """Those of one module, in the dtype of the files that `load_weights` reads."""
    _, files = source.fetch_weights(component, half=plan.components[component].storage.itemsize == 2)
    # Files have the prefix that transformers 5.6 took off some CLIP models' names.
    spare = "" if within.startswith("text_model.") else "text_model."
    with _loading(source, component):
        wanted = _stored_tensors(files, lambda name: name.removeprefix(spare).startswith(f"{within}."))
        return {name.removeprefix(spare): tensor.clone() for name, tensor in wanted}


def load_skeleton(source: ModelSource, component: str) -> Any:
    """A component's layers and shapes, without weights."""
    model_class, config = component_class(source, component), source.config(component)
    with torch.device("meta"):
        if _is_transformers(source, component):
            return model_class(model_class.config_class.from_dict(config))
        return model_class.from_config(config)


def load_tokenizer(source: ModelSource, text_encoder: str) -> Any:
    component = tokenizer_of(text_encoder)
    folder = source.fetch_all(component)
    with _loading(source, component):
        # Without these transformers builds an empty tokenizer, which reads every caption alike.
        if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "spiece.model")):
            raise ValueError("its vocabulary is missing")
        return component_class(source, component).from_pretrained(folder)


def load_scheduler(source: ModelSource) -> Any:
    return component_class(source, "scheduler").from_config(source.config("scheduler"))


def tokenizer_of(text_encoder: str) -> str:
    return text_encoder.replace("text_encoder", "tokenizer")


@contextmanager
def without_progress_bars() -> Iterator[None]:
    bars = transformers.utils.logging
    had_bars = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            bars.enable_progress_bar()


def _is_transformers(source: ModelSource, component: str) -> bool:
    return source.index[component][0] == "transformers"


def _load_packed(source: ModelSource, component: str, files: list[Path], plan: Plan) -> tuple[Any, set[str]]:
    """Packs each tensor as it is read, so the unpacked model is never in memory. Also returns what was missing."""
    choice = plan.components[component]
    with torch.random.fork_rng([]), init_empty_weights(include_buffers=False):
        model = component_class(source, component).from_config(source.config(component))
    packable, missing = packable_layers(model), dict(model.named_parameters())
    for name, tensor in _stored_tensors(files, missing.__contains__):
        if tensor.shape != missing.pop(name).shape:
            raise ValueError(f"{name} does not have the shape that its config gives")
        path, _, attribute = name.rpartition(".")
        layer = model.get_submodule(path)
        if path in packable and attribute == "weight":
            model.set_submodule(path, PACKED[str(choice.packing)](tensor.to(plan.device), layer.bias, choice.storage))
        else:
            setattr(layer, attribute, torch.nn.Parameter(tensor.to(plan.device, choice.storage, copy=True)))
    return model if missing else model.to(plan.device), set(missing)


def _stored_tensors(files: list[Path], wanted: Callable[[str], bool]) -> Iterator[tuple[str, torch.Tensor]]:
    for path in files:
        if path.suffix == ".bin":
            tensors = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
            yield from ((name, tensor) for name, tensor in tensors.items() if wanted(name))
        elif path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                yield from ((name, file.get_tensor(name)) for name in file.offset_keys() if wanted(name))


@contextmanager
def _loading(source: ModelSource, component: str) -> Iterator[None]:
    try:
        with without_progress_bars():
            yield
    # diffusers reports a tensor that its file lacks as a NotImplementedError.
    except (OSError, ValueError, SafetensorError, NotImplementedError) as error:
        raise Error(f"Cannot load the {component} of {source.name}: {error}\nDownload the model again.") from error
