import base64
import io
import re
import shutil

import ipywidgets
from PIL import Image

import nbkit
from nbkit.ui.preview import Preview
from tests.support.widgets import click, fill_in, html_of, text_of, widgets_in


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
    assert sorted(path.name for path in photos.glob("*.txt")) == ["00.txt", "12.txt"]
    fill_in(preview, **{"Only those with warnings": True})
    assert "1 to 1 of 1" in text_of(preview) and "too small: 64 x 64" in text_of(preview)
