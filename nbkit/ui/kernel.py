"""The notebook kernel that this process is, if it is one."""

import os
import sys
from collections.abc import Callable
from typing import Any

_after_each_cell: list[Callable[..., None]] = []


def notebook_shell() -> Any:
    """IPython's shell, or None in a script or a terminal."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def is_interactive() -> bool:
    """Whether this is a notebook, or a command that one has started in Colab or Kaggle."""
    return notebook_shell() is not None or not {"COLAB_RELEASE_TAG", "KAGGLE_KERNEL_RUN_TYPE"}.isdisjoint(os.environ)


def after_each_cell(action: Callable[[], None]) -> None:
    """In place of the action that was given before."""
    if shell := notebook_shell():
        while _after_each_cell:
            shell.events.unregister("post_run_cell", _after_each_cell.pop())
        _after_each_cell.append(lambda result=None: action())
        shell.events.register("post_run_cell", _after_each_cell[0])


def running_cell() -> str | None:
    """Names one execution of one cell."""
    shell = notebook_shell()
    return shell.parent_header.get("header", {}).get("msg_id") if shell else None
