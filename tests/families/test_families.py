"""The families that read with Qwen, held to their stock pipelines, which know each one's conventions."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import batch_norm, pixel_shuffle, pixel_unshuffle

import nbkit
from nbkit.families.opening import open_model
from nbkit.model import Model
from tests.support.checks import (
    calls_to,
    difference,
    distance,
    finished,
    gradients,
    regenerate,
    stock_pipeline,
    suffixes,
)
from tests.support.checks import stock_pipeline_with_export as with_export

FAMILIES = ["klein", "z-image", "anima", "krea", "flux3", "qwen-image"]
EDITING = ["klein", "flux3", "qwen-image"]
PROMPT = "a photo of sks toy"


def picture(seed, size):
    pixels = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)


def folder_with(image, folder):
    folder.mkdir()
    image.save(folder / "photo.png")
    return folder


def without_spread(model, gain=1, centre=0):
    """Its VAE then gives an image the same latents each time, less `centre` and times `gain`."""
    tensors = load_file(file := model / "vae/diffusion_pytorch_model.safetensors")
    last = "quant_conv" if "quant_conv.bias" in tensors else "encoder.conv_out"
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors[f"{last}.weight"][4:], tensors[f"{last}.bias"][4:] = 0, -30
    tensors[f"{last}.weight"] *= gain
    tensors[f"{last}.bias"][:4] = (tensors[f"{last}.bias"][:4] - centre) * gain
    save_file(tensors, file, {"format": "pt"})
    return model


def pixels_of(image):
    return torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1


@torch.no_grad()
def clean_latents(family, pipeline, image):
    vae, pixels = pipeline.vae, pixels_of(image)
    if family == "klein":
        return pipeline._unpatchify_latents(pipeline._encode_vae_image(pixels, None))
    if family == "flux3":
        patches = pixel_unshuffle(vae.encode(pixels).latent_dist.mean, 2)
        return pixel_shuffle(batch_norm(patches, vae.bn.running_mean, vae.bn.running_var, eps=1e-4), 2)
    if family == "qwen-image":
        return pipeline._encode_vae_image(pixels_of(image.convert("RGBA"))[:, :, None], None)[:, :, 0]
    if family == "z-image":
        return (vae.encode(pixels).latent_dist.mean - 0.1159) * 0.3611
    mean, std = (torch.tensor(vae.config[name]).view(4, 1, 1) for name in ("latents_mean", "latents_std"))
    return (vae.encode(pixels[:, :, None]).latent_dist.mean[:, :, 0] - mean) / std


def as_argument(family, pipeline, latents):
    if family == "klein":
        return pipeline._patchify_latents(latents)
    if family == "flux3":
        return pixel_unshuffle(latents, 2)
    if family in ("krea", "qwen-image"):
        return pipeline._pack_latents(latents, *latents.shape)
    return latents[:, :, None] if family == "anima" else latents


def stock_estimate(family, pipeline, noisy, sigma, size, **more):
    """Where one unguided Euler step from `sigma` to 0 lands, with its gradients."""
    scheduler, found = diffusers.FlowMatchEulerDiscreteScheduler(shift=1.0), []
    step = scheduler.step

    def first_step(*args, **kwargs):
        with_gradients()
        found.append(step(*args, **kwargs)[0])
        raise KeyboardInterrupt

    def with_gradients(*_):
        torch.set_grad_enabled(True)

    arguments = {"prompt": PROMPT, "width": size[0], "height": size[1], "sigmas": [sigma], "num_inference_steps": 1}
    if family in ("anima", "flux3"):
        pipeline.update_components(scheduler=scheduler, guider=diffusers.ClassifierFreeGuidance(1.0))
    elif family == "qwen-image":
        pipeline.scheduler, arguments["output_resolution"] = scheduler, math.sqrt(math.prod(size))
    else:
        pipeline.scheduler, arguments["guidance_scale"] = scheduler, 1.0 if family == "klein" else 0.0
    with (
        patch.object(pipeline.scheduler, "step", first_step),
        pipeline.transformer.register_forward_pre_hook(with_gradients),
        suppress(KeyboardInterrupt),
    ):
        pipeline(**arguments, **more, latents=as_argument(family, pipeline, noisy))
    return found[0]


@pytest.mark.parametrize(
    ("family", "references"), [*((family, 0) for family in FAMILIES), *((each, 2) for each in EDITING)]
)
def test_loss_and_gradients_are_those_of_the_stock_samplers_step(configure, model_copy, tmp_path, family, references):
    """An Euler step to 0 is `noisy - sigma * velocity`, so its miss over sigma is the velocity's error."""
    image = picture(0, size := (128, 72))
    before = [picture(1 + each, size) for each in range(references)]
    settings = {"data": folder_with(image, tmp_path / "one"), "resolution": 96, "max_grad_norm": 0, "alpha": 3}
    settings["references"] = [folder_with(each, tmp_path / str(number)) for number, each in enumerate(before)] or None
    trainer = nbkit.Trainer(configure(model=without_spread(model_copy(family)), **settings))
    trainer.run(steps=2)
    pipeline = with_export(trainer)
    with patch.object(Model, "predict", autospec=True, side_effect=Model.predict) as predict:
        found = gradients(trainer)
    (_, noisy, timestep, *_), loss = predict.call_args.args, trainer._state.history[-1].loss
    sigma, crop = timestep.item() / 1000, trainer._data.sampler.variants[0].crops[0]
    assert crop.size[0] > crop.size[1]

    clean = clean_latents(family, pipeline, crop.apply(image))
    noise = (noisy - (1 - sigma) * clean) / sigma
    assert max(abs(noise.mean()), abs(noise.std() - 1)) < 4 / math.sqrt(noise.numel())
    lora = {name: each.requires_grad_() for name, each in pipeline.transformer.named_parameters() if ".lora_" in name}
    if family == "flux3":
        pipeline.image_processor.register_to_config(vae_scale_factor=8)
    more = {"image": [*map(crop.apply, before)]} if before else {}
    estimate, target = stock_estimate(family, pipeline, noisy, sigma, crop.size, **more), clean
    target = as_argument(family, pipeline, target)
    target = target.flatten(2).mT if family in ("klein", "flux3") else target
    expected = ((estimate - target) / sigma).square().mean()
    expected.backward()
    stock = {"transformer." + name.replace(".default_0", ""): each.grad for name, each in lora.items()}
    stock = {name: each for name, each in stock.items() if each is not None}
    # The export has alpha / rank within its up matrices.
    stock |= {
        name: each * trainer.config.alpha / trainer.config.rank for name, each in stock.items() if "lora_B" in name
    }
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert stock.keys() == found.keys() and distance(found, [stock[name] for name in found]) < 1e-3


@pytest.mark.parametrize(
    ("family", "shift", "expected"),
    [("klein", None, math.exp(0.5 - 0.65 * 240 / 3840)), ("z-image", None, 2), ("anima", 4, 4), ("krea", None, 2.5)],
)
def test_the_shift_multiplies_the_odds_of_noise(configure, family, shift, expected):
    config, latents, odds = configure(family), torch.zeros(1, 4, 8, 8), []
    for each in (1, shift):
        schedule = open_model(config).noise_schedule(config.replace(timestep_shift=each), latents.device)
        timestep = schedule.add_noise(latents, latents, torch.tensor([0.6])).timesteps.item()
        odds.append(timestep / (1000 - timestep))
    assert odds[1] / odds[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.each_version
@pytest.mark.parametrize("family", ["flux3", "qwen-image"])
def test_fused_blocks_learn_an_edit_and_its_gallery_is_the_stock_pipelines(configure, tmp_path, family):
    image, *before = (picture(seed, (64, 64)) for seed in range(3))
    references = [folder_with(each, tmp_path / str(number)) for number, each in enumerate(before)]
    config = configure(family, data=folder_with(image, tmp_path / "one"), references=references, resolution=64, steps=2)
    config = config.replace(sample_guidance=2, learning_rate=0.1)
    stock, fused = (finished(config.replace(compile=each, output=tmp_path / str(each))) for each in (False, True))
    assert distance(fused.weights(), stock.weights()) < 1e-3
    (sample,), more = fused.validate(), {"output_resolution": 64} if family == "qwen-image" else {}
    assert difference(regenerate(with_export(fused), sample, image=before, **more), sample.image).max() <= 1


@pytest.mark.parametrize(("family", "sibling"), [("flux3", "flux3-distilled"), ("qwen-image", "qwen-image-turbo")])
def test_a_distilled_sibling_generates_what_its_stock_pipeline_does(configure, model, capsys, family, sibling):
    trainer = finished(configure(family, sample_model=model(sibling), sample_steps=None, steps=1, learning_rate=0.1))
    (sample,), pipeline = trainer.validate(), stock_pipeline(model(sibling))
    pipeline.load_lora_weights(trainer.export())
    assert "0/16" not in capsys.readouterr().err
    assert sample.sample_steps <= 16 and difference(regenerate(pipeline, sample), sample.image).max() <= 1


def test_qwen_image_learns_and_shows_transparency(configure, tmp_path):
    (sticker := picture(0, (32, 32))).putalpha(
        Image.linear_gradient("L").resize((32, 32)).point(lambda x: 128 + x // 2)
    )
    config = configure(
        "qwen-image", data=folder_with(sticker, tmp_path / "one"), steps=1, sample_every=1, sample_steps=1
    )
    with calls_to(type(stock_pipeline(config.model).vae.encoder)) as calls:
        finished(config)
    torch.testing.assert_close(calls[0].x[:, :, 0], pixels_of(sticker), atol=0.02, rtol=0)
    assert [sample.image.mode for sample in nbkit.Trainer(config).gallery] == ["RGBA", "RGBA"]


def test_qwen_images_references_keep_their_transparency_and_hide_what_is_cut_away(configure, tmp_path):
    (sticker := picture(1, (32, 32))).putalpha(Image.linear_gradient("L").resize((32, 32)).point(lambda x: 2 * x - 99))
    data, before = folder_with(picture(0, (32, 32)), tmp_path / "one"), folder_with(sticker, tmp_path / "before")
    trainer = finished(configure("qwen-image", data=data, references=before, steps=1, learning_rate=0.1))
    seen = sticker.convert("RGBa").convert("RGBA")
    assert np.array(sticker)[0].any() and not np.array(seen)[0].any()
    for sample in (*trainer.validate(), *trainer.draw(PROMPT, reference=before / "photo.png")):
        assert sample.reference.tobytes() == seen.tobytes()
        stock = regenerate(with_export(trainer), sample, image=[seen], output_resolution=32)
        assert difference(stock, sample.image).max() <= 1


def test_flux_3_downloads_neither_its_upsampler_nor_its_encoder_to_read_captions(configure, model, hub):
    hub.folders["org/flux3"] = model("flux3")
    open_model(configure(model="org/flux3")).tokenizer("tokenizer")
    assert ".safetensors" not in suffixes(hub.downloaded)
    assert not [name for name in nbkit.load_pipeline(model("flux3")).blocks.sub_blocks if "upsampler" in name]


def test_anima_needs_no_torchvision_and_reports_each_step(configure, monkeypatch):
    config = configure("anima")
    arguments = {"prompt": PROMPT, "width": 32, "height": 16, "num_inference_steps": 2}
    stock = stock_pipeline(config.model)(**arguments, generator=torch.Generator().manual_seed(0), output="images")[0]
    monkeypatch.delattr("diffusers.models.transformers.transformer_cosmos.transforms")
    pipeline, steps = nbkit.load_pipeline(config), []
    arguments |= {"guidance_scale": 4.0, "generator": torch.Generator().manual_seed(0)}
    assert open_model(config).generate(pipeline, lambda step, _: steps.append(step), **arguments) == stock
    assert steps == [0, 1] and pipeline.transformer.config.concat_padding_mask


def test_a_saved_anima_pipeline_names_only_the_libraries_classes(configure, tmp_path):
    nbkit.load_pipeline(configure("anima")).save_pretrained(str(tmp_path / "saved"))
    index = json.loads((tmp_path / "saved/modular_model_index.json").read_text())
    assert {entry[0] for entry in index.values() if isinstance(entry, list)} == {"diffusers", "transformers"}
    assert type(stock_pipeline(tmp_path / "saved").transformer) is diffusers.CosmosTransformer3DModel


def test_klein_edits_an_image_that_its_stock_pipeline_finds_too_small(configure):
    pipeline = nbkit.load_pipeline(config := configure("klein"))
    arguments = {"prompt": PROMPT, "image": picture(0, (32, 16)), "num_inference_steps": 1, "guidance_scale": 1.0}
    with pytest.raises(ValueError, match="too small"):
        pipeline(**arguments)
    assert open_model(config).generate(pipeline, lambda *_: None, **arguments).size == (32, 16)


@torch.no_grad()
def unscaled_latents(vae, image):
    is_for_video = isinstance(vae, diffusers.AutoencoderKLQwenImage)
    return vae.encode(pixels_of(image)[:, :, None] if is_for_video else pixels_of(image)).latent_dist.mean


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES[:4])
@pytest.mark.longest
def test_trained_on_one_picture_the_stock_sampler_generates_it(configure, model_copy, tmp_path, family):
    """A random VAE cannot give a picture back, so the latents that reach its decoder are compared."""
    image, other, model = picture(0, (16, 16)), picture(1, (16, 16)), model_copy(family)
    vae = stock_pipeline(model).vae
    both = torch.cat([unscaled_latents(vae, each) for each in (image, other)]).transpose(0, 1).flatten(1)
    without_spread(model, gain=1 / both.std(dim=1).mean(), centre=both.mean(dim=1))
    settings = {"adapter": "none", "resolution": 16, "steps": 800, "batch_size": 8, "learning_rate": 4e-3}
    settings |= {"lr_schedule": "cosine", "sample_steps": 10, "timestep_weighting": "uniform"}
    settings |= {"sample_guidance": 0 if family in ("z-image", "krea") else 1}
    # Its tiny model knows only relative positions, and is slower to tell the patches apart.
    settings |= {"steps": 3000} if family == "anima" else {}
    # Its prompts keep all 512 tokens, so each image costs five times as much.
    settings |= {"batch_size": 2} if family == "klein" else {}
    trainer = finished(configure(model=model, data=folder_with(image, tmp_path / "one"), **settings))
    (sample,), pipeline = trainer.validate(), with_export(trainer)
    mark, wrong = (unscaled_latents(pipeline.vae, each) for each in (image, other))
    # Ten steps can mend the error of a reversed timestep. One step cannot.
    for steps, most in ((1, 1), (10, 0.2)):
        with patch.object(pipeline.vae, "decode", side_effect=pipeline.vae.decode) as decode:
            regenerate(pipeline, replace(sample, sample_steps=steps))
        assert (decode.call_args.args[0] - mark).norm() < most * (wrong - mark).norm()
