import re
import time

import pytest
import torch
from diffusers import Transformer2DModel
from diffusers.models.autoencoders.vae import Decoder
from torch.utils._pytree import tree_map
from transformers.models.clip.modeling_clip import CLIPMLP

import nbkit
from nbkit.check import signals_of
from nbkit.storage.checksummed import read_verified
from nbkit.storage.run import Run
from nbkit.training.data import VALIDATION_ITEMS
from nbkit.training.sampling import NotFiniteError, SampleGenerator
from nbkit.training.suggestion import curve_of
from tests.support.checks import DENOISERS, calls_to, difference, same_bits


def steps_in(gallery):
    return sorted({sample.step for sample in gallery})


def test_the_gallery_spans_runtimes_with_fixed_prompts_and_seeds(configure):
    config = configure(steps=5, sample_every=2, sample_prompts=["one", "two"], seed=10)
    nbkit.Trainer(config).run(steps=3)
    nbkit.Trainer(config).run()
    found = [(sample.step, sample.prompt, sample.seed, sample.image.size) for sample in nbkit.Trainer(config).gallery]
    assert found == [(step, *each, (32, 32)) for step in (0, 2, 4, 5) for each in [("one", 10), ("two", 11)]]


def test_samples_of_weights_that_were_lost_leave_the_gallery_but_not_the_disk(configure, tmp_path):
    trainer = nbkit.Trainer(configure(sample_every=2, checkpoint_every=2))
    trainer.run()
    for step in (4, 6):
        next(tmp_path.glob(f"run/checkpoints/step-{step:06}-*")).unlink()
    trainer = nbkit.Trainer(configure(sample_every=3, learning_rate=0.1))
    assert steps_in(trainer.gallery) == [0, 2]
    trainer.run()
    assert [sample.step for sample in trainer.gallery] == [0, 2, 3, 6]
    assert len(list((tmp_path / "run/samples").iterdir())) == 6


def test_zero_samples_only_on_request(configure):
    trainer = nbkit.Trainer(configure(sample_every=0))
    trainer.run()
    assert not trainer.gallery
    (sample,) = trainer.validate()
    assert sample.prompt == "a photo of sks toy"
    assert difference(sample.image, trainer.gallery[0].image).max() == 0


def test_a_finished_run_loads_no_model_unless_a_sample_is_missing(configure, tmp_path, monkeypatch):
    config = configure(sample_every=None)
    nbkit.Trainer(config).run()
    with monkeypatch.context() as patch:
        patch.setattr(DENOISERS[0], "from_pretrained", None)
        trainer = nbkit.Trainer(config)
        trainer.run()
        assert trainer.export().is_file()
    next((tmp_path / "run/samples").glob("step-000006-*")).write_bytes(b"")
    assert steps_in(trainer.gallery) == [0]
    nbkit.Trainer(config).run()
    assert steps_in(trainer.gallery) == [0, 6]


@pytest.mark.parametrize(
    ("gallery_seconds", "expected"), [(0.1, [*range(0, 61, 6)]), (1.6, [0, 20, 40, 60]), (30, [0, 60])]
)
@pytest.mark.slow
def test_by_default_galleries_take_a_tenth_of_the_time(configure, monkeypatch, gallery_seconds, expected):
    """The clock moves only when the denoiser runs: a second for each step, and the given time for a gallery."""
    clock = [0.0]

    def tick(_):
        clock[0] += 1 if torch.is_grad_enabled() else gallery_seconds / (VALIDATION_ITEMS + 1)

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr("nbkit.training.signals.NOISE_LEVELS", ())  # They cost more in a runtime's first gallery.
    config = configure(steps=60, sample_every=None, sample_steps=1, resolution=16, preservation=0)
    with calls_to(*DENOISERS, then=tick):
        nbkit.Trainer(config).run(steps=30)
        (trainer := nbkit.Trainer(config)).run()
    assert steps_in(trainer.gallery) == expected


@pytest.mark.slow
def test_between_slow_galleries_steps_are_measured_and_the_best_gets_one(configure, monkeypatch, tmp_path, capsys):
    """A training pass takes 2.5 seconds and any other 1, so a gallery is a tenth of the run, and measuring a 60th."""
    clock = [0.0]

    def tick(_):
        clock[0] += 2.5 if torch.is_grad_enabled() else 1

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr("nbkit.training.data.VALIDATION_ITEMS", 1)
    monkeypatch.setattr("nbkit.training.data.TRAINING_IMAGES", 1)
    monkeypatch.setattr("nbkit.training.signals.NOISE_LEVELS", (1.0,))
    # So that the earliest step is the best.
    monkeypatch.setattr("nbkit.training.suggestion._worths", lambda _, steps: dict.fromkeys(steps, 0.0))
    monkeypatch.setattr("nbkit.training.suggestion._best", lambda scores, _: min(scores))
    config = configure(steps=120, sample_every=None, sample_steps=30, resolution=16, preservation=0)
    with calls_to(*DENOISERS, then=tick):
        nbkit.Trainer(config).run(steps=50)
        (trainer := nbkit.Trainer(config)).run(steps=69)
    assert (steps_in(trainer.gallery), steps_in(trainer.gallery.measured)) == ([0], [0, 40, 80])
    drift = curve_of(trainer.gallery.measured, "drift")

    trainer.run()
    assert (steps_in(gallery := trainer.gallery), gallery.suggested.step) == ([0, 40, 120], 40)
    assert gallery[1].drift == drift[40]
    assert gallery[1].image.tobytes() == trainer.draw(config.prompt, step=40)[0].image.tobytes()
    assert trainer.export() and "The gallery suggests step 40" in capsys.readouterr().out
    assert "Step 40 ★" in gallery._repr_html_() and f"| {drift[80]:.4f}" in signals_of(Run(config.output))
    branch = nbkit.Trainer(config.replace(output=tmp_path / "branch", branch_from=config.output))
    assert steps_in(branch.gallery.measured) == [0, 40, 80, 120]

    next(tmp_path.glob("run/samples/step-000080-*")).write_text('{"step": 8')
    with calls_to(*DENOISERS) as calls:
        (trainer := nbkit.Trainer(config)).run()
    assert not calls and steps_in(trainer.gallery.measured) == [0, 40, 120]


@pytest.mark.parametrize(("family", "precision"), [("sd1", "fp16"), ("flux-dev", "bf16")])
@pytest.mark.slow
def test_sampling_leaves_the_training_state_and_every_dtype_untouched(configure, tmp_path, family, precision):
    quiet = nbkit.Trainer(configure(family, precision=precision, steps=2, output=tmp_path / "quiet"))
    quiet.run()
    trainer = nbkit.Trainer(configure(family, precision=precision, steps=2))
    with calls_to(*DENOISERS) as calls:
        trainer.step()
    dtypes = {name: tensor.dtype for name, tensor in calls[0].module.state_dict().items()}
    (sample,) = trainer.validate()
    trainer.step()
    assert len(sample.image.getcolors(2**16)) > 100
    assert dtypes == {name: tensor.dtype for name, tensor in calls[0].module.state_dict().items()}
    assert same_bits(read_verified(trainer.save())[0], read_verified(quiet.save())[0])


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (CLIPMLP, 'the text encoder gave values that are not finite, in fp16. Set precision to "bf16"'),
        (Transformer2DModel, "the unet gave values that are not finite, in fp16"),
        (Decoder, "the vae gave values that are not finite, in fp32"),
    ],
)
def test_a_sample_that_overflows_is_reported_with_its_cause_and_not_shown(configure, capsys, tmp_path, layer, cause):
    trainer = nbkit.Trainer(configure(precision="fp16", train_text_encoder=True))
    with calls_to(layer, then=lambda call: tree_map(lambda tensor: tensor.abs() + torch.inf, call.output)):
        assert not trainer.validate()
    assert cause in capsys.readouterr().out
    assert not list((tmp_path / "run").rglob("*.png"))


def test_each_prompt_gets_several_samples_and_is_shown_as_text(configure):
    markup = "<script>../x</script>"
    gallery = nbkit.Trainer(configure(sample_prompts=["a", markup], samples_per_prompt=2, seed=5)).validate()
    assert [(sample.prompt, sample.seed) for sample in gallery] == [("a", 5), ("a", 6), (markup, 7), (markup, 8)]
    html = gallery._repr_html_()
    assert "&lt;script&gt;../x" in html and "<script>" not in html and html.count("<img ") == 4


@pytest.mark.parametrize("failure", [nbkit.Error("The VAE has gone."), NotFiniteError("it overflowed.")])
@pytest.mark.slow
def test_a_gallery_that_fails_counts_as_one(configure, monkeypatch, capsys, failure):
    def fail(*_):
        raise failure

    trainer = nbkit.Trainer(configure(steps=24, resolution=16, sample_every=None))
    monkeypatch.setattr(SampleGenerator, "generate", fail)
    monkeypatch.setattr("nbkit.training.validation.Validator._gallery_interval", lambda _: 6)
    trainer.run()
    assert re.findall(r"step (\d+) is left out", capsys.readouterr().out) == ["0", "6", "12", "18", "24"]
