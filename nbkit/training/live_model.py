"""The model as it is being trained: the denoiser, and any text encoders that learn, with their trained tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from nbkit.data.sampler import Draw
from nbkit.models.adapter import without_adapter
from nbkit.models.attention import use_xformers
from nbkit.models.blocks import blocks_of, run_in_fp32
from nbkit.models.families.base import Tensors
from nbkit.models.loading import load_weights
from nbkit.models.precision import TRAINED, narrow_attention
from nbkit.models.prompts import Prompt
from nbkit.models.recomputing import compile_repeated_blocks, recompute
from nbkit.models.resident import Resident, free_memory, return_freed_memory
from nbkit.training.batches import Batch, Inputs, make_inputs, send
from nbkit.training.encoding import Encoded
from nbkit.training.events import Note, Report
from nbkit.training.fitting.fitter import Phase, is_out_of_memory
from nbkit.training.interrupts import stop_if_asked
from nbkit.training.setup import Setup

T = TypeVar("T")


class LiveModel:
    """Loads on first use. `prompts` are all that it will be given."""

    def __init__(self, setup: Setup, encoded: Encoded, prompts: Sequence[Prompt], report: Report) -> None:
        self.setup, self._encoded, self._report = setup, encoded, report
        self._family, self._plan = setup.family, setup.plan
        self._prefetched: dict[tuple[Draw, ...], Inputs] = {}
        self._prompts = list(filter(None, dict.fromkeys([*prompts, setup.prompter.negative()])))
        self._resident = Resident(self._load)

    def components(self) -> torch.nn.ModuleDict:
        return self._resident.get()

    @property
    def denoiser(self) -> Any:
        return self.components()[self._family.denoiser]

    def blocks(self) -> dict[str, torch.nn.Module]:
        return _blocks(self.components())

    def run_in_fp32(self, block: str) -> None:
        components = self.components()
        self.setup.fp32_blocks.append(block)
        run_in_fp32(block, components[block.partition(".")[0]], self._family.source, self._plan)

    def unload(self) -> None:
        self._resident.release()

    def with_room(self, phase: Phase, action: Callable[[], T]) -> T:
        """Do it, and again under the next plan for as long as memory runs out. It must change nothing that lasts."""
        fitter = self.setup.fitter
        while True:
            try:
                return action()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # Only out here has the traceback let go of the activations.
            self.setup.weights.clear_gradients()
            free_memory()
            stored = fitter.fit.base_weights
            self._report(Note(fitter.shrink(phase)))
            if fitter.fit.base_weights != stored:
                self.unload()

    def passes(self, batches: Iterable[list[Draw]]) -> list[list[Draw]]:
        size = self.setup.fitter.fit.pass_size
        return [draws[start : start + size] for draws in batches for start in range(0, len(draws), size)]

    def prefetch(self, passes: Iterable[Sequence[Draw]]) -> None:
        """Have the host prepare these while the device is busy."""
        self._prefetched = {tuple(draws): self._inputs(draws) for draws in passes}

    def loss(self, draws: Sequence[Draw], text_learns: bool) -> torch.Tensor:
        """This batch's share of the step's loss."""
        return self.losses(draws, text_learns).sum() * (draws[0].weight / self.setup.sampler.samples_per_step)

    def losses(self, draws: Sequence[Draw], text_learns: bool) -> torch.Tensor:
        self.components()
        for adapter in self.setup.weights.adapters:
            adapter.sample_seeds = [draw.seed for draw in draws]
        inputs = self._prefetched.pop(tuple(draws), None) or self._inputs(draws)
        with torch.set_grad_enabled(text_learns), self._plan.autocast():
            prompt = self.prompt([self.setup.prompter.caption(draw.caption) for draw in draws], inputs.texts)
        return self.setup.objective.losses(inputs.batch(prompt, self._plan.device), self)

    def add_prompt(self, prompt: Prompt) -> None:
        """A loaded model stays: the frozen encoders pass through a layer at a time, beside it."""
        self._encode([*self._prompts, prompt], beside_the_model=self._resident.is_loaded)
        self._prompts.append(prompt)

    def prompt(self, prompts: Sequence[Prompt], cached: dict[str, Tensors] | None = None) -> Tensors:
        """The pipeline's arguments in place of these prompts."""
        components, tokenizers = self.components(), self.setup.tokenizers
        cached = self._cached(prompts) if cached is None else cached
        shares = [
            self._family.encode_text(name, tokenizers[name], components[name], prompts)
            if name in tokenizers
            else cached[name]
            for name in self._family.text_encoders
        ]
        dtype = self._plan.components[self._family.denoiser].storage
        sent = [{name: send(tensor, self._plan.device).to(dtype) for name, tensor in each.items()} for each in shares]
        return {
            name: torch.cat([share[name] for share in sent if name in share], dim=-1)
            for name in {name for share in shares for name in share}
        }

    def predict(self, batch: Batch, noisy: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
        with self._plan.autocast():
            noisy = noisy.to(self._plan.compute)
            return self._family.predict(self.denoiser, noisy, timesteps, batch.prompt, batch.extras).to(TRAINED)

    @torch.no_grad()
    def teach(self, batch: Batch, noisy: torch.Tensor, timesteps: torch.Tensor, guidance: torch.Tensor) -> torch.Tensor:
        if (negative := self.setup.prompter.negative()) is None:
            unprompted = {name: torch.zeros_like(tensor) for name, tensor in batch.prompt.items()}
        else:
            unprompted = self.prompt([negative] * len(noisy))
        with without_adapter(self.denoiser):
            unguided = self.predict(replace(batch, prompt=unprompted), noisy, timesteps)
            return torch.lerp(unguided, self.predict(batch, noisy, timesteps), guidance)

    def _frozen_encoders(self) -> list[str]:
        return [name for name in self._family.text_encoders if name not in self.setup.tokenizers]

    def _cached(self, prompts: Sequence[Prompt]) -> dict[str, Tensors]:
        return {name: self._encoded.texts(name, prompts) for name in self._frozen_encoders()}

    def _inputs(self, draws: Sequence[Draw]) -> Inputs:
        texts = self._cached([self.setup.prompter.caption(draw.caption) for draw in draws])
        return make_inputs(draws, self._encoded, texts, self.setup.config, self._plan.device)

    def _encode(self, prompts: Sequence[Prompt], beside_the_model: bool = False) -> None:
        for name in self._frozen_encoders():
            is_streamed = beside_the_model or name in self.setup.fitter.fit.streamed
            self._encoded.add_texts(name, prompts, is_streamed)

    def _load(self) -> torch.nn.ModuleDict:
        family, setup = self._family, self.setup
        self._plan, fitter = setup.plan, setup.fitter
        # The frozen encoders come and go before the denoiser arrives.
        self._encode(self._prompts)
        self._encoded.add_images(setup.images())

        names = (family.denoiser, *setup.tokenizers)
        components = torch.nn.ModuleDict({name: load_weights(family.source, name, self._plan) for name in names})
        for part in setup.weights.parts:
            part.attach(components[part.component])
        denoiser: Any = components[family.denoiser]
        narrow_attention(denoiser)
        if setup.uses_xformers:
            use_xformers(denoiser)
        recompute(denoiser, lambda block: fitter.fit.recomputed is None or block in fitter.fit.recomputed)
        if fitter.compiles:
            compile_repeated_blocks(denoiser)
        for name in setup.fp32_blocks if self._plan.can_overflow else ():
            if (component := name.partition(".")[0]) in components:
                run_in_fp32(name, components[component], family.source, self._plan)
        saves_memory = fitter.fit.recomputed != frozenset() or fitter.fit.base_weights != "full"
        for block in _blocks(components).values():
            block.register_forward_pre_hook(stop_if_asked)
            # On a CPU, what recomputing and unpacking free lies between tensors that stay, and the heap would keep it.
            if fitter.is_forecast and saves_memory and not self._plan.machine.is_gpu:
                block.register_forward_pre_hook(return_freed_memory)
        return components


def _blocks(components: torch.nn.ModuleDict) -> dict[str, torch.nn.Module]:
    return {
        name: block for component, model in components.items() for name, block in blocks_of(model, component).items()
    }
