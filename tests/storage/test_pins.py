"""A run keeps the Hub commits that it started on, in a new runtime and with nothing typed."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.storage.checksummed import read_verified, write_verified
from tests.support.checks import checkpoints_in, finished, same_bits, snapshot
from tests.support.hub import Fault

WEIGHTS = "diffusion_pytorch_model.safetensors"


def new_runtime():
    shutil.rmtree(constants.HF_HUB_CACHE)
    shutil.rmtree(Path(constants.HF_HOME, "datasets"), ignore_errors=True)


@pytest.fixture
def started(configure, hub, model):
    """A run on org/model at step 1 of 2, whose branch has since moved."""
    hub.folders["org/model"] = model("sd1")
    nbkit.Trainer(config := configure(model="org/model", steps=2)).run(steps=1)
    hub.push("org/model", model("sd1", seed=1))
    new_runtime()
    return config


@pytest.mark.slow
def test_a_resume_and_a_branch_learn_what_the_first_runtime_would_have(configure, hub, model, photos, tmp_path):
    def publish(seed):
        (folder := tmp_path / f"commit-{seed}").mkdir()
        down, up = torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(seed))
        layer = "diffusion_model.layers.0.attention.to_v"
        save_file({f"{layer}.lora_A.weight": down.clone(), f"{layer}.lora_B.weight": up / 99}, folder / "a.safetensors")
        (rows := tmp_path / f"rows-{seed}").mkdir()
        Image.open(photos / f"{seed}.png").save(rows / "a.png")
        base = model("z-image-turbo", seed)
        return {"org/model": base, "org/vae": base / "vae", "org/assistant": folder, "datasets/org/rows": rows}

    hub.folders |= publish(0)
    places = {"vae": "org/vae", "training_adapter": "org/assistant/a.safetensors", "data": "org/rows"}
    first = nbkit.Trainer(config := configure(model="org/model", steps=2, output=tmp_path / "first", **places))
    first.run(steps=1)
    shutil.copytree(config.output, tmp_path / "run", ignore=shutil.ignore_patterns("cache"))
    first.run()
    for name, folder in publish(1).items():
        hub.push(name, folder)
    for changes in ({"output": tmp_path / "branch", "branch_from": tmp_path / "run"}, {"output": tmp_path / "run"}):
        new_runtime()
        assert same_bits(finished(config.replace(**changes)).weights(), first.weights())
    assert nbkit.read_data(config).examples[0].image.size == Image.open(photos / "0.png").size


@pytest.mark.slow
def test_a_review_exports_a_fine_tune_with_the_untrained_parts_that_it_started_on(configure, hub, model):
    hub.folders["org/model"] = model("sd1")
    output = finished(configure(model="org/model", adapter="none", learning_rate=1e-4, steps=1)).config.output
    hub.push("org/model", model("sd1", seed=1))
    new_runtime()
    assert same_bits(
        load_file(nbkit.Review(output).export() / "vae" / WEIGHTS), load_file(model("sd1") / "vae" / WEIGHTS)
    )


@pytest.mark.slow
def test_the_pin_is_the_runs_alone_and_holds_without_the_hub(started, hub, model, monkeypatch):
    def weight(source):
        return nbkit.load_pipeline(source).unet.conv_in.weight

    old, new = (load_file(model("sd1", seed) / "unet" / WEIGHTS)["conv_in.weight"] for seed in (0, 1))
    assert weight("org/model").equal(new) and weight(started).equal(old)
    monkeypatch.setattr("nbkit.network.WAITS", ())
    hub.faults.append(Fault("", math.inf, 503))
    assert weight("org/model").equal(new) and weight(started).equal(old)


def test_a_base_model_whose_commit_has_gone_is_refused_and_the_run_still_exports(started, hub):
    hub.history.clear()
    before = snapshot(run := Path(started.output))
    with pytest.raises(nbkit.Error, match=r"learned on the commit \w{7} of org/model.*start_from"):
        nbkit.Trainer(started)
    assert snapshot(run) == before and nbkit.Review(run).export().is_file()


@pytest.mark.slow
def test_a_run_that_was_stored_without_pins_resumes_and_gets_them(started, hub):
    (path,) = checkpoints_in(Path(started.output))
    tensors, details = read_verified(path)
    write_verified(path, dict(tensors), {name: value for name, value in details.items() if name != "commits"})
    assert read_verified(finished(started).save())[1]["commits"] == {"org/model@main": hub.find("org/model", "main")[1]}
