import itertools
import runpy
import subprocess
import sys
from random import Random

import numpy as np
import pytest
import torch
from diffusers import LCMScheduler
from PIL import Image

import nbkit
from nbkit import demo
from nbkit.demo import pictures, pretrain
from tests.support.checks import difference, finished


def distance(image, references):
    """Mean difference in levels of 255 from the nearest reference."""
    return min(difference(image, reference).mean() for reference in references)


def test_the_model_is_under_ten_megabytes():
    assert 1e6 < sum(path.stat().st_size for path in demo.MODEL_FOLDER.rglob("*.*")) < 10e6


@pytest.mark.slow
def test_the_model_generates_what_it_is_asked_for():
    random, white = Random(1), pictures.BACKGROUNDS["white"]
    references = {
        f"a {colour} {shape}": [pictures.shape(shape, pictures.COLOURS[colour], white, random) for _ in range(100)]
        for colour, shape in itertools.product(pictures.COLOURS, pictures.SHAPES)
    }
    options = {"num_inference_steps": 25, "guidance_scale": 2, "generator": torch.Generator().manual_seed(0)}
    images = nbkit.load_pipeline("demo")(list(references), **options).images
    recognised = [min(references, key=lambda prompt: distance(image, references[prompt])) for image in images]
    assert recognised == list(references)


@pytest.mark.slow
@pytest.mark.each_version
def test_the_demo_in_four_steps(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(demo.DEFAULTS, "steps", 4)
    monkeypatch.setitem(demo.DEFAULTS, "sample_steps", 2)
    monkeypatch.setattr(sys, "argv", ["demo", str(tmp_path)])
    runpy.run_module("nbkit.demo", run_name="__main__")
    assert "carries on from step 2 of 4" in capsys.readouterr().out
    assert Image.open(tmp_path / "before-and-after.png").width > 500


@pytest.mark.slow
@pytest.mark.longest
def test_the_demo_stops_resumes_and_learns_its_subject(tmp_path):
    printed = subprocess.check_output([sys.executable, "-m", "nbkit.demo", tmp_path], text=True)
    assert "carries on from step 200 of 400" in printed
    assert Image.open(tmp_path / "before-and-after.png").width > 500

    mushrooms = [pictures.subject(number).resize((64, 64), Image.Resampling.LANCZOS) for number in range(200)]
    gallery = nbkit.Trainer(nbkit.Config(model="demo", data="demo", output=tmp_path)).gallery
    before, after = ([distance(s.image, mushrooms) for s in gallery if s.step == step] for step in (0, 400))
    print(f"distance from the subject: {sum(before) / 5:.1f} before, {sum(after) / 5:.1f} after")
    assert len(before) == len(after) == 5
    assert max(after) < 18
    assert sum(after) < sum(before) / 2
    # What Run all exports.
    print(suggested := gallery.suggested)
    assert max(distance(sample.image, mushrooms) for sample in gallery if sample.step == suggested.step) < 18


@pytest.mark.slow
@pytest.mark.longest
def test_four_steps_with_an_lcm_lora_beat_four_steps_without(tmp_path):
    def levels(images):
        return np.sort(np.stack(images).reshape(-1, 3).astype(float), axis=0)

    real = levels([pictures.confetti(Random(seed)) for seed in range(1000, 1016)])

    def colour_distance(pipeline, steps):
        options = {"num_inference_steps": steps, "guidance_scale": 1, "generator": torch.Generator().manual_seed(0)}
        return np.abs(levels(pipeline([pictures.CONFETTI_PROMPT] * 16, **options).images) - real).mean()

    base = nbkit.load_pipeline("demo")
    teacher, own_scheduler = colour_distance(base, 25), colour_distance(base, 4)
    base.scheduler = LCMScheduler.from_config(base.scheduler.config)
    lcm_scheduler = colour_distance(base, 4)
    lora = finished(
        nbkit.Config(model="demo", data="demo", output=tmp_path, lcm=True, steps=100, sample_every=0)
    ).export()
    distilled = colour_distance(nbkit.load_pipeline("demo", lora), 4)
    print(f"25 steps: {teacher:.1f}; 4: {own_scheduler:.1f} and {lcm_scheduler:.1f}; with the LoRA: {distilled:.1f}")
    assert distilled < min(own_scheduler, lcm_scheduler)


@pytest.mark.slow
@pytest.mark.each_version
def test_the_pretraining_code_writes_a_model_like_the_shipped_one(tmp_path, monkeypatch):
    steps = ["--autoencoder-steps=1", "--denoiser-steps=1", "--confetti-steps=1"]
    monkeypatch.setattr(pretrain, "PICTURES_PER_SCENE", 1)
    monkeypatch.setattr(sys, "argv", ["pretrain", str(tmp_path), *steps])
    pretrain.main()
    shapes = [
        {name: tensor.shape for name, tensor in nbkit.load_pipeline(model).unet.state_dict().items()}
        for model in (tmp_path, "demo")
    ]
    assert shapes[0] == shapes[1]
