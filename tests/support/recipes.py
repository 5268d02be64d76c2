"""The recipes, and a short list of runs that holds every pair of choices that can work together."""

from itertools import combinations, product
from typing import NamedTuple

import pytest

from nbkit.demo.tiny_models import FAMILIES

WITH_QWEN = ["klein", "z-image", "flux3", "qwen-image", "anima", "krea"]
FLOW = ["flux-dev", "flux-schnell", *WITH_QWEN]
BRIEF = {"resolution": 16, "sample_steps": 1, "preservation": 0, "likeness": False}
RECIPES = {
    "lora": {},
    "dora": {"adapter": "dora", "adapter_dropout": 0.1, "alpha": 3},
    "locon": {"adapter": "dora", "adapt_convolutions": True, "ema": True},
    "text": {"train_text_encoder": True, "text_encoder_fraction": 0.5, "adapter_dropout": 0.1, "alpha": 3},
    "text-dora": {"train_text_encoder": True, "adapter": "dora"},
    "prior": {"class_prompt": "a toy", "class_images": 2},
    "pivotal": {"placeholders": ["sks"]},
    "full": {"adapter": "none", "ema": True},
    "full-text": {"adapter": "none", "train_text_encoder": True},
    "lcm": {"lcm": True},
}
AXES = {
    "family": sorted(FAMILIES),
    "recipe": list(RECIPES),
    "precision": ["fp32", "fp16", "bf16"],
    "base_weights": ["full", "fp8", "nf4"],
    "optimizer": ["adamw", "adamw8bit", "prodigy"],
}
IMPOSSIBLE = [
    *({family, recipe} for family in FLOW for recipe in ("locon", "lcm")),
    *({family, recipe} for family in WITH_QWEN for recipe in ("text", "text-dora", "pivotal", "full-text")),
    *({recipe, quantization} for recipe in ("full", "full-text") for quantization in ("fp8", "nf4")),
]


def with_qwen(*quick):
    """These families as parameters. The others are left to `make test-all`."""
    return [pytest.param(family, marks=[] if family in quick else pytest.mark.slow) for family in WITH_QWEN]


class Case(NamedTuple):
    family: str
    recipe: str
    precision: str
    base_weights: str
    optimizer: str

    @property
    def settings(self):
        choices = {"precision": self.precision, "base_weights": self.base_weights, "optimizer": self.optimizer}
        return choices | RECIPES[self.recipe]

    @property
    def can_work(self):
        return {self.family, self.recipe} not in IMPOSSIBLE and {self.recipe, self.base_weights} not in IMPOSSIBLE


def pairs(choices):
    return set(combinations(choices.items(), 2))


def covering(cases, features):
    """A few of the cases, which between them have every feature that any of them has."""
    candidates = {case: features(case) for case in cases}
    uncovered, chosen = set().union(*candidates.values()), []
    while uncovered:
        chosen.append(max(candidates, key=lambda case: len(candidates[case] & uncovered)))
        uncovered -= candidates[chosen[-1]]
    return chosen


def pairwise():
    cases = (Case(*choices) for choices in product(*AXES.values()))
    return covering((case for case in cases if case.can_work), lambda case: pairs(case._asdict()))
