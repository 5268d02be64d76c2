"""Stable Diffusion XL: a second text encoder, and conditioning on each image's size and crop."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from nbkit.config.recipe import Recipe
from nbkit.models.families.base import Tensors
from nbkit.models.families.sd import StableDiffusion
from nbkit.models.original_names import SDXL, Layout
from nbkit.models.prompts import Prompt, side_by_side, token_ids


class StableDiffusionXL(StableDiffusion):
    title = "SDXL"
    text_encoders = clip_encoders = ("text_encoder", "text_encoder_2")

    @property
    def layout(self) -> Layout:
        return SDXL

    def recipe(self) -> Recipe:
        return replace(super().recipe(), sample_guidance=5.0)

    def pipeline_options(self) -> dict[str, Any]:
        return {"force_zeros_for_empty_prompt": self.negative_prompt() is None}

    def negative_prompt(self) -> str | None:
        return None if self.source.index.get("force_zeros_for_empty_prompt", True) else ""

    def encode_text(self, name: str, tokenizer: Any, encoder: Any, prompts: Sequence[Prompt]) -> Tensors:
        output = encoder(token_ids(tokenizer, encoder, prompts), output_hidden_states=True)
        pooled = {"pooled_prompt_embeds": output.text_embeds[:: prompts[0].windows]} if name == "text_encoder_2" else {}
        return {"prompt_embeds": side_by_side(output.hidden_states[-2 - prompts[0].skipped], prompts), **pooled}

    def prompt_shapes(self, windows: int) -> dict[str, tuple[int, ...]]:
        pooled = (self.source.config("text_encoder_2")["projection_dim"],)
        return super().prompt_shapes(windows) | {"pooled_prompt_embeds": pooled}

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompt: Tensors, extras: Tensors
    ) -> torch.Tensor:
        added = {"text_embeds": prompt["pooled_prompt_embeds"], "time_ids": extras["framing"]}
        return denoiser(noisy, timesteps, prompt["prompt_embeds"], added_cond_kwargs=added).sample
