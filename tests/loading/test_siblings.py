"""Whether a single file is distilled."""

import hashlib
import shutil

import pytest
from safetensors.torch import save, save_file

import nbkit
from nbkit.families import anima, z_image
from tests.support.checks import forget
from tests.support.recipes import BRIEF

PAGE = "https://civitai.com/models/1"


@pytest.fixture
def siblings(hub, model):
    hub.folders |= {z_image.BASE: model("z-image"), z_image.TURBO: model("z-image-turbo")}


@pytest.mark.parametrize(
    ("name", "metadata", "said"),
    [
        ("z_image_turbo_fp8_e4m3fn", None, "as distilled, by its published name"),
        ("turbo", {"nbkit": '{"settings": {"is_distilled": false}}'}, "as not distilled, by its metadata"),
        ("mine", {"modelspec.title": "Z-Image Turbo", "nbkit": "["}, "as distilled, by its metadata"),
    ],
)
def test_a_file_that_tells_is_believed(siblings, original, tmp_path, capsys, name, metadata, said):
    save_file(original("z-image"), path := tmp_path / f"{name}.safetensors", metadata)
    assert nbkit.load_pipeline(path).scheduler.config.shift == (6 if "not" in said else 3)
    assert said in capsys.readouterr().out


def test_a_page_tells_and_a_published_hash_outranks_it(siblings, sites, original, monkeypatch):
    sites.publish(10, content := save(original("z-image")), base="ZImageTurbo")
    assert nbkit.load_pipeline(PAGE).scheduler.config.shift == 3
    monkeypatch.setitem(z_image.FACTS.siblings.hashes, hashlib.sha256(content).hexdigest(), False)
    assert nbkit.load_pipeline(PAGE).scheduler.config.shift == 6


def test_nbkit_asks_once_and_an_earlier_run_resumes_by_its_name(siblings, configure, original, tmp_path, capsys):
    save_file(original("z-image"), path := tmp_path / "z_image_turbo_mix.safetensors", {"modelspec.title": "Z-Image"})
    with pytest.raises(nbkit.Error, match=r"Is z_image_turbo_mix\.safetensors distilled\?.*distilled=True"):
        nbkit.Trainer(config := configure(model=path, steps=1, **BRIEF))
    nbkit.Trainer(config.replace(distilled=False)).run()
    nbkit.Trainer(config)
    assert "as not distilled, as when this run began" in capsys.readouterr().out
    forget(config, "is_distilled")
    nbkit.Trainer(config)
    assert "this model is distilled" in capsys.readouterr().out


def test_anima_turbo_samples_in_a_few_unguided_steps(hub, model, configure, original, tmp_path):
    hub.folders[anima.BASE] = model("anima")
    save_file(original("anima"), path := tmp_path / "anima-turbo-v1.0.safetensors")
    (sample,) = nbkit.Trainer(configure(model=path, sample_prompts=(), **BRIEF | {"sample_steps": None})).draw("a toy")
    assert (sample.sample_steps, sample.sample_guidance, sample.negative_prompt) == (10, 1, None)
    # Its pipeline is the base model's, so there is nothing to ask.
    nbkit.load_pipeline(shutil.copy(path, tmp_path / "mine.safetensors"))
