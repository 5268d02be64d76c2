from collections import Counter

import pytest

import nbkit
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.data.crops import crop_to, nearest_bucket
from nbkit.data.sampler import Sampler
from nbkit.seeds import derive_seed

RECIPE = Hyperparameters(resolution=32, target_layers=(), sample_steps=1, sample_guidance=1)


@pytest.fixture
def batches(photos):
    def batches(steps, **settings):
        config = nbkit.Config(model="unused", data=photos, output="unused", prompt="toy", **settings)
        sampler = Sampler(nbkit.read_data(config).examples, config, RECIPE.overridden_by(config, 1), size_multiple=8)
        return [batch for step in range(steps) for batch in sampler.batches(step)]

    return batches


def in_order(batches):
    items = {item.seed: item for batch in batches for item in batch}
    return [items[derive_seed(0, "noise", number)] for number in range(sum(map(len, batches)))]


@pytest.mark.parametrize(
    ("original", "resolution", "bucket"),
    [
        ((3000, 3000), 1024, (1024, 1024)),
        ((6000, 4000), 1024, (1216, 832)),
        ((1080, 1920), 1024, (768, 1344)),
        ((4032, 3024), 512, (576, 448)),
        ((9000, 500), 512, (1024, 256)),
        ((100, 101), 520, (520, 520)),
    ],
)
def test_buckets(original, resolution, bucket):
    assert nearest_bucket(original, resolution, 8) == bucket


@pytest.mark.parametrize("resolution", [16, 48, 80, 272, 512, 784])
@pytest.mark.parametrize("original", [(1, 1000), (333, 777), (101, 100), (4000, 3)])
def test_a_crop_fits_the_model_and_lies_inside_its_image(original, resolution):
    width, height = nearest_bucket(original, resolution, 16)
    crop = crop_to(original, (width, height), flipped=False)
    assert width % 16 == height % 16 == 0
    assert width * height <= resolution**2
    assert 0 <= crop.left <= crop.resized[0] - width
    assert 0 <= crop.top <= crop.resized[1] - height


def test_each_epoch_holds_each_image_once_in_a_new_order(batches):
    names = [item.example.name for item in in_order(batches(10, batch_size=3))]
    epochs = [tuple(names[start : start + 5]) for start in range(0, 30, 5)]
    assert all(len(set(epoch)) == 5 for epoch in epochs)
    assert len(set(epochs)) > 3


def test_a_batch_has_one_size_and_the_split_does_not_change_the_samples(batches):
    split = batches(5, batch_size=2, accumulation=2)
    assert all(len(batch) <= 2 and len({item.crop.size for item in batch}) == 1 for batch in split)
    assert len({batch[0].crop.size for batch in split}) == 3
    assert in_order(split) == in_order(batches(5, batch_size=4))


def test_nothing_is_augmented_unless_asked(batches):
    items = in_order(batches(50))
    assert len({(item.crop, item.caption) for item in items}) == 5
    assert not any(item.crop.flipped for item in items)


def test_augmentation_has_the_stated_number_of_variants(batches):
    items = in_order(batches(1000, crop="random", flip=True, shuffle_tags=True, variants=2))
    wide = [item for item in items if item.example.name == "4.png"]
    assert Counter(crop.flipped for crop in {item.crop for item in wide}) == {False: 2, True: 2}
    assert 80 < sum(item.crop.flipped for item in wide) < 120
    captions = {item.caption for item in items if item.example.name == "0.png"}
    assert len(captions) == 2
    for caption in captions:
        assert caption.startswith("sks, ")
        assert sorted(caption.split(", ")) == ["on a table", "red", "sks", "toy"]


@pytest.fixture
def draws(photos):
    """The captions that one image is shown with."""
    (photos / "0.txt").write_text("sks, " + ", ".join(f"tag {number}" for number in range(12)))

    def draws(steps, most_captions=10**4, **settings):
        config = nbkit.Config(model="unused", data=photos, output="unused", prompt="toy", steps=steps, **settings)
        hparams = RECIPE.overridden_by(config, 1)
        sampler = Sampler(nbkit.read_data(config).examples, config, hparams, 8, most_captions=most_captions)
        items = [item for step in range(steps) for batch in sampler.batches(step) for item in batch]
        assert {item.caption for item in items} <= set(sampler.captions())
        return [item.caption for item in items if item.example.name == "0.png"], sampler.draws_reused

    return draws


@pytest.mark.parametrize("settings", [{}, {"resolution": [32, 64], "batch_size": 3}])
def test_tags_are_drawn_afresh_each_time_and_more_steps_change_no_earlier_draw(draws, settings):
    captions, reused = draws(500, shuffle_tags=True, **settings)
    assert len(set(captions)) == len(captions) >= 100 and reused is None
    assert draws(600, shuffle_tags=True, **settings)[0][: len(captions)] == captions


@pytest.mark.parametrize(("room", "count"), [(100, 20), (30, 6), (5, 4)])
def test_draws_stay_within_the_caches_room(draws, room, count):
    captions, reused = draws(500, room, shuffle_tags=True)
    assert len(set(captions)) == reused == count
