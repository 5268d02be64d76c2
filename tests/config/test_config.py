import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import nbkit
from nbkit.config.fields import fields_by_group, settings_page
from nbkit.config.schema import ADAPTER_NAMES
from nbkit.config.toml import read_settings, to_toml

REQUIRED = {"model": "demo", "data": "demo", "output": "run"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rte": 1}, "no setting called 'learning_rte'. Did you mean 'learning_rate'"),
        ({"rank": 0}, "rank cannot be 0.*greater than or equal to 1"),
        ({"learning_rate": float("nan")}, "learning_rate cannot be nan"),
        ({"precision": "fp8"}, "precision cannot be 'fp8'.*'fp16'"),
        ({"output": " "}, "output cannot be ' '"),
        ({"data": "a\0"}, "without the NUL character"),
        ({"timestep_range": (0.9, 0.1)}, "timestep_range cannot be.*the lower first"),
        ({"timestep_range": "0.5"}, "timestep_range cannot be.*two numbers"),
        ({"timestep_range": (100, 900)}, "timestep_range cannot be.*900.*Divide.*by 1000"),
        ({"timestep_range": "-0.1 0.9"}, "from 0 to 1"),
        ({"timestep_range": 0.5}, "two numbers"),
        ({"target_layers": []}, "target_layers cannot be"),
        ({"steps": 1.5, "seed": -1}, "steps cannot be 1.5.*\nseed cannot be -1"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(nbkit.Error, match=message):
        nbkit.Config(**REQUIRED | settings)


@pytest.mark.parametrize("typed", ["0.1, 0.9", "(0.1, 0.9)", ["[.1,", ".9]"], "0.1 - 0.9", "1e-1-0.9", "0.1 to 0.9"])
def test_a_range_is_read_as_people_type_it(typed):
    assert nbkit.Config(**REQUIRED, timestep_range=typed).timestep_range == (0.1, 0.9)


def test_a_missing_setting_is_explained():
    with pytest.raises(nbkit.Error, match="data is required. A folder"):  # noqa: RUF043
        nbkit.Config(model="demo", output="run")


def test_a_config_is_frozen_and_replace_validates():
    config = nbkit.Config(**REQUIRED | {"output": Path("a/b"), "sample_prompts": "only one"})
    assert (config.output, config.sample_prompts) == ("a/b", ("only one",))
    with pytest.raises(nbkit.Error, match="replace"):
        config.rank = 4
    with pytest.raises(nbkit.Error, match="rank"):
        config.replace(rank=-1)
    assert (config.replace(rank=4).rank, config.rank) == (4, 16)


def test_toml_round_trip():
    settings = {"prompt": 'a "toy" \\ 玩具 🧸\n\x7f\x01', "sample_prompts": ["a", "b"], "flip": True, "alpha": 1e-8}
    assert tomllib.loads(to_toml(settings)) == settings


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [("utf-8-sig", "café"), ("utf-16", "café"), ("cp1252", "café"), ("gbk", "红色玩具"), ("cp932", "おもちゃ")],
)
def test_toml_as_editors_save_it(tmp_path, encoding, prompt):
    (tmp_path / "a.toml").write_bytes(f'prompt = "{prompt}"\r\n'.encode(encoding))
    assert read_settings(tmp_path / "a.toml") == {"prompt": prompt}


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16-le"])
def test_toml_in_an_unknown_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "a.toml").write_bytes('prompt = "игрушка"'.encode(encoding))
    with pytest.raises(nbkit.Error, match="Save it again as UTF-8"):
        read_settings(tmp_path / "a.toml")


def test_no_break_spaces_stay_only_in_paths(tmp_path):
    (tmp_path / "a.toml").write_text(to_toml(REQUIRED | {"data": "a\xa0b", "prompt": "sks\xa0toy"}), "utf-8")
    config = nbkit.Config.from_file(tmp_path / "a.toml")
    assert (config.data, config.prompt) == ("a\xa0b", "sks toy")


def test_an_adapter_name_can_be_registered():
    with pytest.raises(nbkit.Error, match=r"^adapter cannot be 'toy'\. It should be 'lora', .*'loha' or 'none'\.$"):
        nbkit.Config(**REQUIRED, adapter="toy")
    ADAPTER_NAMES.append("toy")
    try:
        assert nbkit.Config(**REQUIRED, adapter="toy").adapter == "toy"
        assert fields_by_group()["Adapter"][0].choices[-3:] == ("loha", "none", "toy")
        assert "`none`, `toy`" in settings_page()
    finally:
        ADAPTER_NAMES.remove("toy")


def test_the_settings_page_is_up_to_date():
    assert (Path(__file__).parents[2] / "docs/settings.md").read_text() == settings_page(), "run `make docs`"


def test_the_form_and_the_preview_do_not_import_torch():
    program = "import nbkit, sys; nbkit.read_data(nbkit.Form().config); nbkit.connect_drive(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "ipywidgets" in modules
    assert "torch" not in modules


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"adapter": "none", "lcm": True}, "needs the unchanged model as its teacher"),
        ({"adapter": "none", "placeholders": "TOK"}, "Drop placeholders"),
        ({"lcm": True, "train_text_encoder": True}, "cannot use train_text_encoder"),
        ({"lcm": True, "class_prompt": "a toy"}, "cannot use class_prompt"),
        ({"placeholders": ["TOK", "TOK"]}, "names a word twice"),
    ],
)
def test_settings_that_cannot_work_together(settings, message):
    with pytest.raises(nbkit.Error, match=message):
        nbkit.Config(model="m", data="d", output="o", **settings)


def test_from_file_finds_the_uploads_of_a_moved_run(tmp_path):
    (photos := tmp_path / "moved/uploads/photos").mkdir(parents=True)
    (tmp_path / "moved/nbkit.toml").write_text(to_toml({"model": "demo", "data": f"{tmp_path}/run/uploads/photos"}))
    assert nbkit.Config.from_file(tmp_path / "moved").data == str(photos)


def test_overrides_complete_a_file_that_has_a_runs_name(tmp_path):
    (tmp_path / "nbkit.toml").write_text("rank = 4")
    assert nbkit.Config.from_file(tmp_path / "nbkit.toml", **REQUIRED) == nbkit.Config(**REQUIRED, rank=4)


def test_an_override_replaces_its_rival_and_takes_its_concept_along(tmp_path):
    saved = {"steps": 9, "sample_every": 3, "data": "/old/toys", "concepts": [{"data": "/old/toys", "flip": True}]}
    (tmp_path / "a.toml").write_text(to_toml(REQUIRED | saved))
    config = nbkit.Config.from_file(tmp_path / "a.toml", epochs=2, sample_epochs=1, data=["hats", "toys/"])
    assert (config.steps, config.epochs, config.sample_every, config.sample_epochs) == (None, 2, None, 1)
    assert [(each.data, each.flip) for each in config.concepts] == [("toys/", True)]


def test_a_setting_that_gives_way_to_another_gets_a_warning(configure, capsys):
    nbkit.Trainer(configure(steps=2, epochs=3, sample_every=0, sample_epochs=1))
    told = capsys.readouterr().out
    assert "epochs (3) is ignored, because steps (2)" in told and "sample_epochs (1) is ignored" in told
