"""The loaded model: the denoiser, and any text encoders that learn, with the trained tensors attached.

At most one is in memory, however many trainers a kernel has built. A model that was unloaded loads again when used.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nbkit.adapters.base import Adapter, ForwardState, Trainable, share_inputs
from nbkit.adapters.training_adapter import TrainingAdapter
from nbkit.config import Config
from nbkit.families.base import Family
from nbkit.families.schedules import NoiseSchedule
from nbkit.families.text import EncodedText, read_by_the_denoiser
from nbkit.interrupts import stop_if_asked
from nbkit.loading.published import published_reader
from nbkit.loading.ram import free_memory, return_freed_memory
from nbkit.loading.weights import load_weights
from nbkit.numerics.autocast import cast_attention_inputs
from nbkit.numerics.fp32_blocks import blocks_of, run_in_fp32
from nbkit.numerics.kernels import fuse_passes, keep_16_bits, xformers_fault
from nbkit.numerics.passes import recomputing
from nbkit.numerics.precision import QUANTIZED_BYTES, TRAINED, Plan
from nbkit.numerics.quantization import QUANTIZED
from nbkit.storage.checksummed import Tensors
from nbkit.workarounds import use_xformers


@dataclass(frozen=True)
class MemoryPlan:
    """How a model is made to fit. Only `base_weights` changes what is learned by more than rounding."""

    # "full", "fp8", "nf4", or the formats of a file that stays as it is.
    base_weights: str
    # The most images in one micro-batch, which is one forward and backward pass.
    micro_batch_size: int
    # The blocks with activation checkpointing. None is all of them.
    checkpointed: frozenset[str] | None
    # Whether samples are decoded in tiles. At full size a VAE's activations can outweigh a training step's.
    is_tiled: bool = False
    # The frozen text encoders whose blocks are read from the file as they are needed.
    streamed: frozenset[str] = frozenset()
    # Whether each GPU holds only its share of the optimizer's state.
    is_sharded: bool = False
    # False for a model that is too small, on this machine, for its memory to matter.
    is_forecast: bool = True
    # Why the base weights are stored as they are.
    reason: str = ""

    def checkpoints(self, block: str) -> bool:
        return self.checkpointed is None or block in self.checkpointed


def tile_side(resolution: int) -> int:
    return 512 if resolution > 512 else max(16, resolution // 16 * 8)


class Model:
    def __init__(
        self,
        family: Family,
        config: Config,
        precision: Plan,
        memory: MemoryPlan,
        trainables: Sequence[Trainable] = (),
        tokenizers: Mapping[str, Any] | None = None,
        training_adapter: TrainingAdapter | None = None,
    ) -> None:
        """`tokenizers` are those of the text encoders that learn, by the encoder's name."""
        self.family, self.memory, self.trainables = family, memory, trainables
        self.training_adapter = training_adapter
        self._config, self._precision, self._tokenizers = config, precision, tokenizers or {}
        self.adapters = [trainable for trainable in trainables if isinstance(trainable, Adapter)]
        self.parameters = {name: item for trainable in trainables for name, item in trainable.parameters.items()}
        self.frozen_encoders = [encoder for encoder in family.text_encoders if encoder.name not in self._tokenizers]
        # Why xformers is not used, if it was asked for.
        self.xformers_fault = xformers_fault(precision) if config.attention == "xformers" else None
        # The blocks that have overflowed in fp16, and run in fp32 since.
        self.fp32_blocks: list[str] = []
        self._components: nn.ModuleDict | None = None

    @property
    def plan(self) -> Plan:
        return self._precision.quantized(self.family.denoiser, self.memory.base_weights, self.memory.reason)

    @cached_property
    def schedule(self) -> NoiseSchedule:
        return self.family.noise_schedule(self._config, self._precision.device)

    @property
    def is_loaded(self) -> bool:
        return self._components is not None

    def load(self) -> nn.ModuleDict:
        if self._components is None:
            unload_models()
            self._components = self._load()
            _loaded.add(self)
        return self._components

    def unload(self) -> None:
        components, self._components = self._components, None
        if components is not None:
            # A notebook's last traceback may still refer to the model, so take the frozen weights out of it.
            for tensor in (*components.parameters(), *components.buffers()):
                if not tensor.requires_grad:
                    tensor.data = tensor.new_empty(0)

    def replan(self, memory: MemoryPlan) -> None:
        if memory.base_weights != self.memory.base_weights:
            self.unload()
        self.memory = memory

    def untrained(self) -> "Model":
        """The base model without anything trained. Blocks that overflow in fp16 run in fp32 here too."""
        precision = replace(self.family.plan(self._config.precision), device=self._precision.device)
        model = Model(self.family, self._config, precision, self.memory)
        model.fp32_blocks = self.fp32_blocks
        return model

    def on_sibling(self, family: Family) -> "Model":
        """The same trained tensors on another model with the same layers. Loading either unloads the other."""
        precision, memory = replace(family.plan(self._config.precision), device=self._precision.device), self.memory
        if memory.base_weights not in ("full", *QUANTIZED, family.quantization_in_files(family.denoiser)):
            # nbkit cannot write that format, so it takes one that is no larger.
            has_8_bits = QUANTIZED_BYTES.get(memory.base_weights, 0) >= 1
            memory = replace(memory, base_weights="fp8" if has_8_bits else "nf4")
        return Model(family, self._config, precision, memory, self.trainables)

    @property
    def denoiser(self) -> Any:
        return self.load()[self.family.denoiser]

    def blocks(self) -> dict[str, nn.Module]:
        return _blocks(self.load())

    def run_in_fp32(self, block: str) -> None:
        components = self.load()
        self.fp32_blocks.append(block)
        apply_fp32_blocks([block], components, self.family, self.plan)

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def at_strength(self, strength: float) -> AbstractContextManager[None]:
        """Scales each layer's whole change. Scaling a DoRA's factors alone would leave its magnitudes in force."""
        return self._under([replace(adapter.state, strength=strength) for adapter in self.adapters])

    @contextmanager
    def _under(self, states: Sequence[ForwardState]) -> Iterator[None]:
        before = [adapter.state for adapter in self.adapters]
        try:
            for adapter, state in zip(self.adapters, states, strict=True):
                adapter.state = state
            yield
        finally:
            for adapter, state in zip(self.adapters, before, strict=True):
                adapter.state = state

    def as_exported(self) -> AbstractContextManager[None]:
        """Without the training adapter."""
        return self.training_adapter.turned_off() if self.training_adapter else nullcontext()

    def seed_dropout(self, sample_seeds: Sequence[int]) -> None:
        for adapter in self.adapters:
            adapter.state = replace(adapter.state, sample_seeds=sample_seeds)

    def embed(self, text: EncodedText) -> Tensors:
        """The prompt embeddings, by the pipeline's argument names. Only the encoders that learn are run."""
        components, plan, outputs = self.load(), self._precision, defaultdict(list)
        for encoder in read_by_the_denoiser(self.family.text_encoders):
            if encoder.name in self._tokenizers:
                output = self.family.embed(
                    encoder, self._tokenizers[encoder.name], components[encoder.name], text.prompts
                )
            else:
                output = self.family.without_padding(text.cached[encoder.name])
            for name, tensor in output.items():
                outputs[name].append(send(tensor, plan.device).to(plan.components[self.family.denoiser].activations))
        return {name: torch.cat(tensors, dim=-1) for name, tensors in outputs.items()}

    def predict(self, noisy: torch.Tensor, timesteps: torch.Tensor, prompt: Tensors, extras: Tensors) -> torch.Tensor:
        with self._precision.autocast():
            noisy = noisy.to(self._precision.activations)
            return self.family.predict(self.denoiser, noisy, timesteps, prompt, extras).to(TRAINED)

    def _load(self) -> nn.ModuleDict:
        family, plan, memory = self.family, self.plan, self.memory
        names = (family.denoiser, *self._tokenizers)
        # First, so that a wrong file is refused before the large download.
        frozen_lora = self.training_adapter.read() if self.training_adapter else {}
        components = nn.ModuleDict(
            {name: load_weights(family.source, name, plan, family.blocks_in(name)) for name in names}
        )
        for trainable in self.trainables:
            trainable.attach(components[trainable.component])
        denoiser: Any = components[family.denoiser]
        if self.training_adapter:
            self.training_adapter.attach(denoiser, frozen_lora, plan)
        prepare_for_training(denoiser, family, plan, self._config)
        if self._config.attention == "xformers" and not self.xformers_fault:
            use_xformers(denoiser)
        block_names = {id(module): name for name, module in denoiser.named_modules()}
        denoiser.enable_gradient_checkpointing(partial(self._run_block, block_names))
        apply_fp32_blocks(self.fp32_blocks, components, family, plan)
        saves_memory = memory.checkpointed != frozenset() or memory.base_weights != "full"
        for module in _blocks(components).values():
            module.register_forward_pre_hook(stop_if_asked)
            # On a CPU, checkpointing and dequantizing leave gaps in the heap, which it would otherwise keep.
            if memory.is_forecast and saves_memory and not plan.machine.is_gpu:
                module.register_forward_pre_hook(return_freed_memory)
        return components

    def _run_block(self, names: Mapping[int, str], block: nn.Module, *args: Any) -> Any:
        """With activation checkpointing, if the memory plan says so at this moment."""
        if not self.memory.checkpoints(names[id(block)]):
            return block(*args)
        # By the backward pass, the adapters may be at another strength.
        states = [adapter.state for adapter in self.adapters]

        def forward(*args: Any) -> Any:
            with self._under(states):
                return block(*args)

        return checkpointed(self._precision, forward, *args)


def checkpointed(plan: Plan, block: Callable[..., Any], *args: Any) -> Any:
    # No block uses a global generator, and saving a GPU's generator state would synchronize with it.
    options: dict[str, Any] = {"preserve_rng_state": False, "context_fn": lambda: (nullcontext(), recomputing())}
    with plan.arithmetic.checkpointing():
        return checkpoint(block, *args, use_reentrant=False, **options)


def fuses_passes(config: Config, plan: Plan) -> bool:
    return plan.machine.is_gpu if config.compile is None else config.compile


def fuses_blocks(config: Config, plan: Plan) -> bool:
    """A fused block does its layers' matmuls and its attention itself, and knows only a plain LoRA."""
    may_use_xformers = config.attention == "xformers" and plan.activations == plan.compute
    is_plain_lora = config.adapter == "lora" and not config.adapter_dropout
    return fuses_passes(config, plan) and is_plain_lora and not may_use_xformers


def prepare_for_training(denoiser: nn.Module, family: Family, plan: Plan, config: Config) -> None:
    """For a denoiser that has its adapter."""
    cast_attention_inputs(denoiser)
    plan.arithmetic.prepare_attention(denoiser)
    if plan.compute != TRAINED:
        keep_16_bits(denoiser)
        share_inputs(denoiser)
    if fuses_passes(config, plan):
        fuse_passes(denoiser, family.fused_blocks if fuses_blocks(config, plan) else {})


def apply_fp32_blocks(blocks: Iterable[str], components: Any, family: Family, plan: Plan) -> None:
    """Run in fp32 these blocks of `components`, which once overflowed, if they could again under this plan."""
    for block in blocks if plan.can_overflow else ():
        if (name := block.partition(".")[0]) in components:
            run_in_fp32(block, components[name], plan, published_reader(family.source, name, plan))


_loaded: weakref.WeakSet[Model] = weakref.WeakSet()


def unload_models() -> None:
    while _loaded:
        _loaded.pop().unload()
        free_memory()


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, non_blocking=True)


def _blocks(components: nn.ModuleDict) -> dict[str, nn.Module]:
    return {name: block for key, model in components.items() for name, block in blocks_of(model, f"{key}.").items()}
