"""How a file stores a weight, from its header alone, so that an unknown format is refused before its download.

A layer's tensors show its format, but not whether int8 is rotated, or in which order NVFP4 is packed. For that, ComfyUI
describes each layer in JSON: in the header's metadata, or in a tensor beside the weight.
"""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from nbkit.errors import Error
from nbkit.loading.layouts import DENOISER_PREFIXES, unwrapped
from nbkit.numerics.precision import QUANTIZED_BYTES
from nbkit.numerics.read_only import SCALE_BLOCKS, tiled_shape
from nbkit.storage.headers import Header

Description = Mapping[str, Any]

_FLOATS = {"F64", "F32", "F16", "BF16"}
# The formats that every supported diffusers can dequantize.
_GGUF = {"Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K"}
# By the dtypes of a weight and of its scales. Some writers store 8-bit scales as plain bytes.
_BY_DTYPES = {
    **{("I8", scales): "int8" for scales in _FLOATS},
    **{("F8_E4M3", scales): "mxfp8" for scales in ("F8_E8M0", "U8")},
    **{("U8", scales): "nvfp4" for scales in ("F8_E4M3", "U8")},
}
# How ComfyUI's names for them start.
_NAMES = {"fp8": "float8", "int8": "int8_tensorwise", "mxfp8": "mxfp8", "nvfp4": "nvfp4"}
_METADATA = "_quantization_metadata"


def quantization_of(header: Header, key: str) -> str | None:
    dtype = header.dtypes[key]
    if f"{key}.quant_state.bitsandbytes__nf4" in header.dtypes:
        return "nf4"
    if kind := _BY_DTYPES.get((dtype, header.dtypes.get(f"{key}_scale", ""))):
        return kind
    # NVFP4's scales are in fp8 themselves.
    if dtype in ("F8_E4M3", "F8_E5M2") and f"{key}_2" not in header.dtypes:
        return "fp8"
    return "gguf" if dtype in _GGUF else None


def shape_of(header: Header, key: str) -> tuple[int, ...]:
    """A weight's, once it is unpacked. The header does not have NF4's."""
    shape = header.places[key].shape
    return (*shape[:-1], 2 * shape[-1]) if quantization_of(header, key) == "nvfp4" else shape


def bytes_per_weight(header: Header, key: str) -> float | None:
    """None if it is not quantized."""
    kind, place = quantization_of(header, key), header.places[key]
    return (place.end - place.start) / math.prod(place.shape) if kind == "gguf" else QUANTIZED_BYTES.get(kind or "")


def beside(key: str, name: str) -> str:
    """The key of another tensor of this weight's layer."""
    return f"{key.removesuffix('.weight')}.{name}"


def is_described(header: Header, key: str) -> bool:
    return beside(key, "comfy_quant") in header.dtypes or bool(description_in(header, key))


def description_in(header: Header, key: str) -> Description:
    return _descriptions(header.metadata.get(_METADATA, "")).get(_bare(key.removesuffix(".weight")), {})


def parse_description(text: bytes) -> Description:
    try:
        return _flat(json.loads(text))
    except (ValueError, TypeError):
        raise ValueError("the description of a quantized layer is damaged") from None


def require_readable(name: str, header: Header, key: str, description: Description) -> None:
    """`name` is the file's."""
    if how := _unknown_format(header, key, description):
        raise unreadable(name, key, how)


def unreadable(name: str, key: str, how: str) -> Error:
    return Error(
        f"{name} is quantized {how}, which nbkit cannot read ({key}). "
        "Download its bf16, fp16, fp8, int8 or NVFP4 version, or a GGUF such as Q4_K_S or Q8_0."
    )


def _unknown_format(header: Header, key: str, description: Description) -> str | None:
    kind, dtype = quantization_of(header, key), header.dtypes[key]
    if dtype in _FLOATS or kind in ("nf4", "gguf"):
        return None
    if (format := description.get("format")) and not (kind and str(format).startswith(_NAMES[kind])):
        return f"as {format}" if kind or format not in _NAMES.values() else f"as {format} with tensors that do not fit"
    if not kind:
        return "as w4a8" if f"{key}_s_rel" in header.dtypes else f"to integers ({dtype}) in an unknown way"
    if description.get("convrot") and kind != "int8":
        return f"as {kind} with ConvRot"
    if beside(key, "pre_quant_scale") in header.dtypes and kind != "nvfp4":
        return f"as {kind} with scaled inputs"
    if kind == "fp8":
        return None
    # Black Forest Labs' NVFP4 describes no layer, and always has a scale for its inputs.
    is_plain = kind == "nvfp4" and _METADATA not in header.metadata and beside(key, "input_scale") in header.dtypes
    if not (is_plain or is_described(header, key)):
        return f"as {kind} without a description of its layout"
    return None if _scales_fit(header, key, kind) else f"as {kind} with tensors that do not fit"


def _scales_fit(header: Header, key: str, kind: str) -> bool:
    if len(header.places[key].shape) != 2:
        return False
    (rows, columns), scales = shape_of(header, key), header.places[f"{key}_scale"].shape
    if kind == "int8":
        return math.prod(scales) == 1 or scales in ((rows,), (rows, 1))
    if kind == "nvfp4" and not (
        f"{key}_scale_2" in header.dtypes and math.prod(shape_of(header, f"{key}_scale_2")) == 1
    ):
        return False
    blocks, rest = divmod(columns, SCALE_BLOCKS[kind])
    expected = tiled_shape(rows, blocks) if is_described(header, key) else (rows, blocks)
    return not rest and math.prod(scales) == math.prod(expected)


@lru_cache(maxsize=4)
def _descriptions(text: str) -> dict[str, Description]:
    """Damaged metadata describes nothing, so the layers that need it are refused."""
    try:
        return {_bare(layer): _flat(entry) for layer, entry in json.loads(text)["layers"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def _flat(entry: Any) -> Description:
    """Some writers give only the format's name, and some nest its options."""
    entry = {"format": entry} if isinstance(entry, str) else dict(entry)
    return dict(entry.get("params") or {}) | entry


def _bare(layer: str) -> str:
    """The metadata may name a denoiser's layers with another prefix than their tensors have."""
    layer = unwrapped(layer)
    return layer.removeprefix(next(filter(layer.startswith, DENOISER_PREFIXES)))
