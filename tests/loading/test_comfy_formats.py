"""Files in int8, MXFP8 and NVFP4. They are written here from the formats' definitions, without nbkit's code."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

import nbkit
from nbkit.export.whole_model import in_original_layout
from nbkit.families.opening import open_model
from nbkit.loading.weights import load_weights
from tests.support.checks import distance, gradients, kinds_in
from tests.support.t4 import simulated_t4

FP8, DENOISER, T5 = torch.float8_e4m3fn, "model.diffusion_model.", "text_encoders.t5xxl.transformer.encoder.block.0."
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def tiled(scales):
    height, across = -(-len(scales) // 128) * 128, -(-scales.shape[1] // 4)
    row, column = torch.arange(len(scales))[:, None], torch.arange(scales.shape[1])
    places = 512 * (across * (row // 128) + column // 4) + 16 * (row % 32) + 4 * (row % 128 // 32) + column % 4
    flat = torch.zeros(height * across * 4, dtype=torch.uint8).index_put((places,), scales.view(torch.uint8))
    return flat.view(height, -1).view(scales.dtype)


# Each of these returns a layer's tensors, its description, and the weight that they stand for.


def int8(weight, group=1, **description):
    digits = torch.arange(group)[:, None] // 4 ** torch.arange(4) % 4
    signs = (-1.0) ** (digits[:, None] + digits == 3).sum(-1)
    rotation = torch.block_diag(*[signs / group**0.5] * (weight.shape[1] // group))
    rotated = weight @ rotation
    scale = (rotated.abs().amax(1, keepdim=True) if description else rotated.abs().max()) / 127
    codes = (rotated / scale).round()
    tensors = {"weight": codes.to(torch.int8), "weight_scale": scale}
    return tensors, {"format": "int8_tensorwise", **description}, codes * scale @ rotation


def fp8(weight):
    codes = (weight / (scale := weight.abs().max() / 448)).to(FP8)
    return {"weight": codes, "weight_scale": scale}, {"format": "float8_e4m3fn"}, codes.float() * scale


def mxfp8(weight):
    powers = ((blocks := weight.unflatten(1, (-1, 32))).abs().amax(2, keepdim=True) / 448).log2().ceil()
    codes = (blocks / 2**powers).to(FP8)
    tensors = {"weight": codes.flatten(1), "weight_scale": tiled((powers[..., 0] + 127).to(torch.uint8))}
    return tensors, {"format": "mxfp8"}, (codes.float() * 2**powers).flatten(1)


def nvfp4(weight, is_bfls=False, is_awq=False):
    columns = torch.linspace(0.5, 2, weight.shape[1]) if is_awq else 1
    blocks = (weight / columns).unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(2) / 6 / (overall := blocks.abs().max() / 6 / 448)).to(FP8)
    steps = scales.float()[..., None] * overall
    codes = ((blocks / steps)[..., None] - FP4).abs().argmin(-1)
    even, odd = codes.view(len(weight), -1, 2).to(torch.uint8).unbind(2)
    tensors = {"weight": 16 * even + odd, "weight_scale": tiled(scales), "weight_scale_2": overall}
    tensors |= {"weight": 16 * odd + even, "weight_scale": scales, "input_scale": torch.ones(())} if is_bfls else {}
    tensors |= {"pre_quant_scale": columns} if is_awq else {}
    return tensors, None if is_bfls else {"format": "nvfp4"}, (FP4[codes] * steps).flatten(1) * columns


# The fused layers are split by rows, and several layers have more than one tile of scales each way.
MIXED = {
    f"{DENOISER}double_blocks.0.img_attn.qkv": partial(int8, group=16, convrot=True, convrot_groupsize=16),
    f"{DENOISER}double_blocks.0.img_attn.proj": partial(int8, group=4, params={"convrot": 1, "convrot_groupsize": 4}),
    f"{DENOISER}double_blocks.0.img_mlp.0": int8,
    f"{DENOISER}double_blocks.0.img_mlp.2": partial(int8, group=256, convrot=True),
    f"{DENOISER}double_blocks.0.txt_attn.qkv": mxfp8,
    f"{DENOISER}double_blocks.0.txt_mlp.0": fp8,
    f"{DENOISER}double_blocks.0.txt_mlp.2": partial(nvfp4, is_awq=True),
    f"{DENOISER}single_blocks.0.linear1": nvfp4,
    f"{DENOISER}single_blocks.0.linear2": mxfp8,
    f"{DENOISER}final_layer.adaLN_modulation.1": nvfp4,
    f"{T5}layer.0.SelfAttention.q": fp8,
    f"{T5}layer.1.DenseReluDense.wi": partial(int8, group=4, convrot=True, convrot_groupsize=4),
    f"{T5}layer.1.DenseReluDense.wo": nvfp4,
    "text_encoders.t5xxl.transformer.shared": partial(int8, group=4, convrot=True, convrot_groupsize=4),
}
QKV = f"{DENOISER}double_blocks.0.img_attn.qkv"


@pytest.fixture(scope="module")
def wide_tensors(wide_flux):
    family = open_model(nbkit.Config(model=wide_flux, data="none", output="none"))
    tensors = {}
    for name in ("transformer", "text_encoder_2"):
        model = load_weights(family.source, name, family.plan("fp32"))
        tensors |= in_original_layout(model, family.layout.parts[name], family.source.config(name))
    # Rows of very different sizes show a scale that is in the wrong place.
    sizes = partial(torch.randint, 4, generator=torch.Generator().manual_seed(0))
    return {key: each / 2 ** sizes((len(each), 1)) if each.ndim == 2 else each.clone() for key, each in tensors.items()}


@pytest.fixture
def files(configure, wide_flux, wide_tensors, tmp_path):
    """The configs of a file with these layers quantized, and of an fp32 one with the same values."""

    def files(layers, in_metadata=False):
        stored, meant, descriptions = dict(wide_tensors), dict(wide_tensors), {}
        for layer, quantize in layers.items():
            tensors, description, meant[f"{layer}.weight"] = quantize(wide_tensors[f"{layer}.weight"])
            if description and in_metadata:
                descriptions[layer.removeprefix(DENOISER)] = description
            elif description:
                tensors["comfy_quant"] = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
            stored |= {f"{layer}.{name}": tensor.contiguous() for name, tensor in tensors.items()}
        stored[f"{DENOISER}double_blocks.0.img_attn.comfy_attention.config"] = torch.zeros(8, dtype=torch.uint8)
        metadata = {"_quantization_metadata": json.dumps({"layers": descriptions})} if in_metadata else None
        save_file(stored, tmp_path / "small.safetensors", metadata)
        save_file(meant, tmp_path / "same.safetensors")
        config = configure(model=tmp_path / "small.safetensors", components_from=wide_flux, max_grad_norm=0)
        config = config.replace(resolution=16, preservation=0)
        return config, config.replace(model=tmp_path / "same.safetensors", output=tmp_path / "same")

    return files


@pytest.mark.parametrize("in_metadata", [False, True])
def test_each_layer_has_its_files_values_and_format(files, monkeypatch, capsys, in_metadata):
    monkeypatch.setattr("nbkit.numerics.read_only._WEIGHTS_AT_ONCE", 1000)
    small, same = map(nbkit.load_pipeline, files(MIXED, in_metadata))
    kinds = {"fp8", "int8", "mxfp8", "nvfp4"}, {"fp8", "int8", "nvfp4"}
    for name, expected in zip(("transformer", "text_encoder_2"), kinds, strict=True):
        model = getattr(small, name)
        assert kinds_in(model) == expected
        for path, layer in getattr(same, name).named_modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Embedding):
                torch.testing.assert_close(model.get_submodule(path).weight, layer.weight, rtol=1e-5, atol=1e-6)
    assert "WARNING" not in capsys.readouterr().out


def test_flux_3_is_read_in_its_makers_nvfp4_unless_the_file_has_comfyuis_fused_layers(from_file, original):
    tensors, block = original("flux3"), f"{DENOISER}single_blocks.0."
    layer, _, meant = nvfp4(tensors[f"{block}mlp_in.weight"], is_bfls=True)
    tensors |= {f"{block}mlp_in.{name}": each for name, each in layer.items()}
    transformer = nbkit.load_pipeline(from_file("flux3", tensors)).transformer
    assert kinds_in(transformer) == {"nvfp4"}
    torch.testing.assert_close(transformer.single_transformer_blocks[0].ff.linear_in.weight, meant)
    tensors[f"{block}qkv.weight"] = torch.cat([tensors.pop(f"{block}{letter}_proj.weight") for letter in "qkv"])
    with pytest.raises(nbkit.Error, match="as nvfp4 without a description"):
        nbkit.load_pipeline(from_file("flux3", tensors))


@pytest.mark.slow
def test_a_mixed_file_trains_on_a_t4_with_a_streamed_encoder_and_as_small_as_forecast(files, monkeypatch):
    config, same = files(MIXED)
    exact = gradients(nbkit.Trainer(same))
    monkeypatch.setattr("nbkit.model.MemoryPlan.streamed", property(lambda _: {"text_encoder_2"}, lambda *_: None))
    with simulated_t4():
        trainer = nbkit.Trainer(config)
        assert distance([each.cpu() for each in gradients(trainer).values()], exact) < 0.01
    assert "fp8+int8+mxfp8+nvfp4  fp16" in str(trainer.plan)
    # A layer's rotation or table has a fixed size, which counts only in so tiny a model.
    tensors = trainer._model.denoiser.state_dict().items()
    held = sum(each.nbytes for name, each in tensors if not each.is_meta and not name.endswith(("signs", "pairs")))
    adapter = sum(each.nbytes for each in trainer.weights().values())
    forecast = trainer._planner.estimator.weights("transformer", trainer._model.memory.base_weights)
    assert forecast == pytest.approx(held - adapter, rel=0.01)


def changed(quantize, description=True, **tensors):
    """Each of `tensors` is a replacement, a function of the layer's own, or None to drop it."""

    def changed(weight):
        own, own_description, meant = quantize(weight)
        own |= {name: each(own[name]) if callable(each) else each for name, each in tensors.items()}
        own = {name: each for name, each in own.items() if each is not None}
        return own, own_description if description is True else description, meant

    return changed


def halved(codes):
    return codes[:, ::2]


W4A8 = changed(int8, {"format": "asym_w4a8_int8"}, weight=halved, weight_scale=None, weight_s_rel=torch.ones(192, 4))


@pytest.mark.parametrize(
    ("quantize", "in_metadata", "message"),
    [
        (W4A8, True, "as asym_w4a8_int8, which nbkit cannot read"),
        (W4A8, False, "as w4a8"),
        (changed(int8, {"format": "convrot_w4a4"}, weight=halved), False, "to 4-bit integers"),
        (changed(int8, None), False, "as int8 without a description"),
        (changed(nvfp4, None), False, "as nvfp4 without a description"),
        # What is left of ComfyUI's file without its metadata.
        (changed(nvfp4, None, weight_scale=lambda x: x[:192], input_scale=torch.ones(())), False, "without a descr"),
        (partial(nvfp4, is_bfls=True), True, "as nvfp4 without a description"),
        (changed(nvfp4, weight_scale_2=None), False, "as nvfp4 with tensors that do not fit"),
        (changed(mxfp8, weight_scale=halved), False, "as mxfp8 with tensors that do not fit"),
        (changed(int8, weight_scale=torch.ones(192, 2)), False, "as int8 with tensors that do not fit"),
        (changed(int8, pre_quant_scale=torch.ones(64)), False, "as int8 with scaled inputs"),
        (changed(fp8, {"convrot": True}), True, "as fp8 with ConvRot"),
    ],
)
def test_the_header_alone_refuses_an_unknown_format(files, quantize, in_metadata, message):
    with pytest.raises(nbkit.Error, match=message):
        open_model(files({QKV: quantize}, in_metadata)[0])


@pytest.mark.parametrize(
    ("quantize", "message"),
    [
        (partial(int8, format="int8_of_tomorrow"), "as int8_of_tomorrow"),
        (partial(int8, convrot=True, convrot_groupsize=32), "cannot rotate 64 columns in groups of 32"),
        (changed(int8, None, comfy_quant=torch.ones(4, dtype=torch.uint8)), "description of a quantized layer is dam"),
    ],
)
def test_a_description_in_a_tensor_is_checked_as_it_loads(files, quantize, message):
    with pytest.raises(nbkit.Error, match=message):
        nbkit.load_pipeline(files({QKV: quantize})[0])


@pytest.mark.slow
def test_a_sibling_samples_in_fp8_for_a_file_in_int8(from_file, original, model):
    tensors = original("klein")
    key = next(key for key in tensors if key.endswith("img_attn.qkv.weight"))
    layer, description, _ = int8(tensors[key])
    tensors |= {key.removesuffix("weight") + name: each for name, each in layer.items()}
    metadata = {"_quantization_metadata": json.dumps({"layers": {key.removesuffix(".weight"): description}})}
    config = from_file("klein", tensors, metadata, sample_model=model("klein", seed=1), resolution=16, preservation=0)
    trainer = nbkit.Trainer(config)
    sibling = trainer._model.on_sibling(open_model(config.replace(model=config.sample_model, components_from=None)))
    assert kinds_in(trainer._model.denoiser) == {"int8"} and kinds_in(sibling.denoiser) == {"fp8"}
