"""Short runs on the laboratory's models. The benchmark changes klein's prompt length, so it gets its own process."""

import re
import subprocess
import sys

import pytest

import nbkit
from benchmarks.quality.tasks import five
from nbkit import events
from nbkit.__main__ import main
from nbkit.notebook.dashboard import Dashboard

UNET = "benchmarks/quality/weights/unet"


@pytest.mark.slow
@pytest.mark.longest
def test_the_judge_sees_a_slider_move_one_thing(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "benchmarks.quality", "slider", "--models=flow", "--seeds=1", "--output", tmp_path]
    printed = subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath)
    assert re.findall(r"\((met|MISSED)\)", printed) == ["met", "met"], printed
    assert (tmp_path / "flow-slider-0.png").is_file()


@pytest.mark.slow
def test_a_run_on_one_background_sees_itself_go_too_far(tmp_path, pytestconfig, capsys):
    settings = five("tuning", 0).write(tmp_path) | {"model": pytestconfig.rootpath / UNET, "output": tmp_path / "run"}
    settings |= {"steps": 40, "batch_size": 4, "learning_rate": 4e-3, "preservation": 0, "sample_every": 40}
    dashboard = Dashboard()
    with events.redirected(dashboard.take):
        (trainer := nbkit.Trainer(nbkit.Config(**settings, sample_steps=4, sample_guidance=2))).run()
    gallery = trainer.gallery
    first, last = ([each for each in gallery if each.step == step] for step in (0, 40))
    assert (first[0].obedience, first[0].drift) == (pytest.approx(1), 0)
    assert last[0].obedience < 0.7 and last[0].drift > 0.2
    assert last[0].nearness > first[0].nearness + 0.2 and last[2].nearness is None
    assert gallery.suggested.strength == 0.85
    assert "overrides the prompt" in dashboard.html()

    assert main(["check", "--run", str(tmp_path / "run/checkpoints")])
    assert "not a run's folder" in capsys.readouterr().err
    assert main(["check", "--run", str(tmp_path / "run")]) == 0
    printed = capsys.readouterr().out
    assert f"| {last[0].obedience:.4f}" in printed and "overrides the prompt" in printed
    assert "sks" not in printed and str(tmp_path) not in printed and str(pytestconfig.rootpath) not in printed
