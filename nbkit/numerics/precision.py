"""The one owner of dtypes: hardware, components and settings in, a plan with reasons out."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from nbkit.errors import Error
from nbkit.runtime import Machine, this_machine

# Trained tensors, noise, targets and losses, whatever the plan.
TRAINED = torch.float32
# For values that may overflow in fp16, and the dtype that scaled products narrow them to.
WIDE, HALF = torch.float32, torch.float16

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
EXPORTED = {name: _DTYPES[name] for name in ("fp32", "fp16")}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# Bytes for each weight. NF4 keeps an fp32 scale for every 64.
QUANTIZED_BYTES = {"fp8": 1.0, "nf4": 0.5 + 4 / 64}


@dataclass(frozen=True)
class Choice:
    storage: torch.dtype
    compute: torch.dtype
    reason: str
    # "fp8", "nf4" or "gguf" if the blocks' linear layers are stored so. They are dequantized for each use.
    quantization: str | None = None
    # Whether only its matrix products, and their weights, are in fp16. See `products.py`.
    is_scaled: bool = False
    # Matches the names of the linear layers that then stay in fp32, unless they are quantized.
    fp32_layers: re.Pattern[str] | None = None

    def scales(self, layer: str) -> bool:
        return self.is_scaled and not (self.fp32_layers and self.fp32_layers.search(layer))

    @property
    def activations(self) -> torch.dtype:
        """The dtype of its inputs and outputs, and of the weights outside its linear layers."""
        return WIDE if self.is_scaled else self.storage

    @property
    def stored_as(self) -> str:
        return self.quantization or _NAMES[self.storage]


@dataclass(frozen=True, repr=False)
class Plan:
    device: torch.device
    machine: Machine
    compute: torch.dtype
    components: dict[str, Choice]
    warnings: tuple[str, ...] = ()
    # Whether the denoiser's products are scaled.
    is_scaled: bool = False

    @property
    def activations(self) -> torch.dtype:
        """The dtype of a training pass's activations."""
        return WIDE if self.is_scaled else self.compute

    @property
    def hardware(self) -> str:
        return self.machine.name

    def autocast(self, device: torch.device | None = None) -> torch.autocast:
        half = self.activations != torch.float32
        # A weight is used once in a pass, so a cache of casts would only outlast the blocks that are recomputed.
        return torch.autocast(
            autocast_kind(device or self.device), self.compute if half else None, enabled=half, cache_enabled=False
        )

    @property
    def can_overflow(self) -> bool:
        return self.activations == torch.float16

    @property
    def wider_precisions(self) -> str:
        """The precisions that a message may recommend after an overflow."""
        return '"fp32"' if self.machine.emulates_bf16 else '"bf16" or "fp32"'

    @property
    def has_fused_attention(self) -> bool:
        return not (self.compute == torch.bfloat16 and self.machine.emulates_bf16)

    def loss_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.compute == torch.float16)

    def summary(self, denoiser: str) -> str:
        quantization = self.components[denoiser].quantization
        return f"{self.hardware} in {_NAMES[self.compute]}" + (f" with {quantization} weights" if quantization else "")

    def quantized(self, component: str, base_weights: str, why: str) -> "Plan":
        if base_weights == "full":
            return self
        full = self.components[component]
        quantized = replace(full, quantization=base_weights, reason=f"{why}; {full.reason}")
        return replace(self, components=self.components | {component: quantized})

    def with_scaled_products(self, components: Iterable[str], fp32_layers: re.Pattern[str] | None) -> "Plan":
        """For a model whose activations pass fp16's limit. `components` include the denoiser."""
        if self.compute != HALF:
            return self
        scaled = dict(self.components)
        for name in components:
            reason = f"{scaled[name].reason}; products are scaled"
            scaled[name] = replace(scaled[name], is_scaled=True, fp32_layers=fp32_layers, reason=reason)
        return replace(self, components=scaled, is_scaled=True)

    def with_fine_tuning(self, components: Iterable[str]) -> "Plan":
        """The plan for training these components themselves, in place of an adapter."""
        kept = {name: choice for name, choice in self.components.items() if name != "adapter"}
        return replace(self, components=kept | dict.fromkeys(components, self.components["adapter"]), is_scaled=False)

    def for_export(self, dtype: torch.dtype) -> "Plan":
        """Every component on the host in one dtype, so that an exported pipeline's agree however it is loaded."""
        choice = Choice(dtype, dtype, "exported")
        return Plan(torch.device("cpu"), self.machine, dtype, dict.fromkeys(self.components, choice))

    def __repr__(self) -> str:
        rows = [("", "stored", "runs in", "why")]
        rows += [
            (name, choice.stored_as, dtype_name(choice.compute), choice.reason)
            for name, choice in self.components.items()
        ]
        width = max(16, *(len(name) + 2 for name in self.components))
        table = (f"  {name:<{width}}{storage:<8}{compute:<9}{reason}" for name, storage, compute, reason in rows)
        return "\n".join([f"Precision on {self.hardware}:", *table])


def make_plan(precision: str, denoiser: str, text_encoders: Sequence[str], machine: Machine | None = None) -> Plan:
    machine = machine or this_machine()
    if precision != "auto":
        compute, reason = _DTYPES[precision], f'precision="{precision}"'
    elif not machine.is_gpu:
        compute, reason = torch.float32, "half precision is slow on most CPUs"
    elif machine.has_bf16:
        compute, reason = torch.bfloat16, "this GPU has native bf16"
    else:
        compute, reason = torch.float16, "this GPU has no native bf16"
    scaling = "; the loss is scaled" if compute == torch.float16 else ""
    components = {
        denoiser: Choice(compute, compute, reason),
        "adapter": Choice(TRAINED, compute, "small updates vanish in 16 bits" + scaling),
        **dict.fromkeys(text_encoders, Choice(compute, compute, f"matches the {denoiser}")),
        "vae": Choice(torch.float32, torch.float32, "some overflow in fp16, and it runs rarely"),
    }
    warnings: tuple[str, ...] = ()
    if compute == torch.bfloat16 and machine.emulates_bf16:
        cost = "which is much slower, and takes far more memory for attention"
        warnings = (f'{machine.name} only emulates bf16, {cost}. Set precision to "fp16" or "auto".',)
    return Plan(torch.device("cuda" if machine.is_gpu else "cpu"), machine, compute, components, warnings)


def captioner_dtype() -> torch.dtype:
    """Language models are trained in bf16, and can overflow in fp16."""
    return torch.bfloat16 if this_machine().has_bf16 else torch.float32


def autocast_kind(device: torch.device) -> str:
    """A forecast's meta tensors follow the CPU's autocast."""
    return "cuda" if device.type == "cuda" else "cpu"


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """None if autocast is off on its device."""
    kind = autocast_kind(tensor.device)
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def as_autocast_would(value: Any) -> Any:
    """Cast once for all the layers that take it. Autocast would make, and keep, a copy for each."""
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.to(dtype) if is_float and (dtype := autocast_dtype(value)) and value.dtype != dtype else value


def in_export_dtype(tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    converted = {name: tensor.to(dtype).contiguous() for name, tensor in tensors.items()}
    if name := next((name for name, tensor in converted.items() if not tensor.isfinite().all()), None):
        raise Error(f'{name} has values too large for {dtype_name(dtype)}. Export with precision="fp32".')
    return converted


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype, str(dtype).removeprefix("torch."))


def accept_any_latents(vae: torch.nn.Module) -> None:
    """Stock pipelines hand the decoder latents in the denoiser's dtype, so convert them on entry."""

    def convert(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return inputs[0].to(next(module.parameters()).dtype), *inputs[1:]

    first_layer = "post_quant_conv" if getattr(vae, "post_quant_conv", None) else "decoder"
    vae.get_submodule(first_layer).register_forward_pre_hook(convert)


def cast_attention_inputs(denoiser: torch.nn.Module) -> None:
    """CUDA's autocast returns norms in fp32. Only SDPA accepts such queries and keys beside 16-bit values."""

    def narrow_inputs(_: object, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        states = {name: as_autocast_would(value) for name, value in kwargs.items() if name.endswith("hidden_states")}
        return (*map(as_autocast_would, args[:1]), *args[1:]), kwargs | states

    for name, layer in denoiser.named_modules():
        if name.endswith((".norm_q", ".norm_k", ".norm_added_q", ".norm_added_k")):
            layer.register_forward_hook(lambda _, inputs, output: output.to(inputs[0].dtype))
        elif hasattr(layer, "processor"):
            layer.register_forward_pre_hook(narrow_inputs, with_kwargs=True)


def require_finite(tensors: Mapping[str, torch.Tensor], step: int) -> None:
    """Finite gradients can still carry the weights out of range, at an absurd learning rate."""
    floats = (tensor for tensor in tensors.values() if tensor.is_floating_point())
    # One result per device, because reading each one waits for the device.
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in floats:
        by_device.setdefault(tensor.device, []).append(tensor.isfinite().all())
    if not all(torch.stack(checks).all() for checks in by_device.values()):
        raise Error(
            f"The weights have diverged, so step {step} is not written. Earlier checkpoints are unharmed. "
            "Build the Trainer again with a lower learning_rate."
        )


def rounded_dtypes(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.dtype]:
    """fp16, for each tensor that it can hold."""
    half = EXPORTED["fp16"]
    return {name: half for name, tensor in tensors.items() if (tensor.abs() <= torch.finfo(half).max).all()}
