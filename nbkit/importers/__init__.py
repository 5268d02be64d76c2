"""Reads commands and configs, nbkit's own and other trainers': text in, and a `Config` out.

This module tells whose text it is. Each trainer's module fills in a `Translation`, and asks the family's record
(`families/other_trainers.py`) whatever depends on the model.
"""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nbkit.config import Config
from nbkit.config.privacy import without_keys, without_tokens
from nbkit.config.toml import RUN_SETTINGS, read_text, require_short
from nbkit.errors import Error
from nbkit.importers import ai_toolkit, onetrainer, own
from nbkit.importers.diffusers import mapping
from nbkit.importers.documents import SYNTAXES, parse, syntax_of, tidied
from nbkit.importers.kohya import command, gui, training
from nbkit.importers.shell import find_invocation
from nbkit.importers.translation import Translation, with_plain_spaces

# The GUI's JSON has keys of sd-scripts too, so it is tried first.
_TRAINERS = (ai_toolkit, onetrainer, gui, training)


def read_command(text: str, overrides: Mapping[str, Any]) -> Config:
    if not isinstance(text, str):
        raise Error(f"A command is text, not a {type(text).__name__}. Paste it between r''' and '''.")
    return _announced(*_masked(_command, text, Translation(overrides, {})))


def read_file(path: str | os.PathLike[str], overrides: Mapping[str, Any], fallbacks: Mapping[str, Any]) -> Config:
    """`fallbacks` stand in for a model, data or output that the file does not name."""
    if not isinstance(path, str | os.PathLike) or "\n" in str(path):
        raise Error("from_file takes the path of a file. Save the config, or paste it into the form.")
    file = Path(os.path.expanduser(path))  # noqa: PTH111 (never raises)
    return _announced(*_masked(_file, file, Translation(overrides, fallbacks)))


def read_pasted(text: str, overrides: Mapping[str, Any], fallbacks: Mapping[str, Any]) -> tuple[Config, list[str]]:
    """The settings of a command or of a config file's content, and notes for the user."""
    return _masked(_pasted, text, Translation(overrides, fallbacks))


def _announced(config: Config, notes: list[str]) -> Config:
    for note in notes:
        print(note)
    return config


def _masked(read: Callable[[Translation, Any], Config], source: object, run: Translation) -> tuple[Config, list[str]]:
    """Reads with no token in a note or an error."""
    try:
        return read(run, source), [without_tokens(note) for note in dict.fromkeys(run.notes)]
    except Error as error:
        message = without_tokens(str(error))
    # Raised outside the except block, so that the unmasked error is not chained to it.
    raise Error(message)


def _file(run: Translation, path: Path) -> Config:
    if os.path.isdir(path):  # noqa: PTH112 (never raises)
        return own.read_run(run, path)
    if path.name == RUN_SETTINGS:
        return own.read_run(run, path.parent)
    text, run.beside = read_text(path), path.parent
    syntax = SYNTAXES.get(path.suffix.lower()) or syntax_of(tidied(text))
    if not syntax and _training_script().search(text):
        return _command(run, text)
    return _document(run, tidied(text), syntax or "TOML", str(path))


def _pasted(run: Translation, text: str) -> Config:
    require_short(len(text), "The text")
    bare = tidied(text.replace("\xa0", " "))
    return _document(run, bare, syntax, "The text") if (syntax := syntax_of(bare)) else _command(run, text)


def _training_script() -> re.Pattern[str]:
    return re.compile(f"{mapping.SCRIPT_PATTERN}|{command.script_pattern()}")


def _command(run: Translation, text: str) -> Config:
    invocation = find_invocation(without_keys(text), _training_script())
    if invocation.changes_folder:
        run.notes.append("cd is not followed: relative paths start from the current folder.")
    if re.fullmatch(command.script_pattern(), invocation.script_name):
        return command.read_command(run, invocation)
    config = mapping.read_command(run, invocation)
    return own.read_config(run, config.model_dump(exclude_defaults=True)) if run.beside else config


def _document(run: Translation, text: str, syntax: str, name: str) -> Config:
    document = parse(text, syntax, name) if text.strip() else None
    if not isinstance(document, dict) or not document:
        raise Error(f"{name} holds no settings. {own.WHAT_IS_READ}")
    is_own = any(isinstance(document.get(setting), str | list) for setting in ("model", "data"))
    for trainer in () if is_own else _TRAINERS:
        if trainer.is_config(document):
            return trainer.read_config(run, document)
    return own.read_config(run, with_plain_spaces({str(key): value for key, value in document.items()}))
