"""Blocks as fused passes give what stock blocks give. Tiny models are too narrow to be compiled."""

import shutil

import pytest
import torch

import nbkit
from nbkit.families.anima import model as anima
from tests.support.autocast import cuda_autocast_rules
from tests.support.checks import (
    DENOISERS,
    calls_to,
    difference,
    distance,
    gradients,
    same_bits,
    straight_and_resumed,
)
from tests.support.matmuls import MatrixWork
from tests.support.overflowing import make_overflow
from tests.support.precisions import trainers_after_two_steps

SLOW = pytest.mark.slow


def fused_copy(trainer, name="fused", **changes):
    folder = shutil.copytree(trainer.config.output, f"{trainer.config.output}-{name}")
    return nbkit.Trainer(trainer.config.replace(output=folder, compile=True, **changes))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("klein", {"gradient_checkpointing": True, "alpha": 5}),
        pytest.param("flux-dev", {"base_weights": "fp8", "gradient_checkpointing": True}, marks=SLOW),
        pytest.param("z-image", {"target_layers": ["to_k", "w2", "adaLN_modulation.0"]}, marks=SLOW),
        pytest.param("anima", {"gradient_checkpointing": True}, marks=SLOW),
        pytest.param("krea", {}, marks=SLOW),
        pytest.param("flux3", {"gradient_checkpointing": True}, marks=SLOW),
        pytest.param("qwen-image", {"gradient_checkpointing": True}, marks=SLOW),
    ],
    ids=str,
)
def test_gradients_are_the_stock_blocks_and_in_fp16_within_1_percent(configure, model_copy, family, settings):
    config = configure(model=make_overflow(model_copy(family)), max_grad_norm=0, resolution=64, batch_size=2)
    with cuda_autocast_rules():
        (stock,) = trainers_after_two_steps(config.replace(**settings))
        fp32, fp16 = (fused_copy(stock, name, precision=name) for name in ("fp32", "fp16"))
        with MatrixWork() as work, calls_to(torch.nn.Module) as calls:
            found = gradients(fp16)
        exact = gradients(stock)
        assert distance(gradients(fp32), exact) < 1e-4 and distance(found, exact) < 0.01
    attentions = [call for call in calls if hasattr(call.module, "processor")]
    # Krea's text has a few stock blocks of its own.
    assert work.share_in_fp16 >= 0.9 and (not attentions or family == "krea")


@SLOW
@pytest.mark.parametrize("family", ["sd1", "flux-dev", "klein", "z-image", "anima", "krea", "flux3", "qwen-image"])
def test_so_they_are_on_ordinary_weights(configure, family):
    """In an overflowing model the residual stream is too small to count, and the last norm hides a common factor."""
    (stock,) = trainers_after_two_steps(configure(family, max_grad_norm=0, resolution=64))
    assert distance(gradients(fused_copy(stock)), gradients(stock)) < 1e-5


def test_a_resume_is_exact_and_strengths_and_preservation_are_followed(configure):
    config = configure("klein", steps=3, learning_rate=0.3, preservation=1, trigger="sks", gradient_checkpointing=True)
    straight, resumed = straight_and_resumed(config.replace(compile=True, precision="fp32"), stop_at=1)
    assert same_bits(straight.weights(), resumed.weights())
    found, expected = (each.draw("a toy", strengths=[0, 0.5]) for each in (resumed, nbkit.Trainer(config)))
    assert all(difference(ours.image, stock.image).max() <= 1 for ours, stock in zip(found, expected, strict=True))
    assert difference(found[0].image, found[1].image).max() > 3


@pytest.mark.parametrize("settings", [{"adapter": "dora"}, pytest.param({"adapter_dropout": 0.5}, marks=SLOW)], ids=str)
def test_other_adapters_keep_the_stock_blocks(configure, settings):
    (stock,) = trainers_after_two_steps(configure("klein", **settings))
    assert same_bits(gradients(fused_copy(stock)), gradients(stock))


def test_two_tokens_stand_for_all_of_animas_padding(configure, monkeypatch):
    trimmed, whole = trainers_after_two_steps(configure("anima", max_grad_norm=0, batch_size=2), "fp32")
    with calls_to(*DENOISERS) as calls:
        found = gradients(trimmed)
        monkeypatch.setattr(anima.Anima, "without_padding", lambda _, tensors: tensors)
        assert distance(found, gradients(whole)) < 1e-5
    assert calls[0].encoder_hidden_states.shape[1] <= 32 and calls[-1].encoder_hidden_states.shape[1] == 512
