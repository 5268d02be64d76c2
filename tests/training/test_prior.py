import os
import shutil
import signal

import pytest
from diffusers.models.autoencoders.vae import Decoder
from PIL import Image

import nbkit
from nbkit.events import redirected
from tests.support.checks import DENOISERS, calls_to, difference, finished, same_bits, snapshot, stock_pipeline
from tests.support.pictures import encoded, halves, write

PRIOR = {"class_prompt": "a toy", "class_images": 4, "sample_steps": 1}


def pictures_drawn_by_opening(config):
    with calls_to(Decoder) as calls:
        nbkit.Trainer(config)
    return len(calls) - 1  # one is the preflight's


def test_a_users_file_with_a_generated_images_name_is_kept(configure, tmp_path):
    folder = write(tmp_path / "class", {"class-00000.png": (half := encoded(halves())[:80])})
    nbkit.Trainer(configure(class_data=folder, **PRIOR | {"class_images": 1}))
    assert (folder / "class-00000.png.before").read_bytes() == half


def test_generating_carries_on_after_stop_and_damage_and_is_reused(configure, tmp_path, capsys):
    nbkit.Trainer(configure(class_data=tmp_path / "straight", **PRIOR))
    config = configure(class_data=(folder := tmp_path / "class"), **PRIOR)

    def stop_in_the_third(_):
        if len(calls) == 4:
            os.kill(os.getpid(), signal.SIGINT)

    with calls_to(Decoder, then=stop_in_the_third) as calls, pytest.raises(KeyboardInterrupt):
        nbkit.Trainer(config)
    assert len(list(folder.iterdir())) == 2
    (folder / "class-00000.png").write_bytes(b"")
    assert pictures_drawn_by_opening(config) == 3
    assert "Generating 3 of 4 class images" in capsys.readouterr().out
    assert snapshot(folder) == snapshot(tmp_path / "straight")
    assert len(set(snapshot(folder).values())) == 4
    assert pictures_drawn_by_opening(config.replace(output=tmp_path / "another")) == 0


def test_generating_shows_its_progress(configure):
    with redirected((events := []).append):
        nbkit.Trainer(configure(**PRIOR))
    assert [event.done for event in events if getattr(event, "task", "") == "Generating class images"] == [
        0,
        1,
        2,
        3,
        4,
    ]


def test_the_users_own_images_count_and_stay(configure, tmp_path):
    (folder := tmp_path / "class").mkdir()
    Image.new("RGB", (90, 60), "red").save(folder / "mine.jpg")
    before = snapshot(folder)
    assert pictures_drawn_by_opening(configure(class_data=folder, **PRIOR)) == 3
    assert before.items() <= snapshot(folder).items()


@pytest.mark.parametrize("recipe", [{"train_text_encoder": True}, {"adapter": "none"}])
@pytest.mark.slow
def test_class_images_are_the_base_models_even_in_the_middle_of_a_run(configure, tmp_path, recipe):
    straight = nbkit.Trainer(configure(output=tmp_path / "straight", **PRIOR, **recipe))
    straight.run(steps=3)
    config = straight.config.replace(output=shutil.copytree(tmp_path / "straight", tmp_path / "run"))
    straight.run()
    drawn = list((tmp_path / "run/class-images").rglob("*.png"))
    assert len(drawn) == 4
    for path in drawn:
        path.unlink()
    assert same_bits(finished(config).weights(), straight.weights())


def test_another_class_prompt_gets_its_own_images(configure):
    nbkit.Trainer(config := configure(**PRIOR))
    assert pictures_drawn_by_opening(config.replace(class_prompt="a photo")) == 4


def test_the_loss_adds_the_weighted_loss_of_a_class_image_for_each_sample(configure):
    config = configure(batch_size=2, crop="center")
    plain = nbkit.Trainer(config).step().loss
    trainer = nbkit.Trainer(config.replace(**PRIOR))
    with calls_to(*DENOISERS) as calls:
        whole = trainer.step().loss
    assert nbkit.Trainer(config.replace(prior_weight=0.25, **PRIOR)).step().loss == pytest.approx(
        plain + 0.25 * (whole - plain)
    )
    assert 0.5 < (whole - plain) / plain < 2
    class_prompt = stock_pipeline(config.model).encode_prompt("a toy", "cpu", 2, False)[0].detach()
    assert difference(calls[1].encoder_hidden_states, class_prompt).max() < 1e-5
    assert set(calls[0].timestep.tolist()).isdisjoint(calls[1].timestep.tolist())


def test_class_images_never_become_training_images(configure, photos):
    with pytest.raises(nbkit.Error, match="their images would mix"):
        nbkit.Trainer(configure(class_data=photos / "class", **PRIOR))
    nbkit.Trainer(config := configure(output=photos / "run", **PRIOR))
    assert len(nbkit.read_data(config).examples) == 5


def test_class_images_generated_for_another_prompt_are_pointed_out(configure, tmp_path, capsys):
    config = configure(class_prompt="a toy", class_images=1, class_data=tmp_path / "class")
    nbkit.Trainer(config)
    assert "were generated for" not in capsys.readouterr().out
    nbkit.Trainer(config.replace(class_prompt="a dog"))
    assert "were generated for 'a toy'" in capsys.readouterr().out


@pytest.mark.slow
def test_a_class_image_that_drive_copied_or_changed_does_not_change_the_run(configure, uninterrupted, tmp_path):
    settings = {"class_prompt": "a toy", "class_images": 3}
    nbkit.Trainer(configure(**settings)).run(steps=1)
    first, second, _ = sorted((tmp_path / "run/class-images").glob("*/*"))
    first.with_stem(f"{first.stem} (1)").write_bytes(first.read_bytes())
    whole = second.read_bytes()
    second.write_bytes(whole[:-14] + bytes([whole[-14] ^ 1]) + whole[-13:])
    assert same_bits(finished(configure(**settings)).weights(), uninterrupted(**settings).weights())
    assert second.read_bytes() == whole


@pytest.mark.parametrize("family", ["klein", "z-image", "anima", "krea"])
@pytest.mark.slow
def test_class_images_are_generated_and_learned_whatever_the_length_of_their_captions(configure, tmp_path, family):
    folder = write(tmp_path / "class", {"mine.png": encoded(halves()), "mine.txt": "a photo of a toy on a table"})
    config = configure(family, batch_size=2, crop="center")
    plain = nbkit.Trainer(config).step().loss
    trainer = nbkit.Trainer(config.replace(**PRIOR | {"class_images": 2, "class_data": folder}))
    assert Image.open(folder / "class-00000.png").size == (32, 32)
    assert 0.25 < (trainer.step().loss - plain) / plain < 4


def test_a_class_image_has_its_caption_as_soon_as_it_is_generated(configure, tmp_path):
    folder = write(tmp_path / "class", {"class-00000.txt": "a green toy"})
    settings = PRIOR | {"class_images": 2, "class_prompt": "a {red|blue} toy", "wildcards": True, "class_data": folder}
    config = configure(batch_size=2, **settings)
    assert nbkit.Trainer(config).step().loss == nbkit.Trainer(config).step().loss
