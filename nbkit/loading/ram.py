"""Giving memory back once a model has been dropped, and recognising that it has run out."""

import ctypes
import gc
import re
import sys

import torch


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    return_freed_memory()


def return_freed_memory(*_: object) -> None:
    """glibc keeps what was freed, which after a large model's forward pass is gigabytes that Colab does not have."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    """cuBLAS, cuDNN and the CPU's allocator raise a plain RuntimeError."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    pattern = r"out of memory|ALLOC_FAILED|can't allocate memory"
    return isinstance(error, RuntimeError) and bool(re.search(pattern, str(error)))
