"""Fills in the form from another trainer's command or config, or from nbkit's own. This loads the importers."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbkit import demo
from nbkit.config import Config
from nbkit.config.schema import about
from nbkit.data.tables import as_list
from nbkit.errors import Error
from nbkit.importers import read_pasted
from nbkit.notebook.draft import Change, Draft
from nbkit.notebook.runs import flat
from nbkit.notebook.sources import namesakes_in, settings_of, unzipped_for, with_source, with_urls, without_sources
from nbkit.storage import drive
from nbkit.storage.mirror import mirror_of


def paste(draft: Draft, text: str) -> list[str]:
    """The run keeps its name and its photos, but if it has started, a new one is made. Returns notes for the user."""
    draft.catch_up()
    is_own = not (draft.is_the_demo or draft.has_started)
    photos = [each for each in draft.present_sources() if each != demo.NAME] if is_own else []
    # A config that people share often names no model, photos or output.
    fallbacks = {"model": draft.settings.get("model", demo.NAME), "data": os.devnull, "output": "my-run"}
    overrides = {"output": fallbacks["output"]} if is_own else {}
    if photos:
        config, notes = _read_for(photos, text, overrides, fallbacks, draft.runs.path)
    else:
        config, notes = read_pasted(text, overrides, fallbacks)
    draft.begin_action()
    settings = settings_of(config)
    if config.model == draft.settings.get("model") and about("sample_model").when(config):
        settings.setdefault("sample_model", draft.settings.get("sample_model"))
    if photos:
        settings.setdefault("prompt", draft.settings.get("prompt"))
        notes.append("The run keeps its photos, in place of any that the text names.")
    elif settings["data"] == os.devnull:
        del settings["data"]
        notes.append("The text names no photos. Add them above.")
    elif "--dataset_name" in text:
        settings["data"] = with_urls([settings["data"]])
    if is_own:
        draft.edit(dict.fromkeys(draft.settings) | settings)
        draft.save()
        notes.append(f"The run keeps its name, {draft.name}.")
    else:
        folder = draft.runs.folder_called(flat(config.output))
        if mirror_of(draft.runs.path) or (drive.is_mounted() and not drive.is_on_drive(folder)):
            folder = draft.runs.path / folder.name
        draft.create(draft.free_folder(folder), settings)
        notes.append(f"The text has filled in a new run, {draft.name}.")
    draft.notify(Change.OPENED)
    return notes


def _read_for(
    photos: Sequence[str], text: str, overrides: dict[str, Any], fallbacks: Mapping[str, Any], runs: Path
) -> tuple[Config, list[str]]:
    """With these photos in place of the folders that the text names."""
    named, notes = None, list[str]()
    with suppress(Error):  # what it names may be on another machine
        named, notes = read_pasted(text, overrides, fallbacks)
    if named and named.data != os.devnull:
        # Repeats go by position, so a source takes that of its namesake.
        folders = as_list(named.data)
        photos = sorted(photos, key=lambda each: namesakes_in(Path(each), folders), reverse=True)
        photos = [unzipped_for(settings_of(named), each, runs) for each in photos]
    try:
        return read_pasted(text, overrides | {"data": photos}, fallbacks)
    except Error:
        if not named:
            raise
    # nbkit's own configs tie settings to folders by their paths.
    settings, left = settings_of(named), as_list(named.data)
    for source in photos:
        changes, places = with_source(settings, Path(source), left, runs)
        settings |= changes
        left = [each for each in left if each in settings["data"] and each not in places]
    return Config(**settings | without_sources(settings, left), output=named.output), notes
