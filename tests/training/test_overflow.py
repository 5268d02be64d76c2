"""Steps that are not finite, and models built to overflow in fp16."""

import math
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.storage.checksummed import read_verified
from tests.support.autocast import cuda_autocast_rules
from tests.support.checks import (
    DENOISERS,
    calls_to,
    checkpoints_in,
    difference,
    distance,
    finished,
    gradients,
    has_learned,
    regenerate,
    same_bits,
    straight_and_resumed,
)

RESNET, ATTENTION = "mid_block.resnets.0", "mid_block.attentions.0"
VALUES = f"{ATTENTION}.transformer_blocks.0.attn1"
# A family, a component, factors for some of its weights, and the first block that then overflows.
OVERFLOWS = {
    "within a block": ("sd1", "unet", {f"{RESNET}.conv1.weight": 4e5}, RESNET),
    "a weight itself": ("sdxl", "unet", {f"{VALUES}.to_v.weight": 1e7, f"{VALUES}.to_out.0.weight": 1e-7}, ATTENTION),
    "between blocks": ("sd1", "unet", {f"{RESNET}.conv2.weight": 1e6}, RESNET),
    "the first layer": ("sd1", "unet", {"conv_in.weight": 2e5}, "conv_in"),
}


@pytest.fixture
def scaled(model_copy):
    def scaled(family, component, factors):
        (file,) = (folder := model_copy(family)).glob(f"{component}/*.safetensors")
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for ending, factor in factors.items():
            (name,) = (name for name in tensors if name.removeprefix("text_model.") == ending)
            tensors[name] *= factor
        save_file(tensors, file, {"format": "pt"})
        return folder

    return scaled


def wide_blocks(trainer):
    return read_verified(trainer.save())[1]["fp32_blocks"]


def poison(call):
    call.output.sample = call.output.sample * math.nan
    return call.output


@pytest.mark.parametrize("case", OVERFLOWS)
@pytest.mark.slow
def test_the_block_that_overflows_runs_in_fp32_and_that_survives_a_resume(configure, scaled, capsys, case):
    family, component, factors, block = OVERFLOWS[case]
    config = configure(
        model=scaled(family, component, factors), precision="fp16", steps=2, sample_every=2, learning_rate=1e-3
    )
    with cuda_autocast_rules():
        straight, resumed = straight_and_resumed(config, stop_at=1)
    at_first, printed = capsys.readouterr().out.split("Finished at step 2", 1)
    assert f"fp16 overflowed in {component}.{block}" in at_first
    assert f"run in fp32: {component}.{block}" in printed and "fp16 overflowed" not in printed
    assert wide_blocks(resumed)[0] == f"{component}.{block}"
    assert (len(wide_blocks(resumed)) == 1) == (case in ("within a block", "a weight itself"))
    state = read_verified(resumed.save())[0]
    assert same_bits(state, read_verified(straight.save())[0]) and not state["history/skipped"].any()
    assert [sample.step for sample in resumed.gallery] == [0, 2]


@pytest.mark.parametrize("settings", [{}, {"adapter": "dora", "base_weights": "nf4"}, {"adapter": "none"}], ids=str)
def test_the_repaired_model_learns_what_it_would_in_fp32(configure, scaled, tmp_path, settings):
    folder = scaled("sd1", "unet", {f"{VALUES}.to_v.weight": 2e5, f"{VALUES}.to_out.0.weight": 1 / 2e5})
    config = configure(model=folder, max_grad_norm=0, **settings)
    exact = gradients(nbkit.Trainer(config.replace(output=tmp_path / "fp32")))
    trainer = nbkit.Trainer(config.replace(precision="fp16"))
    assert distance(gradients(trainer), exact) < 0.03
    assert wide_blocks(trainer) == [f"unet.{ATTENTION}"]


def test_class_images_are_generated_with_the_blocks_that_run_in_fp32(configure, scaled, tmp_path):
    family, component, factors, _ = OVERFLOWS["within a block"]
    prior = {"class_prompt": "a toy", "class_images": 1, "class_data": tmp_path / "toys"}
    with cuda_autocast_rules():
        nbkit.Trainer(configure(model=scaled(family, component, factors), precision="fp16", **prior))
    assert len(list((tmp_path / "toys").glob("*.png"))) == 1


def test_a_text_encoder_that_learns_is_repaired_too(configure, scaled):
    factors = {"encoder.layers.0.mlp.fc1.weight": 1e6, "encoder.layers.0.mlp.fc2.weight": 1e-6}
    trainer = finished(
        configure(model=scaled("sd1", "text_encoder", factors), precision="fp16", train_text_encoder=True)
    )
    assert has_learned(trainer) and wide_blocks(trainer)[0].endswith("encoder.layers.0")


def test_an_overflow_in_the_backward_pass_alone_is_found(configure, scaled):
    # A large weight multiplies the gradient, and in the forward pass has next to nothing to multiply.
    factors = {f"{VALUES}.to_v.weight": 1e-10, f"{VALUES}.to_out.0.weight": 1e5, "conv_out.weight": 300}
    config = configure(model=scaled("sd1", "unet", factors), precision="fp16", steps=1)
    trainer = nbkit.Trainer(config)
    with calls_to(*DENOISERS) as calls:
        assert math.isfinite(trainer.step().loss)
    assert calls and all(call.output.sample.isfinite().all() for call in calls)
    assert wide_blocks(trainer) == [f"unet.{ATTENTION}"]


def test_an_overflow_that_begins_mid_run_is_skipped_once_and_then_repaired(configure, scaled):
    config = configure(model=scaled(*OVERFLOWS["within a block"][:3]), precision="bf16")
    nbkit.Trainer(config).run(steps=2)
    trainer = finished(config.replace(precision="fp16"))
    assert read_verified(trainer.save())[0]["history/skipped"].tolist() == [False, False, True, False, False, False]
    assert wide_blocks(trainer) == [f"unet.{RESNET}"]


@pytest.mark.slow
def test_load_pipeline_reproduces_a_repaired_run_in_fp16(configure, scaled, monkeypatch):
    trainer = finished(configure(model=scaled(*OVERFLOWS["between blocks"][:3]), precision="fp16"))
    sample, plan = trainer.validate()[0], trainer.plan
    monkeypatch.setattr("nbkit.families.base.make_plan", lambda *_: plan)
    pipeline = nbkit.load_pipeline(trainer.config.model, trainer.export())
    assert pipeline.unet.conv_in.weight.dtype == torch.float16
    assert difference(regenerate(pipeline, sample), sample.image).mean() < 1


@pytest.mark.parametrize(("precision", "stopped_at"), [("fp16", 4), ("fp32", 10)])
def test_what_fp32_cannot_mend_stops_early_and_names_the_block(configure, scaled, tmp_path, precision, stopped_at):
    folder = scaled("sd1", "unet", {f"{RESNET}.conv1.weight": math.nan})
    trainer = nbkit.Trainer(configure(model=folder, precision=precision, steps=500))
    with pytest.raises(nbkit.Error, match=rf"stopped at step {stopped_at},.*began in unet.{RESNET}, on \d.png"):
        trainer.run()
    assert trainer.global_step == 0 and not wide_blocks(trainer)


def test_a_run_too_short_to_reach_the_limit_does_not_finish_empty(configure):
    trainer = nbkit.Trainer(configure(steps=2))
    with calls_to(*DENOISERS, then=poison), pytest.raises(nbkit.Error, match="not finite"):
        trainer.run()
    assert not nbkit.Trainer(configure(steps=2)).finished


def test_one_bad_image_among_those_of_each_step_is_named(configure):
    def poison_the_tall_one(call):
        return poison(call) if call.sample.shape[2] > call.sample.shape[3] else None

    trainer = nbkit.Trainer(configure(accumulation=5, steps=3))
    with calls_to(*DENOISERS, then=poison_the_tall_one), pytest.raises(nbkit.Error, match=r", on 2.png\. If"):
        trainer.run()


@pytest.mark.parametrize(
    ("precision", "fault"), [("fp32", "loss"), ("fp32", "gradient"), ("fp16", "gradient"), ("fp16", "loss alone")]
)
def test_a_step_that_is_not_finite_is_skipped_and_counted(configure, tmp_path, capsys, precision, fault):
    def spoil(call):
        if fault == "loss":
            return poison(call)
        if fault == "loss alone":
            call.output.sample = call.output.sample.float() + 1e20
        call.output.sample.register_hook(
            lambda gradient: torch.full_like(gradient, math.inf if fault == "gradient" else 0)
        )
        return call.output

    trainer = nbkit.Trainer(configure(precision=precision, ema=True))
    trainer.step()
    before = dict(read_verified(trainer.save())[0])
    with calls_to(*DENOISERS, then=spoil):
        assert math.isnan(trainer.step().loss)
    after = dict(read_verified(trainer.save())[0])
    assert all(tensor.isfinite().all() for tensor in after.values())
    learned = {name: tensor for name, tensor in before.items() if not name.startswith("history/")}
    assert same_bits(learned, {name: after[name] for name in learned})
    finished(trainer.config)
    assert re.search(r"Skipped step 2, on \d.png.*1 of 6 steps were not finite", capsys.readouterr().out, re.DOTALL)


def test_weights_that_leave_the_range_are_never_written(configure, tmp_path):
    trainer = nbkit.Trainer(configure())
    trainer.run(steps=1)
    trainer = nbkit.Trainer(configure(learning_rate=1e38, weight_decay=1e5))
    trainer.step()
    for method in (trainer.save, trainer.export):
        with pytest.raises(nbkit.Error, match="diverged"):
            method()
    assert len(checkpoints_in(tmp_path / "run")) == 1


def test_an_adapter_that_no_gradient_reaches_stops_the_run_and_is_not_exported(configure, scaled):
    trainer = nbkit.Trainer(configure(model=scaled("sd1", "unet", {"conv_out.weight": 0}), steps=500))
    with pytest.raises(nbkit.Error, match=r"stopped at step 20.*adapter is empty"):
        trainer.run()
    with pytest.raises(nbkit.Error, match="learned nothing"):
        trainer.export()
