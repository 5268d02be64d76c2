"""From the setting `data` to one training set, whatever kinds of source it names."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from random import Random

from PIL import Image

from nbkit import demo
from nbkit.config.schema import Config, require_config, sources_of
from nbkit.data import images
from nbkit.data.dataset import Dataset, Example
from nbkit.data.files import File, folder_files, zip_files
from nbkit.data.findings import with_findings
from nbkit.data.folder import read_files
from nbkit.data.written import run_captions
from nbkit.demo import pictures
from nbkit.errors import Error, some_of

DEMO_IMAGES, DEMO_CONFETTI = 6, 128
_HUB_DATASET = re.compile(r"(?:https://(?:huggingface\.co|hf\.co)/datasets/)?(\w[\w.-]*/\w[\w.-]*?)/?")


def read_data(config: Config) -> Dataset:
    """The images that `config` would train on, and what is wrong with them. Loads no model."""
    require_config(config)
    return with_findings(read_sources(config), config, likely_resolution(config))


def likely_resolution(config: Config) -> int:
    """From the model's name alone. A trainer checks the images again, against the model's own files."""
    usual = 64 if config.model == demo.NAME else 1024 if "xl" in Path(config.model).name.lower() else 512
    return config.resolution or usual


def read_sources(config: Config) -> Dataset:
    whole, sources, written = Dataset(), sources_of(config), run_captions(config)
    names = [Path(location).name for location, _ in sources]
    for number, (location, repeats) in enumerate(sources):
        part = _read_source(location, config)
        source = "" if len(sources) == 1 else names[number] + f" #{number + 1}" * (names.count(names[number]) > 1)
        for example in part.examples:
            row = written.get(example.content_digest)
            if row and not (example.has_own_caption and row.get("only_if_missing")):
                example = replace(example, caption=row["text"] or config.prompt, has_own_caption=bool(row["text"]))
            whole.examples.append(replace(example, source=source, repeats=example.repeats * repeats))
        whole.skipped.extend(replace(skipped, source=source) for skipped in part.skipped)
        whole.notes.extend(f"{note} (In {source}.)" if source else note for note in part.notes)
    return whole


def _read_source(location: str, config: Config) -> Dataset:
    if location == demo.NAME:
        return _demo_dataset(config)
    path, files = Path(location).expanduser().absolute(), list[File]()
    where, hub_dataset = str(path), _HUB_DATASET.fullmatch(location)
    if path.is_dir():
        files = folder_files(path)
        parquet = [file.path for file in files if file.suffix == ".parquet" and file.path]
        if parquet and not any(file.suffix in images.SUFFIXES for file in files):
            dataset = _parquet(parquet, where, config)
        else:
            dataset = read_files(files, path.name, where, config)
    elif path.is_file() and path.suffix.lower() == ".parquet":
        dataset = _parquet([path], where, config)
    elif path.is_file() and path.suffix.lower() == ".zip":
        top, files = zip_files(path)
        dataset = read_files(files, top, where, config)
    elif path.is_file():
        raise Error(f"data is a file, {path}. Give the folder that holds the images, a .zip, or a .parquet file.")
    elif hub_dataset and path.suffix.lower() not in (".zip", ".parquet") and not path.parent.is_dir():
        from nbkit.data.rows import read_hub_dataset

        dataset = read_hub_dataset(where := hub_dataset[1], config)
    elif "://" in location:
        raise Error(f"data is a link, {location}. Download it, and give the folder or the zip.")
    else:
        raise Error(f"There is no folder at {path}. Check data; if it is on Google Drive, connect Drive first.")

    if not dataset.examples:
        found = (
            f" It holds {some_of(file.name for file in files)}." if files else " It is empty." * (not dataset.skipped)
        )
        lines = [f"No usable image in {where}.{found}", *map(str, dataset.skipped[:5]), *dataset.notes]
        raise Error("\n".join([*lines, "Put photos there, such as JPEG, PNG or HEIC, or set data to another place."]))
    return dataset


def _parquet(paths: list[Path], where: str, config: Config) -> Dataset:
    from nbkit.data.rows import read_parquet  # `datasets` takes seconds to import

    return read_parquet(paths, where, config)


def _demo_dataset(config: Config) -> Dataset:
    """A new subject to learn. Distillation instead needs pictures of what the model already knows."""
    if config.lcm:
        kind, caption = "confetti", pictures.CONFETTI_PROMPT
        drawn = [pictures.confetti(Random(seed)) for seed in range(DEMO_CONFETTI)]
    else:
        kind, caption = "mushroom", config.prompt or pictures.SUBJECT_PROMPT
        drawn = [pictures.subject(number) for number in range(DEMO_IMAGES)]
    return Dataset([_drawn(f"{kind}-{number}", caption, image) for number, image in enumerate(drawn)])


def _drawn(name: str, caption: str, image: Image.Image) -> Example:
    checksum = hashlib.sha256(image.tobytes()).hexdigest()
    return Example(name, caption, image.size, checksum, checksum, lambda _: image.copy())
