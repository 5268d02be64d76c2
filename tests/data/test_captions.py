import os

import pytest

import nbkit
from nbkit.data.captions import keep_captions
from tests.support.pictures import encoded, halves, write, zipped

PNG = [encoded(halves(mark)) for mark in range(3)]


@pytest.fixture
def captioned(tmp_path, monkeypatch):
    """Every caption, after a model that says the same of each picture has written the missing ones."""

    class Captioner:
        def __init__(self, name, folder):
            pass

        def describe(self, example):
            return "described"

    monkeypatch.setattr("nbkit.captioning._Captioner", Captioner)
    monkeypatch.setattr("nbkit.captioning.transformers_folder", lambda name: tmp_path)

    def captioned(data, **settings):
        config = nbkit.Config(model="unused", data=data, output=tmp_path / "run", **settings)
        return [example.caption for example in nbkit.write_captions(config).examples]

    return captioned


@pytest.mark.parametrize(
    ("others", "settings", "written"),
    [
        (["a dog on the grass"], {}, "described"),
        (["sks, a dog"], {}, "sks, described"),
        (["a photo of sks dog", "a photo of sks dog"], {}, "sks dog, described"),
        (["sks, a dog", "a dog, sks"], {}, "described"),
        (["sks, a dog"], {"trigger": "ohwx"}, "ohwx, described"),
    ],
)
def test_the_trigger_is_never_another_images_whole_description(captioned, tmp_path, others, settings, written):
    files = {f"{number}.png": PNG[number] for number in range(len(others) + 1)}
    files |= {f"{number}.txt": text for number, text in enumerate(others)}
    assert captioned(write(tmp_path / "set", files), **settings) == [*others, written]


def test_each_repeat_folder_has_its_own_trigger(captioned, tmp_path):
    folder = write(tmp_path / "set", {"2_sks cat/a.png": PNG[0], "3_ohwx dog/a.png": PNG[1]})
    assert captioned(folder) == ["sks cat, described", "ohwx dog, described"]


def test_a_generated_caption_yields_to_the_images_own_and_a_typed_one_does_not(captioned, tmp_path):
    files = {"a.png": PNG[0], "a.txt": "mine", "copy of a.png": PNG[0], "b.png": PNG[1]}
    archive = zipped(tmp_path / "set.zip", files)
    assert captioned(archive, trigger="sks") == ["mine", "sks, described", "sks, described"]
    assert captioned(zipped(archive, files | {"b.txt": "added"}))[:2] == ["mine", "added"]
    config = nbkit.Config(model="unused", data=archive, output=tmp_path / "run")
    keep_captions(config, [(nbkit.read_data(config).examples[1], "typed")], overwrite=True)
    assert captioned(archive)[:2] == ["mine", "typed"]


def test_a_read_only_folders_captions_are_kept_with_the_run(captioned, tmp_path, monkeypatch):
    folder, access = write(tmp_path / "set", {"a.png": PNG[0]}), os.access
    # Permissions do not bind root.
    monkeypatch.setattr(os, "access", lambda path, mode, **options: path != folder and access(path, mode, **options))
    assert captioned(folder) == ["described"]
    assert list(folder.iterdir()) == [folder / "a.png"]
