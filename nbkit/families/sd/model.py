"""Stable Diffusion 1.x and 2.x, and SDXL."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import torch
from safetensors import safe_open

from nbkit import demo
from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.errors import Error
from nbkit.families.base import Family
from nbkit.families.facts import Facts
from nbkit.families.sd import SD_1_5, SD_2_1, SDXL_BASE
from nbkit.families.text import Clip, Prompt, TextEncoder, clip_key, open_clip_key, side_by_side
from nbkit.loading.layouts import DENOISER_PREFIXES, ComponentConfig, FileKey, FilePart, Layout, vae_key
from nbkit.loading.single_file import SingleFile
from nbkit.loading.source import ModelSource
from nbkit.storage.checksummed import Tensors

PREDICTIONS = ("epsilon", "v_prediction")
# The usual schedulers that can start from pure noise.
_ZERO_SNR_SCHEDULERS = ("DDIMScheduler", "DDPMScheduler", "EulerDiscreteScheduler", "EulerAncestralDiscreteScheduler")

# SD 2's files do not say what they predict. ComfyUI tells by the spread of this bias, and so does nbkit.
_SD2_TELLTALE, _SD2_SPREAD = "output_blocks.11.1.transformer_blocks.0.norm1.bias", 0.09

_RESIDUAL = {"norm1": "in_layers.0", "conv1": "in_layers.2", "time_emb_proj": "emb_layers.1"}
_RESIDUAL |= {"norm2": "out_layers.0", "conv2": "out_layers.3", "conv_shortcut": "skip_connection"}
_UNET = {"conv_in": "input_blocks.0.0", "conv_norm_out": "out.0", "conv_out": "out.2"}
_UNET |= {"time_embedding.linear_1": "time_embed.0", "time_embedding.linear_2": "time_embed.2"}
_UNET |= {"add_embedding.linear_1": "label_emb.0.0", "add_embedding.linear_2": "label_emb.0.2"}


def unet_key(name: str, config: ComponentConfig) -> FileKey:
    layer, _, kind = name.rpartition(".")
    if not (match := re.fullmatch(r"(down|mid|up)_blocks?(?:\.(\d+))?\.(\w+)\.(\d+)\.(.+)", layer)):
        return FileKey(f"{_UNET.get(layer, layer)}.{kind}")
    side, level, part, number, inner = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
    # The original numbers its blocks straight through, and a level's last block holds its resampler.
    per_level = config["layers_per_block"] + 1
    if part == "downsamplers":
        path = f"input_blocks.{(level + 1) * per_level}.0.op"
    elif part == "upsamplers":
        slot = 2 if "Attn" in config["up_block_types"][level] else 1
        path = f"output_blocks.{(level + 1) * per_level - 1}.{slot}.conv"
    else:
        slot, inner = (1, inner) if part == "attentions" else (0, _RESIDUAL[inner])
        block = {
            "down": f"input_blocks.{1 + level * per_level + number}.{slot}",
            "mid": f"middle_block.{2 * number + slot}",
            "up": f"output_blocks.{level * per_level + number}.{slot}",
        }
        path = f"{block[side]}.{inner}"
    return FileKey(f"{path}.{kind}")


_UNET_AND_VAE = {"unet": FilePart(DENOISER_PREFIXES, unet_key), "vae": FilePart(("first_stage_model.",), vae_key)}
_SD1_ENCODER = FilePart(("cond_stage_model.transformer.",), clip_key)
_SD2_ENCODER = FilePart(("cond_stage_model.model.", "conditioner.embedders.0.model."), open_clip_key)
_SDXL_ENCODERS = {
    "text_encoder": FilePart(("conditioner.embedders.0.transformer.",), clip_key),
    "text_encoder_2": FilePart(("conditioner.embedders.1.model.",), open_clip_key),
}
SD1 = Layout(SD_1_5, "stable-diffusion-v1", _UNET_AND_VAE | {"text_encoder": _SD1_ENCODER})
SD2 = Layout(SD_2_1, "stable-diffusion-v2-512", _UNET_AND_VAE | {"text_encoder": _SD2_ENCODER})
SDXL = Layout(SDXL_BASE, "stable-diffusion-xl-v1-base", _UNET_AND_VAE | _SDXL_ENCODERS)


class StableDiffusion(Family):
    denoiser = "unet"
    text_encoders: ClassVar[tuple[TextEncoder, ...]] = (Clip("text_encoder", "tokenizer"),)
    block_lists = ("down_blocks", "mid_block", "up_blocks")
    overflows_fp16 = False
    reads_long_captions = takes_negative_prompt = runs_in_forge = runs_in_a1111 = True
    samplers: ClassVar[Mapping[str, tuple[str, dict[str, Any]]]] = {
        "euler": ("EulerDiscreteScheduler", {}),
        "euler_a": ("EulerAncestralDiscreteScheduler", {}),
        "ddim": ("DDIMScheduler", {"clip_sample": False}),
        "dpmpp_2m": ("DPMSolverMultistepScheduler", {}),
        "dpmpp_2m_karras": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
        "unipc": ("UniPCMultistepScheduler", {}),
    }
    feed_forward = ("ff.net.0.proj", "ff.net.2")
    convolutions = ("conv1", "conv2", "conv_shortcut", "downsamplers.0.conv", "upsamplers.0.conv")

    def __init__(self, facts: Facts, source: ModelSource, config: Config) -> None:
        super().__init__(facts, source, config)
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

    def defaults(self) -> Hyperparameters:
        hparams = replace(super().defaults(), resolution=self.denoiser_config["sample_size"] * self.latents.scale)
        return replace(hparams, **demo.DEFAULTS) if self.source.name == demo.NAME else hparams

    def distillation_defaults(self) -> Hyperparameters:
        """The layers are those that Luo et al. (2023) adapted for LCM-LoRA."""
        hparams = self.defaults()
        others = ("proj_in", "proj_out", *self.feed_forward, "time_emb_proj")
        layers = (*hparams.target_layers, *self.convolutions, *others)
        hparams = replace(hparams, steps=3000, target_layers=layers, sample_steps=4, sample_guidance=1.0)
        return replace(hparams, **demo.LCM_DEFAULTS) if self.source.name == demo.NAME else hparams

    def pipeline_options(self) -> dict[str, Any]:
        return {"requires_safety_checker": False}

    def negative_prompt(self) -> str | None:
        return ""

    def encode_text(self, name: str, encoder: Any, ids: torch.Tensor, prompts: Sequence[Prompt]) -> Tensors:
        output = encoder(ids, output_hidden_states=True)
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

    def read_prediction_settings(self, config: Config) -> None:
        source, stated = self.source, self.source.config("scheduler")
        published = stated.get("prediction_type", "epsilon"), stated.get("rescale_betas_zero_snr", False)
        prediction, zero_snr = _prediction_of(source.file, source.layout is SD2) if source.file else published
        if self.known and self.known.predicts_velocity and config.prediction_type != "epsilon":
            prediction, zero_snr = "v_prediction", True
        prediction = config.prediction_type or prediction
        zero_snr = zero_snr if config.zero_terminal_snr is None else config.zero_terminal_snr
        if source.file and source.layout:
            schedule = ", with zero terminal SNR" if zero_snr else ""
            source.notes.append(
                f"{source.file.file_name} is read as {source.layout.spec_name}, predicting {prediction}{schedule}. "
                "If its page says otherwise, set prediction_type and zero_terminal_snr."
            )
        if (prediction, zero_snr) == published:
            return
        if zero_snr and prediction == "epsilon":
            raise Error('Zero terminal SNR needs prediction_type="v_prediction". Set that, or zero_terminal_snr=False.')
        source.overrides["scheduler"] = {"prediction_type": prediction, "rescale_betas_zero_snr": zero_snr}
        if zero_snr:
            source.overrides["scheduler"]["timestep_spacing"] = "trailing"
            if source.index["scheduler"][1] not in _ZERO_SNR_SCHEDULERS:
                source.index["scheduler"] = ["diffusers", "EulerDiscreteScheduler"]
        if source.layout is SD2 and prediction == "epsilon" and source.config("unet")["sample_size"] == 96:
            # Of SD 2's models, those that predict noise were trained at 512 pixels, not 768.
            source.overrides["unet"] = {"sample_size": 64}

    @property
    def predicts_velocity(self) -> bool:
        return self.source.config("scheduler").get("prediction_type") == "v_prediction"

    @classmethod
    def layout_of(cls, file: SingleFile) -> Layout | None:
        if not _has_unet(file) or file.has_key(r"label_emb\.0\.0"):
            return None
        return SD2 if file.has_key(r"^(cond_stage_model|conditioner\.embedders\.0)\.model\.") else SD1

    def kohya_key(self, component: str, layer: str) -> FileKey:
        # For SD 1 and 2, sd-scripts keeps diffusers' names.
        if component == self.denoiser and self.layout in (SD1, SD2):
            return FileKey(f"lora_unet.{layer}")
        return super().kohya_key(component, layer)

    def model_spec(self) -> dict[str, str]:
        is_768 = self.layout is SD2 and self.predicts_velocity
        return {
            "architecture": "stable-diffusion-v2-768-v" if is_768 else self.layout.spec_name,
            "implementation": "https://github.com/Stability-AI/generative-models",
            "prediction_type": "v" if self.predicts_velocity else "epsilon",
        }

    def kohya_metadata(self) -> dict[str, object]:
        version = "sd_v2" if self.layout is SD2 else "sd_v1"
        version += "_v" if self.predicts_velocity else ""
        return {"base_model_version": version, "v2": self.layout is SD2, "network_module": "networks.lora"}


class StableDiffusionXL(StableDiffusion):
    """It adds a second text encoder, and conditioning on each image's size and crop."""

    layout = SDXL
    text_encoders = (Clip("text_encoder", "tokenizer"), Clip("text_encoder_2", "tokenizer_2"))

    def pipeline_options(self) -> dict[str, Any]:
        return {"force_zeros_for_empty_prompt": self.negative_prompt() is None}

    def negative_prompt(self) -> str | None:
        return None if self.source.index.get("force_zeros_for_empty_prompt", True) else ""

    def encode_text(self, name: str, encoder: Any, ids: torch.Tensor, prompts: Sequence[Prompt]) -> Tensors:
        output = encoder(ids, output_hidden_states=True)
        pooled = {"pooled_prompt_embeds": output.text_embeds[:: prompts[0].windows]} if name == "text_encoder_2" else {}
        return {"prompt_embeds": side_by_side(output.hidden_states[-2 - prompts[0].skipped], prompts), **pooled}

    def prompt_shapes(self, windows: int) -> dict[str, tuple[int, ...]]:
        pooled = (self.source.config("text_encoder_2")["projection_dim"],)
        return super().prompt_shapes(windows) | {"pooled_prompt_embeds": pooled}

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompt: Tensors, extras: Tensors
    ) -> torch.Tensor:
        added = {"text_embeds": prompt["pooled_prompt_embeds"], "time_ids": extras["framing"]}
        return denoiser(noisy, timesteps, prompt["prompt_embeds"], added_cond_kwargs=added).sample

    @classmethod
    def layout_of(cls, file: SingleFile) -> Layout | None:
        return SDXL if _has_unet(file) and file.has_key(r"label_emb\.0\.0") else None

    def kohya_metadata(self) -> dict[str, object]:
        return super().kohya_metadata() | {"base_model_version": "sdxl_base_v1-0"}


def _has_unet(file: SingleFile) -> bool:
    is_unet = file.has_key(r"middle_block\.1\.transformer_blocks") and file.has_key(r"output_blocks\.0\.")
    return is_unet and not file.has_key("^edm_")


def _prediction_of(file: SingleFile, is_sd2: bool) -> tuple[str, bool]:
    """What a file predicts, and whether its last timestep is pure noise."""
    declared = file.header.metadata.get("modelspec.prediction_type")
    is_velocity = "v_pred" in file.keys or declared in ("v", "v_prediction")
    with suppress(OSError):  # A1111 reads it from a file of the same name.
        described = file.local_path.with_suffix(".yaml").read_text(errors="replace")
        is_velocity |= bool(re.search(r"""^\s*parameterization:\s*["']?v\b""", described, re.MULTILINE))
    telltale = next((key for key in file.keys if key.endswith(f"diffusion_model.{_SD2_TELLTALE}")), None)
    if is_sd2 and telltale and not (is_velocity or declared):
        with safe_open(file.fetch(), "pt") as tensors:
            is_velocity = tensors.get_tensor(telltale).float().std(correction=0).item() > _SD2_SPREAD
    return "v_prediction" if is_velocity else "epsilon", "ztsnr" in file.keys
