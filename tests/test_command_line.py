import pytest

from nbkit.__main__ import main
from nbkit.config.toml import read_settings, to_toml


def test_flags_alone(model, photos, tmp_path):
    flags = ["--model", model("sd1"), "--data", photos, "--output", tmp_path / "run", "--prompt", "sks"]
    flags += ["--steps", 2, "--learning-rate", "1e-3", "--flip", "--sample-prompts", "a", "b", "--sample-steps", 2]
    assert main(["train", *map(str, flags)]) == 0
    settings = read_settings(tmp_path / "run/nbkit.toml")
    assert (settings["learning_rate"], settings["flip"], settings["sample_prompts"]) == (1e-3, True, ["a", "b"])
    assert (tmp_path / "run/exports/run-step-000002.safetensors").is_file()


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
