"""Running out of memory, by injection."""

from functools import partial

import pytest
import torch
import transformers
from diffusers.models.autoencoders.vae import Decoder

import nbkit
from nbkit.numerics import precision
from nbkit.numerics.quantization import QuantizedLinear
from nbkit.runtime import Machine
from nbkit.storage.checksummed import read_verified
from tests.support.checks import DENOISERS, calls_to, difference, distance, finished, gradients, same_bits


def running_out(layers, when, error=lambda: torch.OutOfMemoryError("CUDA out of memory")):
    def fail(call):
        if when(call):
            raise error()

    return calls_to(*layers, then=fail)


def the_first(count):
    left = iter(range(count))
    return lambda _: next(left, None) is not None


def quantization_of(module):
    return {type(layer).__name__ for layer in module.modules() if isinstance(layer, QuantizedLinear)}


def test_a_step_is_retried_and_loses_nothing(configure, straight_weights, capsys):
    trainer = nbkit.Trainer(configure(accumulation=2))
    trainer.run(steps=2)
    micro_batches = iter(range(100))
    # In the second micro-batch, when the first has left its gradients.
    with running_out(DENOISERS, lambda _: next(micro_batches) == 1, lambda: RuntimeError("CUDA error: out of memory")):
        trainer.run()
    assert "Memory ran out in training, so from now all blocks use activation checkpointing" in capsys.readouterr().out
    assert same_bits(trainer.weights(), straight_weights(accumulation=2))


def test_the_plans_follow_each_other_in_order_and_end_in_a_remedy(configure, capsys, monkeypatch):
    monkeypatch.setattr("nbkit.memory.planner.AMPLE_BYTES", 10**9)
    trainer = nbkit.Trainer(configure("sdxl", batch_size=4, resolution=64))
    capsys.readouterr()
    with (
        running_out(DENOISERS, lambda call: not call.sample.is_meta),
        pytest.raises(nbkit.Error, match="with every saving"),
    ):
        trainer.step()
    lines = capsys.readouterr().out.splitlines()
    expected = [
        "blocks use",
        "blocks use",
        "all blocks",
        "micro-batches of 2",
        "micro-batches of 1",
        "in fp8",
        "in nf4",
    ]
    assert all(words in line for words, line in zip(expected, lines, strict=True))
    assert trainer.step().step == 1


def test_a_split_batch_learns_the_same(configure):
    config = configure(batch_size=4, crop="center", gradient_checkpointing=False)
    whole = gradients(nbkit.Trainer(config))
    error = partial(RuntimeError, "CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")
    with running_out(DENOISERS, lambda call: torch.is_grad_enabled() and len(call.sample) > 2, error) as calls:
        split = gradients(nbkit.Trainer(config))
    assert [len(call.sample) for call in calls[-2:]] == [2, 2] and distance(split, whole) < 1e-4


def test_an_explicit_setting_is_never_given_up(configure, capsys):
    trainer = nbkit.Trainer(configure(gradient_checkpointing=False, base_weights="full"))
    with (
        running_out(DENOISERS, the_first(1)),
        pytest.raises(nbkit.Error, match="gradient_checkpointing and base_weights"),
    ):
        trainer.step()
    assert "from now" not in capsys.readouterr().out


def test_a_resumed_run_keeps_the_storage_that_it_had_to_take(configure, straight_weights):
    with running_out(DENOISERS, lambda call: not quantization_of(call.module)):
        nbkit.Trainer(configure()).run(steps=2)
    resumed = nbkit.Trainer(configure())
    with calls_to(*DENOISERS) as calls:
        resumed.run()
    assert quantization_of(calls[0].module) == {"Fp8Linear"} and "as in the steps so far" in str(resumed.plan)
    assert same_bits(resumed.weights(), straight_weights(base_weights="fp8"))


def test_a_sample_is_retried_in_tiles_and_then_on_smaller_weights(configure, capsys):
    trainer = finished(configure(resolution=64))
    (whole,) = trainer.draw("a toy", strengths=[0.5])
    with running_out([Decoder], lambda call: call.output.shape[-1] > 32) as calls:
        (tiled,) = trainer.draw("a toy", strengths=[0.5])
    assert len(calls) > 4 and tiled.image.size == (64, 64) and "decoded in tiles" in capsys.readouterr().out
    with running_out(DENOISERS, the_first(1)):
        quantized, full_strength = trainer.draw("a toy", strengths=[0.5, 1])
    assert "stored in fp8" in capsys.readouterr().out
    assert difference(quantized.image, tiled.image).mean() < difference(full_strength.image, tiled.image).mean()
    assert difference(whole.image, tiled.image).mean() < 32


def entries(run):
    files = (run / "cache").glob("text_encoder*")
    return {(path.name[:15], name): tensor for path in files for name, tensor in read_verified(path)[0].items()}


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("flux-dev", "fp16"),
        pytest.param("flux-dev", "fp32", marks=pytest.mark.slow),
        pytest.param("sdxl", "bf16", marks=pytest.mark.slow),
    ],
)
def test_an_encoder_that_does_not_fit_is_streamed_to_the_same_bits(configure, tmp_path, family, name):
    def holds_its_weights(call):
        return min(layer.weight.numel() for layer in call.module.modules() if isinstance(layer, torch.nn.Linear)) > 0

    nbkit.Trainer(config := configure(family, precision=name))
    with running_out(
        [transformers.T5EncoderModel, transformers.CLIPTextModelWithProjection], holds_its_weights
    ) as calls:
        nbkit.Trainer(config.replace(output=tmp_path / "streamed"))
    # The one that ran out, and one for all prompts.
    assert len(calls) == 2 and same_bits(entries(tmp_path / "streamed"), entries(tmp_path / "run"))


def test_a_new_prompt_is_encoded_beside_the_loaded_model(configure):
    trainer = nbkit.Trainer(configure("flux-dev"))
    with calls_to(*DENOISERS, transformers.T5EncoderModel) as calls:
        trainer.run(steps=1)
        trainer.draw("something new")
    (encoder,) = (call.module for call in calls if not isinstance(call.module, DENOISERS))
    assert calls[0].module is calls[-1].module
    assert {layer.weight.numel() for layer in encoder.modules() if isinstance(layer, torch.nn.Linear)} == {0}


def test_on_a_small_machine_only_the_planned_blocks_are_checkpointed(configure, tmp_path, monkeypatch, capsys):
    def forward_calls(trainer):
        with calls_to(torch.nn.SiLU, torch.nn.LayerNorm) as calls:
            trainer.step()
        return len(calls)

    config = configure("sd2", resolution=64, crop="center", steps=2)
    every = forward_calls(nbkit.Trainer(config.replace(gradient_checkpointing=True)))
    none = forward_calls(roomy := nbkit.Trainer(config.replace(output=tmp_path / "roomy")))
    memory = 3 * 0.6 * roomy._planner.estimator.training(roomy._model.memory)
    roomy.run()
    monkeypatch.setattr(precision, "this_machine", lambda: Machine("a small CPU", False, memory, 2**40))
    trainer = nbkit.Trainer(config)
    assert "blocks use activation checkpointing: without it" in capsys.readouterr().out
    assert none < forward_calls(trainer) < every
    trainer.run()
    assert same_bits(trainer.weights(), roomy.weights())
