"""Anima: Cosmos' video transformer on one frame. A conditioner turns Qwen's states and T5's tokens into its prompt.

diffusers has only a modular pipeline for it, which keeps the guidance scale in a component and has no callback.
"""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import diffusers
import torch
from PIL import Image
from torch.nn import functional

from nbkit.config import Config
from nbkit.families.anima import BASE
from nbkit.families.facts import Facts
from nbkit.families.qwen import Qwen, WithQwenImageVae
from nbkit.families.text import Prompt
from nbkit.loading.components import load_scheduler, pipeline_class
from nbkit.loading.single_file import (
    DENOISER_PREFIXES,
    ComponentConfig,
    FileKey,
    FilePart,
    Layout,
    SingleFile,
    rewritten,
)
from nbkit.loading.source import ModelSource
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
_PREFIXES = ("net.", *DENOISER_PREFIXES)


def transformer_key(name: str, config: ComponentConfig) -> FileKey:
    return FileKey(rewritten(name, _RULES))


_DEPTHS = {"num_layers": "(transformer_)?blocks"}
_TRANSFORMER = FilePart(_PREFIXES, transformer_key, _DEPTHS)
_CONDITIONER = FilePart(tuple(f"{prefix}llm_adapter." for prefix in _PREFIXES), lambda name, _: FileKey(name), _DEPTHS)
ANIMA = Layout(BASE, "anima", {"transformer": _TRANSFORMER, "text_conditioner": _CONDITIONER})


@dataclass(frozen=True)
class _Plain(Qwen):
    def tokenized(self, tokenizer: Any, text: str) -> dict[str, list[int]]:
        """An empty text is one masked token."""
        row = super().tokenized(tokenizer, text)
        return row if row["input_ids"] else {"input_ids": [0], "attention_mask": [0]}


class Anima(WithQwenImageVae):
    is_modular = True
    denoiser = "transformer"
    # The conditioner fills its output to 512 tokens with zeros. The transformer attends to those, so they stay.
    text_encoders = (
        _Plain(is_ragged=True),
        Qwen("text_conditioner", "t5_tokenizer", 512, 1, block_lists=(), is_ragged=True, reads="text_encoder"),
    )
    block_lists = ("transformer_blocks",)
    patch, packs_patches = 2, False
    # Rounding in the modulation shifts every token alike, and so does not average out. These layers are small.
    fp32_layers = re.compile(r"norm\d\.linear_|^(time_embed|patch_embed|norm_out|proj_out)")

    def __init__(self, facts: Facts, source: ModelSource, config: Config) -> None:
        super().__init__(facts, source, config)
        _do_without_torchvision()
        # Each guider would say that diffusers' API for it may change.
        logging.getLogger("diffusers.guiders.guider_utils").setLevel(logging.ERROR)

    @property
    def layout(self) -> Layout:
        return ANIMA

    def timestep_shift(self, tokens: int) -> float:
        return 1.0

    def negative_prompt(self) -> str | None:
        return ""

    def encode_text(self, name: str, encoder: Any, ids: Tensors, prompts: Sequence[Prompt]) -> Tensors:
        mask = ids["attention_mask"]
        if name == "text_encoder":
            states = encoder(**ids, use_cache=False).last_hidden_state
            return {"states": states * mask.unsqueeze(-1), "mask": mask.to(states.dtype)}
        return {"prompt_embeds": encoder(ids["states"], ids["input_ids"], mask, ids["mask"])}

    def prompt_shapes(self, windows: int) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (self.text_encoders[1].positions, self.denoiser_config["text_embed_dim"])}

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompt: Tensors, extras: Tensors
    ) -> torch.Tensor:
        unpadded = noisy.new_zeros(1, 1, *noisy.shape[2:])
        output = denoiser(noisy.unsqueeze(2), timesteps / 1000, prompt["prompt_embeds"], padding_mask=unpadded)
        return output.sample.squeeze(2)

    def pipeline(
        self, components: Mapping[str, Any], scheduler_name: str | None = None, sampler: str | None = None
    ) -> Any:
        """Without the encoders, it is made of the stock steps that come after them."""
        from diffusers.modular_pipelines.anima.modular_blocks_anima import AnimaCoreDenoiseStep, AnimaDecodeStep

        blocks = None
        if "text_encoder" not in components:
            steps = {**AnimaCoreDenoiseStep().sub_blocks, "decode": AnimaDecodeStep()}
            del steps["text_conditioning"]
            blocks = diffusers.modular_pipelines.SequentialPipelineBlocks.from_blocks_dict(steps)
        pipeline = pipeline_class(self.source)(blocks)
        pipeline.register_components(**components, scheduler=load_scheduler(self.source))
        return pipeline

    def generate(self, pipeline: Any, on_step: Callable[[int, torch.Tensor], None], **arguments: Any) -> Image.Image:
        scheduler, step = pipeline.scheduler, pipeline.scheduler.step

        def reporting(*args: Any, **kwargs: Any) -> Any:
            output = step(*args, **kwargs)
            on_step(scheduler.step_index - 1, output[0])
            return output

        pipeline.register_components(guider=diffusers.ClassifierFreeGuidance(arguments.pop("guidance_scale")))
        with patch.object(scheduler, "step", reporting):
            return pipeline(**arguments, output="images")[0]

    def kohya_metadata(self) -> dict[str, object]:
        return {"base_model_version": "anima", "network_module": "networks.lora_anima"}

    def kohya_key(self, component: str, layer: str) -> FileKey:
        """Its makers count the conditioner as a part of the transformer."""
        if component == "text_conditioner":
            return FileKey(f"lora_unet.llm_adapter.{layer}")
        return super().kohya_key(component, layer)

    def sample_code(self, arguments: dict[str, Any], ending: str = "[0]") -> str:
        guider = f"diffusers.ClassifierFreeGuidance({arguments.pop('guidance_scale')})"
        call = super().sample_code(arguments | {"output": '"images"'}, ending)
        return f"pipeline.update_components(guider={guider})\n# Anima's transformer needs torchvision.\n{call}"

    @classmethod
    def layout_of(cls, file: SingleFile) -> Layout | None:
        return ANIMA if file.has_key(r"llm_adapter\.") and file.has_key(r"adaln_modulation_self_attn") else None


def _do_without_torchvision() -> None:
    """Cosmos' transformer uses it only to resize the padding mask, and fails in its first pass if it is missing."""
    from diffusers.models.transformers import transformer_cosmos

    if not hasattr(transformer_cosmos, "transforms"):
        resizing = SimpleNamespace(resize=lambda mask, size, interpolation: functional.interpolate(mask, size))
        transformer_cosmos.transforms = SimpleNamespace(
            functional=resizing, InterpolationMode=SimpleNamespace(NEAREST=None)
        )
