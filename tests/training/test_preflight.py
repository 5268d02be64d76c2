import pytest
from diffusers.models.autoencoders.vae import Decoder
from diffusers.models.embeddings import TimestepEmbedding
from torch.optim.optimizer import register_optimizer_step_pre_hook

import nbkit
from nbkit.storage.checksummed import read_verified
from tests.support.checks import calls_to, finished, same_bits, snapshot


@pytest.mark.parametrize("optimizer", ["adamw", "prodigy"])
@pytest.mark.slow
def test_the_runs_bits_are_those_of_a_run_without_one(configure, tmp_path, monkeypatch, optimizer):
    config = configure(optimizer=optimizer, precision="fp16", adapter="dora", adapter_dropout=0.1, ema=True)
    nbkit.Trainer(config).run(steps=2)
    checked = finished(config)
    monkeypatch.setattr("nbkit.training.setup.preflight", lambda *_: None)
    plain = finished(config.replace(output=tmp_path / "plain"))
    assert same_bits(read_verified(checked.save())[0], read_verified(plain.save())[0])


def test_a_dtype_fault_in_training_names_the_layer_and_the_dtypes(configure):
    with calls_to(TimestepEmbedding, then=lambda call: call.output.bfloat16()), pytest.raises(nbkit.Error) as raised:
        nbkit.Trainer(configure())
    assert str(raised.value).startswith(
        "The preflight of a training step failed in unet.down_blocks.0.resnets.0.time_emb_proj, "
        "which has fp32 weights and was working on bf16 tensors."
    )


def test_a_fault_in_sampling_shows_at_once_before_class_images_and_costs_nothing(configure, tmp_path):
    nbkit.Trainer(configure()).run(steps=2)
    checkpoints = snapshot(tmp_path / "run/checkpoints")
    with calls_to(Decoder, then=lambda call: call.module(call.sample.half())), pytest.raises(nbkit.Error) as raised:
        nbkit.Trainer(configure(class_prompt="a toy"))
    assert "a sample failed in vae.decoder.conv_in, which has fp32 weights and was working on fp16" in str(raised.value)
    assert snapshot(tmp_path / "run/checkpoints") == checkpoints
    assert not (tmp_path / "run/class-images").exists()


def test_an_optimizer_that_cannot_carry_on_from_its_checkpoint_shows_at_once(configure):
    def fail_once_restored(optimizer, *_):
        if optimizer.state:
            raise RuntimeError("state of the wrong dtype")

    with register_optimizer_step_pre_hook(fail_once_restored), pytest.raises(nbkit.Error) as raised:
        nbkit.Trainer(configure())
    assert "an update and its checkpoint failed.\nRuntimeError: state of the wrong dtype" in str(raised.value)
