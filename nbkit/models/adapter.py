"""A LoRA whose tensors outlive the base model that they are attached to."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import peft
import torch
from torch import nn

from nbkit.errors import Error, suggestion
from nbkit.models.precision import TRAINED
from nbkit.seeds import derive_seed


class Lora:
    def __init__(self, component: str, rank: int, alpha: float, target_layers: Sequence[str]) -> None:
        self.component = component
        self.peft_settings: dict[str, Any] = {"r": rank, "lora_alpha": alpha, "target_modules": list(target_layers)}
        # Named as diffusers names them in a LoRA file.
        self.parameters: dict[str, nn.Parameter] = {}

    def initialise(self, skeleton: nn.Module, seed: int, device: torch.device) -> None:
        """Start as diffusers' scripts do: A is normal with deviation 1 / rank, and B is zero."""
        _check_targets(skeleton, self.peft_settings["target_modules"])
        for name, layer in self._inject(skeleton):
            value = torch.zeros(layer.weight.shape, dtype=TRAINED, device="cpu")
            if name.endswith("lora_A.weight"):
                generator = torch.Generator().manual_seed(derive_seed(seed, "adapter", name))
                value.normal_(std=1 / self.peft_settings["r"], generator=generator)
            self.parameters[name] = nn.Parameter(value.to(device))

    def attach(self, model: nn.Module) -> None:
        for name, layer in self._inject(model):
            layer.weight = self.parameters[name]

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: parameter.detach() for name, parameter in self.parameters.items()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.data.copy_(state[name])

    def _inject(self, model: nn.Module) -> Iterator[tuple[str, Any]]:
        ignore_outdated_torchao()
        # The new layers are born empty, so peft neither picks their dtype nor draws random numbers.
        peft.inject_adapter_in_model(peft.LoraConfig(**self.peft_settings), model, low_cpu_mem_usage=True)
        for name, layer in model.named_modules():
            if name.endswith((".lora_A.default", ".lora_B.default")):
                yield f"{self.component}.{name.removesuffix('.default')}.weight", layer


def _check_targets(model: nn.Module, endings: Sequence[str]) -> None:
    """peft accepts a list in which some entries match nothing, which hides a typing mistake."""
    adaptable = {name: isinstance(layer, nn.Linear | nn.Conv2d) for name, layer in model.named_modules()}
    for ending in endings:
        matches = [name for name in adaptable if f".{name}".endswith(f".{ending}")]
        if not matches or not all(adaptable[name] for name in matches):
            known = {
                ".".join(name.split(".")[-length:]) for name in adaptable if adaptable[name] for length in (1, 2, 3)
            }
            problem = "matches something other than a linear or convolution layer" if matches else "matches no layer"
            remedy = suggestion(ending, known) or " Leave target_layers out to adapt the attention layers."
            raise Error(f"{ending!r} in target_layers {problem} of this model.{remedy}")


def ignore_outdated_torchao() -> None:
    """peft 0.20 refuses to add any adapter beside Colab's torchao 0.10, which nbkit never uses."""
    check = peft.import_utils.is_torchao_available
    try:
        check()
    except ImportError:
        for name, module in list(sys.modules.items()):
            if name.startswith("peft.") and vars(module).get("is_torchao_available") is check:
                vars(module)["is_torchao_available"] = lambda: False
