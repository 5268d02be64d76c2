"""The bytes of tensors that each phase of a run holds at its peak, under any memory plan, and a step's time."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch

from nbkit.adapters import make_trainables
from nbkit.adapters.base import Adapter
from nbkit.adapters.training_adapter import TrainingAdapter
from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.config.schema import reference_folders
from nbkit.families.base import Family
from nbkit.families.text import MOST_PROMPTS
from nbkit.loading.components import is_kept_in_fp32, load_skeleton
from nbkit.loading.weights import may_quantize
from nbkit.memory.trace import NEVER, AllocationTracker, Block, MetaKernels, blocks_traced
from nbkit.model import MemoryPlan, prepare_for_training, tile_side
from nbkit.numerics.precision import QUANTIZED_BYTES, TRAINED, Plan
from nbkit.numerics.quantization import QUANTIZED, freeze_skeleton, quantizable_layers
from nbkit.numerics.scales import FP16, FP32
from nbkit.objectives import objective_of

# Without the captions, a forecast assumes this length for a ragged encoder's input.
USUAL_TOKENS = 128
META = torch.device("meta")

# The bytes of optimizer state for each trained parameter.
STATE_BYTES = {"adamw": 8, "adamw8bit": 2, "prodigy": 16, "adafactor": 0, "adamw_schedulefree": 8}
# Of a T4, and of the host that starts each operator. They only rank plans, and so serve for other cards too.
FLOPS_A_SECOND, BYTES_A_SECOND, OPERATOR_SECONDS = 24e12, 240e9, 1e-5


def state_bytes(config: Config, trained_parameters: int) -> int:
    """The bytes of the trained tensors, their average and the optimizer's state."""
    copies = 2 if config.ema else 1
    return trained_parameters * (copies * TRAINED.itemsize + STATE_BYTES[config.optimizer])


@dataclass(frozen=True)
class _Trace:
    """One micro-batch, without checkpointing. The arrays have the bytes that are alive after each allocation."""

    activations: np.ndarray
    gradients: np.ndarray
    # Sorted by the memory that checkpointing frees per FLOP, most first.
    blocks: list[Block]
    largest_attention_matrix: int


class Estimator:
    """Traces lazily. `windows` is the number of token windows that the longest caption takes.

    `references` is the most that a result in the data has. Without it, each folder that the config names counts as one.
    """

    def __init__(
        self,
        config: Config,
        hparams: Hyperparameters,
        family: Family,
        plan: Plan,
        windows: int | None = None,
        references: int = 0,
        gpus: int = 1,
    ) -> None:
        self.config, self.hparams, self.family, self.plan = config, hparams, family, plan
        # Each GPU has a share of a step's images, and if the planner says so, of the optimizer's state.
        self.gpus, self.is_sharded = gpus, False
        self._images = math.ceil(hparams.batch_size * config.accumulation / gpus)
        self.batch_size = min(hparams.batch_size, self._images)
        self.windows = windows or (USUAL_TOKENS if family.text_encoders[0].is_ragged else 1)
        self.references = references or max(
            map(len, [reference_folders(config), *map(reference_folders, config.concepts)])
        )
        self._trained_encoders = family.trained_encoders(config)
        self.frozen_encoders = [
            encoder.name for encoder in family.text_encoders if encoder not in self._trained_encoders
        ]
        # An encoder that reads another's outputs is no transformers model, and is small.
        self.streamable = frozenset(self.frozen_encoders) - {each.name for each in family.text_encoders if each.reads}
        self._predictions = objective_of(config).predictions_with_gradients
        self.weights = cache(self._weights)
        self._denoiser_trace, self._vae_peak = cache(self._trace_denoiser), cache(self._trace_vae)

    def parameters(self, component: str) -> int:
        return self.family.skeleton(component).num_parameters()

    def _weights(self, component: str, base_weights: str = "full") -> float:
        """The bytes of a component's frozen weights."""
        model, choice = self.family.skeleton(component), self.plan.components[component]
        if choice.is_trained:
            return 0
        quantization = base_weights if component == self.family.denoiser else choice.quantization or "full"
        quantized = self._quantized_bytes(component, quantization)
        linear = {name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}

        def bytes_per_weight(name: str) -> float:
            if name in quantized:
                return quantized[name]
            if is_kept_in_fp32(model, name, choice.activations):
                return FP32.itemsize
            is_replaced = (layer := name.removesuffix(".weight")) in linear and choice.arithmetic.replaces(layer)
            return (choice.storage if is_replaced else choice.activations).itemsize

        return sum(item.numel() * bytes_per_weight(name) for name, item in model.named_parameters())

    def largest_tensor(self, component: str) -> int:
        """In fp32. An encoder's is its token embedding, which is an upper bound on a prompt's activations."""
        return max(item.numel() for item in self.family.skeleton(component).parameters()) * FP32.itemsize

    @cached_property
    def trained_parameters(self) -> int:
        return sum(item.numel() for item in self._trained.parameters() if item.requires_grad)

    @cached_property
    def training_adapter(self) -> TrainingAdapter | None:
        return TrainingAdapter.of(self.config, self.hparams, self.family)

    def peak(self, memory: MemoryPlan) -> float:
        return max(self.encoding(memory), self.training(memory), self.sampling(memory))

    def encoding(self, memory: MemoryPlan) -> float:
        texts = [self.text_encoding(name, name in memory.streamed) for name in self.frozen_encoders]
        return self._state + max([self.weights("vae") + self._vae_peak("encode", self.hparams.resolution), *texts])

    def text_encoding(self, name: str, is_streamed: bool) -> float:
        if not is_streamed:
            return self.largest_tensor(name) + self.weights(name)
        config = self.family.skeleton(name).config.get_text_config()
        (encoder,) = (encoder for encoder in self.family.text_encoders if encoder.name == name)
        # A block's inputs, its outputs, and those joined.
        states = 3 * MOST_PROMPTS * encoder.positions * config.hidden_size * FP32.itemsize
        return 2 * self.largest_tensor(name) + self.weights(name) / config.num_hidden_layers + states

    def at_rest(self, base_weights: str) -> float:
        """The bytes that are held between steps."""
        encoders = sum(self.weights(encoder.name) for encoder in self._trained_encoders)
        frozen_lora = self.training_adapter.parameter_count if self.training_adapter else 0
        denoiser = self.weights(self.family.denoiser, base_weights)
        return self._state + encoders + frozen_lora * self.plan.compute.itemsize + denoiser

    def training(self, memory: MemoryPlan) -> float:
        config, traced = self.config, self._traced(memory.micro_batch_size)
        live = traced.activations.copy()
        for block in traced.blocks:
            if memory.checkpoints(block.name):
                live[block.start : block.end] -= block.saving
        preserves = config.class_prompt or self.hparams.preservation
        accumulates = preserves or self._images > memory.micro_batch_size or self._predictions > 1
        live += traced.gradients[-1] if accumulates else traced.gradients
        text_bytes = self.trained_parameters * TRAINED.itemsize - traced.gradients[-1]
        for encoder in self._trained_encoders:
            numbers = encoder.activations(self.family.skeleton(encoder.name).config, self.windows)
            text_bytes += memory.micro_batch_size * numbers * self.plan.activations.itemsize
        return float(self.at_rest(memory.base_weights) + live.max() + text_bytes + self._dequantizing(memory))

    def sampling(self, memory: MemoryPlan) -> float:
        resolution = self.hparams.resolution
        area = (self.config.sample_width or resolution) * (self.config.sample_height or resolution)
        side = math.ceil(math.sqrt(area) / 8) * 8
        decoding = self._vae_peak("decode", tile_side(resolution) if memory.is_tiled else side)
        # Per image, sampling holds at most one block's training activations, plus any unfused attention matrix.
        traced, images = self._traced(memory.micro_batch_size), memory.micro_batch_size * self._predictions
        per_image = (max(block.saving for block in traced.blocks) + traced.largest_attention_matrix) / images
        # Classifier-free guidance runs two images at once.
        denoising = (2 if self.family.takes_negative_prompt else 1) * per_image * area / resolution**2
        held = self.at_rest(memory.base_weights) + self.weights("vae")
        return held + max(decoding, denoising + self._dequantizing(memory))

    def seconds(self, memory: MemoryPlan) -> float:
        """A model of a step. Each micro-batch takes its arithmetic, and a fixed time to read weights and launch."""
        traced = self._traced(size := memory.micro_batch_size)
        forward = sum(block.flops for block in traced.blocks)
        passes = 2 + sum(block.flops for block in traced.blocks if memory.checkpoints(block.name)) / max(1, forward)
        reading = passes * self.weights(self.family.denoiser) / BYTES_A_SECOND
        launching = passes / 2 * len(traced.activations) * OPERATOR_SECONDS
        return math.ceil(self._images / size) * max(passes * forward / FLOPS_A_SECOND + reading, launching)

    def pipeline(self, memory: MemoryPlan) -> float:
        """A pipeline's peak. A streamed encoder holds its embeddings, and runs before the VAE does."""
        held = (
            self.largest_tensor(name) if name in memory.streamed else self.weights(name)
            for name in self.frozen_encoders
        )
        return self.sampling(memory) + sum(held)

    def blocks(self, micro_batch_size: int) -> list[Block]:
        return self._traced(micro_batch_size).blocks

    def _traced(self, micro_batch_size: int) -> _Trace:
        """Several predictions on a micro-batch keep the same activations as one on that many times the images."""
        return self._denoiser_trace(micro_batch_size * self._predictions)

    @property
    def _state(self) -> int:
        elsewhere = STATE_BYTES[self.config.optimizer] * (1 - 1 / self.gpus) if self.is_sharded else 0
        return state_bytes(self.config, self.trained_parameters) - int(elsewhere * self.trained_parameters)

    def _dequantizing(self, memory: MemoryPlan) -> int:
        sizes = self._quantized_layers(self.family.denoiser, memory.base_weights).values()
        return max(sizes, default=0) * self.plan.compute.itemsize

    def _quantized_bytes(self, component: str, quantization: str) -> dict[str, float]:
        """The bytes per weight of each tensor that is quantized. In a file, each layer has a format of its own."""
        source, names = (
            self.family.source,
            [f"{each}.weight" for each in self._quantized_layers(component, quantization)],
        )
        if component in source.in_files and not may_quantize(source, component, quantization):
            file, part = source.in_files[component]
            return file.quantized_bytes(part, source.config(component), names)
        return dict.fromkeys(names, QUANTIZED_BYTES[quantization]) if quantization in QUANTIZED else {}

    def _quantized_layers(self, component: str, quantization: str) -> dict[str, int]:
        """The number of weights in each quantized layer."""
        if quantization == "full":
            return {}
        layers = quantizable_layers(model := self.family.skeleton(component), self.family.blocks_in(component))
        # transformers does not quantize the layers that it keeps out of fp16.
        kept = {name for name in layers if component != self.family.denoiser and is_kept_in_fp32(model, name, FP16)}
        return {name: layer.weight.numel() for name, layer in layers.items() if name not in kept}

    @cached_property
    def _trained(self) -> torch.nn.ModuleDict:
        """The components that learn, with their adapters. Quantizing would not change the activations."""
        components = torch.nn.ModuleDict()
        for trainable in make_trainables(self.family, self.config.replace(adapter_dropout=0), self.hparams, META):
            components[trainable.component] = model = load_skeleton(self.family.source, trainable.component)
            if isinstance(trainable, Adapter):
                freeze_skeleton(model, self.plan.components[trainable.component])
                trainable.attach(model)
        prepare_for_training(components[self.family.denoiser], self.family, self.plan, self.config)
        return components

    @torch.enable_grad()
    def _trace_denoiser(self, size: int) -> _Trace:
        model: Any
        family, model, compute = self.family, self._trained[self.family.denoiser], self.plan.activations
        side = self.hparams.resolution // family.latents.scale
        tracker = AllocationTracker()
        kernels = MetaKernels(compute, self.plan.machine.is_gpu, self.plan.has_fused_attention)

        def blank(*shape: int, dtype: torch.dtype = TRAINED) -> torch.Tensor:
            return torch.empty(size, *shape, dtype=dtype, device=META)

        with tracker, blocks_traced(model, tracker, kernels, self.plan.arithmetic) as blocks:
            shapes, text_learns = family.shapes_without_padding(self.windows).items(), bool(self._trained_encoders)
            prompt = {name: blank(*shape, dtype=compute).requires_grad_(text_learns) for name, shape in shapes}
            noisy = blank(family.latents.channels, side, side, dtype=compute)
            extras = {"framing": blank(6), "guidance": blank()}
            if self.references:
                extras["references"] = blank(self.references, family.latents.channels, side, side)
            with kernels, self.plan.autocast(META):
                loss = family.predict(model, noisy, blank(), prompt, extras).sum()
            loss.backward()
        gradients = {item.start: item for item in tracker.of([parameter.grad for parameter in model.parameters()])}
        activations = [item for item in tracker.all if item.start not in gradients]
        kept = [item for item in gradients.values() if item.end == NEVER]
        timelines = tracker.timeline(activations), tracker.timeline(kept)
        model.zero_grad()
        blocks.sort(key=lambda block: -block.saving / max(1, block.flops))
        return _Trace(*timelines, blocks, kernels.largest_attention_matrix)

    @torch.no_grad()
    def _trace_vae(self, direction: str, side: int) -> int:
        vae, latents = self.family.skeleton("vae"), self.family.latents
        with AllocationTracker() as tracker, MetaKernels(FP32, is_gpu=False):
            if direction == "encode":
                self.family.encode_image(vae, torch.empty(1, len(latents.mode), side, side, device=META))
            else:
                side //= latents.scale
                self.family.decode_latents(vae, torch.empty(1, latents.channels, side, side, device=META))
        return int(tracker.timeline().max())
