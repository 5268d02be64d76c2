"""A tiny model of each family, for the check and the tests: the real classes, with random weights."""

from pathlib import Path

import torch

from nbkit import families
from nbkit.families.facts import Facts, load
from nbkit.loading.components import without_progress_bars


def names() -> list[str]:
    return [name for facts in families.FAMILIES for name in facts.tiny_models]


# Those of nbkit's own families.
FAMILIES = names()


def is_installed(name: str) -> bool:
    """Whether this release of diffusers has the model's family."""
    facts = _family_of(name)
    return load(facts.code).is_installed(facts)


def build(name: str, folder: Path, seed: int = 0) -> Path:
    """`name` may end in a variant that the family's `tiny.py` knows, such as "-turbo"."""
    load((facts := _family_of(name)).code).install(facts)
    make_pipeline = load(facts.tiny_code)
    torch.manual_seed(seed)
    with without_progress_bars():
        make_pipeline(name).save_pretrained(str(folder))
    return folder


def _family_of(name: str) -> Facts:
    return next(facts for facts in families.FAMILIES if name.startswith(facts.tiny_models))
