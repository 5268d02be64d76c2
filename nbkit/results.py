"""What a `Trainer` and a `Review` both give the user: galleries, and exports."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from nbkit.config import Config
from nbkit.data.dataset import Example
from nbkit.data.reading import read_sources
from nbkit.errors import Error
from nbkit.events import say
from nbkit.export.files import export, export_for_download
from nbkit.export.hub import push
from nbkit.export.result import Result, stored_result
from nbkit.interrupts import without_traceback
from nbkit.objectives import objective_of
from nbkit.runtime import is_kaggle_job, notebook_shell
from nbkit.storage.history import History
from nbkit.storage.places import keep_in_output
from nbkit.storage.run import Branch, Run
from nbkit.storage.samples import Measures, Sample
from nbkit.training.likeness import Nearness
from nbkit.training.suggestion import Suggestion, suggest, why_no_suggestion


class DownloadedStep(int):
    """What `download()` returns. It knows its run, because a notebook keeps it while the user turns to another."""

    folder: Path
    lineage: str


class Gallery(tuple[Sample, ...]):
    """Iterate over it for the samples; a notebook shows it as pictures."""

    # The steps that can be exported, where that is known.
    kept: Collection[int] | None = None

    @property
    def measured(self) -> Sequence[Measures]:
        return self

    @property
    def steps(self) -> list[int]:
        return sorted({sample.step for sample in self})

    @property
    def suggested(self) -> Suggestion | None:
        """The `.step` that is likely to be best, the `.strength` to use it at, and the `.reason`."""
        return suggest(self.measured, self.kept)

    @property
    def starred_step(self) -> int | None:
        """The suggested step, if a measure tells it from the others."""
        suggested = self.suggested
        return suggested.step if suggested and suggested.is_measured else None

    def __repr__(self) -> str:
        return f"<Gallery of {len(self)} samples, from steps: {', '.join(map(str, self.steps)) or 'none'}>"

    def _repr_html_(self) -> str:
        return _views().overview(self)


class RunGallery(Gallery):
    """Every sample of one branch of a run."""

    folder: Path
    config: Config
    branch: Branch
    kept: Collection[int]
    is_of_a_trainer: bool
    subject: Hashable
    _without_pictures: list[Measures]
    _owner: Callable[[], "Results | None"]
    _version: Hashable

    @classmethod
    def of(cls, run: Run, branch: Branch, config: Config, owner: "Results") -> "RunGallery":
        measured = run.measures(branch.history)
        gallery = cls(each for each in measured if isinstance(each, Sample))
        gallery._without_pictures = [each for each in measured if not isinstance(each, Sample)]
        gallery.folder, gallery.config, gallery.is_of_a_trainer = run.path, config, hasattr(owner, "draw")
        gallery.branch = Branch(History(branch.history.model, branch.history), list(branch.checkpoints))
        # Weak, because a notebook keeps every output and widget, and a trainer holds its optimizer's memory.
        gallery._owner, gallery._version = weakref.ref(owner), owner._version()
        gallery.subject = owner._subject
        # A trainer can export its present step without a file, and even while Drive is away.
        gallery.kept = present = [len(branch.history)]
        with suppress(Error):
            gallery.kept = sorted({*run.kept_steps(branch), *present})
        return gallery

    @property
    def measured(self) -> Sequence[Measures]:
        return [*self, *self._without_pictures]

    @property
    def _trainer(self) -> "Results | None":
        """The run's newest trainer in this kernel, if it is still there."""
        return trainers.get(self.folder) if self.is_of_a_trainer else None

    def newer(self) -> "RunGallery | None":
        """If the run has gone on since, or the `Review` has opened another."""
        owner = self._trainer or self._owner()
        return owner.gallery if owner and owner._version() != self._version else None

    def nearest_photos(self, step: int) -> list[tuple[Sample, Example, float]]:
        """For each of that step's samples, the training image with the most similar layout, and their correlation."""
        nearness = Nearness(read_sources(self.config).examples)
        return [(sample, *nearness.nearest(sample.image)) for sample in self if sample.step == step]

    def trainer_with(self, step: int) -> Any:
        """The run's trainer, to generate pictures with this gallery's `step`."""
        if not (trainer := self._trainer):
            raise Error("This run has no trainer any more. Run the training cell again, and then generate.")
        self._require_step_in(trainer._history, step)
        return trainer

    def result_at(self, step: int) -> Result:
        if trainer := self._trainer:
            self._require_step_in(trainer._history, step)
            return trainer._result(step)
        details, branch = (run := Run(self.folder)).latest()
        self._require_step_in(branch.history, step)
        return stored_result(run, details, branch, step)

    def _require_step_in(self, history: History, step: int) -> None:
        """Since this gallery was made, the run may have gone back and reached other weights under the same number."""
        if history.lineage(step) != self.branch.history.lineage(step):
            raise Error(
                f"{self.folder.name} has gone back or started again, and no longer has the step {step} that was shown. "
                "Open the run again, and choose a step."
            )

    @property
    def why_no_suggestion(self) -> str:
        return why_no_suggestion(self.measured, self.kept, objective_of(self.config).learns_subject)

    def _repr_html_(self) -> str:
        return _views().run_overview(self)

    def _ipython_display_(self) -> None:
        _views().explore(self)


class Results(ABC):
    """The exports of a run."""

    _run: Run

    @property
    @abstractmethod
    def gallery(self) -> RunGallery: ...

    @property
    def _subject(self) -> Hashable:
        """What its galleries follow. A newer one replaces an older one of the same subject."""
        return self._run.path

    @property
    @abstractmethod
    def _history(self) -> History: ...

    @abstractmethod
    def _result(self, step: int | None) -> Result:
        """At this step, or else at the latest."""

    @abstractmethod
    def _version(self) -> Hashable:
        """Changes whenever the gallery does."""

    @without_traceback()
    def export(self, format: str = "diffusers", *, step: int | None = None, precision: str = "fp32") -> Path:
        """Write the result, now or at an earlier `step`, and return its path.

        "diffusers" gives a LoRA file or a pipeline folder, and "kohya" one file for ComfyUI, Forge and A1111.
        """
        path = export(result := self._result(step), format, precision)
        if step is None and (best := self.gallery.starred_step) not in (None, result.step):
            say(f"That is the latest step. The gallery suggests step {best}, which step={best} exports.")
        return path

    @without_traceback()
    def push(self, repo_id: str, *, step: int | None = None, private: bool = True) -> str:
        """Export, upload that to the Hugging Face Hub with a model card, and return the repository's URL."""
        if isinstance(step, DownloadedStep) and (step.folder, step.lineage) != (
            self._run.path,
            self._history.lineage(step),
        ):
            origin = step.folder if step.folder != self._run.path else "a branch that the run has left"
            raise Error(
                f"Nothing was published: step {step} is left over from the download of {origin}, and this is "
                f"{self._run.path}. Run the Download cell again, or give the step as a plain number."
            )
        return push(self._result(step), repo_id, private)

    @without_traceback()
    def download(self, step: int | None = None) -> int | None:
        """Export `step`, or else the suggested one, in both formats, and show buttons that download the files.

        Returns the step. A paused trainer has no result yet, so without a `step` it exports nothing and returns None,
        except in a Kaggle job.
        """
        gallery = self.gallery
        done = len(gallery.branch.history)
        if step is None and not getattr(self, "finished", True) and not (done and is_kaggle_job()):
            say(
                f"{gallery.folder.name} is paused at step {done}, so it has no result yet, and nothing was exported. "
                "Run the training cell to carry on. To export it as it is, use the gallery's button."
            )
            return None
        if step is None and (suggested := gallery.suggested) and suggested.is_measured:
            step = suggested.step
            say(f"This is step {step} of {gallery.folder.name}, which the gallery suggests. {suggested.reason}")
            if suggested.strength != 1:
                say(f"Use it at a strength of {suggested.strength:g}.")
        elif step is None:
            say(f"{gallery.why_no_suggestion} This is the latest step of {gallery.folder.name}.")
        result = self._result(step)
        files = export_for_download(result)
        pictures = (path for paths in self._run.sample_files(result.history).values() for path in paths)
        keep_in_output(self._run.path, [*files, *(path for path in pictures if path.suffix == ".png")])
        if notebook_shell():
            _views().offer_downloads(result, files)
        downloaded = DownloadedStep(result.step)
        downloaded.folder, downloaded.lineage = result.run.path, result.lineage
        return downloaded


# The newest trainer of each run folder, in this process.
trainers: weakref.WeakValueDictionary[Path, Results] = weakref.WeakValueDictionary()


def _views() -> ModuleType:
    """A notebook asks an object to show itself, so this is the one way up from here."""
    from nbkit.notebook import gallery

    return gallery
