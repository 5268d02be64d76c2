"""All that reads what earlier releases stored, and turns it into today's form. No other code knows an older format.

Each function is called where its data is read, and names the last version that wrote such data, by its commit:
2fb4419, b02c419 or 72704e6, oldest first.
"""

import posixpath
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from nbkit.config import Config
from nbkit.config.toml import read_settings
from nbkit.errors import Error, some_of
from nbkit.events import warning
from nbkit.seeds import digest
from nbkit.storage.files import remove_if_same

# Up to b02c419, a run kept its uploads in this folder of its own. b02c419 put uploaded caption files in the second.
OWN_UPLOADS, CAPTION_FILES = "uploads", "uploads/captions"


def checkpoint_details(stored: dict[str, Any]) -> dict[str, Any]:
    """b02c419 has no `commits` or `is_faster`, and 2fb4419 no `configs`, nor at first `base_weights`.

    A setting that a release did not have was at its default, or off. In b02c419, only `references` made a run an edit.
    """
    config = stored["config"]
    added = {"commits": {}, "configs": {}, "base_weights": "full", "is_faster": {}}
    defaults = {name: field.default for name, field in Config.model_fields.items() if not field.is_required()}
    defaults |= {"preservation": 0.0, "unmasked_weight": 0.0, "likeness": False}
    defaults |= {"quality_tags": None, "usual_negative_prompt": None}
    if any(each.get("references") for each in (config, *config.get("concepts", ()))):
        defaults["has_references"] = True
    return added | stored | {"settings": to_jsonable_python(defaults) | stored["settings"]}


def left_out_weights(names: Collection[str], stored: Collection[str]) -> list[str]:
    """Those that a checkpoint lacks. b02c419 cut a single file's transformer to its family's usual number of blocks."""
    return sorted(set(names) - set(stored))


def left_out_warning(step: int, names: Collection[str]) -> str:
    return warning(
        f"steps 1 to {step} left out part of the model, which is used and trained from now on: "
        f"{some_of(names, most=1)}. A new run would learn better."
    )


def export_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """The exports of 72704e6 have a flag for distillation, and not the scheduler's name."""
    was_distilled = metadata.get("lcm") or metadata.get("settings", {}).get("lcm")
    return {"scheduler": "LCMScheduler" if was_distilled else None} | metadata


def earlier_validation_set(items: object, config: Config, settings: Sequence[str]) -> str:
    """The name that 72704e6 gave this validation set. A resumed run keeps it, so that its curve goes on."""
    optional = ("timestep_shift", "masks", "unmasked_weight", "training_adapter")
    values = [getattr(config, name) for name in settings if name not in optional]
    values += [(name, value) for name in optional if (value := getattr(config, name))]
    return digest(items, values)[:8]


def drops(stored: Any, examples_by_digest: Mapping[str, Sequence[Any]]) -> Any:
    """The dropped.json of b02c419 lists each dropped copy as "source/name digest"."""
    if not isinstance(stored, list):
        return stored
    dropped, kept = defaultdict(set), {}
    for entry in stored:
        path, _, key = entry.rpartition(" ")
        dropped[key].add(path)
    for key, paths in dropped.items():
        copies = examples_by_digest.get(key, ())
        others = [each.label for each in copies if f"{Path(each.location).name}/{each.name}" not in paths]
        kept[key] = others[: max(0, len(copies) - len(paths))]
    return kept


def captions_by_name(images: Sequence[str], read: Callable[[list[str]], dict[str, str]]) -> dict[str, str | None]:
    """b02c419 matched `CAPTION_FILES` to an image by its path or its file name. `read` gives those names' captions."""
    found = read([*{*images, *map(posixpath.basename, images)}])
    return {name: found.get(name) or found.get(posixpath.basename(name)) for name in images}


def with_own_upload_moved(location: str, old: Path, new: Path) -> str:
    """Where a source is after `copy_own_uploads`."""
    return location.replace(f"{old}/{OWN_UPLOADS}/", f"{new}/{OWN_UPLOADS}/")


def copy_own_uploads(old: Path, new: Path) -> None:
    """For a run of b02c419 that gets another name."""
    if (old / OWN_UPLOADS).exists():
        shutil.copytree(old / OWN_UPLOADS, new / OWN_UPLOADS)


def remove_copied_uploads(old: Path, new: Path) -> None:
    remove_if_same(old / OWN_UPLOADS, new / OWN_UPLOADS)


def adopt_unstarted_run(runs_folder: Path, kind: str, adopt: Callable[[str, dict[str, Any], float], None]) -> None:
    """2fb4419 kept the form's one unstarted run in a file of the runs folder, which goes once `adopt` has returned.

    `adopt` gets the run's name, its other settings, and the time when they were last edited.
    """
    path = runs_folder / (f"not-begun-{kind}.toml" if kind else "not-begun.toml")
    with suppress(Error, OSError, KeyError):
        settings = read_settings(path)
        adopt(settings.pop("output"), settings, path.stat().st_mtime)
        path.unlink()
