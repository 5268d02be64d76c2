"""The photos that a run leaves out.

`dropped.json` maps the first 12 digits of an image's SHA-256 to the copies of it that stay: none, unless what was
dropped is a duplicate. So a drop outlasts any renaming.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from nbkit.config import Config
from nbkit.data.dataset import Example
from nbkit.errors import Error
from nbkit.storage import migrations
from nbkit.storage.files import write_file
from nbkit.storage.inputs import DROPPED, folder_of, list_files, read_list

Drops = dict[str, list[str]]


def split(examples: Sequence[Example], config: Config) -> tuple[list[Example], list[Example]]:
    """Those that the run learns, and those that it has dropped."""
    drops, dropped = read_drops(config, examples), set[int]()
    for digest, copies in _by_digest(examples).items():
        if (kept := drops.get(digest)) is not None:
            # Labels change with the sources' names, so the number of copies that stay counts for more than which.
            labels, names = set(kept), {label.rpartition("/")[2] for label in kept}
            copies.sort(key=lambda each: (each.label not in labels, each.name.rpartition("/")[2] not in names))
            dropped.update(map(id, copies[len(kept) :]))
    return [each for each in examples if id(each) not in dropped], [each for each in examples if id(each) in dropped]


def set_dropped(config: Config, everything: Sequence[Example], example: Example, is_dropped: bool) -> None:
    drops, digest = read_drops(config, everything), _digest(example)
    copies = _by_digest(everything)[digest]
    kept = {each.label for each in split(copies, config)[0]}
    drops[digest] = sorted(kept - {example.label} if is_dropped else kept | {example.label})
    if len(drops[digest]) == len(copies):
        del drops[digest]
    write_drops(folder_of(config), drops)


def write_drops(run: Path, drops: Drops) -> None:
    write_file(run / DROPPED, json.dumps(drops, indent=1).encode())


def read_drops(config: Config, examples: Sequence[Example] = ()) -> Drops:
    for path in list_files(config, DROPPED)[-1:]:
        try:
            stored = migrations.drops(json.loads(read_list(path)), _by_digest(examples))
            return {digest: [*map(str, kept)] for digest, kept in stored.items()}
        except (ValueError, TypeError, AttributeError):
            raise Error(f"{path} is damaged. Delete it, which brings back every photo that was dropped.") from None
    return {}


def _by_digest(examples: Iterable[Example]) -> dict[str, list[Example]]:
    copies = defaultdict(list)
    for example in examples:
        copies[_digest(example)].append(example)
    return copies


def _digest(example: Example) -> str:
    return example.content_digest[:12]
