"""What an export is made from. It needs neither the images nor a trainer."""

import json
import re
import shlex
import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from nbkit.adapters import ADAPTERS, is_blank
from nbkit.adapters.base import Adapter
from nbkit.adapters.tokens import ROWS, embedding_key
from nbkit.config import Config
from nbkit.config.privacy import without_paths
from nbkit.errors import Error, listed
from nbkit.events import say, warning
from nbkit.families.base import Family
from nbkit.families.opening import open_model
from nbkit.numerics.precision import TRAINED
from nbkit.objectives import Objective, objective_of
from nbkit.storage.checkpoints import Details
from nbkit.storage.checksummed import StoredTensors, Tensors
from nbkit.storage.history import History
from nbkit.storage.pins import pinned
from nbkit.storage.run import Branch, Run
from nbkit.storage.settings import public_name
from nbkit.training.optimizer import stored_average


@dataclass(frozen=True)
class Result:
    """A run's weights at one step."""

    run: Run
    config: Config
    # These two describe the run's latest step, which may be later than `step`.
    details: Details
    history: History
    step: int
    tensors: Tensors
    # Opens the base model's configs. It is lazy, because a LoRA in diffusers' format exports without them.
    family: Callable[[], Family]
    # The same from the configs that the run has kept, if it has. It knows the layers, and has no weights.
    kept_family: Callable[[], Family] | None = None

    @cached_property
    def architecture(self) -> Family:
        """For what needs only the base model's layers and their names."""
        try:
            return self.family()
        except Error:
            if not self.kept_family:
                raise
            return self.kept_family()

    @property
    def settings(self) -> dict[str, Any]:
        """The run's settings, with every default filled in."""
        return self.details.settings

    @property
    def lineage(self) -> str:
        return self.history.lineage(self.step)

    @property
    def is_whole_model(self) -> bool:
        return self.config.is_full_fine_tune

    @property
    def adapter(self) -> type[Adapter]:
        return ADAPTERS[self.config.adapter]

    @property
    def objective(self) -> Objective:
        return objective_of(self.config)

    @property
    def trigger(self) -> str | None:
        return without_paths(self.settings["trigger"]) if self.objective.learns_subject else None

    @property
    def is_edit(self) -> bool:
        return bool(self.settings.get("has_references"))

    @property
    def sample_model(self) -> str | None:
        """The name of the distilled sibling that generated the gallery, if one did."""
        name = self.settings["sample_model"]
        return public_name(name) if name and not self.is_whole_model else None

    @property
    def tools(self) -> str:
        """Those that take its kohya export."""
        return listed(["ComfyUI", *(["Forge"] if self.architecture.runs_in_forge else []), *self.further_tools])

    @property
    def further_tools(self) -> tuple[str, ...]:
        """Those that take it only as a plain LoRA of the usual layers, by which some of them recognise it."""
        config = self.config
        adds = config.target_layers or config.adapt_convolutions or config.train_text_encoder or config.placeholders
        is_plain = config.adapter == "lora" and not (adds or self.objective.scheduler)
        return self.architecture.facts.kohya_readers if is_plain else ()

    def new_tokens(self) -> Tensors:
        """Each text encoder's rows, under their names in an embeddings file."""
        rows = {name: tensor for name, tensor in self.tensors.items() if name.endswith(f".{ROWS}")}
        return {embedding_key(name.partition(".")[0]): tensor for name, tensor in rows.items()}

    def require_learned(self) -> None:
        if self.history.should_have_learned(self.step) and is_blank(self.config, self.tensors):
            raise Error(
                f"The adapter has learned nothing by step {self.step}, so there is nothing to export. Train further."
            )


def stored_weights(run: Run, branch: Branch, step: int) -> Tensors:
    """The weights that a step's gallery was generated with: the average if there is one."""
    if not isinstance(step, int) or step < 0:
        raise Error(f"step cannot be {step!r}. Give the number of a step that the gallery shows, or leave it out.")
    run.writer.flush()
    checkpoint = run.checkpoint_at(step, branch)
    if checkpoint.is_rounded:
        say(f"The weights of step {step} were kept rounded to fp16, for lack of space.")
    with run.checkpoints.reading():
        ema, weights, state = (StoredTensors(checkpoint.file, f"{part}/") for part in ("ema", "weights", "optimizer"))
        stored = ema or stored_average(weights, state)
        return {name: tensor.to(TRAINED) for name, tensor in stored.items()}


def stored_result(run: Run, details: Details, branch: Branch, step: int | None, model: str | None = None) -> Result:
    """Reads only the run folder. `details` and `branch` are what `run.latest()` gave. `model` is a moved base model."""
    config, step = Config(**details.config, output=run.path), details.step if step is None else step

    @cache
    def family() -> Family:
        try:
            with pinned(dict(details.commits)):
                is_distilled = details.settings.get("is_distilled", config.distilled)
                opened = open_model(config.replace(model=model or config.model, distilled=is_distilled))
        except Error as error:
            how = f"python -m nbkit export {shlex.quote(str(run.path))} --model NEW_PLACE"
            raise Error(f"This export needs the run's base model. {error} If it has moved, use: {how}") from None
        if config.is_full_fine_tune and opened.identity != details.model:
            changed = f"the weights of {model or config.model} have changed since this run was trained"
            say(warning(f"{changed}, and the export takes its untrained parts from them."))
        elif model and opened.identity != details.model:
            say(warning(f"{model} is not known to be the model that this run was trained on, {config.model}."))
        return opened

    kept = cache(partial(_kept_family, details, config)) if details.configs and not model else None
    return Result(run, config, details, branch.history, step, stored_weights(run, branch, step), family, kept)


def _kept_family(details: Details, config: Config) -> Family:
    """A family reads its configs from a folder, and only when it needs them."""
    folder = Path(tempfile.mkdtemp())
    for name, content in details.configs.items():
        # A run folder may come from anyone, so its names must not lead out of this one.
        if re.fullmatch(r"(\w+/)?\w+\.json", name):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content))
    family = open_model(Config(model=folder, data="none", output="none"), needs_weights=False)
    weakref.finalize(family, shutil.rmtree, folder, ignore_errors=True)
    return family
