import io
import re
import sys

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

import nbkit
from nbkit.events import redirected
from nbkit.notebook import display
from nbkit.notebook.display import Page
from nbkit.notebook.figures import smoothed_losses
from nbkit.storage.history import StepRecord
from tests.support.widgets import text_of


@pytest.fixture
def pages(monkeypatch):
    """Every state of the display, with none left out for the sake of speed."""
    monkeypatch.setattr(display, "SECONDS_BETWEEN_UPDATES", 0)
    monkeypatch.setattr(display, "SHARE_OF_TIME", 1e9)
    shown = []
    with redirected(Page(lambda dashboard: shown.append(dashboard.html()))):
        yield shown


@pytest.fixture
def charts(monkeypatch):
    """The axes of each chart that is drawn."""
    drawn, print_png = [], FigureCanvasAgg.print_png

    def record(canvas, *arguments, **options):
        drawn.append(canvas.figure.axes[0])
        print_png(canvas, *arguments, **options)

    monkeypatch.setattr(FigureCanvasAgg, "print_png", record)
    return drawn


def test_it_shows_each_phase_and_where_the_run_stands(configure, pages):
    config = configure(steps=14, sample_every=7, checkpoint_every=4, class_prompt="a toy", class_images=1)
    trainer = nbkit.Trainer(config)
    trainer.run(steps=12)
    everything, last = text_of(" ".join(pages)), text_of(pages[-1])
    for phase in ("Reading images", "Encoding images", "Encoding text", "Loading the unet", "Generating class images"):
        assert phase in everything
    assert re.search(r"Generating samples: \d+%", everything) and "Generating samples" not in last
    assert "run: step 12 of 14, paused" in last and "Step 7" in last
    for fact in (r"Time left\n\d+ s", r"Learning rate\n0.01", r"RAM\n\d", r"Safe checkpoint\nstep 12", r"smoothed\n\d"):
        assert re.search(fact, last)


@pytest.mark.slow
def test_the_curves_span_earlier_runtimes_and_the_number_is_where_the_curve_ends(configure, pages, charts):
    nbkit.Trainer(config := configure(steps=14, sample_every=4)).run(steps=12)
    nbkit.Trainer(config).run()
    validation, _obedience, _drift, _nearness, loss, rate = charts[-6:]
    raw, smoothed, checkpoints = loss.lines
    assert list(raw.get_xdata()) == list(rate.lines[0].get_xdata()) == list(range(1, 15))
    assert list(checkpoints.get_xdata()) == [12, 14] and list(validation.lines[0].get_xdata()) == [0, 4, 8, 12, 14]
    assert smoothed.get_ydata()[-1] == pytest.approx(sum(raw.get_ydata()[-10:]) / 10)
    assert f"Loss, smoothed\n{smoothed.get_ydata()[-1]:.4f}" in text_of(pages[-1]) and "Before training" in pages[-1]


def test_a_second_run_on_one_page_has_its_own_curves(configure, pages, charts, tmp_path):
    for name, rate in (("first", 0.01), ("second", 0.02)):
        nbkit.Trainer(configure(output=tmp_path / name, steps=2, learning_rate=rate)).run()
    assert "second: step 2 of 2, finished" in text_of(pages[-1]) and list(charts[-1].lines[0].get_ydata()) == [0.02] * 2


def test_the_smoothed_loss_is_a_running_mean_of_bounded_length():
    history = [StepRecord(step, float("nan") if step % 1000 == 1 else step, 1e-4) for step in range(1, 100_001)]
    curve = smoothed_losses(history)
    assert 300 < len(curve) <= 400 and curve[100_000] == pytest.approx(97_500, abs=5)


def test_updates_are_few_however_many_steps_there_are(configure, monkeypatch):
    monkeypatch.setattr(display, "SECONDS_BETWEEN_UPDATES", 3600)
    trainer, shown = nbkit.Trainer(configure(steps=20)), []
    with redirected(Page(lambda dashboard: shown.append(dashboard.text()))):
        trainer.run()
    assert len(shown) <= 3 and "Step 20 of 20" in shown[-1]


def test_a_terminal_gets_a_plain_bar(configure, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := type("Terminal", (io.StringIO,), {"isatty": lambda _: True})())
    nbkit.Trainer(configure()).run()
    assert re.search(r"Training: +\d+%\|.*\| \d/6", terminal.getvalue())
