"""A step, a checkpoint and a sample in small, before the run starts, so that what cannot work fails at once.

The passes through the model are real. The update is made on copies of a few tensors, so the run's bits stay as they
are, and a full fine-tune needs no second copy of its weights.
"""

import tempfile
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from nbkit.data.sampler import Draw
from nbkit.errors import Error
from nbkit.models.precision import TRAINED, Plan, dtype_name
from nbkit.progress import advance, tracked
from nbkit.storage.tensor_files import read_verified, write_verified
from nbkit.training.drawing import Easel, NotFiniteError
from nbkit.training.events import Note, Report
from nbkit.training.fitting.fitter import is_out_of_memory
from nbkit.training.live_model import LiveModel
from nbkit.training.optimizer import Optimizer
from nbkit.training.watchdog import Watchdog

NUMBERS_COPIED = 2**20
# Two, so that a scheduler also uses its history.
SAMPLE_STEPS = 2
STEPS_LOOKED_AHEAD, SHAPES_CHECKED = 50, 6
_REHEARSING = "Rehearsing a step and a sample"


def rehearse(model: LiveModel, steps_done: int, watchdog: Watchdog, report: Report) -> None:
    setup = model.setup

    def draws() -> list[Draw]:
        return model.passes(setup.sampler.batches(steps_done))[0]

    @torch.enable_grad()
    def step() -> bool:
        components = dict(model.components())
        advance(_REHEARSING, 0, None)
        with _explained("a training step", components, setup.plan):
            (loss := model.loss(draws(), text_learns=True)).backward()
        with _explained("an update and its checkpoint", components, setup.plan):
            _update_copies(model)
        return bool(loss.isfinite())

    try:
        is_finite = model.with_room("training", step)
    finally:
        setup.weights.clear_gradients()
    if setup.fitter.compiles:
        model.with_room("training", lambda: _check_compiled(model, steps_done))
    # The first step would do the same, but the first gallery and the class images come before it.
    if not steps_done and not is_finite:
        model.with_room("training", lambda: watchdog.mend([draws()]))
    with _explained("a sample", components := dict(model.components()), setup.plan):
        easel = Easel(model)
        try:
            easel.draw(setup.sample_prompts[0], setup.config.seed, min(SAMPLE_STEPS, setup.recipe.sample_steps))
        except NotFiniteError as error:
            report(Note(f"WARNING: a trial sample failed, because {error}"))
        finally:
            components |= {"vae": easel.vae} if easel.vae else {}
    advance(_REHEARSING, 1, None)


@torch.enable_grad()
def _check_compiled(model: LiveModel, steps_done: int) -> None:
    """A compiler's mistake gives the right loss and wrong gradients, so nothing later would show it."""
    setup = model.setup
    coming = (model.passes(setup.sampler.batches(steps_done + ahead)) for ahead in range(STEPS_LOOKED_AHEAD))
    by_shape = {(draws[0].crop.size, len(draws)): draws for passes in coming for draws in passes}

    def sizes_of_gradients(draws: list[Draw]) -> torch.Tensor:
        # Scaled, because in fp16 the smallest would be rounding alone.
        loss = model.loss(draws, text_learns=False) * (1024 if setup.plan.can_overflow else 1)
        gradients = torch.autograd.grad(loss, [*setup.weights.parameters.values()], allow_unused=True)
        return torch.stack([gradient.norm() for gradient in gradients if gradient is not None])

    for draws in tracked("Compiling, and checking the result", list(by_shape.values())[:SHAPES_CHECKED]):
        with _explained("a compiled step", dict(model.components()), setup.plan):
            compiled = sizes_of_gradients(draws)
            with torch.compiler.set_stance("force_eager"):
                plain = sizes_of_gradients(draws)
        if (compiled - plain).norm() > (0.001 if setup.plan.compute == TRAINED else 0.05) * plain.norm():
            raise Error(
                "torch.compile gives wrong gradients for this model, here. Set compile to False. The run is unchanged."
            )


def _update_copies(model: LiveModel) -> None:
    setup = model.setup
    copies, gradients = {}, {}
    for part in setup.weights.parts:
        room = NUMBERS_COPIED
        for name, parameter in part.parameters.items():
            if parameter.grad is not None and parameter.numel() <= room:
                copies[name], gradients[name] = nn.Parameter(parameter.detach().clone()), parameter.grad
                room -= parameter.numel()

    def updated(optimizer: Optimizer) -> Optimizer:
        optimizer.backward(torch.stack([(copies[name] * gradients[name]).sum() for name in copies]).sum())
        optimizer.update(setup.recipe.learning_rate, torch.zeros((), device=setup.plan.device))
        return optimizer

    first, second = (Optimizer(copies, setup.config, setup.recipe, setup.plan) for _ in range(2))
    # On the local disk, because Drive's Trash would keep the file.
    with tempfile.TemporaryDirectory() as folder, torch.enable_grad():
        write_verified(path := Path(folder, "rehearsal.safetensors"), updated(first).state_dict(), {})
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
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise Error(f"Rehearsing {what} failed{_place(error, components)}.\n{cause}\n{plan}\n{remedy}") from error


def _place(error: Exception, components: Mapping[str, nn.Module]) -> str:
    """The innermost layer that was running, with its dtypes, read from the traceback."""
    names = {id(layer): name for name, layer in nn.ModuleDict(components).named_modules()}
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        layer = frame.f_locals.get("self")
        if isinstance(layer, nn.Module) and id(layer) in names:
            values = [
                item for value in frame.f_locals.values() for item in (value if type(value) is tuple else [value])
            ]
            own = {id(parameter) for parameter in layer.parameters()}
            given = [value for value in values if isinstance(value, torch.Tensor) and id(value) not in own]
            weights = _dtypes(list(layer.parameters()))
            return f" in {names[id(layer)]}, which has {weights} weights and was working on {_dtypes(given)} tensors"
    return ""


def _dtypes(tensors: list) -> str:
    return " and ".join(sorted({dtype_name(tensor.dtype) for tensor in tensors if tensor.is_floating_point()})) or "no"
