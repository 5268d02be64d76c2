"""All of a run's start that needs no GPU: its data is checked, its masks found, and its images and prompts encoded."""

from dataclasses import replace

import torch

from nbkit import events
from nbkit.adapters import make_trainables
from nbkit.adapters.lora_file import read_lora
from nbkit.config import Config
from nbkit.data.found_masks import with_found_masks
from nbkit.events import say, warning
from nbkit.families.opening import open_model, open_sample_model
from nbkit.loading.room import require_room
from nbkit.loading.single_file import lora_at
from nbkit.memory.estimate import META, Estimator
from nbkit.memory.planner import Planner
from nbkit.model import MemoryPlan, Model
from nbkit.storage.cache import TooLargeError
from nbkit.storage.files import listed
from nbkit.storage.pins import pinned, pins_of
from nbkit.storage.resume import find_start
from nbkit.storage.run import Run
from nbkit.storage.settings import on_this_machine
from nbkit.training.data import TrainingData, open_run_folder, read_captioned
from nbkit.training.encodings import Encodings
from nbkit.training.prior import ClassImages
from nbkit.training.status import RunChosen


def prepare(config: Config) -> str:
    """Returns a sentence on where the run stands. It trains nothing, and takes no trainer's lease."""
    run = Run(config.output)
    events.emit(RunChosen(run.path))
    say(*run.refresh())
    with pinned(pins_of(config := on_this_machine(config))):
        dataset, family = read_captioned(config), open_model(config)
        start = find_start(config, run)
        started = start.checkpoint.details if start.checkpoint else None
        sample_family = open_sample_model(config, family)
        data = TrainingData(with_found_masks(dataset, config), config, family, sample_family, started)
        say(*data.dataset.summary(), *data.notes, *open_run_folder(run, config, start))
        if started and started.step and not start.is_fork:
            return f"{run.path.name} is at step {started.step} of {data.hparams.steps}, and needs no preparing."

        # In fp32, whose results suit any GPU.
        plan = replace(family.plan("fp32"), device=torch.device("cpu"))
        estimator = Estimator(config, data.hparams, family, plan)
        memory = MemoryPlan("full", 1, None, streamed=estimator.streamable)
        model = Model(family, config, plan, memory, tokenizers=data.tokenizers)
        # What would stop the run on the GPU is found here.
        make_trainables(family, config, data.hparams, META)
        if config.start_from and not config.is_full_fine_tune:
            read_lora(lora_at(config.start_from))
        if not listed(run.cache):
            require_room(family.source.missing(dict.fromkeys(["vae", *estimator.frozen_encoders], False)))
        class_images = ClassImages(config, data, family, run)
        try:
            Encodings(data, Planner(estimator), run, lambda: class_images.captions, prepares=True).add_all(model)
        except TooLargeError:
            say(warning("the encoded images and captions are too large to keep with the run, so a GPU makes them."))
            return f"The data of {run.path.name} is checked."
    return f"{run.path.name} is prepared: its data is checked, and its images and captions are encoded."
