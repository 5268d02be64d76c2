"""Near-duplicates, a photo that does not belong, and a background that most photos share."""

import time

import pytest
from PIL import Image, ImageEnhance, ImageOps

import nbkit
from nbkit.data.vision_models import EMBEDDING_MODEL
from nbkit.notebook.preview import Preview
from tests.support.hub import Fault
from tests.support.pictures import encoded, read, write
from tests.support.vision import ORANGE, PLACES, scene, tiny_dino, toy
from tests.support.widgets import click, html_of, text_of


@pytest.fixture(autouse=True)
def nothing_studied(hub, monkeypatch):
    monkeypatch.setattr("nbkit.data.strays._embeddings", {})
    yield
    hub.reset()


@pytest.fixture
def folder_of(tmp_path):
    def folder_of(pictures, name="photos"):
        named = pictures if isinstance(pictures, dict) else dict(enumerate(pictures))
        return write(tmp_path / name, {f"{key}.png": encoded(picture) for key, picture in named.items()})

    return folder_of


def findings(data, **settings):
    notes = read(data, resolution=32, prompt="a toy", **settings).notes
    return [note for note in notes if note.startswith("WARNING")]


def test_each_kind_of_copy_is_named_with_its_original_among_many_photos_and_stays(folder_of):
    copies = {
        "resized": scene(0).resize((120, 80)),
        "mirrored": ImageOps.mirror(scene(1)),
        "darkened": ImageEnhance.Brightness(scene(2)).enhance(0.8),
        "trimmed": scene(3).crop((12, 8, 288, 192)),
    }
    others = {number: scene(number).resize((48, 32)) for number in range(4, 150)}
    data = read(folder_of({number: scene(number) for number in range(4)} | others | copies), resolution=32)
    assert len(data.examples) == 154
    assert {example.name: example.warnings for example in data.examples if example.warnings} == {
        f"{name}.png": (f"near-duplicate: nearly the same as {number}.png",) for number, name in enumerate(copies)
    }
    assert "Drop one of each pair" in data.notes[0]


def test_blank_pictures_and_the_demos_are_no_copies(folder_of, hub):
    assert findings(folder_of([Image.new("RGB", (64, 64), (level,) * 3) for level in (0, 100, 200)])) == []
    assert findings("demo") == [] and not hub.requests


@pytest.mark.parametrize("walls", [[None] * 6, PLACES])
def test_a_floor_that_most_photos_share_is_the_only_finding(folder_of, walls):
    pictures = [toy(number, ORANGE, wall) for number, wall in enumerate(walls)]
    data = folder_of([*pictures, toy(6, PLACES[0]), toy(7, PLACES[1])])
    (finding,) = findings(data)
    assert "6 of 8 photos have the same orange background" in finding and 'set masks to "auto"' in finding
    assert findings(data, goal="style") == []
    masks = folder_of([Image.new("L", (128, 96), 255)] * 8, "masks")
    assert findings(data, masks=masks) == []


def test_a_transparent_background_is_not_called_white(folder_of):
    pictures = [toy(number, ORANGE).convert("RGBA") for number in range(4)]
    cut_out = [ImageOps.expand(each.crop((32, 16, 96, 80)), 16, (0, 0, 0, 0)) for each in pictures]
    (finding,) = findings(folder_of(cut_out))
    assert "transparent background. Qwen-Image 2.1 learns it" in finding and 'masks to "alpha"' in finding


def test_a_background_counts_within_its_own_source(folder_of):
    varied, orange = folder_of(map(toy, range(6))), folder_of([toy(number, ORANGE) for number in range(4)], "orange")
    (finding,) = findings([varied, orange])
    assert "4 of 4 photos" in finding and "orange/3.png" in finding and "photos/" not in finding


@pytest.fixture
def with_a_stray(folder_of):
    return folder_of(dict(enumerate(map(toy, range(5)))) | {"<b>red": toy(5, colour=(220, 40, 40))})


def test_a_stray_is_pointed_out_in_the_preview_until_it_is_dropped(hub, with_a_stray, folder_of, tmp_path):
    hub.folders[EMBEDDING_MODEL] = tiny_dino(tmp_path / "dino")
    config = nbkit.Config(model="a/b", data=with_a_stray, output=tmp_path / "run", prompt="a toy", resolution=32)
    preview = Preview(data := nbkit.read_data(config), config)
    assert [example.name for example in data.examples if example.warnings] == ["<b>red.png"]
    assert "may not belong, and would be mixed into the subject: <b>red.png" in text_of(preview)
    assert "<b>red" not in html_of(preview)
    click(preview._cards[5].widget, "Drop")
    assert "may not belong" not in text_of(preview)
    # As a concept of its own, it belongs.
    apart = folder_of([toy(5, colour=(220, 40, 40))], "red")
    assert findings([folder_of(map(toy, range(5)), "blue"), apart]) == []


def test_without_the_model_the_hub_is_asked_once_and_for_the_demo_model_never(hub, with_a_stray):
    hub.faults.append(Fault("dinov2", times=100, status=503))
    assert findings(with_a_stray, model="demo") == [] and not hub.requests
    started = time.monotonic()
    assert findings(with_a_stray) == []
    assert len(hub.requests) == 1 and time.monotonic() - started < 5
