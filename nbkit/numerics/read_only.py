"""Quantized layers that nbkit reads from files and does not write: GGUF, int8, MXFP8 and NVFP4.

Like the others they are storage only, so none needs the GPU that its format was made for.
"""

from collections.abc import Iterator, Sequence

import torch

from nbkit.numerics.quantization import QuantizedLinear
from nbkit.numerics.scales import FP16, FP32
from nbkit.workarounds import gguf_dequantizer

# How many weights of a row share a scale.
SCALE_BLOCKS = {"mxfp8": 32, "nvfp4": 16}
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# Decoding this many weights at a time spares a second whole copy, which is 2.5 GB for a large token embedding.
_WEIGHTS_AT_ONCE = 2**24


class GgufLinear(QuantizedLinear):
    """Each block of its codes holds its own scales."""

    kind = "gguf"

    def __init__(self, shape: Sequence[int], codes: torch.Tensor, format: str) -> None:
        super().__init__(shape, codes)
        self._format = format

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        import gguf

        numbers, size = gguf.GGML_QUANT_SIZES[format := gguf.GGMLQuantizationType[self._format]]
        # bf16 would round the blocks' scales.
        blocks = gguf_dequantizer(format)(self.codes.view(-1, size), numbers, size, FP16 if dtype == FP16 else FP32)
        return blocks.reshape(self.shape).to(dtype)


class Int8Linear(QuantizedLinear):
    """There is one scale, or one for each row. ConvRot has rotated each `group` of columns, to spread outliers."""

    kind = "int8"
    signs: torch.Tensor | None

    def __init__(self, codes: torch.Tensor, scales: torch.Tensor, group: int | None) -> None:
        super().__init__(codes.shape, codes, scales.float().reshape(-1, 1))
        self.register_buffer("signs", None if group is None else _hadamard(group, self.in_features))

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        if self.signs is None:
            return self.codes.to(dtype).mul_(self.scales)
        # The rotation is its own inverse. It comes before the scales, while both factors are exact in 16 bits.
        rotation, weight = self.signs.to(dtype) / (group := len(self.signs)) ** 0.5, _empty(self, dtype)
        for codes, part in _parts(self.codes, weight):
            torch.mm(codes.view(-1, group).to(dtype), rotation, out=part.view(-1, group))
        return weight.mul_(self.scales)


class Mxfp8Linear(QuantizedLinear):
    """A block's scale is a power of two, stored as the exponent bits of an fp32."""

    kind = "mxfp8"

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        return _scale_blocks(self.codes.view(torch.float8_e4m3fn).to(dtype), (self.scales.int() << 23).view(FP32))


class Nvfp4Linear(QuantizedLinear):
    """A byte holds two weights. Each block has a scale in fp8, and the layer has one in fp32."""

    kind = "nvfp4"
    layer_scale: torch.Tensor
    # The two values of each byte.
    pairs: torch.Tensor
    # What AWQ multiplies the inputs by.
    column_scales: torch.Tensor | None

    def __init__(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        layer_scale: torch.Tensor,
        column_scales: torch.Tensor | None,
        is_high_first: bool,
    ) -> None:
        super().__init__((len(codes), 2 * codes.shape[1]), codes, scales)
        values = torch.tensor([*_FP4, *(-value for value in _FP4)], dtype=FP16)
        pairs = torch.cartesian_prod(values, values)
        self.register_buffer("pairs", pairs if is_high_first else pairs.flip(1))
        self.register_buffer("layer_scale", layer_scale.float().reshape(1))
        self.register_buffer("column_scales", column_scales)

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        pairs, weight = self.pairs.to(dtype), _empty(self, dtype)
        for codes, part in _parts(self.codes, weight):
            torch.index_select(pairs, 0, codes.flatten().int(), out=part.view(-1, 2))
        _scale_blocks(weight, self.scales.view(torch.float8_e4m3fn).float().mul_(self.layer_scale))
        return weight if self.column_scales is None else weight.mul_(self.column_scales)


def tiled_shape(rows: int, columns: int) -> tuple[int, int]:
    """cuBLAS keeps a matrix of scales in whole tiles of 128 x 4."""
    return rows + -rows % 128, columns + -columns % 4


def untiled(scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Within a tile, the rows come in the order 0, 32, 64, 96, 1, 33, and so on."""
    height, width = tiled_shape(rows, columns)
    tiles = scales.view(height // 128, width // 4, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(height, width)[:rows, :columns].contiguous()


def _hadamard(size: object, columns: int) -> torch.Tensor:
    """The signs of ConvRot's matrix."""
    if size not in [4**power for power in range(1, 7) if columns % 4**power == 0]:
        raise ValueError(f"ConvRot cannot rotate {columns} columns in groups of {size!r}")
    signs = smallest = 1 - 2 * torch.eye(4, dtype=torch.int8).flip(0)
    while len(signs) != size:
        signs = torch.kron(signs, smallest)
    return signs


def _empty(layer: QuantizedLinear, dtype: torch.dtype) -> torch.Tensor:
    return layer.codes.new_empty(layer.shape, dtype=dtype)


def _parts(codes: torch.Tensor, weight: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    rows = _WEIGHTS_AT_ONCE // weight.shape[1]
    return zip(codes.split(rows), weight.split(rows), strict=True)


def _scale_blocks(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """In place. The scales stay in fp32, since fp16 would flush a small block's to zero."""
    weight.view(*scales.shape, -1).mul_(scales[..., None])
    return weight
