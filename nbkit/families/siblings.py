"""Whether a single file is a base model or its distilled sibling. A wrong guess would spoil a run unseen."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

from nbkit.config import Config
from nbkit.errors import Error
from nbkit.families.facts import Siblings
from nbkit.loading.single_file import SingleFile
from nbkit.storage.pins import started_details

# What the name of a published file may end in.
_FORMATS = r"(bf16|f(p)?(8|16|32)|e4m3(fn)?|e5m2|scaled|mixed|int8|convrot|mxfp8|nvfp4|nf4|q\d([01]|k[sml]?)){0,4}"


def find_distilled(file: SingleFile, siblings: Siblings, config: Config) -> tuple[bool, str] | None:
    """Whether it is, and what says so. None if nothing does."""
    return next(((answer, why) for answer, why in _evidence(file, siblings, config) if isinstance(answer, bool)), None)


def question(file: SingleFile, title: str) -> Error:
    return Error(
        f"Is {file.file_name} distilled? It is a model of {title}, and nothing in it says. Set distilled=True if its "
        "page advises 12 steps or fewer at a CFG of 1, and distilled=False if not. In the form, that is under More "
        "settings; load_pipeline takes it in a Config."
    )


def _evidence(file: SingleFile, siblings: Siblings, config: Config) -> Iterator[tuple[object, str]]:
    """The surest first."""
    if (started := started_details(config)) and started.model == ((file.hub_id or "").lower() or file.fingerprint):
        by_name = bool(siblings.once_distilled and file.is_named(siblings.once_distilled))
        yield started.settings.get("is_distilled", by_name), "as when this run began"
    metadata = file.header.metadata
    with suppress(ValueError, LookupError, TypeError):
        yield json.loads(metadata["nbkit"])["settings"]["is_distilled"], "by its metadata"
    yield siblings.hashes.get(file.published_sha256 or ""), "by its hash"
    # Trainers give both siblings the family's plain name as a title.
    if re.search("base|raw|turbo", title := metadata.get("modelspec.title", ""), re.IGNORECASE):
        yield _by_name(title, siblings), "by its metadata"
    name = re.fullmatch(r"(?s)(.*?)(?: \(([^()]+)\))?", PurePath(file.file_name).stem)
    assert name
    # `links.py` puts the page's base model in brackets.
    yield _by_name(name[2] or "", siblings), "by its page"
    yield _by_name(name[1], siblings), "by its published name"


def _by_name(name: str, siblings: Siblings) -> bool | None:
    """A word such as "turbo" within another name proves nothing: a merge or a de-distilled model has it too."""
    plain = re.sub("[^a-z0-9]", "", name.lower())
    patterns = {False: siblings.base, True: siblings.distilled}
    return next((answer for answer, each in patterns.items() if re.fullmatch(f"({each}){_FORMATS}", plain)), None)
