"""A VAE whose latents are normalised in patches of 2 x 2, by a batch norm's statistics."""

from abc import ABC
from typing import Any

import torch
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from nbkit.families.base import Family
from nbkit.storage.checksummed import Tensors


class WithPatchVae(Family, ABC):
    patch = 2

    def encode_image(self, vae: Any, pixels: torch.Tensor) -> Tensors:
        """Its makers take the distribution's mode."""
        patches = pixel_unshuffle(vae.encode(pixels).latent_dist.mode(), self.patch)
        mean, variance = vae.bn.running_mean.view(-1, 1, 1), vae.bn.running_var.view(-1, 1, 1)
        latents = pixel_shuffle((patches - mean) / (variance + vae.config.batch_norm_eps).sqrt(), self.patch)
        return {"mean": latents, "std": torch.zeros_like(latents)}
