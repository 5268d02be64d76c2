"""Stable Diffusion 1.x and 2.x."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch

from nbkit import demo
from nbkit.config.recipe import Recipe
from nbkit.errors import Error
from nbkit.models.families.base import FEED_FORWARD, Family, Tensors
from nbkit.models.original_names import SD1, SD2, Layout
from nbkit.models.prompts import Prompt, side_by_side, token_ids
from nbkit.models.source import ModelSource

PREDICTIONS = ("epsilon", "v_prediction")


class StableDiffusion(Family):
    title = "SD 1.x or 2.x"
    denoiser = "unet"
    text_encoders: ClassVar[tuple[str, ...]] = ("text_encoder",)
    objective = "denoising"
    reads_long_captions = True
    convolutions = ("conv1", "conv2", "conv_shortcut", "downsamplers.0.conv", "upsamplers.0.conv")

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        if self.denoiser_config.get("time_cond_proj_dim"):
            self.refuse("it is distilled for a few steps")
        if source.index["scheduler"][1].startswith(("EDM", "FlowMatch")):
            self.refuse(f"it was trained for {source.index['scheduler'][1]}")
        if (prediction := source.config("scheduler").get("prediction_type", "epsilon")) not in PREDICTIONS:
            self.refuse(f"its prediction type is {prediction}")

    @property
    def layout(self) -> Layout:
        return SD2 if self.denoiser_config.get("use_linear_projection") else SD1

    def skipped_layers(self, clip_skip: int | None) -> int:
        if clip_skip and clip_skip - 1 > (layers := self.source.config("text_encoder")["num_hidden_layers"]):
            raise Error(f"clip_skip is {clip_skip}, and this model's text encoder has {layers} layers. Lower it.")
        # SD 2 and SDXL were trained on the last layer but one.
        return max(0, (clip_skip or 0) - (1 if self.layout is SD1 else 2))

    def recipe(self) -> Recipe:
        recipe = Recipe(
            resolution=self.denoiser_config["sample_size"] * self.vae_scale,
            target_layers=("to_q", "to_k", "to_v", "to_out.0"),
            sample_steps=25,
            sample_guidance=7.5,
        )
        return replace(recipe, **demo.RECIPE) if self.source.name == demo.NAME else recipe

    def distillation_recipe(self) -> Recipe:
        """The layers are those that Luo et al. (2023) adapted for LCM-LoRA."""
        recipe = self.recipe()
        others = ("proj_in", "proj_out", *FEED_FORWARD, "time_emb_proj")
        layers = (*recipe.target_layers, *self.convolutions, *others)
        recipe = replace(recipe, steps=3000, target_layers=layers, sample_steps=4, sample_guidance=1.0)
        return replace(recipe, **demo.LCM_RECIPE) if self.source.name == demo.NAME else recipe

    def pipeline_options(self) -> dict[str, Any]:
        return {"requires_safety_checker": False}

    def negative_prompt(self) -> str | None:
        return ""

    def encode_text(self, name: str, tokenizer: Any, encoder: Any, prompts: Sequence[Prompt]) -> Tensors:
        output = encoder(token_ids(tokenizer, encoder, prompts), output_hidden_states=True)
        states = output.last_hidden_state
        if skipped := prompts[0].skipped:
            states = getattr(encoder, "text_model", encoder).final_layer_norm(output.hidden_states[-1 - skipped])
        return {"prompt_embeds": side_by_side(states, prompts)}

    def prompt_shapes(self, windows: int) -> dict[str, tuple[int, ...]]:
        positions = self.source.config("text_encoder")["max_position_embeddings"]
        return {"prompt_embeds": (positions * windows, self.denoiser_config["cross_attention_dim"])}

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompt: Tensors, extras: Tensors
    ) -> torch.Tensor:
        return denoiser(noisy, timesteps, prompt["prompt_embeds"]).sample
