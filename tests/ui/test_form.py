import os

import ipywidgets
import pytest

import nbkit
from nbkit.storage import drive


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(drive, "MOUNT", tmp_path / "drive")


def widgets_in(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from widgets_in(child)


def fill_in(form, **values):
    inputs = {getattr(widget, "description", ""): widget for widget in widgets_in(form.widget)}
    for name, value in values.items():
        inputs[name].value = value


def text_of(form):
    return " ".join(widget.value for widget in widgets_in(form.widget) if isinstance(widget, ipywidgets.HTML))


def test_untouched_it_is_the_demo_and_offers_every_setting(tmp_path):
    form = nbkit.Form()
    assert form.config == nbkit.Config(model="demo", data="demo", output=tmp_path / "runs/demo")
    assert {getattr(widget, "description", "") for widget in widgets_in(form.widget)} >= set(nbkit.Config.model_fields)


def test_what_was_entered_survives_running_the_cell_again(tmp_path):
    entered = {"output": "toy", "learning_rate": "2e-4", "sample_prompts": "a, b\n\nc", "gradient_checkpointing": False}
    fill_in(nbkit.Form(), **entered)
    config = nbkit.Form().config
    assert config.output == str(tmp_path / "runs/toy")
    assert (config.learning_rate, config.sample_prompts, config.gradient_checkpointing) == (2e-4, ("a, b", "c"), False)


def test_a_mistake_shows_as_text_and_stops_the_run():
    fill_in(form := nbkit.Form(), rank="<b>")
    assert "rank cannot be &#x27;&lt;b&gt;" in text_of(form)
    with pytest.raises(nbkit.Error, match="rank"):
        nbkit.Trainer(form.config)


def test_a_new_kernel_opens_on_the_latest_run_of_the_users_own(configure, tmp_path):
    runs = tmp_path / "runs"
    nbkit.Trainer(configure(output=runs / "older"))
    for entry in (runs / "older").iterdir():
        os.utime(entry, (0, 0))
    config = configure(output=runs / "toy", flip=True, alpha=0.5, target_layers=["to_q", "to_v"], prompt="")
    nbkit.Trainer(config)
    nbkit.Trainer(nbkit.Config(model="demo", data="demo", output=runs / "demo"))
    (runs / "torn").mkdir()
    (runs / "torn/nbkit.toml").touch()
    form = nbkit.Form()
    assert form.config == config
    assert "will carry on" in text_of(form)


@pytest.mark.parametrize("kept_lines", [0, 1, -2, None])
def test_a_run_whose_settings_file_is_damaged_opens_from_its_checkpoint(configure, tmp_path, kept_lines):
    nbkit.Trainer(config := configure(output=tmp_path / "runs/toy", flip=True)).run(steps=1)
    settings = tmp_path / "runs/toy/nbkit.toml"
    lines = settings.read_text().splitlines(keepends=True)
    settings.unlink() if kept_lines is None else settings.write_text("".join(lines[:kept_lines]))
    form = nbkit.Form()
    assert form.config == config and "will carry on" in text_of(form)
