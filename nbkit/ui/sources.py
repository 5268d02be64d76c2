"""Fits a run's photos to settings that name other folders, as a pasted config does."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from pydantic import TypeAdapter, ValidationError

from nbkit import demo
from nbkit.config.schema import Concepts
from nbkit.config.toml import REPEAT_FOLDER
from nbkit.config.trainers.sources import namesake
from nbkit.data.files import folder_files, zip_files
from nbkit.data.uploads import is_zip, unpacked
from nbkit.storage.inputs import exists

# The other folders of images that settings can name.
_PARTNERS = ("masks", "references", "class_data")


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def with_source(
    settings: dict[str, Any], source: Path, replaced: Sequence[str], runs: Path
) -> tuple[dict[str, Any], dict[str, str]]:
    """The changes that add a source in the place of the `replaced` ones, and where each folder now is.

    Folders are found within it by their names, and keep their settings. If none is, it stands for the first.
    """
    lines, concepts = as_list(settings.get("data")), _concepts(settings)
    repeats = as_list(settings.get("repeats")) or [1]
    is_countable = len(repeats) in (1, len(lines)) and all(str(each).isdecimal() for each in repeats)
    counts = dict(zip(lines, map(int, repeats * len(lines)), strict=False)) if is_countable else {}
    partners = _missing_partners(settings)
    if len(replaced) > 1 or partners:
        source = _as_folder(source, runs)
    places = {each: place for each in (*replaced, *partners) if (place := namesake(each, [source]))}
    kept = [each for each in lines if each != demo.NAME]
    if str(source) not in places.values() and places.keys().isdisjoint(replaced):
        if replaced:
            kept = [each for each in kept if each not in replaced[1:]]
            places[first := replaced[0]] = str(source)
            named = REPEAT_FOLDER.fullmatch(PureWindowsPath(first).name)
            if named and counts and settings.get("folder_repeats", True) and not _has_repeat_folder(source):
                counts[first] *= int(named[1])
        else:
            kept.append(str(source))

    def moved(table: dict[str, Any]) -> dict[str, Any]:
        return {name: places[table[name]] for name in _PARTNERS if table.get(name) in places}

    by_place = {places.get(each, each): each for each in kept}
    changes = moved(settings) | {"data": [*by_place]}
    if is_countable and (len(repeats) > 1 or len(set(counts.values()) | {int(repeats[0])}) > 1):
        changes["repeats"] = [counts.get(each, 1) for each in by_place.values()]
    if concepts:
        own = (each for each in concepts if each["data"] in by_place.values())
        changes["concepts"] = [each | moved(each) | {"data": places.get(each["data"], each["data"])} for each in own]
    return changes, places


def as_named(sources: Sequence[str], named: dict[str, Any], runs: Path) -> list[str]:
    """The sources for another trainer's config to look into. It cannot look into a zip."""
    is_split = len(as_list(named["data"])) > 1 or bool(_missing_partners(named))
    paths = {each: Path(each).expanduser() for each in sources if is_zip(each) and exists(each)}
    folders = {each: _as_folder(path, runs) for each, path in paths.items() if is_split or _has_repeat_folder(path)}
    return [str(folders.get(each, each)) for each in sources]


def _as_folder(source: Path, runs: Path) -> Path:
    return unpacked(runs, source) if is_zip(source.name) and source.is_file() else source


def _has_repeat_folder(source: Path) -> bool:
    if is_zip(source.name) and source.is_file():
        top, files = zip_files(source)
    else:
        top, files = source.name, folder_files(source) if source.is_dir() else []
    return any(map(REPEAT_FOLDER.fullmatch, {top, *(name for file in files for name in file.name.split("/")[:-1])}))


def _missing_partners(settings: dict[str, Any]) -> list[str]:
    named = (table.get(name) for table in (settings, *_concepts(settings)) for name in _PARTNERS)
    # A keyword, such as "alpha", has no slash.
    return [each for each in dict.fromkeys(named) if each and len(PureWindowsPath(each).parts) > 1 and not exists(each)]


def _concepts(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """The form may hold them as text. With a mistake in it, they stay as they were typed."""
    try:
        concepts = TypeAdapter(Concepts).validate_python(settings.get("concepts") or ())
    except ValidationError:
        return []
    return [each.model_dump(mode="json", exclude_none=True) for each in concepts]
