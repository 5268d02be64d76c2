"""Converts to sRGB a picture whose colours are described by the code points of ITU-T H.273, and not by an ICC profile.

HEIC and AVIF hold them in an nclx box, and PNG in a cICP chunk. Pillow applies neither.
"""

import struct

import numpy as np
from PIL import Image

# The numbers of the primaries and of the transfer function.
CodePoints = tuple[int, int]
# They come before the pixels, within this many bytes.
HEADER_BYTES = 2**16

# The x and y of red, green, blue and white. The primaries of standard-definition video are as good as sRGB's.
_D65 = (0.3127, 0.3290)
_SRGB = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06), _D65)
_P3 = ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))
_WIDE_PRIMARIES = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046), _D65),  # BT.2020
    11: (*_P3, (0.314, 0.351)),  # DCI-P3
    12: (*_P3, _D65),  # Display P3
}
# Any other transfer function is taken for sRGB's, as browsers take BT.709's.
_GAMMAS = {5: 2.8, 8: 1.0, 17: 2.6}
_PQ, _HLG = 16, 18
# ITU-R BT.2408: in HDR a white sheet has 203 cd/m², and HLG is graded for a display of 1000.
_WHITE_NITS, _HLG_NITS, _PQ_NITS = 203, 1000, 10_000
# HDR's highlights are compressed into what lies above this share of white.
_KNEE = 0.75
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_PIXELS_AT_ONCE, _LEVELS = 2**18, 2**14


def code_points_of(stored: Image.Image, header: bytes) -> CodePoints | None:
    """None if the picture is sRGB, or has an ICC profile. `header` is the start of its file."""
    found = (1, 1)
    if nclx := stored.info.get("nclx_profile"):
        found = nclx["color_primaries"], nclx["transfer_characteristics"]
    elif stored.format == "AVIF" and len(box := header.partition(b"colrnclx")[2]) >= 4:
        found = struct.unpack_from(">HH", box)
    elif stored.format == "PNG" and len(chunk := header.partition(b"IDAT")[0].partition(b"\0\0\0\4cICP")[2]) >= 2:
        found = chunk[0], chunk[1]
    differs = found[0] in _WIDE_PRIMARIES or found[1] in (*_GAMMAS, _PQ, _HLG)
    return found if differs and not stored.info.get("icc_profile") else None


def to_srgb(image: Image.Image, code_points: CodePoints) -> Image.Image:
    """Takes RGB or RGBA. Colours that sRGB lacks are clipped, as under an ICC profile."""
    primaries, transfer = code_points
    matrix = np.linalg.solve(_to_cones(_SRGB), _to_cones(_WIDE_PRIMARIES.get(primaries, _SRGB))).T.astype(np.float32)
    decoded = _linear(np.arange(256) / 255, transfer).astype(np.float32)
    levels = np.linspace(0, 1, _LEVELS)
    encoded = np.rint(255 * np.where(levels <= 0.0031308, 12.92 * levels, 1.055 * levels ** (1 / 2.4) - 0.055))
    pixels = np.array(image).reshape(image.width * image.height, -1)
    for part in np.array_split(pixels[:, :3], 1 + len(pixels) // _PIXELS_AT_ONCE):
        light = decoded[part]
        if transfer == _HLG:  # The display's gamma of 1.2 acts on the luminance.
            light *= _HLG_NITS / _WHITE_NITS * (light @ np.array([[0.2627], [0.6780], [0.0593]])) ** 0.2
        light = light @ matrix
        if transfer in (_PQ, _HLG):
            over = np.maximum(light.max(axis=1, keepdims=True) - _KNEE, 0)
            light *= (_KNEE + (1 - _KNEE) * over / (over + 1 - _KNEE)) / (_KNEE + over)
        part[:] = encoded[np.rint(light.clip(0, 1) * (_LEVELS - 1)).astype(np.uint16)]
    return Image.fromarray(pixels.reshape(image.height, image.width, -1))


def _to_cones(chromaticities: tuple[tuple[float, float], ...]) -> np.ndarray:
    """The matrix from linear RGB to Bradford's cone responses, scaled so that any white gives ones."""
    cones = _BRADFORD @ np.array([(x, y, 1 - x - y) for x, y in chromaticities]).T
    primaries, white = cones[:, :3], cones[:, 3]
    return primaries * np.linalg.solve(primaries, white) / white[:, None]


def _linear(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Light, with white at 1. For HLG it is the scene's light, with its peak at 1. The HDR curves are BT.2100's."""
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        share = (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        return share * _PQ_NITS / _WHITE_NITS
    if transfer == _HLG:
        return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    if transfer in _GAMMAS:
        return signal ** _GAMMAS[transfer]
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
