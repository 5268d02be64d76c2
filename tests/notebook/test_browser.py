"""The real widgets, in Chromium, against a real Jupyter server."""

import filecmp
import os
import re
import shutil
import zipfile

import nbformat
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import nbkit
from tests.support.jupyter import CHROMIUM, PROJECT, opened, served
from tests.support.widgets import picture

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]
# Safe in a file's name too.
AWKWARD = "<img src=x onerror=document.title=1> $a_1$ <b>猫 مرحبا"


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def url_of(tmp_path, work):
    (tmp_path / "home").mkdir()
    shutil.copytree(PROJECT / "notebooks", work, ignore=shutil.ignore_patterns("runs"), dirs_exist_ok=True)
    with served(work, tmp_path / "home") as url_of:
        yield url_of


def notebook_of(work, *sources):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    cells = [*map(nbformat.v4.new_code_cell, sources)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), work / "own.ipynb")
    return "own.ipynb"


def unfold(view, *titles):
    for title in titles:
        view.get_by_text(title, exact=True).click()


def press(view, label):
    view.get_by_role("button", name=label).click()


def rename(form, name):
    form.get_by_label("Run name").fill(name)
    form.get_by_label("Run name").blur()
    expect(form).to_contain_text(f"runs/{name}")


def upload(form, **files):
    """The keywords are the files' names, with _ for the dot."""
    sent = [{"name": name.replace("_", "."), "mimeType": "", "buffer": content} for name, content in files.items()]
    expect(form.locator("input[type=file]")).to_be_enabled()
    form.locator("input[type=file]").set_input_files(sent)


def choose(view, option):
    view.locator("select").filter(has_text=option).first.select_option(label=option)


def shorten_the_demo(work, steps=1):
    (run := work / "runs/demo").mkdir(parents=True)
    settings = f'model = "demo"\ndata = "demo"\nsteps = {steps}\nsample_steps = 2\nsample_every = 1'
    (run / "nbkit.toml").write_text(settings)
    return run


def saved_with(notebook, path, text):
    notebook.save()
    while text not in path.read_text():
        notebook.page.wait_for_timeout(200)
    return nbformat.read(path, 4)


@pytest.mark.each_version
def test_what_is_entered_survives_renames_switches_and_a_restart(url_of, work, tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "more.zip", "w") as file:
        file.writestr("zipped.png", picture("navy"))
    with opened(
        url_of(notebook_of(work, "import nbkit; form = nbkit.Form()", "nbkit.read_data(form.config)"))
    ) as notebook:
        form, preview = map(notebook.output, ("nbkit.Form(", "read_data("))
        notebook.run_all()
        expect(preview).to_contain_text("Photos of demo")
        assert all(form.locator("select:visible").evaluate_all("all => all.map(each => each.selectedOptions[0]?.text)"))

        upload(form, a_png=picture("red"), b_png=picture("green"), c_png=picture("blue", (20, 20)))
        expect(form).to_contain_text("Uploaded 3 files")
        rename(form, "toy")
        upload(form, d_png=picture("pink"), notes_pdf=b"%PDF-1.4", bad_zip=b"PK", more_zip=archive.read_bytes())
        for said in (
            "Uploaded 2 files",
            "notes.pdf was not kept",
            "bad.zip",
            "cannot learn your photos",
            "Without one",
        ):
            expect(form).to_contain_text(said)
        form.get_by_label("Trigger prompt").fill("sks toy")
        with notebook.without_timers():
            upload(form, a_txt=b"a red toy")
            expect(form).to_contain_text("Uploaded 1 file")

        press(preview, "Show its photos")
        expect(preview).to_contain_text("5 images")
        cards = preview.locator(".nbkit-cards > *")
        card = {name: cards.filter(has_text=f"{name}.png") for name in ("a", "c", "zipped")}
        press(card["zipped"], "Drop")
        expect(preview).to_contain_text("4 images")
        rename(form, "duck")
        expect(preview).to_contain_text("Photos of duck")
        card["c"].locator("textarea").fill("a small toy")
        card["c"].locator("textarea").blur()
        expect(card["c"]).to_contain_text(re.compile("too small.*Caption saved", re.DOTALL))
        unfold(preview, "Edit all captions")
        preview.get_by_label("Word").fill("toy")
        preview.get_by_label("Replacement").fill("duck")
        press(preview, "Replace in all")
        expect(preview).to_contain_text("captions changed")

        press(form, "New run")
        expect(form.get_by_label("Trigger prompt")).to_have_value("")
        form.get_by_label("Photos", exact=True).fill("Pictures/toy")
        expect(form).to_contain_text("Fix this before training: Photos.")
        choose(form, "duck (not started)")
        expect(form.get_by_label("Trigger prompt")).to_have_value("sks toy")

        notebook.restart()
        expect(form.get_by_label("Trigger prompt")).to_be_hidden()
        notebook.run_all()
        expect(form.get_by_label("Run name")).to_have_value("duck")
        expect(form.get_by_label("Trigger prompt")).to_have_value("sks toy")
        expect(preview).to_contain_text("4 images")
        expect(card["a"].locator("textarea")).to_have_value("a red duck")
        expect(card["c"].locator("textarea")).to_have_value("a small duck")
        press(card["zipped"], "Bring back")
        expect(preview).to_contain_text("5 images")

        # Shift+Enter runs the cell again, while the last keys are still on their way.
        card["zipped"].locator("textarea").press_sequentially("typed in haste")
        notebook.page.keyboard.press("Shift+Enter")
        notebook.wait_until_idle()
        notebook.run("read_data(")
        notebook.wait_until_idle()
        expect(card["zipped"].locator("textarea")).to_have_value(re.compile("typed in haste"))
        form.get_by_label("Run name").fill("")
        form.get_by_label("Run name").press_sequentially("goose")
        notebook.page.keyboard.press("Shift+Enter")
        expect(form).to_contain_text("runs/goose")


@pytest.mark.each_version
def test_run_all_ends_in_a_download_and_the_saved_notebook_needs_no_kernel(url_of, work):
    run = shorten_the_demo(work, steps=3)
    with opened(url_of("train_lora.ipynb")) as notebook:
        form, training, gallery, export = map(
            notebook.output, ("nbkit.Form(", "trainer.run(", "trainer.gallery", "trainer.download(")
        )
        notebook.run_all()
        expect(export).to_contain_text("Trigger words")
        expect(training).to_contain_text("step 3 of 3, finished")
        suggested = re.search(r"Suggested: step (\d)", gallery.inner_text())[1]
        expect(export).to_contain_text(f"step {suggested} of demo, which the gallery suggests")
        with notebook.without_timers():
            name, path = notebook.download(export.get_by_role("button", name="Download").first)
        assert name == f"demo-step-00000{suggested}-kohya-fp16.safetensors"
        assert filecmp.cmp(path, run / "exports" / name, shallow=False)

        gallery.get_by_label("Negative prompt").fill("blurry")
        gallery.get_by_label("Width").fill("48")
        choose(gallery, "euler_a")
        gallery.get_by_role("button", name="Generate").dblclick()
        expect(gallery).to_contain_text("48 x 64, euler_a, negative: blurry")
        first_made = {path: path.stat().st_mtime_ns for path in run.glob("trials/*")}
        notebook.wait_until_idle()
        assert len(first_made) == 1 and first_made == {path: path.stat().st_mtime_ns for path in run.glob("trials/*")}
        expect(gallery).to_contain_text(f"Step {suggested} ★ (chosen)")
        assert gallery.inner_text().count("negative: blurry") == 1

        unfold(form, "More settings", "Adapter")
        form.get_by_label("rank", exact=True).fill("2")
        expect(form).to_contain_text("demo cannot carry on from step 3 with another rank")
        saved = saved_with(notebook, work / "train_lora.ipynb", "Trigger words")

    # Without its signature, a copy is untrusted.
    saved.cells[0].source += " A copy."
    for cell in saved.cells:
        cell.metadata.pop("trusted", None)
    saved.metadata.kernelspec.name = "absent"
    nbformat.write(saved, work / "copy.ipynb")
    with opened(url_of("copy.ipynb"), has_kernel=False) as notebook:
        form, training, gallery = map(notebook.output, ("nbkit.Form(", "trainer.run(", "trainer.gallery"))
        expect(form).to_contain_text("Run name")
        expect(gallery.get_by_text("negative: blurry")).to_be_visible()
        for view in (training, gallery):
            expect(view).to_contain_text("Training loss")
            widths = view.locator("img").evaluate_all("all => all.map(each => each.naturalWidth)")
            assert len(widths) >= 5 and all(widths)
        assert not re.search("(?i)error displaying|loading widget|failed to display", notebook.page.inner_text("body"))


def test_review_follows_the_chosen_run_and_compares_runs(url_of, work, configure):
    for name, rate in (("first", 0.01), ("second", 0.02), ("gone", 0.03)):
        nbkit.Trainer(configure(output=work / "runs" / name, steps=2, sample_every=1, learning_rate=rate)).run()
    with opened(url_of("review.ipynb")) as notebook:
        review, gallery, export = map(notebook.output, ("nbkit.Review(", "run.gallery", "run.download("))
        notebook.run_all()
        expect(export).to_contain_text("gone-step-")
        choose(review, "first (finished)")
        expect(export).to_contain_text("the notebook has turned to first")
        expect(export.get_by_role("button", name="Download")).to_have_count(0)
        expect(gallery).to_contain_text("Compare the steps of first")
        press(gallery, "Export step")
        expect(gallery).to_contain_text("first-step-")
        shutil.rmtree(work / "runs/gone")
        choose(review, "gone (finished)")
        expect(review).to_contain_text(re.compile("no run .*gone|gone.* no run"))
        choose(review, "+ second (finished)")
        expect(review).to_contain_text(re.compile(r"learning_rate\s*0.01\s*0.02"))
        expect(review).to_contain_text("Training loss, smoothed")
        assert review.inner_text().count("Settings that differ") == 1
        saved_with(notebook, work / "review.ipynb", "Settings that differ")


def test_a_reloaded_tab_follows_the_training_and_keeps_its_controls(url_of, work):
    # More than Jupyter takes in one message.
    (large := work / "large.safetensors").write_bytes(os.urandom(20_000_000))
    button = "from pathlib import Path; from nbkit.notebook.download import DownloadButton\n"
    button += f"DownloadButton(Path('{large.name}'), '').widget"
    run = shorten_the_demo(work, steps=5000)
    (run / "nbkit.toml").write_text((run / "nbkit.toml").read_text().replace("every = 1", "every = 2000"))
    # On a loaded machine the dashboard would update seldom.
    first = "import nbkit.notebook.display; nbkit.notebook.display.SHARE_OF_TIME = 0.1; form = nbkit.Form()"
    two_runs = "for output in ('other', form.config.output):\n"
    two_runs += "    (trainer := nbkit.Trainer(form.config.replace(output=output))).run(steps=2)"
    cells = first, "nbkit.read_data(form.config)", button, two_runs, "trainer.gallery", "trainer.run()"
    with opened(url_of(notebook_of(work, *cells))) as notebook:
        form, both, gallery, training = map(notebook.output, ("Form(", "for output", "trainer.gallery", "run()"))
        notebook.run_all()
        expect(training).to_contain_text("of 5000, training")
        expect(both).to_contain_text(re.compile("other: step 2 of 5000, paused.*demo: step 2 of 5000, paused", re.S))
        press(gallery, "Export step 2")
        saved_with(notebook, work / "own.ipynb", "of 5000, training")
        notebook.page.reload()
        expect(training).to_contain_text("of 5000, training")
        expect(training).not_to_contain_text(re.search(r"step \d+ of 5000", training.inner_text())[0])
        notebook.interrupt()
        expect(training).to_contain_text("Paused at step")
        step = re.search(r"Paused at step (\d+)", training.inner_text())[1]
        expect(gallery).to_contain_text("demo-step-000002-kohya")
        assert len(list(run.glob("exports/*"))) == 2

        # What was saved says that it is training, and has the widgets from before this cell ran again.
        notebook.run("trainer.gallery")
        notebook.wait_until_idle()
        notebook.page.reload()
        expect(training).to_contain_text(f"step {step} of 5000, paused")
        expect(form).to_contain_text(f"resuming at step {step}")
        press(gallery, f"Export step {step}")
        name, _ = notebook.download(gallery.get_by_role("button", name="Download").first)
        assert name.startswith(f"demo-step-{int(step):06}") and "up to step 2\n" not in gallery.inner_text()
        name, path = notebook.download(notebook.page.get_by_role("button", name="Download (20.0MB)"))
        assert name == large.name and filecmp.cmp(path, large, shallow=False)


def test_from_the_form_through_a_lost_kernel_to_the_export(url_of, work, tmp_path):
    # Together they are more than Jupyter takes in one message.
    photos = [tmp_path / f"{name}.png" for name in ("a", "b", AWKWARD)]
    for seed, path in enumerate(photos):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (1100, 1200, 3), dtype=np.uint8)).save(path)
    run = work / "runs/toy"
    shorten_the_demo(work)

    with opened(url_of("train_lora.ipynb")) as notebook:
        form, data, training, gallery, export = map(
            notebook.output, ("nbkit.Form(", "read_data(", "trainer.run(", "trainer.gallery", "trainer.download(")
        )
        notebook.run_all()
        expect(export).to_contain_text("demo-step-000001-kohya")

        rename(form, "toy")
        form.get_by_label("Trigger prompt").fill(AWKWARD)
        form.locator("input[type=file]").set_input_files(photos)
        expect(form).to_contain_text("Uploaded 3 files")
        assert {path.name: path.read_bytes() for path in run.parent.glob("uploads/*/photos/*")} == {
            path.name: path.read_bytes() for path in photos
        }
        unfold(form, "More settings", "Gallery and trackers")
        form.get_by_label("sample_every").fill("40")
        form.get_by_label("steps", exact=True).fill("many")
        expect(form).to_contain_text("steps cannot be 'many'")
        notebook.run_all()
        expect(notebook.page.get_by_text("nbkit.Error: steps cannot be 'many'")).to_have_count(1)
        notebook.wait_until_idle()
        assert not (run / "nbkit.toml").exists() and "Traceback" not in data.inner_text()

        unfold(form, "More settings")
        form.get_by_label("steps", exact=True).fill("160")
        expect(form).to_contain_text("A new run")
        notebook.run_all()
        expect(training).to_contain_text(re.compile(r"toy: step [1-9]\d* of 160, training"))
        notebook.interrupt()
        expect(training).to_contain_text("Paused at step")
        paused_at = re.search(r"Paused at step (\d+)", training.inner_text())[1]
        notebook.wait_until_idle()
        expect(form).to_contain_text(f"toy: resuming at step {paused_at} of 160")
        assert not list(run.glob("exports/*")) and "Download" not in export.inner_text()
        data.locator(".nbkit-cards textarea").nth(1).fill("a typed caption")
        data.locator(".nbkit-cards textarea").nth(1).blur()
        expect(data).to_contain_text("Caption saved")
        assert "a typed caption" in (run / "captions.jsonl").read_text()

        notebook.restart()
        notebook.clear()
        notebook.run_all()
        expect(form).to_contain_text(f"toy: resuming at step {paused_at} of 160")
        expect(export).to_contain_text(re.compile(r"toy-step-\d+-kohya"))
        expect(training).to_contain_text(f"carries on from step {paused_at} of 160")
        expect(training).to_contain_text("step 160 of 160, finished")

        handle = gallery.locator(".noUi-handle, .ui-slider-handle").first
        for key in ["ArrowLeft"] * 4 + ["ArrowRight"] * 2:
            handle.press(key)
            notebook.wait_until_idle()
        gallery.get_by_role("button", name="Export step 80").click()
        expect(gallery).to_contain_text("toy-step-000080-kohya")
        assert len(list(run.glob("exports/toy-step-000080*"))) == 2

        for view in (data, training, gallery):
            expect(view).to_contain_text(AWKWARD)
            assert not view.locator("img[src=x], b, .MathJax, mjx-container").count()
        saved = saved_with(notebook, work / "train_lora.ipynb", "toy-step-")

    outputs = {cell.id: cell.get("outputs") for cell in saved.cells}
    assert [output.output_type for output in outputs["train"]].count("display_data") == 1
    assert outputs["gallery"][0].data["text/html"].count("image/jpeg") == 5 * 3
