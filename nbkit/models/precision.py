"""The one owner of dtypes: hardware, components and the `precision` setting in, a plan with reasons out."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from nbkit.errors import Error

# Trained tensors, noise, targets and losses, whatever the plan.
TRAINED = torch.float32

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_GIB = 2**30


@dataclass(frozen=True)
class Choice:
    storage: torch.dtype
    compute: torch.dtype
    reason: str


@dataclass(frozen=True, repr=False)
class Plan:
    device: torch.device
    hardware: str
    compute: torch.dtype
    components: dict[str, Choice]

    def autocast(self) -> torch.autocast:
        half = self.compute != torch.float32
        return torch.autocast(self.device.type, self.compute if half else None, enabled=half)

    def loss_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.compute == torch.float16)

    def require_room(self, component: str, parameters: int) -> None:
        """Refuse weights that the GPU cannot hold, before they are downloaded."""
        if self.device.type == "cuda":
            storage = self.components[component].storage
            needed = parameters * storage.itemsize
            available = torch.cuda.get_device_properties(self.device).total_memory
            if needed > available:
                half = ', or precision="auto"' if storage == torch.float32 else ""
                raise Error(
                    f"The {component}'s weights take {needed / _GIB:.1f} GiB in {_NAMES[storage]}, and "
                    f"{self.hardware} has {available / _GIB:.1f} GiB. Choose a smaller model or a larger GPU{half}."
                )

    def __repr__(self) -> str:
        rows = [("", "stored", "runs in", "why")]
        rows += [(name, _NAMES[c.storage], _NAMES[c.compute], c.reason) for name, c in self.components.items()]
        table = (f"  {name:<16}{storage:<8}{compute:<9}{reason}" for name, storage, compute, reason in rows)
        return "\n".join([f"Precision on {self.hardware}:", *table])


def make_plan(precision: str, denoiser: str, text_encoders: Sequence[str]) -> Plan:
    on_gpu = torch.cuda.is_available()
    hardware = torch.cuda.get_device_name() if on_gpu else "the CPU"
    if precision != "auto":
        compute, reason = _DTYPES[precision], f'precision="{precision}"'
    elif not on_gpu:
        compute, reason = torch.float32, "half precision is slow on most CPUs"
    # is_bf16_supported() is also true where bf16 is only emulated, as on a T4.
    elif torch.cuda.get_device_capability() >= (8, 0):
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
    return Plan(torch.device("cuda" if on_gpu else "cpu"), hardware, compute, components)


def accept_any_latents(vae: torch.nn.Module) -> None:
    """Stock pipelines hand the decoder latents in the denoiser's dtype, so convert them at its door."""

    def convert(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return inputs[0].to(next(module.parameters()).dtype), *inputs[1:]

    vae.get_submodule("post_quant_conv" if vae.post_quant_conv else "decoder").register_forward_pre_hook(convert)
