"""The one owner of dtypes: hardware, components and settings in, a plan with reasons out."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from nbkit.errors import Error
from nbkit.numerics.arithmetic import PLAIN, Arithmetic
from nbkit.numerics.autocast import autocast_kind
from nbkit.numerics.scaled_fp16 import ScaledFp16
from nbkit.numerics.scales import FP16, FP32
from nbkit.runtime import Machine, this_machine

# Trained tensors, noise, targets and losses, whatever the plan.
TRAINED = FP32

_DTYPES = {"fp32": FP32, "fp16": FP16, "bf16": torch.bfloat16}
EXPORTED = {name: _DTYPES[name] for name in ("fp32", "fp16")}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# Bytes for each weight, with its share of its block's scale.
QUANTIZED_BYTES = {"fp8": 1.0, "nf4": 0.5 + 4 / 64, "int8": 1.0, "mxfp8": 1 + 1 / 32, "nvfp4": 0.5 + 1 / 16}


@dataclass(frozen=True)
class Choice:
    storage: torch.dtype
    compute: torch.dtype
    reason: str
    # How the blocks' linear layers are stored, such as "nf4", or "fp8+nvfp4" for a file that mixes formats.
    quantization: str | None = None
    arithmetic: Arithmetic = PLAIN
    # False for frozen weights.
    is_trained: bool = False

    @property
    def activations(self) -> torch.dtype:
        """The dtype of its inputs and outputs, and of the weights outside its linear layers."""
        return self.arithmetic.activations(self.storage)

    @property
    def has_stock_layers(self) -> bool:
        """If not, some are `QuantizedLinear`: no library can load the component, save it, or merge a LoRA into it."""
        return self.arithmetic.is_stock and not self.quantization

    @property
    def cache_key(self) -> str:
        return self.arithmetic.cache_key(self.storage)

    def cached_dtypes(self, outputs: Mapping[str, torch.Tensor]) -> dict[str, torch.dtype]:
        """For the outputs that are cached in another dtype than their own: fp32 ones that fp16 matmuls made."""
        return rounded_dtypes(outputs) if self.activations != self.storage else {}

    @property
    def is_half(self) -> bool:
        """Whether files with 16-bit weights will do."""
        return self.storage.itemsize == 2


@dataclass(frozen=True, repr=False)
class Plan:
    device: torch.device
    machine: Machine
    compute: torch.dtype
    components: dict[str, Choice]
    warnings: tuple[str, ...] = ()
    # The denoiser's.
    arithmetic: Arithmetic = PLAIN

    @property
    def activations(self) -> torch.dtype:
        """The dtype of the denoiser's activations in training."""
        return self.arithmetic.activations(self.compute)

    @property
    def hardware(self) -> str:
        return self.machine.name

    def autocast(self, device: torch.device | None = None) -> torch.autocast:
        half = self.activations != FP32
        # A forward pass uses each weight once, so a cache would only keep the casts of checkpointed blocks alive.
        return torch.autocast(
            autocast_kind(device or self.device), self.compute if half else None, enabled=half, cache_enabled=False
        )

    @property
    def can_overflow(self) -> bool:
        return self.activations == FP16

    @property
    def wider_precisions(self) -> str:
        """The precisions that a message may recommend after an overflow."""
        return '"fp32"' if self.machine.emulates_bf16 else '"bf16" or "fp32"'

    @property
    def has_fused_attention(self) -> bool:
        return not (self.compute == torch.bfloat16 and self.machine.emulates_bf16)

    def loss_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.compute == FP16)

    def summary(self, denoiser: str) -> str:
        """Checkpoints store this, and a resume compares it, so its words must not change."""
        quantization = self.components[denoiser].quantization
        return f"{self.hardware} in {_NAMES[self.compute]}" + (f" with {quantization} weights" if quantization else "")

    def quantized(self, component: str, base_weights: str, why: str) -> "Plan":
        if base_weights == "full":
            return self
        full = self.components[component]
        quantized = replace(full, quantization=base_weights, reason=f"{why}; {full.reason}")
        return replace(self, components=self.components | {component: quantized})

    def with_scaled_fp16(self, components: Iterable[str], fp32_layers: re.Pattern[str] | None) -> "Plan":
        """For a model whose activations exceed fp16's limit. `components` include the denoiser."""
        if self.compute != FP16:
            return self
        choices, scaled = dict(self.components), ScaledFp16(fp32_layers)
        for name in components:
            reason = f"{choices[name].reason}; matmuls are scaled"
            choices[name] = replace(choices[name], arithmetic=scaled, reason=reason)
        return replace(self, components=choices, arithmetic=scaled)

    def with_fine_tuning(self, components: Iterable[str]) -> "Plan":
        """The plan for training these components themselves, in place of an adapter."""
        kept = {name: choice for name, choice in self.components.items() if name != "adapter"}
        return replace(self, components=kept | dict.fromkeys(components, self.components["adapter"]), arithmetic=PLAIN)

    def for_export(self, dtype: torch.dtype) -> "Plan":
        """Every component on the host in one dtype, so that an exported pipeline's agree however it is loaded."""
        choice = Choice(dtype, dtype, "exported")
        return Plan(torch.device("cpu"), self.machine, dtype, dict.fromkeys(self.components, choice))

    def __repr__(self) -> str:
        rows = [("", "stored", "runs in", "why")]
        for name, choice in self.components.items():
            rows.append((name, choice.quantization or _NAMES[choice.storage], _NAMES[choice.compute], choice.reason))
        width = max(16, *(len(name) + 2 for name in self.components))
        stored = max(8, *(len(row[1]) + 2 for row in rows))
        table = (f"  {name:<{width}}{storage:<{stored}}{compute:<9}{reason}" for name, storage, compute, reason in rows)
        return "\n".join([f"Precision on {self.hardware}:", *table])


def make_plan(precision: str, denoiser: str, text_encoders: Sequence[str], machine: Machine | None = None) -> Plan:
    machine = machine or this_machine()
    if precision != "auto":
        compute, reason = _DTYPES[precision], f'precision="{precision}"'
    elif not machine.is_gpu:
        compute, reason = FP32, "half precision is slow on most CPUs"
    elif machine.has_bf16:
        compute, reason = torch.bfloat16, "this GPU has native bf16"
    else:
        compute, reason = FP16, "this GPU has no native bf16"
    scaling = "; the loss is scaled" if compute == FP16 else ""
    components = {
        denoiser: Choice(compute, compute, reason),
        "adapter": Choice(TRAINED, compute, "small updates vanish in 16 bits" + scaling, is_trained=True),
        **dict.fromkeys(text_encoders, Choice(compute, compute, f"matches the {denoiser}")),
        "vae": Choice(FP32, FP32, "some overflow in fp16, and it runs rarely"),
    }
    warnings: tuple[str, ...] = ()
    if compute == torch.bfloat16 and machine.emulates_bf16:
        cost = "which is much slower, and takes far more memory for attention"
        warnings = (f'{machine.name} only emulates bf16, {cost}. Set precision to "fp16" or "auto".',)
    return Plan(torch.device("cuda" if machine.is_gpu else "cpu"), machine, compute, components, warnings)


def captioner_dtype() -> torch.dtype:
    """Language models are trained in bf16, and can overflow in fp16."""
    return torch.bfloat16 if this_machine().has_bf16 else FP32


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


def require_finite(tensors: Mapping[str, torch.Tensor], step: int) -> None:
    """Finite gradients can still carry the weights out of range, at an absurd learning rate."""
    # One result per device, because reading each one waits for the device.
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in filter(torch.is_floating_point, tensors.values()):
        by_device.setdefault(tensor.device, []).append(tensor.isfinite().all())
    if not all(torch.stack(checks).all() for checks in by_device.values()):
        raise Error(
            f"The weights have diverged, so step {step} is not written. Earlier checkpoints are unharmed. "
            "Build the Trainer again with a lower learning_rate."
        )


def rounded_dtypes(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.dtype]:
    """fp16, for each tensor that it can hold."""
    return {name: FP16 for name, tensor in tensors.items() if (tensor.abs() <= torch.finfo(FP16).max).all()}
