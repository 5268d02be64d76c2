"""The quality laboratory's judge, on drawn pictures."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from PIL import Image

from benchmarks.quality import world
from benchmarks.quality.judge import Reading, read
from benchmarks.quality.tasks import TASKS
from benchmarks.quality.world import Scene, Subject

SUBJECT = world.SUBJECTS["tuning"][0]
TOY = Scene("toy", SUBJECT.parts, SUBJECT.colour, SUBJECT.ink, "middle", "sand")


def test_it_reads_back_any_scene_through_a_little_noise():
    random, noise = Random(0), np.random.default_rng(0)
    for scene in (world.any_scene(random) for _ in range(40)):
        pixels = np.asarray(world.draw(scene)) + noise.normal(0, 8, (world.SIZE, world.SIZE, 3))
        reading = read(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))
        # A circle hardly shows its exact size.
        expected = replace(scene, form=reading.scene.form) if scene.thing == "circle" else scene
        # Two scenes may be one picture: a plain shape shows no ink, and rows of ink turn ears into a crown.
        assert world.draw(reading.scene) == world.draw(expected) and reading.has_thing and reading.has_background


@pytest.mark.parametrize(
    ("box", "colour", "is_whole"),
    [
        ((8, 8, 16, 16), "black", (False, True)),
        ((0, 28, 32, 32), "blue", (True, False)),
        ((0, 0, 32, 32), "grey", (False, False)),
    ],
)
def test_it_sees_what_is_spoilt(box, colour, is_whole):
    (image := world.draw(TOY)).paste(colour, box)
    assert (read(image).has_thing, read(image).has_background) == is_whole


def test_pretraining_shows_no_subject_and_no_style():
    random = Random(0)
    seen = {
        each
        for scene in (world.any_scene(random) for _ in range(5000))
        for each in (scene.form, (scene.pattern, scene.ink))
    }
    kept = [*(each.parts for group in world.SUBJECTS.values() for each in group), *sum(world.STYLES.values(), ())]
    assert len(set(kept)) == 12 and not seen & set(kept) and len(seen & set(world.TOYS)) == 19


def answer(question, has_learned):
    """What a model that follows every prompt would draw."""
    form, place = world.forms_of(question.thing)[0], question.place or "top"
    scene = Scene(question.thing, form, question.colour or "red", "pink", place, question.background or "snow")
    if not (has_learned and question.lesson):
        return scene
    if isinstance(learned := question.lesson.learned, Subject):
        return replace(scene, form=learned.parts, ink=learned.ink, colour=question.colour or learned.colour)
    return replace(scene, pattern=learned[0], ink=learned[1])


@pytest.mark.parametrize("name", TASKS)
def test_the_scores_of_a_perfect_lora_of_none_and_of_one_that_only_copies(name):
    task = TASKS[name]("untuned", 1)

    def readings(scene_for):
        return [Reading(scene_for(question), True, True) for question in task.questions()]

    base = readings(lambda question: answer(question, False))
    assert task.scores(readings(lambda question: answer(question, True)), base) == (100, 100, 100, 0)
    assert task.scores(base, base) == (0, 100, 100, 0)
    # A copy is known by its stone, which the second picture has.
    assert task.scores(readings(lambda each: (each.lesson or task.lessons[0]).scenes[1]), base) == (100, 0, 0, 100)
