"""Full fine-tunes, and the average of the weights."""

import pytest
import torch
from diffusers.training_utils import EMAModel
from safetensors.torch import load_file

import nbkit
from tests.support.checks import DENOISERS, calls_to, distance, finished, same_bits, snapshot


def unet_in(folder):
    tensors = load_file(folder / "unet/diffusion_pytorch_model.safetensors")
    return {f"unet.{name}": tensor for name, tensor in tensors.items()}


def test_every_weight_starts_as_published_and_learns_and_the_models_files_stay(configure, model):
    files, published = snapshot(model("sd1")), unet_in(model("sd1"))
    trainer = nbkit.Trainer(configure(adapter="none", precision="fp16"))
    assert same_bits(trainer.weights(), published)
    trainer.run()
    assert not any(torch.equal(tensor, published[name]) for name, tensor in trainer.weights().items())
    assert same_bits(unet_in(trainer.export()), trainer.weights())
    assert snapshot(model("sd1")) == files


@pytest.mark.parametrize("decay", [0.9999, 0.25])
def test_the_export_is_the_average_that_diffusers_would_keep(configure, decay):
    trainer = nbkit.Trainer(configure(adapter="none", ema=True, ema_decay=decay))
    expected = EMAModel(trainer.weights().values(), decay=decay)
    while not trainer.finished:
        trainer.step()
        expected.step(map(torch.nn.Parameter, trainer.weights().values()))
    exported = unet_in(trainer.export())
    average = [exported[name] for name in trainer.weights()]
    assert distance(average, expected.shadow_params) < 1e-6
    assert distance(average, trainer.weights()) > 1e-3


def test_a_gallery_that_fails_gives_the_weights_back(configure):
    trainer = finished(configure(ema=True))
    before = trainer.weights()
    with calls_to(*DENOISERS, then=lambda _: 1 / 0), pytest.raises(ArithmeticError):
        trainer.validate()
    assert same_bits(trainer.weights(), before)
