"""xformers' attention, for those who ask for it and have one that works."""

from typing import Any

import torch
from diffusers.models.attention_processor import Attention, XFormersAttnProcessor

from nbkit.models.precision import Plan


def xformers_fault(plan: Plan) -> str | None:
    """Why xformers cannot train under this plan, found by one small call. None if it can."""
    try:
        from xformers.ops import memory_efficient_attention

        with torch.enable_grad():
            probe = torch.ones(1, 8, 1, 64, dtype=plan.compute, device=plan.device, requires_grad=True)
            memory_efficient_attention(probe, probe, probe).sum().backward()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "xformers":
            return "is not installed"
        return f"does not work on {plan.hardware} ({type(error).__name__})"
    return None


def use_xformers(denoiser: Any) -> None:
    # diffusers has two kinds of attention layer, and its switches for whole models each know only one.
    for layer in denoiser.modules():
        if isinstance(layer, Attention):
            layer.set_processor(XFormersAttnProcessor())
        elif hasattr(layer, "processor"):
            layer.set_attention_backend("xformers")
