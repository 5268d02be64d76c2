import math

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.profiler import profile

import nbkit
from tests.support.checks import calls_to, flat, gradients, has_learned


def gradients_of_a_step(config):
    return flat(gradients(nbkit.Trainer(config)))


def test_run_counts_further_steps_and_stops_at_the_end(configure):
    trainer = nbkit.Trainer(configure())
    assert trainer.step().step == 1
    trainer.run(steps=2)
    assert (trainer.global_step, trainer.finished) == (3, False)
    trainer.run(steps=100)
    assert (trainer.global_step, trainer.finished) == (6, True)
    with pytest.raises(nbkit.Error, match="Raise steps"):
        trainer.step()


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, 6), ({"repeats": 4}, 20), ({"accumulation": 3}, 2), ({"class_prompt": "toy", "class_images": 7}, 8)],
)
def test_epochs_count_rounds_of_the_images(configure, settings, steps):
    trainer = nbkit.Trainer(configure(steps=None, epochs=2, batch_size=2, sample_steps=1, **settings))
    assert f"step 0 of {steps}." in str(trainer)


def test_run_refuses_what_is_no_number_of_steps(configure):
    trainer = nbkit.Trainer(configure())
    for steps in (-1, 1.5, "3"):
        with pytest.raises(nbkit.Error, match="whole number"):
            trainer.run(steps)


@pytest.mark.parametrize("family", ["sd1", "sdxl", pytest.param("flux-schnell", marks=pytest.mark.slow)])
def test_three_settings_and_a_prompt_are_enough(model, photos, tmp_path, family):
    trainer = nbkit.Trainer(nbkit.Config(model=model(family), data=photos, output=tmp_path / "run", prompt="sks"))
    assert math.isfinite(trainer.step().loss)
    assert has_learned(trainer)


def test_weights_are_a_copy(configure):
    trainer = nbkit.Trainer(configure())
    for tensor in trainer.weights().values():
        tensor.fill_(7)
    assert flat(trainer.weights()).max() < 7


@pytest.mark.parametrize("family", ["sdxl", "flux-dev"])
def test_accumulation_equals_a_larger_batch(configure, family):
    together = gradients_of_a_step(configure(family, batch_size=6, max_grad_norm=0))
    apart = gradients_of_a_step(configure(family, accumulation=6, max_grad_norm=0))
    assert (together - apart).norm() < 1e-5 * together.norm()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_gradients_are_clipped_at_their_true_size(configure, precision):
    whole = gradients_of_a_step(configure(max_grad_norm=0))
    unclipped = gradients_of_a_step(configure(max_grad_norm=2 * whole.norm().item(), precision=precision))
    assert (unclipped - whole).norm() < 0.02 * whole.norm()
    clipped = gradients_of_a_step(configure(max_grad_norm=whole.norm().item() / 2, precision=precision))
    assert (clipped - whole / 2).norm() < 0.01 * whole.norm()


@pytest.mark.parametrize("family", ["sdxl", "flux-dev"])
def test_gradient_checkpointing_recomputes_and_changes_nothing(configure, family):
    found, passes = [], []
    for setting in (False, True):
        with calls_to(torch.nn.LayerNorm) as calls:
            found.append(gradients_of_a_step(configure(family, gradient_checkpointing=setting)))
        passes.append(sum(call.output.requires_grad for call in calls))
    assert passes[1] > passes[0]
    torch.testing.assert_close(*found)


def test_the_first_update_is_adamw(configure):
    config = configure(learning_rate=0.1, weight_decay=0.5, adam_epsilon=1e-4)
    trainer = nbkit.Trainer(config)
    before = torch.cat([tensor.flatten() for tensor in trainer.weights().values()])
    trainer.step()
    after = torch.cat([tensor.flatten() for tensor in trainer.weights().values()])
    gradient = gradients_of_a_step(config)
    torch.testing.assert_close(after, before * (1 - 0.1 * 0.5) - 0.1 * gradient / (gradient.abs() + 1e-4))


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({}, [1, 1, 1, 1]),
        ({"lr_warmup_steps": 2}, [0, 0.5, 1, 1]),
        ({"lr_schedule": "constant_with_warmup", "lr_warmup_steps": 2}, [0, 0.5, 1, 1]),
        ({"lr_schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"lr_schedule": "cosine"}, [1, 0.85355, 0.5, 0.14645]),
        ({"lr_schedule": "cosine_with_restarts", "lr_cycles": 2}, [1, 0.5, 1, 0.5]),
        ({"lr_schedule": "polynomial", "lr_power": 2}, [1, 0.5625, 0.25, 0.0625]),
        ({"lr_schedule": "piecewise_constant", "lr_rules": "1:3,0.1"}, [1, 1, 1, 0.1]),
    ],
)
def test_learning_rate_schedules(configure, settings, factors):
    trainer, applied = nbkit.Trainer(configure(steps=4, accumulation=2, **settings)), []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: applied.append(optimizer.param_groups[0]["lr"])):
        reported = [trainer.step().learning_rate for _ in factors]
    assert reported == applied == pytest.approx([0.01 * factor for factor in factors], abs=1e-6)


@pytest.mark.parametrize("family", ["sd1", "flux-dev"])
def test_attention_is_fused(configure, family):
    trainer = nbkit.Trainer(configure(family))
    with profile() as profiler:
        trainer.step()
    operators = {event.key for event in profiler.key_averages()}
    assert "aten::scaled_dot_product_attention" in operators
    assert "aten::softmax" not in operators


def test_a_setting_of_another_schedule_is_reported(configure, capsys):
    nbkit.Trainer(configure(lr_schedule="polynomial", lr_power=2, lr_cycles=3))
    assert "no effect with SD 1.x or 2.x and the other settings: lr_cycles." in capsys.readouterr().out


def test_the_wrong_kind_of_argument_is_explained():
    for function, argument in [(nbkit.Trainer, {}), (nbkit.read_data, "photos"), (nbkit.load_pipeline, [])]:
        with pytest.raises(nbkit.Error, match=f"not a {type(argument).__name__}"):
            function(argument)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": None}, "no caption for 2.png, 3.png, 4.png. Set prompt"),
        ({"resolution": 36}, "multiple of 8 for this model. For 36, try 32"),
        ({"target_layers": ["to_q", "to_kk"]}, "'to_kk' in target_layers matches no layer.*Did you mean 'to_k'"),
        ({"target_layers": ["attn1"]}, "other than a linear or convolution layer"),
        ({"target_blocks": ["mid_blocks"]}, "'mid_blocks' in target_blocks holds none.*Did you mean 'mid_block'"),
        ({"placeholders": "TOK"}, "No caption has the placeholder 'TOK'"),
        ({"lcm": True, "lcm_guidance_min": 20}, "lcm_guidance_min is 20, above lcm_guidance_max, 16"),
        ({"start_from": "nowhere"}, "no LoRA at nowhere"),
        ({"back_to_step": 4}, "no checkpoint of step 4"),
        ({"lr_schedule": "piecewise_constant"}, "Give lr_rules"),
        ({"lr_schedule": "piecewise_constant", "lr_rules": "1:2,-1"}, "negative"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(configure, tmp_path, settings, message):
    with pytest.raises(nbkit.Error, match=message):
        nbkit.Trainer(configure(**settings))
    assert not (tmp_path / "run").exists()
