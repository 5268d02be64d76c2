"""Models that are published in NF4, fp8 or GGUF, and how little is read and downloaded before a step."""

import shutil
from collections import Counter

import gguf
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.export.whole_model import in_original_layout
from nbkit.families.opening import open_model
from nbkit.loading.weight_file import WeightFile
from nbkit.loading.weights import load_weights
from nbkit.memory.forecast import forecast_for
from tests.support.checks import difference, distance, edit_json, finished, gradients, kinds_in, regenerate, same_bits
from tests.support.t4 import simulated_t4

NF4_CONFIG = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def is_matrix(name, tensor):
    return tensor.ndim == 2 and not any(
        word in name for word in ("shared", "embed_tokens", "relative_attention", ".wo.")
    )


def in_nf4(tensors):
    """As bitsandbytes saves them, with double quantization, and what they then stand for."""
    stored, meant = dict(tensors), dict(tensors)
    for name in (name for name in tensors if is_matrix(name, tensors[name])):
        stored[name], state = quantize_4bit(tensors[name], blocksize=64, quant_type="nf4", compress_statistics=True)
        stored |= {f"{name}.{part}": tensor.clone() for part, tensor in state.as_dict(packed=True).items()}
        meant[name] = dequantize_4bit(stored[name], state)
    return stored, meant


def write_nf4(tensors, path):
    stored, meant = in_nf4(tensors)
    save_file(stored, path)
    return meant


def write_fp8(tensors, path, format=torch.float8_e4m3fn, is_scaled=True):
    stored, meant = dict(tensors), dict(tensors)
    for name in (name for name in tensors if is_matrix(name, tensors[name])):
        scale = tensors[name].abs().max() / 400 if is_scaled else 1
        stored[name] = (tensors[name] / scale).to(format)
        stored |= {name.removesuffix("weight") + "scale_weight": scale} if is_scaled else {}
        meant[name] = stored[name].float() * scale
    save_file(stored, path)
    return meant


def write_gguf(tensors, path):
    writer, meant, kinds = gguf.GGUFWriter(path, "flux"), dict(tensors), gguf.GGMLQuantizationType
    for name, tensor in tensors.items():
        kind = kinds.Q4_0 if "attn" in name else kinds.Q8_0
        if not is_matrix(name, tensor) or tensor.shape[1] % 32:
            kind = kinds.F32 if tensor.ndim == 1 else kinds.BF16
        writer.add_tensor(name, codes := gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
        meant[name] = torch.tensor(gguf.dequantize(codes, kind))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return meant


FORMATS = {
    "nf4": ("nf4", "model.safetensors", write_nf4),
    "scaled fp8": ("fp8", "model.safetensors", write_fp8),
    "e5m2": ("fp8", "model.safetensors", lambda *given: write_fp8(*given, torch.float8_e5m2, is_scaled=False)),
    "gguf": ("gguf", "model.gguf", write_gguf),
}


@pytest.fixture
def quantized_file(configure, wide_flux, tmp_path):
    """The configs of a quantized single file, and of an fp32 one with the same values."""

    def quantized_file(format):
        family, (_, name, write) = open_model(configure(model=wide_flux)), FORMATS[format]
        model = load_weights(family.source, "transformer", family.plan("fp32"))
        tensors = in_original_layout(model, family.layout.parts["transformer"], family.denoiser_config)
        tensors = {key.removeprefix("model.diffusion_model."): tensor.clone() for key, tensor in tensors.items()}
        (tmp_path / "files").mkdir()
        save_file(write(tensors, tmp_path / "files" / name), tmp_path / "same.safetensors")
        config = configure(model=tmp_path / "files" / name, components_from=wide_flux, max_grad_norm=0, resolution=16)
        return config, config.replace(model=tmp_path / "same.safetensors", output=tmp_path / "same")

    return quantized_file


@pytest.fixture
def nf4_folder(wide_flux, tmp_path):
    """Also writes `same`, a folder of the same values in fp32."""
    folder, same = (shutil.copytree(wide_flux, tmp_path / name) for name in ("nf4", "same"))
    for component in ("transformer", "text_encoder_2"):
        (file,) = folder.glob(f"{component}/*.safetensors")
        meant = write_nf4({name: tensor.clone() for name, tensor in load_file(file).items()}, file)
        save_file(meant, same / component / file.name, {"format": "pt"})
        edit_json(folder / component / "config.json", quantization_config=NF4_CONFIG)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_quantized_file_trains_on_its_own_values_and_stays_as_small(quantized_file, tmp_path, format):
    config, same = quantized_file(format)
    trainer = nbkit.Trainer(config)
    blocks = trainer._model.denoiser.transformer_blocks
    assert kinds_in(blocks) == {FORMATS[format][0]} and "as in its files" in str(trainer.plan)
    assert sum(buffer.nbytes for buffer in blocks.buffers()) < (tmp_path / "same.safetensors").stat().st_size / 4
    exact = gradients(nbkit.Trainer(same))
    assert distance(gradients(trainer), exact) < 1e-4
    trainer.save()
    assert nbkit.Trainer(config).global_step == 1 and FORMATS[format][0] in str(forecast_for(config, "T4"))
    # Both kinds of fp8 file become the same layer.
    if format != "e5m2":
        with simulated_t4():
            on_a_t4 = gradients(nbkit.Trainer(config.replace(output=tmp_path / "t4")))
            assert distance([each.cpu() for each in on_a_t4.values()], exact) < 0.01


@pytest.mark.slow
def test_an_nf4_folder_trains_samples_and_exports(configure, nf4_folder, tmp_path):
    config = configure(model=nf4_folder, steps=2, sample_every=2, adapter="dora", resolution=16)
    trainer, same = finished(config), finished(config.replace(model=tmp_path / "same", output=tmp_path / "other"))
    assert distance(trainer.weights(), same.weights()) < 1e-3
    assert distance(load_file(trainer.export("kohya")), load_file(same.export("kohya"))) < 1e-3
    pipeline = nbkit.load_pipeline(nf4_folder, trainer.export())
    assert kinds_in(pipeline.transformer) == kinds_in(pipeline.text_encoder_2) == {"nf4"}
    assert type(pipeline.text_encoder_2.encoder.block[0].layer[1].DenseReluDense.wo) is torch.nn.Linear
    assert difference(regenerate(pipeline, sample := trainer.gallery[-1]), sample.image).mean() < 0.1


@pytest.mark.slow
def test_what_an_fp8_file_leaves_unquantized_stays_so(quantized_file):
    config, same = quantized_file("scaled fp8")
    tensors, key = {name: each.clone() for name, each in load_file(config.model).items()}, "double_blocks.0.img_mod.lin"
    tensors[f"{key}.weight"] = load_file(same.model)[f"{key}.weight"]
    del tensors[f"{key}.scale_weight"]
    save_file(tensors, config.model)
    assert nbkit.Trainer(config).step().loss == nbkit.Trainer(same).step().loss


def test_a_folder_in_scaled_fp8_keeps_its_scales(configure, model_copy):
    (file,) = (folder := model_copy("flux-dev")).glob("transformer/*.safetensors")
    meant = write_fp8({name: tensor.clone() for name, tensor in load_file(file).items()}, file)
    assert same_bits(nbkit.load_pipeline(folder).transformer.state_dict(), meant)


def test_a_gguf_file_on_the_hub_is_checked_by_its_header(hub, quantized_file, tmp_path):
    config, same = quantized_file("gguf")
    hub.folders["org/files"] = tmp_path / "files"
    config = config.replace(model="org/files/model.gguf")
    assert "gguf" in str(forecast_for(config)) and not hub.downloaded
    assert nbkit.Trainer(config).step().loss == pytest.approx(nbkit.Trainer(same).step().loss, rel=1e-5)
    (cut := tmp_path / "cut.gguf").write_bytes((tmp_path / "files/model.gguf").read_bytes()[:-5000])
    with pytest.raises(nbkit.Error, match="cut short"):
        nbkit.Trainer(config.replace(model=cut))


@pytest.mark.slow
def test_a_resume_downloads_only_the_denoiser_before_its_first_step(hub, configure, nf4_folder, tmp_path, monkeypatch):
    hub.folders["org/nf4"] = nf4_folder
    nbkit.Trainer(config := configure(model="org/nf4", sample_every=3, steps=3, resolution=16)).run(steps=1)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "new-runtime"))
    hub.downloaded.clear()
    (trainer := nbkit.Trainer(config)).run(steps=1)
    assert [name.partition("/")[0] for name in hub.downloaded if name.endswith(".safetensors")] == ["transformer"]
    trainer.run()
    assert trainer.gallery.steps == [0, 3]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_streamed_encoder_reads_each_weight_once_for_all_prompts(configure, tmp_path, monkeypatch, precision):
    config, reads, read = configure("flux-dev", precision=precision), Counter(), WeightFile.read
    whole = nbkit.Trainer(config.replace(output=tmp_path / "whole"))
    streamed = frozenset({"text_encoder", "text_encoder_2"})
    monkeypatch.setattr("nbkit.model.MemoryPlan.streamed", property(lambda _: streamed, lambda *_: None))
    monkeypatch.setattr(WeightFile, "read", lambda file, key: reads.update([key]) or read(file, key))
    trainer = nbkit.Trainer(config)
    assert {count for key, count in reads.items() if "encoder." in key} == {1}
    for name in streamed:
        entries = [each._encodings._entries[name] for each in (whole, trainer)]
        # Three captions, one of them without the trigger, and the prompts of drift and obedience.
        assert len(entries[0]) == 3 + 1 + 3 and all(
            same_bits(dict(entries[0][key]), dict(entries[1][key])) for key in entries[0]
        )


@pytest.mark.slow
def test_load_pipeline_quantizes_and_streams_what_would_not_fit(configure, wide_flux, monkeypatch, capsys):
    trainer = finished(configure(model=wide_flux, base_weights="nf4", steps=2, sample_every=2, resolution=16))
    sample, export = trainer.gallery[-1], trainer.export()
    assert kinds_in(nbkit.load_pipeline(trainer.config).transformer) == {"nf4"}
    monkeypatch.setattr("nbkit.memory.planner.AMPLE_BYTES", 10**12)
    fits = lambda _, plan: 0 if plan.base_weights == "nf4" and plan.streamed else 10**15  # noqa: E731
    monkeypatch.setattr("nbkit.memory.estimate.Estimator.pipeline", fits)
    pipeline = nbkit.load_pipeline(wide_flux, export)
    assert kinds_in(pipeline.transformer) == {"nf4"} and "each call reads that from its file" in capsys.readouterr().out
    assert difference(regenerate(pipeline, sample), sample.image).mean() < 0.1
