"""What other trainers write into captions."""

import json
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbkit
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.data.dataset import Example
from nbkit.data.sampler import Sampler
from nbkit.data.templates import variants_of
from tests.support.pictures import encoded, halves, read, write

PHOTO = encoded(halves())
HPARAMS = Hyperparameters(resolution=64, steps=600, target_layers=(), sample_steps=1, sample_guidance=1)


@pytest.fixture
def captioned(tmp_path):
    return lambda text, **settings: read(write(tmp_path, {"a.png": PHOTO, "a.txt": text}), resolution=64, **settings)


@pytest.fixture
def trained_on(tmp_path):
    def trained_on(text, **settings):
        data = write(tmp_path, {"a.png": PHOTO, "a.txt": text})
        config = nbkit.Config(model="never/loaded", data=data, output="unused", **settings)
        sampler = Sampler(nbkit.read_data(config).examples, config, HPARAMS.overridden_by(config, 1), size_multiple=8)
        seen = Counter(sampler.batches(step)[0][0].caption for step in range(600))
        assert set(seen) == set(sampler.captions())
        return seen

    return trained_on


@pytest.mark.parametrize(
    ("text", "settings", "caption"),
    [
        ("[trigger] on a sofa, [Name]", {"trigger": r"sks \1"}, r"sks \1 on a sofa, sks \1"),
        ("[TRIGGER] on a sofa", {"prompt": "a photo of sks toy"}, "sks toy on a sofa"),
        ("", {"prompt": "a photo of [trigger]", "trigger": "sks"}, "a photo of sks"),
        ("a sofa", {"trigger": "sks", "add_trigger": True}, "sks, a sofa"),
        ("a sofa, SKS", {"trigger": "sks", "add_trigger": True}, "a sofa, SKS"),
        ("sks toy, red, ||| sofa, sky;;;cloud|||best", {}, "sks toy, red, sofa, sky, cloud, best"),
        ("a {red|blue} {{toy}}", {"wildcards": True}, "a red {toy}"),
        ("first\r\n\r\nsecond\r\n", {"caption_lines": "random"}, "first"),
    ],
)
def test_the_caption_is_plain_text(captioned, text, settings, caption):
    dataset = captioned(text, **settings)
    assert dataset.examples[0].caption == caption
    assert "WARNING" not in str(dataset)


@pytest.mark.parametrize(
    ("text", "settings", "caption", "warning"),
    [
        ("a toy", {"trigger": "sks toy"}, "a toy", 'the trigger "sks toy" is in no caption'),
        ("sksx toy", {"prompt": "a photo of sks"}, "sksx toy", 'the trigger "sks" is in no caption'),
        ("[trigger], a toy", {}, "a toy", "no trigger to put into the captions of a.png"),
        ("a toy", {"add_trigger": True}, "a toy", "no trigger to put into the captions of a.png"),
        ("first\nsecond", {}, "first second", "lines of each caption are joined for a.png"),
        ("a {red|blue} toy", {}, "a {red|blue} toy", "captions of a.png. To pick one, turn wildcards on"),
    ],
)
def test_a_caption_that_may_not_mean_what_it_should_is_reported(captioned, text, settings, caption, warning):
    dataset = captioned(text, **settings)
    assert dataset.examples[0].caption == caption
    assert warning in str(dataset)


@pytest.mark.parametrize("settings", [{}, {"caption_lines": "random", "wildcards": True, "shuffle_tags": True}])
def test_a_json_caption_is_learned_whole(trained_on, captioned, settings):
    text = json.dumps({"scene": "red|blue", "light": {"from": "left", "kind": "sun|lamp"}}, indent=2)
    assert set(trained_on(text, **settings)) == {" ".join(text.split())}
    assert "WARNING" not in str(captioned(text, **settings))


def test_an_unclosed_wildcard_at_the_limit_is_plain_text(captioned):
    """In quadratic time, this would not end."""
    text = "{" + "a|" * 500_000
    assert captioned(text).examples[0].caption == captioned(text, wildcards=True).examples[0].caption == text


@given(
    st.lists(st.text("abc 玩", min_size=1).map(str.strip).filter(bool), min_size=1), st.integers(0, 3), st.integers()
)
def test_shuffling_keeps_every_tag_and_the_first_ones_first(tags, keep, seed):
    config = nbkit.Config(model="never/loaded", data="unused", output="unused", shuffle_tags=True, keep_tags=keep)
    for variant in variants_of(Example("a", " ,".join(tags), (1, 1), "", "", None), config, Random(seed), 4):
        assert variant.split(", ")[:keep] == tags[:keep] and sorted(variant.split(", ")) == sorted(tags)


def test_only_the_tags_between_the_separators_move(trained_on):
    seen = trained_on("sks, toy ||| a, b;;;c ||| best, last", shuffle_tags=True, keep_tags=0, variants=16)
    assert set(seen) == {"sks, toy, a, b, c, best, last", "sks, toy, b, c, a, best, last"}


def test_each_line_is_as_likely_however_few_the_variants(trained_on):
    settings = {"caption_lines": "random", "wildcards": True, "trigger": "sks", "add_trigger": True, "variants": 2}
    seen = trained_on("one\nsks two\n{3|three}", **settings)
    expected = {"sks, one": 200, "sks two": 200, "sks, 3": 100, "sks, three": 100}
    assert seen == pytest.approx(expected, abs=35)


@pytest.mark.parametrize("seed", range(3))
def test_every_choice_of_a_wildcard_is_trained_on(trained_on, seed):
    seen = trained_on("a {red|green|blue|} {{toy}}", wildcards=True, seed=seed)
    assert set(seen) == {"a red {toy}", "a green {toy}", "a blue {toy}", "a {toy}"}


def test_tag_dropout_drops_its_share_and_keeps_the_order(trained_on):
    text = "sks, " + ", ".join(f"{number:02}" for number in range(20))
    seen = trained_on(text, tag_dropout=0.25, variants=32)
    kept = [caption.split(", ") for caption in seen]
    assert all(tags[0] == "sks" and tags[1:] == sorted(tags[1:]) for tags in kept)
    assert sum(len(tags) - 1 for tags in kept) / len(kept) == pytest.approx(15, abs=1)
    assert seen == trained_on(text, tag_dropout=0.25, variants=32)
    assert set(seen) != set(trained_on(text, tag_dropout=0.25, variants=32, seed=1))


def test_a_changed_second_line_changes_the_digest(captioned):
    first, second = (captioned(f"one\n{line}", caption_lines="random").digests() for line in ("two", "three"))
    assert first != second


def test_a_tables_caption_has_lines_too(tmp_path):
    row = json.dumps({"file_name": "a.png", "text": "[trigger] one\ntwo"})
    dataset = read(write(tmp_path, {"a.png": PHOTO, "metadata.jsonl": row}), caption_lines="random", trigger="sks")
    assert dataset.examples[0].templates == ("sks one", "two")


@pytest.mark.parametrize(
    "name",
    ["metadata.json1", "metadata.jsonl.txt", "metadata (1).csv", "metdata.json", "meta_cap.json", "train.csv", "a.rtf"],
)
def test_captions_in_a_file_that_is_nearly_named_right_are_reported(tmp_path, name):
    files = {"a.png": PHOTO, name: '{"file_name": "a.png", "text": "mine"}', "settings.json": "{}"}
    assert f"not read: {name}. A " in str(read(write(tmp_path, files), prompt="a toy"))
