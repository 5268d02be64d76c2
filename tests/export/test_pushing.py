import re
import shutil

import pytest
from huggingface_hub import ModelCard

import nbkit
from tests.support.checks import difference, files_that_hold, finished
from tests.support.hub import OWNER, TOKEN


@pytest.fixture
def logged_in(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.uploads = tmp_path / "uploads"
    return hub


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("sdxl", {"placeholders": "sks"}, marks=[pytest.mark.slow, pytest.mark.each_version]),
        ("sd1", {"lcm": True}),
        pytest.param("sd2", {"adapter": "none"}, marks=pytest.mark.slow),
        pytest.param("flux-dev", {"alpha": 5}, marks=pytest.mark.slow),
    ],
)
def test_the_cards_snippet_generates_the_gallery_from_a_private_repository(
    logged_in, configure, model, capfd, family, settings
):
    logged_in.folders["org/base"] = model(family)
    prompt = 'sks <b>"toy"</b>\n```'
    trainer = finished(configure(model="org/base", steps=3, sample_every=2, sample_prompts=prompt, **settings))
    assert trainer.push("toy", step=2) == f"{logged_in.url}/{OWNER}/toy"
    assert logged_in.private == {f"{OWNER}/toy": True}

    pushed = logged_in.folders[f"{OWNER}/toy"]
    card = ModelCard.load(pushed / "README.md")
    assert card.data.base_model == "org/base"
    prose, code = re.fullmatch(r"(?s)(.*)````python\n(.*)\n````.*", card.text).groups()
    assert "<b>" not in prose
    assert [(pushed / path).is_file() for path in re.findall('<img src="(.+?)"', prose)] == [True, True]
    assert (pushed / card.data.widget[0]["output"]["url"]).is_file()
    assert any(pushed.glob("*kohya*")) == ("adapter" not in settings)
    embeddings = [file.relative_to(pushed).as_posix() for file in pushed.glob("embeddings/*")]
    assert bool(embeddings) == ("placeholders" in settings)
    assert re.findall("<code>(embeddings/.+?)</code>", card.text) == embeddings
    exec(code, names := {})
    assert difference(names["image"], trainer.gallery[1].image).max() <= 1
    assert not files_that_hold(TOKEN, pushed)
    assert TOKEN not in str(capfd.readouterr())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "needs_nbkit"),
    [
        ("anima", {"sample_prompts": "a toy --w 48 --n blurry"}, False),
        ("krea", {"sample_model": "org/distilled", "adapter": "lokr", "sample_steps": None}, True),
        ("klein", {"sample_model": "org/distilled", "sample_steps": None}, False),
        ("klein", {"references": True, "sample_negative_prompt": "blurry"}, False),
        ("z-image", {"adapter": "dora", "sample_negative_prompt": "blurry"}, False),
        ("krea", {"sample_negative_prompt": "blurry"}, False),
        ("anima", {"adapter": "none"}, False),
        ("sdxl", {"adapter": "loha", "placeholders": "sks", "sampler": "ddim"}, True),
        ("z-image", {"components_from": "org/base"}, True),
        ("flux3", {"adapter": "none"}, True),
        ("qwen-image", {"references": True, "sample_guidance": 2}, True),
    ],
)
def test_the_snippet_suits_the_family_the_adapter_and_the_gallerys_model(
    logged_in, configure, model, photos, tmp_path, monkeypatch, capsys, family, settings, needs_nbkit
):
    monkeypatch.chdir(tmp_path)
    logged_in.folders["org/base"] = model(family)
    settings = {"model": "org/base", "steps": 2, "sample_every": 2, "learning_rate": 0.1} | settings
    if "sample_model" in settings:
        logged_in.folders["org/distilled"] = model({"klein": "klein-distilled", "krea": "krea-turbo"}[family])
    if "references" in settings:
        settings |= {"references": shutil.copytree(photos, tmp_path / "before"), "resolution": 96}
    if "components_from" in settings:
        whole = finished(configure(family, adapter="none", steps=1, output=tmp_path / "whole")).export("kohya")
        logged_in.folders["org/files"], settings["model"] = whole.parent, f"org/files/{whole.name}"
    (trainer := finished(configure(**settings))).push("toy")
    card = ModelCard.load(logged_in.folders[f"{OWNER}/toy"] / "README.md")
    code = re.search(r"(?s)```python\n(.*)\n```", card.text)[1]
    sample = next(sample for sample in trainer.gallery if sample.step == 2)
    if sample.reference:
        sample.reference.save("to-edit.png")
    exec(code, names := {})
    assert difference(names["image"], sample.image).max() <= 1
    assert ("nbkit" in names) == needs_nbkit
    trainer.export()
    for text in (card.text.partition("## ")[0], capsys.readouterr().out.rpartition("Exported")[2]):
        assert ("org/distilled" in text) == ("sample_model" in settings)


@pytest.mark.parametrize(
    ("spoil", "name", "message"),
    [
        (lambda hub, patch: patch.setenv("HF_TOKEN", TOKEN + "old"), "toy", "does not let you write.*HF_TOKEN"),
        (lambda hub, patch: patch.delenv("HF_TOKEN"), "toy", "does not let you write.*HF_TOKEN"),
        (lambda hub, patch: patch.setattr(hub, "fails_commits", True), "toy", r"failed \(400\)"),
        (lambda hub, patch: None, "my toy", "cannot name a repository"),
    ],
)
def test_a_failed_upload_leaves_the_export(
    logged_in, configure, saved_run, tmp_path, monkeypatch, spoil, name, message
):
    saved_run()
    trainer = nbkit.Trainer(configure())
    spoil(logged_in, monkeypatch)
    with pytest.raises(nbkit.Error, match=f"{message}.*the export is in") as raised:
        trainer.push(name)
    assert TOKEN not in str(raised.value)
    assert raised.value.__suppress_context__
    assert len(list((tmp_path / "run/exports").iterdir())) == 2


def test_nothing_goes_to_a_public_repository_unasked(logged_in, configure):
    trainer = finished(configure(steps=1))
    trainer.push("org/toy", private=False)
    assert logged_in.private == {"org/toy": False}
    with pytest.raises(nbkit.Error, match="exists, and is public"):
        trainer.push("org/toy")


@pytest.mark.slow
def test_a_step_that_is_left_over_from_another_run_or_branch_is_refused(logged_in, configure, tmp_path):
    first = finished(config := configure(steps=2, checkpoint_every=1))
    step = first.download()
    other = finished(config.replace(output=tmp_path / "other"))
    longer = finished(config.replace(steps=3))
    assert longer.push("toy", step=step) and other.push("toy", step=int(step))
    branch = finished(config.replace(back_to_step=1, learning_rate=0.5))
    for run in (other, branch):
        with pytest.raises(nbkit.Error, match="step 2 is left over"):
            run.push("duck", step=step)
    assert f"{OWNER}/duck" not in logged_in.folders
