"""Nothing outside a mask reaches the loss, wherever the crop and the flip put it."""

import diffusers
import pytest
import torch
from PIL import Image
from torch.nn.functional import max_pool2d

import nbkit
from tests.support.checks import DENOISERS, calls_to
from tests.support.pictures import encoded, write

# Far above any noise, so that a latent's sign still shows in what the denoiser is given.
MARK = 1e5
AUGMENTED = {"crop": "random", "flip": True, "batch_size": 16}


@pytest.fixture
def marked_latents(monkeypatch):
    """The VAE gives MARK where its pixels are all white, -MARK where they are all black, and else nothing."""

    def marking(encode):
        def _encode(vae, pixels):
            moments = torch.zeros_like(encode(vae, pixels))
            scale = pixels.shape[-1] // moments.shape[-1]
            is_white, is_black = (max_pool2d(sign * pixels[:, :1], scale) == -1 for sign in (-1, 1))
            moments[:, : moments.shape[1] // 2] = MARK * (is_white.float() - is_black.float())
            return moments

        return _encode

    for vae in (diffusers.AutoencoderKL, diffusers.AutoencoderKLFlux2):
        monkeypatch.setattr(vae, "_encode", marking(vae._encode))


@pytest.fixture
def subject():
    """White on black, and off centre both ways. It is its own mask."""
    picture = Image.new("L", (96, 64))
    picture.paste(255, (0, 0, 54, 36))
    return picture


def inputs_and_gradients(config):
    """What the denoiser is given in one step, and the gradient of the loss by each number that it returns."""
    trainer = nbkit.Trainer(config)
    with calls_to(*DENOISERS, then=lambda call: call.output[0].retain_grad()) as calls:
        trainer.step()
    (call,) = calls
    return call.sample if hasattr(call, "sample") else call.hidden_states, call.output[0].grad


@pytest.mark.parametrize(("family", "masks"), [("sd1", None), ("sdxl", "alpha"), ("flux-dev", None), ("klein", None)])
def test_nothing_outside_a_mask_reaches_the_loss(configure, tmp_path, marked_latents, subject, family, masks):
    files = {"a.png": encoded(subject), "a-masklabel.png": encoded(subject)}
    if masks == "alpha":
        # Transparency is learned as white, so here the subject is the black part.
        files = {"a.png": encoded(Image.merge("LA", [Image.new("L", subject.size), subject]))}
    given, gradient = inputs_and_gradients(
        configure(family, data=write(tmp_path / "set", files), masks=masks, **AUGMENTED)
    )
    if masks == "alpha":
        given = -given
    inside, outside = given > 100, given < -100
    assert len(inside.flatten(1).unique(dim=0)) > 2, "the batch must hold several crops"
    assert inside.flatten(1).any(dim=1).all() and outside.float().mean() > 0.4
    assert (gradient[outside] == 0).all()
    assert (gradient[inside] != 0).all()


def test_unmasked_weight_scales_the_outside_and_an_image_without_a_mask_counts_whole(
    configure, tmp_path, marked_latents, subject
):
    files = {"a.png": encoded(subject), "a-masklabel.png": encoded(subject), "b.png": encoded(Image.new("L", (64, 64)))}
    config = configure(data=write(tmp_path / "set", files), crop="center", batch_size=2)
    _, whole = inputs_and_gradients(config.replace(masks="none"))
    given, weighted = inputs_and_gradients(config.replace(unmasked_weight=0.25))
    masked = int(given.flatten(1).max(dim=1).values.argmax())
    shares = weighted / whole
    assert shares[masked][given[masked] < -100].unique().tolist() == [0.25]
    assert shares[masked][given[masked] > 100].unique().tolist() == shares[1 - masked].unique().tolist() == [1]


def test_a_reference_of_another_shape_is_cropped_and_not_stretched(configure, tmp_path, marked_latents, subject):
    square = subject.crop((16, 0, 80, 64))
    data = write(tmp_path / "set", {"a_end.png": encoded(square), "a_start.png": encoded(subject)})
    given, _ = inputs_and_gradients(configure("klein", data=data, flip=True, batch_size=4, resolution=64))
    image, reference = given.chunk(2, dim=1)
    assert (image > 100).any() and torch.equal(image > 100, reference > 100)


def test_a_reference_gets_the_crop_and_the_flip_of_its_image(configure, tmp_path, marked_latents, subject):
    before = write(tmp_path / "before", {"a.png": encoded(subject.point(lambda value: 255 - value))})
    data = write(tmp_path / "after", {"a.png": encoded(subject)})
    given, _ = inputs_and_gradients(configure("klein", data=data, references=before, **AUGMENTED))
    image, reference = given.chunk(2, dim=1)
    assert len((image > 100).flatten(1).unique(dim=0)) > 2, "the batch must hold several crops"
    assert torch.equal(image > 100, reference < -100) and torch.equal(image < -100, reference > 100)
