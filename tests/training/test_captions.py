import pytest
import torch

import nbkit
from tests.support.checks import (
    DENOISERS,
    calls_to,
    difference,
    distance,
    gradients,
    same_bits,
    stock_pipeline,
    straight_and_resumed,
)
from tests.support.pictures import encoded, halves, write, zipped

LONG = "toy " * 75 + "photo " * 75 + "toy photo " * 10


def embeddings_seen(config):
    trainer = nbkit.Trainer(config)
    with calls_to(*DENOISERS) as calls:
        trainer.step()
    return calls


@pytest.mark.parametrize(("family", "train_text_encoder"), [("sd1", True), ("sdxl", False)])
def test_a_long_caption_is_its_windows_side_by_side(configure, model, tmp_path, family, train_text_encoder):
    data = write(tmp_path / "one", {"a.png": encoded(halves())})
    (call,) = embeddings_seen(
        configure(family, data=data, prompt=LONG, batch_size=2, train_text_encoder=train_text_encoder)
    )
    encode, words = stock_pipeline(model(family)).encode_prompt, LONG.split()
    options = {"device": "cpu", "num_images_per_prompt": 2, "do_classifier_free_guidance": False}
    windows = [encode(" ".join(words[start : start + 75]), **options) for start in (0, 75, 150)]
    torch.testing.assert_close(call.encoder_hidden_states, torch.cat([window[0] for window in windows], dim=1))
    if family == "sdxl":
        torch.testing.assert_close(call.added_cond_kwargs["text_embeds"], windows[0][2])


@pytest.mark.slow
def test_short_captions_stay_short_beside_a_long_one_in_any_batch(configure, photos, tmp_path):
    (photos / "0.txt").write_text(LONG)
    calls = embeddings_seen(configure(crop="center", batch_size=5))
    assert sorted(call.encoder_hidden_states.shape[:2] for call in calls) == [(1, 231), (4, 77)]
    whole, split = (
        gradients(nbkit.Trainer(configure(crop="center", **each))) for each in ({"batch_size": 5}, {"accumulation": 5})
    )
    assert distance(whole, split) < 1e-4


@pytest.mark.parametrize(
    ("family", "words", "settings", "limit"),
    [
        ("sd1", 225, {}, None),
        ("sd1", 226, {}, 225),
        ("sdxl", 76, {"caption_tokens": 75}, 75),
        ("flux-dev", 200, {}, 511),
    ],
)
@pytest.mark.slow
def test_a_caption_that_is_cut_is_reported_with_a_warm_cache_too(
    configure, photos, capsys, family, words, settings, limit
):
    (photos / "0.txt").write_text("toy " * words)
    for _ in range(2):
        nbkit.Trainer(configure(family, **settings))
        printed = capsys.readouterr().out
        assert f"first {limit} tokens, and cuts the caption of 0.png" in printed if limit else "cuts" not in printed


@pytest.mark.slow
def test_dropout_gives_the_empty_caption_about_as_often_as_asked(configure, model):
    calls = embeddings_seen(configure(caption_dropout=0.25, batch_size=200, resolution=16))
    empty = stock_pipeline(model("sd1")).encode_prompt("", "cpu", 1, False)[0]
    assert 30 < sum(torch.allclose(row, empty[0]) for call in calls for row in call.encoder_hidden_states) < 70


@pytest.mark.slow
def test_shuffled_dropped_and_long_captions_resume_to_the_same_bits(configure, photos):
    (photos / "2.txt").write_text(", ".join(["sks", *["toy", "photo toy"] * 30]))
    settings = {"shuffle_tags": True, "caption_dropout": 0.3, "batch_size": 2}
    straight, resumed = straight_and_resumed(configure("sdxl", **settings), stop_at=3)
    assert same_bits(resumed.weights(), straight.weights())


@pytest.mark.parametrize(
    ("family", "setting", "argument"), [("sd1", 2, 1), ("sd2", 2, None), ("sdxl", 2, None), ("sdxl", 3, 1)]
)
@pytest.mark.slow
def test_clip_skip_counts_as_model_pages_do(configure, model, family, setting, argument):
    trainer = nbkit.Trainer(configure(family, clip_skip=setting))
    (sample,), pipeline = trainer.validate(), stock_pipeline(model(family))
    if not hasattr(pipeline.text_encoder, "text_model"):
        # Where diffusers 0.39 looks for the last norm.
        vars(pipeline.text_encoder)["text_model"] = pipeline.text_encoder

    def generated(clip_skip):
        generator = torch.Generator().manual_seed(sample.seed)
        options = {"num_inference_steps": 3, "guidance_scale": sample.sample_guidance, "generator": generator}
        return pipeline(sample.prompt, width=32, height=32, clip_skip=clip_skip, **options).images[0]

    assert difference(generated(argument), sample.image).max() <= 1
    assert difference(generated(None if argument else 1), sample.image).max() > 1


def test_clip_skip_is_refused_without_a_clip_to_skip_in(configure):
    with pytest.raises(nbkit.Error, match="clip_skip is for"):
        nbkit.Trainer(configure("flux-dev", clip_skip=2))


@pytest.mark.slow
def test_a_real_model_writes_the_missing_captions_trigger_first(published, configure, tmp_path):
    from nbkit.demo.pictures import subject

    files = {"a.png": encoded(subject(0)), "b.png": encoded(halves()), "b.caption": "mine"}
    folder = write(tmp_path / "set", files)
    config = configure(data=[folder, zipped(tmp_path / "more.zip", {"c.png": encoded(halves(1))})])
    data = nbkit.write_captions(config, model=published("HuggingFaceTB/SmolVLM-256M-Instruct"))
    mushroom, mine, halved = (example.caption for example in data.examples)
    assert mine == "mine"
    assert mushroom.startswith("sks toy, ")
    assert "mushroom" in mushroom
    assert halved.startswith("sks toy, ")
    assert "blue" in halved
    assert sorted(path.name for path in folder.iterdir()) == ["a.png", "a.txt", "b.caption", "b.png"]
    # With nothing missing, no model is loaded.
    assert [example.caption for example in nbkit.write_captions(config, model="no/such").examples] == [
        mushroom,
        mine,
        halved,
    ]


def test_a_captioner_is_loaded_only_if_a_caption_is_missing(configure, hub, tmp_path):
    folder = write(tmp_path / "set", {"a.png": encoded(halves()), "a.txt": "mine"})
    (example,) = nbkit.write_captions(configure(data=folder), model="no/such").examples
    assert example.caption == "mine"
    with pytest.raises(nbkit.Error, match="no/such is neither a folder here nor a model"):
        nbkit.write_captions(configure(), model="no/such")
