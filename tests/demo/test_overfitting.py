import pytest

import nbkit
from nbkit.training.suggestion import validation_losses, verdict
from tests.support.checks import finished


@pytest.mark.slow
def test_the_suggested_step_of_an_overfitted_run_is_not_the_last(tmp_path):
    # Two of the six mushrooms are left to train on, and each is seen 120 times.
    overfitted = {"held_out": 4, "batch_size": 1, "steps": 240, "sample_every": 40, "preservation": 0}
    cheap_gallery = {"sample_steps": 2, "samples_per_prompt": 1, "sample_prompts": ["a sks mushroom"]}
    gallery = finished(nbkit.Config(model="demo", data="demo", output=tmp_path, **overfitted, **cheap_gallery)).gallery
    losses, suggested = validation_losses(gallery), gallery.suggested
    print("held-out loss:", ", ".join(f"{step}: {loss:.3f}" for step, loss in losses.items()))
    print(f"suggested: step {suggested.step}. {suggested.reason}")

    lowest = min(losses.values())
    assert losses[0] > 1.3 * lowest and losses[240] > 1.1 * lowest
    assert 0 < suggested.step < 240 and losses[suggested.step] < 1.05 * lowest
    assert "past its best" in verdict(gallery, is_finished=True)
