"""A command of kohya's scripts, with the training TOML that it may name."""

import re
from typing import Any

from nbkit.config import Config
from nbkit.errors import Error
from nbkit.importers.documents import read_document
from nbkit.importers.keys import Keys, flag_value, is_among
from nbkit.importers.kohya import fine_tune, tables
from nbkit.importers.kohya.training import flattened, translate
from nbkit.importers.shell import UNCLOSED_QUOTE, Invocation, Word, grouped, joined
from nbkit.importers.translation import Translation, family_where, records


def script_pattern() -> str:
    """The names of kohya's training scripts, whether nbkit reads their commands or not."""
    full = filter(None, (record.kohya.full_script for record in records()))
    return "|".join([r"\w*train_network\.py|sd3_train\.py", *map(re.escape, full)])


def read_command(run: Translation, invocation: Invocation) -> Config:
    script = invocation.script_name
    if not (family := family_where(lambda record: script in (record.kohya.script, record.kohya.full_script))):
        known = ", ".join(name for each in records() for name in (each.kohya.script, each.kohya.full_script) if name)
        raise Error(f"nbkit does not read commands for {script}. Of kohya's scripts, it reads {known}.")
    run.family = family
    if script == run.record.kohya.full_script:
        fine_tune.begin(run, run.record.kohya.full_trains_text_encoder)
    launcher = Keys({name: flag_value(values[:1]) for name, values in _flags(invocation.launcher_words)}, run, "--")
    launcher.is_strict = False
    if "config_file" in launcher:
        launcher.skip("config_file")
        run.notes.append("nbkit does not read accelerate's --config_file. Type --num_processes if it matters.")
    flags = flags_in(run, invocation.script_words)
    keys = launcher
    if "config_file" in flags:
        name = Keys({"config_file": flags.pop("config_file")}, run, "--")
        if not (path := run.companion(name, "config_file")):
            raise Error("The file that --config_file names is not here. Correct its path, or give that file itself.")
        document, run.beside = read_document(path), path.parent
        keys = Keys(flattened(document) if isinstance(document, dict) else {}, run, parent=launcher)
    return translate(run, Keys(flags, run, "--", keys), has_script=True)


def flags_in(run: Translation, words: list[Word]) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for name, values in _flags(words):
        problems, takes_several = joined(values).problems, is_among(name, tables.TAKE_SEVERAL)
        if UNCLOSED_QUOTE in problems:
            run.problems.append(f"--{name} {UNCLOSED_QUOTE}")
        elif not problems and any(re.search(r"\s--\w+_\w+", value.text) for value in values):
            run.problems.append(f"--{name} has another flag inside its value. Add the missing quote or space.")
        elif not problems and len(values) > 1 and not takes_several:
            run.problems.append(f"There is a stray word after --{name}. Put a value that has spaces in quotes.")
        else:
            flags[name] = flag_value(values, takes_several)
    if any(word.text or word.problems for word in grouped(words)[0]):
        run.problems.append("There is a stray word after the script's name. Start each flag with --.")
    return flags


def _flags(words: list[Word]) -> list[tuple[str, list[Word]]]:
    return [(name[2:].replace("-", "_"), values) for name, values in grouped(words)[1] if name.startswith("--")]
