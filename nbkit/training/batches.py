"""From training items to batches.

Each item has its own generator, on the CPU, so its noise is the same on any device and in any batch.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from nbkit.data.sampler import TrainingItem
from nbkit.model import Model, send
from nbkit.numerics.precision import TRAINED
from nbkit.objectives.base import Batch
from nbkit.storage.checksummed import Tensors
from nbkit.training.data import TrainingData
from nbkit.training.encodings import Encodings, joined
from nbkit.workarounds import tree_map_only

# A model's mask may miss a part of the subject, which must still be learned.
AUTO_UNMASKED_WEIGHT = 0.1


class BatchLoader:
    def __init__(self, model: Model, data: TrainingData, encodings: Encodings) -> None:
        self._model, self._encodings, self._data, self._config = model, encodings, data, data.config
        self._own_prompts, self._device = data.objective.prompts(data.prompter), model.plan.device
        self._prefetched: dict[tuple[TrainingItem, ...], dict[str, Any]] = {}

    def batch(self, items: Sequence[TrainingItem], text_learns: bool) -> Batch:
        """The text encoders that learn are run here, with gradients if `text_learns`."""
        on_host = self._prefetched.pop(tuple(items), None) or self._on_host(items)
        inputs = tree_map_only(torch.Tensor, lambda tensor: send(tensor, self._device), on_host)
        with torch.set_grad_enabled(text_learns), self._model.plan.autocast():
            prompts = {name: self._model.embed(text) for name, text in inputs.pop("texts").items()}
        return Batch(**inputs, prompts=prompts)

    def prefetch(self, micro_batches: Iterable[Sequence[TrainingItem]]) -> None:
        self._prefetched = {tuple(items): self._on_host(items) for items in micro_batches}

    def _on_host(self, items: Sequence[TrainingItem]) -> dict[str, Any]:
        prompts = {name: [prompt] * len(items) for name, prompt in self._own_prompts.items()}
        prompts["caption"] = [self._data.caption_of(item.example, item.crop, item.caption) for item in items]
        inputs = {
            **joined([self._random_parts(item) for item in items]),
            "extras": joined([self._extras(item) for item in items]),
            "texts": {name: self._encodings.text(self._model.frozen_encoders, each) for name, each in prompts.items()},
            "loss_weights": self._loss_weights(items),
        }
        # Sending pinned memory to a GPU does not wait for it.
        return (
            tree_map_only(torch.Tensor, lambda tensor: tensor.pin_memory(), inputs)
            if self._device.type == "cuda"
            else inputs
        )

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
            "spare_quantiles": uniform(),
        }

    def _extras(self, item: TrainingItem) -> Tensors:
        crop = item.crop
        framing = [*reversed(crop.original), crop.top, crop.left, *reversed(crop.size)]
        # Never in 16 bits: bf16 cannot tell 1365 from 1368.
        extras = {
            "framing": torch.tensor([framing], dtype=TRAINED),
            "guidance": torch.tensor([self._config.train_guidance], dtype=TRAINED),
        }
        if references := item.example.references:
            extras["references"] = torch.stack([self._encodings.latents(each, crop)["mean"] for each in references], 1)
        return extras

    def _loss_weights(self, items: Sequence[TrainingItem]) -> torch.Tensor | None:
        masks = [self._encodings.mask(item.example, item.crop) for item in items]
        if (first := next((mask for mask in masks if mask is not None), None)) is None:
            return None
        covered = torch.stack([torch.ones_like(first) if mask is None else mask for mask in masks]).unsqueeze(1)
        outside = torch.tensor([self._unmasked_weight(item) for item in items]).view(-1, 1, 1, 1)
        return covered + (1 - covered) * outside

    def _unmasked_weight(self, item: TrainingItem) -> float:
        if (given := self._config.unmasked_weight) is not None:
            return given
        return AUTO_UNMASKED_WEIGHT if (item.example.concept or self._config).masks == "auto" else 0.0
