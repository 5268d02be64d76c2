"""Frozen linear layers stored in fewer bits than their activations: fp16, fp8 or NF4. See also `read_only.py`.

The quantized formats are storage only, so they work on any GPU: a weight is dequantized for the forward pass, dropped,
and dequantized again for the backward pass. Other code sees an ordinary `nn.Linear` in the activations' dtype.
"""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import nn
from torch.nn import functional

from nbkit.numerics.arithmetic import PLAIN, frozen_linears
from nbkit.numerics.compiling import fused
from nbkit.numerics.precision import Choice
from nbkit.numerics.scales import FP16, FP32

_FP8 = torch.float8_e4m3fn
NF4_BLOCK = 64
_NF4: dict[str, Any] = {"quant_type": "nf4", "blocksize": NF4_BLOCK}
# fp8's normal numbers span a factor of 28,672, so rows that are this close in size can share a scale.
_SHARED_SCALE_SPREAD = 16
_FEW_ROWS = 4


class QuantizedLinear(nn.Linear):
    """It is made from its stored form, on any device. `prepare` then fits it to a model."""

    kind: ClassVar[str]
    codes: torch.Tensor
    scales: torch.Tensor
    # See `Arithmetic.weight_bounds`.
    bounds: torch.Tensor | None

    def __init__(self, shape: Sequence[int], codes: torch.Tensor, scales: torch.Tensor | None = None) -> None:
        """`codes` are integers, so that no library takes their dtype for the model's, or casts them."""
        nn.Module.__init__(self)
        self.out_features, self.in_features = shape
        self.compute_dtype, self.arithmetic = FP32, PLAIN
        self.register_parameter("bias", None)
        for name, buffer in {"codes": codes, "scales": scales, "bounds": None}.items():
            self.register_buffer(name, buffer)

    @classmethod
    def of(cls, weight: torch.Tensor, choice: Choice) -> "QuantizedLinear":
        raise NotImplementedError

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        raise NotImplementedError

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.out_features, self.in_features))

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        # peft's DoRA refuses a plain tensor.
        return nn.Parameter(self.dequantize(self.compute_dtype), requires_grad=False)

    def fp16_weight(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """An fp16 matrix, and any scale that makes it the weight."""
        return self.dequantize(FP16), None

    def prepare(self, choice: Choice, bias: nn.Parameter | None) -> Self:
        self.compute_dtype, self.bias = choice.activations, bias  # type: ignore[assignment]
        self.arithmetic, self.bounds = choice.arithmetic, choice.arithmetic.weight_bounds(self)
        return self

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return frozen_linears(input, [self])[0]

    def rows(self, index: torch.Tensor) -> "Weight":
        """A layer of these rows, as exact as this one."""
        part = copy.deepcopy(self, memo={id(shared): shared for shared in (*self.buffers(), *self.parameters())})
        part.out_features, part.codes = len(index), self.codes.view(self.out_features, -1)[index]
        if self.scales is not None and self.scales.numel() > 1:
            part.scales = self.scales.view(self.out_features, -1)[index]
        return part

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """diffusers looks a layer's shape up here before it loads a LoRA."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = torch.empty(self.shape, dtype=self.compute_dtype, device="meta")


# A tensor as a file stores it.
Weight = torch.Tensor | QuantizedLinear


class HalfLinear(QuantizedLinear):
    kind = "full"

    @classmethod
    def of(cls, weight: torch.Tensor, choice: Choice) -> QuantizedLinear:
        half = weight.to(FP16, copy=True, memory_format=torch.contiguous_format)
        return cls(weight.shape, half.view(torch.int16))

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        return self.codes.view(FP16).to(dtype)


class Fp8Linear(QuantizedLinear):
    """There is one scale, or one for each row."""

    kind = "fp8"

    def __init__(self, codes: torch.Tensor, scales: torch.Tensor) -> None:
        super().__init__(codes.shape, codes.view(torch.uint8), scales.reshape(-1, 1))
        self._format, self.is_fused = codes.dtype, False

    @classmethod
    def of(cls, weight: torch.Tensor, choice: Choice) -> QuantizedLinear:
        # A power of two costs a floating-point format nothing, and is exact in fp16 down to 2^-24.
        largest = (weight := weight.float()).abs().amax(dim=1, keepdim=True)
        scales = (largest / torch.finfo(_FP8).max).log2().ceil().clamp(min=-24).exp2()
        # Only scaled fp16 gains from a single scale: see `fp16_weight`.
        if not choice.arithmetic.is_stock and scales.max() <= _SHARED_SCALE_SPREAD * scales.min():
            scales = scales.max()
        return cls((weight / scales).to(_FP8), scales)

    def prepare(self, choice: Choice, bias: nn.Parameter | None) -> Self:
        if torch.equal((cast := self.scales.to(choice.activations)).float(), self.scales):
            self.scales = cast  # multiplying mixed dtypes is slower
        return super().prepare(choice, bias)

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        if self.is_fused:
            return fused(_unpack_fp8, self.codes[None], self.scales[None], self._format, dtype)[0]
        return _unpack_fp8(self.codes, self.scales, self._format, dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """A modulation layer has a row for each image. For so few, no unpacked weight is written."""
        if not self.is_fused or input.ndim != 2 or len(input) > _FEW_ROWS or input.requires_grad:
            return super().forward(input)
        output = fused(_few_rows_by_fp8, input[:, None], self.codes[None], self.scales[None], self._format)
        return (output if self.bias is None else output + self.bias).to(self.compute_dtype)

    def fp16_weight(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """A single scale joins that of the activations, which spares multiplying the whole weight by it."""
        if len(self.scales) > 1:
            return super().fp16_weight()
        return self.codes.view(self._format).to(FP16), self.scales


def _unpack_fp8(codes: torch.Tensor, scales: torch.Tensor, format: torch.dtype, dtype: torch.dtype) -> torch.Tensor:
    if not torch.compiler.is_compiling():
        return codes.view(format).to(dtype).mul_(scales)
    # Triton has no such type for a T4. In fp16 the same bits are the same number, but for the exponent's offset.
    bits, has_4_exponent_bits = codes.to(torch.int16), format == _FP8
    half = ((bits & 0x80) << 8 | (bits & 0x7F) << (7 if has_4_exponent_bits else 8)).view(FP16)
    return (half.float() * (256 if has_4_exponent_bits else 1) * scales).to(dtype)


def _few_rows_by_fp8(
    rows: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, format: torch.dtype
) -> torch.Tensor:
    weight = _unpack_fp8(codes, scales, format, FP32)
    return (weight * rows).sum(-1) if torch.compiler.is_compiling() else rows[:, 0].float() @ weight[0].T


class Nf4Linear(QuantizedLinear):
    kind = "nf4"

    @classmethod
    def of(cls, weight: torch.Tensor, choice: Choice) -> QuantizedLinear:
        from bitsandbytes.functional import quantize_4bit

        codes, state = quantize_4bit(weight.float(), **_NF4)
        return cls(weight.shape, codes, state.absmax)

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        return dequantize_4bit(
            self.codes.view(-1, 1), QuantState(self.scales.view(-1), self.shape, dtype=dtype, **_NF4)
        )

    def rows(self, index: torch.Tensor) -> Weight:
        shares_scales_between_rows = self.in_features % NF4_BLOCK
        return self.dequantize(FP32)[index] if shares_scales_between_rows else super().rows(index)


QUANTIZED: dict[str, type[QuantizedLinear]] = {"fp8": Fp8Linear, "nf4": Nf4Linear}


def dense(weight: Weight) -> torch.Tensor:
    return weight.dequantize(FP32) if isinstance(weight, QuantizedLinear) else weight


def frozen_layer(
    name: str, weight: Weight, choice: Choice, in_blocks: bool, may_quantize: bool, device: torch.device
) -> Weight:
    """A linear layer's weight in the form that the plan stores. What a file has in that form stays as it is."""
    if in_blocks and isinstance(weight, QuantizedLinear) and weight.kind in (choice.quantization or "").split("+"):
        return weight.to(device)
    if in_blocks and may_quantize and choice.quantization in QUANTIZED:
        return QUANTIZED[choice.quantization].of(dense(weight.to(device)), choice)
    return HalfLinear.of(dense(weight.to(device)), choice) if choice.arithmetic.replaces(name) else dense(weight)


def frozen_matmul(weight: torch.Tensor, choice: Choice) -> nn.Linear:
    """A linear layer without a bias, to run beside a component's own. It is no part of the model."""
    if not choice.arithmetic.is_stock:
        return HalfLinear.of(weight, choice).prepare(choice, None)
    layer = _AnyInputLinear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight.to(choice.compute), requires_grad=False)
    return layer


class _AnyInputLinear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functional.linear(input, self.weight.to(input.dtype))


def freeze_skeleton(model: nn.Module, choice: Choice) -> None:
    """Give a model without weights the dtypes and the layers of a loaded one that is not quantized."""
    nn.Module.to(model, choice.activations).requires_grad_(False)
    for name, layer in list(model.named_modules()):
        if choice.arithmetic.replaces(name) and isinstance(layer, nn.Linear):
            model.set_submodule(name, HalfLinear.of(layer.weight, choice).prepare(choice, layer.bias))


def quantizable_layers(model: nn.Module, block_lists: Sequence[str]) -> dict[str, nn.Linear]:
    """The blocks hold nearly all of the linear weights. The few layers around them are the most sensitive."""
    prefixes = tuple(f"{name}." for name in block_lists)
    layers = model.named_modules()
    return {name: layer for name, layer in layers if isinstance(layer, nn.Linear) and name.startswith(prefixes)}
