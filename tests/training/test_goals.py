"""The presets of `goal`, and the defaults that a started run keeps."""

import pytest

import nbkit
from nbkit.config.hyperparameters import length_factor
from tests.support.checks import DENOISERS, finished
from tests.support.pictures import encoded, halves, write


def adapts_feed_forward(trainer):
    return any(".ff." in name for name in trainer.weights())


@pytest.mark.parametrize(
    ("family", "goal", "steps", "second_prompt"),
    [
        ("sd1", "subject", 566, "a photo of sks {toy} on a beach"),
        ("sdxl", "character", 566, "a close-up portrait of sks {toy}, smiling"),
        ("flux-dev", "style", 1414, "sks {toy}, a lighthouse on a cliff"),
    ],
)
def test_a_goal_sets_steps_and_prompts(configure, family, goal, steps, second_prompt):
    prompt = "a photo of sks {toy}"
    small = {"sample_steps": 1, "resolution": 16}
    trainer = nbkit.Trainer(configure(family, goal=goal, steps=None, prompt=prompt, sample_prompts=(), **small))
    assert repr(trainer).endswith(f"of {steps}.") and adapts_feed_forward(trainer)
    first, second, _, last = trainer.validate()
    assert (first.prompt, second.prompt) == (prompt, second_prompt) and "sks" not in last.prompt


def test_what_the_user_sets_wins(configure):
    trainer = nbkit.Trainer(configure(goal="style", steps=7, target_layers="to_v", sample_prompts="mine"))
    assert repr(trainer).endswith("of 7.") and not adapts_feed_forward(trainer)
    assert [sample.prompt for sample in trainer.validate()] == ["mine"]


def test_distillation_has_no_goal(configure, capsys):
    trainer = nbkit.Trainer(configure(goal="style", lcm=True, steps=None, sample_prompts=()))
    assert repr(trainer).endswith("of 3000.") and len(trainer.validate()) == 1
    assert "settings: goal." in capsys.readouterr().out


def test_a_fine_tune_carries_on_with_another_goal(configure):
    finished(config := configure(goal="subject", adapter="none", steps=1))
    assert nbkit.Trainer(config.replace(goal="style")).global_step == 1


def test_the_default_length_follows_the_number_of_images_and_not_their_repeats(configure):
    assert repr(nbkit.Trainer(configure(steps=None, repeats=9))).endswith("of 566.")
    assert [round(800 * length_factor(images, 1)) for images in (1, 10, 40, 400)] == [253, 800, 1600, 1600]


def test_each_subject_adds_its_own_length(model, tmp_path):
    folders = {word: write(tmp_path / word, {"a.png": encoded(halves(len(word)))}) for word in ("sks", "ohwx")}
    concepts = [{"data": folder, "prompt": f"a photo of {word} toy"} for word, folder in folders.items()]
    config = nbkit.Config(model=model("sd1"), output=tmp_path / "run", concepts=concepts)
    assert repr(nbkit.Trainer(config)).endswith("of 506.")
    assert length_factor(1000, 100) == 8


def test_a_started_run_keeps_its_defaults_when_images_are_added_and_nbkits_change(
    configure, photos, tmp_path, monkeypatch, capsys
):
    def defaults(config):
        hparams = nbkit.Trainer(config)._data.hparams
        return hparams.steps, "ff.net.2" in hparams.target_layers, hparams.preservation

    nbkit.Trainer(config := configure(steps=None, resolution=16)).run(steps=1)
    halves().save(photos / "5.png")
    monkeypatch.setattr("nbkit.families.sd.model.StableDiffusion.feed_forward", ())
    monkeypatch.setattr("nbkit.objectives.denoising.PRESERVATION", 7.0)
    assert defaults(config) == (566, True, 5) and "Since step" not in capsys.readouterr().out
    assert defaults(config.replace(output=tmp_path / "new")) == (620, False, 7)


def test_a_finished_run_loads_no_model_for_default_prompts_that_it_never_had(configure, saved_run, monkeypatch):
    saved_run(sample_every=2)
    monkeypatch.setattr(DENOISERS[0], "from_pretrained", None)
    trainer = finished(configure(sample_every=2, sample_prompts=()))
    assert len(trainer._data.samples.gallery) == 4 and [sample.step for sample in trainer.gallery] == [0, 2, 4, 6]
