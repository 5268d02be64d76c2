"""A picture whose right reading is easy to check, and the ways in which people's files differ from it."""

import io
import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

import nbkit
import nbkit.data.images  # lets Pillow write HEIC

RED, BLUE, WHITE = (200, 40, 40), (40, 40, 200), (255, 255, 255)


def read(data, **settings):
    return nbkit.read_data(nbkit.Config(**{"model": "never/loaded", "data": data, "output": "unused", **settings}))


def halves(mark=0):
    """Red on the left and blue on the right, with a mark along the top that tells pictures apart."""
    pixels = np.full((64, 96, 3), RED, np.uint8)
    pixels[:, 48:] = BLUE
    pixels[:6, 36:60] = (mark * 9 % 256, 150, 0)
    return Image.fromarray(pixels)


def encoded(image, format="PNG", **options):
    image.save(content := io.BytesIO(), format, **options)
    return content.getvalue()


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def assert_shows(image, left=RED, right=BLUE, within=6):
    assert (image.mode, image.size) == ("RGB", (96, 64))
    assert image.getpixel((10, 32)) == pytest.approx(left, abs=within)
    assert image.getpixel((85, 32)) == pytest.approx(right, abs=within)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def zipped(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def swapped_profile():
    """sRGB with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")


def png_header(width, height):
    """Claims any size, in a hundred bytes."""
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return encoded(halves())[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + encoded(halves())[33:]
