"""Qwen-Image 2.1. Its encoder also sees an edit's references, whose latents then take their tokens' places."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar

import torch
from PIL import Image

from nbkit.families.base import references_in, transformer_layout
from nbkit.families.qwen import Qwen, WithQwenImageVae, language_model
from nbkit.families.qwen_image import BASE, TURBO
from nbkit.families.qwen_image.blocks import fused_block
from nbkit.families.qwen_vl import PICTURE_TOKEN, Qwen3VLProcessor
from nbkit.families.text import Prompt
from nbkit.loading.layouts import ComponentConfig, FileKey, Layout
from nbkit.loading.single_file import SingleFile
from nbkit.storage.checksummed import Tensors
from nbkit.workarounds import wrap_method

# The model was trained with this text around each prompt. The transformer sees all but the system's turn.
_SYSTEM = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
_USER, _END = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
_HALVES = {"img_mlp.gate_layer": 0, "img_mlp.proj": 1}


def _transformer_key(name: str, config: ComponentConfig) -> FileKey:
    for layer, half in _HALVES.items():
        if layer in name:
            return FileKey(name.replace(layer, "img_mlp.gate_up"), (half, 2))
    return FileKey(name)


_LAYOUT = transformer_layout(BASE, "qwen-image-2.1", _transformer_key, {"num_layers": "transformer_blocks"})


@dataclass(frozen=True)
class _Instructed(Qwen):
    def tokenized(self, tokenizer: Any, text: str) -> dict[str, list[int]]:
        return tokenizer(self._turn(tokenizer, text, 0))

    def token_ids(self, tokenizer: Any, model: Any, prompts: Sequence[Prompt]) -> dict[str, Any]:
        texts = [_SYSTEM + self._turn(tokenizer, prompt.text, len(prompt.pictures)) for prompt in prompts]
        images = [picture.load() for prompt in prompts for picture in prompt.pictures]
        inputs = dict(tokenizer(texts, images, return_tensors="pt").to(model.device))
        return inputs | {"skipped": len(tokenizer(_SYSTEM).input_ids)}

    def _turn(self, tokenizer: Any, text: str, pictures: int) -> str:
        if len(ids := tokenizer(text).input_ids) > self.token_limit:
            text = tokenizer.tokenizer.decode(ids[: self.token_limit])
        slots = (f"<image{at + 1}><|vision_start|>{PICTURE_TOKEN}<|vision_end|>" for at in range(pictures))
        return _USER + " ".join(slots) + (text.replace(PICTURE_TOKEN, "") or " ") + _END


class QwenImage(WithQwenImageVae):
    layout, exports_pefts_spelling = _LAYOUT, True
    text_encoders = (_Instructed(tokenizer="processor", positions=1024, is_ragged=True, sees_references=True),)
    block_lists = ("transformer_blocks",)
    fused_blocks: ClassVar = {"QwenImage21TransformerBlock": fused_block}
    # It takes single latents, but its encoder counts them in fours.
    patch, packs_patches = 2, False

    def own_classes(self) -> tuple[type, ...]:
        from nbkit.families.qwen_image.transformer import QwenImage21Transformer2DModel

        return QwenImage21Transformer2DModel, Qwen3VLProcessor

    @property
    def is_distilled(self) -> bool:
        return self.source.index.get("is_distilled", bool(self.source.index.get("sample_sigmas")))

    def usual_training_adapter(self) -> str | None:
        """Without it, a LoRA of the base model tends to decay into texture, which the loss does not show."""
        return None if self.is_distilled else self.fitting_training_adapter()

    def pipeline_options(self) -> dict[str, Any]:
        return {"sample_sigmas": self.source.index.get("sample_sigmas")}

    def negative_prompt(self) -> str | None:
        return None if self.is_distilled else ""

    def encode_text(self, name: str, encoder: Any, ids: Any, prompts: Sequence[Prompt]) -> Tensors:
        """The last layer's output, before the final norm."""
        skipped, states = ids.pop("skipped"), []
        with language_model(encoder).norm.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
            encoder.base_model(**ids, use_cache=False)
        is_picture = ids["input_ids"] == encoder.config.image_token_id
        return {"prompt_embeds": states[0][:, skipped:], "is_picture": is_picture[:, skipped:].to(states[0].dtype)}

    def prompt_shapes(self, windows: int) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (windows, self.denoiser_config["context_in_dim"])}

    def without_padding(self, embeddings: Tensors) -> Tensors:
        """The text before each image, under a name of its own. Within a batch, the pictures' places are the same."""
        marks = [1, *embeddings["is_picture"][0].tolist(), 1]
        edges = [at for at, (before, after) in enumerate(pairwise(marks)) if before != after]
        spans = zip(edges[::2], edges[1::2], strict=True)
        return {f"text {at}": embeddings["prompt_embeds"][:, start:end] for at, (start, end) in enumerate(spans)}

    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompt: Tensors, extras: Tensors
    ) -> torch.Tensor:
        references = references_in(extras, noisy.dtype)
        # A forecast, and an objective's own prompt, have all of their text at the end.
        texts = [*prompt.values()]
        texts = [texts[0][:, :1]] * (len(references) + 1 - len(texts)) + texts
        return denoiser([*references, noisy], timesteps / 1000, texts=texts).sample

    def pipeline(
        self, components: Mapping[str, Any], scheduler_name: str | None = None, sampler: str | None = None
    ) -> Any:
        pipeline = super().pipeline({"processor": self.tokenizer("processor"), **components})
        # `save_pretrained` writes these entries, which would name nbkit's modules as the libraries.
        pipeline.register_to_config(**{name: self.source.index[name][:2] for name in ("transformer", "processor")})
        return pipeline

    def pipeline_inputs(self, embeddings: Tensors) -> dict[str, Any]:
        sides = {"prompt_embeds": "text", "negative_prompt_embeds": "negative_text"}
        texts = {
            side: [each for name, each in embeddings.items() if name.startswith(word)] for side, word in sides.items()
        }
        return {side: each for side, each in texts.items() if each}

    def generate(self, pipeline: Any, on_step: Callable[[int, torch.Tensor], None], **arguments: Any) -> Image.Image:
        if (guidance := arguments.pop("guidance_scale")) <= 1:
            arguments.pop("negative_prompt_embeds", None)
        if arguments["num_inference_steps"] == 1:
            # Stretching a single step to that end would divide by zero.
            pipeline.scheduler.register_to_config(shift_terminal=None)
        if images := arguments.get("image"):
            arguments["output_resolution"] = math.sqrt(area := math.prod(images[0].size))
        if "prompt_embeds" in arguments:
            _take_texts(pipeline, arguments, area // self.size_multiple**2 if images else 0)
        # A fused block keeps no keys between steps.
        return super().generate(pipeline, on_step, **arguments, true_cfg_scale=guidance, use_kv_cache=False)

    def sample_code(self, arguments: dict[str, Any], ending: str = ".images[0]") -> str:
        if (guidance := arguments.pop("guidance_scale")) > 1:
            arguments = {"negative_prompt": '""'} | arguments | {"true_cfg_scale": guidance}
        if "image" in arguments:
            arguments["output_resolution"] = round(math.sqrt(arguments["width"] * arguments["height"]))
        return super().sample_code(arguments, ending)

    def dotted_key(self, layer: str) -> FileKey:
        """ComfyUI has `gate_up` or its halves, as the model's file does. Only these names reach both."""
        return FileKey(f"transformer.{layer}")

    @classmethod
    def layout_of(cls, file: SingleFile) -> Layout | None:
        if not (file.has_key(r"txt_in\.text_norm\.") and file.has_key(r"img_mlp\.gate_(up|layer)\.")):
            return None
        return replace(_LAYOUT, distilled=TURBO)


def _take_texts(pipeline: Any, arguments: dict[str, Any], slots: int) -> None:
    """The stock pipeline takes embeddings only without references, since it cannot be told where their slots are."""
    masks = {}
    for side in arguments.keys() & {"prompt_embeds", "negative_prompt_embeds"}:
        parts = [part for text in arguments[side] for part in (text, text.new_zeros(1, slots, text.shape[2]))][:-1]
        arguments[side] = joined = torch.cat(parts, dim=1)
        masks[id(joined)] = torch.cat(
            [torch.full_like(part[..., 0], at % 2) for at, part in enumerate(parts)], 1
        ).bool()

    def encode(stock: Callable[..., Any], **given: Any) -> Any:
        return stock(**given, image_pad_mask=masks[id(given["prompt_embeds"])])

    wrap_method(pipeline, "encode_prompt", encode)
