"""The examples in a Hugging Face dataset or in Parquet files. `datasets` memory-maps them from the local disk.

Import this module only when it is needed: importing `datasets` takes seconds.
"""

import glob
import io
import posixpath
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import datasets
from datasets.naming import camelcase_to_snakecase
from datasets.utils.file_utils import xopen
from huggingface_hub import dataset_info, get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import RemoteEntryNotFoundError

from nbkit import network
from nbkit.config import Config
from nbkit.data import pairs, tables
from nbkit.data.captions import with_caption
from nbkit.data.dataset import Dataset, Skipped, check_caption, example_of
from nbkit.data.files import File, plain_name
from nbkit.data.findings import edit_models
from nbkit.data.tables import choose_column, list_columns, unclear_column
from nbkit.errors import Error
from nbkit.events import tracked, warning
from nbkit.storage import pins


def read_parquet(paths: list[Path], where: str, config: Config) -> Dataset:
    try:
        rows = datasets.Dataset.from_parquet([glob.escape(str(path)) for path in paths])
    except Exception as error:  # pyarrow's own, or wrapped by datasets
        raise Error(f"Cannot read the Parquet data in {where} ({_first_line(error)}). Copy it again.") from None
    return _examples(rows, where, config)


def read_hub_dataset(repo_id: str, config: Config) -> Dataset:
    """`datasets` 4 and later run no code that comes with a dataset."""
    try:
        with pins.pinned(pins.pins_of(config)):
            splits = _load(repo_id, config.data_subset)
    except Error:
        raise
    except Exception as error:  # Those of `datasets`, and of each format's reader.
        remedy = "Set data_subset." if "config" in str(error).lower() else "Check the name, and its files."
        detail = _first_line(error, lines=2)
        raise Error(
            f"There is no folder at {repo_id}, and it does not load as a dataset ({detail}). {remedy}"
        ) from None
    split = "train" if "train" in splits else next(iter(splits))
    dataset = _examples(splits[split], repo_id, config)
    if len(splits) > 1:
        dataset.notes.append(f"Only the split {split!r} of {repo_id} is used.")
    return dataset


def _load(repo_id: str, subset: str | None) -> Any:
    owner, _, name = repo_id.partition("/")
    repo = f"datasets/{repo_id}"
    is_cached = Path(datasets.config.HF_DATASETS_CACHE, f"{owner}___{camelcase_to_snakecase(name)}").is_dir()

    def load(token: network.Token) -> Any:
        # `datasets` hides why a request failed, so check access first. Not with the README, which is never gated.
        with suppress(RemoteEntryNotFoundError):
            get_hf_file_metadata(hf_hub_url(repo_id, ".gitattributes", repo_type="dataset"), token=token)
        commit = pins.resolve(repo, None, lambda each: str(dataset_info(repo_id, revision=each, token=token).sha))
        return datasets.load_dataset(repo_id, subset, revision=commit, token=token)

    try:
        return network.request(repo, load, is_cached)
    except network.HubError:
        if is_cached:
            with suppress(Exception):
                return datasets.load_dataset(repo_id, subset, revision=pins.pin_of(repo, None), token=False)
        raise


def _examples(rows: Any, where: str, config: Config) -> Dataset:
    dataset = Dataset()
    candidates = [name for name, feature in rows.features.items() if _holds_images(feature)]
    image_column = _image_column(rows, candidates, where, config)
    starts = tables.reference_columns(candidates, image_column)
    # If the chosen column is itself what an edit starts from, the others are not its references.
    starts = [] if tables.REFERENCE_COLUMN.fullmatch(image_column) else starts
    if starts:
        names = list_columns(starts)
        dataset.notes.append(f"Read as the pairs of an edit, which {edit_models()} learns, starting from {names}.")
    if unused := [name for name in candidates if name not in (image_column, *starts)]:
        remedy = "If one has the results of an edit, give it as image_column."
        dataset.notes.append(f"Not used: the images in {list_columns(unused)}. {remedy}")
    file_at = _files(rows, image_column)
    references_at = [_files(rows, column) for column in starts]
    caption_at = _captions(rows, where, config, dataset.notes)
    for number in tracked("Reading images", range(len(rows))):
        file = file_at(number) or File(f"row-{number}", 0, io.BytesIO)
        try:
            example, caption = example_of(file, where), check_caption(caption_at(number))
            if references := [each for reference_at in references_at if (each := reference_at(number))]:
                example = pairs.as_edit(example, references, where)
            dataset.examples.append(with_caption(example, caption, config))
        except ValueError as error:
            dataset.skipped.append(Skipped(file.name, str(error)))
    return dataset


def _files(rows: Any, column: str) -> Callable[[int], File | None]:
    """The file in each row of a column of images, or None where a row has none."""
    # `datasets` names their folder by a hash of the data files, with each one's time or commit.
    arrow_files = tuple(each["filename"] for each in rows.cache_files)
    if isinstance(rows.features[column], datasets.Image):
        # Decoded by nbkit, so that they get the same orientation and colour handling as files.
        rows = rows.cast_column(column, datasets.Image(decode=False))
    cells = rows.select_columns(column)

    def file_at(number: int) -> File | None:
        cell = _cell(cells, number)
        stored_name = posixpath.basename(plain_name((cell["path"] or "").partition("::")[0])).lstrip(".")
        name = f"row-{number}/{stored_name}" if stored_name else f"row-{number}"
        version = (arrow_files, column, name) if arrow_files else None
        file = File(name, len(cell["bytes"] or b""), partial(_open, cells, number), version)
        return file if cell["bytes"] or cell["path"] else None

    return file_at


def _holds_images(feature: Any) -> bool:
    is_bytes = getattr(feature, "dtype", None) in ("binary", "large_binary")
    return isinstance(feature, datasets.Image) or is_bytes or (isinstance(feature, dict) and "bytes" in feature)


def _image_column(rows: Any, candidates: list[str], where: str, config: Config) -> str:
    if not candidates:
        raise Error(f"No column of {where} holds images: it has {list_columns(rows.column_names)}. Choose other data.")
    among = rows.column_names if config.image_column else candidates
    column = choose_column("image_column", config, among, where)
    if column is None and len(candidates) > 1:
        raise Error(unclear_column("image_column", "images", candidates, where))
    if column and column not in candidates:
        raise Error(f"The column {column!r} of {where} holds no images. Set image_column to {' or '.join(candidates)}.")
    return column or candidates[0]


def _captions(rows: Any, where: str, config: Config, notes: list[str]) -> Callable[[int], str]:
    def holds_text(feature: Any) -> bool:
        inner = getattr(feature, "feature", feature)
        return isinstance(inner, datasets.ClassLabel) or getattr(inner, "dtype", None) in ("string", "large_string")

    candidates = [name for name, feature in rows.features.items() if holds_text(feature)]
    among = rows.column_names if config.caption_column else candidates
    column = choose_column("caption_column", config, among, where)
    if column is None:
        if candidates:
            notes.append(warning(unclear_column("caption_column", "captions", candidates, where)))
        return lambda _: ""
    if column not in candidates:
        raise Error(f"The column {column!r} of {where} holds no text. These do: {list_columns(candidates) or 'none'}.")
    feature, cells = rows.features[column], rows.select_columns(column)
    labels = getattr(getattr(feature, "feature", feature), "names", None)
    takes_all = column.lower() == "tags" or config.caption_lines == "random"
    if hasattr(feature, "feature") and not takes_all:
        notes.append(f"The first of each image's captions in {where} is used.")

    def caption_at(number: int) -> str:
        # -1 is a ClassLabel's "no label".
        values = [value for value in tables.as_list(cells[number][column]) if value not in (None, -1)]
        return tables.joined_captions([labels[value] for value in values] if labels else values, column, config)

    return caption_at


def _cell(cells: Any, number: int) -> dict[str, Any]:
    (cell,) = cells[number].values()
    return {"bytes": None, "path": None} | (cell if isinstance(cell, dict) else {"bytes": cell})


def _open(cells: Any, number: int) -> IO[bytes]:
    cell = _cell(cells, number)
    if cell["bytes"] or not cell["path"]:
        return io.BytesIO(cell["bytes"] or b"")
    # A path within a downloaded archive has the form zip://name::archive.
    if "://" in cell["path"].rpartition("::")[2]:
        raise ValueError(
            "the row has only a link to it, which is not followed; download the images, and give their folder"
        )
    return xopen(cell["path"], "rb")


def _first_line(error: BaseException, lines: int = 1) -> str:
    cause = error.__cause__ or error
    return " ".join(str(cause).strip().splitlines()[:lines])[:300] or type(cause).__name__
