"""The model as it is being trained: the denoiser, and any text encoders that learn, with their trained tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from nbkit.data.sampler import Draw
from nbkit.models.adapter import without_adapter
from nbkit.models.attention import use_xformers
from nbkit.models.blocks import blocks_of, run_in_fp32
from nbkit.models.families.base import Tensors
from nbkit.models.loading import load_weights
from nbkit.models.precision import TRAINED, match_queries_to_values
from nbkit.models.prompts import Prompt
from nbkit.models.resident import Resident
from nbkit.training.batches import Batch, make_batch
from nbkit.training.encoding import Encoded
from nbkit.training.interrupts import stop_if_asked
from nbkit.training.setup import Setup


class LiveModel:
    """Loads on first use. `prompts` are all that it will be given."""

    def __init__(self, setup: Setup, encoded: Encoded, prompts: Sequence[Prompt]) -> None:
        self.setup, self._encoded = setup, encoded
        self._family, self._plan = setup.family, setup.plan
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

    def loss(self, draws: Sequence[Draw], text_learns: bool) -> torch.Tensor:
        """This batch's share of the step's loss."""
        return self.losses(draws, text_learns).sum() * (draws[0].weight / self.setup.sampler.samples_per_step)

    def losses(self, draws: Sequence[Draw], text_learns: bool) -> torch.Tensor:
        self.components()
        for adapter in self.setup.weights.adapters:
            adapter.sample_seeds = [draw.seed for draw in draws]
        with torch.set_grad_enabled(text_learns), self._plan.autocast():
            prompt = self.prompt([self.setup.prompter.caption(draw.caption) for draw in draws])
        batch = make_batch(draws, self._encoded, prompt, self.setup.config, self._plan.device)
        return self.setup.objective.losses(batch, self)

    def add_prompt(self, prompt: Prompt) -> None:
        """The model makes way for each frozen encoder that has not seen it, and loads again when next used."""
        self._encode([*self._prompts, prompt])
        self._prompts.append(prompt)

    def prompt(self, prompts: Sequence[Prompt]) -> Tensors:
        """The pipeline's arguments in place of these prompts."""
        components, tokenizers = self.components(), self.setup.tokenizers
        shares = [
            self._family.encode_text(name, tokenizers[name], components[name], prompts)
            if name in tokenizers
            else self._encoded.texts(name, prompts)
            for name in self._family.text_encoders
        ]
        dtype = self._plan.components[self._family.denoiser].storage
        return {
            name: torch.cat([share[name].to(self._plan.device, dtype) for share in shares if name in share], dim=-1)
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

    def _encode(self, prompts: Sequence[Prompt]) -> None:
        for name in self._family.text_encoders:
            if name not in self.setup.tokenizers:
                self._encoded.add_texts(name, prompts)

    def _load(self) -> torch.nn.ModuleDict:
        family, setup = self._family, self.setup
        # The frozen encoders come and go before the denoiser arrives.
        self._encode(self._prompts)
        self._encoded.add_images(setup.images())

        names = (family.denoiser, *setup.tokenizers)
        components = torch.nn.ModuleDict({name: load_weights(family.source, name, self._plan) for name in names})
        for part in setup.weights.parts:
            part.attach(components[part.component])
        denoiser: Any = components[family.denoiser]
        match_queries_to_values(denoiser)
        if setup.uses_xformers:
            use_xformers(denoiser)
        if setup.recipe.gradient_checkpointing:
            denoiser.enable_gradient_checkpointing()
        for name in setup.fp32_blocks if self._plan.can_overflow else ():
            if (component := name.partition(".")[0]) in components:
                run_in_fp32(name, components[component], family.source, self._plan)
        for block in _blocks(components).values():
            block.register_forward_pre_hook(stop_if_asked)
        return components


def _blocks(components: torch.nn.ModuleDict) -> dict[str, torch.nn.Module]:
    return {
        name: block for component, model in components.items() for name, block in blocks_of(model, component).items()
    }
