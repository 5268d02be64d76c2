import hashlib
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save

import nbkit
from nbkit import events
from tests.support.checks import files_that_hold, finished, same_bits
from tests.support.forms import zipped
from tests.support.sites import KEY

PAGE, PLAIN = "https://civitai.com/models/1/a-name", "https://files.example/model.safetensors"
SHARED = "https://drive.google.com/file/d/1AbC-d/view?usp=sharing"


@pytest.fixture
def checkpoint(original):
    return save(original("sd1"))


@pytest.fixture
def linked(configure, model):
    return lambda link, **changes: configure(model=link, components_from=model("sd1"), **{"steps": 2} | changes)


def changed(original):
    return save({key: tensor + 0.01 for key, tensor in original("sd1").items()})


def downloads(tmp_path):
    return [path for path in tmp_path.glob("machine/nbkit/links/*/*") if path.stat().st_size > 64]


def test_a_civitai_page_trains_and_stays_on_its_version_when_the_page_moves_on(
    sites, checkpoint, original, linked, from_file, tmp_path, capsys
):
    sites.publish(10, checkpoint)
    seen = []
    with events.redirected(seen.append):
        nbkit.Trainer(config := linked(f"{PAGE}?token={KEY}")).run(steps=1)
    assert any("Downloading model (SD 1.5)" in getattr(event, "task", "") for event in seen)
    sites.publish(11, changed(original))
    shutil.rmtree(tmp_path / "machine")
    trainer = finished(config)
    assert same_bits(trainer.weights(), finished(from_file("sd1", steps=2, output=tmp_path / "local")).weights())
    trainer.export("kohya")
    assert sites.saw_token == {"civitai.com"}
    assert not any(files_that_hold(secret, tmp_path) or secret in capsys.readouterr().out for secret in (KEY, "s3cr3t"))

    # What this machine has of a pinned run needs no network.
    sites.requests.clear()
    nbkit.Trainer(config.replace(steps=3))
    assert not sites.requests
    new = nbkit.Trainer(config.replace(output=tmp_path / "new"))
    old = nbkit.Trainer(linked(f"{PAGE}?modelVersionId=10", output=tmp_path / "old"))
    assert old._model.family.identity == trainer._model.family.identity != new._model.family.identity


def test_a_plain_link_that_changes_cannot_change_a_run(sites, checkpoint, original, linked, tmp_path):
    sites.files[PLAIN.removeprefix("https://")] = checkpoint
    nbkit.Trainer(linked(PLAIN)).run(steps=1)
    sites.files[PLAIN.removeprefix("https://")] = changed(original)
    shutil.rmtree(tmp_path / "machine")
    with pytest.raises(nbkit.Error, match="no longer gives the file that this run started on"):
        nbkit.Trainer(linked(PLAIN))


def test_drive_gives_the_model_the_vae_and_the_photos_and_its_link_stays_out_of_exports(
    sites, checkpoint, original, linked, photos, tmp_path
):
    vae = save({key: tensor for key, tensor in original("sd1").items() if key.startswith("first_stage_model.")})
    archive = zipped({path.name: path.read_bytes() for path in photos.iterdir()})
    sites.on_drive = {"1AbC-d": ("../mine.safetensors", checkpoint), "vae": ("v", vae), "zip": ("toy.zip", archive)}
    links = {
        "vae": "https://drive.google.com/open?id=vae",
        "data": "https://drive.google.com/uc?id=zip&export=download",
    }
    trainer = finished(linked(SHARED, **links, sample_every=2))
    assert len(nbkit.read_data(trainer.config).examples) == 5
    assert sorted(path.name for path in downloads(tmp_path)) == ["mine.safetensors", "toy.zip", "v"]
    trainer.export(), trainer.export("kohya")
    assert not any(files_that_hold("1AbC-d", tmp_path / "run" / shared) for shared in ("exports", "samples"))


def test_a_lora_comes_from_a_link(sites, saved_run, configure, model, checkpoint, tmp_path):
    saved_run()
    sites.publish(10, (path := nbkit.Trainer(configure()).export("kohya")).read_bytes(), "LORA")
    link = "https://civitai.com/api/download/models/10?type=Model&format=SafeTensor"
    starts = [nbkit.Trainer(configure(start_from=each, output=tmp_path / "new")).weights() for each in (link, path)]
    assert same_bits(*starts)
    assert same_bits(*(nbkit.load_pipeline(model("sd1"), each).unet.state_dict() for each in (link, path)))
    sites.files[PLAIN.removeprefix("https://")] = checkpoint
    with pytest.raises(nbkit.Error, match="is no LoRA, and was not downloaded"):
        nbkit.load_pipeline(model("sd1"), PLAIN)


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_download_resumes_within_a_run_and_after_it(sites, photos, configure, monkeypatch, ignores_ranges):
    archive = zipped({path.name: path.read_bytes() for path in photos.iterdir()})
    sites.files["files.example/toy.zip"], sites.ignores_ranges = archive, ignores_ranges
    config = configure(data=f"https://files.example/toy.zip#sha256={hashlib.sha256(archive).hexdigest()}")
    sites.faults = [None, "cut", 503, 429]
    with pytest.raises(nbkit.Error, match="the download resumes"):
        nbkit.read_data(config)
    sites.faults, sites.starts = [None, "cut"], []
    assert len(nbkit.read_data(config).examples) == 5
    assert sites.starts == [0, 0, 0] if ignores_ranges else 0 < sites.starts[1] < sites.starts[2]


def test_a_download_without_its_published_hash_is_deleted(sites, checkpoint, linked, tmp_path):
    sites.publish(10, checkpoint, sha256="a" * 64)
    with pytest.raises(nbkit.Error, match="lacks its published SHA-256"):
        nbkit.Trainer(linked(PAGE))
    assert not downloads(tmp_path)


@pytest.mark.parametrize(
    ("link", "published", "key", "message"),
    [
        (PAGE, {"kind": "LORA"}, KEY, "offers a LORA, not a base model.*start_from"),
        (PAGE, {"name": "model.ckpt"}, KEY, "is a pickle"),
        (PAGE, {"content": pickle.dumps([0] * 99)}, KEY, "is a pickle"),
        (PAGE, {"content": save({"video.weight": torch.zeros(10**5)})}, KEY, "is not a checkpoint of"),
        (PAGE, {}, "", "wants a login.*CIVITAI_API_KEY"),
        (PAGE, {}, "expired…", "refuses your CIVITAI_API_KEY"),
        (PAGE, {}, "expired", "refuses your CIVITAI_API_KEY"),
        (f"{PAGE}?modelVersionId=99", {}, KEY, "There is no file at"),
        ("https://civitai.com/images/5", {}, KEY, "no model's page"),
        (SHARED, {}, KEY, "Anyone with the link"),
        ("https://drive.google.com/drive/folders/abc", {}, KEY, "no file's link"),
        ("https://files.example/login", {}, KEY, "leads to a web page"),
        (f"{PAGE}#sha256={'a' * 64}", {}, KEY, "publishes another SHA-256"),
        (f"{PLAIN}#SHA256=abc", {}, KEY, "is no SHA-256"),
        (f"https://[x/m?token={KEY}", {}, KEY, r"https://\[x/m is no https link"),
        ("http://files.example/model.safetensors", {}, KEY, "no https link"),
    ],
)
def test_a_wrong_link_is_refused_before_its_download(
    sites, checkpoint, linked, monkeypatch, tmp_path, link, published, key, message
):
    sites.publish(10, **{"content": checkpoint} | published)
    monkeypatch.setenv("CIVITAI_API_KEY", key)
    with pytest.raises(nbkit.Error, match=message):
        nbkit.Trainer(linked(link))
    assert not downloads(tmp_path) and sites.saw_token <= {"civitai.com"}


def test_the_whole_download_must_fit_before_any_of_it_begins(
    sites, hub, original, linked, model, monkeypatch, tmp_path
):
    denoiser = save({key: tensor for key, tensor in original("sd1").items() if key.startswith("model.")})
    sites.publish(10, denoiser)
    hub.folders["someone/sd"] = model("sd1")
    others = [Path(model("sd1"), name).glob("*.safetensors") for name in ("vae", "text_encoder")]
    needed = len(denoiser) + sum(path.stat().st_size for paths in others for path in paths)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=needed - 1))
    with pytest.raises(nbkit.Error, match="The disk is too full"):
        nbkit.Trainer(linked(PAGE).replace(components_from="someone/sd"))
    assert not downloads(tmp_path) and not any(name.endswith(".safetensors") for name in hub.downloaded)
