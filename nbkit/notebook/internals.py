"""All that nbkit uses of ipykernel and ipywidgets beyond their documented interfaces. It imports neither."""

import re
from collections.abc import Callable
from typing import Any

from nbkit.runtime import notebook_shell

# ipywidgets' script gives a view this CSS class when its kernel has gone.
DISCONNECTED = "jupyter-widgets-disconnected"


def running_cell() -> str | None:
    """Names one execution of one cell."""
    shell = notebook_shell()
    return shell.parent_header.get("header", {}).get("msg_id") if shell else None


def kernel_id() -> str | None:
    """Jupyter's server names a kernel's connection file after it."""
    file = notebook_shell().config.IPKernelApp.get("connection_file", "")
    return found[1] if (found := re.search(r"kernel-([\w-]+)\.json$", str(file))) else None


def when_comm_opens(target: str, action: Callable[[dict[str, Any]], None]) -> None:
    """`action` is given the data with which the page opens a comm of this name. The comm is closed at once."""

    def opened(comm: Any, message: dict[str, Any]) -> None:
        comm.close()
        action(message["content"]["data"])

    notebook_shell().kernel.comm_manager.register_target(target, opened)
