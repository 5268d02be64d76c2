"""A family and an adapter from outside the package, each added with one line."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import nbkit
from nbkit import check
from nbkit.adapters import ADAPTERS, register_adapter
from nbkit.config.schema import ADAPTER_NAMES
from nbkit.families import FAMILIES
from nbkit.memory.forecast import forecast_for
from nbkit.memory.trace import AllocationTracker
from nbkit.numerics.quantization import QuantizedLinear
from tests.support import toy_adapter, toy_family
from tests.support.checks import (
    calls_to,
    difference,
    distance,
    finished,
    forecast_of_a_step,
    gradients,
    same_bits,
    straight_and_resumed,
)


@pytest.fixture(autouse=True)
def registered():
    FAMILIES.append(toy_family.FACTS)
    register_adapter(toy_adapter.Gain)
    yield
    FAMILIES.remove(toy_family.FACTS)
    ADAPTER_NAMES.remove(ADAPTERS.pop("gain").name)


@pytest.mark.parametrize(
    ("family", "adapter"),
    [("toy", "lora"), *(pytest.param(each, "gain", marks=pytest.mark.slow) for each in ("toy", "sd2"))],
)
def test_it_trains_samples_and_resumes_with_the_same_bits(configure, family, adapter):
    config = configure(family, adapter=adapter, train_text_encoder=True, sample_every=4, steps=4, learning_rate=0.05)
    straight, resumed = straight_and_resumed(config, stop_at=2)
    assert same_bits(resumed.weights(), straight.weights())
    started_at_zero = {name: each for name, each in resumed.weights().items() if name.endswith(("B.weight", "gain"))}
    assert len({name.partition(".")[0] for name, each in started_at_zero.items() if each.any()}) == 2
    before, after = resumed.gallery
    assert difference(before.image, after.image).max() > 0
    (unadapted,) = resumed.draw(before.prompt, strengths=[0])
    assert difference(before.image, unadapted.image).max() == 0


@pytest.mark.parametrize(("adapter", "base_weights"), [("lora", "nf4"), ("gain", "fp8")])
def test_the_stages_are_quantized_and_nothing_else(configure, adapter, base_weights):
    full = gradients(nbkit.Trainer(config := configure("toy", adapter=adapter)))
    with calls_to(toy_family.ToyDenoiser) as calls:
        quantized = gradients(nbkit.Trainer(config.replace(base_weights=base_weights)))
    layers = [name for name, layer in calls[-1].module.named_modules() if isinstance(layer, QuantizedLinear)]
    assert len(layers) == 8 and all(name.startswith("stages.") for name in layers)
    assert 0 < distance(quantized, full) < 0.5


@pytest.mark.parametrize("adapter", ["lora", "gain"])
def test_activation_checkpointing_saves_memory_as_forecast_and_changes_no_gradient(configure, adapter):
    found, peaks = [], []
    for checkpoints in (False, True):
        config = configure("toy", adapter=adapter, gradient_checkpointing=checkpoints, resolution=64, crop="center")
        found.append(gradients(trainer := nbkit.Trainer(config)))
        with AllocationTracker() as tracker:
            trainer.step()
        peaks.append(tracker.timeline().max())
        assert forecast_of_a_step(trainer) == pytest.approx(peaks[-1], rel=0.1)
    assert same_bits(*found) and peaks[1] < 0.8 * peaks[0]


def test_the_forecast_counts_the_quantized_stages(configure):
    full, fp8 = (forecast_for(configure("toy", base_weights=each), "T4").sample for each in ("full", "fp8"))
    each_layer = 4 * toy_family.WIDTH**2
    # Eight layers go from two bytes a weight to one. One at a time may be dequantized at the peak.
    assert 6 * each_layer <= full - fp8 <= 8 * each_layer


def test_the_family_is_in_the_forms_menu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ("Toy 1", "someone/toy-1") in nbkit.Form()._models.options


@pytest.mark.slow
def test_the_check_has_a_row_for_the_family(monkeypatch, capsys):
    monkeypatch.setattr("nbkit.families.FAMILIES", [toy_family.FACTS])
    monkeypatch.setattr(check, "TOLERANCES", {"full": check.TOLERANCES["full"]})
    assert check.check(None) and "| tiny toy | full" in capsys.readouterr().out


def test_the_family_exports_in_both_formats(configure):
    trainer = finished(configure("toy", steps=2, train_text_encoder=True))
    weights, kohya = trainer.weights(), load_file(trainer.export("kohya"))
    assert same_bits(load_file(trainer.export()), weights)
    assert len(kohya) == 3 * (8 + 2)
    assert kohya["lora_unet_stages_3_widen.lora_up.weight"].equal(weights["denoiser.stages.3.widen.lora_B.weight"])
    assert "lora_te_layers_0_self_attn_q_proj.alpha" in kohya


def test_the_family_is_fine_tuned_into_a_model_that_trains_again(configure):
    trainer = finished(config := configure("toy", adapter="none", steps=2))
    again = nbkit.Trainer(config.replace(model=trainer.export(), output=f"{config.output}-again"))
    assert same_bits(again.weights(), trainer.weights())
    with pytest.raises(nbkit.Error, match="Toy has no single-file format"):
        trainer.export("kohya")


def test_the_adapter_names_its_tensors_in_both_formats(configure):
    trainer = finished(configure("flux-dev", adapter="gain", steps=2, target_layers=["attn.to_k"]))
    weights, kohya = trainer.weights(), load_file(trainer.export("kohya"))
    path = trainer.export()
    assert same_bits(load_file(path), weights)
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["lora_adapter_metadata"])["transformer.peft_type"] == "GAIN"
    assert kohya.keys() == {
        f"lora_unet_{name}.row_gain" for name in ("double_blocks_0_img_attn_qkv", "single_blocks_0_linear1")
    }
    keys = weights["transformer.transformer_blocks.0.attn.to_k.gain"]
    fused = torch.cat([torch.zeros_like(keys), keys, torch.zeros_like(keys)])
    assert keys.any() and kohya["lora_unet_double_blocks_0_img_attn_qkv.row_gain"].equal(fused)


def test_an_adapter_that_has_learned_nothing_is_not_exported(configure):
    trainer = nbkit.Trainer(configure("toy", adapter="gain"))
    with calls_to(toy_family.ToyDenoiser, then=lambda call: call.output * 0):
        trainer.step()
    with pytest.raises(nbkit.Error, match="has learned nothing"):
        trainer.export()
