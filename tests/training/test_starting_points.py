"""Going back to a step, branching, and starting from a LoRA."""

import diffusers
import peft
import pytest
import torch
from diffusers.utils import convert_state_dict_to_diffusers
from safetensors.torch import load_file

import nbkit
from tests.support.checks import checkpoints_in, difference, finished, regenerate, same_bits, snapshot, stock_pipeline


@pytest.mark.slow
def test_going_back_happens_once_and_the_later_work_can_be_returned_to(configure, tmp_path, capsys):
    first = finished(config := configure(checkpoint_every=2, sample_every=2))
    exported = first.export()
    kept = {path: path.read_bytes() for path in (*checkpoints_in(tmp_path / "run"), exported)}
    assert len(kept) == 4
    another_way = config.replace(back_to_step=2, learning_rate=0.1, checkpoint_every=1)
    assert nbkit.Trainer(another_way).global_step == 2
    nbkit.Trainer(another_way).run(steps=1)
    assert nbkit.Trainer(another_way).global_step == 3
    second = finished(another_way)
    assert second.export() == second.export() != exported
    assert [sample.step for sample in second.gallery] == [0, 2, 4, 6] and second.gallery[2] != first.gallery[2]
    assert all(path.read_bytes() == content for path, content in kept.items())
    assert same_bits(nbkit.Trainer(config.replace(back_to_step=6)).weights(), second.weights())
    original = capsys.readouterr().out.partition('branch_from="')[2].partition('"')[0]
    assert same_bits(
        nbkit.Trainer(config.replace(output=tmp_path / "new", branch_from=original)).weights(), first.weights()
    )


@pytest.mark.slow
def test_a_step_that_only_the_abandoned_way_reached_can_be_returned_to(configure, capsys):
    first = finished(configure(checkpoint_every=2))
    nbkit.Trainer(configure(back_to_step=2))
    assert nbkit.Trainer(configure()).global_step == 2
    assert "reached step 6. To return to it, set back_to_step=6" in capsys.readouterr().out
    assert same_bits(nbkit.Trainer(configure(back_to_step=6)).weights(), first.weights())


@pytest.mark.slow
def test_a_step_of_the_gallery_can_be_exported_and_gone_back_to_after_its_checkpoint_is_pruned(configure, capsys):
    trainer = finished(config := configure(steps=8, checkpoint_every=1, sample_every=3, ema=True))
    sample, pipeline = trainer.gallery[1], stock_pipeline(config.model)
    pipeline.load_lora_weights(exported := trainer.export(step=3))
    assert exported.name == "run-step-000003.safetensors"
    assert difference(regenerate(pipeline, sample), sample.image).max() <= 1
    with pytest.raises(nbkit.Error, match="has those of steps 1, 3, 6, 7, 8"):
        trainer.export(step=4)
    trainer = nbkit.Trainer(config.replace(back_to_step=3))
    assert "optimizer starts afresh" in capsys.readouterr().out
    assert same_bits(trainer.weights(), load_file(exported)) and trainer.step().step == 4


def test_a_branch_is_a_run_of_its_own_and_leaves_its_origin_alone(configure, tmp_path):
    origin = finished(config := configure(checkpoint_every=2, sample_every=2))
    before = snapshot(tmp_path / "run")
    branch = config.replace(output=tmp_path / "branch", branch_from=config.output, back_to_step=4)
    trainer = nbkit.Trainer(branch)
    assert (trainer.global_step, list(trainer.gallery)) == (4, list(origin.gallery[:3]))
    assert snapshot(tmp_path / "run") == before
    (tmp_path / "run").rename(tmp_path / "gone")
    nbkit.Trainer(branch).run(steps=1)
    assert nbkit.Trainer(branch).global_step == 5
    assert same_bits(finished(branch).weights(), origin.weights())


def test_a_branch_needs_a_run_to_come_from_and_a_folder_of_its_own(configure, saved_run, tmp_path):
    saved_run()
    finished((config := configure()).replace(output=tmp_path / "other"))
    for output, origin, changes, message in [
        ("new", "nowhere", {}, "has no whole checkpoint"),
        ("new", "run", {"rank": 4}, "rank was 2 and is 4"),
        ("other", "run", {}, "already holds a run"),
        ("run", "run", {}, "new output|another output"),
    ]:
        with pytest.raises(nbkit.Error, match=message):
            nbkit.Trainer(config.replace(output=tmp_path / output, branch_from=tmp_path / origin, **changes))
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"back_to_step": 3}, "has those of steps 2, 4, 6"), ({"back_to_step": 2, "rank": 4}, "rank")],
)
def test_a_going_back_that_is_refused_touches_nothing(configure, saved_run, tmp_path, change, message):
    before = snapshot(saved_run(checkpoint_every=2))
    with pytest.raises(nbkit.Error, match=message):
        nbkit.Trainer(configure(checkpoint_every=2, **change))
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


@pytest.mark.slow
def test_a_pasted_resume_starts_from_a_scripts_checkpoint_and_then_carries_on(configure, scripts_checkpoint, capsys):
    command = "python train_dreambooth_lora_sdxl.py --rank 2 --train_text_encoder --resume_from_checkpoint latest"
    given = configure("sdxl").model_dump(exclude_defaults=True)
    trainer = nbkit.Trainer(config := nbkit.Config.from_command(command, trackers=(), **given))
    printed = capsys.readouterr().out
    assert "optimizer state, step count and data order cannot be carried over" in printed
    assert "afresh" not in printed and "left out" not in printed
    sample = trainer.validate()[0]
    assert difference(regenerate(scripts_checkpoint[1], sample), sample.image).max() <= 1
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
    with pytest.raises(nbkit.Error, match=r"which is FLUX\.1: it has layers that the model lacks"):
        nbkit.Trainer(configure("flux-dev", start_from=scripts_checkpoint[0]))


@pytest.mark.slow
def test_an_export_keeps_its_strength_and_its_tokens_under_another_alpha_and_adapter(configure, tmp_path):
    first = finished(config := configure(placeholders="sks", alpha=6))
    second = nbkit.Trainer(config.replace(output=tmp_path / "next", start_from=first.export(), alpha=1, adapter="dora"))
    assert difference(first.validate()[0].image, second.validate()[0].image).max() <= 1
