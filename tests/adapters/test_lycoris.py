"""LoKr and LoHa, against peft's layers and ComfyUI's rule."""

import json
import shutil

import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.storage.checksummed import read_verified
from tests.support.autocast import cuda_autocast_rules
from tests.support.checks import (
    DENOISERS,
    calls_to,
    difference,
    distance,
    finished,
    gradients,
    regenerate,
    same_bits,
    stock_pipeline,
    straight_and_resumed,
)
from tests.support.matmuls import MatrixWork
from tests.support.overflowing import make_overflow

CONFIGS = {"lokr": peft.LoKrConfig, "loha": peft.LoHaConfig}
FUSED = {"double_blocks_0_img_attn_qkv": [f"transformer_blocks.0.attn.to_{letter}" for letter in "qkv"]}


def with_export(trainer, component):
    """The stock model with the diffusers export, loaded by peft alone."""
    model, prefix = getattr(stock_pipeline(trainer.config.model), component), f"{component}."
    with safe_open(path := trainer.export(), "pt") as file:
        settings = json.loads(file.metadata()["lora_adapter_metadata"])
    settings, tensors = (
        {name.removeprefix(prefix): value for name, value in each.items() if name.startswith(prefix)}
        for each in (settings, load_file(path))
    )
    model.add_adapter(CONFIGS[trainer.config.adapter](**settings))
    assert not peft.set_peft_model_state_dict(model, tensors).unexpected_keys
    return model


def comfyuis_update(tensors, name):
    """The rule of ComfyUI 0.3.64."""
    parts = {key.removeprefix(f"{name}."): tensors[key] for key in tensors if key.rpartition(".")[0] == name}
    if "hada_w1_a" in parts:
        first, second = (parts[f"hada_w{number}_a"] @ parts[f"hada_w{number}_b"] for number in "12")
        return first * second * parts["alpha"] / len(parts["hada_w1_b"])
    if "lokr_w2" in parts:
        return torch.kron(parts["lokr_w1"], parts["lokr_w2"])
    second = parts["lokr_w2_a"] @ parts["lokr_w2_b"]
    return torch.kron(parts["lokr_w1"], second) * parts["alpha"] / len(parts["lokr_w2_b"])


@pytest.mark.parametrize(
    "settings",
    [
        {"adapter": "lokr", "rank": 3},
        pytest.param({"adapter": "lokr", "rank": 3, "lokr_factor": 3}, marks=pytest.mark.slow),
        {"adapter": "loha", "rank": 3},
    ],
    ids=str,
)
def test_the_gradients_are_pefts(configure, settings):
    trainer = nbkit.Trainer(configure(alpha=5, adapt_convolutions=True, max_grad_norm=0, **settings))
    trainer.step()
    trainer.step()
    unet, upstream = with_export(trainer, "unet"), []
    with calls_to(*DENOISERS, then=lambda call: call.output.sample.register_hook(upstream.append) and None) as calls:
        found = gradients(trainer)
    unet(calls[0].sample, calls[0].timestep, calls[0].encoder_hidden_states).sample.backward(upstream[0])
    expected = {f"unet.{name.removesuffix('.default')}": tensor.grad for name, tensor in unet.named_parameters()}
    for name, gradient in found.items():
        # The export has alpha / rank within one factor of each layer that has a rank.
        has_scale = name.endswith("hada_w2_a") or (name.endswith("w1") and f"{name[:-1]}2_a" in found)
        assert distance([gradient], [expected[name] * (5 / 3 if has_scale else 1)]) < 1e-3, name
    if settings == {"adapter": "lokr", "rank": 3}:
        assert {"lokr_w2", "lokr_w2_a"} <= {name.rpartition(".")[2] for name in found}


# Each architecture, since they differ in their layers' names, and in which of them a kohya file fuses.
SLOW = {"lokr": ["sdxl", "klein", "anima", "krea"], "loha": ["sd1", "flux-dev", "z-image"]}


@pytest.mark.parametrize(
    ("family", "adapter"),
    [("flux-dev", "lokr")]
    + [pytest.param(family, adapter, marks=pytest.mark.slow) for adapter in SLOW for family in SLOW[adapter]],
)
def test_both_exports_reproduce_the_sample_and_can_be_started_from(configure, tmp_path, family, adapter):
    more = {"train_text_encoder": True, "adapt_convolutions": True} if family.startswith("sd") else {}
    trainer = finished(config := configure(family, adapter=adapter, alpha=3, steps=3, learning_rate=0.05, **more))
    base, sample = trainer.draw("a toy", strengths=[0, 1])
    assert difference(base.image, sample.image).max() > 4
    for format in ("diffusers", "kohya"):
        path = trainer.export(format)
        assert difference(regenerate(nbkit.load_pipeline(config, path), sample), sample.image).max() <= 1
        second = nbkit.Trainer(config.replace(output=tmp_path / format, start_from=path, alpha=1))
        assert difference(second.draw("a toy")[0].image, sample.image).max() <= 1


@pytest.mark.parametrize(
    "settings", [{"adapter": "lokr", "rank": 1}, {"adapter": "lokr", "rank": 64, "lokr_factor": 1}, {"adapter": "loha"}]
)
def test_comfyui_gets_the_same_update_in_fused_and_swapped_layers(configure, settings):
    layers = ["to_q", "to_v", "norm_out.linear"]
    trainer = finished(configure("flux-dev", steps=2, alpha=5, target_layers=layers, **settings))
    model, tensors = with_export(trainer, "transformer"), load_file(trainer.export("kohya"))
    ((fused, names),) = FUSED.items()
    query, value, last = (
        model.get_submodule(name).get_delta_weight("default") for name in (*names[::2], "norm_out.linear")
    )
    if settings["adapter"] == "loha":
        found, expected = [comfyuis_update(tensors, f"lora_unet_{fused}")], [query, query * 0, value]
    else:
        found, expected = [comfyuis_update(tensors, f"transformer.{name}") for name in names[::2]], [query, value]
    assert distance(found, expected) < 1e-5
    assert distance([comfyuis_update(tensors, "lora_unet_final_layer_adaLN_modulation_1")], last.chunk(2)[::-1]) < 1e-5


def test_a_whole_factors_alpha_does_not_reach_a_layer_whose_name_ends_alike(configure, tmp_path):
    first = finished(config := configure("flux-dev", adapter="lokr", steps=1, alpha=5, target_layers=["proj_out"]))
    assert {"lokr_w2", "lokr_w2_a"} <= {name.rpartition(".")[2] for name in first.weights()}
    second = nbkit.Trainer(config.replace(output=tmp_path / "next", start_from=first.export()))
    torch.testing.assert_close(second.weights(), first.weights())


@pytest.mark.parametrize(
    "rows", [pytest.param(6, id="whole copies", marks=pytest.mark.slow), pytest.param(4, id="cut copies")]
)
def test_anothers_lokr_of_a_fused_layer_loads_beside_a_lora(configure, tmp_path, rows):
    lora = finished(config := configure("flux-dev", steps=1, learning_rate=0.1)).export()
    ((fused, names),) = FUSED.items()
    without = nbkit.load_pipeline(config, lora).transformer
    identity = torch.eye(width := without.get_submodule(names[0]).in_features)
    parts = {"lokr_w1": torch.randn(rows, 2), "lokr_w2": torch.randn(3 * width // rows, width // 2)}
    tensors = {f"lora_unet_{fused}.{part}": tensor for part, tensor in (parts | {"alpha": torch.tensor(1e4)}).items()}
    save_file(tensors, path := tmp_path / "lokr.safetensors")
    for files, strengths in ([lora, path], [1, 0.5]), ([path, lora], [0.5, 1]):
        both = nbkit.load_pipeline(config, files, strengths).transformer
        found = [(both.get_submodule(name)(identity) - without.get_submodule(name)(identity)).T for name in names]
        assert distance(found, [comfyuis_update(tensors, f"lora_unet_{fused}") / 2]) < 1e-5
    for adapter, message in ("lora", 'Set adapter to "lokr"'), ("lokr", "trained on fused queries"):
        with pytest.raises(nbkit.Error, match=message):
            nbkit.Trainer(config.replace(output=tmp_path / "next", start_from=path, adapter=adapter))


@pytest.mark.parametrize(
    "settings",
    [
        {"adapter": "lokr", "base_weights": "nf4", "gradient_checkpointing": True},
        {"adapter": "loha", "base_weights": "fp8", "adapter_dropout": 0.1},
        {"adapter": "loha", "rank": 8},
    ],
    ids=str,
)
@pytest.mark.slow
def test_an_overflowing_model_resumes_exactly_in_fp16_with_gradients_near_fp32s(
    configure, model_copy, tmp_path, settings
):
    config = configure(model=make_overflow(model_copy("flux-dev")), precision="fp16", steps=2, **settings)
    with cuda_autocast_rules():
        straight, resumed = straight_and_resumed(config, stop_at=1)
        assert same_bits(state := read_verified(resumed.save())[0], read_verified(straight.save())[0])
        shutil.copytree(config.output, tmp_path / "exact")
        exact = gradients(nbkit.Trainer(config.replace(output=tmp_path / "exact", precision="fp32", steps=3)))
        trainer = nbkit.Trainer(config.replace(steps=3))
        with MatrixWork() as work:
            # On NF4 the error is about 1%, and which side of that depends on the processor.
            assert distance(gradients(trainer), exact) < (0.012 if config.base_weights == "nf4" else 0.01)
    assert work.share_in_fp16 > 0.9 and not state["history/skipped"].any()
