import base64
import io
import re
import shutil

import ipywidgets
import pytest
from PIL import Image

import nbkit
from nbkit.data.captions import with_word, with_word_replaced
from nbkit.notebook.preview import Preview
from tests.support.checks import snapshot
from tests.support.pictures import encoded, write
from tests.support.widgets import click, fill_in, html_of, inputs_of, text_of, widgets_in


def preview_of(photos, **settings):
    config = nbkit.Config(model="a/b", data=photos, output=photos.parent / "run", prompt="a toy", **settings)
    return Preview(nbkit.read_data(config), config), config


def captions_in(preview):
    return [widget for widget in widgets_in(preview) if isinstance(widget, ipywidgets.Textarea)]


def test_each_image_shows_as_it_will_be_cropped_with_its_bucket_and_warnings(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    image = Image.new("RGB", (1500, 500), "red")
    image.paste("blue", (480, 0, 1020, 500))
    image.save(photos / "wide.png")
    preview, _ = preview_of(photos, crop="center")
    shown = Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', html_of(preview))[1])))
    assert shown.width == shown.height and shown.getextrema()[0][1] < 30
    assert "1500 x 500 → 512 x 512" in text_of(preview) and "heavily cropped: loses 67%" in text_of(preview)
    assert re.search(r"1500 x 500 → [7-9]\d\d x [23]\d\d", text_of(preview_of(photos)[0]))


def test_an_edited_caption_is_what_training_reads(photos):
    for data in (photos.with_name(shutil.make_archive(photos, "zip", photos).rpartition("/")[2]), photos):
        preview, config = preview_of(data)
        first, _, third, *_ = captions_in(preview)
        assert (first.value, third.value, third.placeholder) == ("sks, toy, red, on a table", "", "a toy")
        first.value, third.value = "", "a <b>new</b>\ncaption"
        captions = [example.caption for example in nbkit.read_data(config).examples]
        assert captions[:3] == ["a toy", "sks, toy, in the grass", "a <b>new</b> caption"]
        shutil.rmtree(config.output, ignore_errors=True)


def test_it_pages_through_a_large_set_and_turning_a_page_writes_nothing(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for number in range(30):
        Image.new("RGB", (512 if number != 20 else 64,) * 2, (number * 8, 0, 0)).save(photos / f"{number:02}.png")
    (photos / "00.txt").write_text("the first")
    preview, _ = preview_of(photos)
    click(preview, "Next")
    assert "13 to 24 of 30" in text_of(preview) and html_of(preview).count("<img") == 12
    captions_in(preview)[0].value = "typed"
    click(preview, "Next")
    assert html_of(preview).count("<img") == 6
    click(preview, "Previous")
    assert captions_in(preview)[0].value == "typed"
    assert (tmp_path / "run/captions.jsonl").read_text().count("\n") == 1
    assert [path.name for path in photos.glob("*.txt")] == ["00.txt"]
    fill_in(preview, **{"Only those with warnings": True})
    assert "1 to 1 of 1" in text_of(preview) and "too small: 64 x 64" in text_of(preview)


def test_a_saved_caption_leaves_the_photos_warnings(photos):
    preview, _ = preview_of(photos)
    captions_in(preview)[0].value = "typed"
    assert re.search(r"too small: 80 x 80\s+Caption saved", text_of(preview))


@pytest.mark.parametrize("in_a_zip", [False, True])
def test_one_of_two_duplicates_is_dropped_and_brought_back_and_the_users_files_stay(photos, in_a_zip):
    shutil.copy(photos / "0.png", photos / "0-copy.png")
    data = photos.with_name(shutil.make_archive(photos, "zip", photos).rpartition("/")[2]) if in_a_zip else photos
    preview, config = preview_of(data, resolution=32)
    before = snapshot(photos.parent)
    click(preview._cards[0].widget, "Drop")
    dataset = nbkit.read_data(config)
    assert [example.name for example in dataset.examples] == [f"{number}.png" for number in range(5)]
    assert "Dropped from this run: 0-copy.png" in text_of(preview) and "duplicate" not in text_of(preview)
    assert before.items() <= snapshot(photos.parent).items()
    assert len(nbkit.read_data(config.replace(output=photos.parent / "other")).examples) == 6
    click(preview, "Bring back")
    assert len(nbkit.read_data(config).examples) == 6


def test_a_run_without_a_photo_left_says_so(photos):
    preview, config = preview_of(photos)
    while "Drop" in inputs_of(preview):
        click(preview, "Drop")
    with pytest.raises(nbkit.Error, match="Every photo has been dropped"):
        nbkit.Trainer(config)


def test_a_word_is_added_replaced_and_removed_in_all_captions_and_that_can_be_undone(photos):
    def after(button, **words):
        fill_in(preview, **words)
        click(preview, button)
        return [example.caption for example in nbkit.read_data(config).examples][1:3]

    preview, config = preview_of(photos)
    assert after("Add to all", Word="sks") == ["sks, toy, in the grass", "sks, a toy"]
    assert "3 of 5 captions changed" in text_of(preview)
    assert after("Undo") == ["sks, toy, in the grass", "a toy"]
    assert after("Replace in all", Word="toy", Replacement=r"\1 duck") == [r"sks, \1 duck, in the grass", r"a \1 duck"]
    assert after("Remove from all", Word="SKS") == [r"\1 duck, in the grass", r"a \1 duck"]
    assert after("Remove from all", Word=" ")[0] == r"\1 duck, in the grass" and "Type a Word" in text_of(preview)
    assert (photos / "1.txt").read_text() == "sks, toy, in the grass"


def test_only_whole_words_change():
    assert with_word_replaced("a cat, catalog, écat, cat", "cat", "") == "a, catalog, écat"
    assert with_word_replaced("一只猫的照片", "猫", "狗") == "一只狗的照片"
    assert (with_word("catalog", "cat"), with_word("", "cat")) == ("cat, catalog", "cat")


def test_several_references_are_all_shown(tmp_path):
    colours = {"a_start.png": (255, 0, 0), "a_start2.png": (0, 0, 255), "a_end.png": (0, 0, 0)}
    files = {name: encoded(Image.new("RGB", (64, 64), colour)) for name, colour in colours.items()}
    preview, _ = preview_of(write(tmp_path / "set", files))
    shown = Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', html_of(preview))[1])))
    for left, colour in zip((64, 192, 390), colours.values(), strict=True):
        assert shown.getpixel((left, 64)) == pytest.approx(colour, abs=4)


def test_a_pair_shows_side_by_side_and_is_checkered_outside_its_mask(tmp_path):
    (mask := Image.new("L", (64, 64))).paste(255, (0, 0, 64, 32))
    pictures = {"photos/a-masklabel.png": mask, "photos/a.png": Image.new("RGB", (64, 64), "red")}
    pictures["before/a.png"] = Image.new("RGB", (64, 64), "blue")
    write(tmp_path, {name: encoded(picture) for name, picture in pictures.items()})
    preview, _ = preview_of(tmp_path / "photos", references=tmp_path / "before")
    shown = Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', html_of(preview))[1])))
    for place, colour in {(128, 200): (0, 0, 255), (390, 50): (255, 0, 0)}.items():
        assert shown.getpixel(place) == pytest.approx(colour, abs=4)
    darkest, brightest = shown.crop((300, 160, 500, 240)).getextrema()[1]
    assert 40 < darkest < brightest - 30
