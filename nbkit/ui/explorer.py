"""The gallery's widget: two steps side by side, export with one click, and new prompts."""

from collections.abc import Sequence

import ipywidgets as widgets

from nbkit import sheet
from nbkit.errors import Error
from nbkit.training.gallery import grid
from nbkit.training.saved_run import SavedRun
from nbkit.training.trainer import Trainer
from nbkit.ui import parts
from nbkit.ui.gallery import RunGallery
from nbkit.ui.screen import screen

STRENGTHS = (0, 0.5, 0.75, 1, 1.25)
LARGEST = 384


class Explorer:
    def __init__(self, gallery: RunGallery) -> None:
        self._gallery, suggested = gallery, gallery.suggested
        # A paused run is at a step that has no samples yet, and can be drawn with and exported all the same.
        self._steps = steps = sorted({*gallery.steps, len(gallery.history)})
        self._marked = suggested.step if suggested else None
        chosen = self._marked or steps[-1]
        other = steps[-1] if chosen != steps[-1] else steps[max(0, len(steps) - 2)]
        self._step, self._other = self._slider("Step", chosen), self._slider("Beside", other)
        self._pictures, exported = widgets.HTML(), widgets.HTML()
        self._export = parts.button("Export", self._export_both, exported, "primary")
        trainer = gallery.run()
        self.widget = parts.panel(
            parts.row(self._step, self._other),
            self._pictures,
            parts.row(self._export),
            exported,
            *(self._trials(trainer) if isinstance(trainer, Trainer) else ()),
        )
        self._moved()

    def _slider(self, label: str, step: int) -> widgets.Widget:
        options = [(f"{each} ★" if each == self._marked else str(each), each) for each in self._steps]
        slider = widgets.SelectionSlider(options=options, value=step, description=label)
        slider.observe(lambda _: self._moved(), "value")
        return slider

    def _moved(self) -> None:
        step, kept = self._step.value, self._gallery.kept
        shown = [sample for sample in self._gallery if sample.step in (0, step, self._other.value)]
        self._pictures.value = grid(shown, self._marked, LARGEST, smallest=224)
        if step not in self._gallery.steps:
            self._pictures.value += sheet.text(f"Step {step} has no samples.", sheet.MUTED)
        is_kept = step > 0 and (kept is None or step in kept)
        self._export.description = f"Export step {step}" if is_kept else f"Step {step} has no weights to export"
        self._export.disabled = not is_kept

    def _export_both(self) -> None:
        run = self._gallery.run() or SavedRun(self._gallery.folder, screen())
        run.export("diffusers", step=self._step.value, precision="fp16" if run.config.adapter == "none" else "fp32")
        run.export("kohya", step=self._step.value, precision="fp16")

    def _trials(self, trainer: Trainer) -> list[widgets.Widget]:
        sample, drawn = self._gallery[-1], widgets.HTML()
        prompt = parts.labelled(widgets.Text(sample.prompt), "Try a prompt")
        seed = parts.labelled(widgets.Text(str(sample.seed), layout={"flex": "0 1 7em"}), "Seed")

        def draw(strengths: Sequence[float]) -> None:
            if not isinstance(run := self._gallery.run(), Trainer):
                raise Error("The trainer of this gallery has been replaced. Run this cell again.")
            if not seed.value.strip().isdecimal():
                raise Error("The seed must be a whole number.")
            if not (step := self._step.value) and run.global_step:
                raise Error("The weights of step 0 are not kept. Move the first slider to a later step.")
            samples = run.draw(prompt.value, seed=int(seed.value), step=step, strengths=strengths)
            where = sheet.text(f"Drawn with step {step}, and kept in the run's trials folder.", sheet.MUTED)
            drawn.value += grid(samples, None, LARGEST, smallest=224) + where

        buttons = [parts.button("Draw", lambda: draw([1]), drawn)]
        if trainer.config.adapter != "none":
            buttons.append(parts.button("Sweep the strength", lambda: draw(STRENGTHS), drawn))
        return [parts.row(prompt, seed, *buttons), drawn]
