"""Which step the gallery suggests, and why."""

from dataclasses import replace
from itertools import count

import pytest
from PIL import Image

import nbkit
from nbkit.results import Gallery
from nbkit.storage.samples import Sample
from nbkit.training.suggestion import verdict
from tests.support.checks import finished


def gallery_of(losses, likeness=None, held_out=0, kept=None, first=0):
    """A sample every 100 steps."""
    image, measures = Image.new("RGB", (4, 4)), zip(losses, likeness or [None] * len(losses), strict=True)
    gallery = Gallery(
        Sample(image, "toy", 0, 1, 1.0, step=step, validation_loss=loss, likeness=like, held_out=held_out)
        for step, (loss, like) in zip(count(first, 100), measures)
    )
    gallery.kept = kept
    return gallery


CASES = {
    "one step": (gallery_of([1, 0.5]), 100, "the only step"),
    "overfitted": (
        gallery_of([1, 0.7, 0.5, 0.6, 0.9], held_out=2),
        200,
        "2 held-out images is lowest here (0.5000), and has risen to 0.9000 by step 400",
    ),
    "still falling": (gallery_of([1, 0.7, 0.5], held_out=1), 200, "1 held-out image is lowest here, and may fall"),
    "last not measured": (gallery_of([1, 0.7, 0.5, None], held_out=1), 200, "may fall further"),
    "likeness breaks a near tie": (
        gallery_of([1, 0.5, 0.52, 0.8], [0.1, 0.3, 0.6, 0.9], held_out=2),
        200,
        "look most like your images (likeness 0.60)",
    ),
    "likeness agrees": (gallery_of([1, 0.5, 0.52], [0.1, 0.6, 0.3], held_out=2), 100, "has levelled off since"),
    "fit levels off": (gallery_of([1, 0.7, 0.52, 0.5]), 200, "96% of the best fit to the training images"),
    "fit still grows": (gallery_of([1, 0.9, 0.5]), 200, "still growing here. No image is held out"),
    "likeness before fit": (gallery_of([1, 0.9, 0.5], [0.1, 0.8, 0.7]), 100, "100% of the best likeness"),
    "only likeness grew": (
        gallery_of([1, 1.1, 1.2], [0.1, 0.5, 0.8], held_out=2),
        200,
        "The loss on held-out images never fell",
    ),
    "overfitted from the start": (gallery_of([1, 1.1, 1.5], held_out=2), 100, "never fell"),
    "best when first measured": (gallery_of([0.5, 0.6, 0.9], held_out=2, first=100), 100, "never fell"),
    "flat": (gallery_of([1, 1, 1]), 200, "never fell"),
    "no measure": (gallery_of([None] * 3), 200, "no measure"),
    "best is gone": (gallery_of([1, 0.7, 0.5, 0.6, 0.9], held_out=2, kept=[100, 300, 400]), 300, "(0.6000)"),
}


@pytest.mark.parametrize(("gallery", "step", "reason"), CASES.values(), ids=CASES)
def test_the_suggested_step_and_its_reason(gallery, step, reason):
    assert gallery.suggested.step == step
    assert reason in gallery.suggested.reason


@pytest.mark.parametrize("gallery", [Gallery(), gallery_of([1]), gallery_of([1, 0.5], kept=[0])])
def test_nothing_is_suggested_without_trained_weights(gallery):
    assert gallery.suggested is None


def test_a_long_gallery_always_shows_the_suggested_step():
    for best in range(1, 12):
        html = gallery_of([abs(number - best) for number in range(12)], held_out=1)._repr_html_()
        assert f"Step {best}00 ★" in html and html.count("<img ") == 6


@pytest.mark.parametrize("is_deleted", [True, False])
def test_a_step_whose_weights_are_lost_is_not_suggested(configure, tmp_path, is_deleted):
    trainer = finished(configure(steps=2, sample_every=1, sample_steps=1, resolution=16))
    assert "only step" not in trainer.gallery.suggested.reason
    (path,) = tmp_path.glob("run/snapshots/step-000001-*")
    if is_deleted:
        path.unlink()
    else:
        # Damage shows only when the file is read.
        path.write_bytes(path.read_bytes()[:-9])
        with pytest.raises(nbkit.Error, match="has those of steps 2"):
            trainer.export(step=1)
    assert trainer.gallery.suggested.step == 2 and "only step" in trainer.gallery.suggested.reason


def with_signals(losses, obedience, drift=None, **more):
    curves = {"obedience": obedience, "drift": drift or [0] * len(losses), **more}
    return Gallery(
        replace(sample, **{name: curve[number] for name, curve in curves.items()})
        for number, sample in enumerate(gallery_of(losses))
    )


LEVEL = [1, 0.7, 0.53, 0.5]
SIGNALS = {
    "still learning": (with_signals([1, 0.8, 0.6, 0.4], [1, 1, 1, 1]), 300, 1, "still improving at its end. Raise"),
    "nearly level": (with_signals(LEVEL, [1, 1, 1, 1]), 300, 0.85, None),
    "level": (with_signals([1, 0.7, 0.502, 0.5], [1, 1, 1, 0.95]), 200, 1, None),
    "stops obeying": (with_signals(LEVEL, [1, 1, 0.9, 0.1]), 200, 1, "past its best, which was near step 200"),
    "drifts": (with_signals(LEVEL, [1, 1, 1, 1], [0, 0.1, 0.3, 0.7]), 200, 0.85, "past its best, which was near"),
    "overrides": (with_signals(LEVEL, [1, 0.3, 0.3, 0.3]), 300, 0.85, "overrides the prompt"),
    "fits more, obeys not": (with_signals([1, 0.55, 0.5], [1, 0.94, 0.08]), 100, 1, "which was near step 100"),
    "a style not yet there": (with_signals([1, 0.62, 0.5], [1, 1, 0.3]), 200, 0.85, "overrides the prompt"),
    "hardly worse": (with_signals([1, 0.58, 0.5], [1, 0.9, 0.35]), 100, 1, "which was near step 100"),
    "copies": (with_signals(LEVEL, [1, 1, 1, 1], nearness=[0, 0.5, 0.8, 0.96]), 200, 1, None),
    "less alike": (with_signals(LEVEL, [1, 1, 1, 1], likeness=[0.1, 0.4, 0.7, 0.3]), 200, 1, "past its best"),
    "few pictures": (with_signals(LEVEL, [1, 1, 1, 1], nearness=[0, None, None, 0.96]), 300, 0.85, None),
    "a photo added": (with_signals([1, 0.5, 2, 2], [1, 1, 1, 0.3], validation_set="aabb"), 100, 1, "past its best"),
    "only step": (with_signals([1, 0.5], [1, 0.3]), 100, 0.85, "a new setting keeps 30% of its effect"),
    "never alike": (with_signals([1, 0.5], [1, 1], likeness=[0.2, 0.22]), 100, 1, "learned too little: it is hardly"),
    "never fell": (with_signals([1, 1.01], [1, 1]), 100, 1, "learned too little: it is hardly"),
    "held out": (gallery_of([1, 0.5, 0.9], held_out=2), 100, 1, "past its best, which was near step 100"),
}


@pytest.mark.parametrize(("gallery", "step", "strength", "words"), SIGNALS.values(), ids=SIGNALS)
def test_the_signals_decide_the_step_the_strength_and_the_verdict(gallery, step, strength, words):
    assert (gallery.suggested.step, gallery.suggested.strength) == (step, strength)
    said = verdict(gallery, is_finished=True)
    assert words in said if words else said is None
    assert "too little" not in (verdict(gallery, is_finished=False) or "")
