"""The photos that a run leaves out.

`dropped.json` goes by image digest, so a drop outlasts any renaming. For each image it lists the copies that stay:
none, unless what was dropped is a duplicate.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from nbkit.config import Config
from nbkit.config.toml import DROPPED
from nbkit.data.dataset import Example
from nbkit.errors import Error
from nbkit.storage.files import write_file
from nbkit.storage.inputs import folder_of, list_files, read_list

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
            stored = json.loads(read_list(path))
            if isinstance(stored, list):
                return _from_names(stored, examples)
            return {digest: [*map(str, kept)] for digest, kept in stored.items()}
        except (ValueError, TypeError, AttributeError):
            raise Error(f"{path} is damaged. Delete it, which brings back every photo that was dropped.") from None
    return {}


def _from_names(entries: list[str], examples: Sequence[Example]) -> Drops:
    """Earlier releases listed each dropped copy as "source/name digest"."""
    by_digest, paths = _by_digest(examples), defaultdict(set)
    for entry in entries:
        path, _, digest = entry.rpartition(" ")
        paths[digest].add(path)
    drops = {}
    for digest, dropped in paths.items():
        copies = {each.label: f"{Path(each.location).name}/{each.name}" for each in by_digest[digest]}
        kept = [label for label, path in copies.items() if path not in dropped]
        drops[digest] = kept[: max(0, len(copies) - len(dropped))]
    return drops


def _by_digest(examples: Iterable[Example]) -> dict[str, list[Example]]:
    copies = defaultdict(list)
    for example in examples:
        copies[_digest(example)].append(example)
    return copies


def _digest(example: Example) -> str:
    return example.content_digest[:12]
