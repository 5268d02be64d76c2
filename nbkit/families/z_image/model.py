"""Z-Image and Z-Image Turbo. Its time runs the other way: 0 is noise, and it predicts the way to the image."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch

from nbkit.families.base import Family, transformer_layout
from nbkit.families.qwen import Qwen, hidden_states
from nbkit.families.text import Prompt
from nbkit.families.z_image import BASE, TURBO
from nbkit.families.z_image.blocks import fused_block
from nbkit.loading.layouts import ComponentConfig, FileKey, Layout, rewritten
from nbkit.loading.single_file import SingleFile
from nbkit.storage.checksummed import Tensors

_RULES = {r"^all_(\w+)\.2-1": r"\1", r"to_out\.0": "out", r"norm_([qk])\.": r"\1_norm.", r"to_[qkv]\.": "qkv."}


def _transformer_key(name: str, config: ComponentConfig) -> FileKey:
    fused = re.search(r"\.to_([qkv])\.", name)
    return FileKey(rewritten(name, _RULES), ("qkv".index(fused[1]), 3) if fused else None)


_DEPTHS = {"n_layers": "layers", "n_refiner_layers": "noise_refiner"}
_LAYOUT = transformer_layout(BASE, "z-image", _transformer_key, _DEPTHS)


class ZImage(Family):
    layout = _LAYOUT
    kohya_version = "z_image"
    text_encoders = (Qwen(special_tokens=8, thinking=True, is_ragged=True),)
    block_lists = ("layers", "noise_refiner", "context_refiner")
    fused_blocks: ClassVar = {"ZImageTransformerBlock": fused_block}
    patch, packs_patches = 2, False
    unguided = 0.0

    @property
    def is_distilled(self) -> bool:
        """The two differ in no config but the scheduler's: the base model shifts by 6, and Turbo by 3."""
        return self.source.index.get("is_distilled", self.source.config("scheduler").get("shift", 1) <= 3)

    def negative_prompt(self) -> str | None:
        return ""

    def encode_text(self, name: str, encoder: Any, ids: Tensors, prompts: Sequence[Prompt]) -> Tensors:
        return {"prompt_embeds": hidden_states(encoder, ids, [-2])[0]}

    def prompt_shapes(self, windows: int) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (windows, self.denoiser_config["cap_feat_dim"])}

    def pipeline_inputs(self, embeddings: Tensors) -> dict[str, Any]:
        return {name: list(tensor) for name, tensor in embeddings.items()}

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompt: Tensors, extras: Tensors
    ) -> torch.Tensor:
        outputs = denoiser(list(noisy.unsqueeze(2)), (1000 - timesteps) / 1000, list(prompt["prompt_embeds"])).sample
        return -torch.stack(outputs).squeeze(2)

    def dotted_key(self, layer: str) -> FileKey:
        """InvokeAI knows only diffusers' names. ComfyUI and Forge Neo know the makers' too."""
        return FileKey(f"diffusion_model.{layer}")

    @classmethod
    def layout_of(cls, file: SingleFile) -> Layout | None:
        # Lumina 2 has the same layers, without the padding tokens.
        if not (file.has_key(r"noise_refiner\.0\.") and file.has_key("cap_pad_token")):
            return None
        return replace(_LAYOUT, distilled=TURBO)
