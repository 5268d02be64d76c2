"""Likeness, with a tiny DINOv2 and with the real one."""

import time
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

import nbkit
from nbkit.data.vision_models import EMBEDDING_MODEL
from nbkit.memory.forecast import forecast_for
from tests.support.checks import calls_to, finished
from tests.support.vision import tiny_dino


@pytest.fixture(params=["tiny", pytest.param("real", marks=pytest.mark.slow)])
def folder(request, published, tmp_path):
    if request.param == "real":
        return Path(published(EMBEDDING_MODEL))
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2
    )
    transformers.Dinov2Model(config).save_pretrained(folder := tmp_path / "dino")
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "BitImageProcessor"}')
    return folder


def test_likeness_is_the_mean_cosine_to_the_images(configure, folder, hub, photos, monkeypatch):
    hub.folders[EMBEDDING_MODEL] = folder
    trainer = nbkit.Trainer(configure(likeness=True, sample_steps=1))
    clock = []
    with monkeypatch.context() as patch, calls_to(transformers.Dinov2Model, then=lambda _: clock.append(1)):
        patch.setattr(time, "monotonic", lambda: len(clock))
        (sample,) = trainer.validate()
    # Galleries are spaced by what the last one took, and the five images are studied only once.
    assert (len(clock), sample.seconds) == (6, 1)

    images = [sample.image, *map(Image.open, photos.glob("*.png"))]
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(images=images, return_tensors="pt")
    with torch.no_grad():
        embeddings = transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state[:, 0]
    expected = torch.cosine_similarity(embeddings[:1], embeddings[1:]).mean().item()
    assert sample.likeness == pytest.approx(expected, abs=1e-4)
    assert trainer.gallery[0].likeness == sample.likeness


def test_a_model_that_cannot_be_had_costs_one_warning(configure, hub, capsys):
    trainer = finished(configure(likeness=True, steps=1, sample_every=1, sample_steps=1))
    assert [(sample.step, sample.likeness) for sample in trainer.gallery] == [(0, None), (1, None)]
    assert capsys.readouterr().out.count(f"WARNING: likeness is not scored, because {EMBEDDING_MODEL} is neither") == 1


def test_stop_during_the_download_does_not_turn_likeness_off(configure, hub, tmp_path, monkeypatch):
    def stop():
        raise KeyboardInterrupt

    hub.folders[EMBEDDING_MODEL] = tiny_dino(tmp_path / "dino")
    trainer = nbkit.Trainer(configure(sample_steps=1, sample_every=6, resolution=16))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("nbkit.training.likeness.Embedder", stop)
        trainer.validate()
    assert trainer.validate()[0].likeness is not None


def test_by_default_it_is_scored_where_the_hub_offers_the_model_and_else_left_out_in_silence(
    configure, hub, tmp_path, capsys
):
    config = configure(sample_steps=1, sample_every=6, resolution=16)
    assert nbkit.Trainer(config).validate()[0].likeness is None and "likeness" not in capsys.readouterr().out
    hub.folders[EMBEDDING_MODEL] = tiny_dino(tmp_path / "dino")
    assert forecast_for(config, "T4").download
    assert nbkit.Trainer(config).validate()[0].likeness is not None
    assert not forecast_for(config, "T4").download
