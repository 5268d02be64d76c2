"""The validation loss, and the images that are held out for it."""

import re
import shutil

import pytest
import torch
from diffusers import DDPMScheduler
from diffusers.image_processor import VaeImageProcessor
from PIL import Image
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.storage.checksummed import read_verified
from nbkit.training.suggestion import validation_losses
from tests.support.checks import DENOISERS, calls_to, edit_json, finished, same_bits, stock_pipeline_with_export
from tests.support.pictures import encoded, halves, write


@pytest.fixture
def quick(configure):
    return lambda *family, **settings: configure(*family, **{"sample_steps": 1, "resolution": 16, **settings})


def pictures(folder, numbers):
    return write(folder, {f"{number}.png": encoded(halves(number)) for number in numbers})


def held_out_by(config, capsys):
    """As the trainer tells the user."""
    capsys.readouterr()
    trainer = nbkit.Trainer(config)
    told = re.search(r"Held out, to see overfitting by: (.*?)\. To", capsys.readouterr().out)
    return trainer, re.findall(r"[\w/]+\.png", told[1]) if told else []


@pytest.mark.parametrize("family", ["sd1", "sdxl", "flux-dev"])
@pytest.mark.slow
def test_the_loss_depends_on_the_weights_alone(quick, family):
    trainer = nbkit.Trainer(config := quick(family, held_out=1, adapter_dropout=0.5, caption_dropout=0.5))
    (before,) = trainer.validate()
    trainer.run(steps=2)
    (after,) = trainer.validate()
    assert 0 < after.validation_loss != before.validation_loss
    torch.manual_seed(1)
    assert nbkit.Trainer(config).validate()[0].validation_loss == after.validation_loss


def test_the_loss_is_that_of_the_export_in_the_stock_pipeline(quick, model_copy, tmp_path):
    """The noise is recovered from what the denoiser was given, with a VAE whose latents have no spread."""
    weights = load_file(path := (model := model_copy("sd1")) / "vae/diffusion_pytorch_model.safetensors")
    weights["quant_conv.bias"][4:] = -100
    save_file({name: tensor.clone() for name, tensor in weights.items()}, path.with_name("new"))
    path.with_name("new").replace(path)
    edit_json(model / "vae/config.json", scaling_factor=5.0)
    (folder := tmp_path / "one").mkdir()
    (image := halves().resize((16, 16))).save(folder / "only.png")
    trainer = finished(quick(model=model, data=folder, ema=True))
    with calls_to(*DENOISERS) as calls:
        (sample,) = trainer.validate()

    pipeline, passes = stock_pipeline_with_export(trainer), calls[:16]
    noisy, timesteps = torch.cat([call.sample for call in passes]), torch.cat([call.timestep for call in passes])
    assert timesteps.tolist() == [int((level + 0.5) / 16 * 1000) for level in range(16)]
    with torch.no_grad():
        latents = pipeline.vae.encode(VaeImageProcessor().preprocess(image)).latent_dist.mean * 5.0
        power = DDPMScheduler.from_config(pipeline.scheduler.config).alphas_cumprod[timesteps].view(-1, 1, 1, 1)
        noise = (noisy - power.sqrt() * latents) / (1 - power).sqrt()
        text, _ = pipeline.encode_prompt("a photo of sks toy", "cpu", 16, False)
        expected = (pipeline.unet(noisy, timesteps, text).sample - noise).square().mean()
    assert noise.std().item() == pytest.approx(1, abs=0.1)
    assert sample.validation_loss == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.slow
def test_measuring_changes_neither_the_training_nor_its_resume(quick, tmp_path):
    settings = {"steps": 4, "held_out": 2, "adapter_dropout": 0.3, "flip": True, "train_text_encoder": True}
    quiet = finished(quick(output=tmp_path / "quiet", **settings))
    nbkit.Trainer(config := quick(sample_every=2, **settings)).run(steps=3)
    measured = finished(config)
    assert list(validation_losses(measured.gallery)) == [0, 2, 4]
    assert same_bits(read_verified(measured.save())[0], read_verified(quiet.save())[0])


def test_distillation_has_no_loss_and_holds_nothing_out(quick, capsys):
    trainer, held = held_out_by(quick(lcm=True, held_out=2), capsys)
    (sample,) = trainer.validate()
    assert (held, sample.validation_loss, sample.held_out) == ([], None, 0)


def test_losses_under_other_settings_are_not_compared(quick):
    finished(config := quick(steps=1, sample_every=1))
    trainers = (nbkit.Trainer(config.replace(unmasked_weight=each)) for each in (None, 0))
    assert len({trainer.validate()[0].validation_set for trainer in trainers}) == 1
    gallery = finished(config.replace(steps=2, min_snr_gamma=1)).gallery
    assert (gallery.steps, list(validation_losses(gallery))) == ([0, 1, 2], [2])


@pytest.mark.parametrize(("images", "setting", "expected"), [(19, None, 0), (20, None, 2), (20, 0, 0)])
def test_a_tenth_is_held_out_from_twenty_images(quick, tmp_path, capsys, images, setting, expected):
    trainer, held = held_out_by(quick(data=pictures(tmp_path / "set", range(images)), held_out=setting), capsys)
    assert len(held) == trainer.validate()[0].held_out == expected


def test_held_out_images_are_never_trained_on_even_after_a_resume(quick, photos, tmp_path, capsys):
    first, held = held_out_by(config := quick(held_out=2), capsys)
    first.run(steps=2)
    resumed, still_held = held_out_by(config, capsys)
    resumed.run()
    assert len(held) == 2 and still_held == held
    rest = shutil.copytree(photos, tmp_path / "rest", ignore=lambda *_: [*held, *(name[0] + ".txt" for name in held)])
    assert same_bits(resumed.weights(), finished(quick(data=rest, output=tmp_path / "without")).weights())


def test_another_seed_holds_out_the_same_images(quick, tmp_path, capsys):
    """A run may carry on with another seed, and has by then trained on every other image."""
    config = quick(data=pictures(tmp_path / "set", range(12)), held_out=3)
    held = held_out_by(config, capsys)[1]
    assert len(held) == 3 and held_out_by(config.replace(seed=1), capsys)[1] == held


def test_an_image_that_is_there_twice_is_not_held_out(quick, tmp_path, capsys):
    folder = pictures(tmp_path / "set", range(6))
    for number in range(5):
        Image.open(folder / f"{number}.png").save(folder / f"copy{number}.png", compress_level=0)
    assert held_out_by(quick(data=folder, held_out=1), capsys)[1] == ["5.png"]
    with pytest.raises(nbkit.Error, match="held_out is 2, and these images allow 1 at most"):
        nbkit.Trainer(quick(data=folder, held_out=2))


@pytest.mark.parametrize("count", [5, 6])
def test_holding_out_everything_is_refused_before_any_write(quick, tmp_path, count):
    with pytest.raises(nbkit.Error, match=f"held_out is {count}, and these images allow 4 at most"):
        nbkit.Trainer(quick(held_out=count))
    assert not (tmp_path / "run").exists()
