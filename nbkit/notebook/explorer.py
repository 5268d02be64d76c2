"""The gallery's widget: two steps side by side, export and download, and prompts of one's own."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, get_args

from nbkit import markup
from nbkit.config.schema import SamplerName
from nbkit.errors import Error
from nbkit.export.files import export_for_download
from nbkit.notebook import cells, parts, widgets
from nbkit.notebook.download import downloads
from nbkit.notebook.figures import MOST_ROWS, description_of, grid, setting_as_text
from nbkit.notebook.live import LiveOutput
from nbkit.results import RunGallery
from nbkit.seeds import digest
from nbkit.storage.run import Run
from nbkit.storage.samples import TRIALS, Sample
from nbkit.training.sample_requests import split_options

STRENGTHS = [0, 0.5, 0.75, 1, 1.25]
LARGEST = 384
# The arguments of `draw` that have a field, each with the option of a prompt that says the same.
_OPTIONS = {"negative_prompt": "n", "seed": "d", "width": "w", "height": "h", "sampler": "ss"}


class Explorer:
    def __init__(self, gallery: RunGallery) -> None:
        self._key = "gallery", gallery.subject
        self._overview, self._saved = LiveOutput(), LiveOutput()
        self._heading, self._pictures, self._exported = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._sliders, self._export, self._downloads = parts.row(), parts.row(), widgets.VBox()
        self._replaced = widgets.VBox().add_class("nbkit-hidden")
        self._trials = _Trials(gallery, self._save) if gallery.is_of_a_trainer else None
        self.widget = parts.panel(
            *(self._heading, self._sliders, self._pictures, self._export, self._downloads, self._exported),
            *([self._trials.widget] if self._trials else []),
            self._replaced,
            key=self._key,
        )
        cells.after_each[self._key] = self._follow
        self._fill(gallery)

    def show(self) -> None:
        self._update_overview()
        self._overview.show()
        self._saved.show()
        parts.show(self.widget, markup.muted("Run this cell to compare steps and export one."))

    def _follow(self) -> None:
        if (newer := self._gallery.newer()) is not None:
            self._fill(newer)
            if self._overview.is_shown:
                self._update_overview()

    def _update_overview(self) -> None:
        html = f'<div class="{parts.class_of(self._key)}-overview {self._state}">{self._gallery._repr_html_()}</div>'
        self._overview.set(html, repr(self._gallery))

    def _fill(self, gallery: RunGallery) -> None:
        self._gallery, done = gallery, len(gallery.branch.history)
        self._suggested = gallery.starred_step
        # A step without samples can be tried and exported all the same.
        steps = sorted({*gallery.steps, *gallery.kept})
        chosen = self._suggested or done
        other = done if chosen != done else steps[max(0, len(steps) - 2)]
        self._first_steps = chosen, other
        self._replace_controls(self._slider("Step", steps, chosen), self._slider("Beside", steps, other))
        # In a reloaded tab no update reaches the overview, so one of another state is hidden.
        self._state = f"nbkit-{digest(str(gallery.folder), gallery.branch.history.lineage(done))[:8]}"
        self._heading.value = (
            markup.text(f"Compare the steps of {gallery.folder.name}", "font-weight:600")
            + f"<style>.{parts.class_of(self._key)}-overview:not(.{self._state}) {{ display: none; }}</style>"
        )
        if self._trials:
            self._trials.fill(gallery)
        self._clear_messages()
        self._moved()

    def _replace_controls(self, step: widgets.Widget, other: widgets.Widget) -> None:
        """A press during training arrives afterwards. So the old controls stay open, and mean the old steps."""
        gallery, self._step, self._other = self._gallery, step, other
        step.observe(lambda _: self._clear_messages(), "value")
        export = parts.button(
            "Export", self._export_step, self._exported, "primary", arguments=lambda: (gallery, step.value)
        )
        rows = {self._sliders: [step, other], self._export: [export]}
        if any(sample.nearness is not None for sample in gallery):
            shown = partial(self._show_nearest, gallery)
            rows[self._export].append(
                parts.button("Show the nearest photos", shown, self._exported, arguments=lambda: (step.value,))
            )
        if self._trials:
            rows[self._trials.buttons] = self._trials.buttons_for(gallery, step)
        parts.replace_children(self._replaced, [control for row in rows for control in row.children])
        for row, controls in rows.items():
            row.children = controls

    def _slider(self, label: str, steps: list[int], step: int) -> widgets.Widget:
        options = [(f"{each} ★" if each == self._suggested else str(each), each) for each in steps]
        slider = widgets.SelectionSlider(options=options, value=step, description=label, disabled=len(steps) == 1)
        slider.observe(lambda _: self._moved(), "value")
        return slider

    def _moved(self) -> None:
        step = self._step.value
        shown = [sample for sample in self._gallery if sample.step in (0, step, self._other.value)]
        html = grid(shown, self._suggested, LARGEST, smallest=224, chosen=step) if shown else ""
        if not any(sample.step == step for sample in shown):
            html += markup.muted(f"Step {step} has no samples.")
        self._pictures.value = html
        is_kept = step > 0 and step in self._gallery.kept
        export = self._export.children[0]
        export.description = f"Export step {step}" if is_kept else f"Step {step} has no weights to export"
        export.disabled = not is_kept
        self._save()

    def _save(self) -> None:
        """Until a slider is moved, the overview has those pictures."""
        compared = self._pictures.value if (self._step.value, self._other.value) != self._first_steps else ""
        self._saved.set(parts.saved_copy(self._key, compared + (self._trials.html if self._trials else "")))

    def _clear_messages(self) -> None:
        self._exported.value = ""
        parts.replace_children(self._downloads, [])
        if self._trials:
            self._trials.message.value = ""

    def _show_nearest(self, gallery: RunGallery, step: int) -> None:
        """These stay out of the saved notebook, which gets passed on."""
        pairs = (
            markup.figure(sample.image, sample.prompt, largest=224)
            + markup.figure(photo.load(224), photo.label, f"nearness {nearness:.2f}", largest=224)
            for sample, photo, nearness in gallery.nearest_photos(step)[:MOST_ROWS]
        )
        html = "".join(markup.row([pair]) for pair in pairs) or markup.muted(f"Step {step} has no samples.")
        parts.replace_children(self._downloads, [widgets.HTML(html)])

    def _export_step(self, gallery: RunGallery, step: int) -> None:
        parts.replace_children(self._downloads, [])
        result = gallery.result_at(step)
        self._downloads.children = downloads(result, export_for_download(result))


class _Trials:
    """The user's own prompts. Their pictures stay, so that one prompt can be compared at several steps."""

    def __init__(self, gallery: RunGallery, on_generated: Callable[[], None]) -> None:
        config, self._on_generated = gallery.config, on_generated
        last = max(gallery, key=lambda sample: sample.step, default=None)
        self._prompt = parts.labelled(widgets.Text(last.prompt if last else config.prompt or ""), "Try a prompt")
        samplers = [("the model's own", ""), *((name, name) for name in get_args(SamplerName))]
        # The default gallery may have its model's usual one.
        usual = last.negative_prompt if last and not config.sample_prompts else None
        self._negative = config.sample_negative_prompt or usual
        self._fields = {
            "negative_prompt": parts.labelled(widgets.Text(self._negative or ""), "Negative prompt"),
            "seed": _number_field("Seed", last.seed if last else config.seed),
            "width": _number_field("Width", config.sample_width),
            "height": _number_field("Height", config.sample_height),
            "sampler": parts.labelled(widgets.Dropdown(options=samplers, value=config.sampler or ""), "Sampler"),
        }
        self.message, self.buttons, self._generated = widgets.HTML(), parts.row(), widgets.VBox()
        inputs = [self._prompt, *self._fields.values()]
        for entry in inputs:
            entry.observe(lambda _: self._typed(), "value")
        rows = parts.row(*inputs[:2]), parts.row(*inputs[2:]), self.buttons
        self.widget = widgets.VBox([*rows, self.message, self._generated])
        self._typed()

    @property
    def html(self) -> str:
        return "".join(picture.value for picture in self._generated.children)

    def fill(self, gallery: RunGallery) -> None:
        # By the way that they were asked for, oldest first.
        self._groups: dict[str, list[Sample]] = {}
        self._pictures: dict[str, widgets.HTML] = {}
        self._add(Run(gallery.folder).samples(gallery.branch.history, TRIALS))

    def buttons_for(self, gallery: RunGallery, step: widgets.Widget) -> list[widgets.Button]:
        def shown() -> tuple[object, ...]:
            fields = {name: field.value.strip() for name, field in self._fields.items() if not field.disabled}
            return step.value, self._prompt.value, fields

        sweep = {} if gallery.config.is_full_fine_tune else {"Sweep the strength": STRENGTHS}
        labels = {"Generate": [1.0]} | sweep
        return [
            parts.button(label, partial(self._generate, gallery, strengths), self.message, arguments=shown)
            for label, strengths in labels.items()
        ]

    def _typed(self) -> None:
        """An option in the prompt takes the place of its field."""
        self.message.value, (_, options) = "", split_options(self._prompt.value)
        for name, field in self._fields.items():
            field.disabled = _OPTIONS[name] in options

    def _generate(
        self, gallery: RunGallery, strengths: Sequence[float], step: int, prompt: str, fields: dict[str, str]
    ) -> None:
        trainer = gallery.trainer_with(step)
        if not step and trainer.global_step:
            raise Error("The weights of step 0 are not kept. Move the Step slider to a later step.")
        given: dict[str, Any] = dict(fields)
        for name in fields.keys() & {"seed", "width", "height"}:
            if fields[name] and not fields[name].isdecimal():
                raise Error(f"{name.capitalize()} must be a whole number.")
            given[name] = int(fields[name]) if fields[name] else None
        # As in the gallery, --l 1 then turns the run's own negative prompt off.
        if given.get("negative_prompt") == (trainer.config.sample_negative_prompt or self._negative):
            given["negative_prompt"] = None
        self._add(trainer.draw(prompt, step=step, strengths=strengths, **given))
        self._on_generated()

    def _add(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            key = description_of(sample)
            self._groups[key] = [*self._groups.pop(key, ()), sample]
            self._pictures.pop(key, None)
        self._pictures = {
            key: self._pictures.get(key) or widgets.HTML(grid(self._groups[key], None, LARGEST, smallest=160))
            for key in [*reversed(self._groups)][:MOST_ROWS]
        }
        parts.replace_children(self._generated, list(self._pictures.values()))


def _number_field(label: str, value: int | None) -> widgets.Widget:
    field = widgets.Text(setting_as_text(value), placeholder="as trained")
    return parts.labelled(field, label).add_class("nbkit-narrow")
