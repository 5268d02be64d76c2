"""Trading time for memory block by block, and the other way round: recomputing, and compiling."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


def recompute(denoiser: Any, is_recomputed: Callable[[str], bool]) -> None:
    """`is_recomputed` is asked in every pass, by the block's name, so the choice can change."""
    names = {id(module): name for name, module in denoiser.named_modules()}

    def run(block: torch.nn.Module, *args: Any) -> Any:
        if not is_recomputed(names[id(block)]):
            return block(*args)
        # No block draws from a global generator, and saving a GPU's would wait for it.
        return checkpoint(block.__call__, *args, use_reentrant=False, preserve_rng_state=False)

    denoiser.enable_gradient_checkpointing(run)


def compile_repeated_blocks(denoiser: Any) -> None:
    """For training only: a sample is what the stock layers draw, and costs no compilation."""
    for block in denoiser.modules():
        if type(block).__name__ in denoiser._repeated_blocks:
            block.forward = _compiled_in_training(block.forward)


def _compiled_in_training(forward: Callable[..., Any]) -> Callable[..., Any]:
    # With dynamic shapes, one compilation serves every bucket.
    compiled = torch.compile(forward, dynamic=True)

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # A UNet hands its blocks a transposed view, for which torch 2.13's CPU compiler gives wrong gradients.
        return compiled(*(item.contiguous() if isinstance(item, torch.Tensor) else item for item in args), **kwargs)

    return run
