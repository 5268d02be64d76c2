"""A run folder, opened without a trainer."""

import json
import shutil

import pytest

import nbkit
from tests.support.checks import finished, snapshot


@pytest.fixture
def quick(configure):
    return lambda **settings: configure(**{"sample_steps": 1, "resolution": 16, "sample_every": 1, **settings})


def contents(path):
    if path.is_dir():
        return {item.name: contents(item) for item in path.iterdir()}
    if path.suffix != ".safetensors":
        return path.read_bytes()
    # safetensors writes the keys of its metadata in a random order.
    end = 8 + int.from_bytes((content := path.read_bytes())[:8], "little")
    return json.loads(content[8:end]), content[end:]


def test_a_moved_run_is_browsed_and_exported_without_its_images_or_model(quick, model_copy, photos, tmp_path):
    trainer = finished(quick(model=(model := model_copy("sd1")), steps=2))
    gallery, expected, kohya = trainer.gallery, contents(trainer.export(step=1)), contents(trainer.export("kohya"))
    for folder in (model, photos, tmp_path / "run/exports"):
        shutil.rmtree(folder)
    before = snapshot(folder := (tmp_path / "run").rename(tmp_path / "moved"))

    run = nbkit.Review(folder)
    assert repr(run) == f"The run in {folder} has reached step 2 of 2."
    assert (run.gallery.steps, run.gallery, run.gallery.suggested) == ([0, 1, 2], gallery, gallery.suggested)
    assert snapshot(folder) == before
    path = run.export(step=1)
    assert contents(path) == expected
    assert snapshot(folder) == before | {path.relative_to(folder): path.read_bytes()}
    assert contents(run.export("kohya"))[1] == kohya[1]  # the header has the folder's name


@pytest.mark.parametrize(
    "settings",
    [
        {"adapter": "dora", "placeholders": "sks", "train_text_encoder": True},
        pytest.param({"adapter": "none", "ema": True}, marks=pytest.mark.slow),
    ],
    ids=["adapter", "whole"],
)
def test_each_step_exports_as_the_trainer_does(quick, tmp_path, settings):
    trainer = finished(quick(steps=2, **settings))
    run = nbkit.Review(shutil.copytree(tmp_path / "run", tmp_path / "copy/run"))
    for format, step in [("diffusers", 1), ("diffusers", None), ("kohya", 1), ("kohya", 2)]:
        assert run.export(format, step=step).name == trainer.export(format, step=step).name
    assert contents(tmp_path / "copy/run/exports") == contents(tmp_path / "run/exports")


def test_a_gallery_after_the_last_checkpoint_is_there_and_the_trainer_is_not_disturbed(quick, tmp_path):
    trainer = nbkit.Trainer(quick(steps=3, sample_every=2))
    trainer.run(steps=1)
    trainer.step()
    trainer.validate()
    run = nbkit.Review(tmp_path / "run")
    assert (run.global_step, run.gallery.steps, run.gallery.suggested.step) == (2, [0, 2], 2)
    assert run.export().name == "run-step-000002.safetensors"
    trainer.run()
    assert nbkit.Review(tmp_path / "run").global_step == 3
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert nbkit.Review(tmp_path / "run").gallery.kept == [2, 3]


def test_a_run_that_went_back_shows_its_present_branch(quick, tmp_path):
    finished(config := quick(steps=2))
    nbkit.Trainer(config.replace(back_to_step=1))
    run = nbkit.Review(tmp_path / "run")
    assert (run.global_step, run.gallery.steps) == (1, [0, 1])
    with pytest.raises(nbkit.Error, match="no checkpoint of step 2"):
        run.export(step=2)


@pytest.mark.slow
def test_a_fine_tune_says_when_its_base_model_has_changed(quick, model, model_copy, tmp_path, capsys):
    finished(quick(model=(folder := model_copy("sd1")), adapter="none", steps=1, sample_every=0))
    capsys.readouterr()
    nbkit.Review(tmp_path / "run").export()
    assert "WARNING" not in capsys.readouterr().out
    shutil.rmtree(folder)
    shutil.copytree(model("sd1", 1), folder)
    nbkit.Review(tmp_path / "run").export()
    assert "have changed since this run was trained" in capsys.readouterr().out


def test_what_is_no_run_is_explained_and_left_alone(photos, tmp_path):
    before = snapshot(tmp_path)
    with pytest.raises(nbkit.Error, match="There is no run folder"):
        nbkit.Review(tmp_path / "absent")
    with pytest.raises(nbkit.Error, match="no whole checkpoint"):
        nbkit.Review(photos)
    assert snapshot(tmp_path) == before and not (tmp_path / "absent").exists()
