"""Every use of a library's private part, and every patch of a library.

When a new release of a library breaks nbkit, look here first: tests/test_workarounds.py has a check for each name in
this file. Importing it applies the patches at its end, so import it before any of diffusers' models.
"""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial, update_wrapper
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from diffusers.utils import import_utils
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now, `owner.name(...)` calls `wrapper(stock_method, ...)`. Other objects of its class are not affected.

    nbkit replaces a library's method in no other way. A module's hooks come first where they can do the job, but they
    cannot run its `forward` within a context, several times or not at all. Putting the module inside another would
    change its class and its parameters' names, which libraries and files rely on.
    """
    stock = getattr(owner, name)
    setattr(owner, name, update_wrapper(partial(wrapper, stock), stock))


# torch and bitsandbytes


class _Foreach:
    """`foreach.mul(tensors, 2)` takes a few kernel launches for the whole list, as does each such operator."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return getattr(torch, f"_foreach_{name}")


foreach = _Foreach()


def compile_alone(function: Any) -> Callable[..., Any]:
    """As a copy, because torch keeps at most eight compilations of the same code.

    It starts no other process, for which Colab has no memory, and times nothing, which could change a result's bits.
    """
    from torch._inductor import list_options

    copy = FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    wanted = {"compile_threads": 1, "deterministic": True, "triton.autotune_pointwise": False}
    # Otherwise a row that is needed before and after its norm is written in fp32, and not computed twice.
    wanted |= {"realize_reads_threshold": 64, "realize_acc_reads_threshold": 64, "realize_opcount_threshold": 500}
    options: dict[str, Any] = {name: value for name, value in wanted.items() if name in list_options()}
    # The caller tells other arguments apart. Some of torch's own guards fail after any later import of a model.
    options["guard_filter_fn"] = lambda guards: [each.guard_type in ("TENSOR_MATCH", "SHAPE_ENV") for each in guards]
    return torch.compile(copy, fullgraph=True, dynamic=False, options=options)


def mark_dynamic(tensor: torch.Tensor, dims: Sequence[int]) -> None:
    """What is compiled for this tensor then serves any size along these."""
    for dim in dims:
        torch._dynamo.mark_dynamic(tensor, dim)


def allocates(operator: Any) -> bool:
    """False for an ATen operator that returns a view, or works in place."""
    is_alias = any(result.alias_info for result in operator._schema.returns)
    return not (is_alias or operator is torch.ops.aten._unsafe_view.default)


def unfused_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """The fallback of `scaled_dot_product_attention`, which keeps each attention matrix, in fp32."""
    return torch.ops.aten._scaled_dot_product_attention_math(query, key, value)[0]


def without_waiting(adamw_8_bit: Any) -> Any:
    """bitsandbytes' class, which waits for the device after each tensor. Only its paged optimizers need that."""

    class AdamW8bit(adamw_8_bit):
        @torch.no_grad()
        def step(self) -> None:
            for number, group in enumerate(self.param_groups):
                for place, parameter in enumerate(group["params"]):
                    if parameter.grad is not None:
                        if not self.state[parameter]:
                            self.init_state(group, parameter, number, place)
                        self.update_step(group, parameter, number, place)

    return AdamW8bit


# diffusers and transformers


def call_block(denoiser: Any, block: nn.Module, *args: Any) -> Any:
    """As a denoiser's own `forward` does, through any function for activation checkpointing."""
    is_checkpointed = torch.is_grad_enabled() and denoiser.gradient_checkpointing
    return denoiser._gradient_checkpointing_func(block, *args) if is_checkpointed else block(*args)


def borrow_classes(newer: Path, classes: Mapping[str, str]) -> None:
    """Gives diffusers these classes, from the modules of a newer release that it lacks. It replaces nothing.

    Each has its module, or "module:Class" for a class of the installed release that can stand for it.
    """
    for name, place in classes.items():
        path, _, stand_in = place.partition(":")
        package: Any = import_module(f"diffusers.{(parent := path.rpartition('.')[0])}")
        package.__path__ = [package.__path__[0], str(newer / parent.replace(".", "/"))]
        found = getattr(import_module(f"diffusers.{path}"), stand_in or name)
        for owner in ("diffusers", f"diffusers.{path.partition('.')[0]}"):
            setattr(import_module(owner), name, found)


def modules_kept_in_fp32(model: nn.Module) -> set[str]:
    """The names of the modules that a model's class lists as overflowing in fp16."""
    return set(getattr(model, "_keep_in_fp32_modules", None) or ())


def use_default_attention(config: Any) -> None:
    """A transformers config may name an attention kernel on the Hub, which building the model would fetch."""
    config._attn_implementation = None


def use_xformers(denoiser: nn.Module) -> None:
    """diffusers has two kinds of attention layer, and its switches for whole models each know only one."""
    from diffusers.models.attention_dispatch import AttentionBackendName
    from diffusers.models.attention_processor import AttnProcessor2_0, XFormersAttnProcessor

    layer: Any
    for layer in denoiser.modules():
        if isinstance(processor := getattr(layer, "processor", None), AttnProcessor2_0):
            layer.set_processor(XFormersAttnProcessor())
        elif processor:
            processor._attention_backend = AttentionBackendName.XFORMERS


class _One:
    def __rtruediv__(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor


def skip_division_by_one(layer: nn.Module) -> None:
    """diffusers divides the output of every attention and residual block by 1, which costs a kernel each way."""
    for divisor in ("rescale_output_factor", "output_scale_factor"):
        if getattr(layer, divisor, None) == 1:
            setattr(layer, divisor, _One())


def pool_at_end_token(encoder: Any, tokenizer: Any) -> None:
    """As ComfyUI does. Under the published configs, CLIP pools at the highest id, which would be a new token's."""
    getattr(encoder, "text_model", encoder).eos_token_id = tokenizer.eos_token_id


def mark_as_adapted(pipeline: Any, components: Iterable[str]) -> None:
    """`set_adapters` and `unload_lora_weights` reach only the components that the pipeline's class lists."""
    pipeline._lora_loadable_modules = [*dict.fromkeys([*getattr(pipeline, "_lora_loadable_modules", ()), *components])]


def gguf_dequantizer(format: Any) -> Callable[..., torch.Tensor]:
    """It takes the blocks' bytes, a block's count of numbers and of bytes, and a dtype. gguf's own needs NumPy."""
    from diffusers.quantizers.gguf.utils import dequantize_functions

    return dequantize_functions[format]


# peft


def fill_peft_layer(layer: Any, adapter: str, parts: Mapping[str, torch.Tensor], rank: int, alpha: float) -> None:
    """Replace one adapter's tensors in a layer of peft's. Its own loader takes only the shapes that it chose."""
    is_lora = hasattr(layer, "lora_alpha")
    layer.r[adapter], (layer.lora_alpha if is_lora else layer.alpha)[adapter] = rank, alpha
    holders = {name: holder for name in layer.adapter_layer_names if adapter in (holder := getattr(layer, name))}
    if not is_lora:
        like = next(iter(holders.values()))[adapter]
        for holder in holders.values():
            del holder[adapter]
        for part, tensor in parts.items():
            getattr(layer, part)[adapter] = nn.Parameter(tensor.to(like).contiguous())
        return
    for part, tensor in parts.items():
        module = holders[part.removesuffix(".weight")][adapter]
        module.weight = nn.Parameter(tensor.to(module.weight).contiguous())
    if "lora_magnitude_vector.weight" not in parts:
        # A plain layer within a DoRA.
        layer.use_dora[adapter] = False
        layer.lora_variant.pop(adapter, None)


def ignore_outdated_torchao() -> None:
    """peft 0.20 refuses to add any adapter beside Colab's torchao 0.10."""
    check = import_module("peft.import_utils").is_torchao_available
    try:
        check()
    except ImportError:
        for name, module in list(sys.modules.items()):
            if name.startswith("peft.") and vars(module).get("is_torchao_available") is check:
                vars(module)["is_torchao_available"] = lambda: False


# On import


def _quiet_needless_warnings() -> None:
    # These warn on import of kernels that nbkit does without. One advises trusting remote code.
    for name in ("xformers", "bitsandbytes.backends.cpu.ops"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # Some VAEs' configs have an entry that newer diffusers does not take, and warns of each time that one is built.
    logging.getLogger("diffusers.configuration_utils").addFilter(lambda log: "{'force_upcast'" not in log.getMessage())


def _import_bitsandbytes_without_hub_kernels() -> None:
    """On a CPU with AVX-512 bf16, its import fetches code from the Hub if it can import `kernels`."""
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        with suppress(ImportError):
            import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def _hide_broken_packages_from_diffusers() -> None:
    # Its models import any xformers that is installed, even one built for another torch.
    if import_utils.is_xformers_available():
        try:
            import_module("xformers.ops")
        except Exception:
            import_utils._xformers_available = False
    # It quantizes only with torchao 0.15 or later. Beside Colab's 0.10, its 0.41.0 can import no model.
    if import_utils.is_torchao_version("<", "0.15"):
        import_utils._torchao_available = False


_quiet_needless_warnings()
_import_bitsandbytes_without_hub_kernels()
_hide_broken_packages_from_diffusers()
