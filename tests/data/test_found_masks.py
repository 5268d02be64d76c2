"""masks="auto", with tiny models and with the real ones."""

import gc
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from huggingface_hub import constants
from PIL import Image

import nbkit
from nbkit.data.vision_models import EMBEDDING_MODEL, SEGMENTATION_MODEL
from nbkit.notebook.preview import Preview
from tests.support.checks import DENOISERS, calls_to, finished, same_bits
from tests.support.pictures import encoded, write
from tests.support.vision import tiny_dino, tiny_sam, toy, toy_box
from tests.support.widgets import text_of


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    return {EMBEDDING_MODEL: tiny_dino(folder / "dino"), SEGMENTATION_MODEL: tiny_sam(folder / "sam")}


@pytest.fixture
def take_models_away(hub):
    def take_models_away():
        hub.reset()
        shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)

    yield take_models_away
    take_models_away()


@pytest.fixture
def outlines(hub, tiny, take_models_away):
    """Random weights outline nothing, so SAM's answer becomes its box, with a hole, and then what `change` makes it."""

    def answer(call):
        logits, scores = call.output.pred_masks.fill_(-9), call.output.iou_scores.fill_(0.9)
        if (boxes := getattr(call, "input_boxes", None)) is not None:
            left, top, right, bottom = (boxes.flatten() / 4).int().tolist()
            logits[..., top:bottom, left:right] = 9
            logits[..., top + 8 : bottom - 8, left + 8 : right - 8] = -9
            answer.count += 1
        answer.change(logits, scores)
        call.module = None  # A record must not keep the model in memory.

    answer.count, answer.change = 0, lambda logits, scores: None
    hub.folders |= tiny
    with calls_to(transformers.Sam2Model, then=answer):
        yield answer


@pytest.fixture
def config(configure, tmp_path):
    """The last photo has only a speck."""
    (blank := Image.new("RGB", (128, 96), "grey")).paste("red", (64, 48, 72, 54))
    files = {"0.png": toy(0), "1.png": toy(5), "blank.png": blank}
    data = write(tmp_path / "toys", {name: encoded(image) for name, image in files.items()})
    return configure(data=data, masks="auto", steps=2, batch_size=3, crop="center", sample_steps=1)


def overlap(mask, number):
    (drawn := Image.new("L", mask.size)).paste(255, toy_box(number))
    found, drawn = np.asarray(mask) > 127, np.asarray(drawn) > 127
    return (found & drawn).sum() / (found | drawn).sum()


def test_the_preview_shows_each_mask_and_names_a_doubtful_one(config, outlines):
    data = nbkit.read_data(config)
    first, second, blank = data.examples
    assert overlap(first.mask, 0) > 0.7 and overlap(second.mask, 5) > 0.7 and blank.mask is None
    assert first.mask.getpixel((40, 39)) == 255, "the hole is filled"
    text = text_of(Preview(data, config))
    assert text.count("checkered outside its mask") == 2
    assert "the mask that was found is doubtful: blank.png (no subject stands out)" in text


@pytest.mark.parametrize(
    ("change", "doubt"),
    [
        (lambda logits, scores: scores.fill_(0.3), "the subject's outline is unclear"),
        (lambda logits, scores: logits.div_(18), "the subject's outline is unclear"),
        (lambda logits, scores: logits.neg_(), "no subject stands out"),
        (lambda logits, scores: logits[..., :1, :].fill_(9), "it may be a background or a close-up"),
    ],
)
def test_why_a_mask_is_doubtful(config, outlines, change, doubt):
    outlines.change = change
    first = nbkit.read_data(config).examples[0]
    assert first.mask is None and first.warnings == (f"doubtful mask, left out: {doubt}",)


def test_a_run_finds_its_masks_once_and_goes_on_without_the_models(
    config, outlines, take_models_away, tmp_path, capsys
):
    def models_in_memory(_):
        kinds = transformers.Sam2Model, transformers.Dinov2Model
        in_memory.append(any(type(each) in kinds for each in gc.get_objects()))

    in_memory = []
    with calls_to(*DENOISERS, then=models_in_memory):
        straight = nbkit.Trainer(config)
    assert in_memory and not any(in_memory)
    assert "doubtful: blank.png" in capsys.readouterr().out
    straight.run(steps=1)
    moved, origin = (shutil.copytree(config.output, tmp_path / name) for name in ("moved", "origin"))
    straight.run()

    take_models_away()
    assert same_bits(finished(config.replace(output=moved)).weights(), straight.weights())
    nbkit.Trainer(branch := config.replace(output=tmp_path / "branch", branch_from=origin))
    shutil.rmtree(origin)
    assert [bool(example.mask) for example in nbkit.read_data(branch).examples] == [True, True, False]
    # Not even a new photo makes a finished run look for the models.
    write(Path(config.data), {"new.png": encoded(toy(1))})
    assert len(nbkit.read_data(config).examples) == 4
    assert outlines.count == 2


def test_only_a_new_photo_or_a_damaged_line_is_segmented_again(config, outlines):
    before = nbkit.read_data(config).digests()
    kept = Path(config.output, "found-masks.jsonl")
    kept.write_text(kept.read_text().replace('"mask": "e', '"mask": "f', 1))
    Path(config.data, "1.png").rename(Path(config.data, "renamed.png"))
    after = nbkit.read_data(config).digests()
    assert outlines.count == 3 and (after["0.png"], after["renamed.png"]) == (before["0.png"], before["1.png"])


def test_a_users_own_mask_wins_and_each_concept_chooses(config, outlines, tmp_path):
    write(Path(config.data), {"0-masklabel.png": encoded(Image.new("L", (128, 96), 200))})
    plain = write(tmp_path / "plain", {"a.png": encoded(toy(1))})
    concepts = [{"data": config.data, "masks": "auto"}, {"data": plain}]
    data = nbkit.read_data(config.replace(data=[config.data, plain], masks=None, concepts=concepts))
    own, found, _, other = data.examples
    assert own.mask.getextrema() == (200, 200) and overlap(found.mask, 5) > 0.7 and other.mask is None
    assert outlines.count == 1 and "without a mask" not in str(data)


def test_a_model_that_cannot_be_had_stops_the_run_before_it_writes(config, hub):
    with pytest.raises(nbkit.Error, match=rf'masks is "auto".*{SEGMENTATION_MODEL}.*set masks to "none"'):
        nbkit.Trainer(config)
    assert not Path(config.output).exists()


@pytest.mark.slow
def test_the_real_models_outline_a_toy(config, published, monkeypatch):
    monkeypatch.setattr("nbkit.loading.vision.transformers_folder", lambda name: Path(published(name)))
    for name in ("0.png", "blank.png"):
        Path(config.data, name).unlink()
    assert overlap(nbkit.read_data(config).examples[0].mask, 5) > 0.9
