"""A full fine-tune on a Drive that cannot hold its whole checkpoints."""

import re
import shutil
import time
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import nbkit
from nbkit.storage.budget import Content, Needs, Sizes
from tests.support.checks import checkpoints_in, same_bits, saved_steps

# In bytes, at fp32: SD 1.5's UNet, and its whole pipeline.
UNET, PIPELINE = 4 * 859_520_964, 4 * 1_066_235_307
GB = 10**9


def needs_of_sd15(steps=800, every=None, step=0, is_saving=False):
    sizes = Sizes(checkpoint=4 * UNET, snapshot=UNET, export=PIPELINE, samples=25 * 10**6, galleries=11)
    files = {Content.WHOLE: sizes.checkpoint, Content.WEIGHTS: UNET, Content.ROUNDED: UNET // 2}
    return Needs(sizes, files, steps, every, step, is_saving, most_at_once=None)


@pytest.mark.parametrize(
    ("free", "content", "spacing", "export"),
    [
        (47, "whole", 267, PIPELINE),
        (19, "weights", 200, PIPELINE),
        (15, "weights", 267, PIPELINE),
        (13.2, "weights in fp16", 200, PIPELINE),
        (11.5, "weights in fp16", 267, PIPELINE),
        (9.7, "weights in fp16", 400, PIPELINE),
        (7.5, "weights in fp16", 400, PIPELINE // 2),
        (5.3, "weights in fp16", 400, 0),
    ],
)
def test_what_sd15_gets(free, content, spacing, export):
    """An 800-step full fine-tune of SD 1.5 with AdamW, from ample space down to none."""
    plan = needs_of_sd15().plan(int(free * GB))
    assert (plan.content.value, plan.spacing, plan.export, plan.fits) == (content, spacing, export, True)


@given(free=st.integers(0, 200 * GB), steps=st.integers(4, 3000), every=st.none() | st.integers(1, 500))
def test_every_plan_saves_before_the_end_and_fits_if_it_says_so(free, steps, every):
    plan = (needs := needs_of_sd15(steps, every)).plan(free)
    assert plan.spacing < steps or (every and every >= steps)
    on_the_way = (steps - 1) // max(plan.spacing, every or 1) * needs.file_bytes[plan.content]
    assert not plan.fits or on_the_way + UNET + plan.export <= free
    assert plan.fits or free < 5.3 * GB


def test_a_plan_does_not_try_every_spacing(monkeypatch):
    def counted(needs, plan, cost=Needs.cost):
        tried.append(plan)
        assert len(tried) < 200
        return cost(needs, plan)

    tried = []
    monkeypatch.setattr(Needs, "cost", counted)
    assert needs_of_sd15(10**9).plan(int(5.3 * GB)).spacing == 10**9 // 2


@pytest.fixture
def config(configure, drive, monkeypatch):
    """Each reading of the clock is ten minutes later, so that only the space limits the saves."""
    minutes = iter(range(0, 10**9, 10))
    monkeypatch.setattr(time, "monotonic", lambda: 60.0 * next(minutes))
    return configure(output=drive.top / "run", adapter="none", learning_rate=1e-4)


@pytest.fixture(scope="module")
def sizes(model):
    """Of the tiny UNet, and of its pipeline."""
    files = {path.parent.name: path.stat().st_size for path in model("sd1").glob("*/*.safetensors")}
    return SimpleNamespace(unet=files["unet"], pipeline=sum(files.values()))


def held(path):
    tensors = load_file(path)
    dtypes = {tensor.dtype for name, tensor in tensors.items() if name.startswith("weights/")}
    return {name.split("/")[0] for name in tensors} - {"history", "sha256"}, dtypes


WHOLE, WEIGHTS = ({"weights", "optimizer"}, {torch.float32}), ({"weights"}, {torch.float32})
ROUNDED = ({"weights"}, {torch.float16})


@pytest.mark.parametrize("ema", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_full_fine_tune_survives_a_disconnect_and_says_that_it_is_not_exact(config, drive, sizes, ema, capsys):
    drive.limit_to(3.6 * sizes.unet + sizes.pipeline)
    trainer, run = nbkit.Trainer(config := config.replace(ema=ema)), drive.top / "run"
    assert re.search(r"WARNING: .*Resuming from one is not exact.*empty its Trash", capsys.readouterr().out)
    trainer.run()
    assert saved_steps(run) == [2, 4, 6] and all(held(path) == WEIGHTS for path in checkpoints_in(run))
    export = trainer.export()
    assert export.is_relative_to(run) and drive.used_bytes <= drive.quota
    # With an average, that is the result, and so what is kept.
    exported = load_file(next(export.glob("unet/*.safetensors")))
    last = load_file(checkpoints_in(run)[-1])
    assert all(torch.equal(last[f"weights/unet.{name}"], tensor) for name, tensor in exported.items())

    # As if the runtime had ended before step 6.
    shutil.rmtree(export)
    checkpoints_in(run)[-1].write_bytes(b"")
    capsys.readouterr()
    resumed = nbkit.Trainer(config)
    assert re.search(r"Step 4 was kept with only .*not exact", capsys.readouterr().out)
    stored = load_file(checkpoints_in(run)[1])
    assert all(torch.equal(stored[f"weights/{name}"], tensor) for name, tensor in resumed.weights().items())
    resumed.run()
    assert resumed.finished and saved_steps(run)[-1] == 6 and drive.used_bytes <= drive.quota


@pytest.mark.slow
def test_with_less_room_only_the_last_checkpoint_is_in_fp32(config, drive, sizes, capsys):
    drive.limit_to(1.9 * sizes.unet + sizes.pipeline)
    trainer, run = nbkit.Trainer(config), drive.top / "run"
    assert "rounded to fp16" in capsys.readouterr().out
    trainer.run(steps=3)
    assert "holds only the weights in fp16" in capsys.readouterr().out
    resumed = nbkit.Trainer(config)
    assert re.search(r"Step 3 was kept with only its weights, rounded to fp16.*not exact", capsys.readouterr().out)
    assert {tensor.dtype for tensor in resumed.weights().values()} == {torch.float32}
    assert same_bits(resumed.weights(), {name: tensor.half().float() for name, tensor in trainer.weights().items()})
    resumed.run()
    assert [held(path) for path in checkpoints_in(run)] == [ROUNDED, WEIGHTS]
    assert resumed.export().is_relative_to(run) and drive.used_bytes <= drive.quota
    capsys.readouterr()
    resumed.export(step=3)
    assert "step 3 were kept rounded to fp16" in capsys.readouterr().out


@pytest.mark.slow
def test_free_space_is_checked_at_each_save(config, drive, sizes, capsys):
    drive.limit_to(roomy := 100 * sizes.pipeline)
    trainer, run = nbkit.Trainer(config), drive.top / "run"
    trainer.run(steps=1)
    assert "WARNING" not in capsys.readouterr().out
    drive.quota = drive.used_bytes + int(3.6 * sizes.unet + sizes.pipeline)
    trainer.run(steps=1)
    assert re.search(r"WARNING: only .* is free.*not exact.*empty its Trash", capsys.readouterr().out)
    drive.quota = 2 * roomy
    trainer.run(steps=1)
    assert "room for whole checkpoints again" in capsys.readouterr().out
    assert [held(path) for path in checkpoints_in(run)] == [WHOLE, WEIGHTS, WHOLE]


@pytest.mark.slow
def test_pauses_count_though_drive_reports_the_same_free_space(config, drive, sizes, monkeypatch, capsys):
    free = int(3.6 * sizes.unet + sizes.pipeline)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=free, free=free))
    trainer = nbkit.Trainer(config.replace(steps=30))
    for _ in range(2):
        trainer.run(steps=1)
    assert held(trainer.save()) == ROUNDED


@pytest.mark.slow
def test_checkpoint_every_is_widened_before_it_fills_the_drive(config, drive, sizes, capsys):
    drive.limit_to(10.5 * sizes.unet + sizes.pipeline)
    nbkit.Trainer(config.replace(checkpoint_every=1)).run()
    assert "will not fit, so they are 2 steps apart" in capsys.readouterr().out
    assert saved_steps(run := drive.top / "run") == [2, 4, 6] and drive.used_bytes <= drive.quota
    assert all(held(path) == WHOLE for path in checkpoints_in(run))


@pytest.mark.slow
def test_a_drive_that_seems_full_is_tried_all_the_same(config, drive, capsys):
    drive.limit_to(1)
    trainer = nbkit.Trainer(config)
    assert "Not every checkpoint will fit" in capsys.readouterr().out
    trainer.run()
    assert saved_steps(drive.top / "run") == [2, 4, 6]
    # An export can be made again, so it waits on the local disk for room.
    assert not trainer.export().is_relative_to(drive.mount)
    assert re.search("IS NOT TAKING FILES.*empty its Trash", capsys.readouterr().out)


@pytest.mark.slow
def test_an_export_needs_room_for_its_untrained_parts_too(config, drive, sizes):
    (trainer := nbkit.Trainer(config)).run(steps=1)
    drive.limit_to(drive.used_bytes + (sizes.unet + sizes.pipeline) / 2)
    assert not trainer.export().is_relative_to(drive.mount)
    assert trainer.export(precision="fp16").is_relative_to(drive.mount)


@pytest.mark.slow
def test_exporting_again_leaves_the_export_that_drive_has_no_room_to_replace(config, drive, capsys):
    (trainer := nbkit.Trainer(config)).run(steps=1)
    export = trainer.export()
    written_at = (index := export / "model_index.json").stat().st_mtime_ns
    drive.limit_to(drive.used_bytes)
    assert trainer.export() == export and index.stat().st_mtime_ns == written_at
    assert "WARNING" not in capsys.readouterr().out
    next(export.glob("vae/*.safetensors")).write_bytes(b"")
    assert not trainer.export().is_relative_to(drive.mount)
