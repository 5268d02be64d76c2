"""Stable Diffusion XL: a second text encoder, and conditioning on each image's size and crop."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from nbkit.config.hyperparameters import Hyperparameters
from nbkit.families.sd import LDM_PARTS, StableDiffusion, has_unet
from nbkit.families.text import Clip, Prompt, clip_key, open_clip_key, side_by_side
from nbkit.loading.single_file import FilePart, Layout, SingleFile
from nbkit.storage.checksummed import Tensors

SDXL = Layout(
    "stabilityai/stable-diffusion-xl-base-1.0",
    "stable-diffusion-xl-v1-base",
    LDM_PARTS
    | {
        "text_encoder": FilePart(("conditioner.embedders.0.transformer.",), clip_key),
        "text_encoder_2": FilePart(("conditioner.embedders.1.model.",), open_clip_key),
    },
)


class StableDiffusionXL(StableDiffusion):
    title = "SDXL"
    pipeline_name = "StableDiffusionXLPipeline"
    text_encoders = (Clip("text_encoder", "tokenizer"), Clip("text_encoder_2", "tokenizer_2"))

    @property
    def layout(self) -> Layout:
        return SDXL

    def defaults(self) -> Hyperparameters:
        return replace(super().defaults(), sample_guidance=5.0)

    def pipeline_options(self) -> dict[str, Any]:
        return {"force_zeros_for_empty_prompt": self.negative_prompt() is None}

    def negative_prompt(self) -> str | None:
        return None if self.source.index.get("force_zeros_for_empty_prompt", True) else ""

    def encode_text(self, name: str, encoder: Any, ids: torch.Tensor, prompts: Sequence[Prompt]) -> Tensors:
        output = encoder(ids, output_hidden_states=True)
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

    @classmethod
    def layout_of(cls, file: SingleFile) -> Layout | None:
        return SDXL if has_unet(file) and file.has_key(r"label_emb\.0\.0") else None

    def kohya_metadata(self) -> dict[str, object]:
        return super().kohya_metadata() | {"base_model_version": "sdxl_base_v1-0"}
