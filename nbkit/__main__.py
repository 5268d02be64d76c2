"""The command line: a thin shell over `Config` and `Trainer`."""

import argparse
import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

import nbkit
from nbkit.config.fields import fields_by_group
from nbkit.config.toml import RUN_SETTINGS, read_settings
from nbkit.errors import suggestion
from nbkit.storage.run_settings import read_run_settings

INTERRUPTED = 130


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m nbkit", description=nbkit.__doc__)
    train = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "train",
        help="train a run, or carry on with one, and export it",
        usage="python -m nbkit train [CONFIG.toml] [--SETTING VALUE ...]",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    train.add_argument(
        "file", nargs="?", default=None, metavar="CONFIG.toml", help="Settings, or a run folder. Flags override them."
    )
    for title, fields in fields_by_group().items():
        group = train.add_argument_group(title)
        for field in fields:
            options: dict[str, Any] = {"metavar": "|".join(field.choices) or "VALUE"}
            if field.kind == "boolean":
                options = {"action": argparse.BooleanOptionalAction}
            elif field.kind == "array":
                options |= {"nargs": "+", "action": "extend"}
            default = "" if field.default in (None, ()) else f" Default: {field.default}."
            group.add_argument(_flag(field.name), help=field.help + default, **options)
    return parser


def _settings_in(path: Path) -> dict[str, Any]:
    if path.is_dir() or path.name == RUN_SETTINGS:
        return read_run_settings(path if path.is_dir() else path.parent)
    return read_settings(path)


def main(arguments: list[str] | None = None) -> int:
    known, unknown = _parser().parse_known_args(arguments)
    flags = vars(known)
    file = flags.pop("file")
    try:
        if unknown:
            word = unknown[0].split("=")[0]
            remedy = suggestion(word, map(_flag, nbkit.Config.model_fields)) or " See python -m nbkit train --help."
            raise nbkit.Error(f"{word!r} is not a flag.{remedy}")
        if file and not Path(file).exists():
            raise nbkit.Error(
                f"There is no settings file {file!r}. If that is part of a flag's value, quote the value."
            )
        config = nbkit.Config(**(_settings_in(Path(file)) if file else {}) | flags)
        trainer = nbkit.Trainer(config)
        trainer.run()
        if not trainer.finished:
            return INTERRUPTED
        trainer.export()
    except nbkit.Error as error:
        print(f"nbkit: {error}", file=sys.stderr)
        return 1
    return 0


def run_as_program(arguments: list[str] | None = None) -> NoReturn:
    """Outside `run()`, which handles Stop itself, nothing waits to be saved, and unwinding can print tracebacks."""

    def leave(*_: object) -> NoReturn:
        os.write(sys.stderr.fileno(), b"nbkit: Stopped. Run it again to carry on.\n")
        os._exit(INTERRUPTED)

    signal.signal(signal.SIGINT, leave)
    sys.exit(main(arguments))


if __name__ == "__main__":
    run_as_program()
