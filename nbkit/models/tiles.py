"""Decoding a picture in overlapping tiles. At full size a VAE's activations can outweigh a training step's."""

from typing import Any


def tile_side(resolution: int) -> int:
    return 512 if resolution > 512 else max(16, resolution // 16 * 8)


def decode_in_tiles(vae: Any, resolution: int, vae_scale: int) -> None:
    # diffusers' own tiles are as large as the model's usual picture, and so would save nothing.
    vae.enable_tiling()
    vae.tile_sample_min_size = tile_side(resolution)
    vae.tile_latent_min_size = tile_side(resolution) // vae_scale
