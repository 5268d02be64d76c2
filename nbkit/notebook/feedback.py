"""What the form says of its settings: mistakes, cautions, and what Run all would do."""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbkit import demo, markup, runtime
from nbkit.config import Config
from nbkit.config.schema import (
    FLOW,
    MASK_KEYWORDS,
    about,
    is_remote,
    reference_folders,
    rivals_set,
    sources_of,
    text_encoder_files,
)
from nbkit.config.validation import SettingsError
from nbkit.data.captions import has_word, trigger_of
from nbkit.data.reading import concepts_of
from nbkit.families import guess_family
from nbkit.notebook.sources import DATASETS_URL
from nbkit.objectives import objective_of
from nbkit.storage.inputs import exists
from nbkit.storage.missing import remedy_for
from nbkit.storage.run import RunSummary
from nbkit.storage.settings import portable_settings

# The labels of the form's first view. Every other setting is labelled with its name.
LABELS = {"output": "Run name", "goal": "Goal", "model": "Model", "prompt": "Trigger prompt", "data": "Photos"}
_MISSING = {"data": "Upload photos, or choose a folder, under Photos.", "model": "Choose a Model."}


@dataclass
class Feedback:
    # None while there are mistakes.
    config: Config | None = None
    # Each by its setting. A mistake stops Run all at the form, and a refusal at the trainer.
    mistakes: dict[str, str] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    cautions: dict[str, str] = field(default_factory=dict)
    # What Run all would do, and a colour for that.
    state: tuple[str, str] = ("", "")


def feedback_on(settings: dict[str, Any], run: RunSummary | None, known_sources: Collection[str]) -> Feedback:
    """`known_sources` come from code or from a stored run, so a Hugging Face id among them is no typing mistake."""
    feedback = Feedback()
    try:
        config = Config(**settings)
    except SettingsError as error:
        feedback.mistakes = {name: _in_the_forms_words(name, message, settings) for name, message in error.problems}
    else:
        feedback.mistakes = dict(_mistyped_sources(config, known_sources))
        feedback.cautions = dict(_cautions(config, run))
    if feedback.mistakes:
        feedback.state = f"Fix this before training: {_labels(feedback.mistakes)}.", markup.BAD
        return feedback
    feedback.config = config
    feedback.refusals = dict(_refusals(config, run)) if run and run.step else {}
    state, colour = _state(config, run, feedback.refusals)
    feedback.state = " ".join([state, *dict(_outranked(config)).values()]), colour
    return feedback


def applies(name: str, config: Config) -> bool:
    """Whether the setting has an effect. The family is guessed from the model's name."""
    only = about(name).only
    if not about(name).when(config):
        return False
    if only is None or getattr(config, name) != Config.model_fields[name].default:
        return True
    facts = guess_family(config.model)
    return facts is None or facts.is_flow == (only == FLOW)


def _state(config: Config, run: RunSummary | None, refusals: dict[str, str]) -> tuple[str, str]:
    if not run or not run.step:
        return f"A new run, kept in {config.output}.", markup.ACCENT
    name, steps = run.folder.name, run.steps_with(config)
    if refusals:
        remedy = "Set that back, or change the Run name to start a new run."
        return f"{name} cannot carry on from step {run.step} with another {_labels(refusals)}. {remedy}", markup.BAD
    length = steps or (f"{config.epochs} epochs" if config.epochs else "the model's usual number")
    if _goes_back(config, run):
        return f"{name}: going back to step {config.back_to_step} of {length}.", markup.CAUTION
    if not steps:
        return f"{name}: resuming at step {run.step} of {length}, if that many are not done yet.", markup.GOOD
    if run.step >= steps:
        setting = "epochs" if config.epochs and not config.steps else "steps"
        return f"{name}: finished at step {run.step}. Raise {setting}, or press New run.", markup.GOOD
    return f"{name}: resuming at step {run.step} of {steps}.", markup.GOOD


def _refusals(config: Config, run: RunSummary) -> Iterator[tuple[str, str]]:
    if _goes_back(config, run) and config.back_to_step == 0:
        return
    now = config.model_dump(mode="json") | portable_settings(config)
    if config.target_layers:
        now["target_layers"] = sorted(set(config.target_layers))
    now["alpha"] = config.alpha or config.rank
    for name, declared in Config.model_fields.items():
        given = run.given.get(name, None if declared.is_required() else declared.default)
        was = run.settings.get(name, given)
        if about(name).on_resume != "refused" or any(_same(now[name], each) for each in (given, was)):
            continue
        # A model is known by its weights, so its folder may move.
        has_moved = name == "model" and not is_remote(config.model) and Path(str(was)).name == Path(config.model).name
        if not has_moved and not (name == "alpha" and config.alpha is given is None):
            yield name, f"This run started with {was if name == 'model' else repr(was)}, and cannot change it."


def _cautions(config: Config, run: RunSummary | None) -> Iterator[tuple[str, str]]:
    sources = [location for location, _ in sources_of(config) if objective_of(config).needs_images]
    if config.model == demo.NAME and sources and sources != [demo.NAME]:
        yield "model", "The demo model generates only tiny shapes, and cannot learn your photos. Choose a real one."
    if config.model != demo.NAME and demo.NAME in sources:
        yield "data", "These are the demo's mushrooms. Upload your own photos."
    if is_remote(config.model) and not (config.allow_cpu or runtime.seems_to_have_a_gpu()):
        yield "model", f"There is no GPU here. {runtime.how_to_get_a_gpu()}"
    yield from _outranked(config)
    has_prompts = all(each.prompt for each in concepts_of(config))
    if objective_of(config).learns_subject and not has_prompts and sources != [demo.NAME]:
        yield "prompt", 'Without one, every photo needs a caption of its own. Write one such as "a photo of sks toy".'
    if run and run.step and not _same(config.data, run.config.data):
        yield "data", "This run started with other images. For a new subject, change the Run name."
    if run and run.step and config.prompt != run.given.get("prompt"):
        yield "prompt", "The steps so far learned another prompt. For a new subject, change the Run name."
    trigger, prompts = trigger_of(config, []), config.sample_prompts
    if trigger and prompts and not any(has_word(each, trigger) or "[" in each for each in prompts):
        yield "prompt", f'No sample prompt has "{trigger}". See sample_prompts, under More settings.'
    partners = [
        each for concept in concepts_of(config) for each in (concept.masks, *reference_folders(concept)) if each
    ]
    places = {"model": [config.model], "vae": [config.vae or ""], "text_encoder": [*text_encoder_files(config)]}
    for name, locations in (places | {"data": [*partners, *sources]}).items():
        for location in filter(None, locations):
            if location not in (demo.NAME, *MASK_KEYWORDS) and not is_remote(location) and not exists(location):
                yield name, f"There is nothing at {location}. {remedy_for(location)}"


def _outranked(config: Config) -> Iterator[tuple[str, str]]:
    for first, second in rivals_set(config):
        yield second, f"{second} is ignored, because {first} is also set. Empty one of them."


def _mistyped_sources(config: Config, known: Collection[str]) -> Iterator[tuple[str, str]]:
    """A folder such as Pictures/toy looks just like a dataset's id, so in the form a dataset needs its URL."""
    for location, _ in sources_of(config):
        if is_remote(location) and "://" not in location and location not in known:
            remedy = f"{remedy_for(location)} For a dataset, give its URL: {DATASETS_URL}…"
            yield "data", f"There is no folder at {location}. {remedy}"


def _in_the_forms_words(name: str, message: str, settings: dict[str, Any]) -> str:
    if name not in settings and name in _MISSING:
        return _MISSING[name]
    return LABELS[name] + message.removeprefix(name) if name in LABELS and message.startswith(name) else message


def _labels(names: Iterable[str]) -> str:
    return ", ".join(LABELS.get(name, name) for name in names)


def _goes_back(config: Config, run: RunSummary) -> bool:
    return config.back_to_step is not None and config.back_to_step != run.settings.get("back_to_step")


def _same(first: object, second: object) -> bool:
    return json.dumps(first) == json.dumps(second) or first == second
