"""Where the code runs: Colab, Kaggle, another notebook or a terminal, and on what hardware.

Importing this does not import torch.
"""

import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from nbkit.errors import Error

GIB = 2**30
# The share of the memory that a plan leaves for CUDA itself, for workspaces and for gaps between tensors.
MARGIN = 0.14
# Kaggle ends a job after twelve hours, and may not keep its output then. The rest is for a gallery and exports.
KAGGLE_JOB_SECONDS = 11.5 * 3600
# The variable in which a notebook tells the processes that it starts what its button is called.
STOP_BUTTON = "NBKIT_STOP_BUTTON"


@dataclass(frozen=True)
class Machine:
    name: str
    is_gpu: bool
    # Where the tensors live, which without a GPU is the host's memory.
    memory: float
    host_memory: float
    has_bf16: bool = False
    gpus: int = 1

    @property
    def emulates_bf16(self) -> bool:
        """Such a GPU is slow in bf16, and has no attention kernel for it."""
        return self.is_gpu and not self.has_bf16

    @property
    def room(self) -> float:
        """The bytes that a memory plan may use."""
        return self.memory * (1 - MARGIN)

    @property
    def room_for_speed(self) -> float:
        """The bytes a plan may use for speed alone. Running out on the host kills the process, so more stays free."""
        return self.room if self.is_gpu else self.memory / 3


# A GPU's memory is as torch reports it. The H100's host is assumed to be no smaller than the A100's.
NAMED = {
    "T4": Machine("a T4", True, 14.56 * GIB, 12.7 * GIB),
    # Kaggle's.
    "T4X2": Machine("each of two T4s", True, 14.56 * GIB, 29 * GIB, gpus=2),
    "L4": Machine("an L4", True, 22.0 * GIB, 53 * GIB, has_bf16=True),
    "A100": Machine("an A100", True, 39.5 * GIB, 83 * GIB, has_bf16=True),
    "H100": Machine("an H100", True, 79.18 * GIB, 83 * GIB, has_bf16=True),
    "G4": Machine("a G4", True, 94.97 * GIB, 177 * GIB, has_bf16=True),
}


def this_machine() -> Machine:
    import torch

    host = psutil.virtual_memory().total
    if not torch.cuda.is_available():
        return Machine("the CPU", False, host, host)
    memory = torch.cuda.get_device_properties(torch.device("cuda")).total_memory
    # is_bf16_supported() is also true where bf16 is only emulated, as on a T4.
    return Machine(torch.cuda.get_device_name(), True, memory, host, torch.cuda.get_device_capability() >= (8, 0))


def gpu_count() -> int:
    import torch

    return max(1, torch.cuda.device_count())


def machine_folder(name: str) -> Path:
    """A folder on this machine's own disk, which is lost with the runtime."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nbkit", name)


def require_supported_gpu() -> None:
    """Newer builds of torch have dropped old GPUs, such as Kaggle's P100, and say so only at the first kernel."""
    import torch

    # Every build has kernels for a T4, whose capability is 7.5.
    if not torch.cuda.is_available() or (capability := torch.cuda.get_device_capability()) >= (7, 5):
        return
    built_for = (divmod(int(number), 10) for number in re.findall(r"_(\d+)", " ".join(torch.cuda.get_arch_list())))
    if not any(each <= capability for each in built_for):
        remedy = "Install a build of torch that has, or set CUDA_VISIBLE_DEVICES to nothing to use the CPU."
        raise Error(
            f"This GPU, a {torch.cuda.get_device_name()}, is too old for torch {torch.__version__}, which has no "
            f"kernels for it. {how_to_get_a_gpu() if is_kaggle() or is_colab() else remedy}"
        )


def gpu_without_bf16() -> str | None:
    """The name of this machine's GPU, if it lacks bf16. Without an NVIDIA driver, torch is not imported to ask."""
    if "torch" not in sys.modules and not seems_to_have_a_gpu():
        return None
    machine = this_machine()
    return machine.name if machine.emulates_bf16 else None


def seems_to_have_a_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None


def is_kaggle() -> bool:
    return "KAGGLE_KERNEL_RUN_TYPE" in os.environ


def is_kaggle_job() -> bool:
    """Whether this is a *Save Version*, which runs with nobody to press a button."""
    return os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch"


def end_of_job() -> float | None:
    """When training must have stopped, in seconds since 1970, if the service has a known limit."""
    return psutil.Process().create_time() + KAGGLE_JOB_SECONDS if is_kaggle_job() else None


def is_colab() -> bool:
    """Kaggle has Colab's module and variables too, but no Drive."""
    with suppress(ImportError):
        has_module = "google.colab" in sys.modules or find_spec("google.colab") is not None
        return has_module and not is_kaggle()
    return False


def notebook_shell() -> Any:
    """IPython's shell, or None in a script or a terminal."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def is_interactive() -> bool:
    """Whether this is a notebook, or a command that one has started in Colab or Kaggle."""
    return notebook_shell() is not None or not {"COLAB_RELEASE_TAG", "KAGGLE_KERNEL_RUN_TYPE"}.isdisjoint(os.environ)


def read_secret(name: str) -> str | None:
    """Asks Colab or Kaggle anew. None if it is absent or not granted, or if no browser is open to answer."""
    with suppress(Exception):  # Each has its own exceptions.
        if is_kaggle():
            return import_module("kaggle_secrets").UserSecretsClient().get_secret(name).strip() or None
        if is_colab():
            return import_module("google.colab.userdata").get(name).strip() or None
    return None


def how_to_give_a_token(name: str = "HF_TOKEN") -> str:
    """Instructions for this platform, worded as the end of a sentence."""
    if is_kaggle():
        return f"put your token in a secret named {name} (Add-ons > Secrets), tick it, and press Run all"
    if is_colab():
        return (
            f"put your token in a secret named {name} (the key in the left bar), turn on its Notebook access, "
            "and press Run all"
        )
    if name != "HF_TOKEN":
        return f"put your token in the variable {name}"
    if os.environ.get("HF_TOKEN"):
        return "put your token in the variable HF_TOKEN, which outranks `hf auth login`"
    return "run `hf auth login`, or put your token in the variable HF_TOKEN"


def how_to_stop() -> str:
    """The end of a sentence that begins with "Press", naming the button as this front end does."""
    if notebook_shell() is None:
        return os.environ.get(STOP_BUTTON, "Ctrl+C")
    if is_kaggle():
        return "Cancel Run"
    return "the cell's Stop button" if is_colab() else "Interrupt the kernel (■)"


def how_to_get_a_gpu() -> str:
    if is_kaggle():
        return "Choose Settings > Accelerator > GPU T4, and press Run all."
    menu = "Runtime > Change runtime type > T4 GPU, and press Run all."
    return f"Choose {menu}" if is_colab() else f"Colab lends one for free: open this there, choose {menu}"


def how_to_install(package: str) -> str:
    """The command. In a notebook it holds every other version, since a library that changes under a kernel breaks."""
    if notebook_shell() is None:
        return f"pip install {package}"
    with tempfile.NamedTemporaryFile("w", prefix="installed-", suffix=".txt", delete=False) as file:
        for name in {each.name for each in metadata.distributions() if each.name}:
            # pip refuses a whole file for one version that Debian made up.
            if re.fullmatch(r"\d+(\.\d+)*((a|b|rc)\d+)?(\.(post|dev)\d+)*(\+[\w.]+)?", held := metadata.version(name)):
                print(f"{name}=={held}", file=file)
    return f'%pip install {package} -c "{file.name}"'


def too_old(library: str, needed_by: str) -> Error:
    """For a model that the installed release of a library does not have."""
    if is_kaggle():
        remedy = "Choose another model, or open this notebook in Colab, which has a newer release."
    else:
        remedy = f"Choose another model, or upgrade {library} before it is imported."
    return Error(f"{needed_by} needs a newer {library} than {metadata.version(library)}, which is here. {remedy}")
