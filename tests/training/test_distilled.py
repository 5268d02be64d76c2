"""Training under a de-distilling adapter, and sampling with a distilled sibling."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.families import anima, z_image
from nbkit.memory.forecast import forecast_for
from tests.support.checks import (
    difference,
    distance,
    finished,
    gradients,
    regenerate,
    same_bits,
    stock_pipeline,
    stock_pipeline_with_export,
    straight_and_resumed,
)
from tests.support.t4 import simulated_t4

LAYERS = ("layers.0.attention.to_v", "layers.0.feed_forward.w2", "layers.0.adaLN_modulation.0")


@pytest.fixture
def assistant(model, tmp_path):
    """A LoRA as ai-toolkit names one, and the model with it merged."""
    merged = shutil.copytree(model("z-image-turbo"), tmp_path / "merged")
    weights, lora = load_file(file := merged / "transformer/diffusion_pytorch_model.safetensors"), {}
    generator = torch.Generator().manual_seed(0)
    for layer in LAYERS:
        outputs, inputs = weights[f"{layer}.weight"].shape
        down, up = (0.3 * torch.randn(shape, generator=generator) for shape in ((3, inputs), (outputs, 3)))
        lora |= {f"diffusion_model.{layer}.lora_A.weight": down, f"diffusion_model.{layer}.lora_B.weight": up}
        weights[f"{layer}.weight"] = weights[f"{layer}.weight"] + up @ down
    save_file({name: tensor.clone() for name, tensor in weights.items()}, file, {"format": "pt"})
    (tmp_path / "published").mkdir()
    save_file(lora, path := tmp_path / "published/assistant.safetensors")
    return path, merged


def test_it_trains_as_if_merged_and_samples_as_if_absent(configure, assistant, tmp_path, capsys):
    path, merged = assistant
    trainer = nbkit.Trainer(configure("z-image-turbo", training_adapter=path, gradient_checkpointing=True))
    assert "left out of the samples" in (said := capsys.readouterr().out) and "is distilled" not in said
    trainer.validate()
    found = gradients(trainer)
    assert distance(found, gradients(nbkit.Trainer(configure(model=merged, output=tmp_path / "a")))) < 1e-4
    assert distance(found, gradients(nbkit.Trainer(configure("z-image-turbo", output=tmp_path / "b")))) > 0.1
    assert "this model is distilled" in capsys.readouterr().out
    (sample,) = trainer.validate()
    assert difference(regenerate(stock_pipeline_with_export(trainer), sample), sample.image).max() <= 1


@pytest.mark.slow
def test_turbo_gets_the_usual_one_from_the_hub_also_on_a_t4(configure, assistant, hub, tmp_path, monkeypatch):
    for name, size in {"dim": 32, "n_layers": 1}.items():
        monkeypatch.setitem(z_image.FACTS.training_adapter_fits, name, size)
    repository, _, name = z_image.FACTS.training_adapter.rpartition("/")
    hub.folders[repository] = assistant[0].rename(assistant[0].with_name(name)).parent
    exact = gradients(nbkit.Trainer(configure(model=assistant[1], output=tmp_path / "a", training_adapter="none")))
    with simulated_t4():
        found = gradients(nbkit.Trainer(configure("z-image-turbo", output=tmp_path / "b")))
        assert distance([each.cpu() for each in found.values()], exact) < 0.01
        straight, resumed = straight_and_resumed(configure("z-image-turbo", steps=2, adapter="dora"), stop_at=1)
        assert same_bits(straight.weights(), resumed.weights())


def test_a_wrong_training_adapter_is_refused(configure, assistant, tmp_path):
    with pytest.raises(nbkit.Error, match=r"training_adapter cannot be opened\. There is no file"):
        nbkit.Trainer(configure("z-image-turbo", training_adapter=tmp_path / "none.safetensors"))
    with pytest.raises(nbkit.Error, match="not a whole LoRA for this model"):
        nbkit.Trainer(configure("anima", training_adapter=assistant[0]))


def test_none_turns_it_off_in_any_case_and_a_repository_needs_its_files_name(configure):
    assert nbkit.Trainer(configure(training_adapter="None"))._model.training_adapter is None
    with pytest.raises(nbkit.Error, match=r"owner/name/file\.safetensors"):
        nbkit.Trainer(configure(training_adapter="someone/adapter"))


@pytest.mark.slow
def test_the_distilled_sibling_samples_the_gallery_and_changes_no_step(configure, model, uninterrupted):
    settings = {"steps": 2, "adapter": "dora", "sample_steps": None, "learning_rate": 0.5}
    sibling = model("klein-distilled", seed=0)
    trainer = finished(configure("klein", sample_model=sibling, sample_every=1, **settings))
    assert same_bits(trainer.weights(), uninterrupted("klein", **settings).weights())
    sample, pipeline = trainer.gallery[-1], stock_pipeline(sibling)
    assert (sample.step, sample.sample_steps, sample.sample_guidance) == (2, 4, 1) and sample.validation_loss
    assert difference(regenerate(pipeline, sample), sample.image).mean() > 1
    pipeline.load_lora_weights(trainer.export())
    assert difference(regenerate(pipeline, sample), sample.image).max() <= 1


@pytest.mark.slow
def test_it_is_the_siblings_weights_that_sample(configure, model, tmp_path):
    sibling = shutil.copytree(model("krea-turbo"), tmp_path / "sibling")
    shutil.copytree(model("krea-turbo", seed=1) / "transformer", sibling / "transformer", dirs_exist_ok=True)
    with simulated_t4():
        trainer = finished(configure("krea", sample_model=sibling, steps=1))
        (sample,), export = trainer.draw("a toy"), trainer.export()
    misses = [
        difference(regenerate(nbkit.load_pipeline(each, export), sample), sample.image).mean()
        for each in (sibling, model("krea-turbo"))
    ]
    assert misses[0] < 0.3 < 1 < misses[1]


@pytest.mark.parametrize(
    ("family", "sibling", "message"), [("klein", "krea", "has other layers"), ("sdxl", "sdxl", "not for SDXL")]
)
def test_a_sample_model_that_cannot_take_the_adapter_is_refused(configure, model, family, sibling, message):
    with pytest.raises(nbkit.Error, match=message):
        nbkit.Trainer(configure(family, sample_model=model(sibling)))


def test_a_licence_is_named_before_any_weights_download(configure, model, hub, capsys, monkeypatch):
    hub.folders[anima.BASE] = model("anima")
    config = configure(model=anima.BASE)
    assert "forbids commercial use" in str(forecast_for(config))

    def leave(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("nbkit.loading.source.ModelFolder.fetch_weights", leave)
    for start in (nbkit.Trainer, nbkit.load_pipeline):
        capsys.readouterr()
        with pytest.raises(KeyboardInterrupt):
            start(config)
        assert "forbids commercial use" in capsys.readouterr().out
