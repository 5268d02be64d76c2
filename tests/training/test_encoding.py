import gc
import shutil

import diffusers
import pytest
import torch
import transformers
from diffusers.models.autoencoders.vae import Encoder
from PIL import Image, ImageOps
from transformers.models.clip.modeling_clip import CLIPTextEmbeddings

import nbkit
from nbkit.storage.checksummed import read_verified
from tests.support.checks import DENOISERS, calls_to, finished, same_bits

TEXT_ENCODERS = (transformers.CLIPTextModel, transformers.CLIPTextModelWithProjection, transformers.T5EncoderModel)
AUGMENTED = {"crop": "random", "flip": True, "shuffle_tags": True, "variants": 3}


def cached(run):
    return {
        (path.name.split("-")[0], name): tensor
        for path in (run / "cache").iterdir()
        for name, tensor in read_verified(path)[0].items()
    }


@pytest.mark.parametrize("family", ["sdxl", "flux-dev"])
@pytest.mark.slow
def test_everything_is_encoded_once_and_the_encoders_leave(configure, family):
    def encoders():
        return sum(type(item) in (*TEXT_ENCODERS, diffusers.AutoencoderKL) for item in gc.get_objects())

    gc.collect()
    before = encoders()
    with calls_to(Encoder, CLIPTextEmbeddings, transformers.T5EncoderModel) as calls:
        nbkit.Trainer(configure(family, steps=6, sample_every=6)).run()
    # Five images. Through two encoders: three captions, one without its trigger, and three default prompts.
    assert len(calls) == 5 + (3 + 1 + 3) * 2
    del calls
    trainer = nbkit.Trainer(configure(family, output=configure().output + "-cold"))
    assert trainer.step()
    gc.collect()
    assert encoders() == before


def test_a_warm_cache_encodes_nothing_and_a_new_prompt_only_the_text_encoder(configure, monkeypatch):
    nbkit.Trainer(configure(**AUGMENTED)).run(steps=1)
    with monkeypatch.context() as patch:
        for encoder in TEXT_ENCODERS:
            patch.setattr(encoder, "from_pretrained", None)
        patch.setattr(Encoder, "forward", None)
        nbkit.Trainer(configure(**AUGMENTED)).run(steps=1)
    with calls_to(Encoder, *TEXT_ENCODERS) as calls:
        nbkit.Trainer(configure(sample_prompts=["something new"], **AUGMENTED))
    assert [type(call.module) for call in calls] == [transformers.CLIPTextModel]


@pytest.mark.parametrize(("family", "precision"), [("sdxl", "fp16"), ("flux-dev", "bf16")])
@pytest.mark.slow
def test_a_rebuilt_cache_holds_the_same_bits(configure, tmp_path, family, precision):
    config, run = configure(family, precision=precision, **AUGMENTED), tmp_path / "run"
    nbkit.Trainer(config)
    first = cached(run)
    shutil.rmtree(run / "cache")
    nbkit.Trainer(config.replace(variants=1))
    nbkit.Trainer(config)
    assert same_bits(cached(run), first)


def test_a_damaged_cache_is_encoded_again(configure, saved_run, straight_weights):
    first, *others = (saved_run(until=3) / "cache").iterdir()
    for path in (first, *others):
        path.write_bytes(path.read_bytes()[:-200] + bytes(200))
    expected = straight_weights()
    with calls_to(Encoder) as calls:
        assert same_bits(finished(configure()).weights(), expected)
    assert len(calls) == 5


def test_a_changed_image_is_encoded_again(configure, photos):
    nbkit.Trainer(configure())
    ImageOps.invert(Image.open(photos / "0.png")).save(photos / "0.png")
    with calls_to(Encoder) as calls:
        nbkit.Trainer(configure())
    assert len(calls) == 1


def test_another_model_does_not_use_the_first_ones_cache(configure, model):
    nbkit.Trainer(configure())
    with calls_to(Encoder) as calls:
        nbkit.Trainer(configure(model=model("sd1", seed=1)))
    assert len(calls) == 5


def test_sdxl_is_told_the_crop_that_was_really_encoded(configure, tmp_path):
    """Red grows from left to right, so the encoded pixels show where they were cut from."""
    (folder := tmp_path / "ramp").mkdir()
    ramp = Image.new("RGB", (128, 32))
    ramp.putdata([(2 * column, 0, 0) for _ in range(32) for column in range(128)])
    ramp.save(folder / "ramp.png")
    with calls_to(Encoder) as encoded:
        trainer = nbkit.Trainer(configure("sdxl", data=folder, batch_size=64, **AUGMENTED))
    with calls_to(*DENOISERS) as calls:
        trainer.step()

    rows = [((call.sample[0, 0, 0] + 1) * 127.5 / 2).round() for call in encoded]
    lefts = {int(row[0] if row[0] < row[-1] else 127 - row[0]) for row in rows}
    assert sorted(bool(row[0] < row[-1]) for row in rows) == [False] * 3 + [True] * 3
    told = {tuple(row) for row in calls[0].added_cond_kwargs["time_ids"].tolist()}
    assert told == {(32, 128, 0, left, 32, 32) for left in lefts}


@pytest.mark.slow
def test_a_large_cache_stays_on_the_local_disk_and_out_of_memory(configure, uninterrupted, tmp_path, monkeypatch):
    expected = uninterrupted("flux-dev", **AUGMENTED).weights()
    # Only T5's embeddings exceed this.
    monkeypatch.setattr("nbkit.storage.cache.SMALL_BYTES", 2**17)
    monkeypatch.setattr("nbkit.storage.cache.FILE_BYTES", 2**16)
    nbkit.Trainer(config := configure("flux-dev", **AUGMENTED)).run(steps=3)
    assert {name for name, _ in cached(tmp_path / "run")} == {"vae", "text_encoder"}

    def embeddings_in_memory():
        gc.collect()
        return sum(type(item) is torch.Tensor and item.shape[1:] == (512, 24) for item in gc.get_objects())

    before = embeddings_in_memory()
    with calls_to(*TEXT_ENCODERS) as calls:
        (trainer := nbkit.Trainer(config)).run()
    assert not calls
    # One is ready for the next step.
    assert embeddings_in_memory() <= before + 1
    assert same_bits(trainer.weights(), expected)


def test_a_clip_of_another_length_is_given_all_of_its_positions(configure, model_copy):
    folder = model_copy("sd1") / "text_encoder"
    longer = transformers.CLIPTextConfig.from_pretrained(folder, max_position_embeddings=248)
    transformers.CLIPTextModel(longer).save_pretrained(folder)
    with calls_to(*DENOISERS) as calls:
        nbkit.Trainer(configure(model=folder.parent))
    assert {call.encoder_hidden_states.shape[1] for call in calls} == {248}
