"""Loading one component at a time, in the plan's dtype and straight to its device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError

from nbkit.errors import Error, some_of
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
    dtype = plan.components[component].storage
    variant = source.fetch_weights(component, half=dtype.itemsize == 2)
    dtype_argument = "dtype" if source.index[component][0] == "transformers" else "torch_dtype"
    with _loading(source, component):
        model, report = component_class(source, component).from_pretrained(
            source.folder / component,
            variant=variant,
            device_map={"": plan.device},
            output_loading_info=True,
            **{dtype_argument: dtype},
        )
        # The libraries would only warn, and go on with random values.
        if report["missing_keys"]:
            raise ValueError(f"its file lacks {some_of(sorted(report['missing_keys']), most=3)}")
    if component == "vae":
        accept_any_latents(model)
    return model.eval().requires_grad_(False)


def load_skeleton(source: ModelSource, component: str) -> torch.nn.Module:
    """A diffusers component's layers and shapes, without weights."""
    with torch.device("meta"):
        return component_class(source, component).from_config(source.config(component))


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
def _loading(source: ModelSource, component: str) -> Iterator[None]:
    bars = transformers.utils.logging
    had_bars = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    try:
        yield
    # diffusers reports a tensor that its file lacks as a NotImplementedError.
    except (OSError, ValueError, SafetensorError, NotImplementedError) as error:
        raise Error(f"Cannot load the {component} of {source.name}: {error}\nDownload the model again.") from error
    finally:
        if had_bars:
            bars.enable_progress_bar()
