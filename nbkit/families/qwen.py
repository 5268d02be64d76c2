"""What several families take from Qwen: a language model as the text encoder, and Qwen-Image's VAE."""

from abc import ABC
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from nbkit.families.base import Family, LatentSpace
from nbkit.families.text import Prompt, TextEncoder
from nbkit.loading.layouts import ComponentConfig, FileKey
from nbkit.storage.checksummed import Tensors


@dataclass(frozen=True)
class Qwen(TextEncoder):
    """Its input is a dict of `input_ids` and `attention_mask`."""

    name: str = "text_encoder"
    tokenizer: str = "tokenizer"
    positions: int = 512
    special_tokens: int = 0
    block_lists: tuple[str, ...] = ("layers", "model.layers", "language_model.layers", "model.language_model.layers")
    # If a text is a user's turn in the tokenizer's chat template: whether that lets the model think.
    thinking: bool | None = None

    def tokenized(self, tokenizer: Any, text: str) -> dict[str, list[int]]:
        if self.thinking is not None:
            turn = [{"role": "user", "content": text}]
            options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": self.thinking}
            text = tokenizer.apply_chat_template(turn, **options)
        padding = False if self.is_ragged else "max_length"
        return tokenizer(text, padding=padding, truncation=True, max_length=self.positions)

    def length(self, tokenizer: Any, text: str) -> int:
        return len(self.tokenized(tokenizer, text)["input_ids"])

    def token_ids(self, tokenizer: Any, model: Any, prompts: Sequence[Prompt]) -> Tensors:
        rows = [self.tokenized(tokenizer, prompt.text) for prompt in prompts]
        names = ("input_ids", "attention_mask")
        return {name: torch.tensor([row[name] for row in rows], device=model.device) for name in names}

    def file_key(self, name: str, config: ComponentConfig) -> FileKey:
        """Classes and files differ in what comes before a name. No pipeline uses the head, which files may lack."""
        bare = name.removeprefix("model.").removeprefix("language_model.").replace("lm_head", "embed_tokens")
        prefixes = ("model.", "model.language_model.", "language_model.", "")
        return FileKey(name, otherwise=tuple(FileKey(prefix + bare) for prefix in prefixes))


def language_model(encoder: Any) -> Any:
    return getattr(encoder.base_model, "language_model", encoder.base_model)


def hidden_states(encoder: Any, inputs: Tensors, numbers: Sequence[int]) -> list[torch.Tensor]:
    """Those of these layers, numbered as in transformers' `hidden_states`, which would keep all 37."""
    model = language_model(encoder)
    states: list[torch.Tensor] = []
    with ExitStack() as hooks:
        for number in numbers:
            # The last of transformers' list comes after the final norm.
            layer = [model.embed_tokens, *model.layers[:-1], model.norm][number]
            hooks.enter_context(layer.register_forward_hook(lambda _, __, output: states.append(output)))
        model(**inputs, use_cache=False)
    return states


class WithQwenImageVae(Family, ABC):
    """That VAE is a video model's, to which an image is a clip of one frame."""

    def latent_space(self, vae_config: ComponentConfig) -> LatentSpace:
        mode = "RGBA"[: vae_config.get("in_channels", 3)]
        return LatentSpace(vae_config["z_dim"], 2 ** len(vae_config["temperal_downsample"]), mode)

    def encode_image(self, vae: Any, pixels: torch.Tensor) -> Tensors:
        posterior = vae.encode(pixels.unsqueeze(2)).latent_dist
        mean, std = (pixels.new_tensor(vae.config[name]).view(-1, 1, 1) for name in ("latents_mean", "latents_std"))
        return {"mean": (posterior.mean.squeeze(2) - mean) / std, "std": posterior.std.squeeze(2) / std}

    def decode_latents(self, vae: Any, latents: torch.Tensor) -> Any:
        return vae.decode(latents.unsqueeze(2))

    def enable_tiling(self, vae: Any, side: int) -> None:
        stride = side * 3 // 4 // self.latents.scale * self.latents.scale
        vae.enable_tiling(side, side, stride, stride)
