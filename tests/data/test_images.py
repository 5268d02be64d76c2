from random import Random

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from nbkit.data.crops import crop_to
from tests.support.pictures import (
    BLUE,
    RED,
    WHITE,
    assert_shows,
    encoded,
    halves,
    oriented,
    png_header,
    read,
    swapped_profile,
    write,
    zipped,
)

GREYS = (60,) * 3, (200,) * 3


def cut_out(mark=0):
    image = halves(mark).convert("RGBA")
    image.paste((0, 255, 0, 0), (48, 0, 96, 64))
    return image


def greys(dtype, white):
    return Image.fromarray((np.repeat(np.array([[60, 200]] * 64), 48, axis=1) * (white / 255)).astype(dtype))


def messy():
    """By name: the file, its caption's file and bytes, and then the caption and colours that are right."""
    sideways = encoded(halves(1).rotate(90, expand=True), "JPEG", exif=oriented(6), quality=95)
    images = {
        "sideways.JPG": (sideways, "held upright", "utf-8"),
        "IMG_0001.HEIC": (encoded(halves(2), "HEIF", quality=95), "from a phone", "utf-8"),
        "print.jpg": (encoded(halves(3).convert("CMYK"), "JPEG", quality=95), "for print", "utf-8"),
        "palette.png": (encoded(halves(4).quantize(8)), "it\u2019s a toy", "cp1252"),
        "web.webp": (encoded(halves(5), "WEBP", lossless=True), "café, 玩具", "utf-8-sig"),
        "notepad.png": (encoded(halves(6)), "saved as Unicode", "utf-16"),
        "tagged.png": (encoded(halves(7)), "toy, red, blue", "utf-8"),
        "no caption (1).png": (encoded(halves(8)), None, None),
        "day 2/web.png": (encoded(halves(9)), "same stem, other folder", "utf-8"),
        "really-a-png.jpg": (encoded(halves(10)), "wrong extension", "utf-8"),
        "cutout.png": (encoded(cut_out(11)), "hidden green must not show", "utf-8"),
        "scan.png": (encoded(greys(np.uint16, 65535)), "sixteen bits", "utf-8"),
    }
    files = {name: content for name, (content, _, _) in images.items()}
    for name, (_, caption, encoding) in images.items():
        if caption:
            suffix = ".caption" if name == "tagged.png" else ".txt"
            files[name.rpartition(".")[0] + suffix] = f"{caption}\r\n".encode(encoding)
    files |= {
        "half-uploaded.jpg": sideways[: len(sideways) // 2],
        "empty.png": b"",
        ".DS_Store": b"\0",
        "Thumbs.db": b"\xd0",
    }
    files |= {"__MACOSX/._print.jpg": b"\0", ".ipynb_checkpoints/print-checkpoint.jpg": sideways}
    return files, {name: caption for name, (_, caption, _) in images.items()}


@pytest.mark.parametrize("quantization", ["folder", "zip", "zip of the folder"])
def test_a_set_as_people_bring_it(tmp_path, quantization):
    files, captions = messy()
    top = "photos/" * (quantization == "zip of the folder")
    entries = {top + name: content for name, content in files.items()}
    data = read(
        write(tmp_path, files) if quantization == "folder" else zipped(tmp_path / "photos.zip", entries), resolution=64
    )
    assert {example.name: example.caption for example in data.examples} == captions
    for example in data.examples:
        assert_shows(example.image, *{"cutout.png": (RED, WHITE), "scan.png": GREYS}.get(example.name, ()))
    reasons = {skipped.name: skipped.reason for skipped in data.skipped}
    assert reasons.keys() == {"empty.png", "half-uploaded.jpg"}
    assert "empty" in reasons["empty.png"]
    assert "truncated" in reasons["half-uploaded.jpg"].lower()
    # All show the same two halves.
    copies, background, uncaptioned = data.notes
    assert "near-duplicates" in copies and "background" in background
    assert uncaptioned == (
        "WARNING: without a caption: no caption (1).png. Set prompt, or give each a .txt file of its name."
    )


def only_image(folder, content, name="photo.jpg"):
    (example,) = read(write(folder, {name: content})).examples
    assert example.size == example.image.size
    return example.image


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(tmp_path, format, orientation):
    # Pillow undoes each turn, and so the inverse of a turn makes the picture that a camera would store.
    stored = halves()
    stored.info["exif"] = oriented({6: 8, 8: 6}.get(orientation, orientation)).tobytes()
    stored = ImageOps.exif_transpose(stored)
    image = only_image(
        tmp_path,
        encoded(stored, format, exif=oriented(orientation).tobytes(), **{"quality": 95} if format != "TIFF" else {}),
    )
    assert_shows(image)
    assert image.getpixel((48, 1))[1] > 110
    assert not image.getexif()


def test_a_large_sideways_jpeg_has_its_full_size(tmp_path):
    content = encoded(halves().resize((1500, 1000)).rotate(90, expand=True), "JPEG", exif=oriented(6))
    assert only_image(tmp_path, content).size == (1500, 1000)


@pytest.mark.parametrize(
    ("content", "colours"),
    [
        (lambda: encoded(halves(), "JPEG", icc_profile=swapped_profile(), quality=95), (BLUE, RED)),
        (lambda: encoded(cut_out(), icc_profile=swapped_profile()), (BLUE, WHITE)),
        (lambda: encoded(halves().quantize(8), icc_profile=swapped_profile()), (BLUE, RED)),
        (lambda: encoded(halves(), icc_profile=b"damaged"), (RED, BLUE)),
        (lambda: encoded(halves().convert("CMYK"), "TIFF", icc_profile=swapped_profile()), (RED, BLUE)),
        (lambda: encoded(halves(), "JPEG", exif=b"Exif\0\0damaged", quality=95), (RED, BLUE)),
        (lambda: encoded(cut_out(), "GIF"), (RED, WHITE)),
        (lambda: encoded(cut_out(), "AVIF", quality=95), (RED, WHITE)),
        (lambda: encoded(halves(), transparency=BLUE), (RED, WHITE)),
        (lambda: encoded(Image.merge("LA", (greys(np.uint8, 255), cut_out().getchannel("A")))), (GREYS[0], WHITE)),
        (lambda: encoded(greys(np.uint16, 65535), transparency=200 * 257), (GREYS[0], WHITE)),
        (lambda: encoded(greys(">u2", 65535), "TIFF"), GREYS),
        (lambda: encoded(greys(np.int32, 65535), "TIFF"), GREYS),
        (lambda: encoded(greys(np.float32, 1), "TIFF"), GREYS),
        (lambda: encoded(halves().convert("LAB"), "TIFF"), (RED, BLUE)),
        (lambda: encoded(halves(), "GIF", save_all=True, append_images=[ImageOps.mirror(halves())]), (RED, BLUE)),
        (lambda: encoded(halves(), "BMP"), (RED, BLUE)),
    ],
)
def test_colours_come_out_as_a_viewer_shows_them(tmp_path, content, colours):
    assert_shows(only_image(tmp_path, content()), *colours)


def with_code_points(colour, format, primaries, transfer):
    image = Image.new("RGB", (96, 64), colour)
    if format == "HEIF":
        return encoded(image, format, quality=95, color_primaries=primaries, transfer_characteristics=transfer)
    if format == "AVIF":
        usual, told = (b"colrnclx" + bytes([0, one, 0, two]) for one, two in [(1, 13), (primaries, transfer)])
        return encoded(image, format, quality=95).replace(usual, told)
    (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([primaries, transfer, 0, 1]))
    return encoded(image, pnginfo=chunks)


@pytest.mark.parametrize("format", ["HEIF", "AVIF", "PNG"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "stored", "shown"),
    [
        (12, 13, (234, 51, 35), (255, 0, 0)),
        (12, 13, (180, 110, 70), (192, 106, 60)),
        (9, 13, (180, 110, 70), (212, 97, 60)),
        (11, 13, (128, 128, 128), (128, 128, 128)),
        (1, 8, (46, 46, 46), (118, 118, 118)),
        # BT.2408 puts an 18% grey card at 38% of either signal, and at 26 of white's 203 cd/m².
        (9, 16, (97, 97, 97), (101, 101, 101)),
        (9, 18, (97, 97, 97), (101, 101, 101)),
        (9, 16, (255, 255, 255), WHITE),
    ],
)
def test_wide_and_hdr_colours_become_srgb(tmp_path, format, primaries, transfer, stored, shown):
    within = 1 if format == "PNG" and shown != (255, 0, 0) else 8
    assert_shows(only_image(tmp_path, with_code_points(stored, format, primaries, transfer)), shown, shown, within)


def test_srgbs_code_points_change_nothing_and_others_leave_the_held_out_images_as_they_were(tmp_path):
    files = {f"{primaries}.png": with_code_points(RED, "PNG", primaries, 1) for primaries in (1, 12)}
    usual, wide = read(write(tmp_path, files)).examples
    assert usual.image.getpixel((0, 0)) == RED != wide.image.getpixel((0, 0))
    assert usual.picture_digest == wide.picture_digest


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize(("size", "within"), [((96, 64), 0), ((20, 200), 0), ((900, 7), 1), ((3, 500), 1)])
def test_a_crop_is_that_of_the_whole_image_scaled(size, within, flipped):
    image = Image.frombytes("RGB", size, Random(0).randbytes(3 * size[0] * size[1]))
    crop = crop_to(size, (64, 48), flipped, Random(1))
    whole = np.asarray(image.resize(crop.resized, Image.Resampling.LANCZOS), int)[:, :: -1 if flipped else 1]
    expected = whole[crop.top : crop.top + 48, crop.left : crop.left + 64]
    assert np.abs(np.asarray(crop.apply(image)) - expected).mean() <= within / 2


def test_a_strip_is_cut_before_it_is_enlarged():
    """Enlarged whole, it would take 4 TB."""
    strip = halves().crop((0, 32, 96, 33)).resize((10**6, 1))
    assert crop_to(strip.size, (1024, 1024), False, Random(1)).apply(strip).getcolors() == [(2**20, RED)]


@pytest.mark.parametrize("name", ["download", "photo.jpg_large", "photo.dat"])
def test_an_image_without_an_images_extension_is_found(tmp_path, name):
    write(tmp_path, {"clip.mov": b"\0\0\0\x14ftypqt  ", "edits.aae": "<plist/>"})
    assert_shows(only_image(tmp_path, encoded(halves()), name))
    assert not read(tmp_path).skipped


def test_an_image_past_the_limit_is_refused_by_its_header_and_a_phones_is_not(photos):
    data = read(write(photos, {"bomb.png": png_header(60_000, 60_000), "phone.png": png_header(16_320, 12_240)}))
    reasons = {skipped.name: skipped.reason for skipped in data.skipped}
    assert "60000 x 60000 pixels, and the limit is 250 million" in reasons["bomb.png"]
    assert "limit" not in reasons["phone.png"]
    assert Image.MAX_IMAGE_PIXELS
