"""The hardware that a plan is made for: this machine, or one of Colab's."""

from dataclasses import dataclass

import psutil
import torch

GIB = 2**30
# What CUDA itself takes, and the share of the rest that is left for workspaces and for gaps between tensors.
CONTEXT_BYTES, MARGIN = 0.75 * GIB, 0.1


@dataclass(frozen=True)
class Machine:
    name: str
    is_gpu: bool
    # Where the tensors live, which without a GPU is the host's memory.
    memory: float
    host_memory: float
    has_bf16: bool = False

    @property
    def usable(self) -> float:
        return self.memory - min(CONTEXT_BYTES, self.memory / 4)

    @property
    def room(self) -> float:
        """What a plan's tensors may take."""
        return self.usable * (1 - MARGIN)

    @property
    def room_for_speed(self) -> float:
        """What they may take only to save time. A host that runs out kills the process, so it keeps more spare."""
        return self.room if self.is_gpu else self.memory / 3


NAMED = {
    "T4": Machine("a T4", True, 14.7 * GIB, 12.7 * GIB),
    "L4": Machine("an L4", True, 22.0 * GIB, 53 * GIB, has_bf16=True),
    "A100": Machine("an A100", True, 39.5 * GIB, 83 * GIB, has_bf16=True),
}


def this_machine() -> Machine:
    host = psutil.virtual_memory().total
    if not torch.cuda.is_available():
        return Machine("the CPU", False, host, host)
    memory = torch.cuda.get_device_properties(torch.device("cuda")).total_memory
    # is_bf16_supported() is also true where bf16 is only emulated, as on a T4.
    return Machine(torch.cuda.get_device_name(), True, memory, host, torch.cuda.get_device_capability() >= (8, 0))
