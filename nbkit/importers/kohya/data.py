"""The images and the sample prompts of a kohya config, which are in folders and files of their own."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from nbkit.config.toml import read_text
from nbkit.families import titles
from nbkit.importers.documents import read_document
from nbkit.importers.keys import Keys
from nbkit.importers.sources import Source, put_sources, side_of
from nbkit.importers.translation import Translation, located

# Notebooks keep the data set TOML beside the training TOML, and name it only in their command.
_USUAL_NAMES = ("dataset_config.toml", "dataset.toml")


def read_data(run: Translation, keys: Keys) -> list[Source]:
    """Returns the sources to count an epoch from."""
    if document := _data_set_toml(run, keys):
        run.ignore(keys, "train_data_dir", "reg_data_dir")
        general = Keys(document.get("general", dict, {}), run, "general.", keys)
        datasets = document.tables("datasets", general)
        # musubi-tuner has no subsets.
        subsets = {
            subset: dataset for dataset in datasets for subset in dataset.tables("subsets", dataset) or [dataset]
        }
        listed = [(each.get("is_reg", bool, False), _subset(run, each, dataset)) for each, dataset in subsets.items()]
        classes = [source for is_class, source in listed if is_class]
        sources = [source for is_class, source in listed if not is_class and source.repeats]
    else:
        subsets = {keys: keys}
        sources = _repeat_folders(run, _source(run, keys, keys, run.path(keys, "train_data_dir", "data") or ""))
        classes = [Source(folder)] if (folder := _folder(run, keys, "reg_data_dir")) else []
        run.ignore(keys, "dataset_repeats")
    counted = put_sources(run, sources, classes)
    run.put(crop=_crop(run, list(subsets)))
    if sizes := {source.batch_size for source in sources}:
        run.put(batch_size=min(sizes))
        if len(sizes) > 1 and "batch_size" not in run.overrides:
            run.notes.append("The data sets differ in batch_size, and nbkit uses the smallest for all.")
    run.copy(keys, "prior_loss_weight", "prior_weight", float)
    return counted


def batches_in_epoch(run: Translation, sources: list[Source]) -> int:
    """Each bucket ends with a smaller batch. Class images are taken to have the shapes of the photos."""
    samples = Counter[tuple[int, Hashable]]()
    for source in sources:
        size = max(run.count("batch_size") if "batch_size" in run.overrides else source.batch_size, 1)
        for image in source.images:
            bucket = source.bucket_of(Path(source.folder, image)) if size > 1 else None
            samples[size, bucket] += int(source.repeats_of(image)) * (2 if run.has_class_images else 1)
    return sum(math.ceil(count / size) for (size, _), count in samples.items())


def _buckets(dataset: Keys) -> Callable[[Path], Hashable]:
    """How sd-scripts sorts a data set's images. It serves only to count batches: nbkit trains in its own buckets."""
    area, step = math.prod(_size(dataset) or (512, 512)), max(dataset.get("bucket_reso_steps", int, 64), 8)
    least, most = dataset.get("min_bucket_reso", int, 256), dataset.get("max_bucket_reso", int, 1024)
    has_buckets, keeps_size = dataset.get("enable_bucket", bool), dataset.get("bucket_no_upscale", bool)

    def cut(side: float) -> int:
        return max(step, int(side + 0.5) // step * step)

    def bucket(width: int, height: int) -> tuple[int, int]:
        shape = width / height
        if not keeps_size:
            sides = range(cut(least), min(most, 2**14) + step, step)
            frames = [(side, min(sides[-1], cut(area // side))) for side in sides if area // side >= sides[0]]
            frames += [(cut(area**0.5),) * 2, *(frame[::-1] for frame in frames)]
        elif width * height > area:
            across, down = cut((area * shape) ** 0.5), cut((area / shape) ** 0.5)
            frames = [(across, cut(across / shape)), (cut(down * shape), down)]
        else:
            frames = [(cut(width), cut(height))]
        return min(sorted(frames), key=lambda frame: abs(frame[0] / frame[1] - shape))

    def bucket_of(file: Path) -> Hashable:
        if has_buckets:
            # An image that cannot be read is reported when the data is.
            with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(file.expanduser()) as image:
                return dataset, bucket(*image.size)
        return dataset

    return bucket_of


def _data_set_toml(run: Translation, keys: Keys) -> Keys | None:
    if "datasets" in keys:
        keys.skip("dataset_config")
        return keys
    document = None
    if "dataset_config" in keys:
        document = run.companion_with_data(keys, "dataset_config")
    elif run.beside and "train_data_dir" not in keys:
        for path in [path for name in _USUAL_NAMES if (path := run.beside / name).is_file()][:1]:
            run.notes.append(f"The config names no images, so they are taken from {path.name} beside it.")
            document = read_document(path)
    if document is None:
        return None
    table = Keys(document if isinstance(document, dict) else {}, run)
    if "datasets" not in table:
        run.problems.append("The data set TOML has no [[datasets]]. Check that dataset_config names the right file.")
    return table


def _subset(run: Translation, keys: Keys, dataset: Keys) -> Source:
    key = "image_directory" if "image_directory" in keys else "image_dir"
    is_replaced = "data" in run.overrides and not keys.get("is_reg", bool)
    if not (folder := _folder(run, keys, key)) and not is_replaced:
        run.problems.append(f"A data set has no {key}. Give the folder of its images.")
    repeats = keys.get("num_repeats", int, keys.get("dataset_repeats", int, 1))
    if repeats < 0:
        keys.reject("num_repeats", "0 or more")
    return replace(_source(run, keys, dataset, folder or ""), repeats=repeats, reads_subfolders=False)


def _folder(run: Translation, keys: Keys, key: str) -> str | None:
    """With other `data`, a folder that is not here is looked for there, and so is not reported."""
    if "data" in run.overrides:
        return located(folder, run.beside) if (folder := keys.get(key, str, "").strip()) else None
    return run.path(keys, key)


def _source(run: Translation, keys: Keys, dataset: Keys, folder: str) -> Source:
    prefix, wildcards = keys.get("caption_prefix", str, "").strip(", "), keys.get("enable_wildcard", bool, False)
    masks = run.path(keys, "conditioning_data_dir", "masks")
    if not keys.get("masked_loss", bool):
        masks = None
    if not run.family.takes_references and "control_directory" in keys:
        run.refuse(
            keys.name("control_directory"), f"learns edits only with {titles(lambda facts: facts.takes_references)}"
        )
    settings = {
        "prompt": keys.get("class_tokens", str),
        "trigger": prefix or None,
        "add_trigger": bool(prefix),
        "shuffle_tags": keys.get("shuffle_caption", bool, False),
        "keep_tags": keys.get("keep_tokens", int, 0),
        "caption_dropout": keys.get("caption_dropout_rate", float, 0.0),
        "tag_dropout": keys.get("caption_tag_dropout_rate", float, 0.0),
        "wildcards": wildcards,
        "caption_lines": "random" if wildcards else "join",
        "flip": keys.get("flip_aug", bool, False),
        "masks": "alpha" if keys.get("alpha_mask", bool) else masks or "none",
        "references": run.path(keys, "control_directory", "references"),
    }
    return Source(
        folder,
        settings=settings,
        resolutions=(side_of(*size),) if (size := _size(keys)) else (),
        batch_size=keys.get("batch_size", int, keys.get("train_batch_size", int, 1)),
        bucket_of=_buckets(dataset),
        # sd-scripts still accepts its first spelling.
        caption_suffix=keys.get("caption_extention", str, keys.get("caption_extension", str, ".caption")),
    )


def _repeat_folders(run: Translation, parent: Source) -> list[Source]:
    """Those in train_data_dir. sd-scripts reads nothing else there."""
    top = Path(os.path.expanduser(parent.folder))  # noqa: PTH111 (never raises)
    sources = []
    for name in sorted({image.parts[0] for image in parent.images if len(image.parts) == 2}):
        if match := re.fullmatch(r"0*([1-9]\d*)_(.*)", name):
            # nbkit reads the words of a usual name by itself.
            words = {} if re.match(r"[1-9]\d{0,2}_", name) else {"prompt": match[2] or None}
            source = replace(parent, folder=str(top / name), repeats=int(match[1]), reads_subfolders=False)
            sources.append(replace(source, settings=parent.settings | words))
    if sources and sum(len(source.images) for source in sources) < len(parent.images):
        run.notes.append("As in sd-scripts, only the folders with names such as 10_toy are read in train_data_dir.")
    return sources or [parent]


def _size(keys: Keys) -> tuple[int, int] | None:
    sides = [*map(str.strip, re.split("[,x]", ",".join(keys.several("resolution", str)).strip("[]() ").lower()))]
    if len(sides) <= 2 and all(re.fullmatch(r"\d{1,9}", side) for side in sides):
        return int(sides[0]), int(sides[-1])
    if sides != [""]:
        keys.reject("resolution", "a side, or a width and a height")
    return None


def _crop(run: Translation, subsets: list[Keys]) -> str:
    buckets = [keys.get("enable_bucket", bool) for keys in subsets]
    random = [keys.name("random_crop") for keys in subsets if keys.get("random_crop", bool)]
    is_square = all(len(set(_size(keys) or ())) < 2 for keys in subsets)
    if not any(buckets) and is_square:
        return "random" if random else "center"
    if not is_square:
        run.notes.append("resolution is the side of a square of the same area, and each image keeps its own shape.")
    run.list("Left out, because nbkit cuts a bucket from the middle", random)
    sizing = ("min_bucket_reso", "max_bucket_reso", "bucket_reso_steps", "bucket_no_upscale")
    given = (keys.name(key) for keys in subsets for key in sizing if key in keys)
    run.list("Used only to count steps, because nbkit has its own buckets", given)
    return "bucket"


def read_prompts(run: Translation, keys: Keys) -> list[str]:
    """The lines of the file that sample_prompts names, with their options."""
    if not (path := run.companion(keys, "sample_prompts")):
        if "sample_prompts" in keys:
            run.not_found.append(keys.name("sample_prompts"))
        return []
    if path.suffix.lower() not in (".toml", ".json"):
        return prompt_lines(read_text(path))
    document: Any = read_document(path)
    if isinstance(document, dict):
        common = Keys(document, run).table("prompt")
        return [_line(run, sample) for sample in common.tables("subset", common) or [common] if "prompt" in sample]
    samples = Keys({"sample_prompts": document}, run).several("sample_prompts", str | dict)
    return [each if isinstance(each, str) else _line(run, Keys(each, run, "sample_prompts.")) for each in samples]


def prompt_lines(text: str) -> list[str]:
    lines = (" ".join(line.split()) for line in text.splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def _line(run: Translation, sample: Keys) -> str:
    cfg_scale = sample.get("cfg_scale", float, sample.get("scale", float))
    embedded = sample.get("guidance_scale", float)
    guidance = embedded if embedded is not None and run.record.kohya.samples_by_guidance_scale else cfg_scale
    return run.sample_line(sample, "sample_steps", guidance, "negative_prompt")
