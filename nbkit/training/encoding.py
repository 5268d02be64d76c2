"""Encoding images and text once. Each encoder loads only if the cache lacks something, and then leaves.

Inputs are encoded one at a time, so that an entry's bits do not depend on what else was missing.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch
from diffusers.image_processor import VaeImageProcessor

from nbkit.data.crops import Crop
from nbkit.data.dataset import Example
from nbkit.errors import Error, some_of
from nbkit.models.families.base import Family, Tensors
from nbkit.models.loading import load_tokenizer, load_weights
from nbkit.models.precision import Plan
from nbkit.models.resident import free_memory
from nbkit.seeds import digest
from nbkit.storage.cache import Cache
from nbkit.training.events import Note, Report, tracked

# Raise this when the same input would be encoded differently, to leave older cache files unused.
CACHE_FORMAT = 1


class Encoded:
    """The latents and prompt embeddings of a run, in host memory."""

    def __init__(
        self,
        family: Family,
        plan: Plan,
        folder: Path,
        images: Iterable[tuple[Example, Crop]],
        texts: Iterable[str],
        report: Report,
    ) -> None:
        self._family, self._plan, self._folder, self._report = family, plan, folder, report
        by_key = {digest(text): text for text in texts}
        self._texts = [self._cached(name, by_key, self._encode_texts) for name in family.text_encoders]
        self._latents = self._cached("vae", {_image_key(*image): image for image in images}, self._encode_images)

    def latents(self, example: Example, crop: Crop) -> Tensors:
        return self._latents[_image_key(example, crop)]

    def prompt(self, text: str) -> Tensors:
        """The pipeline's arguments in place of `text`, as a batch of one."""
        shares = [entries[digest(text)] for entries in self._texts]
        names = {name for share in shares for name in share}
        return {name: torch.cat([share[name] for share in shares if name in share], dim=-1) for name in names}

    def _cached(
        self, component: str, inputs: Mapping[str, Any], encode: Callable[[str, list[Any]], Iterable[Tensors]]
    ) -> dict[str, Tensors]:
        source, dtype = self._family.source, self._plan.components[component].storage
        encoder = digest(CACHE_FORMAT, source.fingerprint(component), source.config(component), str(dtype))
        cache = Cache(self._folder, f"{component}-{encoder[:12]}", inputs)
        if missing := [key for key in inputs if key not in cache.entries]:
            with torch.no_grad():
                outputs = (self._on_host(component, out) for out in encode(component, [inputs[key] for key in missing]))
                cache.add(zip(missing, outputs, strict=True))
            free_memory()
        return cache.entries

    def _encode_texts(self, name: str, texts: list[str]) -> Iterable[Tensors]:
        tokenizer = load_tokenizer(self._family.source, name)
        limit = tokenizer.model_max_length
        if cut := [f'"{text[:30]}…"' for text in texts if len(tokenizer(text, verbose=False).input_ids) > limit]:
            self._report(Note(f"The {name} reads only the first {limit} tokens of {some_of(cut, most=3)}."))
        encoder = load_weights(self._family.source, name, self._plan)
        for text in tracked(f"Encoding text ({name})", texts, self._report):
            yield self._family.encode_text(name, tokenizer, encoder, text)

    def _encode_images(self, name: str, images: list[tuple[Example, Crop]]) -> Iterable[Tensors]:
        vae = load_weights(self._family.source, name, self._plan)
        for example, crop in tracked("Encoding images", images, self._report):
            pixels = VaeImageProcessor(do_resize=False).preprocess(crop.apply(example.image))
            yield self._family.encode_image(vae, pixels.to(vae.device, vae.dtype))

    def _on_host(self, component: str, output: Tensors) -> Tensors:
        if not all(tensor.isfinite().all() for tensor in output.values()):
            raise Error(
                f"The {component} gave values that are not finite. "
                'If it runs in fp16, set precision to "bf16" or "fp32"; otherwise download the model again.'
            )
        return {name: tensor.cpu().contiguous() for name, tensor in output.items()}


def _image_key(example: Example, crop: Crop) -> str:
    return digest(example.content_digest, astuple(crop))
