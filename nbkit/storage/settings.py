"""The forms in which settings are stored: with absolute paths in a run, and without paths in what is shared."""

import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import urlsplit

from nbkit import demo
from nbkit.config import Config
from nbkit.config.privacy import without_paths
from nbkit.config.schema import MASK_KEYWORDS
from nbkit.storage.inputs import folder_of, source_of, upload_at
from nbkit.storage.mirror import fetch, mirror_of

LOCATIONS = {"model", "data", "vae", "components_from", "class_data", "start_from", "branch_from"}
LOCATIONS |= {"masks", "references", "training_adapter", "sample_model", "text_encoder"}
# The values of a location that are not paths, even if a folder has that name. For the others it is "demo".
_KEYWORDS = {
    "masks": [*MASK_KEYWORDS],
    "training_adapter": ["none"],
    "references": [],
    "class_data": [],
    "branch_from": [],
}
_PUBLIC_SITE = re.compile(r"https?://(www\.)?(huggingface\.co|hf\.co|civitai\.(com|red|green))/")


def is_demo(settings: dict[str, Any]) -> bool:
    has_demo_inputs = all(settings.get(name) in (demo.NAME, [demo.NAME]) for name in ("model", "data"))
    return has_demo_inputs and not settings.get("slider")


def portable_settings(config: Config) -> dict[str, Any]:
    """The given settings with absolute paths, valid in any working directory and wherever the run is moved."""
    settings = config.model_dump(mode="json", exclude_defaults=True, exclude={"output"})
    run = folder_of(config)
    return with_locations(settings, lambda name, location: source_of(_absolute(name, location), run))


def on_this_machine(config: Config) -> Config:
    """A run on the Hub may have been given its paths on another."""
    if not mirror_of(run := folder_of(config)):
        return config
    return Config(**with_moved_uploads(config.model_dump(), run))


def with_locations(settings: dict[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    """Applies `change` to the name and the value of each location, those of concepts included."""
    changed = dict(settings)
    for name, value in settings.items():
        if name == "concepts" and isinstance(value, list | tuple):
            changed[name] = [with_locations(each, change) if isinstance(each, dict) else each for each in value]
        elif name in LOCATIONS and value:
            changed[name] = change(name, value) if isinstance(value, str) else [change(name, each) for each in value]
    return changed


def locations_in(settings: dict[str, Any]) -> list[tuple[str, str]]:
    """The name and the value of each, those of concepts included."""
    found: list[tuple[str, str]] = []

    def note(name: str, location: str) -> str:
        found.append((name, location))
        return location

    with_locations(settings, note)
    return found


def fetch_inputs(settings: dict[str, Any]) -> None:
    """Those that are kept on the Hub. Of a run that it branches from, a run needs only a checkpoint."""
    paths = (each for name, each in locations_in(settings) if name != "branch_from" or each.endswith(".safetensors"))
    fetch(*map(Path, paths))


def _is_keyword(name: str, location: str) -> bool:
    return location in _KEYWORDS.get(name, [demo.NAME])


def _absolute(name: str, location: str) -> str:
    if _is_keyword(name, location):
        return location
    path = Path(location).expanduser()
    return str(path.absolute()) if name in ("class_data", "branch_from") or path.exists() else location


def shareable(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings for exports and samples, which get passed on: without the paths of the user's files."""
    # Sorted, as a checkpoint has them, so that an export from one says the same as the trainer's.
    kept = {
        name: value
        for name, value in sorted(settings.items())
        if name not in LOCATIONS or value in _KEYWORDS.get(name, [])
    }
    if concepts := kept.get("concepts"):
        kept["concepts"] = [*map(shareable, concepts)]
    models = ("model", "vae", "training_adapter", "sample_model")
    return without_paths(kept) | {name: public_name(value) for name in models if (value := settings.get(name))}


def public_name(location: str) -> str:
    """A hub id or a public page as it is, and of a path only the last name. Any other link may open a private file."""
    if location.startswith(("http://", "https://")) and not _PUBLIC_SITE.match(location):
        name = PureWindowsPath(urlsplit(location).path).name
        return name if name.endswith((".safetensors", ".gguf")) else "a linked file"
    is_local = location.startswith(("/", ".", "~", "file:")) or "\\" in location or PureWindowsPath(location).drive
    return PureWindowsPath(location).name if is_local else location


def with_moved_uploads(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    return with_locations(settings, lambda name, each: each if _is_keyword(name, each) else upload_at(each, folder))
