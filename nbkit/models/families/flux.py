"""FLUX.1 dev and schnell. Only dev is conditioned on a guidance value."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle

from nbkit.config.recipe import Recipe
from nbkit.models.families.base import Family, Tensors
from nbkit.models.original_names import FLUX_DEV, FLUX_SCHNELL, Layout
from nbkit.models.prompts import WINDOW, Prompt, token_ids

# The stock pipeline's default, for schnell too.
T5_TOKENS = 512


class Flux(Family):
    title = "FLUX.1"
    denoiser = "transformer"
    text_encoders = ("text_encoder", "text_encoder_2")
    objective = "flow_matching"
    patch = 2

    @property
    def guided(self) -> bool:
        return self.denoiser_config.get("guidance_embeds", False)

    @property
    def layout(self) -> Layout:
        return FLUX_DEV if self.guided else FLUX_SCHNELL

    def token_limits(self) -> dict[str, int]:
        return {"text_encoder": WINDOW, "text_encoder_2": T5_TOKENS - 1}

    def recipe(self) -> Recipe:
        return Recipe(
            resolution=512,
            target_layers=("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"),
            sample_steps=20 if self.guided else 4,
            sample_guidance=3.5 if self.guided else 0.0,
            steps=1000,
            learning_rate=2e-4,
        )

    def encode_text(self, name: str, tokenizer: Any, encoder: Any, prompts: Sequence[Prompt]) -> Tensors:
        if name == "text_encoder":
            return {"pooled_prompt_embeds": encoder(token_ids(tokenizer, encoder, prompts)).pooler_output}
        return {"prompt_embeds": encoder(token_ids(tokenizer, encoder, prompts, T5_TOKENS)).last_hidden_state}

    def prompt_shapes(self, windows: int) -> dict[str, tuple[int, ...]]:
        return {
            "prompt_embeds": (T5_TOKENS, self.denoiser_config["joint_attention_dim"]),
            "pooled_prompt_embeds": (self.denoiser_config["pooled_projection_dim"],),
        }

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompt: Tensors, extras: Tensors
    ) -> torch.Tensor:
        patches = pixel_unshuffle(noisy, self.patch)
        rows, columns = (torch.arange(length, device=noisy.device) for length in patches.shape[2:])
        # A position is (0, row, column) for a patch, and all zeros for a text token.
        positions = pad(torch.cartesian_prod(rows, columns), (1, 0))
        output = denoiser(
            hidden_states=patches.flatten(2).transpose(1, 2),
            encoder_hidden_states=prompt["prompt_embeds"],
            pooled_projections=prompt["pooled_prompt_embeds"],
            timestep=timesteps / 1000,
            img_ids=positions,
            txt_ids=positions.new_zeros(prompt["prompt_embeds"].shape[1], 3),
            guidance=extras["guidance"] if self.guided else None,
        ).sample
        return pixel_shuffle(output.transpose(1, 2).reshape(patches.shape), self.patch)
