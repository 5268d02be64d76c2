import gc
import shutil
import weakref

import pytest

import nbkit
from nbkit.ui.explorer import Explorer
from tests.support.widgets import choose, click, fill_in, html_of, inputs_of, text_of, widgets_in

pytestmark = pytest.mark.usefixtures("runs")


def trained(config, steps=None):
    (trainer := nbkit.Trainer(config)).run(steps)
    return trainer


def exports_in(folder):
    return sorted(path.name for path in folder.glob("exports/*"))


def test_it_opens_on_the_suggested_step_and_exports_the_one_that_is_chosen(configure, runs):
    trainer = trained(configure(output=runs / "toy", sample_every=2))
    explorer = Explorer(gallery := trainer.gallery)
    assert f"Export step {gallery.suggested.step}" in inputs_of(explorer)
    assert gallery.suggested.reason in text_of(gallery._repr_html_())
    fill_in(explorer, Step=2, Beside=6)
    headings = [line.rstrip(" ★") for line in text_of(explorer).split("\n") if line.startswith(("Step", "Before"))]
    assert [heading.strip() for heading in headings][-2:] == ["Step 2", "Step 6"] and "Before training" in text_of(
        explorer
    )
    click(explorer, "Export step 2")
    assert exports_in(runs / "toy") == ["toy-step-000002-kohya-fp16.safetensors", "toy-step-000002.safetensors"]
    assert "ComfyUI" in text_of(explorer)
    fill_in(explorer, Step=0)
    assert inputs_of(explorer)["Step 0 has no weights to export"].disabled


def test_a_paused_run_tries_a_prompt_and_sweeps_the_strength(configure, runs):
    trainer = trained(configure(output=runs / "toy", sample_every=4), steps=2)
    fill_in(explorer := Explorer(trainer.gallery), **{"Try a prompt": "<i>new</i>", "Seed": "7"})
    click(explorer, "Sweep the strength")
    assert "<i>new</i> (seed 7)" in text_of(explorer) and "<i>" not in html_of(explorer)
    assert "Strength 0.5" in text_of(explorer) and len(list(runs.glob("toy/trials/*.png"))) == 5
    assert "Drawn with step 2" in text_of(explorer) and "Export step 2" in inputs_of(explorer)
    fill_in(explorer, Seed="x")
    click(explorer, "Draw")
    assert "must be a whole number" in text_of(explorer)


def test_it_keeps_no_trainer_alive_and_still_exports(configure, runs):
    trainer = trained(configure(output=runs / "toy", sample_every=6))
    explorer, reference = Explorer(trainer.gallery), weakref.ref(trainer)
    del trainer
    gc.collect()
    assert reference() is None
    click(explorer, "Export step 6")
    assert len(exports_in(runs / "toy")) == 2


def test_review_opens_the_latest_run_or_any_other_and_browses_without_a_model(configure, model_copy, runs, tmp_path):
    trained(configure(model=(model := model_copy("sd1")), output=tmp_path / "elsewhere", steps=1, sample_every=1))
    trained(configure(output=runs / "older", steps=2, sample_every=2))
    trained(configure(output=runs / "toy", sample_every=3))
    shutil.rmtree(model)
    review = nbkit.Review()
    explorer = Explorer(review.gallery)
    assert review.gallery.steps == [0, 3, 6] and "Draw" not in inputs_of(explorer)

    choose(review, "older (finished)")
    assert review.gallery.steps == nbkit.Review().gallery.steps == [0, 2]
    fill_in(explorer, Step=3)
    click(explorer, "Export step 3")
    assert len(exports_in(runs / "toy")) == 2 and not exports_in(runs / "older")

    (typed,) = (widget for widget in widgets_in(review) if "folder" in getattr(widget, "placeholder", ""))
    typed.value = "nowhere"
    assert "There is no run folder" in text_of(review) and review.global_step == 2
    typed.value = str(tmp_path / "elsewhere")
    assert review.gallery._repr_html_().count("image/jpeg") == 2 and review.global_step == 1
