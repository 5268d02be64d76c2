"""The one owner of dtypes: hardware, components and settings in, a plan with reasons out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from nbkit.errors import Error

# Trained tensors, noise, targets and losses, whatever the plan.
TRAINED = torch.float32
# A block that overflows in fp16.
WIDE = torch.float32

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
EXPORTED = {name: _DTYPES[name] for name in ("fp32", "fp16")}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# Bytes for each weight. NF4 keeps an fp32 scale for every 64.
_PACKED_BYTES = {"fp8": 1.0, "nf4": 0.5 + 4 / 64}
# base_weights="auto" leaves the rest of the GPU to activations and the VAE.
_SHARE_FOR_WEIGHTS = 0.65
_GIB = 2**30


@dataclass(frozen=True)
class Choice:
    storage: torch.dtype
    compute: torch.dtype
    reason: str
    # "fp8" or "nf4" if the blocks' linear layers are stored so. They unpack to `storage` for each use.
    packing: str | None = None

    @property
    def stored_as(self) -> str:
        return self.packing or _NAMES[self.storage]

    @property
    def bytes_each(self) -> float:
        return _PACKED_BYTES[self.packing] if self.packing else self.storage.itemsize


@dataclass(frozen=True, repr=False)
class Plan:
    device: torch.device
    hardware: str
    compute: torch.dtype
    components: dict[str, Choice]
    warnings: tuple[str, ...] = ()

    def autocast(self) -> torch.autocast:
        half = self.compute != torch.float32
        return torch.autocast(self.device.type, self.compute if half else None, enabled=half)

    @property
    def can_overflow(self) -> bool:
        return self.compute == torch.float16

    def loss_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.can_overflow)

    def summary(self, denoiser: str) -> str:
        packing = self.components[denoiser].packing
        return f"{self.hardware} in {_NAMES[self.compute]}" + (f" with {packing} weights" if packing else "")

    def with_base_weights(self, component: str, base_weights: str, parameters: int) -> "Plan":
        """With this frozen component stored as the setting asks; for "auto", as exactly as the GPU has room for."""
        full = self.components[component]
        choices = {"full": full}
        for packing in _PACKED_BYTES:
            why = "larger weights would crowd this GPU" if base_weights == "auto" else f'base_weights="{packing}"'
            choices[packing] = replace(full, packing=packing, reason=f"{why}; {full.reason}")
        if base_weights == "auto":
            room = self._memory() * _SHARE_FOR_WEIGHTS
            base_weights = next((name for name in choices if choices[name].bytes_each * parameters <= room), "nf4")
        return replace(self, components=self.components | {component: choices[base_weights]})

    def with_fine_tuning(self, components: Iterable[str]) -> "Plan":
        """With these components trained themselves, in place of an adapter."""
        kept = {name: choice for name, choice in self.components.items() if name != "adapter"}
        return replace(self, components=kept | dict.fromkeys(components, self.components["adapter"]))

    def for_export(self, dtype: torch.dtype) -> "Plan":
        """Every component on the host in one dtype, so that an exported pipeline's agree however it is loaded."""
        choice = Choice(dtype, dtype, "exported")
        return Plan(torch.device("cpu"), "the CPU", dtype, dict.fromkeys(self.components, choice))

    def require_room(self, component: str, parameters: int, training_bytes: int = 0) -> None:
        """Refuse what the GPU cannot hold, before it is downloaded. Training adds `training_bytes` to each weight."""
        choice = self.components[component]
        needed = parameters * (choice.bytes_each + training_bytes)
        if needed > self._memory():
            if training_bytes:
                what, remedy = "weights and training state", 'Train a LoRA, or try optimizer="adamw8bit" without ema'
            else:
                half = ', or precision="auto"' if choice.stored_as == "fp32" else ""
                what, remedy = "weights", f"Choose a smaller model or a larger GPU{half}"
                remedy += '. Training fits more with base_weights="nf4"' * (choice.packing != "nf4")
            raise Error(
                f"The {component}'s {what} take {needed / _GIB:.1f} GiB in {choice.stored_as}, and "
                f"{self.hardware} has {self._memory() / _GIB:.1f} GiB. {remedy}."
            )

    def _memory(self) -> float:
        return torch.cuda.get_device_properties(self.device).total_memory if self.device.type == "cuda" else torch.inf

    def __repr__(self) -> str:
        rows = [("", "stored", "runs in", "why")]
        rows += [(name, c.stored_as, dtype_name(c.compute), c.reason) for name, c in self.components.items()]
        table = (f"  {name:<16}{storage:<8}{compute:<9}{reason}" for name, storage, compute, reason in rows)
        return "\n".join([f"Precision on {self.hardware}:", *table])


def make_plan(precision: str, denoiser: str, text_encoders: Sequence[str]) -> Plan:
    on_gpu = torch.cuda.is_available()
    hardware = torch.cuda.get_device_name() if on_gpu else "the CPU"
    native_bf16 = _has_native_bf16()
    if precision != "auto":
        compute, reason = _DTYPES[precision], f'precision="{precision}"'
    elif not on_gpu:
        compute, reason = torch.float32, "half precision is slow on most CPUs"
    elif native_bf16:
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
    if compute == torch.bfloat16 and on_gpu and not native_bf16:
        warnings = (f'{hardware} only emulates bf16, which is much slower. Set precision to "fp16" or "auto".',)
    return Plan(torch.device("cuda" if on_gpu else "cpu"), hardware, compute, components, warnings)


def captioner_dtype() -> torch.dtype:
    """Language models are trained in bf16, and can overflow in fp16."""
    return torch.bfloat16 if _has_native_bf16() else torch.float32


def _has_native_bf16() -> bool:
    # is_bf16_supported() is also true where bf16 is only emulated, as on a T4.
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


def narrowed(tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """In the dtype of an export."""
    converted = {name: tensor.to(dtype).contiguous() for name, tensor in tensors.items()}
    if name := next((name for name, tensor in converted.items() if not tensor.isfinite().all()), None):
        raise Error(f'{name} has values too large for {dtype_name(dtype)}. Export with precision="fp32".')
    return converted


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype, str(dtype).removeprefix("torch."))


def accept_any_latents(vae: torch.nn.Module) -> None:
    """Stock pipelines hand the decoder latents in the denoiser's dtype, so convert them at its door."""

    def convert(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return inputs[0].to(next(module.parameters()).dtype), *inputs[1:]

    vae.get_submodule("post_quant_conv" if vae.post_quant_conv else "decoder").register_forward_pre_hook(convert)


def match_queries_to_values(denoiser: torch.nn.Module) -> None:
    """CUDA's autocast returns normalised queries and keys in fp32, beside 16-bit values. Only SDPA forgives that."""
    for name, layer in denoiser.named_modules():
        if name.endswith((".norm_q", ".norm_k", ".norm_added_q", ".norm_added_k")):
            layer.register_forward_hook(lambda _, inputs, output: output.to(inputs[0].dtype))
