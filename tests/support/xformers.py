"""xformers as far as a CPU can run it: its real checks of the inputs, and then plain arithmetic for its kernel."""

import pytest
import torch


def lend_a_kernel(monkeypatch):
    """Returns the list to which each call adds its queries' dtype."""
    ops = pytest.importorskip("xformers.ops")
    real, dtypes = ops.memory_efficient_attention, []

    def attention(query, key, value, *args, **kwargs):
        with pytest.raises(NotImplementedError, match="No operator found"):
            real(query, key, value, *args, **kwargs)
        dtypes.append(query.dtype)
        heads_first = (tensor.transpose(1, -2) for tensor in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, -2)

    monkeypatch.setattr(ops, "memory_efficient_attention", attention)
    return dtypes
