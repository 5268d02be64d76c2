"""A whole model from ComfyUI's files: one for the denoiser, one for each text encoder, and one for the VAE."""

import re
import shutil

import pytest
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.export.whole_model import in_original_layout
from nbkit.families.opening import open_model
from nbkit.loading.layouts import FilePart, vae_key
from tests.support.checks import files_that_hold, same_bits, stock_pipeline, suffixes


def encoder_file(model, folder, name="text_encoder", renamed=lambda key: key):
    tensors = load_file(model / name / "model.safetensors")
    save_file({renamed(key): each for key, each in tensors.items() if "lm_head" not in key}, path := folder / name)
    return path


def as_in_comfyui(key):
    return re.sub(r"^(model\.)?(language_model\.)?", "model.", key)


def with_fused_attention(tensors):
    for key in [key for key in tensors if ".q_proj." in key]:
        parts = [tensors.pop(key.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[key.replace("q_proj", "qkv")] = torch.cat(parts)
    return tensors


@pytest.mark.parametrize(
    "family", ["flux3", "qwen-image", *(pytest.param(each, marks=pytest.mark.slow) for each in ("anima", "flux-dev"))]
)
def test_three_files_give_the_folders_loss_and_no_weights_download(
    configure, from_file, original, model, hub, tmp_path, capsys, family
):
    folder, vae = model(family), stock_pipeline(model(family)).vae
    hub.folders["org/configs"] = model(family, seed=1)
    statistics = {name: each for name, each in vae.named_buffers() if "running" in name}
    save_file(in_original_layout(vae, FilePart(("",), vae_key), vae.config) | statistics, tmp_path / "vae")
    tensors = {key: each for key, each in original(family).items() if not key.startswith(("vae.", "text_encoders."))}
    if family == "flux-dev":
        encoders = [encoder_file(folder, tmp_path, name) for name in ("text_encoder_2", "text_encoder")]
    else:
        encoders = encoder_file(folder, tmp_path, renamed=as_in_comfyui)
    tensors = with_fused_attention(tensors) if family == "flux3" else tensors
    split = from_file(family, tensors, text_encoder=encoders, vae=tmp_path / "vae", components_from="org/configs")
    trainers = nbkit.Trainer(configure(family, output=tmp_path / "whole")), nbkit.Trainer(split)
    expected, found = ([trainer.step().loss for _ in range(2)] for trainer in trainers)
    assert found == pytest.approx(expected, rel=1e-5) and ".safetensors" not in suffixes(hub.downloaded)
    assert "not used" not in capsys.readouterr().out
    assert not files_that_hold(str(tmp_path), trainers[1].export("kohya").parent)


@pytest.mark.parametrize(("family", "name"), [("flux3", "flux3"), ("qwen-image", "qwen_image21")])
def test_diffusers_reads_the_denoisers_file_as_nbkit_does(original, model, family, name):
    tensors = {key.removeprefix("model.diffusion_model."): each for key, each in original(family).items()}
    converted = getattr(single_file_utils, f"convert_{name}_transformer_checkpoint_to_diffusers")(tensors)
    torch.testing.assert_close(converted, load_file(next(model(family).glob("transformer/*.safetensors"))))


def test_a_smaller_file_of_the_same_weights_is_taken_while_it_is_there(configure, original, model, hub, tmp_path):
    (file := tmp_path / "comfy/split_files/diffusion_models/z_image_turbo_bf16.safetensors").parent.mkdir(parents=True)
    save_file(original("z-image"), file)
    hub.folders |= {"Tongyi-MAI/Z-Image-Turbo": model("z-image"), "Comfy-Org/z_image_turbo": tmp_path / "comfy"}
    config = configure(model="Tongyi-MAI/Z-Image-Turbo")
    loss = nbkit.Trainer(config).step().loss
    assert not [name for name in hub.downloaded if "transformer/diffusion" in name]
    save_file(
        {"other": torch.ones(1)},
        (newer := shutil.copytree(tmp_path / "comfy", tmp_path / "newer")) / file.relative_to(tmp_path / "comfy"),
    )
    hub.push("Comfy-Org/z_image_turbo", newer)
    assert nbkit.Trainer(config.replace(output=tmp_path / "again")).step().loss == pytest.approx(loss)


def test_a_file_that_is_not_the_models_encoder_is_refused(configure, model, tmp_path):
    own = encoder_file(model("flux-dev"), tmp_path)
    for given, message in (
        (encoder_file(model("sdxl"), tmp_path, "text_encoder_2"), "not FLUX.1's CLIPTextModel .* or T5EncoderModel"),
        ([own, shutil.copy(own, tmp_path / "copy")], "two files of the text_encoder"),
        (model("flux-dev"), "takes single files"),
        (tmp_path / "clip_l", "There is nothing at"),
    ):
        with pytest.raises(nbkit.Error, match=message):
            nbkit.Trainer(configure("flux-dev", text_encoder=given))
    for setting in ("model", "vae"):
        with pytest.raises(nbkit.Error, match="Give it as text_encoder"):
            nbkit.Trainer(configure(**{setting: encoder_file(model("klein"), tmp_path)}))


@pytest.mark.parametrize(("family", "other"), [("flux3-distilled", "flux3"), ("flux-dev", "flux-schnell")])
def test_a_file_keeps_the_layers_that_its_siblings_configs_lack(from_file, model, capsys, family, other):
    own, found = (nbkit.load_pipeline(from_file(family, components_from=model(each))) for each in (family, other))
    assert same_bits(found.transformer.state_dict(), own.transformer.state_dict())
    assert type(found) is type(own) and "not used" not in capsys.readouterr().out


def test_distilled_is_said_to_have_no_effect_where_the_layers_tell(from_file):
    assert "distilled has no effect" in " ".join(open_model(from_file("flux3", distilled=True)).source.notes)
