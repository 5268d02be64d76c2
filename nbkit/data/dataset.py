"""A training set: its examples, and the files that were skipped.

An example holds its image's size, its digests and a thumbnail, so a large set is never in memory.
"""

import hashlib
import io
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from nbkit import markup
from nbkit.config import Config
from nbkit.data import images
from nbkit.data.colours import CodePoints
from nbkit.data.crops import Size, crop_to
from nbkit.data.files import File
from nbkit.errors import Error, some_of
from nbkit.objectives import objective_of
from nbkit.seeds import digest

PREVIEWED, SKIPS_LISTED = 48, 20
MOST_CAPTION_BYTES = 2**20
PAIR_GAP, CHECKER_SIDE = 4, 8
_SCANNED_SIDE, THUMBNAIL_SIDE = 256, 32
_Scan = tuple[Size, str, str, CodePoints | None, bytes]
# Size and digests by `File.version`, so that the preview, the captioner and the trainer decode each image only once.
_scanned: dict[Hashable, _Scan] = {}


@dataclass(frozen=True)
class Example:
    # Its path within its source.
    name: str
    caption: str | None
    size: tuple[int, int]
    # Checksums of the file's bytes, and of its decoded pixels.
    content_digest: str = field(repr=False)
    picture_digest: str = field(repr=False)
    # Takes the smallest acceptable side in pixels, or None for full size. Raises if the file's digest has changed.
    # That of a file also takes a conversion, as `read_image` does.
    load: Callable[..., Image.Image] = field(repr=False, compare=False)
    # False if the caption is `prompt` or a folder's name.
    has_own_caption: bool = True
    repeats: int = 1
    # Where a new caption goes, if the image is a file and no table captions it.
    caption_file: Path | None = field(default=None, repr=False, compare=False)
    # The name of its source. Empty if the run has only one.
    source: str = ""
    warnings: tuple[str, ...] = ()
    # The images that an edit starts from, in the order that the model sees them. Each gets this one's crop and flip.
    references: tuple["Example", ...] = field(default=(), repr=False)
    load_mask: Callable[[], Image.Image] | None = field(default=None, repr=False, compare=False)
    mask_digest: str = field(default="", repr=False)
    # What is wrong with its mask or its references, as (kind, detail). These become warnings.
    faults: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    # The words of its repeat folder, such as "sks toy" for 10_sks toy.
    folder_words: str | None = field(default=None, repr=False)
    # Its caption as the preview edits it, and the lines of that with the trigger filled in, unless they are `caption`.
    written_caption: str = field(default="", repr=False)
    templates: tuple[str, ...] = field(default=(), repr=False)
    # The run's settings as they are for its source.
    concept: Config | None = field(default=None, repr=False, compare=False)
    file: File | None = field(default=None, repr=False, compare=False)
    # Those that its colours are converted from, if any.
    code_points: CodePoints | None = field(default=None, repr=False)
    # The RGB bytes of the image squeezed into a square of THUMBNAIL_SIDE. The demo's pictures have none.
    thumbnail: bytes = field(default=b"", repr=False, compare=False)

    @property
    def image(self) -> Image.Image:
        """Upright RGB, uncropped. Read again on each use."""
        return self.load(None)

    def image_in(self, mode: str) -> Image.Image:
        """The same in "RGB" or "RGBA"."""
        if mode == "RGB":
            return self.image
        return self.load(None, images.as_rgba) if self.file else self.image.convert(mode)

    @property
    def mask(self) -> Image.Image | None:
        """Greyscale, of the image's size, and white where the loss counts. Read again on each use."""
        return self.load_mask() if self.load_mask else None

    @property
    def small_image(self) -> Image.Image:
        """Its thumbnail, if it has one."""
        return Image.frombytes("RGB", (THUMBNAIL_SIDE, THUMBNAIL_SIDE), self.thumbnail)

    @property
    def location(self) -> str:
        """Its source, as `data` gives it."""
        return str(self.concept and self.concept.data)

    @property
    def label(self) -> str:
        return f"{self.source}/{self.name}" if self.source else self.name

    @property
    def partner_digests(self) -> list[str]:
        """Those of its mask and its references, if it has them."""
        return [*filter(None, [self.mask_digest, *(each.content_digest for each in self.references)])]


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str
    source: str = ""

    def __str__(self) -> str:
        label = f"{self.source}/{self.name}" if self.source else self.name
        return f"Skipped {label}: {self.reason}."


@dataclass(frozen=True, repr=False)
class Dataset:
    examples: list[Example] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The images that the user has left out of this run.
    dropped: list[Example] = field(default_factory=list)
    # The class images that came with the data. Those that nbkit generates, and any beside them, are not here.
    class_examples: list[Example] = field(default_factory=list)

    def __repr__(self) -> str:
        return "\n".join(self.summary())

    def _repr_html_(self) -> str:
        figures = (
            markup.figure(as_learned(example, 160), example.label, example.caption or "(no caption)", largest=160)
            for example in self.examples[:PREVIEWED]
        )
        more = markup.text(f"The first {PREVIEWED} are shown.") if len(self.examples) > PREVIEWED else ""
        return "".join(map(markup.text, self.summary())) + markup.row(figures) + more

    @property
    def samples(self) -> int:
        """The number of samples in an epoch."""
        return sum(example.repeats for example in self.examples)

    def digests(self) -> dict[str, str]:
        named = {each.label: each for each in self.examples}
        named |= {f"class image {each.label}": each for each in self.class_examples}
        return {
            name: digest(each.content_digest, each.caption, *each.partner_digests, *each.templates)
            for name, each in named.items()
        }

    def summary(self) -> list[str]:
        if not (self.examples or self.skipped or self.dropped):
            return self.notes
        count = len(self.examples)
        heading = "1 image" if count == 1 else f"{count} images"
        if self.samples != count:
            heading += f", which with their repeats make an epoch of {self.samples}"
        if counts := [len(example.references) for example in self.examples if example.references]:
            most = f"{'up to ' if min(counts) < max(counts) else ''}{max(counts)} references"
            heading += f", {len(counts)} with {most if max(counts) > 1 else 'a reference'}"
        if masks := sum(example.load_mask is not None for example in self.examples):
            heading += f", {masks} with a mask"
        lines = [f"{heading}.", *map(str, self.skipped[:SKIPS_LISTED])]
        if (unlisted := len(self.skipped) - SKIPS_LISTED) > 0:
            lines.append(f"Skipped {unlisted} more, which read_data(config).skipped lists.")
        if classes := self.class_examples:
            lines.append(f"Class images, for prior preservation: {some_of((each.label for each in classes), most=3)}.")
        if self.dropped:
            lines.append(f"Dropped from this run: {some_of(example.label for example in self.dropped)}.")
        return lines + self.notes


def by_subject(examples: Sequence[Example], config: Config) -> list[list[Example]]:
    """The user's distinct photos, in groups that should each show one subject. A style or an edit has none."""
    if config.goal == "style" or not objective_of(config).learns_subject:
        return []
    groups: dict[Hashable, dict[str, Example]] = defaultdict(dict)
    for example in examples:
        if example.thumbnail and not example.references:
            groups[example.source, example.folder_words].setdefault(example.picture_digest, example)
    return [[*group.values()] for group in groups.values()]


def as_learned(example: Example, side: int, size: Size | None = None) -> Image.Image:
    """For previews: cut to `size`, checkered outside its mask, and with its references on its left."""
    scale = side / max(size := size or example.size)
    crop = crop_to(example.size, (max(1, round(size[0] * scale)), max(1, round(size[1] * scale))), flipped=False)
    picture = crop.apply(example.load(side))
    if mask := example.mask:
        picture = Image.composite(picture, _checkered(picture), crop.apply(mask))
    if not example.references:
        return picture
    pair = Image.new("RGB", (2 * picture.width + PAIR_GAP, picture.height), "white")
    pair.paste(markup.tiled([crop.apply(each.load(side)) for each in example.references]))
    pair.paste(picture, (picture.width + PAIR_GAP, 0))
    return pair


def _checkered(picture: Image.Image) -> Image.Image:
    """Dimming would not show on a dark background."""
    rows, columns = np.indices((picture.height, picture.width)) // CHECKER_SIDE
    board = Image.fromarray(np.where((rows + columns) % 2, 160, 96).astype(np.uint8))
    return Image.blend(picture, board.convert("RGB"), 0.7)


def check_caption(text: str) -> str:
    """Returns the text, or raises a ValueError if it is over the limit for a caption from any source."""
    if len(text) > MOST_CAPTION_BYTES or len(text.encode(errors="replace")) > MOST_CAPTION_BYTES:
        raise ValueError(f"its caption is over the limit of {MOST_CAPTION_BYTES // 2**20} MiB; shorten it")
    return text


def example_of(file: File, where: str) -> Example:
    """The file's example, without a caption. Raises a ValueError that says why if the file cannot be used."""
    size, checksum, picture, code_points, thumbnail = facts = _scanned.get(file.version) or _scan(file)
    if file.version is not None:
        _scanned[file.version] = facts
    load = partial(_load, file, checksum, where)
    return Example(
        file.name, None, size, checksum, picture, load, False, file=file, code_points=code_points, thumbnail=thumbnail
    )


def _load(
    file: File, checksum: str, where: str, at_least: int | None, convert: images.Conversion | None = None
) -> Image.Image:
    """Reads a file that `example_of` has accepted. The bytes that are decoded are the ones that were checked."""
    try:
        content = file.read(images.MOST_BYTES)
        if hashlib.sha256(content).hexdigest() == checksum:
            return images.read_image(io.BytesIO(content), at_least, convert)[0]
    except ValueError as error:
        raise Error(f"{file.name} was there a moment ago, in {where}, but now {error}. Run the cell again.") from None
    # A drive with coarse times may give the new content the old version.
    _scanned.pop(file.version, None)
    raise Error(f"{file.name}, in {where}, has changed since it was read. Run the cell again, to use it as it is now.")


def _scan(file: File) -> _Scan:
    if file.suffix in images.RAW_SUFFIXES:
        raise ValueError("it is a camera's raw file; export it as JPEG")
    with file.reading() as start:
        if not images.starts_as_image(start):
            raise images.NotAnImageError
    content = file.read(images.MOST_BYTES)
    # Without the conversion from code points: it is slow, and stored runs hold images out by this digest.
    image, size, code_points = images.decode(io.BytesIO(content), _SCANNED_SIDE)
    picture = hashlib.sha256(repr(size).encode() + image.reduce(max(1, min(image.size) // _SCANNED_SIDE)).tobytes())
    thumbnail = image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR, reducing_gap=4)
    return size, hashlib.sha256(content).hexdigest(), picture.hexdigest(), code_points, thumbnail.tobytes()
