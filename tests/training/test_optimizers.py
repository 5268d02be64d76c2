import math
import shutil

import pytest
import torch
from bitsandbytes.optim import AdamW8bit
from prodigyopt import Prodigy
from safetensors.torch import load_file
from schedulefree import AdamWScheduleFree
from transformers.optimization import Adafactor

import nbkit
from nbkit.storage.checksummed import read_verified
from tests.support.checks import (
    difference,
    distance,
    finished,
    flat,
    gradients,
    regenerate,
    same_bits,
    straight_and_resumed,
)

PRODIGY = {"prodigy_d_coef": 2, "prodigy_beta3": 0.9, "prodigy_decouple": False, "prodigy_safeguard_warmup": False}
PRODIGYS_DEFAULTS = {"use_bias_correction": True, "safeguard_warmup": True}
PRODIGYS_NAMES = {"d_coef": 2, "beta3": 0.9, "decouple": False, "use_bias_correction": True}


def ups(weights):
    """They start at zero, so even Prodigy's first steps show in them."""
    return [tensor for name, tensor in weights.items() if "lora_B" in name]


def step_both(trainer, optimizer, weights, steps, resume_at):
    """Gives the trainer's gradients to a library's optimizer of `weights`. Returns the resumed trainer."""
    for step in range(steps):
        if step == resume_at:
            trainer.save()
            trainer = nbkit.Trainer(trainer.config)
        for name, gradient in gradients(trainer).items():
            weights[name].grad = gradient.reshape_as(weights[name])
        optimizer.step()
    return trainer


@pytest.mark.parametrize(
    ("settings", "library", "options"),
    [
        ({"optimizer": "adamw8bit", "rank": 256}, AdamW8bit, {"lr": 1e-4}),
        ({"optimizer": "prodigy"}, Prodigy, PRODIGYS_DEFAULTS),
        ({"optimizer": "prodigy", "prodigy_decouple": False}, Prodigy, PRODIGYS_DEFAULTS | {"decouple": False}),
        ({"optimizer": "prodigy", **PRODIGY}, Prodigy, {"lr": 1, **PRODIGYS_NAMES}),
    ],
)
def test_updates_are_the_librarys_across_a_resume(configure, settings, library, options):
    config = configure(learning_rate=None, adam_beta2=0.99, weight_decay=0.1, steps=10, **settings)
    trainer = nbkit.Trainer(config)
    expected = {name: torch.nn.Parameter(tensor) for name, tensor in trainer.weights().items()}
    optimizer = library(expected.values(), betas=(0.9, 0.99), weight_decay=0.1, **options)
    trainer = step_both(trainer, optimizer, expected, steps=10, resume_at=4)
    if library is Prodigy:
        assert distance(ups(trainer.weights()), ups(expected)) < 0.002
        # A coupled decay is a steady gradient, so the step size grows at once.
        assert options.get("decouple", True) or optimizer.param_groups[0]["d"] > 2e-6
    else:
        assert same_bits(trainer.weights(), expected)


def test_prodigy_carries_on_exactly_and_from_the_state_of_its_makers_package(configure, monkeypatch):
    config = configure(optimizer="prodigy", learning_rate=None, lr_warmup_steps=1, steps=10, prodigy_decouple=False)
    straight, resumed = straight_and_resumed(config, stop_at=4)
    assert same_bits(straight.weights(), resumed.weights())
    with monkeypatch.context() as patch:
        patch.setattr(
            "nbkit.training.optimizer.Prodigy", lambda groups, _: Prodigy(groups, decouple=False, **PRODIGYS_DEFAULTS)
        )
        nbkit.Trainer(config := config.replace(output=f"{config.output}-earlier")).run(steps=6)
    assert distance(ups(finished(config).weights()), ups(straight.weights())) < 0.001


def test_adafactor_is_transformers_with_convolutions_as_matrices(configure):
    trainer = nbkit.Trainer(config := configure(optimizer="adafactor", adapt_convolutions=True, rank=8))
    expected = {name: torch.nn.Parameter(tensor.flatten(1)) for name, tensor in trainer.weights().items()}
    optimizer = Adafactor(expected.values(), lr=1e-2, weight_decay=0.01, scale_parameter=False, relative_step=False)
    trainer = step_both(trainer, optimizer, expected, steps=4, resume_at=2)
    assert same_bits({name: tensor.flatten(1) for name, tensor in trainer.weights().items()}, expected)
    assert same_bits(load_file(path := trainer.export()), trainer.weights())
    (sample,) = trainer.validate()
    assert difference(regenerate(nbkit.load_pipeline(config, path), sample), sample.image).max() <= 1
    state, _ = read_verified(trainer.save())
    sizes = [sum(state[name].numel() for name in state if name.startswith(part)) for part in ("optimizer", "weights")]
    assert sizes[0] < sizes[1] / 4


def test_adafactors_relative_step_is_transformers_across_a_resume(configure):
    config = configure(optimizer="adafactor", adafactor_relative_step=True, learning_rate=None, resolution=16)
    trainer = nbkit.Trainer(config)
    expected = {name: torch.nn.Parameter(tensor) for name, tensor in trainer.weights().items()}
    optimizer = Adafactor(expected.values(), weight_decay=0.01)
    trainer = step_both(trainer, optimizer, expected, steps=3, resume_at=2)
    assert same_bits(trainer.weights(), expected)
    # At the usual rate, the limit would bind only after 10,000 steps.
    assert nbkit.Trainer(config.replace(learning_rate=1, back_to_step=2)).step().learning_rate == 3**-0.5


@pytest.mark.parametrize(("decouple", "growth"), [(True, None), (False, 1.5)])
def test_d_adaptation_follows_its_formulas_and_resumes_exactly(configure, decouple, growth):
    settings = {"prodigy_decouple": decouple, "d_adaptation_growth": growth, "prodigy_bias_correction": False}
    settings |= {"adam_beta2": 0.81, "weight_decay": 0.1, "learning_rate": 10, "resolution": 16}
    trainer = nbkit.Trainer(config := configure(optimizer="prodigy", d_adaptation=True, **settings))
    first = weights = flat(trainer.weights()).double()
    d, mean, square, recent, agreement = 1e-6, 0, torch.zeros_like(weights), 0, 0
    for step in range(6):
        if step == 4:
            trainer.save()
            shutil.copytree(config.output, f"{config.output}-copy")
        names, found = trainer.weights(), gradients(trainer)
        gradient, size = flat([found[name] for name in names]) + (0 if decouple else 0.1 * weights), 10 * d
        agreement = 0.9 * agreement + size * (gradient * recent / (square.sqrt() + 1e-8)).sum()
        mean, recent = 0.9 * mean + 0.1 * size * gradient, 0.9 * recent + 0.1 * size * gradient
        square = 0.81 * square + 0.19 * gradient**2
        weights = weights * (1 - 0.1 * size * decouple) - mean / (square.sqrt() + 1e-8)
        d = max(d, min(agreement / recent.abs().sum(), d * (growth or math.inf)))
    assert d > 5e-6 and distance([flat(trainer.weights()) - first], [weights - first]) < 0.002
    assert same_bits(finished(config.replace(output=f"{config.output}-copy")).weights(), trainer.weights())


def test_schedule_free_samples_and_exports_the_librarys_average(configure):
    settings = {"train_text_encoder": True, "text_encoder_lr": 5e-3, "lr_warmup_steps": 2, "sample_every": 2}
    trainer = nbkit.Trainer(config := configure(optimizer="adamw_schedulefree", learning_rate=0.04, **settings))
    expected = {name: torch.nn.Parameter(tensor) for name, tensor in trainer.weights().items()}
    groups = [{"params": [expected[name] for name in expected if name.startswith(part)]} for part in ("unet", "text")]
    (optimizer := AdamWScheduleFree(groups, weight_decay=0.01)).train()
    for step in range(6):
        if step == 4:
            trainer.validate()
            trainer.save()
            at_4, trainer = load_file(trainer.export()), nbkit.Trainer(config)
        for name, gradient in gradients(trainer).items():
            expected[name].grad = gradient
        for group, rate in zip(optimizer.param_groups, (0.04, 5e-3), strict=True):
            group["lr"] = rate * min(1, step / 2)
        optimizer.step()
    assert same_bits(trainer.weights(), expected)
    optimizer.eval()
    assert same_bits(load_file(path := trainer.export()), expected) and distance(trainer.weights(), expected) > 1e-3
    (sample,) = trainer.validate()
    assert difference(regenerate(nbkit.load_pipeline(config, path), sample), sample.image).max() <= 1
    # Step 6 has only a snapshot, and step 4 a checkpoint too.
    review = nbkit.Review(config.output)
    assert same_bits(load_file(review.export(step=6)), expected) and same_bits(load_file(review.export(step=4)), at_4)
    assert distance(load_file(nbkit.Trainer(config.replace(adam_beta1=0.5)).export()), at_4) < 1e-6
    with pytest.raises(nbkit.Error, match="adam_beta1 above 0"):
        nbkit.Trainer(config.replace(adam_beta1=0))


@pytest.mark.parametrize("optimizer", ["adafactor", "adamw_schedulefree"])
@pytest.mark.slow
def test_a_whole_model_with_an_average_resumes_exactly_in_fp16(configure, optimizer):
    config = configure(optimizer=optimizer, adapter="none", ema=True, precision="fp16", learning_rate=1e-4, steps=3)
    straight, resumed = straight_and_resumed(config.replace(resolution=16), stop_at=2)
    assert same_bits(read_verified(resumed.save())[0], read_verified(straight.save())[0])


def test_8_bit_state_is_stored_in_8_bits(configure):
    state, _ = read_verified(finished(configure(optimizer="adamw8bit", rank=256, steps=1)).save())
    assert any(tensor.dtype == torch.uint8 and tensor.numel() == 256 * 16 for tensor in state.values())


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"optimizer": "prodigy", "learning_rate": 1e-4}, "Prodigy needs about 1. The run will probably learn almost"),
        ({"optimizer": "adamw8bit", "learning_rate": 1}, "about 1e-4. The run will probably diverge"),
        ({"train_text_encoder": True, "text_encoder_lr": 1}, "text_encoder_lr is 1, but"),
        ({"adapter": "none", "learning_rate": 1e-3}, "a full fine-tune with AdamW usually takes about 1e-5"),
        ({"optimizer": "adafactor", "learning_rate": 1}, "an adapter with Adafactor usually takes about 1e-4"),
        ({"optimizer": "adamw_schedulefree", "lr_schedule": "cosine"}, "in place of a decay"),
        ({"optimizer": "adamw_schedulefree", "adapter": "none", "learning_rate": 1e-3}, None),
        ({"lr_warmup_steps": 6}, "all 6 steps of the run are warm-up"),
        ({"optimizer": "prodigy", "learning_rate": None, "train_text_encoder": True, "text_encoder_lr": 5e-6}, None),
        ({"adapter": "none", "learning_rate": None}, None),
    ],
)
def test_a_rate_far_from_what_the_optimizer_needs_gets_a_warning(configure, capsys, settings, warning):
    assert nbkit.Trainer(configure(**settings)).step().step == 1
    warnings = [line for line in capsys.readouterr().out.splitlines() if line.startswith("WARNING")]
    assert [warning in line for line in warnings] == [True] * bool(warning)
