import shutil
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file

from nbkit import Config
from nbkit.__main__ import main
from nbkit.config.toml import read_settings, to_toml
from nbkit.demo.tiny_models import FAMILIES
from tests.support.checks import finished, same_bits


def test_flags_alone_start_a_run_and_then_change_only_what_they_name(model, photos, tmp_path, capsys):
    flags = ["--model", model("sd1"), "--data", photos, "--output", tmp_path / "run", "--prompt", "sks"]
    flags += ["--steps", 2, "--learning-rate", "1e-3", "--flip", "--sample-prompts", "a", "b", "--sample-steps", 2]
    assert main(["train", *map(str, flags)]) == 0
    settings = read_settings(tmp_path / "run/nbkit.toml")
    assert (settings["learning_rate"], settings["flip"], settings["sample_prompts"]) == (1e-3, True, ["a", "b"])
    assert (tmp_path / "run/exports/run-step-000002.safetensors").is_file()

    assert main(["train", "--output", str(tmp_path / "run"), "--epochs", "1", "--no-flip"]) == 0
    del settings["steps"], settings["flip"]
    assert read_settings(tmp_path / "run/nbkit.toml") == settings | {"epochs": 1}
    assert "keeps its model, data, prompt, learning_rate" in capsys.readouterr().out

    (moved := (tmp_path / "run").rename(tmp_path / "moved")).joinpath("nbkit.toml").unlink()
    expected = Config(**settings | {"epochs": 1, "output": moved})
    assert Config.from_file(moved) == Config.from_file(moved / "nbkit.toml") == expected


def test_flags_override_the_file(configure, tmp_path):
    (tmp_path / "a.toml").write_text(to_toml(configure(flip=True).model_dump(exclude_defaults=True)))
    assert main(["train", str(tmp_path / "a.toml"), "--steps=1", "--no-flip"]) == 0
    settings = read_settings(tmp_path / "run/nbkit.toml")
    assert (settings["steps"], settings["rank"], "flip" in settings) == (1, 2, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--learning_rate=1"], "Did you mean '--learning-rate'"),
        (["--model", "demo"], "data is required"),
        (["missing.toml"], "no settings file 'missing.toml'"),
        (["--prompt", "sks", "toy"], "quote the value"),
        ([__file__], "not valid TOML"),
    ],
)
def test_a_mistake_is_one_message(capsys, arguments, message):
    assert main(["train", *arguments]) == 1
    assert message in capsys.readouterr().err


def exported(capsys, *arguments):
    capsys.readouterr()
    assert main(["export", *map(str, arguments)]) == 0
    *_, advice, path = capsys.readouterr().out.splitlines()
    assert "That is for" in advice
    return Path(path)


def content(path):
    with safe_open(path, "pt") as file:
        return load_file(path), file.metadata()


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[] if name == "sd2" else pytest.mark.slow) for name in FAMILIES],
)
def test_a_step_exports_when_the_model_has_gone(configure, model_copy, capsys, family):
    trainer = finished(config := configure(model=model_copy(family), steps=2, checkpoint_every=1))
    expected = {format: content(trainer.export(format, step=1, precision="fp16")) for format in ("kohya", "diffusers")}
    for folder in (config.model, Path(config.output, "exports")):
        shutil.rmtree(folder)
    for format, (tensors, metadata) in expected.items():
        found = content(exported(capsys, config.output, "--format", format, "--step", 1, "--precision", "fp16"))
        assert same_bits(found[0], tensors) and found[1] == metadata


def test_an_export_that_needs_the_weights_is_told_where_they_are(configure, model, model_copy, tmp_path, capsys):
    trainer = finished(config := configure(model=model_copy("sd1"), steps=1, adapter="dora"))
    expected = load_file(trainer.export("kohya").rename(tmp_path / "expected"))
    moved = Path(config.model).rename(tmp_path / "moved")
    for arguments, message in [
        ([config.output, "--format", "kohya"], "If it has moved, use: python -m nbkit export"),
        ([config.output, "--format", "kohya", "--model", model("flux-dev")], "own base model"),
        ([config.output, "--step", 7], "no checkpoint of step 7"),
        ([config.output, "--formt", "kohya"], "Did you mean '--format'"),
        ([moved], "has no whole checkpoint"),
    ]:
        assert main(["export", *map(str, arguments)]) == 1 and message in capsys.readouterr().err
    assert same_bits(load_file(exported(capsys, config.output, "--format", "kohya", "--model", moved)), expected)


def test_data_takes_concepts_and_their_class_images(photos, tmp_path, capsys):
    concept = f'data = "{photos}", trigger = "zwx", add_trigger = true'
    assert main(["data", str(photos), "--prompt", "a {red|blue} toy", "--wildcards", "--concepts", concept]) == 0
    assert "zwx, a red toy" in capsys.readouterr().out
    assert main(["data", str(photos), "--concepts", f'{concept}, class_data = "{tmp_path}/absent"']) == 1
