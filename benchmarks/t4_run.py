"""Model a whole run on a T4 at its defaults: the start, the steps, the galleries and the saves. See `t4_step.py`."""

import torch

from benchmarks.t4_step import Denoiser, compiler_for_a_t4, denoiser_from_the_command_line, without_values
from nbkit.data.sampler import PRESERVATION_INTERVAL
from nbkit.loading.components import load_skeleton
from nbkit.memory.estimate import state_bytes
from nbkit.memory.forecast import MOST_INTERVALS, USUAL_IMAGES
from nbkit.storage.budget import DEFAULT_SECONDS
from nbkit.training.validation import SHARE_FOR_MEASURES, SHARE_OF_TIME

# Assumptions, in bytes a second: from the Hub, from the disk to the card, and from the card to the host.
DOWNLOAD_RATE, LOADING_RATE, COPY_RATE = 100e6, 200e6, 6e9
PICTURES = 4


def pass_seconds(denoiser: Denoiser, images: int) -> float:
    with torch.no_grad(), denoiser.costs() as costs:
        denoiser.predict(images)
    return costs.seconds.total()


def vae_seconds(denoiser: Denoiser) -> tuple[float, float]:
    """To encode an image, and to decode one."""
    family, side = denoiser.family, denoiser.hparams.resolution
    vae, latents = load_skeleton(family.source, "vae"), (family.latents.channels, *[side // family.latents.scale] * 2)
    with denoiser.costs():
        without_values(vae)
    with torch.no_grad(), denoiser.costs() as encoding:
        family.encode_image(vae, torch.empty(1, len(family.latents.mode), side, side))
    with torch.no_grad(), denoiser.costs() as decoding:
        family.decode_latents(vae, torch.empty(1, *latents))
    return encoding.seconds.total(), decoding.seconds.total()


def main() -> None:
    with compiler_for_a_t4() as compiler:
        denoiser = denoiser_from_the_command_line(__doc__)
        family, hparams, estimator = denoiser.family, denoiser.hparams, denoiser.estimator
        guided = 2 if family.takes_negative_prompt and hparams.sample_guidance > family.unguided else 1
        step, plain, alone = denoiser.step().seconds.total(), pass_seconds(denoiser, 1), pass_seconds(denoiser, guided)
        compiling = compiler.seconds
        together = pass_seconds(denoiser, guided * PICTURES)
    encode, decode = vae_seconds(denoiser)
    published = 2 * family.parameter_count()
    # Output preservation adds a prediction of the base model, and a step's work.
    steps = hparams.steps * (step + (step + plain) / PRESERVATION_INTERVAL)
    gallery = PICTURES * (hparams.sample_steps * alone + decode)
    affordable = steps * (SHARE_OF_TIME - SHARE_FOR_MEASURES) // gallery
    galleries = int(min(MOST_INTERVALS + 1, max(2, affordable)))
    saves = steps // DEFAULT_SECONDS + 1
    parts = {
        f"Start: {published / 1e9:.0f} GB to download and load": published * (1 / DOWNLOAD_RATE + 1 / LOADING_RATE),
        f"Start: compiling (measured on this CPU), and encoding {USUAL_IMAGES} images": compiling
        + USUAL_IMAGES * encode,
        f"{hparams.steps} steps of {step:.2f} s, with output preservation": steps,
        "Measures, at the most that they may take": steps * SHARE_FOR_MEASURES,
        f"{galleries} galleries of {PICTURES} pictures in {hparams.sample_steps} steps": galleries * gallery,
        f"{saves:.0f} saves": saves * state_bytes(denoiser.config, estimator.trained_parameters) / COPY_RATE,
    }
    for name, seconds in parts.items():
        print(f"{seconds / 60:6.1f} min  {name}")
    print(f"Modelled: {sum(parts.values()) / 60:.0f} minutes.")
    # The run's cache has what the encoders and the VAE gave.
    again = 2 * estimator.parameters(family.denoiser)
    back = again * (1 / DOWNLOAD_RATE + 1 / LOADING_RATE) + compiling
    print(f"After a disconnect: {again / 1e9:.1f} GB, and {back / 60:.1f} minutes to the next step.")
    print(f"A gallery's pictures in one batch would save {1 - together / (PICTURES * alone):.0%} of their steps' time.")


if __name__ == "__main__":
    main()
