"""The model families. Importing this gives their facts and no torch; `opening.open_model` loads a family's code.

A family's folder has its facts in `__init__.py`, its code and key names in `model.py`, its tiny models in `tiny.py`,
and what other trainers call it in `other_trainers.py`.
"""

import re
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

from nbkit import demo
from nbkit.errors import listed
from nbkit.families.facts import Facts, KnownModel

# In the order of the form's menu. A family from outside the package is appended.
FAMILIES: list[Facts] = [
    resolve_name("nbkit.families.klein:FACTS"),
    resolve_name("nbkit.families.z_image:FACTS"),
    resolve_name("nbkit.families.flux3:FACTS"),
    resolve_name("nbkit.families.qwen_image:FACTS"),
    resolve_name("nbkit.families.anima:FACTS"),
    resolve_name("nbkit.families.krea:FACTS"),
    resolve_name("nbkit.families.flux:FACTS"),
    resolve_name("nbkit.families.sd:SDXL_FACTS"),
    resolve_name("nbkit.families.sd:FACTS"),
]


def titles(holds: Callable[[Facts], object] = lambda _: True, last: str = "and") -> str:
    """For a message: the families of which something holds, as "A, B and C"."""
    return listed((facts.title for facts in FAMILIES if holds(facts)), last)


def menu() -> list[KnownModel]:
    """The models that the form offers, the demo first."""
    return sorted((entry for facts in FAMILIES for entry in facts.models), key=lambda entry: entry.model != demo.NAME)


def known_model(name: str | None) -> KnownModel | None:
    """The entry of a hub id, of a file in its repository, or of its distilled sibling, which has the same terms."""

    def repository(model: str) -> list[str]:
        return model.lower().split("/")[:2]

    ids = ((entry, model) for entry in menu() for model in (entry.model, entry.distilled) if model and name)
    return next((entry for entry, model in ids if repository(model) == repository(name or "")), None)


def guess_family(model: str) -> Facts | None:
    """By the last part of a model's name alone."""
    name = Path(model).name.lower()
    return next((facts for facts in FAMILIES if any(re.search(hint, name) for hint in facts.name_hints)), None)
