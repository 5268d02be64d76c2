"""DoRA (Liu et al., 2024), as a rescaling of each output of a LoRA layer.

It equals peft's DoRA, which loads the export. peft's own builds the full update in every pass, and with dropout keeps
an upcast copy of each base weight for the backward pass.
"""

from typing import Any

import torch
from torch import nn

from nbkit.models.precision import TRAINED, autocast_kind


def attach(layer: Any, magnitude: nn.Parameter) -> None:
    if not magnitude.numel():
        magnitude.data = _norms(layer)

    def rescale(layer: Any, _: object, output: torch.Tensor) -> torch.Tensor:
        if layer.disable_adapters:
            return output
        # The difference from 1 survives 16 bits, where the ratio itself would not.
        change = (magnitude / _norms(layer) - 1).to(output.dtype)
        bias = layer.base_layer.bias
        return torch.addcmul(output, change, output if bias is None else output - bias.view_as(change))

    layer.register_forward_hook(rescale)


@torch.no_grad()
def _norms(layer: Any) -> torch.Tensor:
    """Of each row of W + BA, without building BA. As in the paper's section 4.3, no gradient passes through them."""
    weight = layer.base_layer.weight
    with torch.autocast(autocast_kind(weight.device), enabled=False):
        base = weight.flatten(1).to(TRAINED)
        down = layer.lora_A["default"].weight.flatten(1)
        up = layer.lora_B["default"].weight.flatten(1) * layer.scaling["default"]
        added = (up * (2 * base @ down.T + up @ (down @ down.T))).sum(dim=1)
        norms = (torch.linalg.vector_norm(base, dim=1).square() + added).clamp(min=1e-24).sqrt()
    return norms.view(1, -1, 1, 1) if weight.ndim == 4 else norms
