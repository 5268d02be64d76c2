"""The settings that a run folder keeps: in `nbkit.toml`, and for when that is damaged, in every checkpoint."""

from pathlib import Path
from typing import Any

from nbkit import demo
from nbkit.config import Config
from nbkit.config.toml import RUN_SETTINGS, UPLOADS, read_settings, to_toml
from nbkit.errors import Error
from nbkit.storage.checkpoints import Checkpoints
from nbkit.storage.outbox import outbox_of

LOCATIONS = {"model", "data", "vae", "components_from", "class_data", "start_from", "branch_from"}
# A TOML file that is cut short is often still valid.
_FIRST_LINE, _LAST_LINE = b"# The settings last used. nbkit rewrites this file.\n", b"# End of the settings.\n"


def portable_settings(config: Config) -> dict[str, Any]:
    """They hold in any working directory, and wherever the run folder is moved."""
    settings = config.model_dump(mode="json", exclude_defaults=True, exclude={"output"})
    for name in settings.keys() & LOCATIONS:
        value, is_path = settings[name], name in ("class_data", "branch_from")
        settings[name] = [*map(_absolute, value)] if isinstance(value, list) else _absolute(value, is_path)
    return settings


def _absolute(location: str, is_path: bool = False) -> str:
    path = Path(location).expanduser()
    return str(path.absolute()) if is_path or (location != demo.NAME and path.exists()) else location


def shareable(settings: dict[str, Any]) -> dict[str, Any]:
    """For exports and samples. They are passed on, and so say nothing of where the user's files lie."""
    # Sorted, as a checkpoint has them, so that an export from one says the same as the trainer's.
    kept = {name: settings[name] for name in sorted(settings) if name not in LOCATIONS}
    return kept | {name: public_name(value) for name in ("model", "vae") if (value := settings.get(name))}


def public_name(location: str) -> str:
    """Stored settings have absolute paths, so anything else is a hub id or a URL."""
    return Path(location).name if Path(location).is_absolute() else location


def settings_file(config: Config) -> bytes:
    return _FIRST_LINE + to_toml(portable_settings(config)).encode() + _LAST_LINE


def read_run_settings(folder: Path) -> dict[str, Any]:
    path = folder / RUN_SETTINGS
    try:
        settings = read_settings(path)
        content = path.read_bytes()
        if content.startswith(_FIRST_LINE.strip()) and _LAST_LINE.strip() not in content:
            raise Error(f"{path} is cut short. Give the settings again.")
        Config(**settings)
        return _with_moved_uploads(settings, folder)
    except Error as error:
        if not (checkpoint := Checkpoints(outbox_of(folder.resolve())).newest()):
            raise
        print(f"The settings of {checkpoint.path.name} are used, because {RUN_SETTINGS} cannot be: {error}")
        return _with_moved_uploads(checkpoint.details.config | {"output": str(folder)}, folder)


def _with_moved_uploads(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Uploads are within the run folder, and so move with it."""

    def found(location: str) -> str:
        _, is_upload, name = Path(location).as_posix().rpartition(f"/{UPLOADS}/")
        here = folder.absolute() / UPLOADS / name
        return str(here) if is_upload and here.exists() and not Path(location).exists() else location

    data = settings["data"]
    return settings | {"data": found(data) if isinstance(data, str) else [*map(found, data)]}
