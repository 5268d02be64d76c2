"""What the denoiser is given and what it is scored against, derived here from the papers and the stock pipelines.

The VAE's spread is set to nothing, so the clean latents are known, and the noise can be solved for.
"""

import math
from dataclasses import replace
from statistics import NormalDist

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import nbkit
from nbkit.families.flux.model import Flux
from tests.support.checks import DENOISERS, calls_to, edit_json, same_bits, stock_pipeline, straight_and_resumed

PROMPT = "a photo of sks toy"


@pytest.fixture
def one_photo(tmp_path, photos):
    """Twice as wide as high, and already the size of its bucket."""
    folder = tmp_path / "one"
    folder.mkdir()
    Image.open(photos / "1.png").resize((96, 48)).save(folder / "photo.png")
    return folder


def middle_square(one_photo):
    middle = np.asarray(Image.open(one_photo / "photo.png"))[:, 24:72]
    return torch.tensor(middle).permute(2, 0, 1)[None] / 127.5 - 1


@pytest.fixture
def observe(configure, model_copy, one_photo):
    def observe(family, steps=3, scheduler=None, vae=None, **settings):
        folder = model_copy(family)
        edit_json(folder / "scheduler/scheduler_config.json", **scheduler or {})
        edit_json(folder / "vae/config.json", **vae or {})
        autoencoder = diffusers.AutoencoderKL.from_pretrained(folder / "vae").requires_grad_(False)
        last = autoencoder.quant_conv or autoencoder.encoder.conv_out
        last.weight.data, last.bias.data = last.weight.clone(), last.bias.clone()
        last.weight[4:], last.bias[4:] = 0, -30
        autoencoder.save_pretrained(folder / "certain")
        (folder / "certain/diffusion_pytorch_model.safetensors").replace(
            folder / "vae/diffusion_pytorch_model.safetensors"
        )

        settings = {"crop": "center", "resolution": 48, "steps": steps, "preservation": 0} | settings
        trainer = nbkit.Trainer(configure(model=folder, data=one_photo, **settings))
        with calls_to(*DENOISERS) as calls:
            records = [trainer.step() for _ in range(steps)]
        return stock_pipeline(folder), autoencoder.encode(middle_square(one_photo)).latent_dist.mean, calls, records

    return observe


def signal_power(timestep):
    betas = np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2
    return float(np.prod(1 - betas[: timestep + 1]))


def solve_for_noise(call, latents):
    power = signal_power(call.timestep.item())
    return (call.sample - math.sqrt(power) * latents) / math.sqrt(1 - power), power


def looks_standard_normal(noise):
    return abs(noise.mean()) < 0.2 and abs(noise.std() - 1) < 0.15


@pytest.mark.parametrize(
    ("family", "scale", "gamma"),
    [("sd1", 0.18215, None), ("sd2", 0.18215, None), ("sd2", 0.18215, 0.5), ("sdxl", 0.13025, 0.5)],
)
def test_denoising_loss(observe, family, scale, gamma):
    _, encoded, calls, records = observe(family, steps=6, min_snr_gamma=gamma)
    latents, snrs = encoded * scale, []
    for call, record in zip(calls, records, strict=True):
        noise, power = solve_for_noise(call, latents)
        snrs.append(snr := power / (1 - power))
        velocity = family == "sd2"
        target = math.sqrt(power) * noise - math.sqrt(1 - power) * latents if velocity else noise
        weight = min(snr, gamma) / (snr + 1 if velocity else snr) if gamma else 1
        assert looks_standard_normal(noise)
        assert record.loss == pytest.approx(weight * (call.output.sample - target).square().mean().item(), rel=2e-5)
    assert min(snrs) < 0.5 < max(snrs)


def test_latents_are_normalised_by_the_vae_statistics(observe):
    statistics = {"latents_mean": [1.0, -2.0, 0.5, 0.0], "latents_std": [0.5, 2.0, 1.0, 4.0]}
    _, encoded, (call,), (record,) = observe("sdxl", steps=1, vae=statistics)
    mean, std = (torch.tensor(values).view(4, 1, 1) for values in statistics.values())
    noise, _ = solve_for_noise(call, (encoded - mean) / std * 0.13025)
    assert record.loss == pytest.approx((call.output.sample - noise).square().mean().item(), rel=2e-5)


def test_noise_offset_shifts_whole_channels(observe):
    _, encoded, calls, _ = observe("sd1", steps=10, noise_offset=2.0)
    noise = torch.cat([solve_for_noise(call, encoded * 0.18215)[0] for call in calls])
    shifts = noise.mean(dim=(2, 3), keepdim=True)
    assert 1.4 < shifts.std() < 2.6
    assert looks_standard_normal(noise - shifts)


@pytest.mark.parametrize("family", ["sd1", "sd2"])
def test_sd_conditioning(observe, family):
    stock, _, (call,), _ = observe(family, steps=1)
    torch.testing.assert_close(call.encoder_hidden_states, stock.encode_prompt(PROMPT, "cpu", 1, False)[0])


def test_sdxl_conditioning(observe):
    stock, _, (call,), _ = observe("sdxl", steps=1, resolution=24)
    tokens, _, pooled, _ = stock.encode_prompt(PROMPT)
    torch.testing.assert_close(call.encoder_hidden_states, tokens)
    torch.testing.assert_close(call.added_cond_kwargs["text_embeds"], pooled)
    # 96 x 48 is halved to 48 x 24, and the middle 24 columns start at 12.
    assert call.added_cond_kwargs["time_ids"].tolist() == [[48, 96, 0, 12, 24, 24]]


@pytest.mark.parametrize(
    ("family", "weighting", "weight"),
    [
        ("flux-dev", "logit_normal", lambda sigma: 1),
        ("flux-dev", "sigma_sqrt", lambda sigma: sigma**-2),
        ("flux-schnell", "cosmap", lambda sigma: 2 / (math.pi * (1 - 2 * sigma + 2 * sigma**2))),
    ],
)
def test_flow_matching_loss(observe, family, weighting, weight):
    stock, encoded, calls, records = observe(family, timestep_weighting=weighting)
    latents = stock._pack_latents((encoded - 0.1159) * 0.3611, 1, 4, 12, 12)
    for call, record in zip(calls, records, strict=True):
        sigma = call.timestep.item()
        noise = (call.hidden_states - (1 - sigma) * latents) / sigma
        error = (call.output.sample - (noise - latents)).square().mean().item()
        assert looks_standard_normal(noise)
        assert record.loss == pytest.approx(weight(sigma) * error, rel=2e-5)


@pytest.mark.parametrize(("family", "guidance"), [("flux-dev", [2.5]), ("flux-schnell", None)])
def test_flux_conditioning(observe, family, guidance):
    stock, _, (call,), _ = observe(family, steps=1, train_guidance=2.5, crop="bucket", resolution=72)
    tokens, pooled, text_positions = stock.encode_prompt(PROMPT, None)
    torch.testing.assert_close(call.encoder_hidden_states, tokens, atol=1e-4, rtol=0)
    torch.testing.assert_close(call.pooled_projections, pooled)
    torch.testing.assert_close(call.txt_ids.float(), text_positions)
    # The bucket is 104 x 48, and a patch covers 8 pixels.
    torch.testing.assert_close(call.img_ids.float(), stock._prepare_latent_image_ids(1, 6, 13, "cpu", torch.float32))
    assert (call.guidance if guidance is None else call.guidance.tolist()) == guidance


def logit_normal_quantile(share):
    return 1 / (1 + math.exp(-NormalDist(-0.5, 0.7).inv_cdf(1 - share)))


@pytest.mark.parametrize(
    ("family", "settings", "quantile"),
    [
        ("sd1", {}, lambda share: 1000 * share),
        ("flux-dev", {"timestep_weighting": "uniform"}, lambda share: share),
        ("flux-dev", {"logit_mean": -0.5, "logit_std": 0.7}, lambda share: 1 - logit_normal_quantile(share)),
        ("flux-dev", {"timestep_weighting": "mode"}, lambda u: u + 1.29 * (math.cos(math.pi * u / 2) ** 2 - 1 + u)),
    ],
)
@pytest.mark.slow
def test_distribution_of_timesteps(configure, monkeypatch, family, settings, quantile):
    # 400 captions of 512 tokens would take seconds.
    clip, t5 = Flux.text_encoders
    monkeypatch.setattr(Flux, "text_encoders", (clip, replace(t5, positions=16)))
    trainer = nbkit.Trainer(configure(family, crop="center", resolution=16, batch_size=50, accumulation=8, **settings))
    with calls_to(*DENOISERS) as calls:
        trainer.step()
    timesteps = torch.cat([call.timestep for call in calls]).float()
    for share in (0.1, 0.25, 0.5, 0.75, 0.9):
        assert (timesteps < quantile(share)).float().mean() == pytest.approx(share, abs=0.06)


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("sd1", {}, {100, 101, 102}),
        # The range holds before the shift.
        (
            "z-image",
            {"timestep_weighting": "uniform", "timestep_shift": 3},
            {round(1 - 3 * share / (1 + 2 * share), 4) for share in (0.101, 0.102, 0.103)},
        ),
    ],
)
def test_only_the_timesteps_of_a_range_are_trained(configure, family, settings, expected):
    config = configure(family, timestep_range=(0.1, 0.103), resolution=16, crop="center", batch_size=12, **settings)
    trainer = nbkit.Trainer(config)
    with calls_to(*DENOISERS) as calls:
        trainer.step(), trainer.step()
    timesteps = torch.cat([call.timestep if family == "sd1" else call.t for call in calls])
    assert {round(each, 4) for each in timesteps.tolist()} == expected


def test_a_range_resumes_exactly_and_another_starts_a_new_validation_curve(configure):
    config = configure(timestep_range=(0.2, 0.6), resolution=16, steps=2, sample_steps=1, held_out=1)
    straight, resumed = straight_and_resumed(config, stop_at=1)
    assert same_bits(straight.weights(), resumed.weights())
    (before,), (after,) = resumed.validate(), nbkit.Trainer(config.replace(timestep_range=(0.6, 1))).validate()
    assert before.validation_loss != after.validation_loss and before.validation_set != after.validation_set


@pytest.mark.parametrize("settings", [{"lcm": True}, {"slider": ("a small toy", "a large toy")}])
def test_an_objective_with_timesteps_of_its_own_refuses_a_range(configure, settings):
    with pytest.raises(nbkit.Error, match="picks its own timesteps"):
        nbkit.Trainer(configure(timestep_range=(0, 0.5), **settings))


def test_latents_are_sampled_afresh_from_the_posterior(configure, model, one_photo):
    trainer = nbkit.Trainer(configure(data=one_photo, crop="center", resolution=48, steps=20, preservation=0))
    with calls_to(*DENOISERS) as calls:
        records = [trainer.step() for _ in range(20)]
    posterior = stock_pipeline(model("sd1")).vae.encode(middle_square(one_photo)).latent_dist
    call, record = min(zip(calls, records, strict=True), key=lambda pair: pair[0].timestep)
    # Solving with the mean leaves the latent's own spread in the noise, by a known amount.
    noise, power = solve_for_noise(call, posterior.mean * 0.18215)
    leftover = power / (1 - power) * (posterior.std * 0.18215).square().mean().item()
    excess = (call.output.sample - noise).square().mean().item() - record.loss
    assert excess == pytest.approx(leftover, rel=0.35)


def test_a_setting_of_another_family_is_reported(configure, capsys):
    nbkit.Trainer(configure("flux-dev", min_snr_gamma=5, train_guidance=2))
    assert "no effect with FLUX.1 and the other settings: min_snr_gamma." in capsys.readouterr().out
