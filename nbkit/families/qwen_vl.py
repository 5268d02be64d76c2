"""Qwen3-VL's processor, without the video part, for which transformers' own needs torchvision."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from PIL import Image

PICTURE_TOKEN = "<|image_pad|>"


class Qwen3VLProcessor(transformers.ProcessorMixin):
    """It does what pipelines ask of transformers' class, and has its name, since indexes record that."""

    def __init__(self, tokenizer: Any, image_processor: Any) -> None:
        self.tokenizer, self.image_processor = tokenizer, image_processor

    @classmethod
    def from_pretrained(cls, folder: Any, *_: Any, **__: Any) -> Any:
        # Not the automatic class, which would read any model's config in the same folder.
        tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder)
        return cls(tokenizer, transformers.Qwen2VLImageProcessorPil.from_pretrained(folder))

    def save_pretrained(self, folder: str | Path, **_: Any) -> None:
        self.tokenizer.save_pretrained(folder)
        self.image_processor.save_pretrained(folder)

    def __repr__(self) -> str:
        return f"Qwen3VLProcessor({self.tokenizer.name_or_path!r})"

    def apply_chat_template(self, turns: Any, tokenize: bool = False, **options: Any) -> Any:
        text = self.tokenizer.apply_chat_template(turns, tokenize=False, **options)
        return self.tokenizer([text]).input_ids if tokenize else text

    def __call__(self, text: Any, images: Sequence[Image.Image] = (), **options: Any) -> Any:
        """With images, `text` is a list. Their sides are multiples of a token's, so none is resized."""
        if not images:
            return self.tokenizer(text, **options)
        pixels = self.image_processor(list(images), do_resize=False, return_tensors="pt")
        counts = iter((pixels["image_grid_thw"].prod(dim=1) // self.image_processor.merge_size**2).tolist())
        parts = (each.split(PICTURE_TOKEN) for each in text)
        texts = [first + "".join(PICTURE_TOKEN * next(counts) + each for each in rest) for first, *rest in parts]
        tokens = self.tokenizer(texts, **options)
        is_picture = tokens["input_ids"] == self.tokenizer.convert_tokens_to_ids(PICTURE_TOKEN)
        return transformers.BatchFeature({**tokens, **pixels, "mm_token_type_ids": is_picture.int()})
