"""Finding the images of a run, and their captions."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from random import Random

from PIL import Image

from nbkit import demo
from nbkit.config.schema import Config, require_config
from nbkit.config.toml import CLASS_IMAGES, RUN_SETTINGS
from nbkit.data import captions, images, tables
from nbkit.data.dataset import Dataset, Example, Skipped
from nbkit.demo import pictures
from nbkit.errors import Error, some_of

DEMO_IMAGES, DEMO_CONFETTI = 6, 128


def read_data(config: Config) -> Dataset:
    """The images that `config` would train on. Loads no model."""
    require_config(config)
    if config.data == demo.NAME:
        return _demo_dataset(config)
    folder = Path(config.data).expanduser().absolute()
    if folder.is_file():
        raise Error(f"data is a file, {folder}. Give the folder that holds the images; unpack an archive first.")
    if not folder.is_dir():
        raise Error(f"There is no folder at {folder}. Check data; if it is on Google Drive, connect Drive first.")

    dataset = read_folder(folder, config.prompt, config.caption_column)
    if not dataset.examples:
        files = sorted(path.name for path in _visible_files(folder))
        found = f"It holds {some_of(files)}." if files else "It is empty."
        lines = [f"No usable image in {folder}. {found}", *map(str, dataset.skipped[:5])]
        raise Error("\n".join([*lines, "Put JPEG, PNG or WebP files there, or set data to another folder."]))
    return dataset


def read_folder(folder: Path, prompt: str | None = None, caption_column: str | None = None) -> Dataset:
    files = sorted(_visible_files(folder), key=lambda path: path.relative_to(folder).as_posix())
    by_table = {path: tables.read_captions(path, caption_column) for path in files if path.name.lower() in tables.NAMES}
    listed = {image: caption for table in by_table.values() for image, caption in table.items()}
    caption_files = {
        path.with_suffix(""): path
        for suffix in reversed(captions.SUFFIXES)
        for path in files
        if path.suffix.lower() == suffix
    }
    dataset = Dataset([], [], list(tables.notes(by_table, files, caption_column)))
    for path in files:
        if path.suffix.lower() in images.SUFFIXES:
            name = path.relative_to(folder).as_posix()
            caption_file = caption_files.get(path.with_suffix("")) or caption_files.get(path)
            try:
                caption = listed.get(tables.key(path)) or _caption(caption_file) or prompt
                dataset.examples.append(_example(path, name, caption))
            except ValueError as error:
                dataset.skipped.append(Skipped(name, str(error)))
    return dataset


def _visible_files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise Error(f"Cannot list {error.filename}: {error.strerror}. Make it readable, or reconnect Drive.")

    seen = set()
    for location, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        parent = Path(location)
        if (target := parent.resolve()) in seen:  # a link that leads back
            folders.clear()
            continue
        seen.add(target)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        # A run folder inside the data must not feed the run its own pictures.
        if CLASS_IMAGES in folders and RUN_SETTINGS in files:
            folders.remove(CLASS_IMAGES)
        is_gallery = parent.name == "samples" and (parent.parent / RUN_SETTINGS).exists()
        yield from (parent / name for name in files if not name.startswith((".", "step-") if is_gallery else "."))


def _caption(path: Path | None) -> str:
    try:
        return captions.read_caption(path) if path else ""
    except (OSError, ValueError):
        raise ValueError("its caption file cannot be read as text; save that as UTF-8") from None


def _example(path: Path, name: str, caption: str | None) -> Example:
    def load() -> Image.Image:
        try:
            return images.read_image(path)
        except ValueError as error:
            raise Error(f"{path} was there a moment ago, but now {error}. Run the cell again.") from None

    size = images.read_image(path).size
    content_digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return Example(name, caption, size, content_digest, load)


def _demo_dataset(config: Config) -> Dataset:
    """A new subject to learn. Distillation instead needs pictures of what the model already knows."""
    if config.lcm:
        drawn = [
            ("confetti", pictures.CONFETTI_PROMPT, pictures.confetti(Random(seed))) for seed in range(DEMO_CONFETTI)
        ]
    else:
        caption = config.prompt or pictures.SUBJECT_PROMPT
        drawn = [("mushroom", caption, pictures.subject(number)) for number in range(DEMO_IMAGES)]
    examples = [
        Example(f"{kind}-{number}", caption, image.size, hashlib.sha256(image.tobytes()).hexdigest(), image.copy)
        for number, (kind, caption, image) in enumerate(drawn)
    ]
    return Dataset(examples, [])
