"""FLUX.2 klein. For an edit, the tokens of each reference image follow those of the noisy one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from diffusers.pipelines.flux2.image_processor import Flux2ImageProcessor
from PIL import Image
from torch.nn.functional import pad

from nbkit.families import double_stream
from nbkit.families.base import patch_positions, references_in, to_latents, to_tokens, transformer_layout
from nbkit.families.klein import BASE_4B, BASE_9B, DISTILLED_4B, DISTILLED_9B, blocks
from nbkit.families.patch_vae import WithPatchVae
from nbkit.families.qwen import Qwen, hidden_states
from nbkit.families.text import Prompt
from nbkit.loading.layouts import ComponentConfig, FileKey, Layout, rewritten
from nbkit.loading.single_file import SingleFile
from nbkit.storage.checksummed import Tensors

# The encoder's layers that the stock pipeline reads. diffusers' training script takes others by default.
_TEXT_LAYERS = (9, 18, 27)
# The first coordinate of the nth reference's positions is n times this.
_REFERENCE_TIME = 10
_BLOCKS_OF_4B = 5
_TO_SHARED = {
    r"^time_guidance_embed": "time_text_embed",
    r"linear_in": "net.0.proj",
    r"linear_out": "net.2",
    r"attn\.to_out\.weight": "proj_out.weight",
}
_OWN = {r"(modulation\w*)\.linear": r"\1.lin", r"single_transformer(.+)attn\.to_qkv_mlp_proj": r"single\1linear1"}


def _transformer_key(name: str, config: ComponentConfig) -> FileKey:
    """Most layers have the name of their counterpart in `double_stream`."""
    own = rewritten(name, _OWN)
    return FileKey(own) if own != name else double_stream.transformer_key(rewritten(name, _TO_SHARED), config)


_LAYOUT = transformer_layout(BASE_4B, "Flux.2-klein", _transformer_key, double_stream.DEPTHS)


class _AnySizeProcessor(Flux2ImageProcessor):
    """The stock one refuses a reference with a side under 64 px, or eight times the other, which training takes."""

    @staticmethod
    def check_image_input(image: Image.Image, *args: Any, **kwargs: Any) -> Image.Image:
        return image


class Klein(WithPatchVae):
    layout = _LAYOUT
    # The transformer attends to the padding, so it stays.
    text_encoders = (Qwen(special_tokens=12, thinking=False, kept_layers=len(_TEXT_LAYERS)),)
    block_lists = ("transformer_blocks", "single_transformer_blocks")
    fused_blocks: ClassVar = {
        "Flux2TransformerBlock": blocks.double_block,
        "Flux2SingleTransformerBlock": blocks.single_block,
    }

    def timestep_shift(self, tokens: int) -> float:
        """Its logarithm rises from 0.5 at 256 px to 1.15 at 1024 px."""
        return math.exp(0.5 + 0.65 * (tokens - 256) / (4096 - 256))

    def pipeline_options(self) -> dict[str, Any]:
        return {"is_distilled": self.is_distilled}

    def generate(self, pipeline: Any, on_step: Callable[[int, torch.Tensor], None], **arguments: Any) -> Image.Image:
        pipeline.image_processor = _AnySizeProcessor(vae_scale_factor=pipeline.image_processor.config.vae_scale_factor)
        return super().generate(pipeline, on_step, **arguments)

    def negative_prompt(self) -> str | None:
        return None if self.is_distilled else ""

    def encode_text(self, name: str, encoder: Any, ids: Tensors, prompts: Sequence[Prompt]) -> Tensors:
        return {"prompt_embeds": torch.cat(hidden_states(encoder, ids, _TEXT_LAYERS), dim=-1)}

    def prompt_shapes(self, windows: int) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (self.text_encoders[0].positions, self.denoiser_config["joint_attention_dim"])}

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompt: Tensors, extras: Tensors
    ) -> torch.Tensor:
        # A position is (time, row, column, 0) for a patch, and (0, 0, 0, number) for a text token.
        tokens, places = to_tokens(noisy), pad(patch_positions(noisy), (0, 1))
        count, text = tokens.shape[1], prompt["prompt_embeds"]
        positions = pad(places, (1, 0))
        for number, reference in enumerate(references_in(extras, noisy.dtype), start=1):
            tokens = torch.cat([tokens, to_tokens(reference)], dim=1)
            positions = torch.cat([positions, pad(places, (1, 0), value=number * _REFERENCE_TIME)])
        output = denoiser(
            hidden_states=tokens,
            encoder_hidden_states=text,
            timestep=timesteps / 1000,
            img_ids=positions,
            txt_ids=pad(torch.arange(text.shape[1], device=text.device)[:, None], (3, 0)),
        ).sample
        return to_latents(output[:, :count], noisy)

    @property
    def _size(self) -> str:
        return "9b" if self.denoiser_config["num_layers"] > _BLOCKS_OF_4B else "4b"

    def model_spec(self) -> dict[str, str]:
        return {"architecture": f"{_LAYOUT.spec_name}-{self._size}"}

    def kohya_metadata(self) -> dict[str, object]:
        return super().kohya_metadata() | {"base_model_version": f"flux_2_klein_{self._size}"}

    def sample_code(self, arguments: dict[str, Any], ending: str = ".images[0]") -> str:
        if negative := arguments.pop("negative_prompt", None):
            arguments["negative_prompt_embeds"] = f"pipeline.encode_prompt({negative})[0]"
        return super().sample_code(arguments, ending)

    @classmethod
    def layout_of(cls, file: SingleFile) -> Layout | None:
        # FLUX.2-dev has the same layers, and takes a guidance value.
        if not file.has_key(r"double_stream_modulation_img\.") or file.has_key(r"guidance_(in|embedder)\."):
            return None
        is_9b = file.has_key(r"(double|(^|\.)transformer)_blocks\.7\.")
        base, distilled = (BASE_9B, DISTILLED_9B) if is_9b else (BASE_4B, DISTILLED_4B)
        return replace(_LAYOUT, original=base, distilled=distilled)
