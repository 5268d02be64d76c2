"""Going back to a step, and starting from a LoRA."""

import diffusers
import peft
import pytest
import torch
from diffusers.utils import convert_state_dict_to_diffusers

import nbkit
from tests.support.checks import difference, finished, redraw, same_bits, snapshot, stock_pipeline


def test_going_back_keeps_the_later_work_and_happens_once(configure, tmp_path):
    straight = finished(config := configure(checkpoint_every=2))
    latest = (tmp_path / "run/checkpoints/step-000006.safetensors").read_bytes()
    trainer = nbkit.Trainer(config := config.replace(back_to_step=2))
    assert trainer.global_step == 2
    trainer.run(steps=1)
    assert nbkit.Trainer(config).global_step == 3
    assert same_bits(finished(config).weights(), straight.weights())
    assert (tmp_path / "run/checkpoints/set-aside-1/step-000006.safetensors").read_bytes() == latest


@pytest.mark.parametrize(
    ("change", "message"),
    [({"back_to_step": 3}, "has those of steps 2, 4, 6"), ({"back_to_step": 2, "rank": 4}, "rank")],
)
def test_a_going_back_that_is_refused_touches_nothing(configure, tmp_path, change, message):
    finished(config := configure(checkpoint_every=2))
    before = snapshot(tmp_path / "run")
    with pytest.raises(nbkit.Error, match=message):
        nbkit.Trainer(config.replace(**change))
    assert snapshot(tmp_path / "run") == before


@pytest.fixture
def scripts_checkpoint(model, tmp_path):
    """Written as diffusers' SDXL script writes one, with the pipeline that it came from."""
    torch.manual_seed(0)
    pipeline, layers = stock_pipeline(model("sdxl")), {}
    for name in ("unet", "text_encoder", "text_encoder_2"):
        targets = ["to_q", "to_k", "to_v", "to_out.0"] if name == "unet" else ["q_proj", "k_proj", "v_proj", "out_proj"]
        component = getattr(pipeline, name)
        component.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False))
        layers[f"{name}_lora_layers"] = convert_state_dict_to_diffusers(peft.get_peft_model_state_dict(component))
    diffusers.StableDiffusionXLPipeline.save_lora_weights(folder := tmp_path / "run/checkpoint-500", **layers)
    (folder / "optimizer.bin").write_bytes(b"a pickle, which must not be opened")
    return folder, pipeline


def test_a_pasted_resume_starts_from_a_scripts_checkpoint_and_then_carries_on(configure, scripts_checkpoint, capsys):
    command = "python train_dreambooth_lora_sdxl.py --rank 2 --train_text_encoder --resume_from_checkpoint latest"
    given = configure("sdxl").model_dump(exclude_defaults=True)
    trainer = nbkit.Trainer(config := nbkit.Config.from_command(command, trackers=(), **given))
    printed = capsys.readouterr().out
    assert "optimizer state, step count and data order cannot be carried over" in printed
    assert "afresh" not in printed and "left out" not in printed
    sample = trainer.validate()[0]
    assert difference(redraw(scripts_checkpoint[1], sample), sample.image).max() <= 1
    trainer.run(steps=2)
    assert same_bits(nbkit.Trainer(config).weights(), trainer.weights())


def test_what_does_not_fit_is_named(configure, scripts_checkpoint, capsys):
    config = configure("sdxl", start_from=scripts_checkpoint[0])
    nbkit.Trainer(config.replace(adapt_convolutions=True))
    printed = capsys.readouterr().out
    assert "starting afresh: unet.down_blocks.0.resnets.0.conv1" in printed
    assert "left out: text_encoder" in printed
    with pytest.raises(nbkit.Error, match="Set rank to 2"):
        nbkit.Trainer(config.replace(rank=4))
    with pytest.raises(nbkit.Error, match=r"No tensor of .* fits this run"):
        nbkit.Trainer(configure("flux-dev", start_from=scripts_checkpoint[0]))


def test_an_export_keeps_its_strength_and_its_tokens_under_another_alpha_and_adapter(configure, tmp_path):
    first = finished(config := configure(placeholders="sks", alpha=6))
    second = nbkit.Trainer(config.replace(output=tmp_path / "next", start_from=first.export(), alpha=1, adapter="dora"))
    assert difference(first.validate()[0].image, second.validate()[0].image).max() <= 1
