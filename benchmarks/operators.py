"""Count what an SD 1.5 LoRA step asks of a GPU, beside the bare loop: in fp16, under CUDA's autocast rules.

The optimizer's own step is left out, because PyTorch runs it in another way on a CPU. Only the bytes depend on the
resolution.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import nbkit
from benchmarks.bare_loop import BareLoop
from tests.support.autocast import cuda_autocast_rules

# Each of these would wait for a GPU.
READS = ("item", "tolist", "__bool__", "__float__", "__int__", "__index__", "numpy")


def count(step: Callable[[], object]) -> Counter[str]:
    counts, paused = Counter[str](), []

    class Launches(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
            output = func(*args, **kwargs or {})
            if not (paused or func.is_view or func is torch.ops.aten._unsafe_view.default):
                counts["Operators"] += 1
                if func is torch.ops.aten._to_copy.default:
                    counts.update({"Casts": 1, "Bytes cast": output.nbytes})
            return output

    class Waits(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
            counts["Waits"] += not paused and getattr(func, "__name__", "") in READS
            return func(*args, **kwargs or {})

    # The first steps find the loss scale.
    for _ in range(3):
        step()
    with (
        register_optimizer_step_pre_hook(lambda *_: paused.append(True)),
        register_optimizer_step_post_hook(lambda *_: paused.clear()),
        Launches(),
        Waits(),
    ):
        step()
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("photos")
    parser.add_argument("--resolution", type=int, default=64)
    arguments = parser.parse_args()
    model, photos, resolution = arguments.model, arguments.photos, arguments.resolution
    with cuda_autocast_rules(), tempfile.TemporaryDirectory() as output:
        settings = {"prompt": "sks", "crop": "center", "precision": "fp16", "resolution": resolution}
        own = count(nbkit.Trainer(nbkit.Config(model=model, data=photos, output=output, **settings)).step)
        bare = count(BareLoop(model, photos, resolution, "fp16"))
    for name in ("Operators", "Casts", "Bytes cast", "Waits"):
        print(f"{name}: nbkit {own[name]:,}, the bare loop {bare[name]:,}")


if __name__ == "__main__":
    main()
