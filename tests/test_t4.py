"""The real trainer on a simulated T4. test_matrix.py resumes each recipe there."""

import math

import pytest
import torch
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from torch.utils._pytree import tree_map
from transformers.models.clip.modeling_clip import CLIPMLP

import nbkit
from nbkit.demo.tiny_models import FAMILIES
from tests.support.checks import (
    DENOISERS,
    calls_to,
    difference,
    finished,
    forecast_of_a_step,
    has_learned,
    prediction_of,
    regenerate,
)
from tests.support.recipes import FLOW
from tests.support.t4 import MIXED, simulated_t4

COMMAND = "train_dreambooth_lora.py --pretrained_model_name_or_path=m --instance_data_dir=d"


@pytest.fixture
def t4(model):
    with simulated_t4() as gpu:
        yield gpu


def overflow(call):
    return tree_map(lambda tensor: tensor + torch.inf, call.output)


def marks_of(family):
    if family == "sd1":
        return []
    # These two run the same classes as sd1 and flux-dev.
    return pytest.mark.slow if family in ("sd2", "flux-schnell") else [pytest.mark.slow, pytest.mark.each_version]


@pytest.mark.parametrize("family", [pytest.param(family, marks=marks_of(family)) for family in FAMILIES])
def test_each_family_from_loading_to_the_pipeline(configure, t4, family):
    config = configure(family, steps=2, sample_steps=2)
    with calls_to(*DENOISERS) as calls:
        trainer = finished(config)
        (sample,) = trainer.validate()
        generated = regenerate(nbkit.load_pipeline(config.model, trainer.export()), sample)
    outputs = [prediction_of(call) for call in calls]
    # Of a flow model, only the matmuls are in fp16.
    dtype = torch.float32 if family in FLOW else torch.float16
    assert {(output.device.type, output.dtype) for output in outputs} == {("cuda", dtype)}
    assert has_learned(trainer) and trainer.export("kohya").is_file()
    assert difference(generated, sample.image).mean() < 2


@pytest.mark.parametrize("modules", [["training.batches"], ["training.batches", "model"]], ids=["latents", "prompts"])
def test_a_tensor_that_is_left_on_the_host_is_caught(configure, t4, monkeypatch, modules):
    for module in modules:
        monkeypatch.setattr(f"nbkit.{module}.send", lambda tensor, device: tensor)
    with pytest.raises(nbkit.Error, match=MIXED):
        nbkit.Trainer(configure()).step()


def test_a_step_that_really_runs_out_of_memory_goes_on_with_less(configure, t4, capsys):
    trainer = nbkit.Trainer(configure(resolution=64, crop="center", batch_size=1))
    trainer.step()
    t4.reset_peak()
    trainer.step()
    t4.limit = (t4.allocated + 7 * t4.peak) // 8
    assert math.isfinite(trainer.step().loss)
    assert "Memory ran out in training, so from now all blocks use activation checkpointing" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_forecast_is_what_a_step_takes(configure, t4, precision):
    """In bf16 the card keeps every attention matrix, which at this size is most of the peak."""
    trainer = nbkit.Trainer(configure("sdxl", resolution=128, crop="center", batch_size=1, precision=precision))
    trainer.step()
    t4.reset_peak()
    at_rest = t4.allocated
    trainer.step()
    assert forecast_of_a_step(trainer) == pytest.approx(t4.peak - at_rest, rel=0.1)


@pytest.mark.parametrize(
    "command", [f"python {COMMAND} --mixed_precision=bf16", f"accelerate launch --mixed_precision bf16 {COMMAND}"]
)
def test_a_pasted_bf16_becomes_auto_on_this_card_alone(command, capsys):
    assert nbkit.Config.from_command(command).precision == "bf16"
    with simulated_t4():
        assert nbkit.Config.from_command(command, precision="bf16").precision == "bf16"
        assert "emulates" not in capsys.readouterr().out
        assert nbkit.Config.from_command(command).precision == "auto"
    assert "Tesla T4 only emulates bf16" in capsys.readouterr().out


def test_no_message_recommends_bf16(configure, t4, capsys, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    with calls_to(CLIPMLP, then=overflow), pytest.raises(nbkit.Error) as encoding:
        nbkit.Trainer(configure())
    trainer = nbkit.Trainer(configure(steps=1))
    with calls_to(Transformer2DModel, then=overflow):
        trainer.validate()
        with pytest.raises(nbkit.Error) as training:
            trainer.run()
    said = capsys.readouterr().out.replace("this GPU has no native bf16", "")
    assert "mixed_precision is not used. Tesla T4 only emulates it" in said
    for message in (str(encoding.value), said, str(training.value)):
        assert 'precision to "fp32"' in message and "bf16" not in message
