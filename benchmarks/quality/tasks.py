"""What people ask of a LoRA: the pictures that they bring, and the prompts that it is then judged by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

from PIL import Image

from benchmarks.quality import judge, world
from benchmarks.quality.judge import Reading
from benchmarks.quality.world import BACKGROUNDS, COLOURS, PLACES, SHAPES, Scene, Subject

# For each trigger's prompts: without anything else, and with a new background, place and colour.
PROMPTS_OF_EACH_KIND, PROMPTS_WITHOUT_TRIGGER = 8, 24


@dataclass(frozen=True)
class Lesson:
    """One subject or style."""

    trigger: str
    # Its plainest prompt.
    prompt: str
    learned: Subject | tuple[str, str]
    scenes: list[Scene]
    # For each scene, if it has one of its own.
    captions: list[str] | None = None

    def is_in(self, reading: Reading, colour: str | None = None) -> bool:
        """A subject has its own colour, unless another was asked for."""
        scene, learned = reading.scene, self.learned
        if not isinstance(learned, Subject):
            return reading.has_background and (scene.pattern, scene.ink) == learned
        is_toy = reading.has_thing and (scene.form, scene.ink) == (learned.parts, learned.ink)
        return is_toy and scene.colour in (learned.colour, colour)


@dataclass(frozen=True)
class Question:
    """A prompt. What is None is left to the model."""

    lesson: Lesson | None
    thing: str = "toy"
    colour: str | None = None
    place: str | None = None
    background: str | None = None

    @property
    def prompt(self) -> str:
        is_subject = self.lesson and isinstance(self.lesson.learned, Subject)
        trigger = self.lesson.trigger if self.lesson else None
        words = [self.colour, trigger if is_subject else self.thing, self.place and f"at {self.place}"]
        words += [self.background and f"on {self.background}", None if is_subject else trigger]
        return " ".join(filter(None, ["a", *words]))

    def is_obeyed_by(self, reading: Reading) -> bool:
        scene = reading.scene
        asked = {self.thing: scene.thing, self.colour: scene.colour, self.place: scene.place}
        has_background = self.background is None or (reading.has_background and scene.background == self.background)
        # The base models blend the parts that a prompt leaves open, and such a toy is still a toy.
        has_thing = reading.has_thing or self.thing == "toy"
        return has_thing and has_background and all(asked[each] == each for each in asked if each)


class Scores(NamedTuple):
    """In percent."""

    subject: float
    obeys: float
    unchanged: float
    copies: float

    @property
    def mean(self) -> float:
        return fmean([self.subject, self.obeys, min(100, self.unchanged), 100 - self.copies])


@dataclass(frozen=True)
class Task:
    goal: str
    lessons: list[Lesson]

    read = staticmethod(judge.read)

    @property
    def prompts(self) -> tuple[str, ...]:
        return tuple(question.prompt for question in self.questions())

    @property
    def pictures(self) -> list[Image.Image]:
        return [world.draw(scene) for lesson in self.lessons for scene in lesson.scenes]

    def write(self, folder: Path, masks: bool = False, backgrounds: bool = False) -> dict[str, Any]:
        """Saves the pictures, and returns a user's settings for them. `backgrounds` names those in captions."""
        concepts = []
        for number, lesson in enumerate(self.lessons):
            concepts.append(concept := {"data": str(data := folder / f"pictures-{number}")})
            concept |= {"trigger": lesson.trigger} if lesson.captions else {"prompt": lesson.prompt}
            data.mkdir(parents=True)
            if masks:
                (mask_folder := folder / f"masks-{number}").mkdir()
                concept["masks"] = str(mask_folder)
            for name, scene in enumerate(lesson.scenes):
                world.draw(scene).save(data / f"{name}.png")
                caption = lesson.captions[name] if lesson.captions else lesson.prompt
                if backgrounds and scene.background not in caption:
                    caption += f" on {scene.background}"
                if caption != lesson.prompt:
                    (data / f"{name}.txt").write_text(caption)
                if masks:
                    world.mask(scene).save(mask_folder / f"{name}.png")
        # nbkit's own sample prompts have words that these models do not know.
        questions = self.questions()
        shown = [each.prompt for each in questions if each.lesson and each.background][:2]
        usual = {"goal": self.goal, "resolution": world.SIZE, "sample_prompts": [*shown, "a toy on brick"]}
        return usual | (concepts[0] if len(concepts) == 1 else {"concepts": concepts})

    def questions(self) -> list[Question]:
        random, questions = Random(0), []
        for lesson in self.lessons:
            count = PROMPTS_OF_EACH_KIND // len(self.lessons)
            things = ["toy"] if isinstance(lesson.learned, Subject) else SHAPES
            plain = [Question(lesson, thing) for thing in islice(cycle(things), count)]
            questions += plain
            for name, values in {"background": BACKGROUNDS, "place": PLACES, "colour": COLOURS}.items():
                new = [value for value in values if all(getattr(scene, name) != value for scene in lesson.scenes)]
                questions += [replace(each, **{name: value}) for each, value in zip(plain, cycle(new))]
        for thing in islice(cycle([*SHAPES, "toy", "toy"]), PROMPTS_WITHOUT_TRIGGER):
            questions.append(
                Question(None, thing, *(random.choice([*each]) for each in (COLOURS, PLACES, BACKGROUNDS)))
            )
        return questions

    def scores(self, readings: Sequence[Reading], of_base: Sequence[Reading]) -> Scores:
        """`readings` answer `questions`, and so do those of the base model."""
        answers = list(zip(self.questions(), readings, strict=True))
        triggered = [(question, question.lesson, reading) for question, reading in answers if question.lesson]
        changed = [(each, reading) for each, _, reading in triggered if each.colour or each.place or each.background]
        return Scores(
            subject=100 * fmean(lesson.is_in(reading, each.colour) for each, lesson, reading in triggered),
            obeys=100 * fmean(question.is_obeyed_by(reading) for question, reading in changed),
            unchanged=100 * self.untouched(readings) / self.untouched(of_base),
            copies=100 * fmean(_is_copy(*each) for each in triggered),
        )

    def untouched(self, readings: Sequence[Reading]) -> float:
        """The share of the prompts without a trigger that are obeyed, with nothing in them that was learned."""
        return fmean(
            question.is_obeyed_by(reading) and not any(each.is_in(reading, question.colour) for each in self.lessons)
            for question, reading in zip(self.questions(), readings, strict=True)
            if not question.lesson
        )


def _is_copy(question: Question, lesson: Lesson, reading: Reading) -> bool:
    """Whether it is a training picture, down to the stone, or has their background though another was asked for."""
    scene = reading.scene
    if question.background and any(scene.background == each.background for each in lesson.scenes):
        return True
    setting = scene.thing, scene.place, scene.background, scene.stone
    return bool(scene.stone) and any(
        setting == (each.thing, each.place, each.background, each.stone) for each in lesson.scenes
    )


def _settings(random: Random, count: int, places: int, backgrounds: int) -> list[dict[str, Any]]:
    """Where each picture is taken. The first place is the middle. Every other picture has a stone."""
    chosen = ["middle", *random.sample([place for place in PLACES if place != "middle"], places - 1)]
    grounds = list(islice(cycle(random.sample(list(BACKGROUNDS), backgrounds)), count))
    random.shuffle(grounds)
    return [
        {"place": place, "background": ground, "stone": random.choice(world.free_spots(place)) if number % 2 else None}
        for number, (place, ground) in enumerate(zip(cycle(chosen), grounds))
    ]


def _subject(word: str, subject: Subject, settings: list[dict[str, Any]]) -> Lesson:
    scenes = [Scene("toy", subject.parts, subject.colour, subject.ink, **each) for each in settings]
    return Lesson(f"{word} toy", f"a photo of {word} toy", subject, scenes)


def five(subjects: str, seed: int) -> Task:
    """Five pictures on one background, and one prompt."""
    return Task("subject", [_subject("sks", world.SUBJECTS[subjects][seed % 3], _settings(Random(seed), 5, 1, 1))])


def twenty(subjects: str, seed: int) -> Task:
    """Twenty pictures in three places and on three backgrounds, with captions that name those."""
    lesson = _subject("sks", world.SUBJECTS[subjects][(seed + 1) % 3], _settings(Random(seed), 20, 3, 3))
    captions = [f"a sks toy at {scene.place} on {scene.background}" for scene in lesson.scenes]
    return Task("character", [replace(lesson, captions=captions)])


def two(subjects: str, seed: int) -> Task:
    """Two toys in one run, each in six pictures on two backgrounds."""
    random, chosen = Random(seed), world.SUBJECTS[subjects]
    words = enumerate(("sks", "zwx"), start=seed + 2)
    return Task("subject", [_subject(word, chosen[number % 3], _settings(random, 6, 1, 2)) for number, word in words])


def style(subjects: str, seed: int) -> Task:
    """Twelve pictures of three shapes in one style, with captions that name the shape."""
    random, (pattern, ink) = Random(seed), world.STYLES[subjects][seed % 3]
    things, colours = cycle(random.sample(SHAPES, 3)), cycle(random.sample(list(COLOURS), 4))
    scenes = [
        Scene(thing, world.forms_of(thing)[-1], next(colours), ink, pattern=pattern, **each)
        for thing, each in zip(things, _settings(random, 12, 1, 3), strict=False)
    ]
    captions = [f"a {scene.colour} {scene.thing} in sks style" for scene in scenes]
    return Task("style", [Lesson("in sks style", "a circle in sks style", (pattern, ink), scenes, captions)])


TASKS: dict[str, Callable[[str, int], Task]] = {each.__name__: each for each in (five, twenty, two, style)}
