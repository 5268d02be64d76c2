"""Compiling small functions of tensors, and keeping each only if it is right and faster on this device.

A function is compiled when it is first called with tensors of a new width or dtype. The batch and the tokens are
symbolic, so every bucket uses the same kernels. It is compiled and tried on made-up tensors of one size, so the
kernels, and with them a run's bits, do not depend on the bucket that a start meets first.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import torch

from nbkit.errors import some_of
from nbkit.numerics.autocast import autocast_kind
from nbkit.numerics.scales import FP16, Scaled
from nbkit.seeds import digest
from nbkit.workarounds import compile_alone, mark_dynamic, tree_leaves, tree_map_only

T = TypeVar("T")

# Narrower tensors are those of toy models, whose steps wait for the host.
NARROWEST = 256
TRIAL_SIZES = (2, 1024)
TIMED_CALLS = 5
# Both compute in fp32, and differ only where the result rounds the other way.
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Trial:
    name: str
    # None if it has a fault.
    compiled: Callable[..., Any] | None
    fault: str = ""
    eager_seconds: float = 0.0
    compiled_seconds: float = 0.0


trials: dict[str, Trial] = {}
# By the same keys. Timing could decide otherwise at the next start, and change a run's bits, so checkpoints have these.
is_faster: dict[str, bool] = {}


def fused(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, compiled if that is better. Tensors of three dimensions start with the batch and tokens."""
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    # The compiler tells all of these states apart.
    with torch.no_grad(), torch.autocast(autocast_kind(tensors[0].device), FP16, enabled=False, cache_enabled=False):
        if tensors[0].is_meta or tensors[0].shape[-1] < NARROWEST:
            return function(*args)
        if (key := _key(function, _signature(args))) not in trials:
            trial = trials[key] = try_compiling(function, args)
            is_faster.setdefault(key, trial.compiled_seconds <= trial.eager_seconds)
        if not (compiled := is_faster[key] and trials[key].compiled):
            return function(*args)
        # A second compilation would not have been tried.
        with torch.compiler.set_stance("eager_on_recompile"):
            return compiled(*tree_map_only(torch.Tensor, _plain, args))


def try_compiling(function: Callable[..., Any], args: tuple) -> Trial:
    name, probe = name_of(function, args), made_up(args)
    expected, eager_seconds = _timed(function, probe)
    try:
        found, seconds = _timed(compiled := compile_alone(function), probe)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Whatever a compiler raises, the eager function still works.
        cause = getattr(error, "inner_exception", error)
        return Trial(name, None, f"fails ({type(cause).__name__})")
    errors = [(ours - exact).norm() / exact.norm() for ours, exact in zip(_dense(found), _dense(expected), strict=True)]
    if not all(error <= TOLERANCE for error in errors):
        return Trial(name, None, "gives wrong results")
    return Trial(name, compiled, "", eager_seconds, seconds)


def gain() -> str:
    """What compiling has won so far, in words."""
    if not (kept := [trial for key, trial in trials.items() if trial.compiled and is_faster[key]]):
        return "No pass is compiled."
    ratio = sum(trial.eager_seconds for trial in kept) / sum(trial.compiled_seconds for trial in kept)
    return f"{len(kept)} of {len(trials)} passes are compiled, and {ratio:.1f} times as fast for it."


def faults(skipped: int = 0) -> Iterator[str]:
    """A sentence for each kind of fault, in the trials after so many."""
    tried = [*trials.values()][skipped:]
    for fault in dict.fromkeys(trial.fault for trial in tried if trial.fault):
        names = dict.fromkeys(trial.name for trial in tried if trial.fault == fault)
        yield f"Steps are slower than they could be, because torch.compile {fault} for {some_of(names, most=2)}."


def name_of(function: Callable[..., Any], args: tuple) -> str:
    return " ".join(each.__name__.strip("_") for each in (args[0], function) if callable(each))


def made_up(args: tuple) -> tuple:
    """Arguments like these, of the size that is tried."""
    return tree_map_only(torch.Tensor, partial(_made_up, torch.Generator().manual_seed(0)), args)


@cache
def _key(function: Callable[..., Any], signature: tuple) -> str:
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return digest(card, function.__name__, repr(signature))[:12]


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.is_cuda, *_trial_shape(value)
    if callable(value):
        return value.__name__
    return tuple(map(_signature, value)) if isinstance(value, tuple | list) else value


def _trial_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """A size of 1 broadcasts, and so is never symbolic."""
    sizes = zip(tensor.shape, TRIAL_SIZES, strict=False) if tensor.ndim == 3 else ()
    leading = [1 if size == 1 else trial for size, trial in sizes]
    return *leading, *tensor.shape[len(leading) :]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The compiler would tell a view, or other strides, from what it compiled for."""
    return tensor.contiguous().view(-1).view(tensor.shape).detach()


def _made_up(generator: torch.Generator, like: torch.Tensor) -> torch.Tensor:
    """No number is near zero, so that each can be a scale. The bytes are the codes of fp8 that are finite."""
    shape = _trial_shape(like)
    signs = torch.randint(2, shape, generator=generator, dtype=torch.uint8)
    if like.dtype == torch.uint8:
        values = torch.randint(124, shape, generator=generator, dtype=torch.uint8) + 128 * signs
    else:
        values = (torch.rand(shape, generator=generator) + 0.5) * (1 - 2.0 * signs)
    tensor = values.to(like.device, like.dtype)
    if like.ndim == 3:
        mark_dynamic(tensor, [dim for dim in (0, 1) if shape[dim] > 1])
    return tensor


def _timed(function: Callable[..., T], args: tuple) -> tuple[T, float]:
    """The result, and the seconds of the fastest call."""
    result, seconds = function(*args), []
    for _ in range(TIMED_CALLS):
        _wait()
        started = time.perf_counter()
        function(*args)
        _wait()
        seconds.append(time.perf_counter() - started)
    return result, min(seconds)


def _wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _dense(result: Any) -> list[torch.Tensor]:
    parts = result if isinstance(result, list) else [result]
    return [(part.dense() if isinstance(part, Scaled) else part).float() for part in parts]
