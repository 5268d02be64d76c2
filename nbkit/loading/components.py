"""A model's components, short of their weights: their classes, their layers and shapes, tokenizers and schedulers."""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError

from nbkit.errors import Error, some_of
from nbkit.events import warning
from nbkit.loading.layouts import VAE_PREFIXES
from nbkit.loading.single_file import SingleFile
from nbkit.loading.source import ModelSource
from nbkit.workarounds import modules_kept_in_fp32, use_default_attention

_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
# For every transformers model. On CUDA it would fetch kernels from the Hub, and a config can name one for attention.
NO_REMOTE_CODE = {"trust_remote_code": False, "use_kernels": False, "attn_implementation": None}


def component_class(source: ModelSource, component: str) -> Any:
    library, name = (source.index.get(component) or (None, None))[:2]
    kind = source.classes.get(str(name))
    if kind is None and library in _LIBRARIES:
        kind = getattr(_LIBRARIES[library], str(name), None)
    if kind is None:
        raise Error(
            f"{source.name} has no {component} that diffusers {diffusers.__version__} or transformers "
            f"{transformers.__version__} provides, and nbkit runs no code that comes with a model. "
            "Choose a standard text-to-image model."
        )
    return kind


def pipeline_class(source: ModelSource) -> Any:
    name = source.index["_class_name"]
    # Importing a pipeline warns about torchvision, which only the safety checker and image prompts use.
    with quiet_transformers():
        return source.classes.get(name) or getattr(diffusers, name)


def require_weights(source: ModelSource, components: Sequence[str], is_vae_replaced: bool) -> None:
    """Check that the components' weights exist, and note any that a single file has besides. Nothing downloads."""
    used = defaultdict[SingleFile, set[str]](set)
    for component in components:
        if component in source.in_files:
            file, part = source.in_files[component]
            shapes = shapes_of(load_skeleton(source, component))
            used[file] |= file.require_whole(component, part, source.config(component), shapes)
        else:
            folder, name = source.folder_of(component)
            folder.weight_files(name, half=False)
    for file, keys in used.items():
        if file is source.file:
            # Where the user has chosen another VAE, the file's own is meant to be unused.
            unused = file.unused(keys, "", VAE_PREFIXES if is_vae_replaced else ())
        else:
            (prefix,) = {part.prefixes[0] for each, part in source.in_files.values() if each is file}
            unused = file.unused(keys, prefix, ())
        if unused:
            source.notes.append(warning(f"these weights of {file.file_name} are not used: {some_of(unused, most=3)}."))


def is_kept_in_fp32(model: Any, name: str, storage: torch.dtype) -> bool:
    """A model may list layers that overflow in fp16, as T5 does. diffusers keeps its own out of bf16 too."""
    applies = storage.itemsize == 2 if isinstance(model, diffusers.ModelMixin) else storage == torch.float16
    return applies and not modules_kept_in_fp32(model).isdisjoint(name.split("."))


def load_skeleton(source: ModelSource, component: str) -> Any:
    """A component's layers and shapes, without weights."""
    with torch.device("meta"):
        model = build(source, component)
    if is_transformers(source, component):
        model.tie_weights()  # transformers 5.0 ties nothing on the meta device
    return model


def load_tokenizer(source: ModelSource, component: str) -> Any:
    # A modular index may put it beside its encoder.
    place: dict[str, Any] = (*source.index[component], {})[2]
    folder = source.folder_of(component)[0].fetch_all(place.get("subfolder") or component)
    with explaining_load(source, component):
        # Without these transformers builds an empty tokenizer, which reads every caption alike.
        if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "spiece.model")):
            raise ValueError("its vocabulary is missing")
        return component_class(source, component).from_pretrained(folder, trust_remote_code=False)


def load_scheduler(source: ModelSource) -> Any:
    return component_class(source, "scheduler").from_config(source.config("scheduler"))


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


@contextmanager
def quiet_transformers() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def is_transformers(source: ModelSource, component: str) -> bool:
    return issubclass(component_class(source, component), transformers.PreTrainedModel)


def build(source: ModelSource, component: str) -> Any:
    model_class, config = component_class(source, component), source.config(component)
    config.pop("quantization_config", None)
    if is_transformers(source, component):
        settings = model_class.config_class.from_dict(config)
        use_default_attention(settings)
        return model_class(settings)
    return model_class.from_config(config)


def shapes_of(model: torch.nn.Module) -> dict[str, torch.Size]:
    """Of its parameters, and of any batch norm's statistics, by which some VAEs scale their latents."""
    statistics = ((name, buffer) for name, buffer in model.named_buffers() if ".running_" in name)
    return {name: tensor.shape for name, tensor in (*model.named_parameters(remove_duplicate=False), *statistics)}


@contextmanager
def explaining_load(source: ModelSource, component: str) -> Iterator[None]:
    try:
        with without_progress_bars():
            yield
    # diffusers reports a tensor that its file lacks as a NotImplementedError.
    except (OSError, ValueError, SafetensorError, NotImplementedError, pickle.UnpicklingError) as error:
        if component in source.in_files:
            name = source.in_files[component][0].name
            remedy = "Choose a plain text-to-image model, and a VAE of its family."
        else:
            name, remedy = source.folder_of(component)[0].name, "Download the model again."
        raise Error(f"Cannot load the {component} of {name}: {error}\n{remedy}") from error
