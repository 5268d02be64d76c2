"""Output preservation."""

import pytest
import torch

import nbkit
from nbkit.data.captions import trigger_of, without_triggers
from tests.support.checks import DENOISERS, calls_to, prediction_of, same_bits, stock_pipeline, straight_and_resumed


@pytest.fixture
def configure(configure, photos):
    for caption in photos.glob("*.txt"):
        caption.unlink()
    return configure


@pytest.mark.parametrize(
    ("caption", "trigger", "held"),
    [
        ("a photo of sks toy", "sks toy", "a photo of toy"),
        ("a SKS mushroom on black", "a sks mushroom", "a mushroom on black"),
        ("sks, toy, red", "sks", "toy, red"),
        ("Emma Larsen, smiling", "Emma Larsen", "smiling"),
        ("a ohwx", "a ohwx", ""),
        # The rare word may be any of them.
        ("a cat, in the style of sks", "in the style of sks", "a cat"),
        ("sks dog and zwx cat", "sks dog, zwx cat", "dog and cat"),
        ("tasks for a toy", "sks", None),
    ],
)
def test_the_trigger_gives_way_to_its_class(caption, trigger, held):
    assert without_triggers(caption, [trigger]) == held


@pytest.mark.parametrize(
    ("prompt", "trigger"),
    [
        ("A photo of sks toy on a beach", "sks toy"),
        ("a photo of a young woman in a sks dress", "young woman in a sks dress"),
        ("a painting of two cats in the style of sks", "two cats in the style of sks"),
    ],
)
def test_a_prompts_setting_is_left_out_of_its_trigger_where_that_is_safe(prompt, trigger):
    assert trigger_of(nbkit.Config(model="demo", data="demo", output="run", prompt=prompt), []) == trigger


def test_where_the_trigger_is_guessed_no_tag_that_all_captions_share_is_held(configure, photos, capsys):
    for number in range(5):
        (photos / f"{number}.txt").write_text(f"1girl, mychar, pose {number}")
    nbkit.Trainer(configure(prompt=None))
    assert (
        'The trigger is "1girl". Output preservation holds captions without it, such as "pose 0",'
        in capsys.readouterr().out
    )


def fifth_step(config):
    trainer = nbkit.Trainer(config)
    with calls_to(*DENOISERS) as calls:
        for _ in range(4):
            trainer.step()
        assert len(calls) == 4
        return trainer.step().loss, calls[4:]


@pytest.mark.parametrize("settings", [{}, {"train_text_encoder": True}])
def test_each_fifth_step_holds_the_class_to_the_base_model_on_the_same_noised_image(configure, tmp_path, settings):
    plain, (_,) = fifth_step(configure(preservation=0, output=tmp_path / "plain", **settings))
    loss, (taught, base, adapted) = fifth_step(config := configure(preservation=3, **settings))
    assert torch.equal(taught.sample, adapted.sample) and torch.equal(taught.timestep, adapted.timestep)

    stock = stock_pipeline(config.model)
    expected = stock.unet(taught.sample, taught.timestep, stock.encode_prompt("a photo of toy", "cpu", 1, False)[0])
    torch.testing.assert_close(prediction_of(base), expected.sample)
    moved = (prediction_of(adapted) - expected.sample).square().mean().item()
    assert moved > 1e-6 and loss - plain == pytest.approx(3 * moved, rel=0.02)


def test_it_is_on_by_default_and_resumes_exactly(configure, uninterrupted, capsys):
    straight, resumed = straight_and_resumed(configure(steps=5), stop_at=4)
    assert 'such as "a photo of toy"' in capsys.readouterr().out
    assert same_bits(straight.weights(), resumed.weights())
    assert not same_bits(straight.weights(), uninterrupted(steps=5, preservation=0).weights())


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"adapter": "none"}, "settings: rank, preservation."),
        ({"trigger": "zwx"}, "no caption has a trigger to take out"),
    ],
)
def test_where_it_cannot_apply_it_costs_nothing_and_says_so(configure, capsys, settings, note):
    _, calls = fifth_step(configure(preservation=1, learning_rate=None, **settings))
    assert len(calls) == 1 and note in capsys.readouterr().out
