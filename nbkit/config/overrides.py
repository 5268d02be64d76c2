"""Changes the settings of a file or a run by those that a caller gives."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbkit.config.schema import RIVALS


def overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override also replaces its rival, and a concept follows its folder to a new `data`."""
    replaced = {name for pair in RIVALS if any(overrides.get(name) is not None for name in pair) for name in pair}
    kept = {name: value for name, value in settings.items() if name not in replaced}
    if "data" in overrides and isinstance(concepts := kept.get("concepts"), list | tuple):
        given = overrides["data"] if isinstance(overrides["data"], list | tuple) else [overrides["data"]]
        by_name = defaultdict[str, list[str]](list)
        for location in map(str, given):
            by_name[_absolute(location).name].append(location)
        kept["concepts"] = [
            each | {"data": _same_source(str(each["data"]), by_name)}
            if isinstance(each, dict) and "data" in each
            else each
            for each in concepts
        ]
    return kept | dict(overrides)


def _same_source(location: str, by_name: Mapping[str, list[str]]) -> str:
    """The source that is the same folder, or else the only one that has its name."""
    namesakes = by_name.get((path := _absolute(location)).name, [])
    found = [each for each in namesakes if _absolute(each) == path] or namesakes
    return found[0] if len(found) == 1 else location


def _absolute(location: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(location)))  # noqa: PTH100, PTH111 (these never raise)
