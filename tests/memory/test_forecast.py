"""The choice of a plan, for models of a real size that have only their configs."""

import re
import shutil
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

import nbkit
from nbkit.__main__ import main
from nbkit.memory.forecast import forecast_for
from nbkit.memory.trace import AllocationTracker
from nbkit.numerics import precision
from nbkit.runtime import GIB, NAMED, Machine
from tests.support.checks import edit_json, forecast_of_a_step


@pytest.fixture(scope="module")
def flux_of(model, tmp_path_factory):
    """FLUX.1's transformer at its published width, with so many double blocks (it has 19), beside small encoders."""

    def build(blocks):
        folder = shutil.copytree(model("flux-dev"), tmp_path_factory.mktemp("large") / "flux")
        width = {"num_attention_heads": 24, "attention_head_dim": 128, "axes_dims_rope": [16, 56, 56]}
        edit_json(folder / "transformer/config.json", num_layers=blocks, num_single_layers=2 * blocks, **width)
        edit_json(folder / "vae/config.json", block_out_channels=[8] * 4, norm_num_groups=4)
        edit_json(folder / "vae/config.json", down_block_types=["DownEncoderBlock2D"] * 4)
        edit_json(folder / "vae/config.json", up_block_types=["UpDecoderBlock2D"] * 4)
        return folder

    return cache(build)


@pytest.fixture
def flux(flux_of, monkeypatch):
    """A tenth of its depth traces ten times as fast. SMALL and LARGE are a T4 and an A100, shrunk to match."""
    monkeypatch.setitem(NAMED, "SMALL", replace(NAMED["T4"], memory=2.7 * GIB))
    monkeypatch.setitem(NAMED, "LARGE", replace(NAMED["A100"], memory=4.6 * GIB))
    return flux_of(2)


def forecast(model, machine, kept=None, **settings):
    run = SimpleNamespace(step=1, base_weights=kept, config=SimpleNamespace(model=None))
    with patch("nbkit.memory.forecast.run_in", lambda _: kept and run):
        return forecast_for(nbkit.Config(model=model, data="none", output="none", **settings), machine)


def checkpointed(forecast):
    return int((re.search(r"(\d+) of 6 blocks use activation checkpointing", str(forecast)) or [0, 0])[1])


def test_it_splits_before_it_checkpoints_only_as_needed_and_gives_up_accuracy_last(flux):
    roomy, split = (forecast(flux, "LARGE", batch_size=size) for size in (1, 32))
    tight = forecast(flux, "LARGE", resolution=896)
    assert checkpointed(roomy) == checkpointed(split) == 0 < checkpointed(tight) < 6
    assert NAMED["LARGE"].room - GIB / 2 < tight.train <= NAMED["LARGE"].room
    assert "A batch of 32 is split into micro-batches of" in str(split) and "stored in" not in str(split)
    assert "stored in fp8: full weights would take" in str(forecast(flux, "SMALL"))


@pytest.mark.slow
def test_flux_at_its_published_size_fits_a_t4(flux_of):
    assert "stored in fp8: full weights would take 23." in str(small := forecast(flux_of(19), "T4"))
    assert max(small.encode, small.train, small.sample) < 13 * GIB
    assert "stored in nf4: fp8 weights would take" in str(forecast(flux_of(19), "T4", resolution=1024))


def test_it_overrides_no_setting_and_keeps_a_runs_storage(flux):
    quantized = forecast(flux, "LARGE", base_weights="nf4", gradient_checkpointing=True)
    assert quantized.train < 2 * GIB
    assert "All blocks use activation checkpointing, as gradient_checkpointing says" in str(quantized)
    assert "stored in nf4: as in the steps so far" in str(forecast(flux, "LARGE", kept="nf4"))


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"base_weights": "full"}, 'It would fit with base_weights="fp8"\\.'),
        pytest.param({"kept": "full"}, 'It would fit with base_weights="fp8"\\.', marks=pytest.mark.slow),
        pytest.param(
            {"gradient_checkpointing": False, "resolution": 768},
            r"gradient_checkpointing left out, or with resolution=\d+\.",
            marks=pytest.mark.slow,
        ),
        ({"adapter": "none"}, 'It would fit with adapter="lora"\\.'),
    ],
)
def test_when_nothing_fits_it_says_what_to_change_and_to_what(flux, settings, remedy):
    with pytest.raises(nbkit.Error, match=remedy):
        forecast(flux, "SMALL", **settings)


def test_a_t4_is_forecast_with_its_real_memory_and_one_stated_margin(model):
    assert "GiB, of 14.56 less a margin of 14%" in str(forecast(model("sd1"), "T4"))
    assert NAMED["T4"].room == pytest.approx(14.56 * 0.86 * GIB)


def test_bf16_is_warned_of_where_it_is_emulated(model):
    warned = [name for name in NAMED if "only emulates bf16" in str(forecast(model("sd1"), name, precision="bf16"))]
    assert warned == ["T4", "T4X2"] and {"H100", "G4"} < NAMED.keys()


def test_a_run_that_fails_to_fit_for_emulated_bf16_is_told_so(model, monkeypatch):
    monkeypatch.setattr("nbkit.memory.planner.AMPLE_BYTES", 10**9)
    with pytest.raises(nbkit.Error, match='with precision="auto"'):
        forecast(model("sd1"), "T4", precision="bf16", resolution=2048)


def test_a_run_that_cannot_fit_is_refused_before_its_weights_download(flux, hub, configure, monkeypatch):
    hub.folders["org/large"] = flux
    monkeypatch.setattr(precision, "this_machine", lambda: Machine("Tesla P4", True, 0.5 * GIB, 12 * GIB))
    with pytest.raises(nbkit.Error, match=r"Tesla P4 has 0\.5 GiB.* smaller model"):
        nbkit.Trainer(configure(model="org/large"))
    assert not any(name.endswith(".safetensors") for name in hub.downloaded)


def test_the_command_prints_it_with_the_download_and_fetches_no_weights(model, hub, capsys):
    hub.folders["org/model"] = folder = model("sdxl")
    assert main(["plan", "--model", "org/model", "--machine", "t4", "--resolution", "64"]) == 0
    assert re.search(r"GPU memory: encode .*Host RAM: .*Run folder: .*Download: ", capsys.readouterr().out, re.S)
    weights = sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
    assert forecast("org/model", "T4", likeness=False).download == weights
    assert not any(name.endswith(".safetensors") for name in hub.downloaded)
    assert main(["plan", "--model", "demo", "--machine", "T5"]) == 1 and "T4, T4X2, L4" in capsys.readouterr().err


def test_what_is_still_on_the_hub_counts_as_it_will_here_and_so_does_its_download(model, hub, tmp_path):
    pair = {"lora_A": torch.ones(64, 32), "lora_B": torch.ones(32, 64)}
    tensors = {f"diffusion_model.layers.0.attention.to_v.{name}.weight": matrix for name, matrix in pair.items()}
    save_file(tensors, path := tmp_path / "assistant.safetensors")
    hub.folders["org/assistant"] = tmp_path
    without, here, there = (
        forecast(model("z-image-turbo"), "T4", training_adapter=place, resolution=32, likeness=False)
        for place in ("none", path, "org/assistant/assistant.safetensors")
    )
    assert there.train == here.train == without.train + 2 * 4096 and not hub.downloaded
    assert (there.download, there.host) == (path.stat().st_size, here.host + 2.5e9)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("sd1", {}),
        ("sd1", {"adapter": "none", "ema": True, "accumulation": 2}),
        pytest.param(
            "sdxl", {"adapter": "dora", "batch_size": 2, "gradient_checkpointing": True}, marks=pytest.mark.slow
        ),
        pytest.param("sdxl", {"precision": "bf16", "base_weights": "fp8"}, marks=pytest.mark.slow),
        ("flux-dev", {"base_weights": "nf4"}),
        ("anima", {"prompt": "a toy " * 40, "compile": True, "accumulation": 5}),
    ],
    ids=str,
)
def test_a_steps_peak_is_what_real_tensors_reach(configure, family, settings):
    trainer = nbkit.Trainer(configure(family, resolution=64, crop="center", **settings))
    trainer.step()
    with AllocationTracker() as tracker:
        trainer.step()
    assert forecast_of_a_step(trainer) == pytest.approx(tracker.timeline().max(), rel=0.1)


def test_the_tracker_counts_a_storage_once_and_until_it_is_freed():
    with AllocationTracker() as tracker:
        first = torch.ones(100)
        view, second = first[:10], first + 1
        del first, second
        view + 1
    assert tracker.timeline().tolist()[:3] == [400, 800, 440]
