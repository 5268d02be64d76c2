"""Masks, and the references of edits."""

import pytest
from PIL import Image, PngImagePlugin

import nbkit
from tests.support.pictures import assert_shows, encoded, halves, oriented, read, write, zipped

A, B, C = (encoded(halves(mark)) for mark in range(3))


def left_half(mode="L", on=255, off=0, size=(96, 64)):
    mask = Image.new(mode, size, off)
    mask.paste(Image.new(mode, (size[0] // 2, size[1]), on))
    return mask


MASK = encoded(left_half())


def assert_masks_the_right_half(example):
    assert (example.mask.mode, example.mask.size) == ("L", (96, 64))
    assert [example.mask.getpixel((x, 32)) for x in (10, 85)] == [255, 0]


@pytest.mark.parametrize("pack", [write, zipped])
def test_references_are_paired_by_name_and_those_without_a_partner_are_reported(tmp_path, pack):
    data = write(tmp_path / "after", {"10_x/a.png": A, "10_x/b.png": B, "10_x/c.png": C})
    before = {"A.JPG": encoded(halves(7), "JPEG"), "b.webp": encoded(halves().resize((64, 64)), "WEBP"), "d.png": A}
    dataset = read(data, references=pack(tmp_path / "before.zip", before))
    assert [(each.name, each.references[0].name) for each in dataset.examples] == [
        ("10_x/a.png", "A.JPG"),
        ("10_x/b.png", "b.webp"),
    ]
    assert_shows(dataset.examples[0].references[0].image)
    assert "Skipped 10_x/c.png: there is no reference of that name" in str(dataset)
    assert "references without an image: d.png." in str(dataset)
    assert "cropped to fit: 10_x/b.png (its reference is 64 x 64, and it is 96 x 64)." in str(dataset)


def test_namesakes_in_subfolders_never_get_each_others_reference(tmp_path):
    data = write(tmp_path / "after", {"cat/1.png": A, "dog/1.png": B})
    dataset = read(data, references=write(tmp_path / "before", {"dog/1.png": C}))
    assert [example.name for example in dataset.examples] == ["dog/1.png"]


def test_references_that_fit_no_image_are_refused(tmp_path):
    data = write(tmp_path / "after", {"a.png": A})
    with pytest.raises(nbkit.Error, match=r"named as one in data, such as a.png. It holds b_before.png"):
        read(data, references=write(tmp_path / "before", {"b_before.png": B}))
    with pytest.raises(nbkit.Error, match="holds only the images of data"):
        read(data, references=data)
    with pytest.raises(nbkit.Error, match="no folder or zip"):
        read(data, references=tmp_path / "absent")


@pytest.mark.parametrize(
    ("name", "content", "masks"),
    [
        ("set/a-masklabel.png", MASK, None),
        ("set/A-MaskLabel.PNG", encoded(left_half("1")), None),
        ("set/Masks/a.png", MASK, None),
        ("set/a_mask.png", MASK, None),
        ("set/a.jpg.mask.png", MASK, None),
        ("set/cut/a.png", encoded(left_half(size=(48, 32))), "set/cut"),
        ("masks/a_mask.png", encoded(left_half("RGB", "red", "black")), "masks"),
        ("masks/a.jpg.png", encoded(left_half("RGBA", "white", (255, 255, 255, 0))), "masks"),
        ("masks/a.png", encoded(left_half("I;16", 65535)), "masks"),
        ("masks/a.png", encoded(left_half().rotate(180), exif=oriented(3)), "masks"),
    ],
    ids=["label", "one bit", "folder", "ending", "second suffix", "inside", "red", "transparent", "16 bits", "turned"],
)
def test_a_mask_is_read_and_is_no_photo(tmp_path, name, content, masks):
    write(tmp_path, {"set/a.jpg": encoded(halves(), "JPEG"), name: content})
    (example,) = read(tmp_path / "set", masks=masks and tmp_path / masks, resolution=64).examples
    assert_masks_the_right_half(example)
    assert not example.warnings
    assert read(tmp_path / "set", masks="none").examples[0].mask is None


def test_transparency_is_a_mask_on_request(tmp_path):
    (cut_out := halves()).putalpha(left_half())
    data = write(tmp_path, {"a.png": encoded(cut_out), "b.png": B})
    assert read(data).examples[0].mask is None
    dataset = read(data, masks="alpha")
    assert_masks_the_right_half(dataset.examples[0])
    assert dataset.examples[1].mask is None
    assert "without transparency, and so learned whole: b.png." in str(dataset)


def test_doubtful_masks_are_reported(tmp_path):
    masks = {"a-masklabel.png": encoded(left_half(on=1)), "b-masklabel.png": b"", "gone-masklabel.png": MASK}
    report = str(read(write(tmp_path, {"a.png": A, "b.png": B, "c.png": C} | masks)))
    assert "2 images, 1 with a mask." in report
    assert "a.png (it has no white)" in report
    assert "Skipped b.png: its mask, b-masklabel.png, cannot be used" in report
    assert "without a mask, and so learned whole: c.png." in report
    assert "masks without an image: gone-masklabel.png." in report


@pytest.mark.parametrize("name", ["_controls/a.depth.png", "a-condlabel.png", "a_mask.jpg", "control_images/a.jpg"])
def test_a_control_image_is_named_and_not_learned(tmp_path, name):
    dataset = read(zipped(tmp_path / "set.zip", {"a.png": A, name: B}))
    assert [example.name for example in dataset.examples] == ["a.png"]
    assert f"control images: {name}." in str(dataset)


@pytest.mark.parametrize(
    ("photo", "mask"), [("{}/1", "{}/masks/1"), ("{}/images/1", "{}/masks/1"), ("images/{}/1", "masks/{}/1_mask")]
)
def test_namesakes_get_their_own_masks_from_a_folder_in_the_data(tmp_path, photo, mask):
    files = {photo.format("cat"): A, mask.format("cat"): MASK, photo.format("dog"): B}
    files[mask.format("dog")] = encoded(left_half(on=0, off=255))
    cat, dog = read(zipped(tmp_path / "set.zip", {f"{name}.png": each for name, each in files.items()})).examples
    assert [each.mask.getpixel((10, 32)) for each in (cat, dog)] == [255, 0]


def test_a_mask_without_white_is_not_used_unless_it_is_asked_for(tmp_path):
    dataset = read(write(tmp_path, {"a.png": A, "masks/a.png": encoded(left_half(on=1))}))
    assert dataset.examples[0].mask is None and "control images: masks/a.png." in str(dataset)


def test_a_tables_mask_column_names_masks(tmp_path):
    files = {"a.png": A, "cut.png": MASK, "metadata.csv": "image,text,mask_path\na.png,a toy,cut.png"}
    (example,) = read(write(tmp_path, files)).examples
    assert_masks_the_right_half(example)


def test_photos_of_masks_are_photos(tmp_path):
    assert len(read(write(tmp_path, {"hats/a.png": A, "masks/venetian.png": B})).examples) == 2


def test_a_changed_mask_or_reference_changes_the_digests(tmp_path):
    data, seen = write(tmp_path / "set", {"a.png": A}), []
    for content in (B, C):
        other = write(tmp_path / "other", {"a.png": content})
        seen += [read(data, **{setting: other}).digests()["a.png"] for setting in ("masks", "references")]
    assert len({*seen, read(data).digests()["a.png"]}) == 5


def test_a_png_with_megabytes_of_text_is_read(tmp_path):
    (text := PngImagePlugin.PngInfo()).add_text("workflow", '{"node": 1}, ' * 400_000, zip=True)
    (example,) = read(write(tmp_path, {"a.png": encoded(halves(), pnginfo=text)})).examples
    assert_shows(example.image)


@pytest.mark.parametrize("name", ["A-depth.png", "a_canny.png", "a_control.png"])
def test_an_image_named_as_anothers_mask_is_no_photo_unless_it_has_a_caption(tmp_path, name):
    dataset = read(write(tmp_path, {"a.jpg": encoded(halves(), "JPEG"), name: MASK, "gas_mask.png": B}))
    assert [example.name for example in dataset.examples] == ["a.jpg", "gas_mask.png"]
    assert f"control images: {name}." in str(dataset)
    assert len(read(write(tmp_path, {name.replace(".png", ".txt"): "a girl in a mask"})).examples) == 3


def test_a_copy_of_a_mask_is_no_photo(tmp_path):
    dataset = read(write(tmp_path, {"a.png": A, "a-masklabel.png": MASK, "a-masklabel (2).png": MASK}))
    assert len(dataset.examples) == 1 and "masks without an image: a-masklabel (2).png." in str(dataset)


@pytest.mark.parametrize("pack", [write, zipped])
@pytest.mark.parametrize(("mask", "reference"), [("-masklabel", "-condlabel"), ("_mask", "_control")])
def test_masks_and_references_beside_their_images_are_told_apart(tmp_path, pack, mask, reference):
    data = pack(tmp_path / "set.zip", {"a.png": A, f"a{mask}.png": MASK, f"a{reference}.png": B})
    dataset = read(data, masks=data, references=data, prompt="a toy", resolution=64)
    assert_masks_the_right_half(dataset.examples[0])
    assert dataset.examples[0].references[0].name == f"a{reference}.png"
    assert dataset.summary()[0] == "1 image, 1 with a reference, 1 with a mask."
    assert "WARNING" not in str(dataset) and "Not learned" not in str(dataset)


def test_the_words_alpha_and_none_are_not_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"alpha/a.png": A, "none/b.png": B}))
    assert [len(read(".", masks=word).examples) for word in ("alpha", "none")] == [2, 2]
