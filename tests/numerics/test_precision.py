from types import SimpleNamespace

import pytest
import torch

import nbkit
from nbkit.families import base
from nbkit.numerics import precision
from nbkit.storage.checksummed import read_verified
from tests.support.autocast import cuda_autocast_rules
from tests.support.checks import DENOISERS, calls_to, difference, has_learned, regenerate, same_bits
from tests.support.matmuls import MatrixWork

HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@pytest.fixture
def gpu(monkeypatch):
    def pretend(name, capability, memory=15 * 2**30):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: True)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=memory))

    return pretend


@pytest.mark.parametrize(
    ("name", "capability", "dtype"),
    [("Tesla T4", (7, 5), torch.float16), ("P100", (6, 0), torch.float16), ("L4", (8, 9), torch.bfloat16)],
)
def test_auto_follows_the_gpu(gpu, name, capability, dtype):
    gpu(name, capability)
    plan = precision.make_plan("auto", "unet", ["text_encoder"])
    stored = {name: choice.storage for name, choice in plan.components.items()}
    assert plan.compute == dtype
    assert stored == {"unet": dtype, "text_encoder": dtype, "adapter": torch.float32, "vae": torch.float32}
    assert name in str(plan)
    assert "native bf16" in str(plan)


@pytest.mark.parametrize(
    ("capability", "name", "warned"), [((7, 5), "bf16", 1), ((7, 5), "fp16", 0), ((8, 0), "bf16", 0)]
)
def test_emulated_bf16_gets_a_warning_that_offers_fp16(gpu, capability, name, warned):
    gpu("Tesla T4", capability)
    warnings = precision.make_plan(name, "unet", []).warnings
    assert [("only emulates bf16" in text and '"fp16"' in text) for text in warnings] == [True] * warned


def test_auto_is_fp32_on_a_cpu_and_the_plan_prints(configure, capsys):
    nbkit.Trainer(configure("sdxl"))
    rows = [line.split(maxsplit=3) for line in capsys.readouterr().out.splitlines()]
    assert ["unet", "fp32", "fp32", "half precision is slow on most CPUs"] in rows
    assert ["text_encoder_2", "fp32", "fp32", "matches the unet"] in rows


# tests/test_matrix.py has every family in each precision.
@pytest.mark.parametrize(("family", "name"), [("sd1", "fp16"), ("flux-schnell", "bf16")])
def test_half_precision_trains_fp32_tensors_under_cudas_rules_and_only_fp16_scales_the_loss(configure, family, name):
    largest = []

    def watch(call):
        call.output[0].register_hook(lambda gradient: largest.append(gradient.abs().max().item()))

    full = nbkit.Trainer(configure(family))
    with calls_to(*DENOISERS, then=watch):
        expected = full.step().loss
    trainer = nbkit.Trainer(configure(family, precision=name))
    with calls_to(*DENOISERS, then=watch), cuda_autocast_rules(), calls_to(torch.nn.LayerNorm) as norms:
        loss = trainer.step().loss
    assert loss != expected and loss == pytest.approx(expected, rel=0.02)
    assert largest[1] == pytest.approx(largest[0] * (2**16 if name == "fp16" else 1), rel=0.05)
    with MatrixWork() as work:
        trainer.step()
    assert set(work.by_dtype) == {call.output.dtype for call in norms} == {HALVES[name]}
    assert {tensor.dtype for tensor in trainer.weights().values()} == {torch.float32} and has_learned(trainer)


def test_an_overflow_lowers_the_scale_repeats_the_step_and_survives_a_resume(configure, tmp_path):
    def steep(call):
        call.output.sample.register_hook(lambda gradient: gradient * 1000)

    config = configure(precision="fp16", steps=3)
    straight = nbkit.Trainer(config.replace(output=tmp_path / "straight"))
    with calls_to(*DENOISERS, then=steep) as calls:
        straight.step()
        assert len(calls) > 1
        assert has_learned(straight)
        assert read_verified(straight.save())[0]["optimizer/loss_scale"] == 2 ** (17 - len(calls))
        straight.run()
    attempts = len(calls)
    for steps in (2, None):
        resumed = nbkit.Trainer(config)
        with calls_to(*DENOISERS, then=steep) as calls:
            resumed.run(steps)
        attempts -= len(calls)
    assert attempts == 0
    assert same_bits(resumed.weights(), straight.weights())


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("sd1", "fp32"),
        pytest.param("sdxl", "fp16", marks=pytest.mark.slow),
        pytest.param("flux-dev", "bf16", marks=pytest.mark.slow),
    ],
)
def test_load_pipeline_reproduces_the_gallery_under_each_plan(configure, monkeypatch, family, name):
    monkeypatch.setattr(base, "make_plan", lambda _, *components: precision.make_plan(name, *components))
    trainer = nbkit.Trainer(configure(family, steps=3))
    trainer.run()
    (sample,) = trainer.validate()
    pipeline = nbkit.load_pipeline(trainer.config.model, lora=trainer.export())
    assert type(pipeline).__module__.startswith("diffusers.")
    assert pipeline.text_encoder.dtype == HALVES.get(name, torch.float32)
    assert difference(regenerate(pipeline, sample), sample.image).mean() <= (2 if name in HALVES else 0)
