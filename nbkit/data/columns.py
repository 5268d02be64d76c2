"""Which column of a table or a dataset has the images, and which the captions."""

from collections.abc import Sequence

from nbkit.errors import Error, some_of, suggestion

USUAL_IMAGES = ("file_name", "filename", "file name", "image", "img", "jpg", "png", "file", "path", "image_path")
USUAL_CAPTIONS = ("text", "caption", "captions", "prompt", "txt", "description", "tags")


def choose(setting: str, named: str | None, usual: Sequence[str], columns: Sequence[str], where: str) -> str | None:
    """The column that `setting` names, or else the first of the `usual` ones. Case and outer spaces do not count."""
    by_plain = {_plain(column): column for column in reversed(columns)}
    if named is None:
        return next((by_plain[name] for name in usual if name in by_plain), None)
    if named in columns or _plain(named) in by_plain:
        return named if named in columns else by_plain[_plain(named)]
    raise Error(
        f"{where} has no column {named!r}, only {listed(columns)}."
        + (suggestion(named, columns) or f" Set {setting} to one of them.")
    )


def unnamed(setting: str, what: str, columns: Sequence[str], where: str) -> str:
    return f"It is not clear which column of {where} has the {what}: it has {listed(columns)}. Set {setting} to one."


def listed(columns: Sequence[str]) -> str:
    return some_of(columns, most=20)


def _plain(column: str) -> str:
    return column.strip().lower()
