"""The kinds of adapter, and building what a run trains."""

from collections.abc import Sequence

import torch
from torch import nn

from nbkit.adapters.base import Adapter, Trainable, WholeModel
from nbkit.adapters.lora import Dora, Lora
from nbkit.adapters.lycoris import Loha, Lokr
from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.config.schema import ADAPTER_NAMES
from nbkit.errors import Error, suggestion
from nbkit.families.base import Family
from nbkit.storage.checksummed import TensorMap

ADAPTERS: dict[str, type[Adapter]] = {"lora": Lora, "dora": Dora, "lokr": Lokr, "loha": Loha}

_PASTED = " If you pasted a command, check that its script is the one for this model."


def register_adapter(kind: type[Adapter]) -> None:
    """Make an adapter that is defined elsewhere a value of the setting `adapter`."""
    ADAPTERS[kind.name] = kind
    if kind.name not in ADAPTER_NAMES:
        ADAPTER_NAMES.append(kind.name)


def make_trainables(family: Family, config: Config, hparams: Hyperparameters, device: torch.device) -> list[Trainable]:
    """One for the denoiser, and one for each text encoder that learns. New tokens are not among them."""
    targets: dict[str, Sequence[str]] = {family.denoiser: ()}
    for encoder in family.trained_encoders(config) if config.train_text_encoder else ():
        named = [ending for ending in encoder.feed_forward if ending in hparams.target_layers]
        targets[encoder.name] = (*encoder.target_layers, *named)
    if config.is_full_fine_tune:
        return [WholeModel(name, family.skeleton(name)) for name in targets]
    denoiser = family.skeleton(family.denoiser)
    of_encoders = {ending for encoder in family.text_encoders for ending in encoder.feed_forward}
    if not (endings := [ending for ending in hparams.target_layers if ending not in of_encoders]):
        raise Error(f"target_layers names no layer of the {family.denoiser}. Add some, such as to_q.")
    targets[family.denoiser] = choose_layers(denoiser, endings, config.target_blocks)
    kind = ADAPTERS[config.adapter]
    return [kind(name, family.skeleton(name), layers, config, device) for name, layers in targets.items()]


def is_blank(config: Config, tensors: TensorMap) -> bool:
    """Whether these tensors are an adapter that changes nothing."""
    return not config.is_full_fine_tune and ADAPTERS[config.adapter].is_blank(tensors)


def choose_layers(model: nn.Module, endings: Sequence[str], blocks: Sequence[str] | None) -> list[str]:
    """The endings to adapt, or with `blocks` the full names. An entry that matches nothing is an error."""
    adaptable = {name: isinstance(layer, nn.Linear | nn.Conv2d) for name, layer in model.named_modules()}
    layers: list[str] = []
    for ending in endings:
        matches = [name for name in adaptable if f".{name}".endswith(f".{ending}")]
        # In some models to_out is a linear layer in one block, and a list of layers in another.
        layers += (usable := [name for name in matches if adaptable[name]])
        if not usable:
            known = {
                ".".join(name.split(".")[-length:]) for name in adaptable if adaptable[name] for length in (1, 2, 3)
            }
            remedy = suggestion(ending, known) or " Leave target_layers out to adapt the attention layers."
            problem = "matches something other than a linear or convolution layer"
            if not matches:
                problem, remedy = "matches no layer", remedy + _PASTED
            raise Error(f"{ending!r} in target_layers {problem} of this model.{remedy}")
    chosen: set[str] = set()
    for block in blocks or ():
        if not (within := {name for name in layers if name.startswith(f"{block}.")}):
            known = {".".join(name.split(".")[:length]) for name in layers for length in (1, 2, 4)}
            remedy = suggestion(block, known) or " Leave target_blocks out to adapt every block."
            raise Error(f"{block!r} in target_blocks holds none of the target layers.{remedy}")
        chosen |= within
    return sorted(chosen or set(endings))
