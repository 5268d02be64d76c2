"""Tells whose config a file or a pasted text is, and turns it into a `Config`.

The schema imports this module, so it passes in what is needed of it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbkit.config.sizes import fit_sizes
from nbkit.config.toml import SYNTAXES, parse, read_text, require_short, tidied, without_keys
from nbkit.errors import Error, some_of, suggestion
from nbkit.importers.commands.mapping import config_from_command
from nbkit.importers.commands.shell import KOHYA_SCRIPT, TRAINING_SCRIPT, find_invocation
from nbkit.importers.trainers import ai_toolkit, kohya, kohya_gui, onetrainer
from nbkit.importers.trainers.translation import Translation, located

MOST_PROBLEMS = 8
# The GUI's JSON has keys of sd-scripts too, so it is tried first.
_TRAINERS = (ai_toolkit, onetrainer, kohya_gui, kohya)
_LOCATIONS = """
    model data output vae components_from training_adapter sample_model masks references class_data start_from
    branch_from
""".split()  # noqa: SIM905
# Two ways to say one thing. If both are set, the first counts.
RIVALS = (("steps", "epochs"), ("sample_every", "sample_epochs"))
_NOT_PATHS = ("demo", "alpha", "none")
_WHAT_IS_READ = "nbkit reads its own TOML, and the configs of sd-scripts, kohya_ss, ai-toolkit and OneTrainer."


@dataclass(frozen=True)
class Reader:
    """Reads a `Config` with the overrides applied, and notes for the user."""

    config_class: Any
    idle_settings: Callable[[Any], list[str]]
    overrides: Mapping[str, Any]
    # For a model, data or output that the config does not name.
    fallbacks: Mapping[str, Any]

    def file(self, path: Path) -> tuple[Any, list[str]]:
        text = read_text(path)
        syntax = SYNTAXES.get(path.suffix.lower()) or _syntax_of(tidied(text))
        if not syntax and TRAINING_SCRIPT.search(text):
            return self.command(text, path.parent)
        return self._document(tidied(text), syntax or "TOML", str(path), path.parent)

    def pasted(self, text: str) -> tuple[Any, list[str]]:
        require_short(len(text), "The text")
        bare = tidied(text.replace("\xa0", " "))
        if syntax := _syntax_of(bare):
            return self._document(bare, syntax, "The text", None)
        return self.command(text)

    def command(self, text: str, beside: Path | None = None) -> tuple[Any, list[str]]:
        if not KOHYA_SCRIPT.fullmatch(find_invocation(text).script_name):
            config, notes = config_from_command(text, self.overrides, self.config_class, self.idle_settings)
            return (self.own(config.model_dump(exclude_defaults=True), beside) if beside else config), notes
        run = Translation(overrides=self.overrides, fallbacks=self.fallbacks, beside=beside)
        kohya.read_command(run, find_invocation(without_keys(text)))
        return self._finished(run)

    def _document(self, text: str, syntax: str, name: str, beside: Path | None) -> tuple[Any, list[str]]:
        document = parse(without_keys(text), syntax, name) if text.strip() else None
        if not isinstance(document, dict) or not document:
            raise Error(f"{name} holds no settings. {_WHAT_IS_READ}")
        is_own = any(isinstance(document.get(setting), str | list) for setting in ("model", "data"))
        for trainer in () if is_own else _TRAINERS:
            if trainer.is_config(document):
                run = Translation(overrides=self.overrides, fallbacks=self.fallbacks, beside=beside)
                trainer.read_config(run, document)
                return self._finished(run)
        return self.own(_with_plain_spaces({str(key): value for key, value in document.items()}), beside), []

    def own(self, settings: dict[str, Any], beside: Path | None = None) -> Any:
        """A `Config` alone, from nbkit's own settings."""
        known = self.config_class.model_fields
        unknown = [name[:60] for name in settings if name not in known]
        if len(unknown) == 1:
            raise Error(f"There is no setting called {unknown[0]!r}.{suggestion(unknown[0], known) or ' Remove it.'}")
        if unknown:
            raise Error(f"There are no settings called {some_of(unknown)}. {_WHAT_IS_READ}")
        fallbacks = {
            name: value for name, value in self.fallbacks.items() if name != "data" or "concepts" not in settings
        }
        return self.config_class(**fallbacks | overridden(_with_paths_found(settings, beside), self.overrides))

    def _finished(self, run: Translation) -> tuple[Any, list[str]]:
        if run["train_text_encoder"] and "target_layers" in run.settings:
            # Each of these trainers adapts CLIP's feed-forward layers too.
            run.settings["target_layers"] += ("fc1", "fc2")
        run.make_room_for_class_images()
        run.notes += fit_sizes(run.settings, run.overrides, is_unet=run.architecture == "unet")
        settings = overridden(_with_plain_spaces(run.settings), run.overrides)
        for name in ("model", "data", "output"):
            if name not in settings and name not in self.fallbacks:
                run.problems.append(f"The config names no {name}. Add it there, or pass {name}=...")
            # A placeholder lets the other settings be checked in the same pass.
            settings.setdefault(name, self.fallbacks.get(name, "missing"))
        try:
            config = self.config_class(**settings)
        except Error as error:
            for line in str(error).splitlines():
                key = run.key_of.get(line.split()[0])
                run.problems.append(f"{key}: {line[:200]}" if key else line[:200])
        else:
            leaks = [
                name for name, value in config.model_dump().items() if re.search(r"hf_[A-Za-z0-9]{20,}", str(value))
            ]
            run.problems += [f"{name} would hold an access token, which nbkit must not store." for name in leaks]
        if problems := list(dict.fromkeys(run.problems)):
            more = [f"There are {len(problems) - MOST_PROBLEMS} more."] if len(problems) > MOST_PROBLEMS else []
            raise Error("\n".join(problems[:MOST_PROBLEMS] + more))

        idle = [name for name in self.idle_settings(config) if name not in self.overrides]
        run.list(
            "No effect with the other settings",
            run.without_effect + [run.key_of[name] for name in idle if name in run.key_of],
        )
        run.list("Not found on this machine", run.not_found)
        if re.search(r"z.?image.turbo", config.model.lower()) and not config.training_adapter:
            run.notes.append('nbkit trains Z-Image Turbo under an adapter. For none, pass training_adapter="none".')
        settings = {name: value for name, value in settings.items() if name not in idle}
        return self.config_class(**settings), list(dict.fromkeys(run.notes))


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


def _syntax_of(text: str) -> str | None:
    """None for what may be a command."""
    code = re.sub(r"(?m)^[^\S\n]*#.*", "", text)
    if code.lstrip().startswith("{"):
        return "JSON"
    if re.search(r"(?m)^config:", code):
        return "YAML"
    lines = [line.strip() for line in code.split("\n")]
    # In a TOML, a script's name is within a value's quotes.
    is_command = re.search(r"\.py[\"']?\s+[^\s-]*-", code) or any(
        re.match(r"--\w", line) or (re.search(r"\.py\b", line) and not line.endswith(("'", '"'))) for line in lines
    )
    return "TOML" if any(re.match(r"\w+\s*=", line) for line in lines) and not is_command else None


def _with_plain_spaces(value: Any, setting: str = "") -> Any:
    """A web page's no-break spaces are other tokens in a prompt. A file's name may really have them."""
    if isinstance(value, dict):
        return {name: _with_plain_spaces(each, name) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_with_plain_spaces(each, setting) for each in value]
    return value.replace("\xa0", " ") if isinstance(value, str) and setting not in _LOCATIONS else value


def _with_paths_found(settings: dict[str, Any], beside: Path | None) -> dict[str, Any]:
    def found(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [found(each) for each in value]
        if isinstance(value, dict):
            return _with_paths_found(value, beside)
        return located(value, beside) if isinstance(value, str) and value.strip() and value not in _NOT_PATHS else value

    return {name: found(value) if name in (*_LOCATIONS, "concepts") else value for name, value in settings.items()}
