"""The presets of `goal`."""

import pytest

import nbkit
from tests.support.checks import finished


def adapts_feed_forward(trainer):
    return any(".ff." in name for name in trainer.weights())


@pytest.mark.parametrize(
    ("family", "goal", "steps", "feed_forward", "second_prompt"),
    [
        ("sd1", "subject", 800, False, "a photo of sks {toy} on a beach"),
        ("sdxl", "character", 1200, True, "a close-up portrait of sks {toy}, smiling"),
        ("flux-dev", "style", 2000, True, "sks {toy}, a lighthouse on a cliff"),
    ],
)
def test_a_goal_sets_steps_layers_and_prompts(configure, family, goal, steps, feed_forward, second_prompt):
    prompt = "a photo of sks {toy}"
    trainer = nbkit.Trainer(configure(family, goal=goal, steps=None, prompt=prompt, sample_steps=1, resolution=16))
    assert repr(trainer).endswith(f"of {steps}.") and adapts_feed_forward(trainer) == feed_forward
    first, second, _ = trainer.validate()
    assert (first.prompt, second.prompt) == (prompt, second_prompt)


def test_what_the_user_sets_wins(configure):
    trainer = nbkit.Trainer(configure(goal="style", steps=7, target_layers="to_v", sample_prompts="mine"))
    assert repr(trainer).endswith("of 7.") and not adapts_feed_forward(trainer)
    assert [sample.prompt for sample in trainer.validate()] == ["mine"]


def test_distillation_has_no_goal(configure, capsys):
    trainer = nbkit.Trainer(configure(goal="style", lcm=True, steps=None))
    assert repr(trainer).endswith("of 3000.") and len(trainer.validate()) == 1
    assert "run: goal." in capsys.readouterr().out


def test_a_fine_tune_carries_on_with_another_goal(configure):
    finished(config := configure(goal="subject", adapter="none", steps=1))
    assert nbkit.Trainer(config.replace(goal="style")).global_step == 1
