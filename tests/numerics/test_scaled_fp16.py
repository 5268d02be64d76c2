"""Scaled fp16: its matmuls and attention alone, and whole runs on models that overflow plain fp16."""

import doctest
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import nbkit
from nbkit.adapters.base import AdaptedLayer
from nbkit.families.opening import open_model
from nbkit.loading.weights import load_weights
from nbkit.numerics import precision, scaled_fp16
from nbkit.numerics.arithmetic import frozen_linears
from nbkit.numerics.quantization import Fp8Linear, HalfLinear
from nbkit.storage.checksummed import read_verified
from tests.support.autocast import cuda_autocast_rules
from tests.support.checks import (
    HAS_KAGGLES_VERSIONS,
    calls_to,
    difference,
    distance,
    gradients,
    regenerate,
    same_bits,
    straight_and_resumed,
)
from tests.support.matmuls import MatrixWork
from tests.support.overflowing import make_overflow
from tests.support.precisions import trainers_after_two_steps
from tests.support.t4 import RoundedAttention, simulated_t4

SCALED = precision.Choice(torch.float16, torch.float16, "", arithmetic=scaled_fp16.ScaledFp16())


@pytest.fixture
def overflowing(model_copy):
    return make_overflow(model_copy("flux-dev"))


def test_the_worked_example_is_true():
    assert doctest.testmod(scaled_fp16) == (0, 7)


def test_only_numerics_knows_which_arithmetic_a_plan_has():
    files = [file for file in Path(nbkit.__file__).parent.rglob("*.py") if file.parent.name != "numerics"]
    words = ("is_scaled", "is_stock", "ScaledFp16")
    assert files and [file.name for file in files if any(word in file.read_text() for word in words)] == []


def case(family, is_quick=False, **settings):
    return pytest.param(family, settings, marks=[] if is_quick else pytest.mark.slow, id=f"{family} {settings}")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        case("flux-dev", is_quick=True, alpha=5, base_weights="fp8", gradient_checkpointing=True, goal="style"),
        case("flux-dev", adapter="dora", base_weights="nf4", batch_size=2),
        case("flux-dev", adapter_dropout=0.1, train_text_encoder=True),
        *(case(family, resolution=64) for family in ("klein", "z-image", "anima", "krea")),
    ],
)
def test_gradients_are_within_1_percent_of_fp32s_and_closer_than_bf16s(configure, model_copy, family, settings):
    config = configure(model=make_overflow(model_copy(family)), max_grad_norm=0, **settings)
    with cuda_autocast_rules():
        fp32, fp16, bf16 = trainers_after_two_steps(config, "fp16", "bf16")
        with MatrixWork() as work, calls_to(AdaptedLayer) as calls:
            found = gradients(fp16)
        exact = gradients(fp32)
        # Kaggle's transformers gives the tiny T5 other random weights. With the usual ones, it meets 1% too.
        assert distance(found, exact) < min(0.012 if HAS_KAGGLES_VERSIONS else 0.01, distance(gradients(bf16), exact))
    assert work.share_in_fp16 >= 0.95
    assert max(call.output.abs().max() for call in calls) > torch.finfo(torch.float16).max


@given(*[st.integers(-18, 24)] * 2, st.integers(-8, 12), st.sampled_from([HalfLinear, Fp8Linear]))
def test_no_size_of_input_gradient_or_weight_overflows_a_layer(input_power, gradient_power, weight_power, kind):
    generator = torch.Generator().manual_seed(0)
    weight, input, gradient, down, up = (
        torch.randn(shape, generator=generator) for shape in ((24, 32), (5, 32), (5, 24), (2, 32), (24, 2))
    )
    layer = kind.of(weight * 2.0**weight_power, SCALED).prepare(SCALED, None)
    # The worst case lies along a row of the weight. Tokens differ in size, and one is empty.
    input[0], input[1], input[2], gradient[0] = weight[0], 0, input[2] / 1000, weight[:, 0]
    leaves = [each.requires_grad_() for each in (input * 2.0**input_power, down / 4, up * 2.0 ** (weight_power - 12))]
    (output,) = frozen_linears(leaves[0], [layer], [leaves[1:]])
    exact = leaves[0] @ (layer.weight + leaves[2] @ leaves[1]).T
    found, expected = (
        [each, *torch.autograd.grad(each, leaves, gradient * 2.0**gradient_power)] for each in (output, exact)
    )
    for first, second in zip([output[2], *found], [exact[2], *expected], strict=True):
        assert distance([first.double()], [second.double()]) < 0.003


@given(*[st.integers(-30, 30)] * 3)
def test_no_size_of_input_weight_or_gradient_overflows_a_trained_layer(input_power, weight_power, gradient_power):
    # Equal entries are the worst case for a sum.
    input, weight, gradient = (
        torch.full(shape, 0.99 * 2.0**power)
        for shape, power in (((64, 64), input_power), ((1, 64), weight_power), ((64, 1), gradient_power))
    )
    leaves = [input.requires_grad_(), weight.requires_grad_()]
    found, expected = (
        [output, *torch.autograd.grad(output, leaves, gradient)]
        for output in (SCALED.arithmetic.linear(*leaves), input @ weight.T)
    )
    for first, second in zip(found, expected, strict=True):
        assert distance([first.double()], [second.double()]) < 0.003


@pytest.mark.parametrize("size", [0, 1e-40, 1e-30, 1e-23, 1e-20])
def test_values_too_small_to_square_stay_finite(size):
    layer = HalfLinear.of(torch.ones(8, 64), SCALED).prepare(SCALED, None)
    assert layer(torch.full((1, 64), size)).abs().max() <= 65 * size


class Attention(torch.nn.Module):
    processor = None

    def forward(self, *inputs):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, enable_gqa=True)


def attention_gradients(query, key, value, gradient):
    """In scaled fp16 as a T4 rounds them, and in fp32."""
    SCALED.arithmetic.prepare_attention(scaled := Attention())
    leaves = [each.requires_grad_() for each in (query, key, value)]
    with RoundedAttention() as kernel:
        found, exact = (torch.autograd.grad(layer(*leaves), leaves, gradient) for layer in (scaled, Attention()))
    assert kernel.calls == 1
    return found, exact


@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_a_few_large_values_and_gradients_do_not_make_attention_underflow(size):
    query, key, value, gradient = torch.randn(4, 1, 2, 1024, 16, generator=torch.Generator().manual_seed(0))
    # In the first head, one of each is 300 times the rest. The second head is far smaller.
    value[0, 0, 0, 0] = gradient[0, 0, 1, 1] = 300
    gradient[0, 1] /= 10**4
    for found, exact in zip(*attention_gradients(query, key, value * size, gradient * size), strict=True):
        assert all(distance([found[0, head].double()], [exact[0, head].double()]) < 0.001 for head in (0, 1))


@pytest.mark.parametrize(
    ("queries", "query_size", "key_size"), [(4096, 8, 0), (4096, 0, 0), (1, 0, 10**5), (1, 900, 0)]
)
def test_attention_does_not_overflow_when_every_query_pulls_the_same_way(queries, query_size, key_size):
    """The worst case: two keys share all the attention, and have opposite values that lie along every gradient."""
    signs = torch.tensor([1.0, -1.0]).view(1, 1, 2, 1).expand(1, 1, 2, 128)
    query, gradient = (torch.full((1, 2, queries, 128), each) for each in (query_size * 1.0, 1.99))
    found, exact = attention_gradients(query, signs * key_size, signs * 1.99, gradient)
    assert distance(found, exact) < 0.002


@pytest.mark.slow
def test_on_a_t4_it_is_the_default_from_training_to_the_pipeline(configure, overflowing, tmp_path):
    config = configure(model=overflowing, steps=2, sample_every=2, adapter="dora", learning_rate=0.3)
    with simulated_t4():
        straight, resumed = straight_and_resumed(config, stop_at=1)
        state, details = read_verified(resumed.save())
        assert same_bits(resumed.weights(), straight.weights()) and "matmuls are scaled" in str(resumed.plan)
        assert not state["history/skipped"].any() and not details["fp32_blocks"]
        sample, pipeline = resumed.gallery[-1], nbkit.load_pipeline(overflowing, export := resumed.export())
        with MatrixWork() as work:
            picture = regenerate(pipeline, sample)
        assert work.by_dtype[torch.float16] and difference(picture, sample.image).mean() < 0.3
        for change in (pipeline.fuse_lora, pipeline.transformer.fuse_lora, pipeline.save_pretrained, pipeline.to):
            with pytest.raises(nbkit.Error, match="quantized or scaled"):
                change(torch.float16)
        assert pipeline.to("cuda") is pipeline
    assert difference(regenerate(nbkit.load_pipeline(overflowing, export), sample), sample.image).mean() < 0.3
    assert difference(resumed.gallery[0].image, sample.image).mean() > 1


@pytest.mark.slow
def test_a_run_that_recorded_fp32_blocks_resumes_and_loads_without_them(configure, overflowing, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("nbkit.families.flux.model.Flux.overflows_fp16", False)
        (plain := nbkit.Trainer(config := configure(model=overflowing, precision="fp16", steps=3))).run(steps=1)
        export = plain.export()
    assert read_verified(plain.save())[1]["fp32_blocks"]
    capsys.readouterr()
    trainer = nbkit.Trainer(config)
    with MatrixWork() as work:
        trainer.step()
    assert trainer.global_step == 2 and work.share_in_fp16 >= 0.95 and "run in fp32" not in capsys.readouterr().out
    (sample,) = trainer.draw("a toy", step=1)
    with simulated_t4():
        assert difference(regenerate(nbkit.load_pipeline(overflowing, export), sample), sample.image).mean() < 0.3


@pytest.mark.slow
def test_a_real_t5_is_closer_to_fp32_than_in_plain_fp16_or_bf16(configure, model_copy, published):
    real = transformers.T5EncoderModel.from_pretrained(name := published("google/flan-t5-small"), dtype=torch.float32)
    shutil.rmtree((folder := model_copy("flux-dev")) / "text_encoder_2")
    real.save_pretrained(folder / "text_encoder_2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(
        ["a photo of sks toy on a beach"], padding="max_length", max_length=512, return_tensors="pt"
    ).input_ids
    family, exact = open_model(configure(model=folder)), real(ids).last_hidden_state
    plans = family.plan("fp16"), precision.make_plan("fp16", "transformer", ["text_encoder_2"]), family.plan("bf16")
    scaled, plain, bf16 = (
        distance([load_weights(family.source, "text_encoder_2", plan)(ids).last_hidden_state.float()], [exact])
        for plan in plans
    )
    assert scaled < min(0.02, plain, bf16 / 5)
