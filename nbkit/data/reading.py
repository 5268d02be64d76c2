"""Reads the sources in the setting `data` into one training set.

Folders and zips are read in `folders.py`, and Parquet files and Hub datasets in `rows.py`.
"""

import hashlib
import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

from PIL import Image

from nbkit import demo
from nbkit.config.schema import NO_DATA, Config, require_config, sources_of
from nbkit.data import drops, pairs, strays
from nbkit.data.captions import run_captions, with_caption
from nbkit.data.classes import brought_class_images, split_project
from nbkit.data.dataset import Dataset, Example
from nbkit.data.files import File, files_in, folder_files
from nbkit.data.findings import with_findings
from nbkit.data.folders import captions_for, read_files
from nbkit.data.found_masks import with_found_masks
from nbkit.data.templates import caption_notes, with_templates
from nbkit.demo import pictures
from nbkit.errors import Error, label, some_of
from nbkit.events import warning
from nbkit.families import guess_family
from nbkit.objectives import objective_of
from nbkit.storage import migrations
from nbkit.storage.inputs import exists, is_upload, list_files
from nbkit.storage.missing import remedy_for
from nbkit.storage.settings import fetch_inputs, on_this_machine

DEMO_IMAGES, DEMO_CONFETTI = 6, 128
_HUB_DATASET = re.compile(r"(?:https://(?:huggingface\.co|hf\.co)/datasets/)?(\w[\w.-]*/\w[\w.-]*?)/?")


def read_data(config: Config, studies: bool = True) -> Dataset:
    """The images that `config` would train on, and what is wrong with them. Does not open the base model.

    Without `studies`, strays are looked for only among the photos that were studied before, so the Hub is not asked.
    """
    require_config(config)
    if not objective_of(config).needs_images:
        unused = "" if config.data in (NO_DATA, demo.NAME) else f", so those in {label('data')} are not used"
        return Dataset(notes=[f"This run needs no images{unused}."])
    dataset = with_found_masks(read_sources(on_this_machine(config)), config)
    if studies:
        strays.study(dataset.examples, config)
    return with_findings(dataset, config, likely_resolution(config))


def likely_resolution(config: Config) -> int:
    """A guess from the model's name. The trainer checks the images again at the model's real resolution."""
    if config.resolution:
        return max(config.resolution) if isinstance(config.resolution, tuple) else config.resolution
    if config.model == demo.NAME:
        return 64
    return facts.defaults.resolution if (facts := guess_family(config.model)) else 512


def concepts_of(config: Config) -> list[Config]:
    """For each source, the run's settings with that source as `data`, and with its own from `concepts` applied."""
    own = {concept.data: concept.model_dump(exclude_none=True) for concept in config.concepts}
    return [
        config.model_copy(update={"data": location, "repeats": repeats} | own.get(location, {}))
        for location, repeats in sources_of(config)
    ]


def read_sources(config: Config) -> Dataset:
    fetch_inputs(config.model_dump())
    whole, sources = Dataset(), concepts_of(config)
    names = [Path(str(concept.data)).name for concept in sources]
    for number, concept in enumerate(sources):
        assert isinstance(concept.repeats, int)
        part, in_project = _read_source(str(concept.data), concept)
        classes = brought_class_images(concept, config, in_project, part.examples)
        source = names[number] if len(sources) > 1 else ""
        if names.count(names[number]) > 1:
            source += f" #{number + 1}"
        for example in part.examples:
            repeats = example.repeats * concept.repeats
            whole.examples.append(replace(example, source=source, repeats=repeats, concept=concept))
        whole.skipped.extend(replace(skipped, source=source) for skipped in part.skipped + classes.skipped)
        # Several concepts may share their class images.
        known = {example.content_digest for example in whole.class_examples}
        whole.class_examples.extend(
            replace(example, source=source) for example in classes.examples if example.content_digest not in known
        )
        # type(note) keeps a warning a WarningText.
        whole.notes.extend(
            type(note)(f"{note} (In {source}.)") if source else note for note in part.notes + classes.notes
        )
    whole = _with_the_runs_changes(pairs.with_partners(whole), config)
    whole.notes.extend(caption_notes(whole.examples, config))
    for examples in (whole.examples, whole.dropped):
        examples[:] = [with_templates(example, example.concept or config) for example in examples]
    return whole


def _with_the_runs_changes(dataset: Dataset, config: Config) -> Dataset:
    """Applies the captions that were typed or uploaded for the run, and sets its dropped images apart."""
    by_name, rows, examples = _captions_kept_by_name(dataset, config), run_captions(config), []
    for example in dataset.examples:
        if (caption := by_name.get(example.name)) and not is_upload(example.location):
            example = replace(example, caption=caption, has_own_caption=True)
        row = rows.get(example.content_digest)
        if row and not (example.has_own_caption and row.get("only_if_missing")):
            example = with_caption(example, row["text"], config)
        examples.append(example)
    if waiting := [row["name"] for row in rows.values() if not row["sha256"]]:
        dataset.notes.append(warning(f"uploaded captions without an image: {some_of(waiting)}."))
    kept, dropped = drops.split(examples, config)
    return replace(dataset, examples=kept, dropped=dropped)


def _captions_kept_by_name(dataset: Dataset, config: Config) -> dict[str, str | None]:
    if not (folders := list_files(config, migrations.CAPTION_FILES)):
        return {}
    files = [*{file.name: file for folder in folders for file in folder_files(folder)}.values()]
    read = partial(captions_for, files=files, where=str(folders[-1]), config=config, notes=dataset.notes)
    return migrations.captions_by_name([example.name for example in dataset.examples], read)


def _read_source(location: str, config: Config) -> tuple[Dataset, list[File]]:
    """Also returns the files of its class images, if it is a kohya project."""
    if location == demo.NAME:
        return _demo_dataset(config), []
    path = Path(os.path.expanduser(location)).absolute()  # noqa: PTH111 (never raises)
    files, in_project = list[File](), list[File]()
    where, hub_dataset = str(path), _HUB_DATASET.fullmatch(location)
    if "://" in location and not hub_dataset:
        from nbkit.loading.links import Link

        where = str(path := Link(location, "zip").fetch())
    is_there = exists(path)
    if is_there and (listing := files_in(path)):
        top, files = listing
        parquet = [file.path for file in files if file.suffix == ".parquet" and file.path]
        if parquet and not any(file.is_image for file in files):
            dataset = _parquet(parquet, where, config)
        else:
            own, in_project = split_project(files, notes := list[str]())
            dataset = read_files(own, top, where, config)
            dataset.notes.extend(notes)
    elif is_there and path.is_file() and path.suffix.lower() == ".parquet":
        dataset = _parquet([path], where, config)
    elif is_there and path.is_file():
        raise Error(
            f"{label('data')} is a file, {path}. Give the folder that holds the images, a .zip, or a .parquet file."
        )
    elif hub_dataset and path.suffix.lower() not in (".zip", ".parquet") and not exists(path.parent):
        from nbkit.data.rows import read_hub_dataset

        where = hub_dataset[1]
        dataset = read_hub_dataset(where, config)
    else:
        raise Error(f"There is no folder at {location}, which {label('data')} names. {remedy_for(location)}")

    if not dataset.examples:
        heading = f"No usable image in {where}."
        if files:
            heading += f" It holds {some_of(file.name for file in files)}."
        elif not dataset.skipped:
            heading += " It is empty."
        remedy = f"Put photos there, such as JPEG, PNG or HEIC, or set {label('data')} to another place."
        raise Error("\n".join([heading, *map(str, dataset.skipped[:5]), *dataset.notes, remedy]))
    return dataset, in_project


def _parquet(paths: list[Path], where: str, config: Config) -> Dataset:
    from nbkit.data.rows import read_parquet  # `datasets` takes seconds to import

    return read_parquet(paths, where, config)


def _demo_dataset(config: Config) -> Dataset:
    """A new subject to learn. Distillation instead needs pictures of what the model already knows."""
    if not objective_of(config).learns_subject:
        kind, caption = "confetti", pictures.CONFETTI_PROMPT
        made = [pictures.confetti(Random(seed)) for seed in range(DEMO_CONFETTI)]
    else:
        kind, caption = "mushroom", config.prompt or pictures.SUBJECT_PROMPT
        made = [pictures.subject(number) for number in range(DEMO_IMAGES)]
    return Dataset([_demo_example(f"{kind}-{number}", caption, image) for number, image in enumerate(made)])


def blank_example(caption: str) -> Example:
    """It gives the batches of a run without images their size."""
    return _demo_example("blank", caption, Image.new("RGB", (64, 64), "grey"))


def _demo_example(name: str, caption: str, image: Image.Image) -> Example:
    checksum = hashlib.sha256(image.tobytes()).hexdigest()
    return Example(name, caption, image.size, checksum, checksum, lambda _: image.copy())
