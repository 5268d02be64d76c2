"""Loading one component at a time, in the plan's dtype and straight to its device."""

import ctypes
import gc
import logging
import pickle
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import nn

from nbkit.errors import Error, some_of
from nbkit.events import advance, warning
from nbkit.loading.published import Published
from nbkit.loading.single_file import VAE_PREFIXES, SingleFile, Stored
from nbkit.loading.source import ModelSource
from nbkit.numerics.precision import WIDE, Plan, accept_any_latents
from nbkit.numerics.quantization import QuantizedLinear, Weight, dense, frozen_layer, quantizable_layers

_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
# For every transformers model. On CUDA it would fetch kernels from the Hub, and a config can name one for attention.
NO_REMOTE_CODE = {"trust_remote_code": False, "use_kernels": False, "attn_implementation": None}
# FLUX.2's VAE has an entry that newer diffusers does not take, and warns of each time that it is built.
logging.getLogger("diffusers.configuration_utils").addFilter(
    lambda record: "{'force_upcast'" not in record.getMessage()
)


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
            shapes = _shapes(load_skeleton(source, component))
            used[file] |= file.require_whole(component, part, source.config(component), shapes)
        else:
            folder, name = source.folder_of(component)
            folder.weight_files(name, half=False)
    for file, keys in used.items():
        if file is source.file:
            # Where the user has chosen another VAE, the file's own is meant to be unused.
            unused = file.unused(keys, "", VAE_PREFIXES if is_vae_replaced else ())
        else:
            unused = file.unused(keys, file.vae_part().prefixes[0], ())
        if unused:
            name = Path(file.name).name
            source.notes.append(warning(f"these weights of {name} are not used: {some_of(unused, most=3)}."))


def load_weights(source: ModelSource, component: str, plan: Plan, block_lists: Sequence[str] = ()) -> Any:
    """A frozen component. If the plan quantizes it, that applies to the linear layers within `block_lists`."""
    choice = plan.components[component]
    is_converted = choice.quantization or choice.is_scaled or component in source.in_files
    # The libraries' loaders would wait for the download to end, and ignore the scales of fp8 weights.
    arrives = block_lists and not source.is_downloaded(component, choice.storage.itemsize == 2)
    files = Published(source, component, plan, {})
    with explaining_load(source, component):
        if (
            is_converted
            or arrives
            or files.is_quantized()
            or (files.has_bare_clip_names() and hasattr(load_skeleton(source, component), "text_model"))
        ):
            empty = EmptyModel(source, component, plan, block_lists)
            Published(source, component, plan, empty.shapes).give_to(empty.fill)
            model, missing = empty.model, empty.missing
        else:
            model, missing = _from_pretrained(source, component, plan)
        # The libraries would only warn, and go on with random values.
        if missing:
            raise ValueError(f"its file lacks {some_of(sorted(missing), most=3)}")
    if component == "vae":
        accept_any_latents(model)
    return model.to(plan.device).eval().requires_grad_(False)


class EmptyModel:
    """A component that is filled a tensor at a time, each converted as it comes, so that there is no second copy."""

    def __init__(self, source: ModelSource, component: str, plan: Plan, block_lists: Sequence[str]) -> None:
        self._choice, self._device = plan.components[component], plan.device
        with torch.random.fork_rng([]), init_empty_weights(include_buffers=False):
            self.model = _build(source, component)
        self._quantizable = set(quantizable_layers(self.model, block_lists))
        # Files leave their most sensitive layers unquantized. Only a denoiser's plan for fp8 counts on all of them.
        is_as_in_files = self._choice.quantization == source.quantization(component)
        is_denoiser_in_fp8 = self._choice.quantization == "fp8" and not _is_transformers(source, component)
        self._may_quantize = is_denoiser_in_fp8 or not is_as_in_files
        self.shapes = _shapes(self.model)
        self.missing = set(self.shapes)
        # Of tied weights, a file may have only one.
        groups: dict[torch.Tensor, list[str]] = {}
        for name, parameter in load_skeleton(source, component).named_parameters(remove_duplicate=False):
            groups.setdefault(parameter, []).append(name)
        self._tied = {name: names for names in groups.values() for name in names}

    def fill(self, name: str, weight: Weight) -> None:
        path, _, attribute = name.rpartition(".")
        layer, choice = self.model.get_submodule(path), self._choice
        if name not in self._tied:
            setattr(layer, attribute, dense(weight).to(self._device, choice.activations, copy=True))
            self.missing.discard(name)
            return
        if isinstance(layer, nn.Linear) and attribute == "weight" and len(self._tied[name]) == 1:
            weight = frozen_layer(path, weight, choice, path in self._quantizable, self._may_quantize, self._device)
            if isinstance(weight, QuantizedLinear):
                self.model.set_submodule(path, weight.prepare(choice, layer.bias))
                self.missing.discard(name)
                return
        dtype = WIDE if is_kept_in_fp32(self.model, name, choice.activations) else choice.activations
        copy = dense(weight).to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)
        parameter = nn.Parameter(copy, requires_grad=False)
        for tied in self._tied[name]:
            path, _, attribute = tied.rpartition(".")
            setattr(self.model.get_submodule(path), attribute, parameter)
            self.missing.discard(tied)


def published_reader(source: ModelSource, component: str, plan: Plan) -> Callable[[str], torch.Tensor | None]:
    """Returns a function that reads one tensor by name, or None if the files lack it. Its first call downloads them."""

    @cache
    def index() -> dict[str, Stored]:
        return Published(source, component, plan, _shapes(load_skeleton(source, component))).index()

    def read(name: str) -> torch.Tensor | None:
        with explaining_load(source, component):
            return dense(stored.read()) if (stored := index().get(name)) else None

    return read


def is_kept_in_fp32(model: Any, name: str, storage: torch.dtype) -> bool:
    """A model may list layers that overflow in fp16, as T5 does. diffusers keeps its own out of bf16 too."""
    wide = getattr(model, "_keep_in_fp32_modules", None) or ()
    is_narrow = storage.itemsize == 2 if isinstance(model, diffusers.ModelMixin) else storage == torch.float16
    return is_narrow and not set(wide).isdisjoint(name.split("."))


def load_skeleton(source: ModelSource, component: str) -> Any:
    """A component's layers and shapes, without weights."""
    with torch.device("meta"):
        model = _build(source, component)
    if _is_transformers(source, component):
        model.tie_weights()  # transformers 5.0 ties nothing on the meta device
    return model


def load_tokenizer(source: ModelSource, component: str) -> Any:
    folder = source.folder_of(component)[0].fetch_all(component)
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


def _is_transformers(source: ModelSource, component: str) -> bool:
    return issubclass(component_class(source, component), transformers.PreTrainedModel)


def _build(source: ModelSource, component: str) -> Any:
    model_class, config = component_class(source, component), source.config(component)
    config.pop("quantization_config", None)
    if _is_transformers(source, component):
        settings = model_class.config_class.from_dict(config)
        settings._attn_implementation = None  # it may name a kernel on the Hub
        return model_class(settings)
    return model_class.from_config(config)


def _shapes(model: torch.nn.Module) -> dict[str, torch.Size]:
    """Of its parameters, and of any batch norm's statistics, by which FLUX.2's VAE scales its latents."""
    statistics = ((name, buffer) for name, buffer in model.named_buffers() if ".running_" in name)
    return {name: tensor.shape for name, tensor in (*model.named_parameters(remove_duplicate=False), *statistics)}


def _from_pretrained(source: ModelSource, component: str, plan: Plan) -> tuple[Any, set[str]]:
    """Also returns the missing names."""
    (variant, files), dtype = Published(source, component, plan, {}).files(), plan.components[component].storage
    options = {"dtype": dtype, **NO_REMOTE_CODE} if _is_transformers(source, component) else {"torch_dtype": dtype}
    advance(f"Loading the {component}", 0, None)
    model, report = component_class(source, component).from_pretrained(
        files[0].parent,
        variant=variant,
        local_files_only=True,
        device_map={"": plan.device},
        output_loading_info=True,
        **options,
    )
    advance(f"Loading the {component}", 1, None)
    return model, set(report["missing_keys"])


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


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    return_freed_memory()


def return_freed_memory(*_: object) -> None:
    """glibc keeps what was freed, which after a large model's pass is gigabytes that Colab does not have."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    """cuBLAS, cuDNN and the CPU's allocator raise a plain RuntimeError."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    pattern = r"out of memory|ALLOC_FAILED|can't allocate memory"
    return isinstance(error, RuntimeError) and bool(re.search(pattern, str(error)))
