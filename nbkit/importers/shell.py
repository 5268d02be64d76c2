"""From pasted text to the words of its one training command, without running a shell.

The steps are in order: strip prompts and Markdown, split into words, expand variables, and find the command.
One set of rules covers sh, cmd, PowerShell and notebook cells, because the text does not say which it is. `shlex` knows
only sh, and does not tell which parts of a word were quoted, which decides whether a variable is expanded.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from nbkit.errors import Error

# A whole notebook has fewer. The limit also holds for all that its variables stand for.
MOST_COMMAND_CHARACTERS = 100_000
# Zero-width joiners matter in emoji and in some languages, so they are removed only next to ASCII.
_INVISIBLE = re.compile(r"[\ufeff\u200b\u200e\u200f\u2060\u00ad]|(?<=[\0-~])[\u200c\u200d]|[\u200c\u200d](?=[\0-~])")
_ODD_SPACE = re.compile(r"[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_NOT_CODE = re.compile(r"(```+|~~~+)[\w-]*$|@?rem(\s|$)|::", re.IGNORECASE)
_PROMPT = re.compile(
    r"""
    (\([\w.-]+\)\s*)?                       # a virtual environment
    ( PS(\s[^>]*)?>
    | [A-Za-z]:\\[^>"=]*(?<!\s)>
    | \[?[\w.-]+@[\w.-]+[:\s][^$#]*[$#](?=\s)
    | In\s\[\d*\]: | More\? | [$%](?=\s) | >+(?=\s|--|$)
    )\s*
    """,
    re.VERBOSE,
)
# Starts with ">", but is not a prompt.
_REDIRECTION_LINE = re.compile(r">>?\s*(?!-)[^\s=]+(?<!\.py)(\s+2>&1)?\s*&?$")


def _strip_decoration(text: str) -> str:
    """Removes the prompts, fences and invisible characters that come with a paste. Line numbers are kept."""
    text = _ODD_SPACE.sub(" ", _INVISIBLE.sub("", text))
    return "\n".join(map(_code_of, text.splitlines()))


def _code_of(line: str) -> str:
    code = line.strip()
    if _REDIRECTION_LINE.match(code):
        return line
    if prompt := _PROMPT.match(code):
        code = code[prompt.end() :]
    if _NOT_CODE.match(code):
        return ""
    if inline := re.fullmatch(r"`(?!#)([^`]+)`", code):
        code = inline[1]
    code = code.removeprefix("```").removesuffix("```").removeprefix("!")
    # A plain line keeps its indentation, which may be within quotes.
    return line if code == line.strip() else code


_DOUBLE_QUOTES, _SINGLE_QUOTES = '"\u201c\u201d\u201e', "'\u2018\u2019"
_DASH = r"[-\u2010-\u2015\u2212]"
_FLAG_START = rf"(?:{_DASH}{{2}}|[\u2013\u2014])[A-Za-z]"

_DASHES = re.compile(rf"(?={_FLAG_START}){_DASH}+")
_CONTINUATION = r"(?:\\\\?|[\^`])(?:[ \t]+#.*|[ \t]*)(?:\n|\Z)"
# What is left of a continuation when the lines were joined into one.
_COLLAPSED = rf"[\\^`](?:[ \t]*(?={_FLAG_START})|[ \t]+(?=\S*train_\w+\.py))"
_GAP = r"[ \t]+|#.*|`#[^`\n]*`|[\\^`](?=[ \t])"
_REDIRECTION = r"[\d&*]?>>?(?:&\d|[ \t]*(?:\"[^\"\n]*\"|'[^'\n]*'|\$\(.*?\)|[^\s;|&])*)|<[ \t]+\S+"
_BETWEEN_WORDS = re.compile(f"{_CONTINUATION}|{_COLLAPSED}|{_GAP}|{_REDIRECTION}")
_END = re.compile(r"\n|;|&&|\|[|&]?|&(?=\s|\Z)")
_END_OF_WORD = re.compile(rf"[ \t>]|{_END.pattern}|{_CONTINUATION}|{_COLLAPSED}")
# ${...}, $(...), `...` and <placeholder> stay in one word, even with spaces inside.
# The bounds keep the search short for an end that never comes.
_GROUP = re.compile(r"\$\{(?:[^{}\n]|\{[^{}\n]*\})*\}|\$\([^)\n]{0,999}\)|`[^`\s][^`\n]*`|<\w(?:[\w./-]| (?!-))*>")
_WINDOWS_ROOT = re.compile(r"(?:^|=)(?:[A-Za-z]:|\.\.?|%\w+%|\$env:\w+)$")
_AFTER_VALUE = re.compile(rf"[ \t]*(?:$|[\\^`#;|&>]|{_FLAG_START})|[ \t]+[{_DOUBLE_QUOTES}{_SINGLE_QUOTES}]", re.M)
_FLAG_LINE = re.compile(rf"\n\s{{0,999}}+{_FLAG_START}")

Quoting = Literal["bare", "double", "single", "escaped", "unclosed"]


@dataclass
class RawWord:
    """A word whose variables are still to be filled in."""

    source: str = ""
    pieces: list[tuple[Quoting, str]] = field(default_factory=list)
    text: str = ""

    def add(self, quoting: Quoting, text: str) -> None:
        self.text += text
        if self.pieces and self.pieces[-1][0] == quoting:
            text = self.pieces.pop()[1] + text
        self.pieces.append((quoting, text))

    @property
    def is_windows_path(self) -> bool:
        return "\\" in self.text or bool(_WINDOWS_ROOT.search(self.text, max(0, len(self.text) - 100)))


@dataclass
class Statement:
    line: int
    words: list[RawWord] = field(default_factory=list)


def _split_statements(text: str) -> list[Statement]:
    statements, start, at, after_flag = [Statement(1)], 0, 0, False
    while at < len(text):
        if skipped := _BETWEEN_WORDS.match(text, at):
            at = skipped.end()
        elif end := _END.match(text, at):
            at, after_flag = end.end(), False
            statements.append(Statement(statements[-1].line + text.count("\n", start, at)))
            start = at
        else:
            word, at = _read_word(text, at, after_flag)
            after_flag |= word.text.startswith("--")
            statements[-1].words.append(word)
    return [statement for statement in statements if statement.words]


def _read_word(text: str, start: int, after_flag: bool) -> tuple[RawWord, int]:
    word, at = RawWord(), start
    if dashes := _DASHES.match(text, at):
        word.add("bare", "--")
        at = dashes.end()
    while at < len(text):
        character, following = text[at], text[at + 1 : at + 2]
        if character == "\\" and word.is_windows_path:
            word.add("escaped", character)
            at += 1
        elif _END_OF_WORD.match(text, at):
            break
        elif character == "\\" and following in " \"'$`#&;|()<>!":
            word.add("escaped", following)
            at += 2
        elif character in _DOUBLE_QUOTES + _SINGLE_QUOTES and not _is_apostrophe(text, at, word):
            # Only a flag's value may span lines, or a quote in a page's prose would swallow the command.
            at = _read_quoted(text, at, word, may_span_lines=after_flag or word.text.startswith("--"))
        else:
            group = _GROUP.match(text, at)
            piece = group[0] if group else character
            word.add("bare", piece)
            at += len(piece)
    word.source = text[start:at]
    return word, at


def _is_apostrophe(text: str, at: int, word: RawWord) -> bool:
    follows_string_prefix = re.search(r"(^|=)[rf]{1,2}$", word.text[-4:])
    return _is_within_a_word(text, at) and not follows_string_prefix


def _is_within_a_word(text: str, at: int) -> bool:
    return text[at] in _SINGLE_QUOTES and text[at - 1 : at].isalnum() and text[at + 1 : at + 2].isalpha()


def _read_quoted(text: str, opening: int, word: RawWord, may_span_lines: bool) -> int:
    """Adds the quoted text to the word, and returns the position after it."""
    quoting: Quoting = "double" if text[opening] in _DOUBLE_QUOTES else "single"
    inside, at = RawWord(pieces=[(quoting, "")]), opening + 1
    while at < len(text):
        character, following = text[at], text[at + 1 : at + 2]
        if character == "\n" and (not may_span_lines or _FLAG_LINE.match(text, at)):
            break
        if _closes(text, opening, at):
            word.pieces += inside.pieces
            word.text += inside.text
            return at + 1
        is_escape = quoting == "double" and character == "\\"
        if is_escape and following == "\n" and not _FLAG_LINE.match(text, at + 1):
            at += 2
        elif is_escape and following in ('"', "$", "`") and not inside.is_windows_path:
            inside.add("escaped", following)
            at += 2
        else:
            inside.add(quoting, character)
            at += 1
    word.add("unclosed", "")
    return at


def _closes(text: str, opening: int, at: int) -> bool:
    opener, character = text[opening], text[at]
    if character not in (_DOUBLE_QUOTES if opener in _DOUBLE_QUOTES else _SINGLE_QUOTES) or _is_within_a_word(text, at):
        return False
    if character.isascii():
        return opener.isascii() or bool(_AFTER_VALUE.match(text, at + 1))
    # A curly quote may belong to the prompt, so it closes only where a value can end.
    if opener.isascii() and text[at + 1 : at + 2] == opener:
        return False
    return bool(_AFTER_VALUE.match(text, at + 1)) or (not opener.isascii() and opener in _DOUBLE_QUOTES)


UNCLOSED_QUOTE = "has a quote that is never closed. Close it."

# Not every name with TOKEN in it: DreamBooth commands often keep their trigger word in $TOKEN or $UNIQUE_TOKEN.
_SECRET_NAME = re.compile(r"(^|_)(HF|HUB|HUGGING_?FACE|ACCESS|AUTH|API|WRITE)_?(TOKEN|KEY)|PASSWORD", re.IGNORECASE)
_BRANCHING = ("if", "elif", "else", "case", "for", "while")
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(
    rf"""
      (?P<directory> \$\(\s*pwd\s*\) | `pwd` )
    | (?P<command> \$\([^)]*\)? | `[^`]+` )
    | \$(?i:env):(?P<powershell>{_NAME}) | %(?P<cmd>{_NAME})%
    | \$(?P<plain>{_NAME}) | \$(?P<positional>\d)
    | \$\{{(?:env:)?(?P<braced>{_NAME}) (?::?[-=](?P<default>(?:[^{{}}]|\{{[^{{}}]*\}})*))? \}}
    | (?P<expression> \$\{{[^}}]{{0,999}}+\}} )
    | \{{(?P<python>{_NAME})\}} | (?P<code> \{{[A-Za-z_][^}}]*\}}? )
    """,
    re.VERBOSE,
)
_ASSIGNMENT = re.compile(
    rf"(?:export )?(?:(?P<sigil>\$(?i:env:)?)?(?P<name>{_NAME})|os\.environ\[.(?P<key>{_NAME}).\])"
    r"(?P<equals> ?= ?)(?P<value>.*)"
)
_STRING = re.compile(
    rf"(?P<prefix>[rf]*)(?:[{_DOUBLE_QUOTES}](?P<double>(?:\\\"|[^{_DOUBLE_QUOTES}])*)[{_DOUBLE_QUOTES}]"
    rf"|[{_SINGLE_QUOTES}](?P<single>(?:\\'|[^'])*)[{_SINGLE_QUOTES}])"
)


@dataclass(frozen=True)
class Word:
    text: str
    # Why the text could not be worked out. Each follows a flag's name in a message, if that flag is needed.
    problems: tuple[str, ...] = ()


def joined(words: Iterable[Word], separator: str = "") -> Word:
    words = list(words)
    problems = dict.fromkeys(problem for word in words for problem in word.problems)
    return Word(separator.join(word.text for word in words), tuple(problems))


def _unreadable(problem: str) -> Word:
    return Word("", (problem,))


def _computed(name: str) -> Word:
    return _unreadable(f"uses the variable {name}, which is computed by code that nbkit does not run. Write it out.")


class Variables:
    """Remembers the variables that a text sets, and expands them."""

    def __init__(self) -> None:
        self._values: dict[str, Word] = {}
        self._set_in_python: set[str] = set()
        self._has_branched = False
        self._filled_in = 0

    def read(self, statement: list[RawWord]) -> list[Word]:
        """Records the statement's assignments, and returns its other words, expanded."""
        self._has_branched |= statement[0].source.rstrip(":") in _BRANCHING
        source = " ".join(word.source for word in statement)
        words = [] if self._read_assignment_line(statement, source) else self._read_words(statement)
        if added_to := re.match(rf"\$?({_NAME}) ?[-+*/]=", source):
            self._values[added_to[1]] = _computed(added_to[1])
        return words

    def _set(self, name: str, value: Word) -> None:
        is_uncertain = self._has_branched and self._values.get(name, value) != value
        self._values[name] = _computed(name) if is_uncertain else value

    def _read_words(self, statement: list[RawWord]) -> list[Word]:
        words: list[Word] = []
        for raw in statement:
            word = self._expand(raw)
            if not words and raw.source in ("export", "env"):
                continue
            if not words and re.match(rf"{_NAME}=", raw.source):
                self._assign(word)
            elif re.fullmatch(r"[$%{]+\w+[%}]?", raw.source) and re.search(r"(^|\s)--\w|^accelerate ", word.text):
                # Only a variable that holds flags is split. Any other stays one word, since it may be a prompt.
                parts = (part for inner in _split_statements(word.text) for part in inner.words)
                words += [joined([self._expand(part), Word("", word.problems)]) for part in parts]
            else:
                words.append(word)
        return words

    def _assign(self, word: Word) -> None:
        if parts := re.fullmatch(rf"({_NAME})(?: ?= ?| )(.*)", word.text):
            self._set(parts[1], Word(parts[2], word.problems))

    def _read_assignment_line(self, statement: list[RawWord], source: str) -> bool:
        if statement[0].source.lower() in ("set", "@set", "%env", "%set_env"):
            self._assign(joined(map(self._expand, statement[1:]), " "))
            return True
        if not (found := _ASSIGNMENT.fullmatch(source)):
            return False
        name, value = found["name"] or found["key"], found["value"]
        is_shell = found["name"] and not found["sigil"] and found["equals"] == "="
        if is_shell and not re.match(r"[rf]+[\"']|[\w.]+\(", value):
            # A line such as A="b" is Python too.
            if len(statement) == 1:
                self._set_in_python.add(name)
            return False
        self._set(name, self._literal(name, value, in_powershell=bool(found["sigil"])))
        if not found["sigil"]:
            self._set_in_python.add(name)
        return True

    def _literal(self, name: str, source: str, in_powershell: bool) -> Word:
        if string := _STRING.fullmatch(source):
            text = string["double"] or string["single"] or ""
            if in_powershell:
                return self._fill(text, "double" if string["double"] else "single")
            if "r" not in string["prefix"]:
                text = re.sub(r"\\([\\\"'])", r"\1", text)
            return self._fill(text, "bare") if "f" in string["prefix"] else Word(text)
        if re.fullmatch(r"-?[\d.][\d._eE+-]*|True|False", source):
            return Word(source)
        if re.fullmatch(rf"\$?{_NAME}", source):
            return self._look_up(source.removeprefix("$"))
        return _computed(name)

    def _expand(self, raw: RawWord) -> Word:
        return joined(self._fill(text, quoting) for quoting, text in raw.pieces)

    def _fill(self, text: str, quoting: Quoting) -> Word:
        if quoting == "unclosed":
            return _unreadable(UNCLOSED_QUOTE)
        parts, at = [], 0
        for reference in _REFERENCE.finditer(text):
            if quoting != "escaped" and (value := self._resolve(reference, quoting)):
                parts += [Word(text[at : reference.start()]), value]
                at = reference.end()
                # A variable that is set to itself twice, again and again, doubles each time.
                self._filled_in += len(value.text)
                if self._filled_in > MOST_COMMAND_CHARACTERS:
                    raise _too_long("The text's variables stand for")
        return joined([*parts, Word(text[at:])])

    def _resolve(self, reference: re.Match[str], quoting: Quoting) -> Word | None:
        """The reference's value, or None if it is literal text."""
        before, after = (reference.string[max(0, at) : at + 1] for at in (reference.start() - 1, reference.end()))
        if name := reference["python"]:
            # A notebook fills in braces before the shell sees any quotes. Otherwise they can be part of a prompt.
            is_whole_or_path = before in ("", "/") and after in ("", "/")
            is_variable = name in self._set_in_python or quoting == "bare" or (quoting == "double" and is_whole_or_path)
            return self._look_up(name) if is_variable else None
        if quoting == "single" or (quoting == "double" and (reference["positional"] or reference["code"])):
            return None
        if reference["directory"]:
            return Word(str(Path.cwd()))
        if reference["command"]:
            return _unreadable("takes the output of a command, and nbkit runs no shell. Write the value out.")
        if reference["expression"] or reference["code"]:
            return _unreadable("has an expression in braces, which nbkit does not evaluate. Write the value out.")
        if name := reference["powershell"] or reference["cmd"]:
            spelling = next((known for known in (*self._values, *os.environ) if known.lower() == name.lower()), None)
            if spelling is None and name.upper() == "CD":
                return Word(str(Path.cwd()))
            is_percentage = spelling is None and before.isdigit()
            return None if is_percentage else self._look_up(spelling or name)
        name = reference["plain"] or reference["braced"] or reference["positional"]
        if reference["default"] is not None and not _SECRET_NAME.search(name):
            value = self._values.get(name, Word(os.environ.get(name, "")))
            if value == Word(""):
                return self._fill(reference["default"].strip("\"'"), "double")
        return self._look_up(name)

    def _look_up(self, name: str) -> Word:
        if _SECRET_NAME.search(name):
            return _unreadable(f"uses the variable {name}, which holds a secret that nbkit must not store. Remove it.")
        if name in self._values:
            return self._values[name]
        if name.upper() == "PWD":
            return Word(str(Path.cwd()))
        if name in os.environ:
            return Word(os.environ[name])
        return _unreadable(f"uses the variable {name}, which is not set. Put {name}=... above the command.")


_LAUNCHER = re.compile(r"(python[\d.]*|py|accelerate(-launch)?|torchrun|deepspeed|%?run)(\.(?i:exe))?")


@dataclass
class Invocation:
    script_name: str
    launcher_words: list[Word]
    script_words: list[Word]
    changes_folder: bool


@dataclass
class _Command:
    line: int
    words: list[Word]
    # The numbers of lines that start with a flag and were joined on without a continuation character.
    loose_lines: list[int] = field(default_factory=list)

    def launcher_index(self) -> int | None:
        names = (base_name(word.text) for word in self.words)
        return next((index for index, name in enumerate(names) if _LAUNCHER.fullmatch(name)), None)

    def script_index(self) -> int | None:
        """The position of the .py file that is run. One that is only downloaded or copied does not count."""
        index = next((index for index, word in enumerate(self.words) if word.text.endswith(".py")), None)
        if index is None:
            return None
        is_launched = any(_LAUNCHER.fullmatch(base_name(word.text)) for word in self.words[:index])
        starts_with_unset_variable = bool(self.words[0].problems)
        return index if is_launched or starts_with_unset_variable or (index == 0 and len(self.words) > 1) else None

    def script_name(self) -> str:
        index = self.script_index()
        return "" if index is None else base_name(self.words[index].text)


def base_name(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def _is_flag(word: Word) -> bool:
    return bool(re.match(r"--?[A-Za-z][^\s=]*(=|$)", word.text))


def grouped(words: list[Word]) -> tuple[list[Word], list[tuple[str, list[Word]]]]:
    """The words before the first flag, and each flag with the words up to the next one."""
    groups: list[tuple[str, list[Word]]] = [("", [])]
    for word in words:
        if _is_flag(word):
            name = re.split(r"[^\w-]", word.text, maxsplit=1)[0]
            rest = word.text[len(name) :]
            groups.append((name, [Word(rest.removeprefix("="), word.problems)] if rest or word.problems else []))
        else:
            groups[-1][1].append(word)
    return groups[0][1], groups[1:]


def _too_long(subject: str) -> Error:
    return Error(f"{subject} more than {MOST_COMMAND_CHARACTERS:,} characters, which is too long. Paste one command.")


def find_invocation(text: str, script: re.Pattern[str]) -> Invocation:
    """The one command that runs a script of such a name."""
    if len(text) > MOST_COMMAND_CHARACTERS:
        raise _too_long("The text has")
    commands = _commands(text)
    training = [command for command in commands if script.fullmatch(command.script_name())]
    if not training:
        raise _no_command(commands)
    names = [word for command in training for word in command.words if script.fullmatch(base_name(word.text))]
    if len(names) > 1:
        raise Error(f"The text has {len(names)} training commands, and a Config describes one run. Paste only one.")
    command = training[0]
    position = commands.index(command)
    for later in commands[position + 1 :]:
        if later.loose_lines and later.script_index() is None:
            raise Error(
                f"The flags on line {later.loose_lines[0]} are cut off from the command by line {later.line}. "
                "Fix that line, or put # before it."
            )
    index = command.script_index() or 0
    return Invocation(
        command.script_name(),
        launcher_words=command.words[command.launcher_index() or 0 : index],
        script_words=command.words[index + 1 :],
        changes_folder=any(earlier.words[0].text in ("cd", "%cd") for earlier in commands[:position] if earlier.words),
    )


def _commands(text: str) -> list[_Command]:
    """The text's statements. Those that lost their continuation characters are joined again."""
    variables = Variables()
    commands: list[_Command] = []
    for statement in _split_statements(_strip_decoration(text)):
        words = variables.read(statement.words)
        previous = commands[-1] if commands else None
        if previous and words and _is_flag(words[0]):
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
                f"{name} is not one of diffusers' DreamBooth, advanced, text-to-image or LCM scripts, nor one of "
                "kohya's. If it is a renamed copy, give the original name, such as train_dreambooth_lora.py."
            )
    for command in commands:
        problems = [problem for word in command.words if not _is_flag(word) for problem in word.problems]
        if problems and command.launcher_index() is not None:
            return Error(f"The command on line {command.line} {problems[0]}")
    return Error(
        "The text has no training command. Paste it with the script's name, which decides the defaults, as in "
        "`accelerate launch train_dreambooth_lora.py --pretrained_model_name_or_path=...`. "
        "For a config file, use Config.from_file."
    )
