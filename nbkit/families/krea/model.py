"""Krea 2 Raw and Turbo. Its transformer reads twelve of the encoder's layers, and mixes them itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch.nn.functional import pad

from nbkit.families.base import patch_positions, to_latents, to_tokens, transformer_layout
from nbkit.families.krea import RAW, TURBO
from nbkit.families.krea.blocks import fused_block
from nbkit.families.qwen import Qwen, WithQwenImageVae, hidden_states
from nbkit.families.text import Prompt
from nbkit.loading.layouts import ComponentConfig, FileKey, Layout, rewritten
from nbkit.loading.single_file import SingleFile
from nbkit.storage.checksummed import Tensors

# The model was trained with this text around each prompt. The transformer sees the end, and not the start.
_START = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:<|im_end|>\n<|im_start|>user\n"
)
_END, _START_TOKENS = "<|im_end|>\n<|im_start|>assistant\n", 34
_USUAL_LAYERS = range(2, 36, 3)
_RULES = {
    r"^img_in": "first",
    r"^time_embed\.linear_1": "tmlp.0",
    r"^time_embed\.linear_2": "tmlp.2",
    r"^time_mod_proj": "tproj.1",
    r"^txt_in\.norm\.weight": "txtmlp.0.scale",
    r"^txt_in\.linear_1": "txtmlp.1",
    r"^txt_in\.linear_2": "txtmlp.3",
    r"^text_fusion": "txtfusion",
    r"^transformer_": "",
    r"^final_layer\.scale_shift_table": "last.modulation.lin",
    r"^final_layer\.norm\.weight": "last.norm.scale",
    r"^final_layer": "last",
    r"to_([qkv])\.": r"w\1.",
    r"to_out\.0": "wo",
    r"to_gate": "gate",
    r"norm_([qk])\.weight": r"qknorm.\1norm.scale",
    r"\.ff\.": ".mlp.",
    r"norm1\.weight": "prenorm.scale",
    r"norm2\.weight": "postnorm.scale",
    r"scale_shift_table": "mod.lin",
}


def _transformer_key(name: str, config: ComponentConfig) -> FileKey:
    return FileKey(rewritten(name, _RULES), flattened=bool(re.fullmatch(r"transformer_.+_table", name)))


_DEPTHS = {
    "num_layers": "(transformer_)?blocks",
    "num_layerwise_text_blocks": r"(txt|text_)fusion\.layerwise_blocks",
    "num_refiner_text_blocks": r"(txt|text_)fusion\.refiner_blocks",
}
_LAYOUT = transformer_layout(RAW, "krea-2", _transformer_key, _DEPTHS)


@dataclass(frozen=True)
class _Instructed(Qwen):
    """The stock pipeline pads before the end, masks that, and skips it in the positions. So it can be left out."""

    def tokenized(self, tokenizer: Any, text: str) -> dict[str, list[int]]:
        ids = tokenizer(_START + text, truncation=True, max_length=_START_TOKENS + self.token_limit).input_ids
        ids += tokenizer(_END).input_ids
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}


class Krea(WithQwenImageVae):
    layout = _LAYOUT
    kohya_version = "krea2"
    text_encoders = (_Instructed(special_tokens=5, is_ragged=True, kept_layers=len(_USUAL_LAYERS)),)
    block_lists = ("transformer_blocks",)
    fused_blocks: ClassVar = {"Krea2TransformerBlock": fused_block}
    patch = 2
    unguided = 0.0

    def pipeline_options(self) -> dict[str, Any]:
        layers = self.source.index.get("text_encoder_select_layers") or list(_USUAL_LAYERS)
        return {"is_distilled": self.is_distilled, "text_encoder_select_layers": layers}

    def negative_prompt(self) -> str | None:
        return ""

    def encode_text(self, name: str, encoder: Any, ids: Tensors, prompts: Sequence[Prompt]) -> Tensors:
        states = hidden_states(encoder, ids, self.pipeline_options()["text_encoder_select_layers"])
        return {"prompt_embeds": torch.stack(states, dim=2)[:, _START_TOKENS:]}

    def prompt_shapes(self, windows: int) -> dict[str, tuple[int, ...]]:
        config, tokens = self.denoiser_config, max(1, windows - _START_TOKENS)
        return {"prompt_embeds": (tokens, config["num_text_layers"], config["text_hidden_dim"])}

    def pipeline_inputs(self, embeddings: Tensors) -> dict[str, Any]:
        """The pipeline gives a prompt and its negative the same positions, so they must be as long."""
        inputs, longest = {}, max(each.shape[1] for each in embeddings.values())
        for name, each in embeddings.items():
            inputs[name] = pad(each, (0, 0, 0, 0, 0, longest - each.shape[1]))
            inputs[f"{name}_mask"] = torch.arange(longest, device=each.device)[None] < each.shape[1]
        return inputs

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompt: Tensors, extras: Tensors
    ) -> torch.Tensor:
        text = prompt["prompt_embeds"]
        # All zeros for each text token, and then (0, row, column) for each patch.
        positions = pad(patch_positions(noisy), (1, 0, text.shape[1], 0))
        return to_latents(denoiser(to_tokens(noisy), text, timesteps / 1000, positions).sample, noisy)

    @classmethod
    def layout_of(cls, file: SingleFile) -> Layout | None:
        if not file.has_key(r"(txtfusion|text_fusion)\.projector"):
            return None
        return replace(_LAYOUT, distilled=TURBO)
