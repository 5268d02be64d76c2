"""Latent consistency distillation (Luo et al., 2023), with the model itself, less its adapter, as the teacher.

The student learns to name the same clean image before and after one guided DDIM step of the teacher.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from nbkit.config import Config
from nbkit.config.recipe import Recipe
from nbkit.errors import Error
from nbkit.training.batches import Batch
from nbkit.training.objectives.base import Model, diffusion_of, per_sample, positions_in, squared_error

# LCMScheduler's constants, which the adapter is sampled with.
SIGMA_DATA, TIMESTEP_SCALING = 0.5, 10.0


class Consistency:
    settings: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, scheduler_config: Mapping[str, Any], config: Config, recipe: Recipe, device: torch.device
    ) -> None:
        self._signal_powers, self._predicts_velocity = diffusion_of(scheduler_config, device)
        self._config, self._guidance = config, (recipe.lcm_guidance_min, recipe.lcm_guidance_max)
        if recipe.lcm_guidance_min > recipe.lcm_guidance_max:
            raise Error("lcm_guidance_min is {:g}, above lcm_guidance_max, {:g}. Set both.".format(*self._guidance))

    def losses(self, batch: Batch, model: Model) -> torch.Tensor:
        stride = len(self._signal_powers) // self._config.lcm_teacher_steps
        start = (positions_in(batch.quantiles, self._config.lcm_teacher_steps) + 1) * stride - 1
        end = (start - stride).clamp(min=0)
        noisy = self._mixed(batch.latents, batch.noise, start)
        with torch.no_grad():
            lowest, highest = self._guidance
            guidance = per_sample(lowest + (highest - lowest) * batch.guidance_quantiles)
            stepped = self._mixed(*self._unmixed(model.teach(batch, noisy, start, guidance), noisy, start), end)
            target = self._clean_image(model.predict(batch, stepped, end), stepped, end)
        prediction = self._clean_image(model.predict(batch, noisy, start), noisy, start)
        if self._config.lcm_loss == "l2":
            return squared_error(prediction, target)
        c = self._config.lcm_huber_c
        return (((prediction - target).square() + c**2).sqrt() - c).mean(dim=(1, 2, 3))

    def _amplitudes(self, timesteps: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        power = per_sample(self._signal_powers[timesteps])
        return power.sqrt(), (1 - power).sqrt()

    def _mixed(self, image: torch.Tensor, noise: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
        alpha, sigma = self._amplitudes(timesteps)
        return alpha * image + sigma * noise

    def _unmixed(
        self, output: torch.Tensor, noisy: torch.Tensor, timesteps: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The image and the noise that the denoiser's output implies."""
        alpha, sigma = self._amplitudes(timesteps)
        if self._predicts_velocity:
            return alpha * noisy - sigma * output, alpha * output + sigma * noisy
        return (noisy - sigma * output) / alpha, output

    def _clean_image(self, output: torch.Tensor, noisy: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
        """The consistency function. At timestep 0 it is its input, which anchors the whole chain."""
        time = per_sample(TIMESTEP_SCALING * timesteps)
        variance = time**2 + SIGMA_DATA**2
        return SIGMA_DATA**2 / variance * noisy + time / variance.sqrt() * self._unmixed(output, noisy, timesteps)[0]
