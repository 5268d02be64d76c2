"""LoKr and LoHa (Yeh et al., 2024). Tests hold both equal to peft's, which loads the exports.

peft's own layers are not used for training: they build every layer's full update in each forward pass, and could
overflow in fp16. The starting values are LyCORIS's, because people's learning rates come from there.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from nbkit.adapters.base import AdaptedLayer, Adapter, KohyaLayer, fused_factors
from nbkit.config import Config
from nbkit.errors import Error
from nbkit.numerics.arithmetic import arithmetic_of
from nbkit.numerics.precision import TRAINED
from nbkit.seeds import derive_seed
from nbkit.storage.checksummed import TensorMap, Tensors

Linear = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# A LoKr's second factor is either whole, or `SECOND_UP @ SECOND_DOWN`.
FIRST, SECOND, SECOND_UP, SECOND_DOWN = "lokr_w1", "lokr_w2", "lokr_w2_a", "lokr_w2_b"
# A LoHa's two pairs of low-rank factors.
PAIRS = {"hada_w1_a": "hada_w1_b", "hada_w2_a": "hada_w2_b"}


class _Lycoris(Adapter):
    diffusers_loads = False

    @abstractmethod
    def weight_change(self, tensors: TensorMap) -> torch.Tensor:
        """As a matrix, with the scale."""

    @abstractmethod
    def output_change(self, tensors: TensorMap, input: torch.Tensor, linear: Linear) -> torch.Tensor:
        """For a linear layer. `linear` does the matmuls that involve the input."""

    def forward(self, layer: AdaptedLayer, input: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        base, input = layer.base_layer, self.dropout(layer, input)
        if isinstance(base, nn.Conv2d):
            return output + layer.apply_weight(input, self.weight_change(layer.tensors).view(base.weight.shape))
        return output + self.output_change(layer.tensors, input, arithmetic_of(base).linear)

    def _generator(self, layer: str) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed(self.config.seed, "adapter", f"{layer}.{self.name}"))


class Lokr(_Lycoris):
    """The update is the Kronecker product of a small matrix and a larger one."""

    name, title, starts_from, zero_part = "lokr", "LoKr", "lokr", (SECOND, SECOND_DOWN)
    # Three Kronecker products, one above the other, are not one.
    can_fuse = False

    def initial_tensors(self, layer: str, shape: torch.Size) -> Tensors:
        (outputs, inputs, *kernel), rank, generator = shape, self.config.rank, self._generator(layer)
        rows, columns = (_first_side(side, self.config.lokr_factor) for side in (outputs, inputs))
        outputs, inputs = outputs // rows, inputs // columns

        def uniform(*sides: int) -> torch.Tensor:
            bound = 1 / math.sqrt(sides[1])
            return torch.zeros(sides, dtype=TRAINED).uniform_(-bound, bound, generator=generator)

        if 2 * rank >= max(outputs, inputs):
            return {FIRST: uniform(rows, columns), SECOND: torch.zeros(outputs, inputs, *kernel, dtype=TRAINED)}
        down = torch.zeros(rank, inputs * math.prod(kernel), dtype=TRAINED)
        return {FIRST: uniform(rows, columns), SECOND_UP: uniform(outputs, rank), SECOND_DOWN: down}

    def weight_change(self, tensors: TensorMap) -> torch.Tensor:
        return torch.kron(tensors[FIRST] * self._scale(tensors), second_factor(tensors))

    def output_change(self, tensors: TensorMap, input: torch.Tensor, linear: Linear) -> torch.Tensor:
        """With a token's input as a matrix X, that is first · X · secondᵀ, so the update itself is never built."""
        first = tensors[FIRST] * self._scale(tensors)
        hidden = linear(input.unflatten(-1, (first.shape[1], -1)), second_factor(tensors))
        return linear(hidden.mT.contiguous(), first).mT.flatten(-2)

    def _scale(self, tensors: TensorMap) -> float:
        """As in LyCORIS and ComfyUI, alpha does not apply where nothing has a low rank."""
        return 1.0 if SECOND in tensors else self.scale

    def imported(self, layer: str, parts: Tensors, scale: float) -> Tensors:
        own, second = self._layers[layer], second_factor(parts)
        if parts[FIRST].shape != own[FIRST].shape:
            raise Error(
                f"The LoKr in start_from has a first factor of {list(parts[FIRST].shape)} for {layer}, and this run "
                f"one of {list(own[FIRST].shape)}. Set lokr_factor to the factor that it was trained with. If it was "
                "trained on fused queries, keys and values, load_pipeline takes it, but it cannot be trained further."
            )
        if SECOND in own:
            return {FIRST: parts[FIRST] * scale, SECOND: second.view_as(own[SECOND])}
        if SECOND in parts:
            raise Error(
                f"The LoKr in start_from has a whole second factor for {layer}, and this run one of a low rank. "
                f"Set rank to {math.ceil(max(parts[SECOND].shape[:2]) / 2)} or more."
            )
        return {FIRST: parts[FIRST] * (scale / self.scale)} | self.padded_to_rank(layer, parts, SECOND_UP, SECOND_DOWN)

    @classmethod
    def peft_settings(cls, config: Config) -> dict[str, Any]:
        return {"r": config.rank, "alpha": config.rank, "decompose_factor": config.lokr_factor or -1}

    @classmethod
    def exported(cls, tensors: TensorMap, config: Config) -> Tensors:
        scaled = [name.removesuffix(SECOND_UP) + FIRST for name in tensors if name.endswith(SECOND_UP)]
        return {**tensors, **{name: tensors[name] * cls.scale_of(config) for name in scaled}}

    @classmethod
    def kohya_tensors(cls, layers: Sequence[KohyaLayer], config: Config) -> Tensors:
        (layer,) = layers
        parts = dict(layer.trained)
        scale = 1.0 if SECOND in parts else cls.scale_of(config)
        if layer.swapped and len(parts[FIRST]) % 2:
            # The middle of the layer is within a copy of the second factor.
            whole = layer.in_file_order(torch.kron(parts[FIRST] * scale, second_factor(parts)))
            return {FIRST: torch.ones(1, 1), SECOND: whole, "alpha": torch.tensor(float(config.rank))}
        return parts | {FIRST: layer.in_file_order(parts[FIRST]), "alpha": torch.tensor(scale * config.rank)}


class Loha(_Lycoris):
    """The update is the elementwise product of two low-rank matrices."""

    name, title, starts_from, zero_part = "loha", "LoHa", "loha", "hada_w2_a"

    def initial_tensors(self, layer: str, shape: torch.Size) -> Tensors:
        outputs, inputs, rank, generator = shape[0], shape[1:].numel(), self.config.rank, self._generator(layer)

        def normal(*sides: int) -> torch.Tensor:
            return torch.zeros(sides, dtype=TRAINED).normal_(generator=generator)

        return {
            "hada_w1_a": normal(outputs, rank) / 10,
            "hada_w1_b": normal(rank, inputs),
            "hada_w2_a": torch.zeros(outputs, rank, dtype=TRAINED),
            "hada_w2_b": normal(rank, inputs),
        }

    def weight_change(self, tensors: TensorMap) -> torch.Tensor:
        first = (tensors["hada_w1_a"] * self.scale) @ tensors["hada_w1_b"]
        return first * (tensors["hada_w2_a"] @ tensors["hada_w2_b"])

    def output_change(self, tensors: TensorMap, input: torch.Tensor, linear: Linear) -> torch.Tensor:
        """A LoHa is also a LoRA whose rank is the square of its own. That is used where it is the cheaper."""
        (outputs, rank), inputs = tensors["hada_w1_a"].shape, input.shape[-1]
        if rank**2 * (inputs + outputs) >= inputs * outputs:
            return linear(input, self.weight_change(tensors))
        down = (tensors["hada_w1_b"][:, None] * tensors["hada_w2_b"]).flatten(0, 1)
        up = ((tensors["hada_w1_a"] * self.scale)[..., None] * tensors["hada_w2_a"][:, None]).flatten(1)
        return linear(linear(input, down), up)

    def imported(self, layer: str, parts: Tensors, scale: float) -> Tensors:
        parts = parts | {"hada_w2_a": parts["hada_w2_a"] * (scale / self.scale)}
        for up, down in PAIRS.items():
            parts |= self.padded_to_rank(layer, parts, up, down)
        return parts

    @classmethod
    def peft_settings(cls, config: Config) -> dict[str, Any]:
        return {"r": config.rank, "alpha": config.rank}

    @classmethod
    def exported(cls, tensors: TensorMap, config: Config) -> Tensors:
        scale = cls.scale_of(config)
        return {name: each * scale if name.endswith("hada_w2_a") else each for name, each in tensors.items()}

    @classmethod
    def kohya_tensors(cls, layers: Sequence[KohyaLayer], config: Config) -> Tensors:
        """Each pair of factors is fused as a LoRA is."""
        parts: Tensors = {}
        for up, down in PAIRS.items():
            parts[up], parts[down] = fused_factors(layers, up, down)
        return parts | {"alpha": torch.tensor(cls.scale_of(config) * len(parts["hada_w1_b"]))}


def second_factor(parts: TensorMap) -> torch.Tensor:
    """A LoKr's, as a matrix."""
    return parts[SECOND].flatten(1) if SECOND in parts else parts[SECOND_UP] @ parts[SECOND_DOWN].flatten(1)


def _first_side(side: int, factor: int | None) -> int:
    """A side of a LoKr's first factor, as peft chooses it for this side of a layer."""
    if factor and not side % factor:
        return factor
    return max(number for number in range(1, min(factor or side, math.isqrt(side)) + 1) if not side % number)
