"""What is trained: an adapter, or a whole component. Its tensors outlive the base model that they are attached to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional

from nbkit.config import Config
from nbkit.numerics.arithmetic import Factors, arithmetic_of, frozen_linears
from nbkit.numerics.autocast import as_autocast_would, autocast_dtype
from nbkit.numerics.precision import TRAINED
from nbkit.seeds import derive_seed
from nbkit.storage.checksummed import TensorMap, Tensors


class Trainable(ABC):
    """What is trained of one component.

    It is built from a model without weights, so that a run can be checked and restored before any download. A tensor
    that starts from the base weights is therefore empty until a checkpoint, or the first `attach`, fills it.
    """

    def __init__(self, component: str) -> None:
        self.component = component
        self.parameters: dict[str, nn.Parameter] = {}

    @abstractmethod
    def attach(self, model: nn.Module) -> None: ...


class WholeModel(Trainable):
    """A full fine-tune."""

    def __init__(self, component: str, skeleton: nn.Module) -> None:
        super().__init__(component)
        self.parameters = {f"{component}.{name}": empty_parameter() for name, _ in skeleton.named_parameters()}

    def attach(self, model: nn.Module) -> None:
        for name, base in list(model.named_parameters()):
            parameter = self.parameters[f"{self.component}.{name}"]
            if not parameter.numel():
                # A copy, because on a CPU the loaded tensor is a mapping of the model's file.
                parameter.data = base.data.clone()
            base.data = base.new_empty(0)
            layer, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(layer), attribute, parameter)


@dataclass(frozen=True)
class KohyaLayer:
    """One of diffusers' layers, for a kohya export. That format fuses some, such as queries, keys and values."""

    # The adapter's tensors for it, by part. Empty for a layer that is only fused with an adapted one.
    trained: Tensors
    shape: torch.Size
    # Whether the format has the two halves of its outputs in the other order.
    swapped: bool
    read_base_weight: Callable[[], torch.Tensor]

    def in_file_order(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.roll(len(rows) // 2, dims=0) if self.swapped else rows


def fused_factors(layers: Sequence[KohyaLayer], up: str, down: str) -> tuple[torch.Tensor, torch.Tensor]:
    """One pair of low-rank factors for layers that are fused. Its rank is the sum of theirs."""
    ups = [
        layer.in_file_order(layer.trained[up].flatten(1)) if layer.trained else torch.zeros(layer.shape[0], 0)
        for layer in layers
    ]
    return torch.block_diag(*ups), torch.cat([layer.trained[down] for layer in layers if layer.trained])


@dataclass(frozen=True)
class ForwardState:
    """All that an adapter's layers read beside their input. A checkpointed block is recomputed under the same one."""

    # How much of the adapter's change applies. At 0 the model is the base model.
    strength: float = 1.0
    # The seeds of the dropout masks, one for each sample of the micro-batch.
    sample_seeds: Sequence[int] = ()
    # A LoRA's matrices in the autocast dtype, by layer.
    cast_factors: Mapping[str, Factors] = field(default_factory=dict)


class Adapter(Trainable):
    """One subclass per kind of adapter. Its tensors are named `component.layer.part`, as in a diffusers LoRA file."""

    # The value of the setting `adapter`, and the name that people write.
    name: ClassVar[str]
    title: ClassVar[str]
    # The kind of file that `start_from` takes. See `lora_file.Change`.
    starts_from: ClassVar[str | None] = None
    # The part that starts as zeros, so that a new adapter changes nothing. If there are several, each layer has one.
    zero_part: ClassVar[str | tuple[str, ...]]
    # Whether a pipeline's `load_lora_weights` takes its diffusers export.
    diffusers_loads: ClassVar[bool] = True
    # Whether `kohya_tensors` can join several layers. If not, those keep diffusers' names, which ComfyUI also knows.
    can_fuse: ClassVar[bool] = True
    # Why A1111 cannot load its kohya export, if it cannot.
    a1111_caveat: ClassVar[str | None] = None

    def __init__(
        self, component: str, skeleton: nn.Module, targets: Sequence[str], config: Config, device: torch.device
    ) -> None:
        """`targets` are endings of the layers' names."""
        super().__init__(component)
        self.config, self.scale = config, self.scale_of(config)
        self.state = ForwardState()
        self._layers: dict[str, dict[str, nn.Parameter]] = {}
        endings = tuple(f".{target}" for target in targets)
        for name, layer in skeleton.named_modules():
            if f".{name}".endswith(endings) and isinstance(layer, nn.Linear | nn.Conv2d):
                # A forecast needs no values, and a generator gives the same ones on any machine only on the CPU.
                with device if device.type == "meta" else torch.device("cpu"):
                    initial = self.initial_tensors(f"{component}.{name}", layer.weight.shape)
                self._layers[name] = {part: nn.Parameter(tensor.to(device)) for part, tensor in initial.items()}
                self.parameters |= {f"{component}.{name}.{part}": item for part, item in self._layers[name].items()}

    # Every adapter defines these.

    @abstractmethod
    def initial_tensors(self, layer: str, shape: torch.Size) -> Tensors:
        """One layer's fp32 tensors, by part. Any randomness must derive from the seed and `layer`."""

    @abstractmethod
    def forward(self, layer: "AdaptedLayer", input: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        """The adapted output, given the base layer's."""

    @classmethod
    @abstractmethod
    def peft_settings(cls, config: Config) -> dict[str, Any]:
        """The peft config that loads a diffusers export, except for `target_modules`."""

    @classmethod
    @abstractmethod
    def kohya_tensors(cls, layers: Sequence[KohyaLayer], config: Config) -> Tensors:
        """The tensors, by part, of the kohya layer that `layers` are fused into. Most lists have one layer."""

    # An adapter may override these.

    def factors(self, layer: "AdaptedLayer") -> Factors | None:
        """If `forward` begins by adding `input @ down.T @ up.T`: those matrices, for the base layer to add itself."""
        return None

    def finish(self, layer: "AdaptedLayer", output: torch.Tensor) -> torch.Tensor:
        """What `forward` does after that addition."""
        return output

    def prepare(self, layer: "AdaptedLayer") -> None:
        """Fill the tensors that start from the base weights. They are empty unless a checkpoint has filled them."""

    def imported(self, layer: str, parts: Tensors, scale: float) -> Tensors:
        """A file's tensors for one layer, which it multiplies by `scale`, converted to have the same effect here."""
        return parts

    @classmethod
    def exported(cls, tensors: TensorMap, config: Config) -> Tensors:
        """The tensors of a diffusers export. Many tools ignore its metadata, so any scale should be within them."""
        return dict(tensors)

    # The rest follows from the above.

    @property
    def layers(self) -> list[str]:
        return list(self._layers)

    def attach(self, model: nn.Module) -> None:
        for name, tensors in self._layers.items():
            model.set_submodule(name, layer := AdaptedLayer(self, name, model.get_submodule(name), tensors))
            self.prepare(layer)

    def dropout(self, layer: "AdaptedLayer", input: torch.Tensor) -> torch.Tensor:
        """A sample's mask is the same in any batch, on any process, and under activation checkpointing."""
        if not (self.config.adapter_dropout and torch.is_grad_enabled()):
            return input
        kept = torch.empty(input.shape, dtype=torch.bool, device=input.device)
        generator, share = torch.Generator(kept.device), 1 - self.config.adapter_dropout
        # Some blocks have a row for each token of each sample, so the first dimension is not always the sample.
        seeds = self.state.sample_seeds
        for row, seed in zip(kept.view(len(seeds), -1), seeds, strict=True):
            generator.manual_seed(derive_seed(seed, "dropout", f"{self.component}.{layer.name}"))
            row.bernoulli_(share, generator=generator)
        return input * kept / share

    def padded_to_rank(self, layer: str, parts: Tensors, up: str, down: str) -> Tensors:
        """Two factors, padded to this adapter's rank. `up @ down` stays the same, and the added rank can learn."""
        fresh, rank = {part: self._layers[layer][part].detach().cpu() for part in (up, down)}, len(parts[down])
        # One side of the added rank is zero, and the other keeps its starting values.
        added = fresh[up][:, rank:] * (not fresh[down].any())
        return {up: torch.cat([parts[up], added], dim=1), down: torch.cat([parts[down], fresh[down][rank:]])}

    @staticmethod
    def scale_of(config: Config) -> float:
        return (config.alpha or config.rank) / config.rank

    @classmethod
    def layers_in(cls, tensors: TensorMap, component: str) -> list[str]:
        """The layers of this component that these tensors adapt."""
        return [
            layer.removeprefix(f"{component}.") for layer in cls._zeros(tensors) if layer.startswith(f"{component}.")
        ]

    @classmethod
    def is_blank(cls, tensors: TensorMap) -> bool:
        return not any(tensors[name].any() for name in cls._zeros(tensors).values())

    @classmethod
    def without_blank_layers(cls, tensors: TensorMap) -> Tensors:
        """Some blocks of a denoiser run only for an edit. diffusers wants all of a text encoder's layers."""
        zeros = {} if cls.is_blank(tensors) else cls._zeros(tensors)
        blank = tuple(f"{layer}." for layer, name in zeros.items() if not tensors[name].any())
        return {name: each for name, each in tensors.items() if "text_encoder" in name or not name.startswith(blank)}

    @classmethod
    def _zeros(cls, tensors: TensorMap) -> dict[str, str]:
        """The names of the tensors that start as zeros, by `component.layer`."""
        endings = [f".{part}" for part in ([cls.zero_part] if isinstance(cls.zero_part, str) else cls.zero_part)]
        return {name.removesuffix(ending): name for name in tensors for ending in endings if name.endswith(ending)}


class AdaptedLayer(nn.Module):
    """Takes the place of a linear or convolution layer."""

    def __init__(self, adapter: Adapter, name: str, base_layer: Any, tensors: dict[str, nn.Parameter]) -> None:
        super().__init__()
        self.adapter, self.name, self.tensors = adapter, name, tensors
        # The base layer is registered first, because libraries read a model's dtype from its first parameter.
        self.base_layer = base_layer
        self.trained = nn.ParameterList(tensors.values())
        # Some pipelines read this of a layer.
        self.in_features = getattr(base_layer, "in_features", None)
        # The layers that take the same input right after this one, and what an earlier layer computed for this one.
        self.followers: list[AdaptedLayer] = []
        self._ready: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def weight(self) -> torch.Tensor:
        """The base layer's. Some denoisers read its dtype."""
        return self.base_layer.weight

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self._ready and (ready := self._ready.pop())[0] is input:
            return self.adapter.finish(self, ready[1])
        if factors := self._factors_to_fuse(input):
            return self.adapter.finish(self, self._fused(input, factors))
        output = self.base_layer(input := as_autocast_would(input))
        if (strength := self.adapter.state.strength) == 0:
            return output
        # Outside autocast, as in the gallery, the adapter computes in its own dtype, as it does in peft.
        if not autocast_dtype(input):
            input = input.to(TRAINED)
        adapted = self.adapter.forward(self, input, output).to(output.dtype)
        return adapted if strength == 1 else torch.lerp(output, adapted, strength)

    def lora(self) -> Factors | None:
        """For a fused block, which does not call this layer. Its adapter is a LoRA without dropout."""
        if not (strength := self.adapter.state.strength) or not (factors := self.adapter.factors(self)):
            return None
        return factors if strength == 1 else (factors[0], factors[1] * strength)

    def _factors_to_fuse(self, input: torch.Tensor) -> Factors | None:
        base, adapter = self.base_layer, self.adapter
        is_plain = isinstance(base, nn.Linear) and adapter.state.strength == 1 and not adapter.config.adapter_dropout
        return adapter.factors(self) if is_plain and arithmetic_of(base).fuses_lora(input) else None

    def _fused(self, input: torch.Tensor, factors: Factors) -> torch.Tensor:
        loras = [factors, *filter(None, map(self.adapter.factors, self.followers))]
        output, *others = frozen_linears(input, [layer.base_layer for layer in (self, *self.followers)], loras)
        for follower, other in zip(self.followers, others, strict=True):
            follower._ready = [(input, other)]
        return output

    def apply_weight(self, input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """What the base layer would compute with this weight and no bias."""
        if isinstance(base := self.base_layer, nn.Conv2d):
            return functional.conv2d(input, weight, stride=base.stride, padding=base.padding)
        return functional.linear(input, weight)


def share_inputs(denoiser: nn.Module) -> None:
    """Have each attention compute its adapted queries, keys and values together, so that it reads their input once."""
    for attention in (layer for layer in denoiser.modules() if hasattr(layer, "processor")):
        own = ("to_k", "to_v") if getattr(attention, "is_cross_attention", False) else ("to_q", "to_k", "to_v")
        for names in (own, ("add_q_proj", "add_k_proj", "add_v_proj")):
            layers = [layer for name in names if isinstance(layer := getattr(attention, name, None), AdaptedLayer)]
            if layers and len({layer.in_features for layer in layers}) == 1:
                layers[0].followers = layers[1:]


def empty_parameter() -> nn.Parameter:
    return nn.Parameter(torch.empty(0, dtype=TRAINED))
