"""From training items to batches: encoding images and text once, and drawing each item's noise.

An encoder is loaded only if the cache lacks something, and is then unloaded. Inputs are encoded one at a time, so that
an entry does not depend on what else was missing. Each item has its own generator, on the CPU, so its noise is the same
on any device and in any batch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from diffusers.image_processor import VaeImageProcessor

from nbkit.config import Config
from nbkit.data.dataset import Example
from nbkit.data.images import Crop
from nbkit.data.sampler import TrainingItem
from nbkit.errors import Error
from nbkit.events import tracked
from nbkit.models.families.base import Family
from nbkit.models.loading import free_memory, is_out_of_memory, load_tokenizer, load_weights
from nbkit.models.model import Model, send, unload_models
from nbkit.models.precision import TRAINED, Plan, rounded_dtypes
from nbkit.models.streaming import StreamedEncoder
from nbkit.models.text import EncodedText, Prompt, Prompter, TextEncoder, read_by_the_denoiser
from nbkit.seeds import digest
from nbkit.storage.cache import Cache
from nbkit.storage.checksummed import TensorMap, Tensors
from nbkit.storage.run import Run

# Raise this when the same input would be encoded differently, to leave older cache files unused.
CACHE_FORMAT = 1


@dataclass(frozen=True)
class Batch:
    """The inputs of one pass through the model."""

    # Each item's seed, for its dropout masks.
    seeds: list[int]
    latents: torch.Tensor
    noise: torch.Tensor
    # Uniform in [0, 1), one for each item. The objective turns it into a timestep.
    quantiles: torch.Tensor
    # A second such draw, for an objective that also draws a guidance scale.
    guidance_quantiles: torch.Tensor
    extras: Tensors
    text: EncodedText
    # For distillation's teacher, if the family guides against a negative prompt.
    negative_text: EncodedText | None
    # The weight of the loss at each latent, if an item has a mask.
    loss_weights: torch.Tensor | None = None

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        def changed(tensors: Tensors) -> Tensors:
            return {name: change(tensor) for name, tensor in tensors.items()}

        own: dict[str, Any] = changed({name: item for name, item in vars(self).items() if torch.is_tensor(item)})
        text = self.text._replace(cached={name: changed(output) for name, output in self.text.cached.items()})
        return replace(self, **own, extras=changed(self.extras), text=text)


class Encodings:
    """The latents and prompt embeddings of a run, on the host."""

    def __init__(self, family: Family, plan: Plan, run: Run) -> None:
        self._family, self._plan, self._run = family, plan, run
        self._entries: dict[str, dict[str, TensorMap]] = defaultdict(dict)
        # How much of each latent's pixels a mask covers.
        self._masks: dict[tuple[str, str, Crop], torch.Tensor] = {}

    def add_images(self, images: Iterable[tuple[Example, Crop]]) -> None:
        """A reference and a mask get their image's crop and flip."""
        images = list(images)
        references = [(example.reference, crop) for example, crop in images if example.reference]
        self._add("vae", {_image_key(*image): image for image in (*images, *references)}, self._encode_images)
        mask_of = lru_cache(maxsize=1)(lambda example: example.mask)
        for example, crop in images:
            if example.load_mask and self.mask(example, crop) is None:
                shares = np.asarray(crop.apply(mask_of(example)).reduce(self._family.latents.scale)) / 255
                self._masks[example.label, example.content_digest, crop] = torch.tensor(shares, dtype=TRAINED)

    def add_prompts(self, model: Model, prompts: Iterable[Prompt]) -> None:
        """Encode with the model's frozen encoders. A loaded model stays loaded, and they are streamed beside it."""
        inputs = {digest(*prompt): prompt for prompt in sorted(prompts, key=_form_of)}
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
        keys, encoders = [digest(*prompt) for prompt in prompts], read_by_the_denoiser(encoders)
        cached = {encoder.name: _joined([self._entries[encoder.name][key] for key in keys]) for encoder in encoders}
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
        source, choice = self._family.source, self._plan.components[component]
        arithmetic = f"scaled {choice.storage}" if choice.is_scaled else str(choice.storage)
        encoder = digest(CACHE_FORMAT, source.fingerprint(component), source.config(component), arithmetic)
        encoder = digest(encoder, source.fingerprint(reads)) if reads else encoder
        cache = Cache(self._run.cache, f"{component}-{encoder[:12]}", inputs, self._run.read_only)
        if missing := [key for key in inputs if key not in cache.entries]:
            if needs_room:
                unload_models()
            with torch.no_grad():
                outputs = (self._on_host(component, out) for out in encode([inputs[key] for key in missing]))
                cache.add(zip(missing, outputs, strict=True))
            free_memory()
        self._entries[component] |= cache.entries

    def _encode_texts(self, encoder: TextEncoder, is_streamed: bool, prompts: list[Prompt]) -> Iterable[Tensors]:
        tokenizer = load_tokenizer(self._family.source, encoder.tokenizer)
        task, where = f"Encoding text ({encoder.name})", (self._family.source, encoder.name, self._plan)
        if not is_streamed:
            model = load_weights(*where, encoder.block_lists)
            for prompt in tracked(task, prompts):
                read = self._entries[encoder.reads][digest(*prompt)] if encoder.reads else {}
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
        picture = lru_cache(maxsize=1)(lambda example: example.image)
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
        # Half the size keeps twice as many captions' embeddings in the run folder.
        dtypes = rounded_dtypes(output) if self._plan.components[component].is_scaled else {}
        return {name: tensor.to("cpu", dtypes.get(name)).contiguous() for name, tensor in output.items()}


class BatchLoader:
    def __init__(self, encodings: Encodings, prompter: Prompter, config: Config, model: Model) -> None:
        self._encodings, self._prompter, self._config = encodings, prompter, config
        self._encoders, self._device = model.frozen_encoders, model.plan.device
        self._prefetched: dict[tuple[TrainingItem, ...], Batch] = {}

    def batch(self, items: Sequence[TrainingItem]) -> Batch:
        """The batch of these items, on the device."""
        batch = self._prefetched.pop(tuple(items), None) or self._on_host(items)
        return batch.map(lambda tensor: send(tensor, self._device))

    def prefetch(self, passes: Iterable[Sequence[TrainingItem]]) -> None:
        """Have the host prepare these while the device is busy."""
        self._prefetched = {tuple(items): self._on_host(items) for items in passes}

    def _on_host(self, items: Sequence[TrainingItem]) -> Batch:
        captions, negative_text = [self._prompter.caption(item.caption) for item in items], None
        if self._config.lcm and self._prompter.negative:
            negative_text = self._encodings.text(self._encoders, [self._prompter.negative] * len(items))
        batch = Batch(
            seeds=[item.seed for item in items],
            **_joined([self._random_parts(item) for item in items]),
            extras=_joined([self._extras(item) for item in items]),
            text=self._encodings.text(self._encoders, captions),
            negative_text=negative_text,
            loss_weights=self._loss_weights(items),
        )
        # Sending pinned memory to a GPU does not wait for it.
        return batch.map(lambda tensor: tensor.pin_memory()) if self._device.type == "cuda" else batch

    def _random_parts(self, item: TrainingItem) -> Tensors:
        generator = torch.Generator().manual_seed(item.seed)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=TRAINED, device="cpu")

        def uniform() -> torch.Tensor:
            return torch.rand(1, generator=generator, dtype=TRAINED, device="cpu")

        posterior = self._encodings.latents(item.example, item.crop)
        shape = posterior["mean"].shape
        quantile = uniform()
        return {
            "quantiles": quantile if item.quantile is None else quantile.fill_(item.quantile),
            "latents": posterior["mean"] + posterior["std"] * normal(*shape),
            "noise": normal(*shape) + self._config.noise_offset * normal(*shape[:2], 1, 1),
            "guidance_quantiles": uniform(),
        }

    def _extras(self, item: TrainingItem) -> Tensors:
        crop = item.crop
        framing = [*reversed(crop.original), crop.top, crop.left, *reversed(crop.size)]
        # Never in 16 bits: bf16 cannot tell 1365 from 1368.
        extras = {
            "framing": torch.tensor([framing], dtype=TRAINED),
            "guidance": torch.tensor([self._config.train_guidance], dtype=TRAINED),
        }
        if reference := item.example.reference:
            extras["reference"] = self._encodings.latents(reference, crop)["mean"]
        return extras

    def _loss_weights(self, items: Sequence[TrainingItem]) -> torch.Tensor | None:
        masks = [self._encodings.mask(item.example, item.crop) for item in items]
        if (first := next((mask for mask in masks if mask is not None), None)) is None:
            return None
        covered = torch.stack([torch.ones_like(first) if mask is None else mask for mask in masks]).unsqueeze(1)
        return covered + (1 - covered) * self._config.unmasked_weight


def _form_of(prompt: Prompt) -> tuple[int, int]:
    """What the prompts of one batch share."""
    return prompt.windows, prompt.skipped


def _batches_of(prompts: list[Prompt], encoder: TextEncoder, tokenizer: Any) -> list[list[Prompt]]:
    alike = groupby(prompts, lambda prompt: (_form_of(prompt), encoder.length(tokenizer, prompt.text)))
    groups, most = (list(group) for _, group in alike), encoder.most_prompts
    return [group[first : first + most] for group in groups for first in range(0, len(group), most)]


def _joined(parts: Sequence[TensorMap]) -> Tensors:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _image_key(example: Example, crop: Crop) -> str:
    return digest(example.content_digest, astuple(crop.for_partner(example.size)), *example.code_points or ())
