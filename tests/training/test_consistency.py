"""LCM distillation, against diffusers' own schedulers and a stock teacher."""

import diffusers
import pytest
import torch

import nbkit
from tests.support.checks import DENOISERS, calls_to, stock_pipeline


def clean_image(config, call):
    """What LCMScheduler makes of a pass through the model."""
    scheduler = diffusers.LCMScheduler.from_config(config, original_inference_steps=1000)
    scheduler.set_timesteps(timesteps=call.timestep.tolist())
    return scheduler.step(call.output.sample.detach(), call.timestep[0], call.sample).denoised


@pytest.mark.parametrize(("family", "loss"), [("sd1", "huber"), ("sd2", "l2"), ("sdxl", "huber")])
def test_the_student_is_scored_against_itself_one_guided_ddim_step_later(configure, family, loss):
    settings = {"lcm_guidance_min": 3, "lcm_guidance_max": 3, "lcm_teacher_steps": 20, "lcm_huber_c": 0.1}
    trainer = nbkit.Trainer(configure(family, lcm=True, lcm_loss=loss, adapter="dora", **settings))
    trainer.run(steps=2)
    with calls_to(*DENOISERS) as calls:
        record = trainer.step()
    *_, target, student = calls
    assert student.timestep % 50 == 49 and student.timestep - target.timestep == 50

    pipeline = stock_pipeline(trainer.config.model)
    prompt, added = student.encoder_hidden_states, getattr(student, "added_cond_kwargs", None)
    if added:
        unprompted = (0 * prompt, added | {"text_embeds": 0 * added["text_embeds"]})
    else:
        unprompted = (pipeline.encode_prompt("", "cpu", 1, False)[0], None)
    plain, guided = (
        pipeline.unet(student.sample, student.timestep, text, added_cond_kwargs=extra).sample
        for text, extra in (unprompted, (prompt, added))
    )
    ddim = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
    ddim.set_timesteps(20)
    stepped = ddim.step(plain + 3 * (guided - plain), student.timestep[0], student.sample).prev_sample
    torch.testing.assert_close(target.sample, stepped, atol=1e-4, rtol=1e-4)

    squares = (clean_image(ddim.config, student) - clean_image(ddim.config, target)).square()
    expected = squares.mean() if loss == "l2" else ((squares + 0.01).sqrt() - 0.1).mean()
    assert record.loss == pytest.approx(expected.item(), rel=1e-3)
    assert student.output.sample.requires_grad and not target.output.sample.requires_grad


def test_the_gallery_takes_four_unguided_steps(configure):
    trainer = nbkit.Trainer(configure(lcm=True, sample_steps=None))
    with calls_to(*DENOISERS) as calls:
        trainer.validate()
    assert [(call.timestep.item(), len(call.sample)) for call in calls] == [(999, 1), (759, 1), (499, 1), (259, 1)]
