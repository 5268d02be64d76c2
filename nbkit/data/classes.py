"""The class images that a user brings for prior preservation: a kohya project's `reg` folder, or a `class_data`."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from nbkit.config.schema import Config, sources_of
from nbkit.data.dataset import Dataset, Example
from nbkit.data.files import REPEAT_FOLDER, File, files_in
from nbkit.data.folders import read_files
from nbkit.data.templates import with_templates
from nbkit.errors import Error, some_of

_PHOTOS = re.compile(r"(img|images?|train)([ _-]?(data|images))?", re.I)
_CLASS = re.compile(r"(regs?|regulari[sz]ation)([ _-]?(data|img|images))?", re.I)
# The kohya_ss GUI writes its samples into the project's model folder.
_RESULTS = re.compile(r"models?|logs?|outputs?|samples?", re.I)
# A project is looked for this many folders down.
_DEEPEST = 32


def split_project(files: list[File], notes: list[str]) -> tuple[list[File], list[File]]:
    """The files of a source that are the subject's, and those in the `reg` folder of a kohya project."""
    classes, results = _project_folders(file.name for file in files)
    if samples := [file.name for file in files if file.name.startswith(results) and file.is_image]:
        notes.append(f"Not learned, because they are among a kohya project's results: {some_of(samples, most=3)}.")
    own = [file for file in files if not file.name.startswith(classes + results)]
    return own, [file for file in files if file.name.startswith(classes)]


def _project_folders(names: Iterable[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The folders of class images and those of results, each with a final slash. They lie beside an `img` folder."""
    paths = {tuple(posixpath.dirname(name).split("/")[:_DEEPEST]) for name in names}
    folders = {path[:depth] for path in paths for depth in range(1, len(path) + 1)}
    beside_photos = {folder[:-1] for folder in folders if _PHOTOS.fullmatch(folder[-1])}
    with_repeats = {folder[:-1] for folder in folders if REPEAT_FOLDER.fullmatch(folder[-1])}
    projects = {folder[:-1] for folder in with_repeats if folder and _PHOTOS.fullmatch(folder[-1])}
    beside_photos |= with_repeats
    classes = [
        folder
        for folder in folders
        if _CLASS.fullmatch(folder[-1]) and (folder[:-1] in beside_photos or folder in with_repeats)
    ]
    results = [folder for folder in folders if _RESULTS.fullmatch(folder[-1]) and folder[:-1] in projects]
    return tuple("/".join(folder) + "/" for folder in classes), tuple("/".join(folder) + "/" for folder in results)


def brought_class_images(concept: Config, config: Config, in_project: list[File], photos: Sequence[Example]) -> Dataset:
    """Empty if the concept has a `class_data` to generate into, or no class images at all."""
    own = next((each for each in config.concepts if each.data == concept.data), None)
    # The run's own class_data counts only together with a class_prompt.
    if own and own.class_data and not concept.class_prompt:
        path = class_folder(own.class_data, config, photos)
        if not (listing := files_in(path)):
            raise Error(f"There is no folder at {path}. Check class_data; to generate class images, set class_prompt.")
        top, files = listing
        if not (found := read_class_images(files, top, where := str(path), concept)).examples:
            raise Error(
                f"There is no usable image in {path}. Put class images there, or set class_prompt to generate them."
            )
    elif in_project and not (concept.class_data and concept.class_prompt):
        found = read_class_images(in_project, "", where := str(concept.data), concept)
    else:
        return Dataset(notes=["The class images are those in class_data."] if in_project else [])
    if bare := [example.name for example in found.examples if example.caption is None]:
        raise Error(
            f"There is no caption for the class images {some_of(bare)} in {where}. Set class_prompt, for example to "
            '"a photo of a toy", or put a .txt file of the same name beside each.'
        )
    examples = found.examples
    if (own and own.class_images) or concept.class_images != Config.model_fields["class_images"].default:
        # Not the first by name, which may all be of one class.
        examples = sorted(examples, key=lambda example: example.content_digest)[: concept.class_images]
    return replace(found, examples=examples)


def read_class_images(files: list[File], top: str, where: str, concept: Config) -> Dataset:
    """Each has its own caption, or else `class_prompt`, or else the words of its repeat folder."""
    # They are cropped and flipped as their concept is. Their tags stay as they are, without its trigger.
    plain = {"trigger": None, "add_trigger": False, "shuffle_tags": False, "tag_dropout": 0, "caption_dropout": 0}
    settings = concept.model_copy(update=plain | {"prompt": concept.class_prompt, "references": None})
    found = read_files(files, top, where, settings)
    # Without its folder's words, which would count as a trigger.
    examples = [replace(example, concept=settings, folder_words=None, references=()) for example in found.examples]
    untriggered = settings.model_copy(update={"prompt": None})
    return replace(found, examples=[with_templates(example, untriggered) for example in examples])


def class_folder(class_data: str, config: Config, photos: Sequence[Example]) -> Path:
    """Raises if it holds one of the run's sources, or is read with one. A project's `reg` folder is not."""
    folder = Path(class_data).expanduser().resolve()
    for location, _ in sources_of(config):
        data = Path(location).expanduser().resolve()
        if data in folder.parents:
            name = f"{folder.relative_to(data).as_posix()}/"
            if name.startswith(_project_folders([name, *(photo.name for photo in photos)])[0]):
                continue
        if folder.is_relative_to(data) or data.is_relative_to(folder):
            raise Error("One of data and class_data holds the other, so their images would mix. Keep them apart.")
    return folder
