"""Past a limit comes a refusal that names it."""

import pytest

from nbkit import Config, Error
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.importers import read_pasted

REQUIRED = {"model": "demo", "data": "demo", "output": "run"}
COMMAND = "python train_dreambooth_lora.py --pretrained_model_name_or_path demo --instance_data_dir demo"


def aliases(first, repeated):
    lines = (f"a{level + 1}: &a{level + 1} {repeated.replace('*', f'*a{level}')}" for level in range(40))
    return "\n".join([f"a0: &a0 {first}", *lines])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 10**9}, "steps cannot be 1000000000.*10000000"),
        ({"epochs": 10**9}, "epochs cannot be"),
        ({"batch_size": 10**9}, "batch_size cannot be"),
        ({"batch_size": 1000, "accumulation": 1000}, "1,000,000 images a step"),
        ({"concepts": [{"data": "demo", "class_images": 10**9}]}, "class_images cannot be"),
        ({"sample_every": 10**5000}, "sample_every is too large"),
        ({"lr_cycles": "9" * 400}, "lr_cycles is too large"),
        ({"concepts": [{"data": "demo", "prompt": "a" * 20_001}]}, "20,001 characters"),
        ({"concepts": "data = " + "[" * 5000}, "concepts cannot be"),
        ({"sample_prompts": ["a"] * 1001}, "1,001 items"),
        ({"sample_prompts": [[["a" * 999] * 999] * 999]}, "sample_prompts cannot be"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_setting(settings, message):
    with pytest.raises(Error, match=message) as caught:
        Config(**REQUIRED | settings)
    assert len(str(caught.value)) < 500


def test_epochs_that_make_too_many_steps():
    usual = Hyperparameters(resolution=32, target_layers=(), sample_steps=1, sample_guidance=1)
    config = Config(**REQUIRED, epochs=10**6)
    assert usual.overridden_by(config, images=10).steps == 10**7
    with pytest.raises(Error, match="1,000,000 epochs of 11 steps"):
        usual.overridden_by(config, images=11)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", aliases("x", "[*, *, *]"), "aliases written out"),
        ("a.yaml", aliases("{a: 1}", "{<<: [*, *, *]}"), "aliases written out"),
        ("a.yaml", f"a: &a {'x' * 9999}\nb: [{'*a, ' * 999}]", "aliases written out"),
        ("a.yaml", aliases("x", "[*]"), "levels deep"),
        ("a.yaml", "data: &a [*a]", "refers to itself"),
        ("a.yaml", "a: " + "[" * 5000, "levels deep"),
        ("a.json", "[" * 5000, "levels deep"),
        ("a.json", '{"data":' + "[" * 200 + "]" * 200 + "}", "levels deep"),
        ("a.json", "[" + "0," * 100_000 + "0]", "100,000 values"),
        ("a.toml", "data = " + "[" * 5000, "levels deep"),
        ("a.toml", "a." * 200_000 + "a = 1", "levels deep"),
        ("a.toml", "#" * 2_000_001, "2 MB"),
        ("a.toml", f"network_dim = 4\nmax_train_epochs = {'9' * 400}", "max_train_epochs has a value"),
        ("a.sh", f"{COMMAND} {'a' * 100_000}", "100,000 characters"),
        ("a.sh", "export A=aa\n" + "export A=$A$A\n" * 60 + COMMAND, "variables stand for"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_a_file(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(Error, match=message):
        Config.from_file(tmp_path / name)


def test_a_pasted_text():
    with pytest.raises(Error, match="2 MB"):
        read_pasted("a = 1\n" * 400_000, {}, {})


def test_ordinary_aliases_are_read(tmp_path):
    (tmp_path / "a.yaml").write_text("<<: {model: &name demo}\ndata: *name\noutput: run")
    assert Config.from_file(tmp_path / "a.yaml") == Config(**REQUIRED)
