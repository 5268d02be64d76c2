"""Edit pairs that lie together in one source, told by their names: x_start and x_end, before/x and after/x."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from nbkit.data.files import File, in_order, stem_of
from nbkit.errors import some_of
from nbkit.events import warning

_ROLE = r"(?:(start|before|input|source|src|ref|reference|original)|(end|after|output|target|tgt|edited|result))s?"
# Far enough past the most references that one too many is noticed.
_NUMBER = r"(?:[-_ ]?1?\d)?"
_ROLE_FOLDER = re.compile(rf"{_ROLE}(?:[-_ ]?images?)?{_NUMBER}")
_ROLE_ALONE = re.compile(_ROLE)
_ROLE_IN_NAME = (re.compile(rf"[-_. ]{_ROLE}{_NUMBER}$"), re.compile(rf"^{_ROLE}(?:[-_ ]|(?=\d))"))
_PLAIN_FOLDER = re.compile(r"images?|imgs?|photos?|masks?(?:[-_ ]?images)?|captions?|prompts?|instructions?")
NUMBERED = re.compile(r"_\d{1,4}$")
MOST_REFERENCES = 10


class PairName(NamedTuple):
    # What the files of a pair have in common: the path without its suffix, and without the words for their roles.
    root: str
    # The word that makes the file a start, or else the one that makes it a result.
    start: str | None
    end: str | None


def pair_name(name: str) -> PairName:
    *folders, stem = stem_of(name).casefold().split("/")
    kept, role = [], None
    for folder in folders:
        if match := _ROLE_FOLDER.fullmatch(folder):
            role = match
        elif not _PLAIN_FOLDER.fullmatch(folder):
            kept.append(folder)
    # A pair may have a folder to itself, with before.png, after.png and prompt.txt.
    if match := _ROLE_ALONE.fullmatch(stem):
        role, stem = match, ""
    elif match := next(filter(None, (pattern.search(stem) for pattern in _ROLE_IN_NAME)), None):
        role, stem = match, stem[: match.start()] + stem[match.end() :]
    elif kept and _PLAIN_FOLDER.fullmatch(stem):
        stem = ""
    return PairName("/".join([*kept, stem]), role[1] if role else None, role[2] if role else None)


def by_name(references: Iterable[File]) -> list[File]:
    """Folder by folder, and without the suffix, so that before/x precedes before2/x, and x_start precedes x_start2."""
    return sorted(references, key=lambda file: ([*map(in_order, file.folded_stem.split("/"))], file.name))


def find_pairs(files: list[File], listed: Collection[str], notes: list[str]) -> tuple[dict[str, list[File]], set[str]]:
    """Each result's references by its name, and the names of all references. A table captions the `listed` names.

    race_start.jpg and race_end.jpg may be two photos. They are an edit if race.txt captions them, or if most of the
    images pair off and have no two captions.
    """
    pictures = {file.name: pair_name(file.name) for file in files if file.is_image}
    by_root: dict[str, list[str]] = defaultdict(list)
    for name, (root, start, _) in pictures.items():
        if not start:
            by_root[root].append(name)
    starts: dict[str, list[File]] = defaultdict(list)
    for file in files:
        if file.name in pictures and pictures[file.name].start:
            root = pictures[file.name].root
            starts[root if root in by_root else NUMBERED.sub("", root)].append(file)

    texts = [file.name for file in files if file.is_caption]
    own = {stem_of(name).casefold() for name in (*texts, *map(stem_of, texts), *listed)}
    shared = {root for root, start, end in map(pair_name, texts) if not (start or end)}
    paired = [root for root in starts if root in by_root]
    is_most = sum(len(starts[root]) + len(by_root[root]) for root in paired) > len(pictures) / 2
    found: dict[str, list[File]] = {}
    doubtful = []
    for root in paired:
        first = starts[root][0].name
        marked = [name for name in by_root[root] if pictures[name].end]
        results = marked or by_root[root]
        have_captions = all(stem_of(name).casefold() in own for name in (first, results[0]))
        # People keep the original of a photo that they have retouched.
        if (marked and root in shared) or (is_most and not have_captions and pictures[first].start != "original"):
            found |= _shared_out(by_name(starts[root]), results)
        elif marked:
            doubtful.append(f"{first} with {marked[0]}")
    if doubtful:
        notes.append(
            warning(
                f"learned as photos, though named like the pairs of an edit: {some_of(doubtful, most=3)}. "
                "For an edit, name them x_start and x_end, with one caption in x.txt."
            )
        )
    aside = {file.name for name in found for file in starts[pictures[name].root]}
    if found and is_most:
        found |= {name: [] for name, (root, _, end) in pictures.items() if end and root not in starts}
        if lone := [file.name for root, each in starts.items() if root not in by_root for file in each]:
            notes.append(warning(f"references without an image: {some_of(lone)}."))
            aside.update(lone)
    return found, aside


def _shared_out(starts: list[File], results: list[str]) -> dict[str, list[File]]:
    """Where both sides have several, their numbers tell pairs apart: x_start_2 is for x_end_2, and not for x_end_1."""
    if len(starts) == 1 or len(results) == 1:
        return dict.fromkeys(results, starts)
    return {name: [file for file in starts if _numbers(file.name) == _numbers(name)] for name in results}


def _numbers(name: str) -> list[str]:
    return re.findall(r"\d+", stem_of(name))
