"""The command line: a thin shell over the public interface."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import nbkit
from nbkit.config.fields import Field, fields_by_group
from nbkit.config.overrides import overridden
from nbkit.config.schema import outranked_settings
from nbkit.config.toml import RUN_SETTINGS
from nbkit.errors import some_of, suggestion
from nbkit.events import warning
from nbkit.runtime import NAMED
from nbkit.storage.run import Run, holds_a_run

INTERRUPTED = 130
_CONFIG_HELP = "A run folder, or a config of nbkit, kohya, ai-toolkit or OneTrainer. Flags override it."
# The settings that change how images are read, or what is reported of them.
_OF_DATA = (
    *("model", "resolution", "crop", "repeats", "concepts", "masks", "references", "image_column", "data_subset"),
    *("prompt", "trigger", "add_trigger", "caption_column", "caption_lines", "wildcards"),
    *("class_prompt", "class_data", "class_images", "folder_repeats"),
)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add_flags(group: Any, fields: Iterable[Field]) -> None:
    for field in fields:
        options: dict[str, Any] = {"metavar": "|".join(field.choices) or "VALUE"}
        if field.kind == "boolean":
            options = {"action": argparse.BooleanOptionalAction}
        elif field.kind == "array":
            options |= {"nargs": "+", "action": "extend"}
        elif field.takes_several:
            options |= {"action": "append"}
        default = "" if field.default in (None, ()) else f" Default: {field.default}."
        again = " Give the flag once for each." if options.get("action") == "append" else ""
        group.add_argument(_flag(field.name), help=field.help + again + default, **options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m nbkit", description=nbkit.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    def command(name: str, arguments: str, help: str) -> argparse.ArgumentParser:
        usage = f"python -m nbkit {name} {arguments} [--SETTING VALUE ...]"
        return commands.add_parser(name, help=help, usage=usage, argument_default=argparse.SUPPRESS, allow_abbrev=False)

    groups = fields_by_group()
    train = command("train", "[CONFIG]", "train a run, or carry on with one, and export it")
    plan = command("plan", "[CONFIG]", "forecast a run's memory, files and download, and say how it would run")
    prepare = command("prepare", "[CONFIG]", "check the data, and encode the images and captions, without a GPU")
    train.add_argument("--minutes", type=float, default=None, help="Pause, save and upload within this time.")
    plan.add_argument("--machine", default=None, metavar="|".join(NAMED), help="This machine if left out.")
    for each in (train, plan, prepare):
        each.add_argument("file", nargs="?", default=None, metavar="CONFIG", help=_CONFIG_HELP)
        for title, fields in groups.items():
            _add_flags(each.add_argument_group(title), fields)

    data = command("data", "PATH [PATH ...]", "read images and captions, and say what is wrong with them")
    data.add_argument("data", nargs="+", metavar="PATH", help="A folder, a zip, a Parquet file or a dataset's hub id.")
    _add_flags(data, (field for fields in groups.values() for field in fields if field.name in _OF_DATA))

    def tool(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)

    export = tool("export", "export a step of a run, and print the file's path last")
    export.add_argument("run", metavar="RUN", help="A run folder.")
    export.add_argument("--format", default="diffusers", metavar="diffusers|kohya", help="kohya is for ComfyUI.")
    export.add_argument("--step", type=int, help="A step with a checkpoint or a snapshot. The latest if left out.")
    export.add_argument("--precision", default="fp32", metavar="fp32|fp16", help="Default: fp32.")
    export.add_argument("--model", help="Where the base model is now, if it has moved and the export needs it.")

    resize = tool("resize", "lower a LoRA's rank, say what is lost, and print the new file's path last")
    resize.add_argument("lora", metavar="FILE")
    resize.add_argument("--rank", type=int, required=True)
    resize.add_argument("--output", metavar="FILE", help="Beside the LoRA if left out.")

    merge = tool("merge", "add LoRAs up into one, and print the new file's path last")
    merge.add_argument("loras", nargs="+", metavar="FILE")
    merge.add_argument("--output", metavar="FILE", required=True)
    merge.add_argument("--strength", type=float, nargs="+", default=[1.0], help="One for all files, or one for each.")
    merge.add_argument("--rank", type=int, help="Resize the sum. If left out, the ranks add up and nothing is lost.")

    check = tool("check", "train tiny models on this machine's GPU or CPU, and print what works, for a bug report")
    either = check.add_mutually_exclusive_group()
    either.add_argument("--model", help="Also time real steps of this model, which is downloaded if need be.")
    either.add_argument("--run", help="Print instead what this run's galleries measured, without its prompts or paths.")
    return parser


def _config(file: str | None, flags: dict[str, Any], **fallbacks: Any) -> nbkit.Config:
    if not file:
        return nbkit.Config(**fallbacks | _with_the_runs_own(flags))
    # A run that has lost that file still has its settings, in its checkpoints.
    if not (path := Path(file).expanduser()).exists() and path.name != RUN_SETTINGS:
        remedy = (
            "If that is part of a flag's value, quote the value. A switch, such as --flip or --no-flip, takes none."
        )
        raise nbkit.Error(f"There is no settings file {file!r}. {remedy}")
    from nbkit.importers import read_file

    return read_file(path, flags, fallbacks)


def _with_the_runs_own(flags: dict[str, Any]) -> dict[str, Any]:
    """If `output` holds a run, the flags change its settings, and the others stay as they were."""
    if "output" not in flags or not holds_a_run(folder := Path(flags["output"]).expanduser()):
        return flags
    try:
        settings = overridden(Run(folder).settings(), flags)
    except nbkit.Error as error:
        print(warning(f"the run's own settings cannot be read, so only the flags count. {error}"))
        return flags
    if kept := [name for name in settings if name not in flags]:
        print(f"The run keeps its {some_of(kept, most=20)}. To reset one, delete its line in {folder / RUN_SETTINGS}.")
    return settings


def _train(file: str | None, minutes: float | None, **flags: Any) -> int:
    config = _config(file, flags)  # first, so that a mistake is reported without waiting for torch
    started, trainer = time.monotonic(), nbkit.Trainer(config)
    if minutes and minutes > 0:  # Loading counts too.
        minutes = max(0, minutes - (time.monotonic() - started) / 60)
    trainer.run(minutes=minutes)
    if not trainer.finished:
        return INTERRUPTED
    trainer.export()
    return 0


def _prepare(file: str | None, **flags: Any) -> None:
    config = _config(file, flags)
    from nbkit.training.preparing import prepare

    print(prepare(config))


def _plan(file: str | None, machine: str | None, **flags: Any) -> None:
    from nbkit.memory.forecast import forecast_for

    config = _config(file, flags, data="none", output=os.devnull)
    print(forecast_for(config, machine), *outranked_settings(config), sep="\n")


def _data(**flags: Any) -> None:
    dataset = nbkit.read_data(nbkit.Config(**{"model": "none", "output": os.devnull} | flags))
    for example in dataset.examples:
        width, height = example.size
        print(f"{example.label}  {width} x {height}  {example.caption or '(no caption)'}")
    print(dataset)


def _export(run: str, format: str, step: int | None, precision: str, model: str | None) -> None:
    from nbkit.export.files import export
    from nbkit.export.result import stored_result

    folder = Run(run)
    print(export(stored_result(folder, *folder.latest(), step, model), format, precision))


def _resize(**arguments: Any) -> None:
    print(nbkit.resize_lora(**arguments))


def _merge(strength: list[float], **arguments: Any) -> None:
    print(nbkit.merge_loras(strength=strength if len(strength) > 1 else strength[0], **arguments))


def _check(model: str | None, run: str | None) -> int:
    from nbkit.check import check, signals_of

    if run is not None:
        print(signals_of(Run(run)))
        return 0
    return 0 if check(model) else 1


def main(arguments: list[str] | None = None) -> int:
    known, unknown = _parser().parse_known_args(arguments)
    flags = vars(known)
    command = flags.pop("command")
    try:
        if unknown:
            word = unknown[0].split("=")[0]
            settings = tuple(nbkit.Config.model_fields)
            names = {"train": settings, "plan": settings, "prepare": settings, "data": _OF_DATA}.get(
                command, tuple(flags)
            )
            remedy = suggestion(word, map(_flag, names)) or f" See python -m nbkit {command} --help."
            raise nbkit.Error(f"{word!r} is not a flag.{remedy}")
        commands: dict[str, Callable[..., int | None]] = {"train": _train, "plan": _plan, "data": _data}
        commands |= {"prepare": _prepare, "check": _check, "export": _export, "resize": _resize, "merge": _merge}
        return commands[command](**flags) or 0
    except nbkit.Error as error:
        print(f"nbkit: {error}", file=sys.stderr)
        return 1


def run_as_program(arguments: list[str] | None = None) -> NoReturn:
    """Outside `run()`, which handles Stop itself, nothing waits to be saved, and unwinding can print tracebacks."""

    def leave(*_: object) -> NoReturn:
        os.write(sys.stderr.fileno(), b"nbkit: Stopped. Run it again to carry on.\n")
        os._exit(INTERRUPTED)

    signal.signal(signal.SIGINT, leave)
    # A terminal that cannot show a caption's characters must not end the run.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main(arguments))


if __name__ == "__main__":
    run_as_program()
