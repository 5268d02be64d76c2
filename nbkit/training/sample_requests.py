"""What a gallery samples: each prompt with its seed and options, and for an edit the images that it starts from.

A prompt may end in kohya's options, as in "a toy --w 768 --h 512 --d 1 --s 20 --l 4 --n blurry".
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.config.privacy import without_paths
from nbkit.data.crops import Size, crop_to, nearest_bucket
from nbkit.data.edits import MOST_REFERENCES
from nbkit.data.images import as_rgba, read_image
from nbkit.data.sampler import Variants
from nbkit.errors import Error
from nbkit.families.base import Family
from nbkit.families.text import Prompt
from nbkit.objectives import objective_of

ImagePaths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
# The pairs that an edit's gallery shows.
TRAINING_PAIRS, HELD_OUT_PAIRS = 1, 2
_NAMES_AN_IMAGE = re.compile(r"[ai]|[ce]i|cn|ref|ctrl_img(?:_\d)?")
_TAKES_A_NUMBER = r"[whdslgmf]|seed|steps|cfg|network_multiplier|gr|fs|ctr|rcfg|frames|num_frames|fps|ctrl_idx"
_FIRST_OPTION = re.compile(
    rf"\s--(?:(?:{_TAKES_A_NUMBER})\s+-?[\d.]+(?=\s|$)|(?:n|n2|p2|ss|{_NAMES_AN_IMAGE.pattern})\s)", re.IGNORECASE
)
# ai-toolkit also spells some out.
_LETTERS = {"seed": "d", "steps": "s", "cfg": "l"}
_SAMPLERS = {"k_euler": "euler", "k_euler_a": "euler_a", "dpmsolver++": "dpmpp_2m"}


@dataclass(frozen=True)
class Reference:
    """The images that an edit starts from, in order and all of one size."""

    name: str
    images: tuple[Image.Image, ...]


@dataclass(frozen=True)
class SampleOptions:
    """How a picture is generated, beside its prompt and seed."""

    width: int
    height: int
    steps: int
    guidance: float
    negative: Prompt | None = None
    sampler: str | None = None
    reference: Reference | None = None

    @classmethod
    def plain(cls, hparams: Hyperparameters) -> "SampleOptions":
        return cls(hparams.resolution, hparams.resolution, hparams.sample_steps, hparams.sample_guidance)

    @classmethod
    def of(cls, config: Config, hparams: Hyperparameters, family: Family) -> "SampleOptions":
        """Those of the gallery. Raises if this model cannot follow them."""
        width, height = config.sample_width or hparams.resolution, config.sample_height or hparams.resolution
        if width % (multiple := family.size_multiple) or height % multiple:
            nearest = " x ".join(str(max(multiple, side - side % multiple)) for side in (width, height))
            raise Error(f"A sample's width and height must be multiples of {multiple} for this model. Try {nearest}.")
        if config.sampler and (objective := objective_of(config)).scheduler:
            raise Error(f"This {objective.title or 'result'} has a sampler of its own. Leave sampler out.")
        if config.sampler and config.sampler not in family.samplers:
            raise Error(f"{family.title} has a sampler of its own. Leave sampler out.")
        if (negative := config.sample_negative_prompt) and not family.takes_negative_prompt:
            raise Error(f"{family.title} takes no negative prompt. Leave it out.")
        guidance = hparams.sample_guidance if config.sample_guidance is None else config.sample_guidance
        if negative and guidance <= (off := family.unguided):
            raise Error(
                f"A negative prompt needs a sample_guidance above {off:g}. Raise that, or leave the prompt out."
            )
        # The stock pipelines skip no layer for a negative prompt.
        prompt = Prompt(negative) if negative else None
        return cls(width, height, config.sample_steps or hparams.sample_steps, guidance, prompt, config.sampler)


@dataclass(frozen=True)
class SampleRequest:
    prompt: str
    seed: int
    options: SampleOptions
    # What the user should know of it.
    notes: tuple[str, ...] = ()
    strength: float = 1.0


def split_options(text: str) -> tuple[str, dict[str, str]]:
    """The prompt, and its options by their letters. A text with none that a trainer knows is all prompt."""
    if not _FIRST_OPTION.search(text):
        return text, {}
    prompt, *options = re.split(r"\s--(?=[A-Za-z])", text)
    pairs = (re.split(r"\s+", f"{option} ", maxsplit=1) for option in options)
    return prompt.strip(), {_LETTERS.get(name.lower(), name.lower()): value.strip() for name, value in pairs}


class SampleRequests:
    """`family` and `hparams` are those of the model that generates the samples."""

    def __init__(self, config: Config, hparams: Hyperparameters, family: Family) -> None:
        # Each request copies the config, which must not cost as much as all of its prompts.
        self._config, self._hparams, self._family = config.replace(sample_prompts=()), hparams, family
        self.gallery: list[SampleRequest] = []
        self._strengths = objective_of(config).sample_strengths

    def add(self, prompt: str, given: dict[str, str], reference: Reference | None = None) -> None:
        seed = self._config.seed + len(self.gallery) // len(self._strengths)
        first = self.request(without_paths(prompt), given, seed, reference)
        if first.prompt != prompt:
            note = f'"{prompt}" is sampled without its path, since samples get passed on. No file is read for a prompt.'
            first = replace(first, notes=(*first.notes, note))
        seeds = range(first.seed, first.seed + self._config.samples_per_prompt)
        self.gallery += [replace(first, seed=seed, strength=each) for seed in seeds for each in self._strengths]

    def add_edits(
        self, prompts: Sequence[tuple[str, dict[str, str]]], training: list[Variants], held_out: list[Variants]
    ) -> None:
        """Each prompt on each pair that is shown. Without any prompt, a pair gets its own caption."""
        for images, most, suffix in ((training, TRAINING_PAIRS, ""), (held_out, HELD_OUT_PAIRS, ", held out")):
            for pair in [each for each in images if each.example.references][:most]:
                whole = (each.image_in(self._family.latents.mode) for each in pair.example.references)
                reference = Reference(pair.example.label + suffix, (*map(pair.crops[0].apply, whole),))
                for prompt, given in prompts or [(pair.captions[0], {})]:
                    self.add(prompt, given, reference)

    def reference(self, given: ImagePaths | None) -> Reference | None:
        """The images in those files, cropped to the first one's bucket. If None, those of the first sample."""
        if given is None:
            return self.gallery[0].options.reference
        if not self._family.facts.takes_references:
            raise Error(f"reference is for models that learn edits, and {self._family.title} does not. Leave it out.")
        paths = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        if not 1 <= len(paths) <= MOST_REFERENCES:
            raise Error(f"reference takes 1 to {MOST_REFERENCES} images, and this list has {len(paths)}.")
        read = [_read_reference(path, self._family.latents.mode) for path in paths]
        frame = nearest_bucket(read[0][1], self._hparams.resolution, self._family.size_multiple)
        images = tuple(crop_to(size, frame, flipped=False).apply(image) for image, size in read)
        return Reference(" + ".join(Path(path).name for path in paths), images)

    def request(
        self, prompt: str, given: dict[str, str], seed: int, reference: Reference | None, **settings: Any
    ) -> SampleRequest:
        """`given` are kohya's options, which `settings` outrank. An edit's default size is its reference's."""
        given, config = dict(given), self._config
        if reference:
            width, height = reference.images[0].size
            config = config.replace(
                sample_width=config.sample_width or width, sample_height=config.sample_height or height
            )
        try:
            if "d" in given and (chosen := _number(given, "d", int)) >= 0:
                seed = chosen % 2**62
            settings = self._settings_of(given) | settings
            usual = config.sample_negative_prompt or self._usual_negative(settings)
            negative = settings.pop("sample_negative_prompt", usual)
            config = config.replace(**settings, sample_negative_prompt=without_paths(negative) or None)
            options = SampleOptions.of(config, self._hparams, self._family)
        except Error as error:
            raise Error(f'The sample of "{prompt}" cannot be generated. {error}') from None
        return SampleRequest(prompt, seed, replace(options, reference=reference), tuple(map(_unfollowed, given)))

    def _usual_negative(self, settings: dict[str, Any]) -> str | None:
        """Nobody asked for it, so it is no mistake where it can have no effect."""
        is_guided = settings.get("sample_guidance", self._hparams.sample_guidance) > self._family.unguided
        return self._hparams.usual_negative_prompt if is_guided and self._family.takes_negative_prompt else None

    def _settings_of(self, given: dict[str, str]) -> dict[str, Any]:
        """Takes those that this model can follow out of `given`."""
        family, settings = self._family, dict[str, Any]()
        for name, setting in (("w", "sample_width"), ("h", "sample_height")):
            if name in given:
                settings[setting] = _number(given, name, int) // family.size_multiple * family.size_multiple
        if "s" in given:
            settings["sample_steps"] = _number(given, "s", int)
        if "g" in given and not family.takes_negative_prompt:
            settings["sample_guidance"] = _number(given, "g", float)
        elif "l" in given:
            # kohya's scale is ordinary classifier-free guidance, which 1 turns off.
            settings["sample_guidance"] = max(0, _number(given, "l", float) - 1 + family.unguided)
        if settings.get("sample_guidance", self._hparams.sample_guidance) <= family.unguided:
            if "sample_guidance" in settings:
                settings["sample_negative_prompt"] = None
        elif "n" in given and family.takes_negative_prompt:
            settings["sample_negative_prompt"] = given.pop("n") or None
        sampler = given.get("ss", "").lower()
        if (sampler := _SAMPLERS.get(sampler, sampler)) in family.samplers and not objective_of(self._config).scheduler:
            settings["sampler"] = sampler
            del given["ss"]
        return settings


def _read_reference(path: str | os.PathLike[str], mode: str) -> tuple[Image.Image, Size]:
    try:
        with Path(path).expanduser().open("rb") as file:
            return read_image(file, convert=as_rgba if mode == "RGBA" else None)
    except (OSError, TypeError, ValueError) as error:
        raise Error(f"reference must be the path of an image, and {path} cannot be read: {error}") from None


def _unfollowed(option: str) -> str:
    if _NAMES_AN_IMAGE.fullmatch(option):
        return f"A prompt's --{option} is left out. An edit's gallery starts from the run's own references."
    return f"A prompt's --{option} has no effect with this model and guidance."


def _number(given: dict[str, str], name: str, kind: type) -> Any:
    try:
        return kind(value := given.pop(name))
    except ValueError:
        raise Error(f"--{name} takes a {'whole ' if kind is int else ''}number, not {value!r}.") from None
