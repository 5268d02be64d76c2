"""Fits a run's photos to settings that name other folders, as a pasted config does."""

from collections.abc import Collection, Sequence
from itertools import cycle
from pathlib import Path, PureWindowsPath
from typing import Any

from pydantic import TypeAdapter, ValidationError

from nbkit import demo
from nbkit.config.schema import Concepts, Config, is_remote
from nbkit.data.files import REPEAT_FOLDER, folder_files, zip_files
from nbkit.data.tables import as_list
from nbkit.data.uploads import is_zip, unpacked
from nbkit.storage.inputs import exists
from nbkit.storage.missing import namesake

DATASETS_URL = "https://huggingface.co/datasets/"
# The other folders of images that settings can name.
_PARTNERS = ("masks", "references", "class_data")


def settings_of(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude_defaults=True, exclude={"output"})


def with_urls(sources: list[str], only: Collection[str] | None = None) -> list[str]:
    """Spells datasets' ids as URLs, which the form cannot take for mistyped paths."""
    ids = {each for each in sources if is_remote(each) and "://" not in each}
    return [DATASETS_URL + each if each in ids and (only is None or each in only) else each for each in sources]


def with_source(
    settings: dict[str, Any], source: Path, replaced: Sequence[str], runs: Path
) -> tuple[dict[str, Any], dict[str, str]]:
    """The changes that add a source in the place of the `replaced` ones, and where each folder now is.

    Folders are found within it by their names, and keep their settings. If none is, it stands for the first.
    """
    lines, counts = as_list(settings.get("data")), _repeats(settings)
    partners = _missing_partners(settings)
    if _is_zip(source) and (len(replaced) > 1 or partners) and any(namesakes_in(source, [*replaced, *partners])):
        source = unpacked(runs, source)
    places = {each: place for each in (*replaced, *partners) if (place := namesake(each, [source]))}
    kept = [each for each in lines if each != demo.NAME]
    if str(source) not in places.values() and places.keys().isdisjoint(replaced):
        if replaced:
            places[first := replaced[0]] = str(source)
            named = REPEAT_FOLDER.fullmatch(PureWindowsPath(first).name)
            if named and counts and settings.get("folder_repeats", True) and not _has_repeat_folder(source):
                counts[first] *= int(named[1])
        else:
            kept.append(str(source))
    return _relisted(settings, kept, places, counts), places


def without_sources(settings: dict[str, Any], gone: Collection[str]) -> dict[str, Any]:
    """The changes that take these out, with their repeats and their concepts."""
    return _relisted(settings, [each for each in as_list(settings["data"]) if each not in gone], {}, _repeats(settings))


def _relisted(
    settings: dict[str, Any], sources: list[str], places: dict[str, str], counts: dict[str, int]
) -> dict[str, Any]:
    def moved(table: dict[str, Any]) -> dict[str, Any]:
        named = {name: as_list(table.get(name)) for name in _PARTNERS}
        found = {name: [places.get(each, each) for each in named[name]] for name in _PARTNERS}
        return {name: each if each[1:] else each[0] for name, each in found.items() if each != named[name]}

    by_place = {places.get(each, each): each for each in sources}
    changes = moved(settings) | {"data": [*by_place]}
    if counts and (len(as_list(settings.get("repeats"))) > 1 or counts != _repeats(settings)):
        changes["repeats"] = [counts.get(each, 1) for each in by_place.values()]
    if concepts := _concepts(settings):
        own = (each for each in concepts if each["data"] in by_place.values())
        changes["concepts"] = [each | moved(each) | {"data": places.get(each["data"], each["data"])} for each in own]
    return changes


def _repeats(settings: dict[str, Any]) -> dict[str, int]:
    """By source. Empty if the setting has a mistake."""
    lines, repeats = as_list(settings.get("data")), as_list(settings.get("repeats")) or [1]
    if len(repeats) not in (1, len(lines)) or not all(str(each).isdecimal() for each in repeats):
        return {}
    return dict(zip(lines, cycle(map(int, repeats))))


def without_missing_classes(settings: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The changes that leave out the class folders which are neither here nor to be filled, and those folders."""
    missing, concepts = _missing_partners(settings), _concepts(settings)
    tables = [each for each in (settings, *concepts) if not (settings | each).get("class_prompt")]
    if not (folders := [each["class_data"] for each in tables if each.get("class_data") in missing]):
        return {}, []
    changes: dict[str, Any] = {"class_data": None} if settings.get("class_data") in folders else {}
    if concepts:
        kept = ({name: value for name, value in each.items() if value not in folders} for each in concepts)
        changes["concepts"] = [each for each in kept if len(each) > 1]
    return changes, folders


def unzipped_for(named: dict[str, Any], source: str, runs: Path) -> str:
    """An importer cannot look into a zip, for the folders that its config names or for their repeats."""
    path, wanted = Path(source).expanduser(), [*as_list(named["data"]), *_missing_partners(named)]
    if _is_zip(path) and (_has_repeat_folder(path) or (len(wanted) > 1 and any(namesakes_in(path, wanted)))):
        return str(unpacked(runs, path))
    return source


def _is_zip(source: Path) -> bool:
    return is_zip(source.name) and source.is_file()


def _folders_in(source: Path) -> set[str]:
    """Their names, with its own."""
    top, files = zip_files(source) if _is_zip(source) else ("", folder_files(source) if source.is_dir() else [])
    own = top or (source.stem if _is_zip(source) else source.name)
    return {own, *(name for file in files for name in file.name.split("/")[:-1])}


def namesakes_in(source: Path, folders: Sequence[str]) -> list[bool]:
    """For each of these, whether the source is or holds a folder of its name."""
    names = _folders_in(source.expanduser())
    return [PureWindowsPath(each).name in names for each in folders]


def _has_repeat_folder(source: Path) -> bool:
    """A zip's own name gives no repeats."""
    names = _folders_in(source)
    if _is_zip(source) and not zip_files(source)[0]:
        names -= {source.stem}
    return any(map(REPEAT_FOLDER.fullmatch, names))


def _missing_partners(settings: dict[str, Any]) -> list[str]:
    tables = (settings, *_concepts(settings))
    named = (each for table in tables for name in _PARTNERS for each in as_list(table.get(name)))
    # A keyword, such as "alpha", has no slash.
    return [each for each in dict.fromkeys(named) if each and len(PureWindowsPath(each).parts) > 1 and not exists(each)]


def _concepts(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """The form may hold them as text. With a mistake in it, they stay as they were typed."""
    try:
        concepts = TypeAdapter(Concepts).validate_python(settings.get("concepts") or ())
    except ValidationError:
        return []
    return [each.model_dump(mode="json", exclude_none=True) for each in concepts]
