"""nbkit's own settings, from a file or a run folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbkit.config import Config
from nbkit.config.overrides import overridden
from nbkit.config.schema import MASK_KEYWORDS
from nbkit.config.toml import RUN_SETTINGS, read_settings
from nbkit.config.validation import SettingsError
from nbkit.errors import Error, some_of, suggestion
from nbkit.importers.translation import LOCATIONS, Translation, located
from nbkit.storage.run import Run

WHAT_IS_READ = "nbkit reads its own TOML, and the configs of sd-scripts, kohya_ss, ai-toolkit and OneTrainer."
_NOT_PATHS = ("demo", *MASK_KEYWORDS)


def read_run(run: Translation, folder: Path) -> Config:
    try:
        settings = Run(folder).settings()
    except SettingsError:
        # A file that a user wrote under that name may need the overrides to be whole.
        settings = read_settings(folder / RUN_SETTINGS)
    return read_config(run, settings)


def read_config(run: Translation, settings: Mapping[str, Any]) -> Config:
    unknown = [name[:60] for name in settings if name not in Config.model_fields]
    if len(unknown) == 1:
        remedy = suggestion(unknown[0], Config.model_fields) or " Remove it."
        raise Error(f"There is no setting called {unknown[0]!r}.{remedy}")
    if unknown:
        raise Error(f"There are no settings called {some_of(unknown)}. {WHAT_IS_READ}")
    fallbacks = {name: value for name, value in run.fallbacks.items() if name != "data" or "concepts" not in settings}
    return Config(**fallbacks | overridden(_with_paths_found(settings, run.beside), run.overrides))


def _with_paths_found(settings: Mapping[str, Any], beside: Path | None) -> dict[str, Any]:
    def found(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [found(each) for each in value]
        if isinstance(value, dict):
            return _with_paths_found(value, beside)
        return located(value, beside) if isinstance(value, str) and value.strip() and value not in _NOT_PATHS else value

    return {name: found(value) if name in (*LOCATIONS, "concepts") else value for name, value in settings.items()}
