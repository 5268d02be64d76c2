"""Each model is trained and prompted as its makers advise, and a started run as it began."""

from pathlib import Path

import pytest

import nbkit
from nbkit.storage.checksummed import read_verified, write_verified
from tests.support.checks import checkpoints_in

BRIEF = {"resolution": 16, "sample_steps": 1, "preservation": 0, "likeness": False}


def forget(config, *names):
    """Makes the run one of a release that did not record these."""
    for path in checkpoints_in(Path(config.output)):
        tensors, details = read_verified(path)
        details["settings"] = {name: value for name, value in details["settings"].items() if name not in names}
        write_verified(path, dict(tensors), details)


def test_only_the_default_gallery_of_a_new_run_is_prompted_as_its_makers_advise(configure):
    config = configure(
        "anima", prompt="safe, sks toy", trigger="sks toy", sample_prompts=(), learning_rate=None, **BRIEF
    )
    (trainer := nbkit.Trainer(config)).run(steps=1)
    first, *_, last = trainer.validate()
    assert first.prompt == "masterpiece, best quality, score_7, safe, sks toy" and last.prompt.startswith("master")
    assert first.negative_prompt.startswith("worst quality") and first.settings["learning_rate"] == 2e-5
    (tried,), (unguided,) = trainer.draw("mine"), trainer.draw("mine --l 1")
    assert (tried.prompt, tried.negative_prompt, unguided.negative_prompt) == ("mine", first.negative_prompt, None)

    (own,) = nbkit.Trainer(config.replace(sample_prompts="mine")).validate()
    assert (own.prompt, own.negative_prompt) == ("mine", None)
    forget(config, "quality_tags", "usual_negative_prompt")
    earlier = nbkit.Trainer(config).validate()[0]
    assert (earlier.prompt, earlier.negative_prompt) == ("safe, sks toy", None)


@pytest.mark.parametrize(("name", "tags"), [("noobMix (Illustrious)", "masterpiece, "), ("mix", "")])
def test_a_descendant_is_prompted_as_its_ancestor(configure, model, tmp_path, name, tags):
    (folder := tmp_path / name).symlink_to(model("sdxl"))
    first, *_ = nbkit.Trainer(configure(model=folder, sample_prompts=(), **BRIEF)).validate()
    assert first.prompt == f"{tags}a photo of sks toy" and bool(first.negative_prompt) == bool(tags)
