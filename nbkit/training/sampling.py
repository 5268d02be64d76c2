"""Generating samples with the stock pipeline around the loaded model.

Nothing is cast or moved, and autocast stays off: the pipeline runs as it would on the exported file.
"""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from nbkit.families.text import Prompt
from nbkit.loading.ram import free_memory
from nbkit.loading.weights import load_weights
from nbkit.model import Model, tile_side
from nbkit.numerics.precision import dtype_name
from nbkit.storage.checksummed import Tensors
from nbkit.training.data import TrainingData
from nbkit.training.encodings import Encodings
from nbkit.training.sample_requests import SampleOptions


class NotFiniteError(Exception):
    """A picture would have come out black. The message gives the cause and the remedy."""


class SampleGenerator:
    """Holds the VAE, so keep it only while generating."""

    def __init__(self, model: Model, data: TrainingData, encodings: Encodings) -> None:
        self.model, self._encodings, self._data = model, encodings, data
        self._hparams, self._scheduler = data.hparams, data.objective.scheduler
        self.vae: Any = None

    def generate(
        self, prompt: str, seed: int, options: SampleOptions, on_progress: Callable[[float], None] = lambda _: None
    ) -> Image.Image:
        """`on_progress` is told the share of the picture that is done."""
        return self._encodings.planner.retry_on_oom(
            self.model,
            "sampling",
            lambda: self._generate(self._pipeline(options.sampler), prompt, seed, options, on_progress),
        )

    def _pipeline(self, sampler: str | None) -> Any:
        """A new one each time, since running out of memory can reload the model."""
        model, family, denoiser = self.model, self.model.family, self.model.denoiser
        if self.vae is None:
            # A sample's tensors have other sizes than a step's, and cannot reuse the memory that those left.
            if model.memory.is_forecast:
                free_memory()
            self.vae = load_weights(family.source, "vae", model.plan)
        if model.memory.is_tiled:
            family.enable_tiling(self.vae, tile_side(self._hparams.resolution))
        pipeline = family.pipeline({family.denoiser: denoiser, "vae": self.vae}, self._scheduler, sampler)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    @torch.no_grad()
    def _generate(
        self, pipeline: Any, prompt: str, seed: int, options: SampleOptions, on_progress: Callable[[float], None]
    ) -> Image.Image:
        family = self.model.family
        sides = zip(("", "negative_"), map(self._embed, self._data.sample_prompts(prompt, options)), strict=False)
        embeddings = {side + name: tensor for side, tensors in sides for name, tensor in tensors.items()}
        for tensor in embeddings.values():
            self._require_finite(tensor, family.text_encoders[0].name)

        def check_latents(step: int, latents: torch.Tensor) -> None:
            self._require_finite(latents, family.denoiser)
            on_progress((step + 1) / (len(pipeline.scheduler.timesteps) + 1))

        # Checked at the decoder, because the pipeline goes on to clamp infinities to black or white.
        checking = self.vae.decoder.register_forward_hook(lambda _, __, pixels: self._require_finite(pixels, "vae"))
        with checking, self.model.as_exported():
            return family.generate(
                pipeline,
                check_latents,
                **family.pipeline_inputs(embeddings),
                **({"image": [*options.reference.images]} if options.reference else {}),
                width=options.width,
                height=options.height,
                num_inference_steps=options.steps,
                guidance_scale=options.guidance,
                generator=torch.Generator().manual_seed(seed),
            )

    def _embed(self, prompt: Prompt) -> Tensors:
        return self.model.embed(self._encodings.text(self.model.frozen_encoders, [prompt]))

    def _require_finite(self, tensor: torch.Tensor, component: str) -> None:
        if tensor.isfinite().all():
            return
        dtype = self.model.plan.components[component].storage
        if dtype == torch.float16:
            remedy = f"Set precision to {self.model.plan.wider_precisions}"
        elif component == "vae":
            remedy = "If the loss has risen, lower learning_rate; otherwise download the model again"
        else:
            remedy = "The weights may have diverged: lower learning_rate"
        name = "text encoder" if component.startswith("text_encoder") else component
        raise NotFiniteError(f"the {name} gave values that are not finite, in {dtype_name(dtype)}. {remedy}.")
