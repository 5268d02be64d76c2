"""Train the demo model from nothing: `python -m nbkit.demo.pretrain FOLDER`.

First the autoencoder, then the UNet and the text encoder together: on shapes, and at last also on confetti. None
sees the demo's subject.
"""

import argparse
import itertools
import string
from collections.abc import Callable, Iterable
from pathlib import Path
from random import Random
from typing import Any

import torch
from diffusers import AutoencoderKL, DiffusionPipeline
from diffusers.image_processor import VaeImageProcessor
from diffusers.optimization import get_cosine_schedule_with_warmup
from torch.nn.functional import l1_loss, mse_loss
from tqdm import trange

from nbkit import demo
from nbkit.demo import pictures
from nbkit.families.tiny import clip_tokenizer

SCENES = list(itertools.product(pictures.SHAPES, pictures.COLOURS, pictures.BACKGROUNDS))
CONFETTI = ("confetti", "any", "white")
OPENINGS = ("a", "a", "a", "an", "", "the", "a photo of a", "a drawing of a")
WORDS = (*pictures.SHAPES, *pictures.COLOURS, *pictures.BACKGROUNDS, "on", "of", "an", "the", "photo", "drawing")
PICTURES_PER_SCENE = 64


def untrained_pipeline() -> Any:
    """Random weights in the architecture that the configs in `demo/model` give.

    It predicts velocity, because a model this small shifts colours when it predicts noise.
    """
    pipeline = DiffusionPipeline.from_pretrained(demo.MODEL_FOLDER)
    torch.manual_seed(0)
    pipeline.register_modules(
        vae=type(pipeline.vae).from_config(pipeline.vae.config),
        unet=type(pipeline.unet).from_config(pipeline.unet.config),
        text_encoder=type(pipeline.text_encoder)(pipeline.text_encoder.config).float(),
        tokenizer=clip_tokenizer(WORDS),
    )
    for part in (pipeline, pipeline.vae, pipeline.unet):
        part.register_to_config(_name_or_path="")  # it would name this machine's folder
    return pipeline


def draw_scene(scene: tuple[str, str, str], random: Random) -> torch.Tensor:
    if scene == CONFETTI:
        return VaeImageProcessor().preprocess(pictures.confetti(random))
    shape, colour, background = scene
    image = pictures.shape(shape, pictures.COLOURS[colour], pictures.BACKGROUNDS[background], random)
    return VaeImageProcessor().preprocess(image)


def describe(scene: tuple[str, str, str], random: Random) -> str:
    """Captions vary, and some hold a made-up word, so that a user's own phrasing still works."""
    if random.random() < 0.1:
        return ""
    if scene == CONFETTI:
        return pictures.CONFETTI_PROMPT
    shape, colour, background = scene
    words = [random.choice(OPENINGS), colour, shape]
    if background != "white" or random.random() < 0.3:
        words.append(f"on {background}")
    if random.random() < 0.2:
        made_up = "".join(random.choices(string.ascii_lowercase, k=random.randint(2, 6)))
        words.insert(random.randint(0, len(words)), made_up)
    return " ".join(words)


def fit(name: str, parameters: Iterable[torch.Tensor], loss_of_batch: Callable[[], torch.Tensor], steps: int) -> None:
    parameters = list(parameters)
    optimizer = torch.optim.AdamW(parameters, lr=2e-3, betas=(0.9, 0.99), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 30, steps)
    for _ in (bar := trange(steps, desc=name, mininterval=5)):
        loss = loss_of_batch()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        bar.set_postfix(loss=loss.item(), refresh=False)


def train_autoencoder(vae: AutoencoderKL, steps: int, random: Random) -> None:
    def loss_of_batch() -> torch.Tensor:
        scenes = [draw_scene(scene, random) for scene in random.sample(SCENES, 2)]
        clutter = VaeImageProcessor().preprocess([pictures.clutter(random) for _ in range(6)])
        pixels = torch.cat([*scenes, clutter])
        posterior = vae.encode(pixels).latent_dist
        decoded = vae.decode(posterior.sample()).sample
        return l1_loss(decoded, pixels) + mse_loss(decoded, pixels) + 1e-6 * posterior.kl().mean()

    fit("autoencoder", vae.parameters(), loss_of_batch, steps)


def train_denoiser(pipeline: Any, steps: int, random: Random, with_confetti: bool) -> None:
    scenes = (SCENES + [CONFETTI] * 24 * with_confetti) * PICTURES_PER_SCENE
    with torch.no_grad():
        latents = torch.cat([pipeline.vae.encode(draw_scene(scene, random)).latent_dist.mean for scene in scenes])
    if not with_confetti:
        pipeline.vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 4))
    latents *= pipeline.vae.config.scaling_factor

    def loss_of_batch() -> torch.Tensor:
        chosen = random.sample(range(len(scenes)), 16)
        captions = [describe(scenes[number], random) for number in chosen]
        tokens = pipeline.tokenizer(captions, padding="max_length", return_tensors="pt").input_ids
        clean = latents[chosen]
        noise = torch.randn_like(clean)
        # The caption only matters while little of the picture shows, so favour the noisy end.
        timesteps = (torch.rand(len(chosen)) ** 0.6 * 1000).long().clamp(max=999)
        noisy = pipeline.scheduler.add_noise(clean, noise, timesteps)
        prediction = pipeline.unet(noisy, timesteps, pipeline.text_encoder(tokens)[0]).sample
        return mse_loss(prediction, pipeline.scheduler.get_velocity(clean, noise, timesteps))

    fit("denoiser", [*pipeline.unet.parameters(), *pipeline.text_encoder.parameters()], loss_of_batch, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--autoencoder-steps", type=int, default=5000)
    parser.add_argument("--denoiser-steps", type=int, default=7000)
    parser.add_argument("--confetti-steps", type=int, default=2000)
    arguments = parser.parse_args()
    random = Random(0)
    pipeline = untrained_pipeline()
    train_autoencoder(pipeline.vae, arguments.autoencoder_steps, random)
    train_denoiser(pipeline, arguments.denoiser_steps, random, with_confetti=False)
    train_denoiser(pipeline, arguments.confetti_steps, random, with_confetti=True)
    # Half the bytes, because the Colab copies of the notebooks carry the model inside.
    pipeline.to(dtype=torch.float16, silence_dtype_warnings=True).save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
