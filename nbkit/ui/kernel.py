"""The notebook kernel that this process is, if it is one."""

import os
import sys
from typing import Any


def notebook_shell() -> Any:
    """IPython's shell, or None in a script or a terminal."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def is_interactive() -> bool:
    """Whether this is a notebook, or a command that one has started in Colab or Kaggle."""
    return notebook_shell() is not None or not {"COLAB_RELEASE_TAG", "KAGGLE_KERNEL_RUN_TYPE"}.isdisjoint(os.environ)


def running_cell() -> str | None:
    """Names one execution of one cell."""
    shell = notebook_shell()
    return shell.parent_header.get("header", {}).get("msg_id") if shell else None
