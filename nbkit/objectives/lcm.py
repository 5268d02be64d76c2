"""Latent consistency distillation (Luo et al., 2023). The teacher is the model itself without its adapter.

The student learns to predict the same clean image before and after one guided DDIM step of the teacher.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, cast

from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.errors import Error
from nbkit.objectives.base import Batch, Objective

if TYPE_CHECKING:
    from torch import Tensor

    from nbkit.families.base import Family
    from nbkit.families.schedules import Diffusion
    from nbkit.families.text import Prompt, Prompter
    from nbkit.model import Model

# LCMScheduler's constants, which the adapter is sampled with.
SIGMA_DATA, TIMESTEP_SCALING = 0.5, 10.0


class Consistency(Objective):
    name, title = "lcm", "LCM-LoRA"
    learns_subject = uses_add_noise = False
    scheduler = "LCMScheduler"
    usage_in_diffusers = "LCMScheduler, about 4 steps and guidance_scale=1"
    usage_elsewhere = "the lcm sampler, about 4 steps and a CFG of 1"

    @classmethod
    def is_chosen(cls, config: Config) -> bool:
        return config.lcm

    def defaults(self, family: Family, length: float) -> Hyperparameters:
        if not (defaults := family.distillation_defaults()):
            raise Error(f"LCM distillation is for UNets, and {family.title} is a flow model. Turn lcm off.")
        chosen = defaults.overridden_by(self.config, images=1)
        if (lowest := chosen.lcm_guidance_min) > (highest := chosen.lcm_guidance_max):
            raise Error(f"lcm_guidance_min is {lowest:g}, above lcm_guidance_max, {highest:g}. Set both.")
        return defaults

    def prompts(self, prompter: Prompter) -> dict[str, Prompt]:
        return {"negative": prompter.negative} if prompter.negative else {}

    def losses(self, model: Model, batch: Batch, hparams: Hyperparameters) -> Tensor:
        import torch

        config, schedule = self.config, cast("Diffusion", model.schedule)
        student = partial(model.predict, prompt=batch.prompts["caption"], extras=batch.extras)
        stride = schedule.length // config.lcm_teacher_steps
        start = (batch.quantiles * config.lcm_teacher_steps).long().clamp(max=config.lcm_teacher_steps - 1)
        start = (start + 1) * stride - 1
        end = (start - stride).clamp(min=0)
        noisy = schedule.mix(batch.latents, batch.noise, start)
        with torch.no_grad():
            guided = _teacher(model, batch, hparams, noisy, start)
            stepped = schedule.mix(*schedule.unmix(guided, noisy, start), end)
            target = _clean_image(schedule, student(stepped, end), stepped, end)
        squares = (_clean_image(schedule, student(noisy, start), noisy, start) - target).square()
        if config.lcm_loss == "l2":
            return batch.mean(squares)
        return batch.mean((squares + config.lcm_huber_c**2).sqrt() - config.lcm_huber_c)


def _teacher(model: Model, batch: Batch, hparams: Hyperparameters, noisy: Tensor, timesteps: Tensor) -> Tensor:
    """The base model's output under classifier-free guidance."""
    lowest, highest, caption = hparams.lcm_guidance_min, hparams.lcm_guidance_max, batch.prompts["caption"]
    guidance = (lowest + (highest - lowest) * batch.spare_quantiles).view(-1, 1, 1, 1)
    # A pipeline that encodes no negative prompt guides against zeros.
    negative = batch.prompts.get("negative") or {name: each.new_zeros(each.shape) for name, each in caption.items()}
    with model.at_strength(0):
        unguided, guided = (model.predict(noisy, timesteps, prompt, batch.extras) for prompt in (negative, caption))
    return unguided.lerp(guided, guidance)


def _clean_image(schedule: Diffusion, output: Tensor, noisy: Tensor, timesteps: Tensor) -> Tensor:
    """The consistency function. At timestep 0 it is its input, which anchors the whole chain."""
    time = (TIMESTEP_SCALING * timesteps).view(-1, 1, 1, 1)
    variance = time**2 + SIGMA_DATA**2
    return SIGMA_DATA**2 / variance * noisy + time / variance.sqrt() * schedule.unmix(output, noisy, timesteps)[0]
