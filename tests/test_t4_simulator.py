"""The simulated T4 refuses what a GPU refuses."""

from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from tests.support.t4 import simulated_t4

MISTAKES = {
    "adding": lambda on_gpu, on_host: on_gpu + on_host,
    "a matmul": lambda on_gpu, on_host: functional.linear(on_gpu, on_host),
    "a forgotten device": lambda on_gpu, _: on_gpu * torch.arange(2),
    "stacking numbers": lambda on_gpu, on_host: torch.stack([on_gpu.sum(), on_host.sum()]),
    "a total on the host": lambda on_gpu, _: torch.zeros(()).add_(on_gpu.sum()),
    "indices on the GPU": lambda on_gpu, on_host: on_host[on_gpu[0].long()],
    "the host's generator": lambda on_gpu, _: on_gpu.bernoulli_(0.5, generator=torch.Generator()),
    "numpy": lambda on_gpu, _: on_gpu.numpy(),
    "pinning": lambda on_gpu, _: on_gpu.pin_memory(),
}
OPERATORS = {
    "linear": lambda x: functional.linear(x, torch.ones(8, 8, device="cuda")),
    "attention": lambda x: functional.scaled_dot_product_attention(x.float(), x, x),
    "layer_norm": lambda x: functional.layer_norm(x, (8,)),
    "group_norm": lambda x: functional.group_norm(x, 2),
    "nearest": lambda x: functional.interpolate(x, scale_factor=2.0),
    "softmax": lambda x: x.softmax(-1),
    "cat": lambda x: torch.cat([x, x.float()]),
    "power": lambda x: 2**x,
    **{name: getattr(functional, name) for name in ("silu", "gelu", "softplus")},
    **{name: getattr(torch, name) for name in ("sum", "mean", "square", "exp", "log", "rsqrt", "sqrt", "norm")},
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mixing_devices_raises(mistake):
    with simulated_t4(), pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda"):
        MISTAKES[mistake](torch.ones(2, 2, device="cuda"), torch.ones(2, 2))


def test_devices_follow_moves_and_gradients():
    with simulated_t4():
        layer = torch.nn.Linear(2, 2).to("cuda")
        output = layer(torch.ones(3, 2).cuda())[torch.tensor([0, 2])] * torch.tensor(2.0)
        output.sum().backward()
        assert [tensor.device.type for tensor in (output, layer.bias.grad, output.cpu())] == ["cuda", "cuda", "cpu"]
        assert layer.bias.grad.tolist() == [4, 4]


def test_autocast_gives_the_dtypes_that_torch_gives_on_cuda():
    def dtypes(device_type="cuda"):
        x = torch.ones(1, 2, 8, 8, device="cuda", dtype=torch.float16)
        with torch.autocast(device_type, torch.float16):
            return {name: operator(x).dtype for name, operator in OPERATORS.items()}

    with FakeTensorMode(), mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False):
        expected = dtypes()
    with simulated_t4():
        assert dtypes() == expected
        with pytest.raises(RuntimeError, match="dtype"):
            dtypes("cpu")


def test_memory_is_counted_freed_and_limited():
    with simulated_t4() as gpu:
        assert torch.cuda.get_device_properties().total_memory / 2**30 == pytest.approx(14.56)
        gpu.limit = 10_000
        held = torch.ones(1024, device="cuda")
        assert (held + 1)[:2].sum().item() == 4
        assert torch.cuda.memory_allocated() == 4096 and torch.cuda.max_memory_allocated() > 8192
        with pytest.raises(torch.OutOfMemoryError):
            torch.cat([held, held])
