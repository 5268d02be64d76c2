"""A frozen text encoder that holds one block's weights at a time, and reads them once for a whole batch.

Within a block, each prompt runs alone. So it gets the same bits as from the whole encoder, whatever else is in the
batch, and only one prompt's activations are held.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from nbkit.errors import some_of
from nbkit.loading.components import explaining_load
from nbkit.loading.published import all_readers
from nbkit.loading.source import ModelSource
from nbkit.loading.weights import EmptyModel
from nbkit.numerics.precision import Plan
from nbkit.workarounds import tree_map, tree_map_only, wrap_method


class StreamedEncoder:
    def __init__(self, source: ModelSource, component: str, plan: Plan, block_lists: tuple[str, ...]) -> None:
        self._explaining = partial(explaining_load, source, component)
        self._empty = empty = EmptyModel(source, component, plan, block_lists)
        self.model = model = empty.model
        # How many prompts the batch has.
        self.prompts = 1
        stacks = [name for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
        stack = next((name for name in stacks if name in block_lists), stacks[0])
        layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
        streamed = {f"{name}.weight" for name in layers if name.startswith(f"{stack}.")}
        with self._explaining():
            self._readers = all_readers(source, component, plan, empty.shapes)
            for name in self._readers.keys() - streamed:
                empty.fill(name, self._readers[name]())
            if missing := empty.missing - self._readers.keys():
                raise ValueError(f"its file lacks {some_of(sorted(missing), most=3)}")
        self._release([*streamed])
        for number, block in enumerate(model.get_submodule(stack)):
            names = [name for name in self._readers if name in streamed and name.startswith(f"{stack}.{number}.")]
            wrap_method(block, "forward", partial(self._run, names))
        for layer in (model.get_submodule(name) for name in layers if f"{name}.weight" not in streamed):
            wrap_method(layer, "forward", partial(self._run, []))
        model.to(plan.device).eval().requires_grad_(False)

    def _run(
        self, names: list[str], forward: Callable[..., Any], states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        def share(number: int, tensor: torch.Tensor) -> torch.Tensor:
            is_batched = tensor.ndim > 1 and len(tensor) == len(states)
            return tensor.chunk(self.prompts)[number] if is_batched else tensor

        try:
            with self._explaining():
                for name in names:
                    self._empty.fill(name, self._readers[name]())
            outputs: list[Any] = []
            for number in range(self.prompts):
                own_args, own_kwargs = tree_map_only(torch.Tensor, partial(share, number), ((states, *args), kwargs))
                output = forward(*own_args, **own_kwargs)
                outputs.append(tree_map(_first_if_equal, outputs[0], output) if outputs else output)
            return tree_map(_joined, *outputs)
        finally:
            self._release(names)

    def _release(self, names: list[str]) -> None:
        for path in (name.removesuffix(".weight") for name in names):
            blank = nn.Linear(1, 1, bias=False, device="meta")
            blank.weight, blank.bias = nn.Parameter(torch.empty(0), False), self.model.get_submodule(path).bias
            self.model.set_submodule(path, blank)


def _first_if_equal(first: Any, other: Any) -> Any:
    """T5 hands its position bias from block to block: 67 MB, and the same for every prompt."""
    return first if isinstance(first, torch.Tensor) and first.ndim == 4 and torch.equal(first, other) else other


def _joined(first: Any, *others: Any) -> Any:
    return first if all(other is first for other in others) else torch.cat([first, *others])
