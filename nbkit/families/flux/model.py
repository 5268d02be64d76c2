"""FLUX.1 dev and schnell. Only dev is conditioned on a guidance value."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch.nn.functional import pad

from nbkit.families import double_stream
from nbkit.families.base import Family, patch_positions, to_latents, to_tokens
from nbkit.families.flux import DEV, SCHNELL, blocks
from nbkit.families.text import Clip, Prompt, TextEncoder, clip_key
from nbkit.loading.layouts import DENOISER_PREFIXES, FilePart, Layout, vae_key
from nbkit.loading.single_file import SingleFile
from nbkit.storage.checksummed import Tensors

# 512 tokens are the stock pipeline's default, for schnell too.
_T5 = TextEncoder("text_encoder_2", "tokenizer_2", positions=512, block_lists=("encoder.block",))
_PARTS = {
    "transformer": FilePart(DENOISER_PREFIXES, double_stream.transformer_key, double_stream.DEPTHS),
    "vae": FilePart(("vae.",), vae_key),
    "text_encoder": FilePart(("text_encoders.clip_l.transformer.",), clip_key),
    "text_encoder_2": FilePart(("text_encoders.t5xxl.transformer.",), _T5.file_key),
}
FLUX_DEV = Layout(DEV, "flux-1-dev", _PARTS, switches=("guidance_embeds",))
FLUX_SCHNELL = Layout(SCHNELL, "flux-1-schnell", _PARTS)


class Flux(Family):
    runs_in_forge = True
    text_encoders = (Clip("text_encoder", "tokenizer"), _T5)
    block_lists = ("transformer_blocks", "single_transformer_blocks")
    feed_forward = ("ff.net.0.proj", "ff.net.2")
    fused_blocks: ClassVar = {
        "FluxTransformerBlock": blocks.double_block,
        "FluxSingleTransformerBlock": blocks.single_block,
    }
    patch = 2
    new_tokens_caveat = (
        "ComfyUI reads FLUX's new tokens in another way than diffusers, so they may have less effect there."
    )

    @property
    def guided(self) -> bool:
        return self.denoiser_config.get("guidance_embeds", False)

    @property
    def layout(self) -> Layout:
        return FLUX_DEV if self.guided else FLUX_SCHNELL

    @property
    def is_distilled(self) -> bool:
        return self.source.index.get("is_distilled", not self.guided)

    def usual_training_adapter(self) -> str | None:
        """It undoes schnell's distillation, and not that of a fast descendant of dev."""
        return None if self.guided else super().usual_training_adapter()

    def encode_text(self, name: str, encoder: Any, ids: torch.Tensor, prompts: Sequence[Prompt]) -> Tensors:
        if name == "text_encoder":
            return {"pooled_prompt_embeds": encoder(ids).pooler_output}
        return {"prompt_embeds": encoder(ids).last_hidden_state}

    def prompt_shapes(self, windows: int) -> dict[str, tuple[int, ...]]:
        return {
            "prompt_embeds": (self.text_encoders[1].positions, self.denoiser_config["joint_attention_dim"]),
            "pooled_prompt_embeds": (self.denoiser_config["pooled_projection_dim"],),
        }

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompt: Tensors, extras: Tensors
    ) -> torch.Tensor:
        # A position is (0, row, column) for a patch, and all zeros for a text token.
        positions = pad(patch_positions(noisy), (1, 0))
        output = denoiser(
            hidden_states=to_tokens(noisy),
            encoder_hidden_states=prompt["prompt_embeds"],
            pooled_projections=prompt["pooled_prompt_embeds"],
            timestep=timesteps / 1000,
            img_ids=positions,
            txt_ids=positions.new_zeros(prompt["prompt_embeds"].shape[1], 3),
            guidance=extras["guidance"] if self.guided else None,
        ).sample
        return to_latents(output, noisy)

    @classmethod
    def layout_of(cls, file: SingleFile) -> Layout | None:
        has_blocks = file.has_key(r"double_blocks\.0\.img_mod\.lin\.weight|transformer_blocks\.0\.ff_context\.net")
        if not (has_blocks and file.has_key(r"vector_in\.in_layer|(^|\.)x_embedder\.weight")):
            return None
        return FLUX_DEV if file.has_key(r"guidance_(in|embedder)\.") else FLUX_SCHNELL

    def model_spec(self) -> dict[str, str]:
        return super().model_spec() | {"implementation": "https://github.com/black-forest-labs/flux"}

    def kohya_metadata(self) -> dict[str, object]:
        return super().kohya_metadata() | {"base_model_version": "flux1", "v2": False}

    def single_file_code(self, location: str) -> str:
        if self.quantization_in_files(self.denoiser) == "gguf":
            location += ", quantization_config=diffusers.GGUFQuantizationConfig()"
        return (
            f"transformer = diffusers.FluxTransformer2DModel.from_single_file({location})\n"
            f'pipeline = diffusers.DiffusionPipeline.from_pretrained("{self.layout.original}", transformer=transformer)'
        )
