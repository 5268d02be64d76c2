"""A run's gallery in a notebook: a static overview, which a saved notebook keeps, and a widget to explore it with."""

import weakref
from collections.abc import Callable
from pathlib import Path

from nbkit import sheet
from nbkit.training.exportable import Exportable
from nbkit.training.gallery import Gallery
from nbkit.training.history import History
from nbkit.ui.curves import charts


class RunGallery(Gallery):
    history: History
    folder: Path
    # Weak, because a notebook keeps every output and widget, and a trainer holds its optimizer's memory.
    run: Callable[[], Exportable | None]

    @classmethod
    def of(cls, gallery: Gallery, run: Exportable | None, folder: Path, history: History) -> "RunGallery":
        shown = cls(gallery)
        shown.kept, shown.folder, shown.history = gallery.kept, folder, History(history)
        shown.run = weakref.ref(run) if run else lambda: None
        return shown

    def _repr_html_(self) -> str:
        if not (suggested := self.suggested):
            return super()._repr_html_()
        advice = sheet.notice(f"★ Suggested: step {suggested.step}. {suggested.reason}", sheet.GOOD)
        curves = charts(self.history, self, len(self.history), suggested.step)
        return f'<div style="max-width:62em">{super()._repr_html_()}{advice}{curves}</div>'

    def _ipython_display_(self) -> None:
        from IPython.display import display

        from nbkit.ui.explorer import Explorer

        display({"text/html": self._repr_html_(), "text/plain": repr(self)}, raw=True)
        if self:
            display(Explorer(self).widget)
