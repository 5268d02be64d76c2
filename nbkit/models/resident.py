"""At most one trainer's base model is in memory, however many trainers a kernel has built."""

import ctypes
import gc
import sys
import weakref
from collections.abc import Callable

import torch


class Resident:
    """A model that loads on first use, and again after another has taken its place."""

    def __init__(self, load: Callable[[], torch.nn.ModuleDict]) -> None:
        self._load = load
        self._model: torch.nn.ModuleDict | None = None

    @property
    def is_loaded(self) -> bool:
        return self._model is not None

    def get(self) -> torch.nn.ModuleDict:
        if self._model is None:
            release_residents()
            self._model = self._load()
            _loaded.add(self)
        return self._model

    def release(self) -> None:
        model, self._model = self._model, None
        # A notebook's last traceback may still refer to the model, so take the frozen weights out of it.
        for tensor in (*model.parameters(), *model.buffers()) if model else ():
            if not tensor.requires_grad:
                tensor.data = tensor.new_empty(0)


_loaded: weakref.WeakSet[Resident] = weakref.WeakSet()


def release_residents() -> None:
    while _loaded:
        _loaded.pop().release()
        free_memory()


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    return_freed_memory()


def return_freed_memory(*_: object) -> None:
    """glibc keeps what was freed, which after a large model's pass is gigabytes that Colab does not have."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
