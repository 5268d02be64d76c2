"""A slider: two prompts and no images. `tests/benchmarks` has the judge's view of one."""

import pytest
import torch

import nbkit
from nbkit.demo.tiny_models import FAMILIES
from nbkit.objectives import objective_of
from tests.support.checks import difference, has_learned, same_bits, straight_and_resumed

ENDS = ["a small circle", "a large circle"]


@pytest.fixture
def slider(model, tmp_path):
    def slider(family="sd1", **changes):
        small = {"resolution": 16, "steps": 2, "rank": 2, "learning_rate": 1e-2, "sample_every": 0, "sample_steps": 2}
        return nbkit.Config(**{"model": model(family), "output": tmp_path / "run", "slider": ENDS} | small | changes)

    return slider


def test_it_resumes_exactly_and_its_gallery_is_a_row_of_strengths(slider):
    straight, resumed = straight_and_resumed(slider(sample_every=2), stop_at=1)
    assert has_learned(resumed) and same_bits(straight.weights(), resumed.weights())

    gallery = nbkit.Review(resumed.config.output).gallery
    before, after = ([sample for sample in gallery if sample.step == step] for step in (0, 2))
    assert [(each.prompt, each.seed, each.strength) for each in after] == [
        ("a circle", 0, strength) for strength in (-1, -0.5, 0, 0.5, 1)
    ]
    assert [difference(each.image, before[0].image).any() for each in after] == [True, True, False, True, True]
    assert "Step 2, strength -0.5" in gallery._repr_html_() and "Before training" not in gallery._repr_html_()
    assert resumed.export("kohya").is_file()
    with pytest.raises(nbkit.Error, match="slider was"):
        nbkit.Trainer(slider(slider=ENDS[::-1]))


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ("sd1", "flux-schnell")])
def test_every_family_trains_one(slider, family):
    trainer = nbkit.Trainer(slider(family, slider=["a young man", "an old, grey man"], resolution=32))
    trainer.run()
    assert has_learned(trainer)


def test_swapping_the_prompts_swaps_the_ends(slider, tmp_path):
    trainers = [nbkit.Trainer(slider(slider=ENDS[::way], output=tmp_path / str(way))) for way in (1, -1)]
    for trainer in trainers:
        trainer.step()
    forwards, backwards = ([each for name, each in one.weights().items() if "lora_B" in name] for one in trainers)
    torch.testing.assert_close(forwards, [-each for each in backwards])
    assert any(each.any() for each in forwards)


@pytest.mark.parametrize(
    ("ends", "between"),
    [
        (["a person", "a person, smiling"], "a person"),
        (["A cat, young, 4k", "a cat, old, 4k"], "A cat, 4k"),
        (["small", "large"], "small"),
    ],
)
def test_the_prompt_in_between(slider, ends, between):
    assert objective_of(slider(slider=ends)).own_caption == between


def test_images_that_are_given_are_said_to_be_unused(slider, photos):
    assert "needs no images, so those in data are not used" in repr(nbkit.read_data(slider(data=photos)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slider": "large"}, "two prompts that differ"),
        ({"slider": ["a", "b", "c"]}, "two prompts that differ"),
        ({"slider": ["a cat", "A  cat"]}, "two prompts that differ"),
        ({"adapter": "none"}, "moves with an adapter's strength"),
        ({"lcm": True}, "lcm and slider both"),
        ({"class_prompt": "a toy"}, "cannot use class_prompt"),
    ],
)
def test_what_cannot_be_a_slider_is_refused(slider, changes, message):
    with pytest.raises(nbkit.Error, match=message):
        slider(**changes)
