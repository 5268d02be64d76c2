"""FLUX 3 klein. Its text, its image and an edit's references each have blocks of their own before the joint ones.

diffusers has only a modular pipeline for it. That starts with a prompt upsampler of 19 GB, which nbkit leaves out.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import diffusers
import torch
from diffusers.image_processor import VaeImageProcessor
from PIL import Image
from torch.nn.functional import pad

from nbkit.config import Config
from nbkit.families.base import patch_positions, references_in, to_latents, to_tokens
from nbkit.families.facts import Facts
from nbkit.families.flux3 import BASE, DISTILLED, SHIFT, blocks
from nbkit.families.modular import Modular
from nbkit.families.patch_vae import WithPatchVae
from nbkit.families.qwen import Qwen, hidden_states
from nbkit.families.qwen_vl import Qwen3VLProcessor
from nbkit.families.text import Prompt
from nbkit.loading.components import pipeline_class
from nbkit.loading.layouts import DENOISER_PREFIXES, ComponentConfig, FileKey, FilePart, Layout, rewritten
from nbkit.loading.single_file import SingleFile
from nbkit.loading.source import ModelSource
from nbkit.storage.checksummed import Tensors
from nbkit.workarounds import wrap_method

_TEXT_LAYERS = range(4, 33, 4)
# A text is padded to a multiple of this, and the transformer attends to the padding.
_WINDOW = 80
_RULES = {
    r"^x_embedders": "emb_in",
    r"^context_embedder": "txt_in",
    r"^mode_blocks": "content_mode_blocks",
    r"^single_transformer_": "single_",
    r"^target_timestep_embedder": "ref_time_in",
    r"^timestep_embedder": "time_in",
    r"linear_1": "in_layer",
    r"linear_2": "out_layer",
    r"(modulations\.\w+)\.linear": r"\1.lin",
    r"attn\.to_([qkv])\.": r"\1_proj.",
    r"attn\.to_out\.0": "attn_out",
    r"attn\.norm_q\.weight": "norm.query_norm.scale",
    r"attn\.norm_k\.weight": "norm.key_norm.scale",
    r"ff\.linear": "mlp",
    r"^norm_out\.linear": "final_layer.image.adaLN_modulation.1",
    r"^proj_out": "final_layer.image.linear",
}


def _transformer_key(name: str, config: ComponentConfig) -> FileKey:
    """Quantized files fuse the queries, keys and values."""
    key, letter = rewritten(name, _RULES), re.search(r"to_([qkv])\.", name)
    fused = (FileKey(key.replace(f"{letter[1]}_proj", "qkv"), ("qkv".index(letter[1]), 3)),) if letter else ()
    return FileKey(key, swapped=name.startswith("norm_out."), otherwise=fused)


_DEPTHS = {"num_layers": "txt_mode_blocks", "num_single_layers": "single_(transformer_)?blocks"}
_PART = FilePart(DENOISER_PREFIXES, _transformer_key, _DEPTHS, has_plain_nvfp4=True)
_LAYOUT = Layout(BASE, "flux-3-klein", {"transformer": _PART})


def _padded(tokens: int) -> int:
    return math.ceil(tokens / _WINDOW) * _WINDOW


@dataclass(frozen=True)
class _InWindows(Qwen):
    def tokenized(self, tokenizer: Any, text: str) -> dict[str, list[int]]:
        turn = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        options = {"truncation": True, "max_length": self.positions, "padding_side": "right"}
        return tokenizer(turn, padding=True, pad_to_multiple_of=_WINDOW, **options)


def _as_it_is(_: object, image: Image.Image, **__: object) -> tuple[torch.Tensor, dict[str, None]]:
    return VaeImageProcessor(do_resize=False).preprocess(image), {"reference_crop": None}


class Flux3(Modular, WithPatchVae):
    classes = (Qwen3VLProcessor,)
    layout, exports_pefts_spelling = _LAYOUT, True
    scheduler_config: ClassVar = {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": SHIFT}
    text_encoders = (_InWindows(positions=13 * _WINDOW, special_tokens=8, is_ragged=True, kept_layers=8),)
    block_lists = ("txt_mode_blocks", "mode_blocks", "single_transformer_blocks")
    fused_blocks: ClassVar = {
        "Flux3Modulation": blocks.modulation,
        "Flux3ModeTransformerBlock": blocks.mode_block,
        "Flux3SingleTransformerBlock": blocks.single_block,
    }
    pipeline_caveat = "It has no prompt upsampler, so with diffusers alone, first take that step out of the blocks."

    def __init__(self, facts: Facts, source: ModelSource, config: Config) -> None:
        super().__init__(facts, source, config)
        # A distilled file may have the base model's index.
        if self.is_distilled:
            source.index["_class_name"] = facts.distilled_pipeline_name
            source.index["_blocks_class_name"] = "Flux3DistilledAutoBlocks"

    @property
    def is_distilled(self) -> bool:
        return self.denoiser_config.get("flow_map", False)

    def negative_prompt(self) -> str | None:
        return None if self.is_distilled else ""

    def encode_text(self, name: str, encoder: Any, ids: Tensors, prompts: Sequence[Prompt]) -> Tensors:
        mask = ids["attention_mask"]
        inputs = ids | {"position_ids": torch.where(mask.bool(), mask.cumsum(dim=1) - 1, 1)}
        return {"prompt_embeds": torch.cat(hidden_states(encoder, inputs, _TEXT_LAYERS), dim=-1)}

    def prompt_shapes(self, windows: int) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (_padded(windows), self.denoiser_config["joint_attention_dim"])}

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompt: Tensors, extras: Tensors
    ) -> torch.Tensor:
        # A position is (0, row / 2, column / 2, 0) for a patch, and ends in -1, -2 and so on for a reference's.
        places, text, more = pad(patch_positions(noisy) / 2, (1, 0)), prompt["prompt_embeds"], {}
        if references := references_in(extras, noisy.dtype):
            more["image_cond_hidden_states"] = torch.cat([*map(to_tokens, references)], dim=1)
            more["image_cond_ids"] = torch.cat([pad(places, (0, 1), value=-1 - at) for at in range(len(references))])
        if self.is_distilled:
            # It predicts the mean velocity up to this time.
            more["target_timestep"] = timesteps / 1000
        text_places = pad(torch.arange(text.shape[1], device=text.device)[:, None], (3, 0))
        output = denoiser(to_tokens(noisy), text, timesteps / 1000, pad(places, (0, 1)), text_places, **more)
        return to_latents(output.sample, noisy)

    def modular_pipeline(self, components: Mapping[str, Any]) -> Any:
        steps = diffusers.Flux3DistilledAutoBlocks() if self.is_distilled else diffusers.Flux3AutoBlocks()
        del steps.sub_blocks["prompt_upsampler"]
        if "text_encoder" not in components:
            del steps.sub_blocks["text_encoder"]
            # The pipeline's own switch does not reach loops that lie this deep.
            for workflow in steps.sub_blocks["denoise"].sub_blocks.values():
                workflow.sub_blocks["denoise"].set_progress_bar_config(disable=True)
        return pipeline_class(self.source)(steps)

    def generate(self, pipeline: Any, on_step: Callable[[int, torch.Tensor], None], **arguments: Any) -> Image.Image:
        if "image" in arguments:
            # The stock one would pad a small reference, and shrink one of several that is over a megapixel.
            wrap_method(pipeline.image_processor, "preprocess", _as_it_is)
        return super().generate(pipeline, on_step, **arguments)

    def dotted_key(self, layer: str) -> FileKey:
        """ComfyUI knows only the makers' names, and InvokeAI and diffusers know them only with their dots."""
        key = self.kohya_key(self.denoiser, layer)
        return replace(key, key=key.key.replace("lora_unet", "diffusion_model"))

    @classmethod
    def layout_of(cls, file: SingleFile) -> Layout | None:
        if not file.has_key(r"single_stream_modulations\.txt\."):
            return None
        is_distilled = file.has_key("ref_time_in|target_timestep_embedder")
        return replace(_LAYOUT, original=DISTILLED, switches=("flow_map",)) if is_distilled else _LAYOUT
