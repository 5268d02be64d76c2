"""Removes what a terminal, a notebook or a web page leaves around a command. Line numbers are kept."""

import re

# Joiners matter within emoji and some scripts, so they go only beside ASCII.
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
_REDIRECTION = re.compile(r">>?\s*(?!-)[^\s=]+(?<!\.py)(\s+2>&1)?\s*&?$")


def tidy(text: str) -> str:
    text = _ODD_SPACE.sub(" ", _INVISIBLE.sub("", text))
    return "\n".join(_code_of(line.lstrip()) if _is_decorated(line.strip()) else line for line in text.splitlines())


def _is_decorated(line: str) -> bool:
    if _REDIRECTION.match(line):
        return False
    return bool(_NOT_CODE.match(line) or _PROMPT.match(line) or line.startswith(("!", "`")) or line.endswith("```"))


def _code_of(line: str) -> str:
    line = line.rstrip()
    if prompt := _PROMPT.match(line):
        line = line[prompt.end() :]
    if _NOT_CODE.match(line):
        return ""
    if inline := re.fullmatch(r"`(?!#)([^`]+)`", line):
        line = inline[1]
    return line.removeprefix("```").removesuffix("```").removeprefix("!")
