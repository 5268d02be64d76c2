"""Finds the one training command among the lines of a text."""

import re
from dataclasses import dataclass, field

from nbkit.config.commands.pasting import tidy
from nbkit.config.commands.scripts import Script, script_called
from nbkit.config.commands.splitting import split_statements
from nbkit.config.commands.variables import Variables, Word
from nbkit.errors import Error

_LAUNCHER = re.compile(r"(python[\d.]*|py|accelerate(-launch)?|torchrun|deepspeed|%?run)(\.exe)?")
_TRAINING_SCRIPT = re.compile(r"train_(dreambooth|text_to_image|lcm_distill)\w*\.py")


@dataclass
class Invocation:
    script: Script
    launcher_words: list[Word]
    script_words: list[Word]
    changes_folder: bool


@dataclass
class _Command:
    line: int
    words: list[Word]
    # Where a line that starts with a flag was joined on, without a continuation.
    loose_lines: list[int] = field(default_factory=list)

    def launcher_index(self) -> int | None:
        names = (base_name(word.text) for word in self.words)
        return next((index for index, name in enumerate(names) if _LAUNCHER.fullmatch(name)), None)

    def script_index(self) -> int | None:
        """Where the file that is run stands. One that is only downloaded or copied does not count."""
        index = next((index for index, word in enumerate(self.words) if word.text.endswith(".py")), None)
        if index is None:
            return None
        launcher = self.launcher_index()
        is_launched = launcher is not None and launcher < index
        starts_with_unset_variable = bool(self.words[0].problems)
        return index if is_launched or starts_with_unset_variable or (index == 0 and len(self.words) > 1) else None

    def script_name(self) -> str:
        index = self.script_index()
        return "" if index is None else base_name(self.words[index].text)


def base_name(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def is_flag(word: Word) -> bool:
    return bool(re.match(r"--?[A-Za-z][^\s=]*(=|$)", word.text))


def find_invocation(text: str) -> Invocation:
    commands = _commands(text)
    training = [command for command in commands if _TRAINING_SCRIPT.fullmatch(command.script_name())]
    if not training:
        raise _no_command(commands)
    names = [word for command in training for word in command.words if _TRAINING_SCRIPT.fullmatch(base_name(word.text))]
    if len(names) > 1:
        raise Error(f"The text has {len(names)} training commands, and a Config describes one run. Paste only one.")
    command = training[0]
    script, position = script_called(command.script_name()), commands.index(command)
    for later in commands[position + 1 :]:
        if later.loose_lines and later.script_index() is None:
            raise Error(
                f"The flags on line {later.loose_lines[0]} are cut off from the command by line {later.line}. "
                "Mend that line, or put # before it."
            )
    index = command.script_index() or 0
    return Invocation(
        script,
        launcher_words=command.words[command.launcher_index() or 0 : index],
        script_words=command.words[index + 1 :],
        changes_folder=any(earlier.words[0].text in ("cd", "%cd") for earlier in commands[:position] if earlier.words),
    )


def _commands(text: str) -> list[_Command]:
    """The statements, with those joined whose continuations were lost."""
    variables = Variables()
    commands: list[_Command] = []
    for statement in split_statements(tidy(text)):
        words = variables.read(statement.words)
        previous = commands[-1] if commands else None
        if previous and words and is_flag(words[0]):
            previous.words += words
            previous.loose_lines.append(statement.line)
        elif previous and words and _is_unfinished(previous, words[0], statement.words[0].pieces[0][0] != "bare"):
            previous.words += words
        else:
            commands.append(_Command(statement.line, words))
    return commands


def _is_unfinished(command: _Command, following: Word, is_quoted: bool) -> bool:
    if command.script_index() is None:
        return command.launcher_index() is not None and following.text.endswith(".py")
    return is_quoted and not _LAUNCHER.fullmatch(base_name(following.text))


def _no_command(commands: list[_Command]) -> Error:
    for command in commands:
        if name := command.script_name():
            return Error(
                f"{name} is not one of diffusers' DreamBooth, advanced, text-to-image or LCM scripts. If it is a "
                "renamed copy, give the original name, such as train_dreambooth_lora_sdxl.py."
            )
    for command in commands:
        problems = [problem for word in command.words if not is_flag(word) for problem in word.problems]
        if problems and command.launcher_index() is not None:
            return Error(f"The command on line {command.line} {problems[0]}")
    return Error(
        "The text has no training command. Paste it with the script's name, which decides the defaults, as in "
        "`accelerate launch train_dreambooth_lora_sdxl.py --pretrained_model_name_or_path=...`."
    )
