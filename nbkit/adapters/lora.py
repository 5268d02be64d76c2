"""LoRA (Hu et al., 2021) and DoRA (Liu et al., 2024). Tests hold both equal to peft's, which loads the exports.

peft's own layers are not used for training: its LoRA upcasts each input to fp32 only for autocast to cast it back,
and its DoRA builds the full update in every forward pass and keeps upcast copies of quantized weights.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from nbkit.adapters.base import AdaptedLayer, Adapter, KohyaLayer, fused_factors
from nbkit.config import Config
from nbkit.numerics.arithmetic import Factors
from nbkit.numerics.autocast import CastTogether, autocast_dtype, without_autocast
from nbkit.numerics.precision import TRAINED
from nbkit.seeds import derive_seed
from nbkit.storage.checksummed import TensorMap, Tensors
from nbkit.workarounds import foreach

DOWN, UP = "lora_A.weight", "lora_B.weight"
# diffusers drops a text encoder's magnitudes unless their names end in ".weight".
MAGNITUDE = "lora_magnitude_vector.weight"


class Lora(Adapter):
    name, title, starts_from, zero_part = "lora", "LoRA", "lora", UP

    def initial_tensors(self, layer: str, shape: torch.Size) -> Tensors:
        """As in diffusers' scripts, A is normal with deviation 1 / rank, and B is zero."""
        (outputs, inputs, *kernel), rank = shape, self.config.rank
        generator = torch.Generator().manual_seed(derive_seed(self.config.seed, "adapter", f"{layer}.{DOWN}"))
        return {
            DOWN: torch.zeros(rank, inputs, *kernel, dtype=TRAINED).normal_(std=1 / rank, generator=generator),
            UP: torch.zeros(outputs, rank, *[1] * len(kernel), dtype=TRAINED),
        }

    def forward(self, layer: AdaptedLayer, input: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        hidden, up = layer.apply_weight(self.dropout(layer, input), layer.tensors[DOWN]), layer.tensors[UP]
        change = functional.conv2d(hidden, up) if up.ndim == 4 else functional.linear(hidden, up)
        return self.finish(layer, (output + (change if self.scale == 1 else change * self.scale)).to(output.dtype))

    def factors(self, layer: AdaptedLayer) -> Factors:
        down, up = layer.tensors[DOWN], layer.tensors[UP]
        return self.state.cast_factors.get(layer.name) or (down, up if self.scale == 1 else up * self.scale)

    def attach(self, model: nn.Module) -> None:
        super().attach(model)
        model.register_forward_pre_hook(self._cast_factors)

    def _cast_factors(self, *_: object) -> None:
        """Casts all linear layers' matrices at once, which spares a large UNet 1,800 launches per forward pass."""
        self.state = replace(self.state, cast_factors={})
        layers = {name: tensors for name, tensors in self._layers.items() if tensors[UP].ndim == 2}
        downs, ups = ([tensors[part] for tensors in layers.values()] for part in (DOWN, UP))
        if layers and (dtype := autocast_dtype(ups[0])):
            cast = CastTogether.apply(dtype, *downs, *(ups if self.scale == 1 else foreach.mul(ups, self.scale)))
            by_layer = {name: (cast[at], cast[len(layers) + at]) for at, name in enumerate(layers)}
            self.state = replace(self.state, cast_factors=by_layer)

    def imported(self, layer: str, parts: Tensors, scale: float) -> Tensors:
        return parts | self.padded_to_rank(layer, parts | {UP: parts[UP] * (scale / self.scale)}, UP, DOWN)

    @classmethod
    def peft_settings(cls, config: Config) -> dict[str, Any]:
        return {"r": config.rank, "lora_alpha": config.rank, "use_dora": False}

    @classmethod
    def exported(cls, tensors: TensorMap, config: Config) -> Tensors:
        return {name: each * cls.scale_of(config) if name.endswith(UP) else each for name, each in tensors.items()}

    @classmethod
    def kohya_tensors(cls, layers: Sequence[KohyaLayer], config: Config) -> Tensors:
        up, down = fused_factors(layers, UP, DOWN)
        return {
            "lora_down.weight": down,
            "lora_up.weight": up.reshape(-1, len(down), *[1] * (down.ndim - 2)),
            "alpha": torch.tensor(cls.scale_of(config) * len(down)),
        }


class Dora(Lora):
    """A LoRA whose outputs are each rescaled to a learned magnitude."""

    name, title = "dora", "DoRA"
    a1111_caveat = "A1111 normalises a DoRA along the other axis, and would misread it."

    def initial_tensors(self, layer: str, shape: torch.Size) -> Tensors:
        return super().initial_tensors(layer, shape) | {MAGNITUDE: torch.empty(0, dtype=TRAINED)}

    def prepare(self, layer: AdaptedLayer) -> None:
        if not layer.tensors[MAGNITUDE].numel():
            layer.tensors[MAGNITUDE].data = self._norms(layer)

    def finish(self, layer: AdaptedLayer, output: torch.Tensor) -> torch.Tensor:
        bias = layer.base_layer.bias
        # The difference from 1 survives 16 bits, where the ratio itself would not.
        change = (layer.tensors[MAGNITUDE] / self._norms(layer) - 1).to(output.dtype)
        return torch.addcmul(output, change, output if bias is None else output - bias.view_as(change))

    @torch.no_grad()
    def _norms(self, layer: AdaptedLayer) -> torch.Tensor:
        """The norm of each row of W + BA, without building BA. As in the paper's section 4.3, it has no gradient."""
        weight = layer.base_layer.weight
        with without_autocast(weight.device):
            base = weight.flatten(1).to(TRAINED)
            down, up = layer.tensors[DOWN].flatten(1), layer.tensors[UP].flatten(1) * self.scale
            added = (up * (2 * base @ down.T + up @ (down @ down.T))).sum(dim=1)
            norms = (torch.linalg.vector_norm(base, dim=1).square() + added).clamp(min=1e-24).sqrt()
        return norms.view(1, -1, 1, 1) if weight.ndim == 4 else norms

    @classmethod
    def peft_settings(cls, config: Config) -> dict[str, Any]:
        return super().peft_settings(config) | {"use_dora": True}

    @classmethod
    def kohya_tensors(cls, layers: Sequence[KohyaLayer], config: Config) -> Tensors:
        rows = torch.cat([layer.in_file_order(cls._dora_scale(layer, config)) for layer in layers])
        dora_scale = rows.reshape(-1, *[1] * (len(layers[0].shape) - 1))
        return super().kohya_tensors(layers, config) | {"dora_scale": dora_scale}

    @classmethod
    def _dora_scale(cls, layer: KohyaLayer, config: Config) -> torch.Tensor:
        """peft divides each row's magnitude by its norm in W + BA, and ComfyUI and Forge by its norm in W."""
        base = layer.read_base_weight().flatten(1)
        if not (trained := layer.trained):
            return base.norm(dim=1)
        merged = torch.addmm(base, trained[UP].flatten(1), trained[DOWN].flatten(1), alpha=cls.scale_of(config))
        return trained[MAGNITUDE].flatten() * base.norm(dim=1) / merged.norm(dim=1).clamp(min=1e-12)
