"""Prior preservation: beside each sample, one of the base model's own pictures of the subject's class."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count, islice
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.data.classes import class_folder, read_class_images
from nbkit.data.dataset import Example
from nbkit.data.files import folder_files
from nbkit.data.reading import concepts_of
from nbkit.data.sampler import Sampler
from nbkit.errors import Error, some_of
from nbkit.events import advance, warning
from nbkit.families.base import Family
from nbkit.model import Model
from nbkit.runtime import how_to_stop
from nbkit.seeds import derive_seed, digest
from nbkit.storage.drive import require_connected
from nbkit.storage.files import set_aside, write_file, writing
from nbkit.storage.mirror import fetch
from nbkit.storage.run import Run
from nbkit.storage.samples import read_png
from nbkit.training.data import TrainingData
from nbkit.training.encodings import Encodings
from nbkit.training.sample_requests import SampleOptions
from nbkit.training.sampling import NotFiniteError, SampleGenerator

_PROMPT_KEY = "class_prompt"
_GENERATED_NAME = re.compile(r"class-\d{5}( \(\d+\))*\.png")


class ClassImages:
    """Those of all concepts, in one pool: the ones that came with the data, and a folder for each `class_prompt`."""

    def __init__(self, config: Config, data: TrainingData, family: Family, run: Run) -> None:
        self._config, self._data, self._size_multiple = config, data, family.size_multiple
        self._folders: dict[Path, _ClassFolder] = {}
        served = {example.concept.data for example in data.dataset.class_examples if example.concept}
        for concept in concepts_of(config):
            if not concept.class_prompt or concept.data in served:
                continue
            if concept.class_data is None:
                # Another prompt or size must not find these.
                path = run.class_images / digest(family.identity, concept.class_prompt, data.hparams.resolution)[:8]
            else:
                require_connected(path := Path(concept.class_data).expanduser().resolve())
                if path.is_file():
                    raise Error(f"class_data is a file, {path}. Give a folder, or leave it out.")
                class_folder(concept.class_data, config, data.dataset.examples)
            folder = self._folders.setdefault(path, _ClassFolder(path, concept, data.hparams, run.read_only))
            folder.wanted = max(folder.wanted, concept.class_images)
            if folder.prompt != concept.class_prompt:
                raise Error(
                    f"{folder.prompt!r} and {concept.class_prompt!r} would share their class images in {path}. "
                    "Give each concept its own class_data, or none."
                )

    @property
    def prompts(self) -> list[str]:
        """What missing images are generated from."""
        return [folder.prompt for folder in self._folders.values()]

    @cached_property
    def captions(self) -> list[str]:
        """Every caption that a class image has, and the prompts of those that are missing."""
        examples = self._examples()
        return [*self.prompts, *(self._sampler_of(examples).captions() if examples else [])]

    def notes(self, steps_done: int) -> Iterator[str]:
        """What `sampler` is going to generate, and where."""
        for folder in self._folders.values():
            yield from folder.notes(steps_done)

    def sampler(self, model: Model, encodings: Encodings) -> Sampler | None:
        """First generates the images that are missing, with `model` as it was before training."""

        def make_generator() -> SampleGenerator:
            untrained, prompter = model.untrained(), self._data.prompter
            encodings.add_prompts(untrained, filter(None, [*map(prompter.sample, self.prompts), prompter.negative]))
            return SampleGenerator(untrained, self._data, encodings)

        for folder in self._folders.values():
            folder.fill(make_generator)
        # A new image may have a caption file, or choices in its prompt.
        vars(self).pop("captions", None)
        return self._sampler_of(examples) if (examples := self._examples()) else None

    def _examples(self) -> list[Example]:
        in_folders = (example for folder in self._folders.values() for example in folder.examples)
        return [*self._data.dataset.class_examples, *in_folders]

    def _sampler_of(self, examples: list[Example]) -> Sampler:
        config, data = self._config, self._data
        own_order = config.replace(seed=derive_seed(config.seed, "class"))
        sizes = data.hparams, self._size_multiple
        return Sampler(examples, own_order, *sizes, config.prior_weight, data.length_of, data.most_captions)


class _ClassFolder:
    def __init__(self, folder: Path, concept: Config, hparams: Hyperparameters, read_only: bool) -> None:
        self._folder, self._concept, self._hparams, self._read_only = folder, concept, hparams, read_only
        self.prompt, self.wanted = concept.class_prompt or "", concept.class_images

    @cached_property
    def examples(self) -> list[Example]:
        fetch(self._folder)
        files = folder_files(self._folder) if self._folder.exists() else []
        examples = read_class_images(files, "", str(self._folder), self._concept).examples
        examples = [example for example in examples if not self._is_damaged_or_a_copy(example.name)]
        return [replace(example, repeats=1) for example in examples[: self.wanted]]

    def notes(self, steps_done: int) -> Iterator[str]:
        if others := {self._prompt_of(example) for example in self.examples} - {self.prompt}:
            yield warning(
                f"{self._folder} holds class images that were generated for {some_of(map(repr, others))}. "
                "For another class, choose another class_data."
            )
        if not (missing := self.wanted - len(self.examples)):
            return
        if steps_done:
            yield warning(
                f"the run has done {steps_done} steps, but {missing} of its {self.wanted} class images are missing "
                f"from {self._folder}. Those that nbkit generated are made again. If your own were there, "
                f"press {how_to_stop()} and put them back, or the run carries on with others."
            )
        fewer = (
            f" To use only the {len(self.examples)} that are there, set class_images to that." if self._has_own else ""
        )
        yield f"Generating {missing} of {self.wanted} class images into {self._folder}.{fewer}"

    def fill(self, make_generator: Callable[[], SampleGenerator]) -> None:
        if len(self.examples) < self.wanted:
            self._generate({example.name for example in self.examples}, make_generator)
            del self.examples

    @property
    def _has_own(self) -> bool:
        return not all(_GENERATED_NAME.fullmatch(example.name) for example in self.examples)

    def _is_damaged_or_a_copy(self, name: str) -> bool:
        """Checks only pictures that nbkit generated. Decoding alone would miss a flipped bit."""
        if not (match := _GENERATED_NAME.fullmatch(name)):
            return False
        return bool(match[1]) or not read_png(self._folder / name)

    def _prompt_of(self, example: Example) -> str:
        if not _GENERATED_NAME.fullmatch(example.name):
            return self.prompt
        with Image.open(self._folder / example.name) as image:
            return image.info.get(_PROMPT_KEY, self.prompt)

    def _generate(self, present: set[str], make_generator: Callable[[], SampleGenerator]) -> None:
        """A file's name decides its seed, so a stopped run carries on, and a damaged file is made again."""
        if self._read_only:
            raise Error(f"This process does not see the class images in {self._folder}. Use a folder that all share.")
        missing = self.wanted - len(present)
        generator = make_generator()
        names = (name for number in count() if (name := f"class-{number:05}.png") not in present)
        advance("Generating class images", len(present), self.wanted)
        for done, name in enumerate(islice(names, missing), start=len(present) + 1):
            try:
                image = generator.generate(
                    self.prompt, derive_seed(self._concept.seed, name), SampleOptions.plain(self._hparams)
                )
            except NotFiniteError as error:
                raise Error(f"Cannot generate class images: {error}") from None
            (text := PngInfo()).add_text(_PROMPT_KEY, self.prompt)
            image.save(content := io.BytesIO(), "PNG", pnginfo=text)
            if self._concept.class_data and _may_be_the_users(self._folder / name):
                with writing(self._folder / name):
                    set_aside(self._folder / name)
            write_file(self._folder / name, content.getvalue())
            advance("Generating class images", done, self.wanted)


def _may_be_the_users(path: Path) -> bool:
    """A picture that nbkit generated has its prompt right after the PNG's header."""
    try:
        with path.open("rb") as file:
            return bool(start := file.read(64)) and _PROMPT_KEY.encode() not in start
    except OSError:
        return path.exists()
