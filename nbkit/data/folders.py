"""The examples among the files of a folder or a zip, with the captions in the files and tables beside them."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from nbkit.config import Config
from nbkit.data import captions, edits, images, pairs, tables
from nbkit.data.dataset import MOST_CAPTION_BYTES, Dataset, Example, Skipped, check_caption, example_of
from nbkit.data.files import CAPTION_SUFFIXES, REPEAT_FOLDER, File, loose_name, stem_of
from nbkit.data.findings import edit_models
from nbkit.errors import label, some_of
from nbkit.events import tracked, warning
from nbkit.text import decode_text

# Files that are not read, but may hold images or captions that the user expects to be.
_ARCHIVES = {".zip", ".rar", ".7z", ".tar", ".tgz", ".parquet"}
_OTHER_CAPTIONS = {".text", ".json", ".md", ".rtf", ".doc", ".docx", ".captions", ".tag", ".wd14"}


def read_files(files: list[File], top: str, where: str, config: Config) -> Dataset:
    """The images among `files`, with captions, repeats and partners. `top` names the folder that holds them all."""
    dataset, every = Dataset(), [file for file in files if file.is_image]
    files = pairs.without_given(files, config)
    rows = _rows(files, where, config)
    references, listed_masks, aside = _listed_partners(rows, every, dataset.notes)
    if not references:
        named = [row.image for each in rows.values() for row in each]
        references, starts = edits.find_pairs([each for each in files if each.name not in aside], named, dataset.notes)
        aside |= starts
    files, masks = pairs.set_aside([file for file in files if file.name not in aside], config, where, dataset.notes)
    pictures = list(_pictures(files, where, dataset))
    finder = _ImageIndex([file.name for file, _ in pictures] + [skipped.name for skipped in dataset.skipped], every)
    listed = _listed_captions(rows, finder, where, config, dataset.notes)
    sidecars = _sidecars(files, finder, references, dataset.notes)
    stems = Counter(file.folded_stem for file, _ in pictures)
    for file, example in pictures:
        try:
            caption, sidecar = (listed[file.name], None) if file.name in listed else _first_caption(sidecars[file.name])
            check_caption(caption)
            repeats, subject = _repeat_folder(file, top, needs_words=not caption and config.prompt is None)
        except ValueError as error:
            dataset.skipped.append(Skipped(file.name, str(error)))
            continue
        caption_file = sidecar.path if sidecar else None
        if file.path and not caption_file and file.name not in listed:
            is_alone = stems[file.folded_stem] == 1
            caption_file = file.path.with_name((file.path.stem if is_alone else file.path.name) + ".txt")
        repeats = repeats if config.folder_repeats else 1
        example = replace(example, repeats=repeats, folder_words=subject, caption_file=caption_file)
        dataset.examples.append(captions.with_caption(example, caption, config))
    dataset.notes.extend(_unread(files, dataset.examples))
    if references:
        names = some_of(references, most=3)
        dataset.notes.append(f"Read as the pairs of an edit, which {edit_models()} learns: {names}.")
        # The setting outranks them, and is applied later.
        usable = {name: each for name, each in references.items() if each or not config.references}
        dataset = pairs.with_references(dataset, usable, where)
    if (masks or listed_masks) and pairs.uses_masks_in_data(config):
        dataset.notes.append('Only what is white in the masks is learned. To learn whole images, set masks to "none".')
        return pairs.with_masks(dataset, dataset.examples, masks, where, listed_masks, config.masks == "auto")
    return dataset


def captions_for(names: list[str], files: list[File], where: str, config: Config, notes: list[str]) -> dict[str, str]:
    """What `files` say about images of these names that are elsewhere. A caption file outranks a table."""
    index, found = _ImageIndex(names), {}
    rows = _rows(files, where, config)
    listed = _listed_captions(rows, index, where, config, notes) if rows else {}
    sidecars = _sidecars(files, index, [name for name in names if edits.pair_name(name).end], notes)
    for name in dict.fromkeys([*listed, *sidecars]):
        try:
            found[name] = check_caption(_first_caption(sidecars[name])[0] or listed.get(name, ""))
        except ValueError as error:
            notes.append(warning(f"{name} keeps the caption that it had, because {error}."))
    return found


def read_caption_file(file: File) -> str:
    """Its cleaned lines, or a ValueError with the cause and the remedy."""
    if file.size > MOST_CAPTION_BYTES:
        raise ValueError(f"it is over a caption's limit of {MOST_CAPTION_BYTES // 2**20} MiB; shorten it")
    content = file.read(MOST_CAPTION_BYTES)
    try:
        return captions.clean_lines(decode_text(content))
    except ValueError:
        raise ValueError("it cannot be read as text; save it as plain UTF-8") from None


def _repeat_folder(file: File, top: str, needs_words: bool) -> tuple[int, str | None]:
    """The number and the words of the nearest one. Words in an unknown code page are never learned."""
    folders = (REPEAT_FOLDER.fullmatch(folder) for folder in reversed([top, *file.name.split("/")[:-1]]))
    if not (match := next(filter(None, folders), None)):
        return 1, None
    if not file.stored_name or _is_western(match[2]):
        return int(match[1]), match[2]
    if needs_words:
        raise ValueError(
            "its only caption is its folder's name, which is in an unknown encoding and not in UTF-8; "
            f"set {label('prompt')}, or give it a .txt caption"
        )
    return int(match[1]), None


def _is_western(words: str) -> bool:
    """Another script, read in a Western code page, gives symbols, or more accents than plain letters."""
    others = re.findall(r"[^\x00-\x7f]", words)
    return all("À" <= each <= "ÿ" for each in others) and len(others) <= len(re.findall("[a-z]", words))


def _unread(files: list[File], examples: list[Example]) -> Iterator[str]:
    if guessed := [file.name for file in files if file.stored_name and file.is_image]:
        yield f"These names may be shown wrongly, because their encoding is not UTF-8: {some_of(guessed, most=3)}."
    if archives := [file.name for file in files if file.suffix in _ARCHIVES]:
        yield f"Not read: {some_of(archives, most=3)}. Give a zip or a Parquet file as data."
    stems = {stem_of(example.name).casefold(): example for example in examples}
    apart = [file for file in files if file.folded_stem not in stems]
    if misnamed := [file.name for file in apart if tables.is_misnamed_table(file)]:
        yield warning(
            f"not read: {some_of(misnamed, most=3)}. A table of captions must be called metadata.csv or "
            "metadata.jsonl, with the columns file_name and text."
        )
    bare = {stem for stem, example in stems.items() if not example.has_own_caption}
    if others := [file.name for file in files if file.suffix in _OTHER_CAPTIONS and file.folded_stem in bare]:
        yield warning(f"not read: {some_of(others, most=3)}. A caption file must be plain text, and end in .txt.")


class _ImageIndex:
    """Finds images by name or by stem: an exact match if there is one, and otherwise a loose one."""

    def __init__(self, names: list[str], files: Sequence[File] = ()) -> None:
        """A table may name any of `files` in another code page than was guessed."""
        self._found: dict[tuple[str, str], list[str]] = defaultdict(list)
        others = {file.name: file.other_names for file in files}
        for name in names:
            for kind, key_of in (("name", str), ("stem", stem_of)):
                self._found[kind, key_of(name)].append(name)
                for key in {loose_name(key_of(each)) for each in (name, *others.get(name, ()))}:
                    self._found[f"loose {kind}", key].append(name)

    def named(self, name: str) -> list[str]:
        return self.find("name", name) or self.find("stem", name)

    def find(self, kind: str, key: str) -> list[str]:
        return self._found.get((kind, key)) or self._found.get((f"loose {kind}", loose_name(key)), [])


def _pictures(files: list[File], where: str, dataset: Dataset) -> Iterator[tuple[File, Example]]:
    for file in tracked("Reading images", [file for file in files if not file.is_caption]):
        try:
            yield file, example_of(file, where)
        except ValueError as error:
            if file.is_image or not isinstance(error, images.NotAnImageError):
                dataset.skipped.append(Skipped(file.name, str(error)))


def _rows(files: list[File], where: str, config: Config) -> dict[str, list[tables.Row]]:
    return {table.name: tables.read_rows(table, config, where) for table in filter(tables.is_table, files)}


def _listed_partners(
    rows: dict[str, list[tables.Row]], pictures: list[File], notes: list[str]
) -> tuple[dict[str, list[File]], dict[str, list[File]], set[str]]:
    """The references and the masks that tables name, by image, and the names of those that have no row of their own."""
    by_name = {file.name: file for file in pictures}
    index = _ImageIndex([*by_name], pictures)
    partners: dict[str, dict[str, list[File]]] = {"references": {}, "masks": {}}
    aside, learned = set[str](), set[str]()
    for table, table_rows in rows.items():
        learned.update(name for row in table_rows for name in index.named(row.image))
        for kind, by_image in partners.items():
            listed, absent = dict[str, list[File]](), []
            for row in table_rows:
                own = index.named(row.image)
                # A column such as `source` may hold other words than names.
                cells = [cell for cell in getattr(row, kind) if _is_image_name(cell) or not _is_image_name(row.image)]
                found = {cell: index.named(cell)[:1] for cell in cells}
                lost = [cell for cell, each in found.items() if not each and _is_image_name(cell)]
                others = [name for each in found.values() for name in each if name not in own]
                if lost or others:
                    listed |= dict.fromkeys(own, [] if lost else [by_name[name] for name in others])
                absent += lost
                aside.update(others)
            if absent:
                notes.append(warning(f"{table} names {kind} that are not there: {some_of(absent, most=3)}."))
            if any(listed.values()):
                by_image |= listed
    return partners["references"], partners["masks"], aside - learned


def _is_image_name(name: str) -> bool:
    return posixpath.splitext(name)[1].lower() in images.SUFFIXES


def _listed_captions(
    by_table: dict[str, list[tables.Row]], names: _ImageIndex, where: str, config: Config, notes: list[str]
) -> dict[str, str]:
    """The tables' captions by image name. Warns of unused rows, since `prompt` would silently replace them."""
    listed: dict[str, str] = {}
    for table, rows in by_table.items():
        first_caption: dict[str, str] = {}
        absent, twice = [], []
        for name, caption, _, _ in rows:
            found = names.named(name)
            if not found:
                absent.append(name)
            if first_caption.setdefault(name, caption) != caption:
                twice.append(name)
            if caption:
                listed |= dict.fromkeys(found, caption)
        if not rows:
            notes.append(warning(f"{table} is not used. It needs a heading with file_name and text, and rows."))
        if absent:
            notes.append(warning(f"{table} has captions for files that are not there: {some_of(absent, most=3)}."))
        if twice:
            notes.append(warning(f"{table} has several captions for {some_of(twice, most=3)}. The last is used."))
    if config.caption_column and not by_table:
        notes.append(f"caption_column has no effect on {where}, which has no metadata.jsonl or metadata.csv.")
    return listed


def _sidecars(files: list[File], names: _ImageIndex, results: Iterable[str], notes: list[str]) -> dict[str, list[File]]:
    """Each image's caption files, the preferred one first: toy.jpg.txt, then toy.txt, then toy.caption.

    After its own, the result of an edit takes its pair's: for x_end.png, x.txt or x_start.txt.
    """
    with_root: dict[str, list[str]] = defaultdict(list)
    for name in results:
        with_root[edits.pair_name(name).root].append(name)
    ranked: list[tuple[int, str, File]] = []
    orphans = []
    for file in (file for suffix in CAPTION_SUFFIXES for file in files if file.suffix == suffix):
        stem, root = stem_of(file.name), edits.pair_name(file.name).root
        matches = names.find("name", stem), names.find("stem", stem), with_root.get(root, [])
        rank = next((rank for rank, found in enumerate(matches) if found), 0)
        ranked += [(rank, name, file) for name in matches[rank]]
        if not (any(matches) or tables.is_misnamed_table(file)):
            orphans.append(file.name)
    if orphans:
        notes.append(warning(f"captions without an image: {some_of(orphans)}."))
    by_name: dict[str, list[File]] = defaultdict(list)
    for _, name, file in sorted(ranked, key=lambda match: match[0]):
        by_name[name].append(file)
    return by_name


def _first_caption(sidecars: list[File]) -> tuple[str, File | None]:
    for file in sidecars:
        try:
            if caption := read_caption_file(file):
                return caption, file
        except ValueError as error:
            raise ValueError(f"its caption file, {posixpath.basename(file.name)}, cannot be used: {error}") from None
    return "", None
