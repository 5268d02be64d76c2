"""`Trainer.draw`, and what each PNG says of itself."""

import json
import math

import pytest
from PIL import Image

import nbkit
from nbkit.events import redirected
from nbkit.storage.checksummed import read_verified
from tests.support.checks import difference, finished, regenerate, same_bits, stock_pipeline_with_export

PROMPT = "a photo of sks toy"


def are_same(first, second):
    return not difference(first.image, second.image).any()


@pytest.mark.parametrize(
    "settings",
    [{"ema": True}, {"adapter": "dora", "train_text_encoder": True, "adapt_convolutions": True}],
    ids=["lora", "dora"],
)
@pytest.mark.slow
def test_strengths_run_from_the_base_model_to_the_gallery(configure, settings):
    trainer = finished(configure(steps=4, sample_every=2, learning_rate=0.05, **settings))
    base, earlier, last = trainer.gallery
    none, half, full = drawn = trainer.draw(PROMPT, strengths=[0, 0.5, 1])
    assert [(sample.step, sample.strength) for sample in drawn] == [(4, 0), (4, 0.5), (4, 1)]
    assert are_same(none, base) and are_same(full, last)
    assert not (are_same(half, base) or are_same(half, last) or are_same(earlier, last))
    assert are_same(trainer.draw(PROMPT, step=2)[0], earlier)
    assert len(trainer.gallery) == 3


def test_a_strength_and_a_new_prompt_are_those_of_the_stock_pipeline(configure):
    trainer = finished(configure(learning_rate=0.05))
    (sample,) = trainer.draw("on the moon", seed=7, strengths=[0.5])
    pipeline = stock_pipeline_with_export(trainer)
    assert difference(regenerate(pipeline, sample), sample.image).max() > 1
    pipeline.set_adapters(pipeline.get_active_adapters(), [0.5])
    assert sample.seed == 7 and difference(regenerate(pipeline, sample), sample.image).max() <= 1


@pytest.mark.parametrize(("family", "adapter"), [("sd1", "none"), ("flux-dev", "dora")])
@pytest.mark.slow
def test_a_new_prompt_while_paused_leaves_the_run_exact(configure, uninterrupted, family, adapter):
    settings = {"steps": 3, "adapter": adapter, "ema": True, "sample_steps": 1}
    trainer = nbkit.Trainer(configure(family, **settings))
    trainer.run(steps=1)
    trainer.run(steps=1)
    assert [sample.step for sample in trainer.draw("on the moon", step=1)] == [1]
    trainer.run()
    assert same_bits(read_verified(trainer.save())[0], read_verified(uninterrupted(family, **settings).save())[0])


def test_a_finished_run_loads_its_denoiser_once_for_a_new_prompt(configure):
    finished(config := configure(steps=1, adapter="none"))
    with redirected((events := []).append):
        trainer = nbkit.Trainer(config)
        assert len(trainer.draw("on the moon")) == 1
    assert [event.done for event in events if getattr(event, "task", "") == "Loading the unet"] == [0, 1]
    with pytest.raises(nbkit.Error, match="Only an adapter has a strength"):
        trainer.draw(PROMPT, strengths=[0.5])


def test_bad_arguments_are_explained_and_draw_nothing(configure, tmp_path):
    trainer = finished(configure(steps=2))
    mistakes = [
        *(({"strengths": each}, "list of numbers") for each in (0.5, "1", "", [], [None], [math.nan])),
        *(({"seed": each}, "whole number as the seed") for each in (-1, 1.5, "1", 2**63)),
        *(({"step": each}, "step cannot be") for each in (-1, "1", 1.5)),
        ({"prompt": ["a", "b"]}, "Give a prompt"),
        ({"step": 0}, r"give strengths=\[0\]"),
        ({"step": 1}, "has those of steps 2"),
        ({"step": 9}, "has those of steps 2"),
    ]
    for arguments, message in mistakes:
        with pytest.raises(nbkit.Error, match=message):
            trainer.draw(**{"prompt": PROMPT, **arguments})
    assert not list(tmp_path.glob("run/**/*.png"))


def test_each_png_carries_its_prompt_seed_and_settings_but_no_path(configure, model_copy, tmp_path):
    prompt, model = "猫 <b>$5</b>", model_copy("sd1")
    places = {"model": model, "vae": model / "vae", "class_data": tmp_path / "class"}
    trainer = nbkit.Trainer(configure(sample_prompts=prompt, seed=3, class_prompt="a toy", class_images=1, **places))
    trainer.validate()
    trainer.draw(prompt, seed=4, strengths=[0.5])
    for folder, seed, strength in [("samples", 3, 1), ("trials", 4, 0.5)]:
        (path,) = (tmp_path / "run" / folder).iterdir()
        with Image.open(path) as image:
            details, parameters = json.loads(image.text["nbkit"]), image.text["parameters"]
        assert (details["prompt"], details["seed"], details["strength"]) == (prompt, seed, strength)
        assert details["settings"].items() >= {"model": "model", "rank": 2, "learning_rate": 0.01}.items()
        assert parameters.startswith(f"{prompt}\nSteps: 3, CFG scale: 7.5, Seed: {seed}, Size: 32x32")
        assert tmp_path.name.encode() not in path.read_bytes()
