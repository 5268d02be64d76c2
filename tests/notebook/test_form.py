import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import ipywidgets
import pytest

import nbkit
from nbkit.data.captions import keep_captions
from tests.support.widgets import (
    beside,
    choose,
    click,
    fill_in,
    html_of,
    inputs_of,
    picture,
    restart,
    text_of,
    upload,
    widgets_in,
)

pytestmark = pytest.mark.usefixtures("runs")
TOKEN = "hf_" + "aB3" * 12


def test_untouched_it_is_the_demo_and_asks_five_things(runs):
    form = nbkit.Form()
    assert form.config == nbkit.Config(model="demo", data="demo", output=runs / "demo", goal="subject")
    unfolded = ipywidgets.VBox([part for part in form.widget.children if not isinstance(part, ipywidgets.Accordion)])
    assert inputs_of(unfolded).keys() & nbkit.Config.model_fields == {"output", "model", "data", "prompt", "goal"}
    labels = {getattr(widget, "description", "") for widget in widgets_in(form, with_hidden=True)}
    assert labels | inputs_of(form).keys() >= set(nbkit.Config.model_fields)


def test_the_form_its_photos_and_the_preview_load_neither_torch_nor_an_importer(photos):
    program = """
import nbkit, sys
from pathlib import Path
form = nbkit.Form()
nbkit.notebook.intake.add_folder(form._draft, Path("photos").absolute())
nbkit.read_data(form.config)._repr_mimebundle_()
print(sys.modules.keys() & {"torch", "nbkit.importers"})
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "set()\n"


def test_what_was_entered_survives_running_the_cell_again(runs):
    entered = {"output": "toy", "learning_rate": "2e-4", "sample_prompts": "a, b\n\nc", "gradient_checkpointing": False}
    fill_in(nbkit.Form(), **entered)
    form = nbkit.Form()
    config = form.config
    assert config.output == str(runs / "toy") and inputs_of(form)["learning_rate"].value == "2e-4"
    assert (config.learning_rate, config.sample_prompts, config.gradient_checkpointing) == (2e-4, ("a, b", "c"), False)


@pytest.mark.parametrize(
    ("entered", "field", "message"),
    [
        ({"rank": "<b>"}, "rank", "rank cannot be '<b>'"),
        ({"data": " "}, "data", "Upload photos, or choose a folder, under Photos"),
        ({"model": ""}, "model", "Choose a Model"),
        ({"data": "Pictures/toy"}, "data", "There is no folder at Pictures/toy.*For a dataset, give its URL"),
        ({"adapter": "none", "base_weights": "nf4"}, "base_weights", "A full fine-tune cannot"),
    ],
)
def test_a_mistake_shows_beside_its_field_and_stops_the_run(entered, field, message):
    fill_in(form := nbkit.Form(), **entered)
    assert re.search(message, beside(form, field)) and "<b>" not in html_of(form)
    with pytest.raises(nbkit.Error, match=message):
        nbkit.Trainer(form.config)


def test_it_warns_of_a_missing_folder_and_of_a_missing_gpu(monkeypatch):
    monkeypatch.setenv("PATH", "")
    form = nbkit.Form()
    choose(form, "SDXL")
    fill_in(form, data="/no/photos", vae="/no/vae.safetensors", text_encoder="/no/clip.safetensors")
    assert "nothing at /no/vae" in beside(form, "vae") and "nothing at /no/clip" in beside(form, "text_encoder")
    assert form.config.model == "stabilityai/stable-diffusion-xl-base-1.0"
    assert "There is no GPU here" in beside(form, "model") and "nothing at /no/photos" in beside(form, "data")


@pytest.mark.parametrize(
    ("model", "terms"),
    [
        ("black-forest-labs/flux-3-image-klein", "Kommunity.* It is gated"),
        ("Qwen/Qwen-Image-2.1-Turbo", "credit Qwen"),
        ("/models/qwen_image_2.1_bf16.safetensors", "If this is Qwen-Image 2.1.*credit Qwen"),
    ],
)
def test_it_names_the_terms_of_a_model_that_is_not_in_its_menu(model, terms):
    fill_in(form := nbkit.Form(), model=model)
    assert re.search(terms, text_of(form))


def test_settings_that_do_not_apply_are_hidden():
    form = nbkit.Form()
    assert {"rank", "min_snr_gamma"} <= inputs_of(form).keys()
    assert not {"prodigy_d_coef", "logit_mean"} & inputs_of(form).keys()
    fill_in(form, optimizer="prodigy", adapter="none", model="black-forest-labs/FLUX.1-dev")
    assert {"prodigy_d_coef", "logit_mean"} <= inputs_of(form).keys()
    assert not {"rank", "min_snr_gamma"} & inputs_of(form).keys()


def test_a_new_kernel_opens_on_the_latest_run_of_the_users_own_and_lists_the_others(configure, runs):
    nbkit.Trainer(older := configure(output=runs / "older", steps=1)).run()
    for entry in (runs / "older").rglob("*"):
        os.utime(entry, (0, 0))
    config = configure(output=runs / "toy", flip=True, alpha=0.5, target_layers=["to_q", "to_v"], prompt="")
    nbkit.Trainer(config).run(steps=2)
    nbkit.Trainer(nbkit.Config(model="demo", data="demo", output=runs / "demo"))
    (runs / "torn").mkdir()
    (runs / "torn/nbkit.toml").touch()
    form = nbkit.Form()
    assert form.config == config and "toy: resuming at step 2 of 6" in text_of(form)

    fill_in(form, rank="4")
    assert "This run started with 2" in beside(form, "rank")
    choose(form, "older (finished)")
    assert form.config == nbkit.Form().config == older and "finished at step 1" in text_of(form)
    click(form, "New run")
    fill_in(form, data="demo")
    assert (form.config.output, form.config.rank, form.config.model) == (str(runs / "my-run"), 16, older.model)


def test_a_form_of_an_objective_that_learns_no_subject_has_no_goal(runs):
    config = nbkit.Form(lcm=True).config
    assert (config.output, config.goal) == (str(runs / "demo-lcm"), None)


def test_a_notebook_of_one_kind_does_not_open_a_run_of_another(configure, runs):
    nbkit.Trainer(configure(output=runs / "toy"))
    config = nbkit.Form(adapter="none", ema=True).config
    assert (config.output, config.adapter, config.ema) == (str(runs / "demo-finetune"), "none", True)
    nbkit.Trainer(whole := configure(output=runs / "whole", adapter="none"))
    restart()
    assert nbkit.Form(adapter="none", ema=True).config == whole


def test_a_run_whose_settings_file_is_damaged_opens_from_its_checkpoint(configure, runs):
    nbkit.Trainer(config := configure(output=runs / "toy", flip=True)).run(steps=1)
    settings = runs / "toy/nbkit.toml"
    lines = settings.read_text().splitlines(keepends=True)
    for kept_lines in (0, 1, -2, None):
        settings.unlink() if kept_lines is None else settings.write_text("".join(lines[:kept_lines]))
        restart()
        form = nbkit.Form()
        assert form.config == config and "resuming at step 1 of 6" in text_of(form)


def test_uploads_leave_the_demo_and_go_with_the_runs_name(photos, runs):
    first, second, third = picture("red"), picture("green"), picture("blue")
    archive = shutil.make_archive(photos.parent / "more", "zip", photos)
    form = nbkit.Form()
    upload(form, [("a.png", first), ("a.png", second), ("a.png", first)], 999)
    upload(form, [("a (2).txt", b"old"), ("a (2).txt", b"new")])
    upload(form, [("../../b.png", third), ("More.ZIP", (photos.parent / archive).read_bytes())])
    assert inputs_of(form)["output"].value == "my-run" and "Uploaded 2 files" in text_of(form)

    fill_in(form, output="toy")
    album, kept_zip = map(Path, form.config.data)
    assert album.parents[1] == kept_zip.parents[1] == runs / "uploads" and kept_zip.name == "More.ZIP"
    assert {path.name: path.read_bytes() for path in album.iterdir()} == {
        "a.png": first,
        "a (2).png": second,
        "_.._b.png": third,
    }
    assert nbkit.read_data(form.config).examples[1].caption == "new"
    assert sorted(path.name for path in runs.iterdir() if path.is_dir()) == ["toy", "uploads"]
    assert len(nbkit.read_data(form.config).examples) == 8


def test_captions_typed_for_a_zip_go_with_the_runs_name_and_to_a_branch(photos, runs):
    fill_in(form := nbkit.Form(), data=shutil.make_archive(photos, "zip", photos), prompt="a toy")
    keep_captions(form.config, [(nbkit.read_data(form.config).examples[2], "typed")], overwrite=True)
    fill_in(form, output="toy")
    branch = form.config.replace(output=runs / "branch", branch_from=runs / "toy")
    assert nbkit.read_data(form.config).examples[2].caption == nbkit.read_data(branch).examples[2].caption == "typed"


def test_typed_captions_follow_each_rename_and_stay_out_of_a_new_run(photos):
    def captions():
        return [example.caption for example in nbkit.read_data(form.config).examples[2:4]]

    fill_in(form := nbkit.Form(), data=(archive := shutil.make_archive(photos, "zip", photos)), prompt="a toy")
    for number, name in ((2, "first"), (3, "second")):
        fill_in(form, output=name)
        keep_captions(form.config, [(nbkit.read_data(form.config).examples[number], name)], overwrite=True)
    fill_in(form, output="first")
    assert captions() == ["first", "second"]
    click(form, "New run")
    fill_in(form, data=archive, prompt="a dog")
    assert captions() == ["a dog", "a dog"]


def test_it_knows_of_a_run_that_started_after_it_was_shown(pretend_to_train, model, photos):
    fill_in(form := nbkit.Form(), output="toy", model=str(model("sd1")), rank="2", steps="6")
    pretend_to_train(form.config)
    fill_in(form, data=str(photos))
    assert "toy: resuming at step 3 of 6" in text_of(form) and "started with other images" in beside(form, "data")


def test_it_forecasts_when_asked_until_a_setting_changes():
    choose(form := nbkit.Form(), "on Colab's G4")
    click(form, "Will it fit?")
    assert "Forecast for a G4" in text_of(form)
    fill_in(form, rank="4")
    assert "Forecast" not in text_of(form)


def test_an_upload_that_drive_loses_says_so(drive):
    form = nbkit.Form()
    drive.fail("silent")
    upload(form, [("a.png", picture("red"))])
    assert "Cannot write" in text_of(form) and form.config.data == "demo"


def test_a_folder_on_drive_is_chosen_by_clicking(drive):
    (drive.top / "Pictures/toy").mkdir(parents=True)
    click(form := nbkit.Form(), "Choose on Drive")
    choose(form, "Pictures")
    choose(form, "toy")
    click(form, "Use this folder")
    assert (form.config.data, form.config.output) == (str(drive.top / "Pictures/toy"), str(drive.top / "nbkit/my-run"))


def test_a_pasted_command_fills_it_in_and_no_widget_keeps_a_token(drive, photos):
    form = nbkit.Form()
    (command,) = (each for each in widgets_in(form) if "accelerate" in getattr(each, "placeholder", ""))
    command.value = f"""accelerate launch train_dreambooth_lora.py --pretrained_model_name_or_path=a/b --rank=8 \\
        --instance_data_dir={photos} --instance_prompt="sks dog" --output_dir=/content/dog --hub_token={TOKEN}"""
    assert TOKEN not in command.value
    click(form, "Fill in the form")
    fill_in(form, vae="https://huggingface.co/a/b/resolve/main/c.safetensors?token=secret")
    config = form.config
    assert (config.model, config.rank, config.output) == ("a/b", 8, str(drive.top / "nbkit/dog"))
    assert inputs_of(form)["prompt"].value == "sks dog"
    assert "secret" not in str([widget.get_state() for widget in widgets_in(form, with_hidden=True)])

    command.value = "ls"
    click(form, "Fill in the form")
    assert form.config == config and command.value == "ls" and "filled in" not in text_of(form)


def test_its_python_and_toml_give_the_same_config():
    fill_in(form := nbkit.Form(), prompt="""<i>'$a$' "é"\\""", flip=True, sample_prompts="a\nb", alpha="1e-2")
    python, toml = text_of(form).partition("Python\n")[2].split("TOML, for python -m nbkit train FILE")
    exec(python, names := {"nbkit": nbkit})
    assert names["config"] == nbkit.Config(**tomllib.loads(toml)) == form.config


def test_a_change_that_the_run_refuses_is_never_shown_as_resuming(configure, model, runs):
    nbkit.Trainer(configure(output=runs / "toy", goal="subject")).run(steps=1)
    form = nbkit.Form()
    changes = {"rank": "4", "alpha": "1", "goal": "style", "ema": True, "model": str(model("sd2")), "steps": "9"}
    for name, value in changes.items():
        before = inputs_of(form)[name].value
        fill_in(form, **{name: value})
        if name in ("goal", "steps"):
            assert f"resuming at step 1 of {form.config.steps}" in text_of(form) and nbkit.Trainer(form.config)
            continue
        assert "toy cannot carry on from step 1" in text_of(form) and "resuming" not in text_of(form), name
        assert "This run started with" in beside(form, name)
        with pytest.raises(nbkit.Error, match="cannot carry on"):
            nbkit.Trainer(form.config)
        fill_in(form, **{name: before})
    assert (form.config.goal, form.config.steps) == ("style", 9)
    fill_in(form, alpha="2", target_layers="to_v\nto_k\nff.net.2\nto_q\nto_out.0\nff.net.0.proj")
    assert "resuming" in text_of(form) and nbkit.Trainer(form.config)


def test_an_empty_prompt_and_own_photos_on_the_demo_model_get_a_caution():
    form = nbkit.Form()
    assert "needs a caption" not in text_of(form) and "cannot learn" not in text_of(form)
    upload(form, [("a.png", picture("red"))])
    assert "needs a caption" in beside(form, "prompt") and "cannot learn your photos" in beside(form, "model")
    fill_in(form, prompt="sks toy")
    assert "needs a caption" not in text_of(form)


def test_a_dataset_is_given_by_its_url_or_in_code_and_a_path_on_drive_is_suggested(drive):
    (drive.top / "Pictures/toy").mkdir(parents=True)
    form = nbkit.Form(data="someone/toys")
    assert form.config.data == "someone/toys"
    for typed in ("Pictures/toy", "MyDrive/Pictures/toy"):
        fill_in(form, data=typed)
        assert f"Did you mean {drive.top}/Pictures/toy?" in beside(form, "data")
        assert "Fix this before training: Photos" in text_of(form)
    fill_in(form, data=(url := "https://huggingface.co/datasets/someone/others"))
    assert form.config.data == url


def test_no_dropdown_is_blank():
    dropdowns = [each for each in widgets_in(nbkit.Form(), with_hidden=True) if isinstance(each, ipywidgets.Dropdown)]
    assert len(dropdowns) > 20 and all(each.index is not None for each in dropdowns if each.options)


def test_a_model_of_the_menu_says_what_it_needs_and_klein_brings_its_distilled_sibling():
    choose(form := nbkit.Form(), "FLUX.2 klein 9B")
    assert "with the distilled one" in text_of(form) and "forbids commercial use" in text_of(form)
    assert (form.config.model, form.config.sample_model) == tuple(
        f"black-forest-labs/FLUX.2-klein-{name}" for name in ("base-9B", "9B")
    )
    choose(form, "Z-Image Turbo")
    assert form.config.sample_model is None and "forbids" not in text_of(form)


def test_what_was_said_of_one_models_distillation_does_not_pass_to_the_next():
    form = nbkit.Form(model="mine.safetensors", distilled=True)
    assert form.config.distilled
    choose(form, "Z-Image")
    assert form.config.distilled is None


def test_a_models_other_files_do_not_pass_to_another_family():
    form = nbkit.Form(model="z_image_bf16.safetensors", text_encoder="qwen.safetensors")
    choose(form, "Z-Image")
    assert form.config.text_encoder == "qwen.safetensors"
    choose(form, "SDXL")
    assert form.config.text_encoder is None
