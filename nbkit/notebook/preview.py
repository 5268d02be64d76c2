"""The training images as they will be cropped, a page at a time. Captions can be edited, and photos dropped.

Every change goes to the folder of the run that the preview shows. If a form shows that run too, the preview follows it
through a rename, and otherwise steps aside until it is asked to show the form's photos.
"""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from nbkit import markup
from nbkit.config import Config
from nbkit.data import captions
from nbkit.data.captions import keep_captions, one_line, with_word, with_word_replaced
from nbkit.data.crops import frame_for
from nbkit.data.dataset import Dataset, Example, as_learned
from nbkit.data.drops import set_dropped
from nbkit.data.files import in_order
from nbkit.data.reading import likely_resolution, read_data
from nbkit.data.templates import with_templates
from nbkit.errors import Error
from nbkit.notebook import parts, widgets
from nbkit.notebook.draft import Change, draft_showing
from nbkit.storage.inputs import folder_of

PAGE, SIDE = 12, 256


class Preview:
    _newest: "Preview | None" = None

    def __init__(self, dataset: Dataset, config: Config) -> None:
        self._start = 0
        self._before_bulk_edit: list[dict[str, Any]] | None = None
        self._summary, self._place, self._message = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._only_warned = widgets.Checkbox(description="Only those with warnings", indent=False)
        self._only_warned.observe(lambda _: self._turn(-self._start), "value")
        back = parts.button("Previous", lambda: self._turn(-PAGE), self._message, repeats=True)
        forward = parts.button("Next", lambda: self._turn(PAGE), self._message, repeats=True)
        self._pager = parts.row(back, forward, self._place, self._only_warned)
        self._cards = [_Card(self) for _ in range(PAGE)]
        cards = widgets.Box([card.widget for card in self._cards]).add_class("nbkit-cards")
        self._content = widgets.VBox([self._summary, self._bulk_editor(), self._pager, cards])
        self._why_outdated = widgets.HTML()
        follow = parts.button("Show its photos", self._follow_the_form, self._message, "primary")
        self._outdated = widgets.VBox([self._why_outdated, parts.row(follow)])
        self._draft = draft_showing(Path(config.output))
        # A form's preview follows it from run to run.
        key = "preview", self._draft or config.output
        self.widget = parts.panel(self._outdated, self._content, self._message, key=key)
        if self._draft:
            self._draft.listeners["preview"] = self._form_changed
        Preview._newest = self
        self._show(dataset, config)

    def recaption(self, example: Example, text: str) -> None:
        """Called at each key, so the data is read again only if the summary will change."""
        self._write(lambda: keep_captions(self._config, [(example, text)], overwrite=True))
        if example.has_own_caption != bool(text := captions.clean_lines(text)):
            return self._show(read_data(self._config, studies=False), self._config)
        for place, each in enumerate(self._examples):
            if each.content_digest == example.content_digest:
                captioned = captions.with_caption(each, text, self._config)
                self._examples[place] = with_templates(captioned, each.concept or self._config)
        parts.set_visible(self._undo, False)
        self._turn(0)

    def drop(self, example: Example, is_dropped: bool) -> None:
        self._change(lambda: set_dropped(self._config, self._examples, example, is_dropped))

    def _change(self, write: Callable[[], None]) -> None:
        self._write(write)
        self._show(read_data(self._config, studies=False), self._config)

    def _write(self, write: Callable[[], None]) -> None:
        if self._is_outdated:
            raise Error("That was not saved, because the form has changed. Show its photos, and try again.")
        write()
        self._before_bulk_edit = None
        # Shift+Enter can run the cell again before the last keys arrive.
        newest = Preview._newest
        if newest and newest is not self and newest._config.output == self._config.output and not newest._is_outdated:
            newest._change(lambda: None)

    def _show(self, dataset: Dataset, config: Config) -> None:
        self._config, self._dropped = config, {example.label for example in dataset.dropped}
        # A photo keeps its place when it is dropped.
        self._examples = sorted(
            [*dataset.examples, *dataset.dropped], key=lambda each: (each.source, in_order(each.name))
        )
        heading = markup.text(f"Photos of {Path(config.output).name}", "font-weight:600")
        self._summary.value = heading + markup.lines(dataset.summary())
        self._message.value = self._bulk_message.value = ""
        parts.set_visible(self._pager, len(self._examples) > PAGE)
        parts.set_visible(self._undo, False)
        self._set_outdated(False)
        self._turn(0)

    def _turn(self, by: int) -> None:
        listed = [example for example in self._examples if example.warnings or not self._only_warned.value]
        self._start = start = (self._start + by) % max(PAGE, math.ceil(len(listed) / PAGE) * PAGE)
        page = listed[start : start + PAGE]
        first = start + 1 if page else 0
        self._place.value = markup.text(f"{first} to {start + len(page)} of {len(listed)}", "padding:4px 8px")
        for place, card in enumerate(self._cards):
            parts.set_visible(card.widget, place < len(page))
            if place < len(page):
                card.show(page[place], self._config, page[place].label in self._dropped)

    def _form_changed(self, change: Change) -> None:
        assert self._draft
        config = self._draft.feedback.config
        if change is Change.RENAMED and not self._is_outdated:
            with suppress(Error):
                return self._follow_the_form()
        is_same_run = self._draft.folder == Path(self._config.output)
        if (
            self._is_outdated
            or change is Change.PHOTOS
            or not is_same_run
            or (config and _shown_settings(config) != _shown_settings(self._config))
        ):
            note = f"The form has changed since this preview. It now shows {self._draft.name}."
            self._why_outdated.value = markup.notice(note, markup.ACCENT)
            self._set_outdated(True)

    def _follow_the_form(self) -> None:
        assert self._draft
        self._before_bulk_edit = None
        self._show(read_data(config := self._draft.config()), config)

    def _set_outdated(self, is_outdated: bool) -> None:
        self._is_outdated = is_outdated
        parts.set_visible(self._outdated, is_outdated)
        parts.set_visible(self._content, not is_outdated)

    def _bulk_editor(self) -> widgets.Widget:
        word, other = parts.labelled(widgets.Text(), "Word"), parts.labelled(widgets.Text(), "Replacement")
        self._bulk_message = message = widgets.HTML()

        def edit(change: Callable[[str, str], str], needs_replacement: bool = False) -> None:
            if not one_line(word.value) or (needs_replacement and not one_line(other.value)):
                raise Error("Type a Word and its Replacement first." if needs_replacement else "Type a Word first.")
            edited = [
                (each, "\n".join(change(line, one_line(word.value)) for line in each.written_caption.split("\n")))
                for each in self._examples
            ]
            edited = [(each, text) for each, text in edited if text != each.written_caption]
            before = [*captions.run_captions(self._config).values()]
            self._change(lambda: keep_captions(self._config, edited, overwrite=True))
            self._before_bulk_edit = before
            parts.set_visible(self._undo, bool(edited))
            message.value = markup.notice(f"{len(edited)} of {len(self._examples)} captions changed.", markup.GOOD)

        def undo() -> None:
            if self._before_bulk_edit is not None:
                self._change(partial(captions.write_rows, folder_of(self._config), self._before_bulk_edit))

        def replace_word(caption: str, old: str) -> str:
            return with_word_replaced(caption, old, one_line(other.value))

        self._undo = parts.button("Undo", undo, message)
        buttons = parts.row(
            parts.button("Add to all", lambda: edit(with_word), message),
            parts.button("Remove from all", lambda: edit(partial(with_word_replaced, replacement="")), message),
            parts.button("Replace in all", lambda: edit(replace_word, needs_replacement=True), message),
            self._undo,
        )
        return parts.folded("Edit all captions", parts.row(word, other), buttons, message)


class _Card:
    def __init__(self, preview: Preview) -> None:
        self._preview, self._is_dropped, self._shown_digest = preview, False, ""
        self._example: Example | None = None
        self._pictured: Hashable = None
        self._picture, self._warnings, self._message = widgets.HTML(), widgets.HTML(), widgets.HTML()
        # Kept at each key, because Shift+Enter runs the cell and removes the box without leaving it.
        self._caption = widgets.Textarea(rows=3).add_class("nbkit-labelled")
        self._caption.observe(self._edited, "value")
        self._drop = parts.button("Drop", self._toggle, self._message)
        self.widget = widgets.VBox([self._picture, self._caption, parts.row(self._drop), self._warnings, self._message])

    def show(self, example: Example, config: Config, is_dropped: bool) -> None:
        self._example = None
        # Spaces and empty lines that are being typed must stay.
        caption = example.written_caption if example.has_own_caption else ""
        if one_line(self._caption.value) != one_line(caption) or self._shown_digest != example.content_digest:
            self._caption.value = caption
        self._caption.placeholder = "No caption" if example.has_own_caption else example.caption or "No caption"
        self._example, self._is_dropped, self._shown_digest = example, is_dropped, example.content_digest
        self._drop.description = "Bring back" if is_dropped else "Drop"
        parts.mark(self.widget, "dropped", is_dropped)
        warnings = ["Dropped: the run will not learn it."] if is_dropped else example.warnings
        self._warnings.value = "".join(markup.notice(warning, markup.CAUTION) for warning in warnings)
        self._message.value = ""
        shown = example.content_digest, example.label, *example.partner_digests, config.crop, likely_resolution(config)
        if self._pictured != shown:
            self._pictured, self._picture.value = shown, _picture_of(example, config)

    def _toggle(self) -> None:
        if self._example:
            self._preview.drop(self._example, not self._is_dropped)

    def _edited(self, change: dict[str, str]) -> None:
        if self._example:
            with parts.reporting_to(self._message):
                self._preview.recaption(self._example, change["new"])
                self._message.value = markup.notice("Caption saved.", markup.GOOD)


def _picture_of(example: Example, config: Config) -> str:
    width, height = frame_for(example.size, config.crop, likely_resolution(config), size_multiple=8)
    try:
        picture = markup.framed(as_learned(example, SIDE, (width, height)))
    except Error as error:
        picture = markup.notice(str(error), markup.BAD)
    sizes = "{} x {} → {} x {}".format(*example.size, width, height)
    if config.crop == "random":
        sizes += ", cut at random"
    if example.load_mask:
        sizes += ", checkered outside its mask"
    if count := len(example.references):
        sizes += f", with its {f'{count} references' if count > 1 else 'reference'} on the left"
    return picture + markup.text(example.label, "font-weight:600") + markup.muted(sizes)


def _shown_settings(config: Config) -> tuple[object, ...]:
    names = "data prompt crop caption_column concepts masks references trigger add_trigger caption_lines wildcards"
    return likely_resolution(config), *(getattr(config, name) for name in names.split())
