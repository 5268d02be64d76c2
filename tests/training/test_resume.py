import gc
import random
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import nbkit
from nbkit.model import unload_models
from nbkit.numerics.precision import make_plan
from nbkit.runtime import this_machine
from nbkit.storage.checksummed import read_verified
from tests.support.checks import DENOISERS, calls_to, finished, has_learned, same_bits, saved_steps, snapshot

# Four samples a step from five images, so that most steps end in the middle of an epoch.
BUSY = {"batch_size": 2, "accumulation": 2, "flip": True, "shuffle_tags": True, "noise_offset": 0.1}
BUSY |= {"lr_schedule": "cosine", "lr_warmup_steps": 1, "steps": 3}


@pytest.mark.parametrize(
    ("family", "precision"), [("sd2", "fp16"), pytest.param("klein", "bf16", marks=pytest.mark.slow)]
)
def test_stopping_at_every_step_ends_on_the_same_bits(configure, uninterrupted, family, precision):
    straight = uninterrupted(family, precision=precision, **BUSY)
    for step in range(BUSY["steps"]):
        trainer = nbkit.Trainer(configure(family, precision=precision, **BUSY))
        assert (trainer.global_step, trainer.finished) == (step, False)
        trainer.run(steps=1)
    assert trainer.finished and has_learned(trainer)
    # The checkpoint holds the weights, the optimizer's state, the loss scale and every loss.
    assert same_bits(read_verified(trainer.save())[0], read_verified(straight.save())[0])


@pytest.mark.slow
def test_a_new_process_carries_on_from_a_moved_folder_with_nothing_but_a_checkpoint(configure, uninterrupted, tmp_path):
    nbkit.Trainer(configure(crop="random", **BUSY)).run(steps=2)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    shutil.rmtree(moved / "cache")
    subprocess.run([sys.executable, "-m", "nbkit", "train", moved], check=True)
    resumed = nbkit.Trainer(configure(crop="random", output=moved, **BUSY))
    assert resumed.finished
    assert same_bits(resumed.weights(), uninterrupted(crop="random", **BUSY).weights())


@pytest.mark.slow
def test_other_cells_and_a_run_do_not_disturb_each_other(configure, straight_weights):
    expected = straight_weights()
    torch.manual_seed(123)
    before = torch.get_rng_state(), random.getstate()
    trainer = nbkit.Trainer(configure(sample_every=2))
    trainer.run(steps=2)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    torch.rand(5)
    with torch.no_grad():
        trainer.step()
    trainer.run()
    assert same_bits(trainer.weights(), expected)


def test_another_seed_is_another_run(configure, straight_weights):
    assert not same_bits(finished(configure(seed=1)).weights(), straight_weights())


def models_in_memory(*classes):
    gc.collect()
    models = (item for item in gc.get_objects() if type(item) in classes)
    return sum(model.device.type != "meta" and next(model.parameters()).numel() > 0 for model in models)


@pytest.mark.slow
def test_a_second_trainer_takes_the_place_of_the_first(configure, uninterrupted, tmp_path, monkeypatch):
    unload_models()
    others = models_in_memory(*DENOISERS)  # stock pipelines of earlier tests can linger
    expected = uninterrupted(precision="fp16").weights()
    first = nbkit.Trainer(configure(precision="fp16"))
    with calls_to(*DENOISERS) as calls:  # keeps a reference to the model, as a traceback would
        first.step()
    load, while_loading = DENOISERS[0].from_pretrained, []

    def watched(*args, **kwargs):
        while_loading.append(models_in_memory(*DENOISERS) - others)
        return load(*args, **kwargs)

    monkeypatch.setattr(DENOISERS[0], "from_pretrained", watched)
    second = nbkit.Trainer(configure(precision="bf16", output=tmp_path / "second"))
    second.step()
    first.run()
    assert calls and while_loading == [0, 0]
    assert same_bits(first.weights(), expected)
    assert second.step().step == 2
    assert models_in_memory(*DENOISERS) - others == 1


@pytest.mark.parametrize(("before", "after"), [("fp16", "bf16"), ("fp32", "fp16")])
@pytest.mark.slow
def test_a_run_carries_on_in_another_precision(configure, capsys, before, after):
    nbkit.Trainer(configure(precision=before)).run(steps=3)
    assert finished(configure(precision=after)).global_step == 6
    assert f"precision was '{before}' and is '{after}'" in capsys.readouterr().out


@pytest.mark.parametrize(("done", "outcome"), [(2, "learned on top"), (6, "will NOT learn them")])
def test_other_images_are_pointed_out(configure, photos, capsys, done, outcome):
    nbkit.Trainer(configure()).run(steps=done)
    nbkit.Trainer(configure())
    assert "WARNING" not in capsys.readouterr().out
    (photos / "4.png").rename(photos / "new.png")
    (photos / "0.txt").write_text("another caption")
    assert nbkit.Trainer(configure()).global_step == done
    printed = capsys.readouterr().out
    assert "(added: new.png; removed: 4.png; changed or recaptioned: 0.png)" in printed
    assert outcome in printed
    nbkit.Trainer(configure(data=[photos, "demo"]))
    assert "; removed: 0.png, 4.png)" in capsys.readouterr().out


@pytest.mark.slow
def test_another_gpu_is_noted(configure, monkeypatch, capsys):
    def on(hardware, precision):
        plan = make_plan(precision, "unet", ["text_encoder"], replace(this_machine(), name=hardware))
        monkeypatch.setattr("nbkit.families.base.make_plan", lambda *_: plan)
        nbkit.Trainer(configure()).run(steps=2)
        return capsys.readouterr().out

    on("Tesla T4", "fp16")
    assert "Step 2 ran on Tesla T4 in fp16, and the run carries on with L4 in bf16" in on("L4", "bf16")
    assert "ran on" not in on("L4", "bf16")


@pytest.mark.parametrize("schedule", ["linear", "cosine", "cosine_with_restarts", "polynomial"])
def test_an_extended_run_learns_again_after_its_schedule_ran_out(configure, saved_run, straight_weights, schedule):
    saved_run(lr_schedule="linear")
    before = straight_weights(lr_schedule="linear")
    trainer = nbkit.Trainer(configure(lr_schedule=schedule, steps=9))
    assert trainer.step().learning_rate > 2e-3 and not same_bits(trainer.weights(), before)


def test_new_prompts_and_a_new_interval_just_apply(configure, saved_run, tmp_path):
    saved_run(until=3)
    trainer = finished(configure(sample_prompts="on the moon", sample_every=6, checkpoint_every=1))
    assert [sample.prompt for sample in trainer.gallery] == ["on the moon"]
    assert saved_steps(tmp_path / "run") == [3, 4, 5, 6]


def test_a_finished_run_can_be_extended_at_another_rate(configure, saved_run):
    saved_run()
    record = nbkit.Trainer(configure(steps=8, learning_rate=0.5)).step()
    assert (record.step, record.learning_rate) == (7, 0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rank": 4}, "rank was 2 and is 4"),
        ({"adapter": "dora"}, r"adapter was 'lora' and is 'dora'.*Set that back.*another output"),
        ({"alpha": 1}, "alpha was 2 and is 1"),
        ({"target_layers": ["to_q"]}, r"target_layers was \[.*\] and is \['to_q'\]"),
    ],
)
def test_another_adapter_is_refused_and_no_file_is_touched(configure, saved_run, tmp_path, change, message):
    saved_run(until=3)
    before = snapshot(tmp_path / "run")
    with pytest.raises(nbkit.Error, match=message):
        nbkit.Trainer(configure(**change))
    assert snapshot(tmp_path / "run") == before


def test_the_base_model_is_known_by_its_weights_and_not_by_its_path(configure, saved_run, model, model_copy):
    saved_run()
    assert nbkit.Trainer(configure(model=model_copy("sd1"))).global_step == 6
    with pytest.raises(nbkit.Error, match="model was"):
        nbkit.Trainer(configure(model=model("sd1", seed=1)))
