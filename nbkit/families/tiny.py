"""The encoders and VAEs that the families' tiny models share: real classes, random weights and very few channels."""

import json
import string
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from nbkit.families.qwen_vl import PICTURE_TOKEN, Qwen3VLProcessor
from nbkit.loading.source import INDEX, MODULAR_INDEX

CLIP_WIDTH, SECOND_WIDTH, QWEN_WIDTH = 16, 24, 8
QWEN_LATENTS: dict[str, Any] = {"z_dim": 4, "latents_mean": [0.1, -0.2, 0.3, 0], "latents_std": [0.5, 2, 1.5, 1]}


@dataclass
class Folder:
    """In place of a pipeline that diffusers alone cannot build without torchvision. `subfolders` makes it modular."""

    index: dict[str, Any]
    components: dict[str, Any]
    subfolders: dict[str, str] | None = None

    def save_pretrained(self, folder: str) -> None:
        index = dict(self.index)
        for name, component in self.components.items():
            subfolder, is_diffusers = (
                (self.subfolders or {}).get(name, name),
                isinstance(component, diffusers.ConfigMixin),
            )
            component.save_pretrained(Path(folder, subfolder))
            kind = ["diffusers" if is_diffusers else "transformers", type(component).__name__]
            place = {"pretrained_model_name_or_path": ".", "subfolder": subfolder, "type_hint": kind}
            index[name] = [*kind, place] if self.subfolders else kind
        Path(folder, MODULAR_INDEX if self.subfolders else INDEX).write_text(json.dumps(index))


def clip_tokenizer(words: Iterable[str]) -> transformers.CLIPTokenizer:
    """It has a few hundred entries, and still spells any text byte by byte."""
    alphabet = sorted(ByteLevel.alphabet())
    merges: dict[tuple[str, str], None] = {}
    for word in words:
        pieces = [*word[:-1], word[-1] + "</w>"]
        for length in range(1, len(pieces)):
            merges["".join(pieces[:length]), pieces[length]] = None
    tokens = [*alphabet, *(letter + "</w>" for letter in alphabet), *("".join(pair) for pair in merges)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    vocab = {token: number for number, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocab, merges=list(merges), model_max_length=77)


def clip(width: int, model_class: Any = transformers.CLIPTextModel) -> tuple[Any, Any]:
    tokenizer = clip_tokenizer(["photo", "toy"])
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        projection_dim=width,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return model_class(config), tokenizer


def t5() -> tuple[Any, Any]:
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=512)
    config = transformers.T5Config(
        vocab_size=len(pieces), d_model=SECOND_WIDTH, d_ff=32, d_kv=8, num_heads=1, num_layers=1
    )
    return transformers.T5EncoderModel(config), tokenizer


def qwen(layers: int = 2) -> tuple[dict[str, Any], Any]:
    """A language model's config, and its tokenizer."""
    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.Qwen2Tokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=[])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = "<|im_start|>{{ messages[0].content }}<|im_end|>{{ '' if enable_thinking else '.' }}"
    sizes = {"hidden_size": QWEN_WIDTH, "intermediate_size": 8, "head_dim": 8, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    return {"vocab_size": len(tokenizer), "initializer_range": 0.2, **sizes, **heads}, tokenizer


def qwen_vl(layers: int) -> tuple[Any, Any]:
    """A model that also sees pictures, and its processor."""
    text, tokenizer = qwen(layers)
    marks = {"image_token_id": PICTURE_TOKEN, "vision_start_token_id": "<|vision_start|>"}
    tokenizer.add_tokens([*marks.values(), "<|vision_end|>"], special_tokens=True)
    content = "{{ turn.content if turn.content is string else turn.content[0].text }}"
    tokenizer.chat_template = "{% for turn in messages %}<|im_start|>{{ turn.role }}\n" + content
    tokenizer.chat_template += "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    text["vocab_size"] = len(tokenizer)
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": QWEN_WIDTH}
    vision |= {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}  # type: ignore[dict-item]
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in marks.items()}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids)
    processor = Qwen3VLProcessor(tokenizer, transformers.Qwen2VLImageProcessorPil(patch_size=16))
    return transformers.Qwen3VLForConditionalGeneration(config), processor


def qwen_image_vae() -> Any:
    sizes = {"base_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1, "temperal_downsample": [False, True]}
    return diffusers.AutoencoderKLQwenImage(**sizes, **QWEN_LATENTS)


def patch_vae(kind: Any) -> Any:
    model = vae(kind, latent_channels=4)
    model.bn.running_mean.normal_(std=0.2)
    model.bn.running_var.uniform_(0.5, 2)
    return model


def vae(kind: Any = diffusers.AutoencoderKL, **options: Any) -> Any:
    return kind(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(4, 8, 8),
        norm_num_groups=2,
        **options,
    )
