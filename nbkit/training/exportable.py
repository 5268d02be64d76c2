"""`export` and `push`, for anything that knows a run's weights."""

from abc import ABC, abstractmethod
from pathlib import Path

from nbkit.config import Config
from nbkit.errors import Error
from nbkit.storage.run_folder import RunFolder
from nbkit.training import exports
from nbkit.training.events import Note, Report
from nbkit.training.exports.advice import advice
from nbkit.training.exports.pushing import push
from nbkit.training.exports.result import Result
from nbkit.training.gallery import Gallery
from nbkit.training.history import History
from nbkit.training.interrupts import without_traceback
from nbkit.training.weights import is_blank


class Exportable(ABC):
    config: Config
    _folder: RunFolder
    _history: History
    _report: Report

    @property
    @abstractmethod
    def gallery(self) -> Gallery: ...

    @abstractmethod
    def _result(self, step: int | None) -> Result:
        """Of this step, or else of the latest."""

    @without_traceback()
    def export(self, format: str = "diffusers", *, step: int | None = None, precision: str = "fp32") -> Path:
        """Write the result, now or at an earlier `step`, and return its path.

        "diffusers" gives a LoRA file or a pipeline folder, and "kohya" one file for ComfyUI, Forge and A1111.
        """
        exports.require_known(format, precision)
        result = self._learned(step)
        path = exports.export(result, self._folder, format, precision)
        done, total = len(self._history), result.settings["steps"]
        unfinished = f" The run is unfinished: step {done} of {total}." * (done < total)
        self._tell(f"Exported {path}.{unfinished} {advice(result, format, path)}")
        return path

    @without_traceback()
    def push(self, repo_id: str, *, step: int | None = None, private: bool = True) -> str:
        """Export, upload that to the Hugging Face Hub with a model card, and return the repository's URL."""
        result = self._learned(step)
        if self._folder.read_only:
            return ""
        url = push(result, self._folder, self.gallery, repo_id, private)
        self._tell(f"Pushed step {result.step} to {url}" + ", which is private." * private)
        return url

    def _learned(self, step: int | None) -> Result:
        if step is not None and (not isinstance(step, int) or step < 0):
            raise Error(f"step cannot be {step!r}. Give the number of a step that the gallery shows, or leave it out.")
        result = self._result(step)
        if self._history.should_have_learned(result.step) and is_blank(result.tensors):
            raise Error(
                f"The adapter has learned nothing by step {result.step}, so there is nothing to export. Train further."
            )
        return result

    def _tell(self, text: str) -> None:
        self._folder.outbox.wait()
        for line in (*self._folder.outbox.news(), text):
            self._report(Note(line))
