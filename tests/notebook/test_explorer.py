import base64
import gc
import io
import os
import re
import shutil
import threading
import weakref
import zipfile
from functools import partial
from pathlib import Path
from typing import get_args

import diffusers
import ipywidgets
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

import nbkit
from nbkit.config.schema import SamplerName
from nbkit.notebook import cells, parts, widgets
from nbkit.notebook.download import DownloadButton
from nbkit.notebook.explorer import Explorer
from tests.support.checks import difference, stock_pipeline_with_export
from tests.support.widgets import ask, channels_in, choose, click, fill_in, html_of, inputs_of, text_of, widgets_in

pytestmark = pytest.mark.usefixtures("runs")


@pytest.fixture
def configure(configure):
    return partial(configure, sample_steps=1)


def trained(config, steps=None):
    (trainer := nbkit.Trainer(config)).run(steps)
    return trainer


def exports_in(folder):
    return sorted(path.name for path in folder.glob("exports/*"))


def test_it_opens_on_the_suggested_step_and_exports_the_one_that_is_chosen(copy_run, runs):
    explorer = Explorer(gallery := nbkit.Review(copy_run("toy", sample_every=2)).gallery)
    assert f"Export step {gallery.suggested.step}" in inputs_of(explorer)
    assert gallery.suggested.reason in text_of(gallery._repr_html_())
    fill_in(explorer, Step=2, Beside=6)
    assert re.search(r"Before training\nStep 2( ★)? \(chosen\)\nStep 6( ★)?\n", text_of(explorer))
    click(explorer, "Export step 2")
    assert exports_in(runs / "toy") == ["toy-step-000002-kohya-fp16.safetensors", "toy-step-000002.safetensors"]
    assert re.search(r"toy, step 2\n.*Trigger words\nsks toy.*Strength.*Download \(", text_of(explorer), re.DOTALL)
    assert text_of(explorer).count("Download (") == 1 and "InvokeAI and diffusers" in text_of(explorer)
    fill_in(explorer, Step=0)
    assert "Download" not in text_of(explorer) and "Exported" not in text_of(explorer)
    assert inputs_of(explorer)["Step 0 has no weights to export"].disabled


def test_it_shows_the_nearest_photo_of_a_sample_until_another_step_is_chosen(copy_run):
    gallery = nbkit.Review(copy_run("toy", sample_every=2)).gallery
    (sample,) = (each for each in gallery if each.step == 2)
    sample.image.paste(Image.open(Path(gallery.config.data, "3.png")).resize(sample.image.size))
    fill_in(explorer := Explorer(gallery), Step=2)
    click(explorer, "Show the nearest photos")
    assert re.search(r"a photo of sks toy\s+3\.png\s+nearness 1\.00", text_of(explorer))
    fill_in(explorer, Step=4)
    assert "3.png" not in text_of(explorer)


def test_a_paused_run_tries_a_prompt_and_sweeps_the_strength(configure, runs):
    trainer = trained(configure(output=runs / "toy"), steps=2)
    fill_in(explorer := Explorer(trainer.gallery), **{"Try a prompt": "<i>new</i>", "Seed": "7"})
    click(explorer, "Sweep the strength")
    assert "<i>new</i> (seed 7, 32 x 32)" in text_of(explorer) and "<i>" not in html_of(explorer)
    assert "Step 2, strength 0.5" in text_of(explorer) and len(list(runs.glob("toy/trials/*.png"))) == 5
    assert "Export step 2" in inputs_of(explorer)
    fill_in(explorer, Seed="x")
    click(explorer, "Generate")
    assert "must be a whole number" in text_of(explorer)
    fill_in(explorer, Seed="8")
    assert "must be a whole number" not in text_of(explorer)


def test_it_keeps_no_trainer_alive_and_still_exports(configure, runs):
    trainer = trained(configure(output=runs / "toy"))
    explorer, reference = Explorer(trainer.gallery), weakref.ref(trainer)
    del trainer
    gc.collect()
    assert reference() is None
    click(explorer, "Export step 6")
    assert len(exports_in(runs / "toy")) == 2


def test_review_opens_the_latest_run_or_any_other(copy_run, runs, tmp_path):
    copy_run("elsewhere", until=3).rename(tmp_path / "elsewhere")
    for path in copy_run("older", sample_every=2, steps=2).glob("checkpoints/*"):
        os.utime(path, (0, 0))
    copy_run("toy", sample_every=2)
    review = nbkit.Review()
    explorer = Explorer(review.gallery)
    assert review.gallery.steps == [0, 2, 4, 6] and "Generate" not in inputs_of(explorer)

    choose(review, "older (finished)")
    assert review.gallery.steps == nbkit.Review().gallery.steps == [0, 2]
    assert "Compare the steps of older" in text_of(explorer)
    assert review.gallery._repr_html_().count("image/jpeg") == 2
    click(explorer, "Export step 2")
    assert len(exports_in(runs / "older")) == 2 and not exports_in(runs / "toy")

    (typed,) = (widget for widget in widgets_in(review) if "folder" in getattr(widget, "placeholder", ""))
    typed.value = "nowhere"
    assert "There is no run folder" in text_of(review) and review.global_step == 2
    typed.value = str(tmp_path / "elsewhere")
    assert review.config.output == str(tmp_path / "elsewhere") and review.global_step == 3


def test_generated_pictures_accumulate_by_step_and_are_there_in_a_later_gallery(configure, runs):
    trainer = trained(configure(output=runs / "toy", checkpoint_every=3))
    explorer = Explorer(trainer.gallery)
    for prompt, step in (("mine", 3), ("another", 3), ("mine", 6)):
        fill_in(explorer, Step=step, **{"Try a prompt": prompt})
        click(explorer, "Generate")
    for view in (explorer, Explorer(trainer.gallery)):
        assert re.search(r"Step 3\nStep 6\nmine \(", text_of(view)) and re.search(r"Step 3\nanother \(", text_of(view))
    assert "Generate" in inputs_of(explorer)  # The older output shows the newer gallery.


def test_a_double_click_acts_once(monkeypatch):
    monkeypatch.setattr(parts, "DOUBLE_CLICK_SECONDS", 60)
    button = parts.button("Generate", partial((acted := []).append, 1), widgets.HTML())
    button.click(), button.click()
    assert acted == [1]


def test_it_follows_the_run_to_a_new_trainer_and_exports_without_any_samples(configure, runs):
    first = trained(config := configure(output=runs / "toy", sample_every=0), steps=2)
    explorer = Explorer(first.gallery)
    assert "Export step 2" in inputs_of(explorer)
    second = trained(config)
    cells.refresh_views()
    click(explorer, "Export step 6")
    assert len(exports_in(runs / "toy")) == 2 and second.finished


@pytest.mark.slow
@pytest.mark.each_version
def test_a_picture_with_a_negative_prompt_a_size_and_a_sampler_is_the_stock_pipelines(configure, runs):
    trainer = trained(configure("sdxl", output=runs / "toy", steps=1, sample_steps=3))
    options = {
        "Negative prompt": "blurry",
        "Width": "48",
        "Height": "24",
        "Sampler": "euler_a",
        "Try a prompt": "a toy",
    }
    fill_in(explorer := Explorer(trainer.gallery), **options)
    click(explorer, "Generate")
    assert "a toy (seed 0, 48 x 24, euler_a, negative: blurry)" in text_of(explorer)
    (file,) = runs.glob("toy/trials/*.png")
    pipeline = stock_pipeline_with_export(trainer)
    pipeline.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(pipeline.scheduler.config)
    arguments = {"width": 48, "height": 24, "num_inference_steps": 3, "generator": torch.Generator().manual_seed(0)}
    assert difference(pipeline("a toy", negative_prompt="blurry", **arguments).images[0], Image.open(file)).max() <= 1


def test_the_runs_own_samples_take_those_options_too_and_every_sampler_works(configure):
    trainer = nbkit.Trainer(
        configure(sample_negative_prompt="blurry", sample_width=48, sampler="unipc", sample_steps=3)
    )
    (sample,) = trainer.validate()
    assert (sample.image.size, sample.negative_prompt, sample.sampler) == ((48, 32), "blurry", "unipc")
    drawn = [trainer.draw(sample.prompt, sampler=name)[0] for name in get_args(SamplerName)]
    drawn += trainer.draw(sample.prompt, negative_prompt="")
    assert [each.sampler for each in drawn if not difference(each.image, sample.image).any()] == ["unipc"]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("flux-dev", {"sampler": "ddim"}, "has a sampler of its own"),
        ("flux-dev", {"sample_negative_prompt": "a"}, "takes no negative prompt"),
        ("sd1", {"sample_negative_prompt": "a", "sample_guidance": 1}, "needs a sample_guidance above 1"),
        ("sd1", {"sample_width": 50}, "multiples of 8 for this model. Try 48 x 32"),
    ],
)
def test_options_that_a_model_cannot_follow_are_refused(configure, family, settings, message):
    with pytest.raises(nbkit.Error, match=message):
        nbkit.Trainer(configure(family, **settings))


def test_download_takes_the_suggested_step_and_says_why_while_export_takes_the_last(
    configure, runs, monkeypatch, capsys
):
    trainer = trained(configure(output=runs / "toy", sample_every=2))
    # The loss has fallen most at step 4.
    monkeypatch.setattr("nbkit.training.suggestion._progress", lambda _: {0: 0.0, 2: 0.2, 4: 0.7, 6: 0.1})
    assert trainer.download() == nbkit.Review().download() == 4
    assert f"step 4 of toy, which the gallery suggests. {trainer.gallery.suggested.reason}" in capsys.readouterr().out
    assert exports_in(runs / "toy") == ["toy-step-000004-kohya-fp16.safetensors", "toy-step-000004.safetensors"]
    assert trainer.export().name == "toy-step-000006.safetensors" and trainer.download(2) == 2


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"lcm": True, "sample_every": 1}, "this run has no measure"),
        ({"sample_every": 2}, "only one step"),
        ({}, "no step was measured and has"),
    ],
)
def test_where_no_step_can_be_suggested_it_says_so(configure, capsys, settings, why):
    trainer = trained(configure(steps=2, **settings))
    assert trainer.download() == 2 and f"No step can be suggested, because {why}" in capsys.readouterr().out
    assert "★" not in trainer.gallery._repr_html_() + html_of(Explorer(trainer.gallery))


def test_a_paused_run_has_no_result(configure, runs, capsys):
    assert trained(configure(output=runs / "toy"), steps=2).download() is None
    assert "paused at step 2" in capsys.readouterr().out and not exports_in(runs / "toy")


def fetched(button, after_each_piece=lambda: None):
    """As its script does. Gives the name and the content, or the error."""
    content = b""
    while True:
        reply = ask(button, click=0.5, at=len(content))
        if not reply.get("data"):
            return reply.get("error") or (reply["name"], content)
        content += base64.b64decode(reply["data"])
        after_each_piece()


def test_a_download_is_the_whole_file_or_says_why_not(tmp_path):
    (path := tmp_path / "<a>&amp;.safetensors").write_bytes(content := os.urandom(1_200_000))
    button = DownloadButton(path, "").widget
    assert fetched(button) == (path.name, content)
    assert "it has changed" in fetched(button, lambda: path.write_bytes(content[::-1]))
    assert "Cannot read <a>" in fetched(button, path.unlink)


def test_a_fine_tunes_folder_downloads_as_a_zip(configure, runs):
    trainer = trained(configure(output=runs / "toy", adapter="none", steps=1))
    click(explorer := Explorer(trainer.gallery), "Export step 1")
    name, content = fetched(channels_in(explorer)[-1])
    exports = runs / "toy/exports"
    files = {
        path.relative_to(exports).as_posix(): path.read_bytes() for path in exports.glob("*/**/*") if path.is_file()
    }
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        assert {each: archive.read(each) for each in archive.namelist()} == files
    assert name == "toy-step-000001-fp16.zip" and "toy-step-000001-fp16/model_index.json" in files
    assert len(exports_in(runs / "toy")) == 2


@pytest.mark.slow
def test_what_is_pressed_during_training_acts_on_the_step_that_was_shown(configure, runs):
    trainer = trained(config := configure(output=runs / "toy", sample_every=1, steps=4), steps=2)
    shown = inputs_of(explorer := Explorer(trainer.gallery))
    (export,) = (button for label, button in shown.items() if label.startswith("Export"))
    trainer.run()
    cells.refresh_views()
    # Only now does the kernel read what the browser sent.
    shown["Step"].value = 1
    export.click(), shown["Generate"].click()
    assert [name[:15] for name in exports_in(runs / "toy")] == ["toy-step-000001"] * 2
    assert [path.name[:11] for path in runs.glob("toy/trials/*")] == ["step-000001"]

    fill_in(explorer, Step=4)
    shown = inputs_of(explorer)
    (export,) = (button for label, button in shown.items() if label.startswith("Export"))
    trainer = trained(config.replace(back_to_step=1, learning_rate=0.5))
    cells.refresh_views()
    export.click(), shown["Generate"].click()
    assert text_of(explorer).count("no longer has the step") == 2 and len(exports_in(runs / "toy")) == 2


def test_a_press_that_arrives_beside_a_running_cell_waits_for_it(saved_run, configure, tmp_path):
    saved_run(sample_every=2)
    explorer = Explorer(nbkit.Review(tmp_path / "run").gallery)

    def press():
        fill_in(explorer, Step=2)
        click(explorer, "Export step 2")
        fill_in(explorer, Step=4)

    cells._cell_starts()
    (thread := threading.Thread(target=press)).start()
    thread.join()
    early = exports_in(tmp_path / "run")
    cells._cell_ends()
    assert not early and [name[:15] for name in exports_in(tmp_path / "run")] == ["run-step-000002"] * 2


def test_generate_follows_each_option_of_a_prompt_as_the_gallery_does(configure, runs):
    prompts = ["a toy --d 7 --w 48 --h 24 --s 2 --l 3 --n ugly --ss euler_a", "a toy --d 9 --l 1"]
    settings = {"sample_negative_prompt": "blurry", "sample_width": 40, "sample_height": 16, "sampler": "ddim"}
    trainer = trained(configure(output=runs / "toy", steps=1, sample_prompts=prompts, **settings))
    expected, explorer = trainer.validate(), Explorer(trainer.gallery)
    for prompt in prompts:
        fill_in(explorer, Seed="5", **{"Try a prompt": prompt})
        click(explorer, "Generate")
    assert [Image.open(path).tobytes() for path in sorted(runs.glob("toy/trials/*"))] == [
        Image.open(path).tobytes() for path in sorted(runs.glob("toy/samples/*"))
    ]
    assert [sample.seed for sample in expected] == [7, 9] and "(seed 7, 48 x 24, euler_a" in text_of(explorer)
    assert inputs_of(explorer)["Seed"].disabled and not inputs_of(explorer)["Width"].disabled


@pytest.mark.slow
@pytest.mark.each_version
def test_the_open_widgets_are_few_however_often_the_cells_run(configure, runs, monkeypatch):
    monkeypatch.setattr("nbkit.notebook.explorer.MOST_ROWS", 2)
    monkeypatch.setattr(parts, "MOST_VIEWS", 2)
    opened = []
    monkeypatch.setattr(ipywidgets.Widget, "_widget_construction_callback", opened.append)
    trainer, counts = trained(config := configure(output=runs / "toy", steps=9), steps=1), []
    for seed in range(5):
        nbkit.Form(), nbkit.read_data(config)._repr_mimebundle_(), nbkit.Review()
        explorer = Explorer(trainer.gallery)
        trainer.step()
        cells.refresh_views()
        fill_in(explorer, Seed=str(seed))
        click(explorer, "Generate"), click(explorer, f"Export step {trainer.global_step}")
        counts.append(sum(bool(widget.comm) for widget in opened))
    assert counts[3] == counts[4] < 700
    assert all(each.comm and each.layout.comm for each in widgets_in(explorer, with_hidden=True))

    views = [parts.panel(parts.row(), key=("gallery", number)) for number in range(parts.MOST_VIEWS)]
    assert all(view.comm for view in views) and not any(each.comm for each in widgets_in(explorer, with_hidden=True))


def test_runs_side_by_side(configure, runs, monkeypatch):
    trained(configure(output=runs / "<b>slow", steps=2, sample_every=2, sample_prompts=["shared", "its own"]))
    trained(configure(output=runs / "fast", steps=3, sample_every=3, sample_prompts="shared", learning_rate=0.05))
    drawn = []
    monkeypatch.setattr(FigureCanvasAgg, "print_png", lambda canvas, *_, **__: drawn.append(canvas.figure.axes[0]))
    choose(review := nbkit.Review(), "+ <b>slow (finished)")
    assert [line.get_xdata()[-1] for line in drawn[0].lines] == [3, 2]
    text = text_of(review)
    assert (
        "fast, step 3\n<b>slow, step 2\nshared (" in text and "its own (" not in text and "<b>" not in html_of(review)
    )
    assert "learning_rate\n0.05\n0.01" in text and "\nrank\n" not in text
    click(review, "Stop comparing")
    assert "learning_rate" not in text_of(review)


def test_the_latest_run_is_the_last_trained_and_a_lost_one_leaves_the_list_usable(shared_run, runs, capsys):
    for age, name in enumerate(("damaged", "latest", "exported", "deleted")):
        for path in shutil.copytree(shared_run()[0], runs / name).glob("checkpoints/*"):
            if name == "damaged":
                path.write_bytes(path.read_bytes()[:-1] + b"?")
            os.utime(path, (1000 - age,) * 2)
    nbkit.Review("exported").export()
    review = nbkit.Review()
    assert review.config.output == str(runs / "latest") and "damaged cannot be opened" in capsys.readouterr().out
    shutil.rmtree(runs / "deleted")
    for label, message in (
        ("deleted (finished)", "no run folder"),
        ("damaged (finished)", "no whole"),
        ("+ damaged (finished)", "no whole"),
    ):
        choose(review, label)
        assert message in text_of(review) and review.config.output == str(runs / "latest")
    choose(review, "exported (finished)")
    shutil.rmtree(runs / "exported")
    assert nbkit.Review().config.output == str(runs / "latest")
