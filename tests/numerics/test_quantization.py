import shutil
import weakref

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.numerics.precision import Choice
from nbkit.numerics.quantization import QUANTIZED, QuantizedLinear
from tests.support.checks import DENOISERS, calls_to, distance, gradients

LAYERS = {
    "sdxl": ["to_q", "to_out.0", "ff.net.2", "proj_in", "time_emb_proj", "time_embedding.linear_1", "conv1"],
    "flux-dev": ["to_q", "norm1.linear", "proj_mlp", "proj_out", "timestep_embedder.linear_1", "x_embedder"],
}


@pytest.mark.parametrize(
    ("family", "quantization", "adapter"),
    [
        pytest.param("sdxl", "fp8", "lora", marks=pytest.mark.slow),
        pytest.param("sdxl", "nf4", "dora", marks=pytest.mark.slow),
        ("flux-dev", "fp8", "dora"),
        ("flux-dev", "nf4", "lora"),
    ],
)
def test_gradients_are_those_on_the_dequantized_weights(configure, model_copy, family, quantization, adapter):
    config = configure(family, adapter=adapter, target_layers=LAYERS[family], max_grad_norm=0)
    quantized = nbkit.Trainer(config.replace(base_weights=quantization))
    folder = model_copy(family)
    (file,) = folder.glob("[ut][nr]*/*.safetensors")
    original = {name: tensor.clone() for name, tensor in load_file(file).items()}
    dequantized = {
        f"{name.removesuffix('.base_layer')}.weight": layer.weight
        for name, layer in quantized._model.denoiser.named_modules()
        if isinstance(layer, QuantizedLinear)
    }
    assert any("time_emb_proj" in name or "norm1.linear" in name for name in dequantized)
    assert (
        0.005
        < distance(dequantized, [original[name] for name in dequantized])
        < {"fp8": 0.03, "nf4": 0.11}[quantization]
    )
    save_file(original | dequantized, file)

    # The second step's, when B is no longer zero and so every tensor has a gradient.
    quantized.step()
    found = gradients(quantized)
    (plain := nbkit.Trainer(config.replace(model=folder))).step()
    for name, expected in gradients(plain).items():
        assert distance([found[name]], [expected]) < 1e-3, name


@pytest.mark.parametrize(
    ("quantization", "adapter", "precision"),
    [("fp8", "dora", "fp16"), ("nf4", "lora", "fp32")],
)
def test_no_dequantized_weight_waits_for_the_backward_pass(configure, monkeypatch, quantization, adapter, precision):
    settings = {"adapter": adapter, "adapter_dropout": 0.1, "base_weights": quantization, "precision": precision}
    trainer = nbkit.Trainer(configure("sd2", **settings))
    dequantize, storages, waiting = QUANTIZED[quantization].dequantize, [], []

    def watched(layer, dtype):
        storages.append(weakref.ref((weight := dequantize(layer, dtype)).untyped_storage()))
        return weight

    monkeypatch.setattr(QUANTIZED[quantization], "dequantize", watched)
    with calls_to(*DENOISERS, then=lambda _: waiting.extend(storage() is not None for storage in storages)):
        trainer.step()
    assert len(waiting) > 30 and not any(waiting)


def test_attaching_the_adapter_dequantizes_no_weight(configure, monkeypatch):
    dequantize, dequantized, before_forward = QUANTIZED["fp8"].dequantize, [], []
    monkeypatch.setattr(QUANTIZED["fp8"], "dequantize", lambda *given: dequantized.append(given) or dequantize(*given))

    def note(module, _):
        if isinstance(module, DENOISERS):
            before_forward.append(len(dequantized))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        nbkit.Trainer(configure(base_weights="fp8")).step()
    assert before_forward[0] == 0 and dequantized


@pytest.mark.parametrize(("quantization", "bytes_each"), [("fp8", 1.01), ("nf4", 0.57)])
@pytest.mark.parametrize("size", [1e-4, 0.02, 1000])
def test_weights_of_any_size_are_scaled_into_few_bytes(quantization, bytes_each, size):
    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) * size
    weight[0] = 0
    choice = Choice(torch.float16, torch.float16, "")
    layer = QUANTIZED[quantization].of(weight, choice).prepare(choice, None)
    assert sum(buffer.nbytes for buffer in layer.buffers()) < bytes_each * weight.numel()
    assert layer.weight.dtype == torch.float16
    assert distance([layer.weight.float()], [weight]) < {"fp8": 0.03, "nf4": 0.1}[quantization]


def test_sharded_and_older_files_quantize_alike(configure, model, tmp_path):
    expected = nbkit.Trainer(config := configure(base_weights="fp8")).step().loss
    unet = diffusers.UNet2DConditionModel.from_pretrained(config.model, subfolder="unet")
    for name, saved_as in {"sharded": {"max_shard_size": "20KB"}, "older": {"safe_serialization": False}}.items():
        folder = shutil.copytree(model("sd1"), tmp_path / name, ignore=shutil.ignore_patterns("unet"))
        unet.save_pretrained(folder / "unet", **saved_as)
        assert nbkit.Trainer(config.replace(model=folder)).step().loss == expected, name


def test_a_file_that_lacks_a_tensor_is_refused(configure, model_copy):
    file = (folder := model_copy("sd1")) / "unet/diffusion_pytorch_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if name != "conv_in.bias"}, file)
    with pytest.raises(nbkit.Error, match=r"lacks conv_in\.bias"):
        nbkit.Trainer(configure(model=folder, base_weights="nf4"))
