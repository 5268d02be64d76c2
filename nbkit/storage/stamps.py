"""The names of checkpoints and receipts. A name survives when Drive loses the content, so it says what the file was."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_NAME = re.compile(r"(?:Copy of )?step-(\d+)-save-(\d+)-turn-(\d+)(?: \(\d+\))*(\.\w+)(?: \(\d+\))*")


@dataclass(frozen=True, order=True)
class Stamp:
    """Later turns rank first, so the late files of a trainer that was replaced never outrank its successor's."""

    # When the trainer took over the folder, in milliseconds since 1970.
    turn: int
    # How many checkpoints the run had written, with this one.
    save: int
    step: int

    def __str__(self) -> str:
        return f"step-{self.step:06}-save-{self.save}-turn-{self.turn}"


def stamped(paths: Iterable[Path], suffix: str) -> list[tuple[Stamp, Path]]:
    """Newest first, and each before any copy that Drive made of it. Other files are passed over."""
    matches = ((_NAME.fullmatch(path.name), path) for path in sorted(paths, key=lambda path: len(str(path))))
    found = [
        (Stamp(turn=int(match[3]), save=int(match[2]), step=int(match[1])), path)
        for match, path in matches
        if match and match[4] == suffix
    ]
    return sorted(found, key=lambda item: item[0], reverse=True)
