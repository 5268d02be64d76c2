"""The preflight: one step, checkpoint and sample before the run starts, so that what cannot work fails at once.

The forward and backward passes are real. The update is made on copies of a few tensors, so the run's weights stay as
they are, and a full fine-tune needs no second copy of them.
"""

import tempfile
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.errors import Error
from nbkit.events import advance, say, warning
from nbkit.loading.ram import is_out_of_memory
from nbkit.model import Model, fuses_passes
from nbkit.numerics.compiling import faults, gain, trials
from nbkit.numerics.precision import Plan, dtype_name
from nbkit.storage.checksummed import read_verified, write_verified
from nbkit.storage.history import History
from nbkit.training.data import TrainingData
from nbkit.training.encodings import Encodings
from nbkit.training.losses import Losses, MicroBatch
from nbkit.training.optimizer import Optimizer
from nbkit.training.overflow import repair_overflow
from nbkit.training.sample_requests import SampleRequest
from nbkit.training.sampling import NotFiniteError, SampleGenerator

NUMBERS_COPIED = 2**20
# Two, so that a scheduler also uses its history.
SAMPLE_STEPS = 2

TASK = "Testing a step and a sample"


def preflight(losses: Losses, data: TrainingData, encodings: Encodings, history: History) -> None:
    model, step = losses.model, len(history)
    retry_on_oom = partial(encodings.planner.retry_on_oom, model, "training")
    encodings.load(model)
    if not (earlier := len(trials)) and model.memory.is_forecast and fuses_passes(data.config, model.plan):
        say("Compiling for this device, which takes about a minute.")
    is_finite = retry_on_oom(lambda: _check_step(losses, losses.micro_batches(step)[0], data.config, data.hparams))
    if len(trials) > earlier:
        say(gain(), is_detail=True)
        say(*faults(earlier))
    # The first step would do the same, but the first gallery and the class images come before it.
    if not step and not is_finite:
        retry_on_oom(lambda: repair_overflow(losses, losses.micro_batches(0)[:1], history))
    # The first step of a run with a whole cache should not wait for the VAE's download.
    if model.family.source.is_downloaded("vae", half=False):
        _check_sample(SampleGenerator(model, data, encodings), data.samples.gallery[0])


@torch.enable_grad()
def _check_step(losses: Losses, items: MicroBatch, config: Config, hparams: Hyperparameters) -> bool:
    """Returns whether the loss was finite."""
    model = losses.model
    components = dict(model.load())
    advance(TASK, 0, None)
    try:
        with _explained("a training step", components, model.plan):
            (loss := losses(items, True)).backward()
        with _explained("an update and its checkpoint", components, model.plan):
            _update_copies(model, config, hparams)
    finally:
        model.clear_gradients()
    return bool(loss.isfinite())


def _check_sample(generator: SampleGenerator, request: SampleRequest) -> None:
    options = replace(request.options, steps=min(SAMPLE_STEPS, request.options.steps))
    with _explained("a sample", components := dict(generator.model.load()), generator.model.plan):
        try:
            generator.generate(request.prompt, request.seed, options)
        except NotFiniteError as error:
            say(warning(f"a trial sample failed, because {error}"))
        finally:
            if generator.vae:
                components["vae"] = generator.vae
    advance(TASK, 1, None)


def _update_copies(model: Model, config: Config, hparams: Hyperparameters) -> None:
    copies, gradients = {}, {}
    for trainable in model.trainables:
        room = NUMBERS_COPIED
        for name, parameter in trainable.parameters.items():
            if parameter.grad is not None and parameter.numel() <= room:
                copies[name], gradients[name] = nn.Parameter(parameter.detach().clone()), parameter.grad
                room -= parameter.numel()

    def updated(optimizer: Optimizer) -> Optimizer:
        optimizer.backward(torch.stack([(copies[name] * gradients[name]).sum() for name in copies]).sum())
        optimizer.update(hparams.learning_rate, torch.zeros((), device=model.plan.device))
        return optimizer

    first, second = (Optimizer(copies, model, config, hparams) for _ in range(2))
    # On the local disk, because Drive's Trash would keep the file.
    with tempfile.TemporaryDirectory() as folder, torch.enable_grad():
        write_verified(path := Path(folder, "preflight.safetensors"), updated(first).state_dict(), {})
        second.load_state_dict(read_verified(path)[0])
        updated(second)


@contextmanager
def _explained(what: str, components: Mapping[str, nn.Module], plan: Plan) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        remedy = 'Try precision="fp32", base_weights="full", attention="sdpa" or compile=False. The run is unchanged.'
        first_line = str(error).strip().partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line}"
        raise Error(
            f"The preflight of {what} failed{_failing_layer(error, components)}.\n{cause}\n{plan}\n{remedy}"
        ) from error


def _failing_layer(error: Exception, components: Mapping[str, nn.Module]) -> str:
    """The innermost layer that was running, with its dtypes, read from the traceback."""
    names = {id(layer): name for name, layer in nn.ModuleDict(components).named_modules()}
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        layer = frame.f_locals.get("self")
        if isinstance(layer, nn.Module) and id(layer) in names:
            values = list(frame.f_locals.values())
            values += [item for value in values if type(value) is tuple for item in value]
            own = {id(parameter) for parameter in layer.parameters()}
            given = [value for value in values if isinstance(value, torch.Tensor) and id(value) not in own]
            weights = _dtypes(list(layer.parameters()))
            return f" in {names[id(layer)]}, which has {weights} weights and was working on {_dtypes(given)} tensors"
    return ""


def _dtypes(tensors: list) -> str:
    return " and ".join(sorted({dtype_name(tensor.dtype) for tensor in tensors if tensor.is_floating_point()})) or "no"
