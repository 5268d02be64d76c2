"""Anima: Cosmos' video transformer on one frame. A conditioner turns Qwen's states and T5's tokens into its prompt."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import diffusers
import torch
from torch.nn import functional

from nbkit.families.anima import BASE
from nbkit.families.anima.blocks import fused_block
from nbkit.families.modular import Modular
from nbkit.families.qwen import Qwen, WithQwenImageVae
from nbkit.families.text import Prompt
from nbkit.loading.components import pipeline_class
from nbkit.loading.layouts import DENOISER_PREFIXES, ComponentConfig, FileKey, FilePart, Layout, rewritten
from nbkit.loading.single_file import SingleFile
from nbkit.storage.checksummed import Tensors

_RULES = {
    r"^transformer_": "",
    r"norm1\.linear_": "adaln_modulation_self_attn.",
    r"norm2\.linear_": "adaln_modulation_cross_attn.",
    r"norm3\.linear_": "adaln_modulation_mlp.",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_([qkv])\.": r"\1_proj.",
    r"to_out\.0": "output_proj",
    r"norm_([qk])\.": r"\1_norm.",
    r"ff\.net\.0\.proj": "mlp.layer1",
    r"ff\.net\.2": "mlp.layer2",
    r"^patch_embed\.proj": "x_embedder.proj.1",
    r"^time_embed\.t_embedder": "t_embedder.1",
    r"^time_embed\.norm": "t_embedding_norm",
    r"^norm_out\.linear_": "final_layer.adaln_modulation.",
    r"^proj_out": "final_layer.linear",
}
# The conditioner fills its output to this length with zeros, and the transformer attends to those. A few are kept.
_TEXT_TOKENS, _PADDING_KEPT = 512, 2
_PREFIXES = ("net.", *DENOISER_PREFIXES)


def _transformer_key(name: str, config: ComponentConfig) -> FileKey:
    return FileKey(rewritten(name, _RULES))


_DEPTHS = {"num_layers": "(transformer_)?blocks"}
_TRANSFORMER = FilePart(_PREFIXES, _transformer_key, _DEPTHS)
_CONDITIONER = FilePart(tuple(f"{prefix}llm_adapter." for prefix in _PREFIXES), lambda name, _: FileKey(name), _DEPTHS)
_LAYOUT = Layout(BASE, "anima", {"transformer": _TRANSFORMER, "text_conditioner": _CONDITIONER})


@dataclass(frozen=True)
class _Plain(Qwen):
    def tokenized(self, tokenizer: Any, text: str) -> dict[str, list[int]]:
        """An empty text is one masked token."""
        row = super().tokenized(tokenizer, text)
        return row if row["input_ids"] else {"input_ids": [0], "attention_mask": [0]}


class CosmosTransformer3DModel(diffusers.CosmosTransformer3DModel):
    """diffusers' class, which needs torchvision only to append a padding mask as a channel. This one does without.

    It appends the same channel as the `condition_mask`. The name is kept, since configs and exports record it.
    """

    def forward(
        self,
        hidden_states: torch.Tensor,
        timestep: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        padding_mask: torch.Tensor,
        **options: Any,
    ) -> Any:
        if (missing := _TEXT_TOKENS - encoder_hidden_states.shape[1]) > 0:
            options["attention_mask"] = _padding_weights(encoder_hidden_states, missing)
        if not self.config.concat_padding_mask:
            return super().forward(hidden_states, timestep, encoder_hidden_states, **options)
        mask = functional.interpolate(padding_mask, hidden_states.shape[-2:]).unsqueeze(2)
        options["condition_mask"] = mask.expand_as(hidden_states[:, :1])
        # Only for the call: the config must still describe the weights when it is saved.
        self.register_to_config(concat_padding_mask=False)
        try:
            return super().forward(hidden_states, timestep, encoder_hidden_states, **options)
        finally:
            self.register_to_config(concat_padding_mask=True)


def _padding_weights(text: torch.Tensor, missing: int) -> torch.Tensor:
    """Lets the padding that was kept stand for the missing tokens too, which are all the same.

    Adding log n to a key's score counts it n times. 16 bits round that logarithm, so the last token's is a multiple of
    an eighth, and the others make up the difference.
    """
    total = missing + _PADDING_KEPT
    most = math.floor(8 * math.log(total - _PADDING_KEPT + 1)) / 8
    weights = text.new_zeros(text.shape[:2])
    weights[:, -_PADDING_KEPT:] = math.log((total - math.exp(most)) / (_PADDING_KEPT - 1))
    weights[:, -1] = most
    return weights


def _kept_length(tokens: int) -> int:
    """A GPU's attention takes a mask without a copy if its length is a multiple of 8."""
    return min(_TEXT_TOKENS, math.ceil((tokens + _PADDING_KEPT) / 8) * 8)


class Anima(Modular, WithQwenImageVae):
    classes = (CosmosTransformer3DModel,)
    layout = _LAYOUT
    kohya_version = "anima"
    text_encoders = (
        _Plain(is_ragged=True),
        Qwen("text_conditioner", "t5_tokenizer", _TEXT_TOKENS, 1, block_lists=(), is_ragged=True, reads="text_encoder"),
    )
    block_lists = ("transformer_blocks",)
    fused_blocks: ClassVar = {"CosmosTransformerBlock": fused_block}
    patch, packs_patches = 2, False
    # Rounding in the modulation shifts every token alike, and so does not average out. These layers are small.
    fp32_layers = re.compile(r"norm\d\.linear_|^(time_embed|patch_embed|norm_out|proj_out)")

    def negative_prompt(self) -> str | None:
        return ""

    def encode_text(self, name: str, encoder: Any, ids: Tensors, prompts: Sequence[Prompt]) -> Tensors:
        mask = ids["attention_mask"]
        if name == "text_encoder":
            states = encoder(**ids, use_cache=False).last_hidden_state
            return {"states": states * mask.unsqueeze(-1), "mask": mask.to(states.dtype)}
        return {"prompt_embeds": encoder(ids["states"], ids["input_ids"], mask, ids["mask"])}

    def prompt_shapes(self, windows: int) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (_TEXT_TOKENS, self.denoiser_config["text_embed_dim"])}

    def shapes_without_padding(self, windows: int) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (_kept_length(windows), self.denoiser_config["text_embed_dim"])}

    def without_padding(self, embeddings: Tensors) -> Tensors:
        text = embeddings["prompt_embeds"]
        used = text.any(dim=2).any(dim=0).nonzero()
        return {"prompt_embeds": text[:, : _kept_length(int(used.max()) + 1 if len(used) else 0)]}

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompt: Tensors, extras: Tensors
    ) -> torch.Tensor:
        unpadded = noisy.new_zeros(1, 1, *noisy.shape[2:])
        output = denoiser(noisy.unsqueeze(2), timesteps / 1000, prompt["prompt_embeds"], padding_mask=unpadded)
        return output.sample.squeeze(2)

    def modular_pipeline(self, components: Mapping[str, Any]) -> Any:
        """Without the encoders, it is made of the stock steps that come after them."""
        from diffusers.modular_pipelines.anima.modular_blocks_anima import AnimaCoreDenoiseStep, AnimaDecodeStep

        blocks = None
        if "text_encoder" not in components:
            steps = {**AnimaCoreDenoiseStep().sub_blocks, "decode": AnimaDecodeStep()}
            del steps["text_conditioning"]
            blocks = diffusers.modular_pipelines.SequentialPipelineBlocks.from_blocks_dict(steps)
        return pipeline_class(self.source)(blocks)

    def kohya_key(self, component: str, layer: str) -> FileKey:
        """Its makers count the conditioner as a part of the transformer."""
        if component == "text_conditioner":
            return FileKey(f"lora_unet.llm_adapter.{layer}")
        return super().kohya_key(component, layer)

    def sample_code(self, arguments: dict[str, Any], ending: str = "[0]") -> str:
        return super().sample_code(arguments, ending).replace("\n", "\n# Anima's transformer needs torchvision.\n", 1)

    @classmethod
    def layout_of(cls, file: SingleFile) -> Layout | None:
        return _LAYOUT if file.has_key(r"llm_adapter\.") and file.has_key(r"adaln_modulation_self_attn") else None
