"""Loading one component's weights, in the plan's dtype and straight to its device."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn

from nbkit.errors import some_of
from nbkit.events import advance, tracked
from nbkit.loading.components import (
    NO_REMOTE_CODE,
    build,
    component_class,
    explaining_load,
    is_kept_in_fp32,
    is_transformers,
    load_skeleton,
    shapes_of,
)
from nbkit.loading.formats import quantization_of
from nbkit.loading.published import published_files, readers_by_file
from nbkit.loading.source import ModelSource
from nbkit.numerics.precision import Plan, accept_any_latents
from nbkit.numerics.quantization import QUANTIZED, QuantizedLinear, Weight, dense, frozen_layer, quantizable_layers
from nbkit.numerics.scales import FP32
from nbkit.storage.headers import read_header


def load_weights(source: ModelSource, component: str, plan: Plan, block_lists: Sequence[str] = ()) -> Any:
    """A frozen component. If the plan quantizes it, that applies to the linear layers within `block_lists`."""
    with explaining_load(source, component):
        if _suits_from_pretrained(source, component, plan, is_large=bool(block_lists)):
            model, missing = _from_pretrained(source, component, plan)
        else:
            empty = EmptyModel(source, component, plan, block_lists)
            with closing(readers_by_file(source, component, plan, empty.shapes)) as files:
                for readers in filter(None, files):
                    for name in tracked(f"Loading the {component}", readers):
                        empty.fill(name, readers[name]())
            model, missing = empty.model, empty.missing
        # The libraries would only warn, and go on with random values.
        if missing:
            raise ValueError(f"its file lacks {some_of(sorted(missing), most=3)}")
    if component == "vae":
        accept_any_latents(model)
    return model.to(plan.device).eval().requires_grad_(False)


def may_quantize(source: ModelSource, component: str, quantization: str | None) -> bool:
    """Files leave their most sensitive layers unquantized. Only a denoiser's plan for fp8 counts on all of them."""
    is_denoiser_in_fp8 = quantization == "fp8" and not is_transformers(source, component)
    return quantization in QUANTIZED and (is_denoiser_in_fp8 or quantization != source.quantization(component))


class EmptyModel:
    """A component that is filled a tensor at a time, each converted as it comes, so that there is no second copy."""

    def __init__(self, source: ModelSource, component: str, plan: Plan, block_lists: Sequence[str]) -> None:
        self._choice, self._device = plan.components[component], plan.device
        with torch.random.fork_rng([]), init_empty_weights(include_buffers=False):
            self.model = build(source, component)
        self._quantizable = set(quantizable_layers(self.model, block_lists))
        self._may_quantize = may_quantize(source, component, self._choice.quantization)
        self.shapes = shapes_of(self.model)
        self.missing = set(self.shapes)
        # Of tied weights, a file may have only one.
        groups: dict[torch.Tensor, list[str]] = {}
        for name, parameter in load_skeleton(source, component).named_parameters(remove_duplicate=False):
            groups.setdefault(parameter, []).append(name)
        self._tied = {name: names for names in groups.values() for name in names}

    def fill(self, name: str, weight: Weight) -> None:
        path, _, attribute = name.rpartition(".")
        layer, choice = self.model.get_submodule(path), self._choice
        self.missing.difference_update(self._tied.get(name, [name]))
        if name not in self._tied:
            setattr(layer, attribute, dense(weight).to(self._device, choice.activations, copy=True))
            return
        if isinstance(layer, nn.Linear) and attribute == "weight" and len(self._tied[name]) == 1:
            weight = frozen_layer(path, weight, choice, path in self._quantizable, self._may_quantize, self._device)
            if isinstance(weight, QuantizedLinear):
                self.model.set_submodule(path, weight.prepare(choice, layer.bias))
                return
        dtype = FP32 if is_kept_in_fp32(self.model, name, choice.activations) else choice.activations
        copy = dense(weight).to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)
        parameter = nn.Parameter(copy, requires_grad=False)
        for tied in self._tied[name]:
            path, _, attribute = tied.rpartition(".")
            setattr(self.model.get_submodule(path), attribute, parameter)


def _suits_from_pretrained(source: ModelSource, component: str, plan: Plan, is_large: bool) -> bool:
    if not plan.components[component].has_stock_layers or component in source.in_files:
        return False
    # It would wait for the last file's download before it loaded the first.
    if is_large and not source.is_downloaded(component, plan.components[component].is_half):
        return False
    paths = list(published_files(source, component, plan))
    headers = [read_header(path) for path in paths if path.suffix == ".safetensors"]
    # It would ignore the scales of fp8 weights, which a folder's config does not mention.
    if any(quantization_of(header, key) for header in headers for key in header.dtypes):
        return False
    # Before 5.6, transformers cannot read the CLIP names that it has written since.
    has_bare_names = any("final_layer_norm.weight" in header.dtypes for header in headers)
    return not (has_bare_names and hasattr(load_skeleton(source, component), "text_model"))


def _from_pretrained(source: ModelSource, component: str, plan: Plan) -> tuple[Any, set[str]]:
    """For files that are downloaded. Also returns the missing names."""
    (folder, name), dtype = source.folder_of(component), plan.components[component].storage
    options = {"dtype": dtype, **NO_REMOTE_CODE} if is_transformers(source, component) else {"torch_dtype": dtype}
    advance(f"Loading the {component}", 0, None)
    model, report = component_class(source, component).from_pretrained(
        folder.path / name,
        variant=folder.weight_files(name, plan.components[component].is_half)[0],
        local_files_only=True,
        device_map={"": plan.device},
        output_loading_info=True,
        **options,
    )
    advance(f"Loading the {component}", 1, None)
    return model, set(report["missing_keys"])
