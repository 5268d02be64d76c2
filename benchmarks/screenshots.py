"""Run train_lora on the demo in JupyterLab, and write a PNG of every view: light and dark, wide and narrow."""

import argparse
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Locator, expect

from nbkit import Config, Trainer
from tests.support.jupyter import PROJECT, Notebook, opened, served

THEMES = {"light": "JupyterLab Light", "dark": "JupyterLab Dark"}
WIDTHS = {"wide": 1200, "narrow": 420}
# The views show the run's folder, so it has a plain name.
WORK = Path(tempfile.gettempdir(), "notebooks")
WITHOUT_WARNINGS = ".jp-OutputArea-child:has([data-mime-type$=stderr]) { display: none !important; }"


def shoot(folder: Path, **views: Locator) -> None:
    page = next(iter(views.values())).page
    for theme, title in THEMES.items():
        page.evaluate("theme => jupyterapp.commands.execute('apputils:change-theme', {theme})", title)
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", title)
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        for size, width in WIDTHS.items():
            for name, view in views.items():
                # The notebook scrolls within the window, so a view has to fit in that. Its height follows the width.
                for _ in range(2):
                    page.set_viewport_size({"width": width, "height": view.evaluate("e => e.offsetHeight") + 400})
                    page.wait_for_timeout(300)
                view.evaluate("e => e.scrollIntoView({block: 'center'})")
                view.screenshot(path=folder / f"{name}-{theme}-{size}.png")
    page.set_viewport_size({"width": WIDTHS["wide"], "height": 1000})


@contextmanager
def running(url: str) -> Iterator[Notebook]:
    with opened(url) as notebook:
        notebook.page.evaluate("jupyterapp.shell.collapseLeft()")
        notebook.run_all()
        yield notebook


def train_lora(notebook: Notebook, folder: Path) -> None:
    cells = ("nbkit.Form(", "read_data(", "trainer.run(", "trainer.gallery", "trainer.download(")
    form, preview, dashboard, gallery, export = map(notebook.output, cells)
    style = notebook.page.add_style_tag(content=WITHOUT_WARNINGS)
    expect(preview).to_contain_text("→")
    shoot(folder, form=form, preview=preview)
    expect(dashboard).to_contain_text(re.compile(r"step [23]\d\d of \d+, training"))
    shoot(folder, dashboard=dashboard)

    expect(export).to_contain_text("kohya")
    gallery.get_by_role("button", name="Sweep the strength").click()
    expect(gallery).to_contain_text("strength 1.25")
    shoot(folder, finished=dashboard, gallery=gallery, export=export)

    for title in ("More settings", "Adapter", "Paste a command or a config", "As Python and TOML"):
        form.get_by_text(title, exact=True).click()
    shoot(folder, code=form.locator(".widget-html").last)
    form.get_by_label("rank", exact=True).fill("many")
    expect(form).to_contain_text("Fix this")
    shoot(folder, mistake=form)
    style.evaluate("e => e.remove()")  # It would hide an error too.
    notebook.run_all()
    expect(preview).to_contain_text("nbkit.Error")
    shoot(folder, error=preview)


def review(notebook: Notebook, folder: Path) -> None:
    expect(notebook.output("run.download(")).to_contain_text("kohya")
    chooser = notebook.output("nbkit.Review(")
    chooser.locator("select").last.select_option(index=1)
    expect(chooser).to_contain_text("Settings that differ")
    shoot(folder, review=chooser)
    notebook.restart()
    shoot(folder, restarted=chooser)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    (folder := parser.parse_args().folder).mkdir(parents=True, exist_ok=True)
    shutil.copytree(PROJECT / "notebooks", WORK, ignore=shutil.ignore_patterns("runs"))
    try:
        with tempfile.TemporaryDirectory() as home, served(WORK, Path(home)) as url_of:
            with running(url_of("train_lora.ipynb")) as notebook:
                train_lora(notebook, folder)
            Trainer(Config(model="demo", data="demo", output=WORK / "runs/short", steps=120, rank=4)).run()
            with running(url_of("review.ipynb")) as notebook:
                review(notebook, folder)
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
