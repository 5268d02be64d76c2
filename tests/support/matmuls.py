"""Counting the arithmetic of matmuls, convolutions and attention."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten


def operations_of(func, args, output):
    """0 for any other operator. The operands' dtype is that of `args[1]`."""
    operator = aten.addmm if func.overloadpacket is aten.addmm_ else func.overloadpacket
    if operator is aten._scaled_dot_product_flash_attention_for_cpu:
        return 4 * args[0].numel() * args[1].shape[-2]
    if operator is aten._scaled_dot_product_flash_attention_for_cpu_backward:
        return 10 * args[1].numel() * args[2].shape[-2]
    return flop_registry[operator](*args, out_val=output) if operator in flop_registry else 0


class MatrixWork(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.by_dtype = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        if operations := operations_of(func, args, output):
            self.by_dtype[args[1].dtype] += operations
        return output

    @property
    def share_in_fp16(self):
        return self.by_dtype[torch.float16] / self.by_dtype.total()
