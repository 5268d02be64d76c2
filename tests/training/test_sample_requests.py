"""kohya's options in sample prompts, and the galleries of edits."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import nbkit
from nbkit.training.sample_requests import split_options
from tests.support.checks import difference, finished, regenerate, stock_pipeline, stock_pipeline_with_export
from tests.support.pictures import encoded, write


def test_kohyas_options_are_followed(configure, model):
    prompts = ["a toy --w 50 --h 24 --d 7 --s 2 --l 3.5 --n blurry, low-res --ss k_euler", "a toy --ar 3:2"]
    trainer = nbkit.Trainer(configure(sample_prompts=prompts, samples_per_prompt=2))
    first, second, plain, _ = trainer.validate()
    assert (first.prompt, first.image.size, first.seed, second.seed) == ("a toy", (48, 24), 7, 8)
    assert (first.sample_steps, first.sample_guidance, first.sampler) == (2, 3.5, "euler")
    assert (plain.prompt, plain.seed, plain.sample_steps, plain.negative_prompt) == (prompts[1], 2, 3, None)
    (tried,) = trainer.draw("a toy --W 48 --h 24 --d 7 --s 2 --l 3.5 --n blurry, low-res", sampler="")
    pipeline, size = stock_pipeline(model("sd1")), {"width": 48, "height": 24}
    generator = torch.Generator().manual_seed(7)
    options = {"negative_prompt": "blurry, low-res", "num_inference_steps": 2, "guidance_scale": 3.5}
    assert difference(pipeline("a toy", generator=generator, **size, **options).images[0], tried.image).max() <= 1
    assert first.negative_prompt == tried.negative_prompt


@pytest.mark.parametrize(
    ("family", "options", "guidance", "unused"),
    [
        ("z-image", "--l 4 --fs 3", 3, "--fs"),
        ("flux-dev", "--l 1 --g 3 --n ugly", 3, "--n"),
        ("sd1", "--l 1 --n x", 1, "--n"),
    ],
)
@pytest.mark.slow
def test_guidance_means_what_it_does_in_kohya(configure, capsys, family, options, guidance, unused):
    (sample,) = nbkit.Trainer(configure(family, sample_prompts=f"a toy {options}")).validate()
    assert (sample.prompt, sample.sample_guidance, sample.negative_prompt) == ("a toy", guidance, None)
    assert f"{unused} has no effect" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"), [("--s 2 --w wide", "--w takes a whole number"), ("--s 0", "sample_steps")]
)
def test_a_bad_option_names_its_prompt(configure, options, cause):
    with pytest.raises(nbkit.Error, match=f'sample of "a toy" cannot be generated. {cause}'):
        nbkit.Trainer(configure(sample_prompts=f"a toy {options}"))


def test_samples_that_differ_only_in_steps_each_get_a_row(configure):
    gallery = nbkit.Trainer(configure(sample_prompts=["a toy --d 1 --s 2", "a toy --d 1 --s 4"])).validate()
    assert gallery._repr_html_().count("<img") == 2


@pytest.fixture
def references(photos, tmp_path):
    (folder := tmp_path / "before").mkdir()
    for path in photos.glob("*.png"):
        ImageOps.invert(Image.open(path)).save(folder / path.name)
    return folder


@pytest.mark.slow
def test_an_edits_gallery_shows_before_and_after_on_held_out_pairs_too(configure, references, tmp_path):
    settings = {"references": references, "held_out": 1, "resolution": 64, "crop": "center", "sample_every": 2}
    trainer = finished(configure("klein", steps=2, learning_rate=0.1, sample_prompts=(), **settings))
    gallery = nbkit.Review(trainer.config.output).gallery
    trained, held_out = (sample for sample in gallery if sample.step == 2)
    assert held_out.reference_name.endswith(".png, held out") and "held out" not in trained.reference_name
    original = Image.open(references / held_out.reference_name.partition(",")[0])
    assert difference(held_out.reference, ImageOps.fit(original, (64, 64))).mean() < 3
    pipeline = stock_pipeline_with_export(trainer)
    arguments = {"num_inference_steps": 3, "generator": torch.Generator().manual_seed(held_out.seed)}
    edited = pipeline(held_out.reference, held_out.prompt, **arguments).images[0]
    assert (
        difference(edited, held_out.image).max() <= 1 < difference(regenerate(pipeline, held_out), held_out.image).max()
    )
    html = trainer.validate()._repr_html_()
    assert "Reference" in html and html.count("<img") == 4

    (usual,), (own,) = trainer.draw("invert it"), trainer.draw("invert it", reference=references / "1.png")
    assert np.array_equal(usual.reference, trained.reference) and own.image.width > own.image.height
    with pytest.raises(nbkit.Error, match="must be the path of an image"):
        trainer.draw("invert it", reference=tmp_path / "missing.png")
    branch = finished(trainer.config.replace(output=tmp_path / "branch", branch_from=trainer.config.output))
    assert np.array_equal(nbkit.Review(branch.config.output).gallery[0].reference, trained.reference)


@pytest.mark.slow
def test_an_edit_takes_the_size_that_is_set_and_no_path_into_its_prompt(configure, references, capsys):
    settings = {"sample_prompts": ["invert it --ctrl_img D:/a.png"], "sample_width": 96, "sample_height": 32}
    sample = nbkit.Trainer(configure("klein", references=references, steps=2, sample_every=None, **settings)).validate()
    assert (sample[0].prompt, sample[0].image.size) == ("invert it", (96, 32))
    said = capsys.readouterr().out
    assert "--ctrl_img is left out" in said and "no room" not in said


def test_edits_with_different_numbers_of_references_train_together_and_are_shown_whole(configure, tmp_path):
    colours = {"a_start": "red", "a_start2": "blue", "a_end": "white", "b_start": "green", "b_end": "black"}
    data = write(
        tmp_path / "set", {f"{name}.png": encoded(Image.new("RGB", (32, 32), colours[name])) for name in colours}
    )
    settings = {"data": data, "steps": 1, "batch_size": 2, "sample_steps": 1, "sample_every": 1}
    trainer = finished(configure("klein", **settings))
    assert trainer._planner.estimator.references == 2
    stored = nbkit.Review(trainer.config.output).gallery[-1]
    assert [each.getpixel((0, 0)) for each in stored.references] == [(255, 0, 0), (0, 0, 255)]
    assert stored.reference is stored.references[0]

    paths = [data / "a_start.png", data / "a_start2.png"]
    same, swapped = (trainer.draw(stored.prompt, reference=each)[0].image for each in (paths, paths[::-1]))
    assert np.array_equal(same, stored.image) and not np.array_equal(swapped, stored.image)
    with pytest.raises(nbkit.Error, match="takes 1 to 10 images, and this list has 12"):
        trainer.draw("join them", reference=paths * 6)


def test_only_a_model_that_learns_edits_takes_references(configure, references):
    with pytest.raises(nbkit.Error, match="references is for models that learn edits"):
        nbkit.Trainer(configure("z-image", references=references))


def test_ai_toolkits_options_are_no_part_of_the_prompt():
    assert split_options("a toy --m 0.5 --seed 7 --cfg 3") == ("a toy", {"m": "0.5", "d": "7", "l": "3"})
