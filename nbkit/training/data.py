"""What a run shows the model: its training and validation images, their captions, and the sample prompts."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, replace
from functools import partial
from itertools import chain, product
from typing import Any

from nbkit.adapters.tokens import Placeholders
from nbkit.config import Config
from nbkit.config.hyperparameters import length_factor
from nbkit.data.captions import shared_tags, trigger_of, triggers_of, without_triggers
from nbkit.data.copies import copy_photos
from nbkit.data.crops import Crop
from nbkit.data.dataset import Dataset, Example
from nbkit.data.findings import with_findings, without_references
from nbkit.data.images import on_white
from nbkit.data.reading import blank_example, read_data, read_sources
from nbkit.data.sampler import Sampler, TrainingItem, Variants
from nbkit.data.templates import with_trigger
from nbkit.errors import Error, label, some_of
from nbkit.events import warning
from nbkit.families.base import Family
from nbkit.families.text import Picture, Prompt, Prompter
from nbkit.loading.components import load_tokenizer
from nbkit.objectives import objective_of
from nbkit.seeds import derive_seed, digest
from nbkit.storage.checkpoints import Details
from nbkit.storage.resume import Start
from nbkit.storage.run import Run
from nbkit.storage.samples import reference_file
from nbkit.storage.settings import LOCATIONS, portable_settings
from nbkit.training.default_prompts import Probes, default_probes, own_prompts, probes_among, with_quality_tags
from nbkit.training.sample_requests import ImagePaths, SampleOptions, SampleRequest, SampleRequests, split_options

# From this many images, a tenth is held out.
ENOUGH_TO_HOLD_OUT, MOST_HELD_OUT = 20, 8
# How many training images give the validation loss, if none is held out.
TRAINING_IMAGES = 4
# The forward passes of one validation loss: a third of what one guided sample takes.
VALIDATION_ITEMS = 16
# The limits on draws of tags and wildcards, each of which is encoded before the first step.
MOST_CAPTIONS, CAPTION_CACHE_BYTES = 4096, 10**9


class TrainingData:
    def __init__(
        self,
        dataset: Dataset,
        config: Config,
        family: Family,
        sample_family: Family,
        started: Details | None = None,
        gpus: int = 1,
    ) -> None:
        """`sample_family` is that of the model that generates the samples. `started` is the run's checkpoint."""
        if not family.facts.takes_references:
            dataset = without_references(dataset, family.title)
        self.most_references = max((len(example.references) for example in dataset.examples), default=0)
        self._is_distilled = family.is_distilled
        self.config, placeholders = config, Placeholders(config)
        self.objective = objective = objective_of(config)
        self._triggers = triggers_of(config, dataset.examples) if objective.needs_images else []
        self.trigger = ", ".join(self._triggers) or None
        written = dataset.examples if objective.needs_images else [blank_example(objective.own_caption)]
        examples = [_with_new_tokens(example, placeholders) for example in written]
        examples, held_out = hold_out(examples, config) if objective.learns_subject else (examples, [])
        length = length_factor(len(examples), len(self._triggers))
        kept = None
        if started and started.step and started.model == family.identity:
            kept = family.kept_defaults(config, started.config, started.settings)
        epoch = sum(example.repeats for example in examples)
        self.hparams = hparams = objective.hyperparameters(family, length, epoch, gpus, kept)
        self.dataset = with_findings(dataset, config, hparams.resolution, family.size_multiple)

        # The tokenizers of the text encoders that learn, with any new tokens added.
        self.tokenizers = _trained_tokenizers(family, config)
        self.prompter = prompter = Prompter(
            family.text_encoders,
            lambda encoder: self.tokenizers.get(encoder.name) or family.tokenizer(encoder.tokenizer),
            config.caption_tokens // family.text_encoders[0].token_limit if family.reads_long_captions else 1,
            family.skipped_layers(config.clip_skip),
            family.negative_prompt(),
        )
        shapes = family.prompt_shapes(max(self.length_of(example.caption or "") for example in examples))
        # In 16 bits, whatever this machine uses, so that a run has the same captions everywhere.
        self.most_captions = min(MOST_CAPTIONS, CAPTION_CACHE_BYTES // (2 * sum(map(math.prod, shapes.values()))))
        self._expanded_triggers = [*map(placeholders.expand, self._triggers)]
        # A trigger that is guessed from the captions may be "1girl", with the real one after it.
        is_guessed = self._triggers and not (config.concepts or trigger_of(config, []))
        taken_out = [*self._expanded_triggers, *(shared_tags(each.caption for each in examples) if is_guessed else ())]
        # An edit's caption is an instruction, which has no class.
        plain = {each.caption or "" for each in examples if not each.references}
        self._class_captions = {caption: without_triggers(caption, taken_out) for caption in plain}
        limits = self.length_of, self.most_captions
        self.sampler = Sampler(examples, config, hparams, family.size_multiple, 1.0, *limits, self._class_caption)
        of_class_images = [example.caption or "" for example in dataset.class_examples]
        self.most_windows = max(map(prompter.windows_read, [*self.sampler.captions(), *of_class_images]))

        self.held_out, validated = len(held_out), self._validated(held_out, family)
        self.validation = _validation_items(validated, config.seed) if objective.learns_subject else []
        self.samples, self.probes = self._tried_on(sample_family, written, validated if held_out else [])

        self.notes = [*self._caption_notes(examples)]
        if held_out:
            names = some_of(sorted(example.label for example in held_out))
            self.notes.append(f"Held out, to see overfitting by: {names}. To train on them too, set held_out to 0.")
        if hparams.quality_tags and not config.sample_prompts and hparams.sample_every != 0:
            self.notes.append(
                f'The gallery prompts this model as its makers advise, with "{hparams.quality_tags}". '
                "For other prompts, set sample_prompts."
            )
        self.notes += [note for request in self.samples.gallery for note in request.notes]
        captions = {each.example.label: max(each.captions, key=len) for each in self.sampler.variants}
        self.notes += prompter.truncation_notes(captions, [request.prompt for request in self.samples.gallery])

    def _class_caption(self, example: Example) -> str | None:
        caption = None if example.references else self._class_captions[example.caption or ""]
        if caption is not None and (goal := self.objective.goal) and goal.preserved:
            return goal.preserved[derive_seed(0, example.picture_digest) % len(goal.preserved)]
        return caption

    def _validated(self, held_out: Sequence[Example], family: Family) -> list[Variants]:
        """The images that give the validation loss."""
        config = self.config
        if not held_out:
            return _in_seeded_order(self.sampler, config.seed)[:TRAINING_IMAGES]
        crop = "center" if config.crop == "random" else config.crop
        unaugmented = config.replace(shuffle_tags=False, tag_dropout=0, wildcards=False, crop=crop)
        plain = [replace(example, concept=None, templates=()) for example in held_out]
        return _in_seeded_order(Sampler(plain, unaugmented, self.hparams, family.size_multiple), config.seed)

    def _tried_on(
        self, family: Family, written: Sequence[Example], held_out: list[Variants]
    ) -> tuple[SampleRequests, Probes]:
        """The gallery's prompts, and the signals'. `written` are the examples with their placeholders."""
        config, objective = self.config, self.objective
        default = default_probes(None if self.most_references else objective.goal, self._triggers)
        default = Probes(*([*map(self.filled_in, prompts)] for prompts in default))
        own = (
            [*map(self.filled_in, own_prompts(config, written))] if objective.needs_images else [objective.own_caption]
        )
        requests = self._gallery_requests(family, held_out, [*own, *chain(*default)])
        is_taught = any(caption is not None for caption in self._class_captions.values())
        # The signals compare with the base model, which a full fine-tune no longer has.
        if not (any(default) and is_taught) or config.is_full_fine_tune:
            return requests, Probes([], [])
        # The signals compare prompts with captions, which get no quality tags.
        shown = [each.prompt for each in requests.gallery] if config.sample_prompts else [*chain(*default)]
        return requests, probes_among(shown, {*own, *self._class_captions}, self._expanded_triggers, default)

    def _caption_notes(self, examples: Sequence[Example]) -> Iterator[str]:
        if draws := self.sampler.draws_reused:
            yield f"A caption has {draws} draws of its tags and choices, since each takes room in the cache."
        if not self.hparams.preservation:
            return
        held = next((caption for caption in map(self._class_caption, examples) if caption is not None), None)
        if held is not None:
            example = f', such as "{held[:80]}",' if held else ""
            triggers = " or ".join(f'"{trigger}"' for trigger in self._triggers)
            yield (
                f"The trigger is {triggers}. Output preservation holds captions without it{example} to the base model. "
                "If that is not your trigger, set trigger."
            )
        elif not self.most_references:
            note = "preservation has no effect, because no caption has a trigger to take out. Set trigger."
            yield warning(note) if self.config.preservation else f"Output {note}"

    def _gallery_requests(self, family: Family, held_out: list[Variants], defaults: list[str]) -> SampleRequests:
        config = self.config
        usual = objective_of(config.replace(sample_model=None)).hyperparameters(family)
        negative = None if config.sample_prompts else self.hparams.usual_negative_prompt
        usual = replace(usual, resolution=self.hparams.resolution, usual_negative_prompt=negative)
        requests = SampleRequests(config, usual, family)
        given = [(self.filled_in(text), options) for text, options in map(split_options, config.sample_prompts)]
        requests.add_edits(given, _in_seeded_order(self.sampler, config.seed), held_out)
        if not requests.gallery:
            for prompt, options in given or [
                (with_quality_tags(text, self.hparams.quality_tags), {}) for text in defaults
            ]:
                requests.add(prompt, options)
        return requests

    def lacks_trigger(self, prompt: str) -> bool:
        """Whether it is meant to stay as the base model has it."""
        return bool(self._triggers) and without_triggers(prompt, self._expanded_triggers) is None

    def length_of(self, caption: str) -> int:
        return self.prompter.caption(caption).windows

    def filled_in(self, prompt: str) -> str:
        """A sample's prompt with the first concept's trigger for [trigger], and new tokens for placeholders."""
        return Placeholders(self.config).expand(with_trigger(prompt, next(iter(self._triggers), None)))

    def trial_request(
        self, prompt: str, seed: int | None, reference: ImagePaths | None, settings: Mapping[str, Any]
    ) -> SampleRequest:
        """For a prompt that the user tries. A setting that is None is the gallery's, and an empty one is off."""
        if not isinstance(prompt, str) or not (seed is None or (isinstance(seed, int) and 0 <= seed < 2**63)):
            raise Error('Give a prompt, and a whole number as the seed: draw("sks toy on a beach", seed=1).')
        changes = {name: None if value == "" else value for name, value in settings.items() if value is not None}
        (prompt, options), start = split_options(prompt), self.samples.reference(reference)
        request = self.samples.request(self.filled_in(prompt), options, self.config.seed, start, **changes)
        return request if seed is None else replace(request, seed=seed)

    def images(self) -> list[tuple[Example, Crop]]:
        """Every image and crop that the run encodes, except class images."""
        return [*self.sampler.images(), *((item.example, item.crop) for item in self.validation)]

    def prompts(self) -> list[Prompt]:
        """Every prompt that the run gives its text encoders, except the captions of class images."""
        prompts = [*map(self.prompter.caption, [*self.sampler.captions(), *chain(*self.probes)])]
        prompts += [self.caption_of(item.example, item.crop, item.caption) for item in self.validation]
        for edit in (each for each in self.sampler.variants if each.example.references):
            pairs = product(edit.crops, [*edit.captions, *([""] if edit.caption_dropout else [])])
            prompts += [self.caption_of(edit.example, crop, caption) for crop, caption in pairs]
        prompts += [
            prompt for each in self.samples.gallery for prompt in self.sample_prompts(each.prompt, each.options)
        ]
        return [*prompts, *self.objective.prompts(self.prompter).values(), *filter(None, [self.prompter.negative])]

    def caption_of(self, example: Example, crop: Crop, caption: str) -> Prompt:
        return self.prompter.beside(self.prompter.caption(caption), (_seen(each, crop) for each in example.references))

    def sample_prompts(self, text: str, options: SampleOptions) -> list[Prompt]:
        """The prompt, and any negative one."""
        prompts = filter(None, [self.prompter.sample(text), options.negative or self.prompter.negative])
        images = options.reference.images if options.reference else ()
        pictures = [Picture(reference_file(each), each.size, partial(on_white, each)) for each in images]
        return [self.prompter.beside(prompt, pictures) for prompt in prompts]

    def settings(self) -> dict[str, Any]:
        """The config with every default filled in, as a checkpoint records it."""
        config, layers = self.config, sorted(set(self.hparams.target_layers))
        derived: dict[str, Any] = {
            "alpha": config.alpha or config.rank,
            "target_layers": layers,
            "trigger": self.trigger,
            "is_distilled": self._is_distilled,
        }
        if self.most_references:
            derived["has_references"] = True
        locations = {
            name: value for name, value in portable_settings(config).items() if name in {*LOCATIONS, "concepts"}
        }
        return config.model_dump(mode="json", exclude={"output"}) | asdict(self.hparams) | derived | locations


def _seen(reference: Example, crop: Crop) -> Picture:
    key = digest(reference.content_digest, astuple(crop))
    return Picture(key, crop.size, lambda: crop.apply(reference.image))


def read_captioned(config: Config) -> Dataset:
    """The run's images. Raises unless each has a caption, and each placeholder is in one."""
    if not objective_of(config).needs_images:
        return read_data(config)
    dataset, placeholders = read_sources(config), Placeholders(config)
    if not dataset.examples:
        raise Error("Every photo has been dropped from this run. Bring one back in the preview.")
    if uncaptioned := [example.label for example in dataset.examples if example.caption is None]:
        raise Error(
            f"There is no caption for {some_of(uncaptioned)}. Set {label('prompt')}, for example to "
            '"a photo of sks toy", or put a .txt file of the same name beside each image.'
        )
    texts = [text for example in dataset.examples for text in example.templates or [example.caption or ""]]
    for word, tokens in placeholders.meanings.items():
        if not any(tokens in placeholders.expand(text) for text in texts):
            raise Error(
                f"No caption has the placeholder {word!r}, so nothing would teach it. "
                f'Put it in prompt or in the caption files, as in "a photo of {word}".'
            )
    return dataset


def open_run_folder(run: Run, config: Config, start: Start) -> list[str]:
    """With all that a later runtime needs to read the same data. Returns what the user should know."""
    notes = run.open_for_writing(config, start.folder_existed, bool(start.checkpoint and start.checkpoint.details.step))
    if run.writer.on_hub and not run.read_only:
        notes += copy_photos(portable_settings(config), run.path, run.writer.on_hub.mirror.root)
    return notes


def _trained_tokenizers(family: Family, config: Config) -> dict[str, Any]:
    tokenizers, tokens = {}, Placeholders(config).tokens
    for encoder in family.trained_encoders(config):
        tokenizers[encoder.name] = load_tokenizer(family.source, encoder.tokenizer)
        if tokenizers[encoder.name].add_tokens(tokens) != len(tokens):
            raise Error(f"{config.model} already has a token such as <s0>. Train on a model without added tokens.")
    return tokenizers


def _with_new_tokens(example: Example, placeholders: Placeholders) -> Example:
    templates = tuple(map(placeholders.expand, example.templates))
    return replace(example, caption=placeholders.expand(example.caption or ""), templates=templates)


def hold_out(examples: Sequence[Example], config: Config) -> tuple[list[Example], list[Example]]:
    """Split into training and validation images. The split ignores the seed, and a new image seldom changes it."""
    pictures = Counter(example.picture_digest for example in examples)
    groups = Counter((example.source, example.repeats) for example in examples)
    # A duplicate would be trained on after all, and a small group may be a concept of its own.
    candidates = [example for example in examples if pictures[example.picture_digest] == 1]
    if (count := config.held_out) is None:
        candidates = [
            example for example in candidates if groups[example.source, example.repeats] >= ENOUGH_TO_HOLD_OUT // 2
        ]
        count = min(MOST_HELD_OUT, len(pictures) // 10, len(candidates))
        if len(pictures) < ENOUGH_TO_HOLD_OUT:
            count = 0
    if not count:
        return list(examples), []
    if count > (most := min(len(candidates), len(examples) - 1)):
        raise Error(
            f"held_out is {count}, and these images allow {most} at most: one must be left to train on, and an image "
            "that is there twice cannot be held out. Lower held_out."
        )
    held = sorted(candidates, key=lambda example: example.picture_digest)[:count]
    held_digests = {example.picture_digest for example in held}
    return [example for example in examples if example.picture_digest not in held_digests], held


def _in_seeded_order(sampler: Sampler, seed: int) -> list[Variants]:
    """Each image once, at the largest resolution."""
    largest: dict[str, Variants] = {}
    for variants in sampler.variants:
        largest.setdefault(variants.example.label, variants)
    return sorted(largest.values(), key=lambda variants: digest(seed, variants.example.picture_digest))


def _validation_items(images: list[Variants], seed: int) -> list[TrainingItem]:
    """The same images, noise and timesteps every time, so that the loss can be compared from step to step."""
    levels = max(2, VALIDATION_ITEMS // len(images))
    return [
        TrainingItem(
            seed=derive_seed(seed, "validation", variants.example.picture_digest, level),
            weight=1.0,
            example=variants.example,
            crop=variants.crops[0],
            caption=variants.captions[0],
            # Spread evenly over all of the items, so that no two share a timestep.
            quantile=(level + (number + 0.5) / len(images)) / levels,
        )
        for number, variants in enumerate(images)
        for level in range(levels)
    ]
