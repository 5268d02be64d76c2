"""The setting `start_from`: a new run that starts from an adapter's file."""

import re
from pathlib import Path

from nbkit.adapters import ADAPTERS
from nbkit.adapters.base import Adapter
from nbkit.adapters.lora import Dora
from nbkit.adapters.lora_file import Change, LoraFile, read_lora
from nbkit.adapters.matching import match_layers
from nbkit.adapters.tokens import ROWS, Placeholders, embedding_key
from nbkit.config import Config
from nbkit.errors import Error, some_of
from nbkit.loading.published import canonical_name
from nbkit.model import Model
from nbkit.numerics.precision import TRAINED
from nbkit.storage.checkpoints import CHECKPOINTS
from nbkit.storage.checksummed import Tensors


def start_from(path: Path, model: Model, config: Config, steps: int) -> tuple[Tensors, str]:
    """The tensors of an earlier adapter that fit this model, and a note of what did not."""
    if (path / CHECKPOINTS).is_dir() or path.parent.name == CHECKPOINTS:
        raise Error(f"start_from takes a LoRA, such as a file in a run's exports. To continue {path}, use branch_from.")
    changes, unmatched = match_layers(lora := read_lora(path), model.family)
    offered = {canonical_name(name): tensor.to(TRAINED) for name, tensor in lora.others.items()}
    for encoder in model.family.text_encoders:
        if (key := embedding_key(encoder.name)) in lora.embeddings:
            offered[f"{encoder.name}.{ROWS}"] = lora.embeddings[key].to(TRAINED)
    adapters = {f"{each.component}.{layer}": each for each in model.adapters for layer in each.layers}
    trained = {name: change for name, change in changes.items() if name in adapters}
    _require_same_kind(lora, trained, model.adapters[0], config)
    for name, change in trained.items():
        parts = adapters[name].imported(name.partition(".")[2], change.parts, change.scale)
        offered |= {canonical_name(f"{name}.{part}"): tensor for part, tensor in parts.items()}

    taken, fresh, tokens = {}, [], len(Placeholders(config).tokens)
    for name, parameter in model.parameters.items():
        if (tensor := offered.pop(canonical_name(name), None)) is None:
            fresh.append(name)
        elif parameter.numel() and tensor.shape != parameter.shape:
            raise Error(
                f"{path} does not fit: {name} is {list(tensor.shape)}, not {list(parameter.shape)}. "
                "Give the model and the settings that it was trained with."
            )
        elif name.endswith(ROWS) and len(tensor) != tokens:
            raise Error(f"{path} has {len(tensor)} new tokens, and this run {tokens}. Change tokens_per_placeholder.")
        else:
            taken[name] = tensor
    remedy = _how_to_train([name for name in changes if name not in trained], model)
    if not taken and not lora.changes:
        has = f"only tensors such as {some_of(lora.others, most=2)}" if lora.others else "no tensors"
        raise Error(f"{path} is no LoRA, DoRA, LoKr or LoHa: it has {has}. If it is a whole model, give it as model.")
    if not taken:
        raise Error(f"No tensor of {path} fits this run, which adapts other layers.{remedy}")

    note = (
        f"Starting from the LoRA in {path}. Its optimizer state, step count and data order cannot be carried over, "
        f"so this run makes all of its {steps} steps."
    )
    if fresh:
        note += f" Not in that file, and starting afresh: {some_of(fresh, most=2)}."
    if left_out := [*(name for name in changes if name not in trained), *offered, *unmatched]:
        note += f" Not trained by this run, and left out: {some_of(left_out, most=2)}.{remedy}"
    return taken, note


def _require_same_kind(lora: LoraFile, changes: dict[str, Change], adapter: Adapter, config: Config) -> None:
    if kinds := {change.kind for change in changes.values()} - {adapter.starts_from}:
        other = ADAPTERS[min(kinds)]
        remedy = f'Set adapter to "{other.name}".'
        if len({change.kind for change in changes.values()}) > 1:
            remedy = "It mixes kinds of adapter, so choose target_layers that are all of one kind."
        raise Error(f"{lora.path} has {other.title} layers, and this run trains a {adapter.title}. {remedy}")
    if not isinstance(adapter, Dora) and any(change.is_dora for change in changes.values()):
        raise Error(f'{lora.path} has DoRA layers, and this run trains a {adapter.title}. Set adapter to "dora".')
    # A resized file has a rank for each layer. Each is padded to the run's, which leaves its effect as it is.
    ranks = {change.rank for change in changes.values() if change.rank}
    if ranks and (max(ranks) > config.rank or (len(ranks) == 1 and ranks != {config.rank})):
        lower = ", or lower the file's with nbkit.resize_lora" if max(ranks) > config.rank else ""
        raise Error(
            f"{lora.path} has a rank of {'up to ' * (len(ranks) > 1)}{max(ranks)}, and this run {config.rank}. "
            f"Set rank to {max(ranks)}{lower * (adapter.starts_from == 'lora')}."
        )


def _how_to_train(layers: list[str], model: Model) -> str:
    """A sentence that names the settings under which a run would adapt these layers too."""
    of_denoiser = [name for name in layers if name.startswith(f"{model.family.denoiser}.")]
    # What follows the number of the block. A number after `net` is within a feed-forward layer.
    endings = sorted({re.split(r"(?<!net)\.\d+\.", name.partition(".")[2])[-1] for name in of_denoiser})
    of_encoders = {ending for encoder in model.family.text_encoders for ending in encoder.feed_forward}
    endings += sorted(of_encoders.intersection(name.rpartition(".")[2] for name in layers))
    changes = [f"add {some_of(endings, most=20)} to target_layers"] if endings else []
    can_learn = tuple(f"{encoder.name}." for encoder in model.family.text_encoders if encoder.target_layers)
    if any(name.startswith(can_learn) for name in layers) and len(model.adapters) == 1:
        changes.append("set train_text_encoder")
    return f" To keep the file's layers, {', and '.join(changes)}." if changes else ""
