"""Drawing with the stock pipeline around the live model.

Nothing is cast or moved, and autocast stays off: the pipeline runs as it would on the exported file.
"""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from nbkit.models.loading import load_weights
from nbkit.models.precision import dtype_name
from nbkit.training.live_model import LiveModel


class NotFiniteError(Exception):
    """A picture would have come out black. The message gives the cause and the remedy."""


class Easel:
    """Holds the VAE, so keep it only while drawing."""

    def __init__(self, model: LiveModel) -> None:
        self._model, self._setup = model, model.setup
        family = self._setup.family
        components = {family.denoiser: model.denoiser, "vae": load_weights(family.source, "vae", self._setup.plan)}
        self.pipeline = family.pipeline(components, lcm=self._setup.config.lcm)
        self.pipeline.set_progress_bar_config(disable=True)

    @torch.no_grad()
    def draw(
        self, prompt: str, seed: int, steps: int | None = None, stepped: Callable[[float], None] | None = None
    ) -> Image.Image:
        """`stepped` is told the share of the picture that is done."""
        family, recipe = self._setup.family, self._setup.recipe
        embeddings = self._model.prompt([self._setup.prompter.sample(prompt)])
        if (negative := self._setup.prompter.negative()) is not None:
            embeddings |= {f"negative_{name}": tensor for name, tensor in self._model.prompt([negative]).items()}
        for tensor in embeddings.values():
            self._require_finite(tensor, family.clip_encoders[0])

        def check_latents(_: Any, step: int, timestep: Any, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
            self._require_finite(tensors["latents"], family.denoiser)
            if stepped:
                stepped((step + 1) / (self.pipeline.num_timesteps + 1))
            return {}

        # Checked at the decoder, because the pipeline goes on to clamp infinities to black or white.
        with self.pipeline.vae.decoder.register_forward_hook(lambda _, __, pixels: self._require_finite(pixels, "vae")):
            (image,) = self.pipeline(
                **embeddings,
                width=recipe.resolution,
                height=recipe.resolution,
                num_inference_steps=steps or recipe.sample_steps,
                guidance_scale=recipe.sample_guidance,
                generator=torch.Generator().manual_seed(seed),
                callback_on_step_end=check_latents,
            ).images
        return image

    def _require_finite(self, tensor: torch.Tensor, component: str) -> None:
        if tensor.isfinite().all():
            return
        dtype = self._setup.plan.components[component].storage
        if dtype == torch.float16:
            remedy = 'Set precision to "bf16" or "fp32"'
        elif component == "vae":
            remedy = "If the loss has risen, lower learning_rate; otherwise download the model again"
        else:
            remedy = "The weights may have diverged: lower learning_rate"
        name = "text encoder" if component.startswith("text_encoder") else component
        raise NotFiniteError(f"the {name} gave values that are not finite, in {dtype_name(dtype)}. {remedy}.")
