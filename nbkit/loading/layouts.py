"""How a single file's keys map to diffusers' names. kohya's LoRA files use the same keys.

Each family has the maps of its own denoiser and encoders. Those of VAEs are here, because a VAE that is given as a file
of its own belongs to no family. diffusers' converters take only whole checkpoints, and work in one direction.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

ComponentConfig = Mapping[str, Any]
DENOISER_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "net.", "transformer.", "")
VAE_PREFIXES = ("first_stage_model.", "vae.")
_WRAPPERS = re.compile(r"(^|[._])(_orig_mod|_(checkpoint|fsdp)_wrapped_module)(?=[._])|(^|\.)module(?=\.)")


@dataclass(frozen=True)
class FileKey:
    """Where one of diffusers' tensors is in a single file."""

    key: str
    # For layers that are fused into one: this one's first row, and the total rows, in units of the model's width.
    share: tuple[int, int] | None = None
    # Its two halves come in the other order.
    swapped: bool = False
    transposed: bool = False
    # A linear layer that is stored as a 1 x 1 convolution.
    as_convolution: bool = False
    flattened: bool = False
    # Where other files have it.
    otherwise: tuple["FileKey", ...] = ()


@dataclass(frozen=True)
class FilePart:
    """One component within a single file."""

    # The prefixes that its keys may have. Exports use the first.
    prefixes: tuple[str, ...]
    key_of: Callable[[str, ComponentConfig], FileKey]
    # The entries of its config that count blocks, each with a pattern for that list's name in a file.
    depths: Mapping[str, str] = field(default_factory=dict)
    # Whether its makers publish NVFP4 that describes no layer. Any other such file has lost ComfyUI's metadata.
    has_plain_nvfp4: bool = False


@dataclass(frozen=True)
class Layout:
    """The single files of one model."""

    # The repository that has the configs and tokenizers, and any component that a file lacks.
    original: str
    # The architecture's name in Stability's model spec.
    spec_name: str
    # By component, the denoiser first.
    parts: dict[str, FilePart]
    # The repository that takes `original`'s place for a distilled file with the same layers.
    distilled: str | None = None
    # The switches in the denoiser's config that give it layers which this file has, and its sibling's lacks.
    switches: tuple[str, ...] = ()


def vae_key(name: str, config: ComponentConfig) -> FileKey:
    if "z_dim" in config:
        return _video_vae_key(name, config)
    last_level = len(config["block_out_channels"]) - 1
    attention = {"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out"}
    rules: dict[str, str | Callable[[re.Match[str]], str]] = {
        r"mid_block\.attentions\.0\.(.+)\.": lambda match: f"mid.attn_1.{attention[match[1]]}.",
        r"mid_block\.resnets\.(\d+)": lambda match: f"mid.block_{int(match[1]) + 1}",
        r"up_blocks\.(\d+)": lambda match: f"up.{last_level - int(match[1])}",
        r"down_blocks": "down",
        r"resnets": "block",
        r"samplers\.0": "sample",
        r"conv_shortcut": "nin_shortcut",
        r"conv_norm_out": "norm_out",
    }
    return FileKey(rewritten(name, rules), as_convolution=".to_" in name and name.endswith(".weight"))


def _video_vae_key(name: str, config: ComponentConfig) -> FileKey:
    """The original layout of a video VAE numbers the decoder's residual blocks and upsamplers as one list."""
    per_level, steps = config["num_res_blocks"] + 2, {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}
    rules: dict[str, str | Callable[[re.Match[str]], str]] = {
        r"\.(norm[12]|conv[12])\.": lambda match: f".residual.{steps[match[1]]}.",
        r"mid_block\.resnets\.(\d+)": lambda match: f"middle.{2 * int(match[1])}",
        r"mid_block\.attentions\.0": "middle.1",
        # With `is_residual`, each level has a list of its own, which ends in its resampler.
        r"down_blocks\.(\d+)\.resnets": r"downsamples.\1.downsamples",
        r"down_blocks\.(\d+)\.downsampler": rf"downsamples.\1.downsamples.{per_level - 2}",
        r"up_blocks\.(\d+)\.upsampler\.": rf"upsamples.\1.upsamples.{per_level - 1}.",
        **({r"up_blocks\.(\d+)\.resnets": r"upsamples.\1.upsamples"} if config.get("is_residual") else {}),
        r"upsamplers\.0": f"resnets.{per_level - 1}",
        r"up_blocks\.(\d+)\.resnets\.(\d+)": lambda match: f"upsamples.{int(match[1]) * per_level + int(match[2])}",
        r"down_blocks": "downsamples",
        r"conv_shortcut": "shortcut",
        r"norm_out": "head.0",
        r"conv_out": "head.2",
        r"post_quant_conv": "conv2",
        r"conv_in|quant_conv": "conv1",
    }
    return FileKey(rewritten(name, rules))


def rewritten(name: str, rules: Mapping[str, Any]) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def unwrapped(key: str) -> str:
    """Without what torch.compile, activation checkpointing and distributed training add to a tensor's name."""
    return _WRAPPERS.sub("", key).lstrip("._")
