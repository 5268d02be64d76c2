"""Encoding a run's images and text once, and keeping the results in its cache.

An encoder is loaded only if the cache lacks something, and is then unloaded. Inputs are encoded one at a time, so that
an entry does not depend on what else was missing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from diffusers.image_processor import VaeImageProcessor

from nbkit.data.crops import Crop
from nbkit.data.dataset import Example
from nbkit.errors import Error
from nbkit.events import tracked
from nbkit.families.text import EncodedText, Prompt, TextEncoder, read_by_the_denoiser
from nbkit.loading.ram import free_memory, is_out_of_memory
from nbkit.loading.streaming import StreamedEncoder
from nbkit.loading.weights import load_weights
from nbkit.memory.planner import Planner
from nbkit.model import Model, unload_models
from nbkit.numerics.precision import TRAINED, rounded_dtypes
from nbkit.seeds import digest
from nbkit.storage.cache import Cache
from nbkit.storage.checksummed import TensorMap, Tensors
from nbkit.storage.run import Run
from nbkit.training.data import TrainingData

# Raise this when the same input would be encoded differently, to leave older cache files unused.
CACHE_FORMAT = 1
# Stands for the precision of what was encoded ahead of a run.
_PREPARED = "fp32, rounded"


class Encodings:
    """The latents and prompt embeddings of a run, on the host."""

    def __init__(
        self,
        data: TrainingData,
        planner: Planner,
        run: Run,
        class_captions: Callable[[], list[str]],
        prepares: bool = False,
    ) -> None:
        """If it `prepares`, it encodes for a later runtime, whose precision is not known."""
        self._prepares = prepares
        self.planner, self._data, self._run, self._class_captions = planner, data, run, class_captions
        self._family, self._plan = planner.estimator.family, planner.estimator.plan
        self._entries: dict[str, dict[str, TensorMap]] = defaultdict(dict)
        # How much of each latent's pixels a mask covers.
        self._masks: dict[tuple[str, str, Crop], torch.Tensor] = {}

    def load(self, model: Model, *new_prompts: Prompt) -> None:
        """Load a model with all of its inputs ready. The frozen encoders come and go before the denoiser arrives."""

        def encode_and_load() -> None:
            self.add_all(model, *new_prompts)
            model.load()

        if new_prompts or not model.is_loaded:
            self.planner.retry_on_oom(model, "training", encode_and_load)

    def add_all(self, model: Model, *new_prompts: Prompt) -> None:
        of_classes = map(self._data.prompter.caption, self._class_captions())
        self.add_prompts(model, [*self._data.prompts(), *of_classes, *new_prompts])
        self.add_images(self._data.images())

    def add_images(self, images: Iterable[tuple[Example, Crop]]) -> None:
        """A reference and a mask get their image's crop and flip."""
        images = list(images)
        references = [(reference, crop) for example, crop in images for reference in example.references]
        self._add("vae", {_image_key(*image): image for image in (*images, *references)}, self._encode_images)
        mask_of = lru_cache(maxsize=1)(lambda example: example.mask)
        for example, crop in images:
            if example.load_mask and self.mask(example, crop) is None:
                shares = np.asarray(crop.apply(mask_of(example)).reduce(self._family.latents.scale)) / 255
                self._masks[example.label, example.content_digest, crop] = torch.tensor(shares, dtype=TRAINED)

    def add_prompts(self, model: Model, prompts: Iterable[Prompt]) -> None:
        """Encode with the model's frozen encoders. A loaded model stays loaded, and they are streamed beside it."""
        inputs = {prompt.key: prompt for prompt in sorted(prompts, key=_form_of)}
        for encoder in model.frozen_encoders:
            if encoder.reads:
                self._add(encoder.name, inputs, partial(self._encode_texts, encoder, False), False, encoder.reads)
                continue
            is_streamed = model.is_loaded or encoder.name in model.memory.streamed
            try:
                self._add(encoder.name, inputs, partial(self._encode_texts, encoder, is_streamed), not is_streamed)
                continue
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # A streamed encoder gives the same bits.
            free_memory()
            self._add(encoder.name, inputs, partial(self._encode_texts, encoder, True))

    @property
    def bytes_in_memory(self) -> int:
        held = (entry for entries in self._entries.values() for entry in entries.values() if isinstance(entry, dict))
        return sum(tensor.nbytes for entry in held for tensor in entry.values())

    def latents(self, example: Example, crop: Crop) -> Tensors:
        return dict(self._entries["vae"][_image_key(example, crop)])

    def mask(self, example: Example, crop: Crop) -> torch.Tensor | None:
        return self._masks.get((example.label, example.content_digest, crop))

    def text(self, encoders: Sequence[TextEncoder], prompts: Sequence[Prompt]) -> EncodedText:
        keys, encoders = [prompt.key for prompt in prompts], read_by_the_denoiser(encoders)
        cached = {encoder.name: joined([self._entries[encoder.name][key] for key in keys]) for encoder in encoders}
        return EncodedText(prompts, cached)

    def _add(
        self,
        component: str,
        inputs: Mapping[str, Any],
        encode: Callable[[list[Any]], Iterable[Tensors]],
        needs_room: bool = True,
        reads: str | None = None,
    ) -> None:
        if inputs.keys() <= self._entries[component].keys():
            return
        source = self._family.source

        def cache_of(precision: str, wanted: Iterable[str]) -> Cache:
            encoder = digest(CACHE_FORMAT, source.fingerprint(component), source.config(component), precision)
            encoder = digest(encoder, source.fingerprint(reads)) if reads else encoder
            return Cache(self._run.cache, f"{component}-{encoder[:12]}", wanted, self._run.read_only)

        cache = cache_of(_PREPARED if self._rounds(component) else self._plan.components[component].cache_key, inputs)
        found = cache.entries
        if not inputs.keys() <= found.keys() and self._data.config.precision != "fp32":
            found = cache_of(_PREPARED, inputs.keys() - found.keys()).entries | found
        if missing := [key for key in inputs if key not in found]:
            if needs_room:
                unload_models()
            with torch.no_grad():
                outputs = (self._on_host(component, out) for out in encode([inputs[key] for key in missing]))
                cache.add(zip(missing, outputs, strict=True), must_be_small=self._prepares)
            free_memory()
        self._entries[component] |= found | cache.entries

    def _rounds(self, component: str) -> bool:
        """A VAE runs in fp32 everywhere. Text is kept in 16 bits, as on a GPU, since it takes far more room."""
        return self._prepares and component != "vae" and self._data.config.precision != "fp32"

    def _encode_texts(self, encoder: TextEncoder, is_streamed: bool, prompts: list[Prompt]) -> Iterable[Tensors]:
        tokenizer = self._family.tokenizer(encoder.tokenizer)
        task, where = f"Encoding text ({encoder.name})", (self._family.source, encoder.name, self._plan)
        if not is_streamed:
            model = load_weights(*where, encoder.block_lists)
            for prompt in tracked(task, prompts):
                read = self._entries[encoder.reads][prompt.key] if encoder.reads else {}
                on_device = {name: tensor.to(model.device, model.dtype) for name, tensor in read.items()}
                yield self._family.embed(encoder, tokenizer, model, [prompt], on_device)
            return
        streamed = StreamedEncoder(*where, encoder.block_lists)
        for batch in tracked(task, _batches_of(prompts, encoder, tokenizer)):
            streamed.prompts = len(batch)
            outputs = self._family.embed(encoder, tokenizer, streamed.model, batch)
            for number in range(len(batch)):
                yield {name: output[number : number + 1].clone() for name, output in outputs.items()}

    def _encode_images(self, images: list[tuple[Example, Crop]]) -> Iterable[Tensors]:
        vae = load_weights(self._family.source, "vae", self._plan)
        # An image's crops follow each other.
        picture = lru_cache(maxsize=1)(lambda example: example.image_in(self._family.latents.mode))
        for example, crop in tracked("Encoding images", images):
            pixels = VaeImageProcessor(do_resize=False).preprocess(crop.apply(picture(example)))
            yield self._family.encode_image(vae, pixels.to(vae.device, vae.dtype))

    def _on_host(self, component: str, output: Tensors) -> Tensors:
        if not all(tensor.isfinite().all() for tensor in output.values()):
            raise Error(
                f"The {component} gave values that are not finite. "
                f"If it runs in fp16, set precision to {self._plan.wider_precisions}; "
                "otherwise download the model again."
            )
        choice = self._plan.components[component]
        dtypes = rounded_dtypes(output) if self._rounds(component) else choice.cached_dtypes(output)
        return {name: tensor.to("cpu", dtypes.get(name)).contiguous() for name, tensor in output.items()}


def _form_of(prompt: Prompt) -> tuple[object, ...]:
    """What the prompts of one batch share."""
    return prompt.windows, prompt.skipped, [picture.size for picture in prompt.pictures]


def _batches_of(prompts: list[Prompt], encoder: TextEncoder, tokenizer: Any) -> list[list[Prompt]]:
    alike = groupby(prompts, lambda prompt: (_form_of(prompt), encoder.length(tokenizer, prompt.text)))
    groups, most = (list(group) for _, group in alike), encoder.most_prompts
    return [group[first : first + most] for group in groups for first in range(0, len(group), most)]


def joined(parts: Sequence[TensorMap]) -> Tensors:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _image_key(example: Example, crop: Crop) -> str:
    return digest(example.content_digest, astuple(crop.for_partner(example.size)), *example.code_points or ())
