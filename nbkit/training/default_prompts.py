"""The prompts that a run is tried on where the user gives none."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

from nbkit.config import Config
from nbkit.config.hyperparameters import Goal
from nbkit.data.captions import class_of, without_triggers
from nbkit.data.dataset import Example
from nbkit.data.templates import with_templates


class Probes(NamedTuple):
    """Prompts that no image has as its caption."""

    new_settings: list[str]
    without_trigger: list[str]


def own_prompts(config: Config, examples: Sequence[Example]) -> list[str]:
    """For each concept: its `prompt`, as an image without a caption would get it, or else its first caption."""
    prompts: dict[str, str] = {}
    for example in examples:
        if (source := example.source if config.concepts else "") not in prompts:
            if (own := example.concept or config).prompt:
                example = with_templates(replace(example, caption=own.prompt, has_own_caption=False), own)
            prompts[source] = example.caption or ""
    return list(dict.fromkeys(prompts.values()))


def default_probes(goal: Goal | None, triggers: Sequence[str]) -> Probes:
    if not (goal and triggers):
        return Probes([], [])
    kind = class_of(triggers[0]) or goal.stand_in
    return Probes([*map(str.format, goal.new_settings, cycle(triggers))], [goal.without_trigger.format(kind)])


def with_quality_tags(prompt: str, tags: str | None) -> str:
    """Those that it lacks go first, where the model saw them in training."""
    present = {tag.strip().lower() for tag in prompt.split(",")}
    missing = [tag for tag in tags.split(", ") if tag not in present] if tags else []
    return ", ".join(filter(None, [*missing, prompt]))


def probes_among(prompts: Sequence[str], captions: set[str], triggers: Sequence[str], default: Probes) -> Probes:
    """The user's own prompts say best what the adapter is for."""
    new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in captions]
    plain = [prompt for prompt in new if without_triggers(prompt, triggers) is None]
    return Probes(
        [prompt for prompt in new if prompt not in plain] or default.new_settings, plain or default.without_trigger
    )
