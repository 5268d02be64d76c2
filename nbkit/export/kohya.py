"""An adapter in the format of kohya's sd-scripts, which ComfyUI, Forge and A1111 load, and such files' metadata.

The family names the layers, and the adapter their tensors. Layers that get the same name are fused in that format.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn

from nbkit.adapters.base import KohyaLayer
from nbkit.adapters.lora import DOWN, UP
from nbkit.adapters.lora_file import kohya_embeddings
from nbkit.errors import Error
from nbkit.export.existing import write_if_changed
from nbkit.export.result import Result
from nbkit.loading.published import canonical_name, published_reader
from nbkit.numerics.precision import TRAINED, in_export_dtype
from nbkit.storage.checksummed import Tensors
from nbkit.storage.settings import public_name, shareable


def write_kohya_lora(result: Result, dtype: torch.dtype, path: Path) -> None:
    tensors: Tensors = {}
    for component in dict.fromkeys(name.partition(".")[0] for name in result.tensors):
        for name, layers in _adapted_layers(result, component).items():
            parts = result.adapter.kohya_tensors(layers, result.config)
            if result.architecture.exports_pefts_spelling and "lora_up.weight" in parts:
                parts = _in_pefts_spelling(parts)
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    for word, file in embedding_files(result, path).items():
        write_if_changed(file, in_export_dtype(_embedding(result, word), dtype), {"name": word})
    write_if_changed(path, in_export_dtype(tensors, dtype), _lora_metadata(result, path.stem))


def embedding_files(result: Result, path: Path) -> dict[str, Path]:
    return kohya_embeddings(path, result.config.placeholders)


def model_metadata(result: Result, title: str) -> dict[str, str]:
    """An export's metadata, in the keys of Stability's model spec."""
    family_spec, resolution = result.architecture.model_spec(), result.settings["resolution"]
    spec = {
        "sai_model_spec": "1.0.1",
        **family_spec,
        "title": title,
        "resolution": f"{resolution}x{resolution}",
        "encoder_layer": result.config.clip_skip,
        "trigger_phrase": result.trigger,
    }
    if not result.is_whole_model:
        spec["architecture"] = f"{family_spec['architecture']}/lora"
    # The embeddings' files are found by these words, so one that looks like a path must stay whole.
    settings = shareable(result.settings) | {"placeholders": list(result.config.placeholders)}
    own = {"export": "kohya", "scheduler": result.objective.scheduler, "lineage": result.lineage, "settings": settings}
    return _as_text("modelspec.", spec) | {"format": "pt", "nbkit": json.dumps(own)}


def _adapted_layers(result: Result, component: str) -> dict[str, list[KohyaLayer]]:
    """Maps kohya's name for a layer to the diffusers layers that are fused into it, in the order of their rows."""
    family, trained = result.architecture, defaultdict[str, Tensors](dict)
    for layer in result.adapter.layers_in(result.tensors, component):
        prefix = f"{component}.{layer}."
        names = (name for name in result.tensors if name.startswith(prefix))
        trained[canonical_name(layer)] = {name.removeprefix(prefix): result.tensors[name] for name in names}
    if not trained:
        return {}

    # Most adapters read no base weight, and so export without the base model.
    reader = cache(lambda: published_reader(result.family().source, component, family.plan(result.config.precision)))

    def read_base_weight(layer: str) -> torch.Tensor:
        if (weight := reader()(f"{layer}.weight")) is None:
            raise Error(f"The {component} of {family.source.name} lacks {layer}. Download the model again.")
        return weight.to(TRAINED)

    modules = family.skeleton(component).named_modules() if component in family.weighted_components else ()
    shapes = {name: layer.weight.shape for name, layer in modules if isinstance(layer, nn.Linear | nn.Conv2d)}
    if absent := trained.keys() - map(canonical_name, shapes):
        raise Error(f"{family.source.name} lacks {min(absent)}, which this run trained. Give the run's own base model.")
    keys = {layer: family.kohya_key(component, layer) for layer in shapes}
    fused: dict[str, list[KohyaLayer]] = defaultdict(list)
    for layer in sorted(shapes, key=lambda layer: keys[layer].share or ()):
        read = partial(read_base_weight, layer)
        name, swapped = keys[layer].key.replace(".", "_"), keys[layer].swapped
        if component == family.denoiser and (dotted := family.dotted_key(layer)):
            name, swapped = dotted.key, dotted.swapped
        elif keys[layer].share and not result.adapter.can_fuse:
            name, swapped = f"{component}.{layer}", False
        fused[name].append(KohyaLayer(trained[canonical_name(layer)], shapes[layer], swapped, read))
    return {name: layers for name, layers in fused.items() if any(layer.trained for layer in layers)}


def _in_pefts_spelling(parts: Tensors) -> Tensors:
    down, up, alpha = (parts.pop(name) for name in ("lora_down.weight", "lora_up.weight", "alpha"))
    return parts | {DOWN: down, UP: up * (alpha / len(down))}


def _embedding(result: Result, word: str) -> Tensors:
    count = result.config.tokens_per_placeholder
    first = count * result.config.placeholders.index(word)
    rows = {key: tensor[first : first + count].clone() for key, tensor in result.new_tokens().items()}
    if len(result.architecture.text_encoders) > 1:
        return rows
    (only,) = rows.values()
    return {"emb_params": only}


def _lora_metadata(result: Result, title: str) -> dict[str, str]:
    settings, trigger = result.settings, result.trigger
    kohya = {
        **result.architecture.kohya_metadata(),
        "sd_model_name": public_name(settings["model"]),
        "output_name": title,
        "network_dim": settings["rank"],
        "network_alpha": settings["alpha"],
        "resolution": (settings["resolution"],) * 2,
        "clip_skip": result.config.clip_skip,
        "steps": result.step,
        "max_train_steps": settings["steps"],
        "optimizer": settings["optimizer"],
        "learning_rate": settings["learning_rate"],
        "lr_scheduler": settings["lr_schedule"],
        "seed": settings["seed"],
        # Where A1111 and Forge look for words to offer. The captions themselves stay private.
        "tag_frequency": json.dumps({"trigger": {trigger: 1}}) if trigger else None,
    }
    if (kind := result.adapter.starts_from) in ("lokr", "loha"):
        kohya |= {"network_module": "lycoris.kohya", "network_args": json.dumps({"algo": kind})}
    return model_metadata(result, title) | _as_text("ss_", kohya)


def _as_text(prefix: str, entries: Mapping[str, object]) -> dict[str, str]:
    return {prefix + name: str(value) for name, value in entries.items() if value is not None}
