"""From drawn samples to tensors on the device.

Each sample has its own generator, on the CPU, so its noise is the same on any device and in any batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from nbkit.config import Config
from nbkit.data.sampler import Draw
from nbkit.models.families.base import Tensors
from nbkit.models.precision import TRAINED
from nbkit.training.encoding import Encoded


@dataclass(frozen=True)
class Batch:
    latents: torch.Tensor
    noise: torch.Tensor
    # Uniform in [0, 1), one for each sample. The objective turns it into a timestep.
    quantiles: torch.Tensor
    # The same again, for an objective that also draws a guidance scale.
    guidance_quantiles: torch.Tensor
    prompt: Tensors
    extras: Tensors


@dataclass(frozen=True)
class Inputs:
    """A batch on the host. For a GPU it is pinned, so that sending it waits for nothing."""

    random: Tensors
    extras: Tensors
    # What each frozen text encoder gave.
    texts: dict[str, Tensors]

    def batch(self, prompt: Tensors, device: torch.device) -> Batch:
        random, extras = (
            {name: send(item, device) for name, item in part.items()} for part in (self.random, self.extras)
        )
        return Batch(**random, prompt=prompt, extras=extras)


def make_inputs(
    draws: Sequence[Draw], encoded: Encoded, texts: dict[str, Tensors], config: Config, device: torch.device
) -> Inputs:
    def pinned(tensors: Tensors) -> Tensors:
        return {name: tensor.pin_memory() if device.type == "cuda" else tensor for name, tensor in tensors.items()}

    def joined(samples: list[Tensors]) -> Tensors:
        return pinned({name: torch.cat([sample[name] for sample in samples]) for name in samples[0]})

    return Inputs(
        random=joined([_random_parts(draw, encoded, config) for draw in draws]),
        extras=joined([_extras(draw, config) for draw in draws]),
        texts={encoder: pinned(share) for encoder, share in texts.items()},
    )


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, non_blocking=True)


def _random_parts(draw: Draw, encoded: Encoded, config: Config) -> Tensors:
    generator = torch.Generator().manual_seed(draw.seed)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=TRAINED, device="cpu")

    def uniform() -> torch.Tensor:
        return torch.rand(1, generator=generator, dtype=TRAINED, device="cpu")

    posterior = encoded.latents(draw.example, draw.crop)
    shape = posterior["mean"].shape
    quantile = uniform()
    return {
        "quantiles": quantile if draw.quantile is None else quantile.fill_(draw.quantile),
        "latents": posterior["mean"] + posterior["std"] * normal(*shape),
        "noise": normal(*shape) + config.noise_offset * normal(*shape[:2], 1, 1),
        "guidance_quantiles": uniform(),
    }


def _extras(draw: Draw, config: Config) -> Tensors:
    crop = draw.crop
    framing = [*reversed(crop.original), crop.top, crop.left, *reversed(crop.size)]
    # Never in 16 bits: bf16 cannot tell 1365 from 1368.
    return {
        "framing": torch.tensor([framing], dtype=TRAINED),
        "guidance": torch.tensor([config.train_guidance], dtype=TRAINED),
    }
