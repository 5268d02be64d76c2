"""Several concepts, their class images, and several resolutions in one run."""

import json
import shutil
from collections import Counter

import pytest
from safetensors import safe_open

import nbkit
from tests.support.checks import DENOISERS, calls_to, difference, finished, same_bits, snapshot, stock_pipeline
from tests.support.pictures import encoded, halves, read, write, zipped

A, B, C, D = (encoded(halves(mark)) for mark in range(4))
PROJECT = {"img/2_sks toy/a.png": A, "reg/1_toy/r.png": B, "reg/1_toy/s.png": C, "reg/1_toy/s.txt": "a green toy"}
PROJECT |= {"model/sample/last_e000001.png": D}


def captions_trained_on(config, candidates, steps):
    """Recognised by the embeddings that reach the denoiser."""
    pipeline, trainer = stock_pipeline(config.model), nbkit.Trainer(config.replace(preservation=0))
    known = {text: pipeline.encode_prompt(text, "cpu", 1, False)[0].detach()[0] for text in candidates}
    with calls_to(*DENOISERS) as calls:
        for _ in range(steps):
            trainer.step()
    rows = [row for call in calls for row in call.encoder_hidden_states]
    return Counter(next((text for text in known if difference(row, known[text]).max() < 1e-5), None) for row in rows)


@pytest.fixture
def two(tmp_path):
    toys = write(tmp_path / "toys", {"a.png": A, "a.txt": "red"})
    dogs = write(tmp_path / "dogs", {"b.png": B, "b.txt": "[trigger] running", "c.png": C})
    concepts = [
        {"data": toys, "trigger": "sks toy", "add_trigger": True, "repeats": 4},
        {"data": dogs, "prompt": "a photo of zwx dog"},
    ]
    return {"data": [toys, dogs], "concepts": concepts, "prompt": None}


def test_each_concept_has_its_own_repeats_trigger_and_prompt(configure, two):
    expected = {"sks toy, red": 4, "zwx dog running": 2, "a photo of zwx dog": 2}
    assert captions_trained_on(configure(**two, repeats=2, steps=8), expected, steps=8) == expected


@pytest.mark.slow
def test_each_concept_has_its_own_caption_dropout(configure, two):
    two["concepts"][1]["caption_dropout"] = 1
    expected = {"sks toy, red": 4, "": 2}
    assert captions_trained_on(configure(**two), expected, steps=6) == expected


@pytest.mark.slow
def test_the_gallery_and_the_export_name_every_concept_and_no_path(configure, two, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"private-class/r.png": D, "private-class/r.txt": "a dog", "alpha/x.txt": "", "none/x.txt": ""})
    two["data"][1] = two["concepts"][1]["data"] = "dogs"
    two["concepts"][1] |= {"class_data": "private-class", "masks": "alpha"}
    trainer = finished(configure(**two, steps=1, masks="none", sample_steps=1, sample_prompts=()))
    assert [sample.prompt for sample in trainer.validate()] == [
        "sks toy, red",
        "a photo of zwx dog",
        "a photo of sks toy on a beach",
        "an oil painting of zwx dog in the snow",
        "a photo of toy in a park",
    ]
    assert trainer.draw("[trigger] asleep")[0].prompt == "sks toy asleep"
    assert b'"sks toy, zwx dog"' in trainer.export("kohya").read_bytes()
    with safe_open(trainer.export(), "pt") as file:
        shared = json.loads(file.metadata()["nbkit"])["settings"]
    assert (shared["masks"], shared["concepts"][1]["masks"]) == ("none", "alpha")
    for path in [trainer.export(), trainer.export("kohya"), *(tmp_path / "run/samples").iterdir()]:
        assert str(tmp_path).encode() not in path.read_bytes() and b"private" not in path.read_bytes()

    monkeypatch.chdir("/")
    stored = nbkit.Review(tmp_path / "run").config
    assert (stored.masks, stored.concepts[1].masks) == ("none", "alpha")
    capsys.readouterr()
    assert nbkit.Trainer(stored).finished
    assert "Since step" not in (said := capsys.readouterr().out) and "not the images" not in said


@pytest.mark.parametrize("pack", [write, zipped])
def test_a_kohya_project_is_read_as_photos_and_class_images(tmp_path, pack):
    dataset = read(project := pack(tmp_path / "project.zip", PROJECT))
    assert [(each.name, each.caption, each.repeats) for each in dataset.examples] == [
        ("img/2_sks toy/a.png", "sks toy", 2)
    ]
    assert [each.caption for each in dataset.class_examples] == ["toy", "a green toy"]
    told = read(project, class_prompt="a plush", trigger="sks", add_trigger=True)
    assert [each.caption for each in told.class_examples] == ["a plush", "a green toy"]


def test_folders_that_only_sound_like_a_projects_are_photos(tmp_path):
    assert len(read(write(tmp_path, {"reg/a.png": A, "models/b.png": B, "c.png": C})).examples) == 3


@pytest.mark.parametrize("named", [False, True])
def test_class_images_that_are_there_are_trained_on_and_none_is_generated(configure, tmp_path, named):
    before = snapshot(project := write(tmp_path / "project", PROJECT))
    concepts = [{"data": project, "class_data": project / "reg"}] if named else []
    expected = {"sks toy": 2, "toy": 1, "a green toy": 1}
    assert captions_trained_on(configure(data=project, concepts=concepts, prompt=None), expected, steps=2) == expected
    assert snapshot(project) == before and not (tmp_path / "run/class-images").exists()


def test_each_concept_samples_its_own_class_and_an_own_caption_outranks_the_prompt(configure, two, tmp_path, capsys):
    mine = write(tmp_path / "class", {"mine.png": D, "mine.txt": "a green dog"})
    two["concepts"][0] |= {"class_prompt": "a toy", "class_images": 1}
    two["concepts"][1] |= {"class_prompt": "a dog", "class_images": 2, "class_data": mine}
    expected = {"a toy": 1, "a dog": 1, "a green dog": 1}
    assert captions_trained_on(configure(**two, sample_steps=1), expected, steps=3) == expected | {None: 3}
    assert f"Generating 1 of 2 class images into {mine}. To use only the 1" in capsys.readouterr().out


def test_class_images_that_cannot_be_used_are_refused(configure, two, tmp_path):
    two["concepts"][0]["class_data"] = tmp_path / "class"
    with pytest.raises(nbkit.Error, match=r"no folder at .* set class_prompt"):
        nbkit.Trainer(configure(**two))
    write(tmp_path / "class", {"r.png": D})
    with pytest.raises(nbkit.Error, match=r"no caption for the class images r\.png"):
        nbkit.Trainer(configure(**two))
    two["concepts"][0]["class_prompt"] = "a toy"
    with pytest.raises(nbkit.Error, match="'a toy' and 'a dog' would share"):
        nbkit.Trainer(configure(**two, class_prompt="a dog", class_data=tmp_path / "class"))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_class_images_that_vanish_from_a_run_are_reported(configure, tmp_path, capsys):
    project = write(tmp_path / "project", PROJECT)
    drawn = configure(class_prompt="a toy", class_images=1, class_data=tmp_path / "class", sample_steps=1)
    for config, folder, words in [
        (drawn, tmp_path / "class", "1 of its 1 class images are missing"),
        (configure(data=project, output=tmp_path / "other"), project / "reg", "removed: class image reg/1_toy/r.png"),
    ]:
        nbkit.Trainer(config).run(steps=1)
        assert words not in capsys.readouterr().out
        shutil.rmtree(folder)
        nbkit.Trainer(config)
        assert words in capsys.readouterr().out


def test_an_epoch_shows_each_image_at_each_resolution(configure, tmp_path, capsys):
    config = configure(resolution=[32, 64], crop="center", steps=None, epochs=1, held_out=1, preservation=0)
    trainer = nbkit.Trainer(config)
    with calls_to(*DENOISERS) as calls:
        trainer.run()
    sides = Counter(call.sample.shape[-1] for call in calls)
    assert sides == {max(sides): 4, max(sides) // 2: 4}
    assert b"64x64" in trainer.export("kohya").read_bytes()
    nbkit.Trainer(config.replace(resolution=[64, 32]))
    assert "resolution was" not in capsys.readouterr().out
    nbkit.Trainer(config.replace(resolution=[48, 64]))
    assert "resolution was [32, 64] and is [48, 64]" in capsys.readouterr().out
    with pytest.raises(nbkit.Error, match=r"multiple of \d+ for this model. For 33, try 32"):
        nbkit.Trainer(config.replace(resolution=[33, 64]))


@pytest.mark.slow
def test_a_run_with_all_of_it_resumes_to_the_same_bits(configure, uninterrupted, two, tmp_path):
    write(tmp_path, {"toys/a.txt": "a {red|blue} toy ||| x, y, z\nanother, line", "2_dog/r.png": D})
    two["concepts"][0] |= {"wildcards": True, "caption_lines": "random", "tag_dropout": 0.3, "flip": True}
    two["concepts"][1] |= {"class_data": tmp_path / "2_dog"}
    settings = two | {"resolution": [32, 48], "shuffle_tags": True, "batch_size": 2, "steps": 4}
    nbkit.Trainer(configure(**settings)).run(steps=2)
    assert same_bits(finished(configure(**settings)).weights(), uninterrupted(**settings).weights())


@pytest.mark.slow
def test_masks_and_references_are_found_from_any_folder_and_stay_private(configure, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write(tmp_path, {"after/a.png": A, "private-before/a.png": B, "private-masks/a.png": C}))
    concepts = [{"data": "after", "masks": "private-masks"}]
    config = configure("klein", data="after", concepts=concepts, references="private-before", steps=1)
    trainer = finished(config)
    assert all(b"private" not in trainer.export(format).read_bytes() for format in ("diffusers", "kohya"))
    monkeypatch.chdir("/")
    capsys.readouterr()
    nbkit.Trainer(nbkit.Review(config.output).config)
    assert "1 with a reference, 1 with a mask" in (said := capsys.readouterr().out)
    assert "Since step" not in said and "not the images" not in said
