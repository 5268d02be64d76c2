"""The encoders and VAEs that the families' tiny models share: real classes, random weights and very few channels."""

import string
from collections.abc import Iterable
from typing import Any

import diffusers
import transformers
from tokenizers.pre_tokenizers import ByteLevel

CLIP_WIDTH, SECOND_WIDTH, QWEN_WIDTH = 16, 24, 8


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


def qwen_image_vae() -> Any:
    sizes = {"base_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1, "temperal_downsample": [False, True]}
    latents = {"z_dim": 4, "latents_mean": [0.1, -0.2, 0.3, 0], "latents_std": [0.5, 2, 1.5, 1]}
    return diffusers.AutoencoderKLQwenImage(**sizes, **latents)


def vae(kind: Any = diffusers.AutoencoderKL, **options: Any) -> Any:
    return kind(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(4, 8, 8),
        norm_num_groups=2,
        **options,
    )
