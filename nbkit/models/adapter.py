"""LoRA and DoRA. peft supplies the low-rank layers, and nbkit their tensors, dropout and magnitudes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import peft
import torch
from torch import nn

from nbkit.config import Config
from nbkit.errors import Error, suggestion
from nbkit.models import dora
from nbkit.models.packed import without_unpacking
from nbkit.models.precision import TRAINED, as_autocast_would, autocast_kind
from nbkit.models.trainable import Trainable, empty_parameter
from nbkit.models.workarounds import ignore_outdated_torchao
from nbkit.seeds import derive_seed

# diffusers drops a text encoder's magnitudes unless their names end in ".weight".
MAGNITUDE = "lora_magnitude_vector.weight"
CLIP_LAYERS = ("k_proj", "out_proj", "q_proj", "v_proj")
_PASTED = " If you pasted a command, check that its script is the one for this model."


class Lora(Trainable):
    """Its tensors are named as diffusers names them in a LoRA file."""

    def __init__(
        self, component: str, skeleton: nn.Module, layers: Sequence[str], config: Config, device: torch.device
    ) -> None:
        """Start as diffusers' scripts do: A is normal with deviation 1 / rank, and B is zero."""
        super().__init__(component)
        self.peft_settings = peft_settings(config, layers)
        self._is_dora, self._dropout = config.adapter == "dora", config.adapter_dropout
        # One for each sample of the batch in progress. They decide its dropout.
        self.sample_seeds: Sequence[int] = ()
        # A forecast needs no values.
        host = device if device.type == "meta" else "cpu"
        for name, layer in self._inject(skeleton):
            generator = torch.Generator().manual_seed(derive_seed(config.seed, "adapter", f"{name}.lora_A.weight"))
            down, up = (torch.zeros(part.weight.shape, dtype=TRAINED, device=host) for part in _factors(layer))
            down.normal_(std=1 / config.rank, generator=generator)
            self.parameters[f"{name}.lora_A.weight"] = nn.Parameter(down.to(device))
            self.parameters[f"{name}.lora_B.weight"] = nn.Parameter(up.to(device))
            if self._is_dora:
                self.parameters[f"{name}.{MAGNITUDE}"] = empty_parameter()

    def attach(self, model: nn.Module) -> None:
        for name, layer in self._inject(model):
            down, up = _factors(layer)
            down.weight, up.weight = self.parameters[f"{name}.lora_A.weight"], self.parameters[f"{name}.lora_B.weight"]
            layer.forward = MethodType(_forward, layer)
            if self._dropout:
                down.register_forward_pre_hook(partial(self._drop, name))
            if self._is_dora:
                dora.attach(layer, self.parameters[f"{name}.{MAGNITUDE}"])

    def _inject(self, model: nn.Module) -> Iterator[tuple[str, Any]]:
        ignore_outdated_torchao()
        # The new layers are born empty, so peft neither picks their dtype nor draws random numbers.
        plain = peft.LoraConfig(**self.peft_settings | {"use_dora": False})
        if not hasattr(model, "peft_config"):
            with without_unpacking(model):
                peft.inject_adapter_in_model(plain, model, low_cpu_mem_usage=True)
        for name, layer in list(model.named_modules()):
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                yield f"{self.component}.{name}", layer

    def _drop(self, name: str, _: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor | None:
        """A sample's mask is the same in any batch, on any process, and when its activations are recomputed."""
        if not torch.is_grad_enabled():
            return None
        kept = torch.empty(inputs[0].shape, dtype=torch.bool, device=inputs[0].device)
        generator = torch.Generator(kept.device)
        for row, seed in zip(kept, self.sample_seeds, strict=True):
            row.bernoulli_(1 - self._dropout, generator=generator.manual_seed(derive_seed(seed, "dropout", name)))
        return inputs[0] * kept / (1 - self._dropout)


def peft_settings(config: Config, layers: Sequence[str]) -> dict[str, Any]:
    """The `LoraConfig` that loads an export."""
    alpha, is_dora = config.alpha or config.rank, config.adapter == "dora"
    return {"r": config.rank, "lora_alpha": alpha, "target_modules": list(layers), "use_dora": is_dora}


@contextmanager
def without_adapter(model: nn.Module) -> Iterator[None]:
    layers = [layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]
    try:
        for layer in layers:
            layer.enable_adapters(False)
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


@contextmanager
def at_strength(model: nn.Module, strength: float) -> Iterator[None]:
    """Weighs each layer's whole change. Scaling B alone would leave a DoRA's magnitudes in force at zero."""

    def weigh(layer: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        return torch.lerp(layer.base_layer(inputs[0]).to(output.dtype), output, strength)

    with ExitStack() as hooks:
        for layer in model.modules() if strength != 1 else ():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                hooks.enter_context(layer.register_forward_hook(weigh))
        yield


def choose_layers(model: nn.Module, endings: Sequence[str], blocks: Sequence[str] | None) -> list[str]:
    """peft's `target_modules`. peft itself accepts entries that match nothing, which hides a typing mistake."""
    adaptable = {name: isinstance(layer, nn.Linear | nn.Conv2d) for name, layer in model.named_modules()}
    layers: list[str] = []
    for ending in endings:
        layers += (matches := [name for name in adaptable if f".{name}".endswith(f".{ending}")])
        if not matches or not all(adaptable[name] for name in matches):
            known = {
                ".".join(name.split(".")[-length:]) for name in adaptable if adaptable[name] for length in (1, 2, 3)
            }
            problem = "matches something other than a linear or convolution layer" if matches else "matches no layer"
            remedy = suggestion(ending, known) or " Leave target_layers out to adapt the attention layers."
            raise Error(f"{ending!r} in target_layers {problem} of this model.{remedy}" + _PASTED * (not matches))
    chosen: set[str] = set()
    for block in blocks or ():
        if not (within := {name for name in layers if name.startswith(f"{block}.")}):
            known = {".".join(name.split(".")[:length]) for name in layers for length in (1, 2, 4)}
            remedy = suggestion(block, known) or " Leave target_blocks out to adapt every block."
            raise Error(f"{block!r} in target_blocks holds none of the target layers.{remedy}")
        chosen |= within
    return sorted(chosen or set(endings))


def _forward(layer: Any, input: torch.Tensor) -> torch.Tensor:
    """peft's, without its detour: it widens the input to fp32, only for autocast to narrow it again."""
    output = layer.base_layer(input := as_autocast_would(input))
    if layer.disable_adapters:
        return output
    (down, up), scaling = _factors(layer), layer.scaling["default"]
    change = up(down(input if torch.is_autocast_enabled(autocast_kind(input.device)) else input.to(TRAINED)))
    return (output + (change if scaling == 1 else change * scaling)).to(output.dtype)


def _factors(layer: Any) -> tuple[Any, Any]:
    return layer.lora_A["default"], layer.lora_B["default"]
