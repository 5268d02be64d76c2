"""Reading one tensor at a time from a safetensors or GGUF file.

A quantized weight is returned with its scales, as a layer, and is not upcast. Each tensor is read into memory of its
own, so that the file is never mapped as a whole.
"""

import math
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from nbkit.errors import Error
from nbkit.loading import formats
from nbkit.numerics.quantization import NF4_BLOCK, Fp8Linear, Nf4Linear, Weight, dense
from nbkit.numerics.read_only import SCALE_BLOCKS, GgufLinear, Int8Linear, Mxfp8Linear, Nvfp4Linear, untiled
from nbkit.storage.headers import Header, Place, read_header

_FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, **_FP8}
_DTYPES = _FLOATS | {"U8": torch.uint8, "I8": torch.int8, "I64": torch.int64}
_USUAL_CONVROT_GROUP = 256
# An fp8 layer's other tensors. The inputs' scale matters only to arithmetic in fp8.
_WEIGHT_SCALES, _INPUT_SCALES = ("scale_weight", "weight_scale"), ("scale_input", "input_scale")

Reader = Callable[[], Weight]


def header_of(path: Path) -> Header:
    # read_header names the cause of an OSError.
    with suppress(OSError), path.open("rb") as file:
        if file.read(4) == b"GGUF":
            return _gguf_header(str(path), path)
    return read_header(path)


def gguf_header(name: str, start: bytes, size: int) -> Header:
    """From a file's first bytes. gguf maps every tensor, so it is given a sparse file of the whole length."""
    with tempfile.TemporaryDirectory() as folder, (path := Path(folder, "start.gguf")).open("wb") as file:
        file.write(start)
        file.truncate(size)
        file.flush()
        return _gguf_header(name, path)


def _gguf_header(name: str, path: Path) -> Header:
    from gguf import GGUFReader

    try:
        reader, dtypes, places = GGUFReader(path), {}, {}
        for tensor in reader.tensors:
            # ComfyUI's converter reshapes a tensor that does not divide into blocks.
            original = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
            shape = tuple(map(int, original.contents() if original else reversed(tensor.shape)))
            dtypes[tensor.name] = tensor.tensor_type.name
            places[tensor.name] = Place(shape, int(tensor.data_offset), int(tensor.data_offset + tensor.n_bytes))
    except (ValueError, LookupError, OverflowError):
        raise Error(f"{name} is a GGUF file that is damaged or cut short. Download it again.") from None
    return Header(dtypes, {}, places)


class WeightFile:
    def __init__(self, path: Path) -> None:
        self._path, self.header = path, header_of(path)

    def read(self, key: str) -> Weight:
        formats.require_readable(self._path.name, self.header, key, self._description(key))
        read = {"fp8": self._fp8, "nf4": self._nf4, "gguf": self._gguf, None: self._tensor}
        read |= {"int8": self._int8, "mxfp8": self._mxfp8, "nvfp4": self._nvfp4}
        return read[formats.quantization_of(self.header, key)](key)

    def _description(self, key: str) -> formats.Description:
        """ComfyUI takes the metadata's where a file has both."""
        description, other = formats.description_in(self.header, key), formats.beside(key, "comfy_quant")
        if description or other not in self.header.dtypes:
            return description
        return formats.parse_description(self._bytes(other).numpy().tobytes())

    def _under(self, parent: str) -> dict[str, str]:
        """The keys that start with this name, by the rest of theirs."""
        return {key.removeprefix(f"{parent}."): key for key in self.header.dtypes if key.startswith(f"{parent}.")}

    def _bytes(self, key: str) -> torch.Tensor:
        place = self.header.places[key]
        content = np.fromfile(self._path, np.uint8, place.end - place.start, offset=place.start)
        if len(content) < place.end - place.start:
            raise ValueError("its file is cut short")
        return torch.from_numpy(content)

    def _tensor(self, key: str) -> torch.Tensor:
        if (dtype := _DTYPES.get(self.header.dtypes[key])) is None:
            raise ValueError(f"{key} has a dtype that nbkit does not know")
        return self._bytes(key).view(dtype).view(self.header.places[key].shape)

    def _fp8(self, key: str) -> Weight:
        codes, beside = self._tensor(key), self._under(key.removesuffix(".weight"))
        names = [other for part, other in beside.items() if "scale" in part and part not in _INPUT_SCALES]
        scales = self._tensor(names[0]) if names else torch.ones(1)
        is_known = not names or (len(names) == 1 and names[0].endswith(_WEIGHT_SCALES) and scales.is_floating_point())
        if not (is_known and scales.numel() in (1, *codes.shape[:1]) and scales.squeeze().ndim <= 1):
            raise Error(
                f"{self._path.name} scales its fp8 weights in a way that nbkit does not know ({names[0]}). "
                "Download its fp16 or bf16 version."
            )
        if codes.ndim == 2:
            return Fp8Linear(codes, scales.float())
        return codes.float() * scales.float().reshape(-1, *[1] * (codes.ndim - 1))

    def _int8(self, key: str) -> Weight:
        description = self._description(key)
        group = description.get("convrot_groupsize", _USUAL_CONVROT_GROUP) if description.get("convrot") else None
        return Int8Linear(self._tensor(key), self._tensor(f"{key}_scale"), group)

    def _mxfp8(self, key: str) -> Weight:
        codes = self._tensor(key).view(torch.uint8)
        return Mxfp8Linear(codes.shape, codes, self._block_scales(key, "mxfp8"))

    def _nvfp4(self, key: str) -> Weight:
        codes, scales, name = (
            self._tensor(key),
            self._block_scales(key, "nvfp4"),
            formats.beside(key, "pre_quant_scale"),
        )
        columns = self._tensor(name).flatten() if name in self.header.dtypes else None
        if columns is not None and len(columns) != 2 * codes.shape[1]:
            raise ValueError(f"{name} does not fit its weight")
        is_high_first = formats.is_described(self.header, key)
        return Nvfp4Linear(codes, scales, self._tensor(f"{key}_scale_2"), columns, is_high_first)

    def _block_scales(self, key: str, kind: str) -> torch.Tensor:
        """As bytes, in their weight's rows. Only ComfyUI's are tiled."""
        (rows, columns), scales = formats.shape_of(self.header, key), self._bytes(f"{key}_scale")
        is_tiled = formats.is_described(self.header, key)
        return untiled(scales, rows, columns // SCALE_BLOCKS[kind]) if is_tiled else scales.view(rows, -1)

    def _nf4(self, key: str) -> Weight:
        from bitsandbytes.functional import QuantState, dequantize_4bit, dequantize_blockwise

        parts = {part: self._tensor(other) for part, other in self._under(key).items()}
        try:
            state, codes = QuantState.from_dict(parts, device=torch.device("cpu")), self._bytes(key).view(-1, 1)
        except KeyError as error:
            raise ValueError(f"its file lacks the {error.args[0]} of {key}") from None
        if state.blocksize != NF4_BLOCK or len(state.shape) != 2:
            return dequantize_4bit(codes, state)
        # With double quantization the scales are quantized too.
        scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        return Nf4Linear(state.shape, codes, scales.float())

    def _gguf(self, key: str) -> Weight:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        shape, format = self.header.places[key].shape, self.header.dtypes[key]
        layer = GgufLinear((math.prod(shape[:-1]), shape[-1]), self._bytes(key), format)
        has_whole_blocks = shape[-1] % GGML_QUANT_SIZES[GGMLQuantizationType[format]][0] == 0
        return layer if len(shape) == 2 and has_whole_blocks else dense(layer).view(shape)
