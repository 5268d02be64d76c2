"""Uploads, captions and drops belong to images, whatever is renamed, moved, pasted or branched."""

import hashlib
import json
import re
import shutil
from itertools import product
from pathlib import Path

import pytest

import nbkit
from nbkit.notebook.preview import Preview
from tests.support.forms import captions_of, card_of, paste, preview_of, type_caption, zipped
from tests.support.pictures import write
from tests.support.widgets import beside, click, fill_in, inputs_of, picture, restart, text_of, upload

pytestmark = pytest.mark.usefixtures("runs")
RED, GREEN, BLUE = map(picture, NAMES := ("red", "green", "blue"))
COLOURS = {hashlib.sha256(picture(name)).hexdigest(): name for name in NAMES}


def by_colour(config, what="caption"):
    return {COLOURS[each.content_digest]: getattr(each, what) for each in nbkit.read_data(config).examples}


@pytest.fixture
def form():
    fill_in(form := nbkit.Form(), output="toy", prompt="sks toy")
    return form


@pytest.mark.parametrize("order", [1, -1], ids=["photos first", "captions first"])
@pytest.mark.parametrize("photos", ["one zip", "two zips"])
def test_captions_in_folders_go_to_the_photos_in_those_folders(form, order, photos):
    zips = [("pets.zip", zipped({"dog/1.png": RED, "cat/1.png": GREEN}))]
    if photos == "two zips":
        zips = [("a.zip", zipped({"dog/1.png": RED})), ("cat.zip", zipped({"1.png": GREEN}))]
    for files in [zips, [("texts.zip", zipped({"dog/1.txt": "a dog", "cat/1.txt": "a cat"}))]][::order]:
        upload(form, files)
    assert by_colour(form.config) == {"red": "a dog", "green": "a cat"}


def test_a_caption_that_could_be_for_two_photos_goes_to_neither_and_one_for_a_photo_never_to_a_later_one(form):
    upload(form, [("00.png", RED), ("00.txt", b"red")])
    upload(form, [("more.zip", zipped({"00.png": GREEN}))])
    upload(form, [("00.txt", b"whose?")])
    assert by_colour(form.config) == {"red": "red", "green": "sks toy"}
    assert "could be for photos/00.png, more.zip/00.png" in text_of(form)


def test_two_captions_that_could_be_for_one_photo_are_not_used(form):
    upload(form, [("1.png", RED), ("texts.zip", zipped({"dog/1.txt": "a dog", "cat/1.txt": "a cat"}))])
    assert by_colour(form.config) == {"red": "sks toy"} and "could each be for 1.png" in text_of(form)


def test_a_caption_from_another_folder_waits_for_its_own_photo(form):
    texts = zipped({"dog/1.txt": "a dog", "dog/2.txt": "a puppy", "cat/1.txt": "a cat"})
    upload(form, [("cat.zip", zipped({"cat/1.png": RED, "cat/2.png": BLUE})), ("texts.zip", texts)])
    assert by_colour(form.config) == {"red": "a cat", "blue": "sks toy"}
    upload(form, [("1.png", GREEN)])
    assert by_colour(form.config) == {"red": "a cat", "blue": "sks toy", "green": "a dog"}


def test_a_photo_that_was_numbered_still_goes_by_its_name(form):
    upload(form, [("00.png", RED), ("00.txt", b"red")])
    upload(form, [("00.txt", b"reddish")])
    assert 'gets "reddish" in place of "red"' in text_of(form)
    upload(form, [("00.png", GREEN)])
    upload(form, [("00.txt", b"green")])
    assert by_colour(form.config) == {"red": "reddish", "green": "sks toy"} and "could be for" in text_of(form)
    upload(form, [("00.txt", b"green"), ("00.png", GREEN)])
    assert by_colour(form.config) == {"red": "reddish", "green": "green"}


def test_a_spare_row_is_for_more_photos_of_its_own_source_only(form):
    upload(form, [("0.png", RED), ("metadata.csv", b"file_name,text\n0.png,red\n1.png,green\n2.png,spare")])
    upload(form, [("1.png", GREEN)])
    upload(form, [("other.zip", zipped({"2.png": BLUE}))])
    assert 'does not get "spare"' in text_of(form)
    assert by_colour(form.config) == {"red": "red", "green": "green", "blue": "sks toy"}


def test_captions_that_come_ahead_of_a_new_subject_leave_the_trained_run(form, pretend_to_train):
    upload(form, [("0.png", RED), ("0.txt", b"red")])
    pretend_to_train(old := form.config)
    upload(form, [("0.txt", b"green"), ("1.txt", b"blue")])
    upload(form, [("0.png", GREEN), ("1.png", BLUE)])
    assert by_colour(form.config) == {"green": "green", "blue": "blue"} and by_colour(old) == {"red": "red"}


def test_a_new_run_gets_all_of_its_upload_and_a_trained_one_no_more_photos(form, pretend_to_train, runs):
    upload(form, [("0.png", RED), ("0.txt", b"red")])
    pretend_to_train(other := form.config.replace(output=runs / "other", prompt="other"))
    upload(form, [("1.png", GREEN)])
    pretend_to_train(form.config)
    upload(form, [("0.png", RED), ("2.png", BLUE)])
    assert by_colour(form.config) == {"red": "red", "blue": "sks toy"} and by_colour(other) == {"red": "other"}


def test_undo_leaves_no_caption_typed(form):
    upload(form, [("a.zip", zipped({"a.png": RED, "a.txt": "red"}))])
    fill_in(preview := preview_of(form), Word="sks")
    click(preview, "Add to all")
    click(preview, "Undo")
    upload(form, [("a.txt", b"new")])
    assert by_colour(form.config) == {"red": "new"}


def test_a_form_json_of_the_users_own_is_kept(runs):
    write(runs, {"mine/form.json": b'{"my": "notes"}'})
    fill_in(nbkit.Form(), output="mine", prompt="sks toy")
    assert (runs / "mine/form.json.before").read_text() == '{"my": "notes"}'


def test_an_uploaded_caption_never_replaces_a_typed_one(form):
    upload(form, [("00.png", RED)])
    type_caption(preview_of(form), "00.png", "typed")
    upload(form, [("00.txt", b"uploaded")])
    assert by_colour(form.config) == {"red": "typed"} and 'does not get "uploaded"' in text_of(form)


def test_a_waiting_caption_finds_a_folder_that_is_typed_later(form, tmp_path):
    upload(form, [("a.txt", b"red")])
    write(tmp_path, {"mine/a.png": RED})
    fill_in(form, data=str(tmp_path / "mine"))
    assert by_colour(form.config) == {"red": "red"}


def test_a_caption_is_kept_at_each_key_and_reaches_a_preview_that_was_made_meanwhile(form):
    upload(form, [("a.png", RED)])
    box = (first := preview_of(form))._cards[0]._caption
    assert box.continuous_update
    for typed in ("a", "a ", "a \n", "a \nt"):
        box.value = typed
        assert box.value == typed
    second = preview_of(form)
    box.value += "oy"
    assert by_colour(form.config) == {"red": "a toy"} and second._cards[0]._caption.value == "a toy"
    assert "Without a caption" not in text_of(first)


def test_captions_and_drops_outlast_a_renamed_folder_and_renamed_files(form, tmp_path):
    write(tmp_path, {"old/a.png": RED, "old/b.png": GREEN, "old/c.png": BLUE, "old/c copy.png": BLUE})
    fill_in(form, data=str(tmp_path / "old"))
    type_caption(preview := preview_of(form), "a.png", "typed")
    for name in ("b.png", "c.png"):
        click(card_of(preview, name), "Drop")
    new = (tmp_path / "old").rename(tmp_path / "new")
    (new / "b.png").rename(new / "z.png")
    fill_in(form, data=str(new))
    assert captions_of(form.config) == {"a.png": "typed", "c copy.png": "sks toy"}
    # It was dropped as a duplicate, which it no longer is.
    (new / "c copy.png").unlink()
    assert captions_of(form.config) == {"a.png": "typed", "c.png": "sks toy"}


def test_the_same_photos_uploaded_to_a_trained_run_keep_their_captions_and_drops(form, pretend_to_train):
    files = {"a.png": RED, "b.png": GREEN}
    upload(form, [("photos.zip", zipped(files))])
    type_caption(preview := preview_of(form), "a.png", "typed")
    click(card_of(preview, "b.png"), "Drop")
    pretend_to_train(config := form.config)
    upload(form, [("again.zip", zipped(dict(reversed(files.items()))))])
    assert form.config == config and "toy already has again.zip" in text_of(form)
    upload(form, [("photos.zip", zipped(files | {"c.png": BLUE}))])
    assert form.config.output != config.output and by_colour(form.config) == {"red": "typed", "blue": "sks toy"}


def test_new_photos_leave_the_old_subjects_settings_behind(form, pretend_to_train):
    upload(form, [("a.png", RED)])
    pretend_to_train(form.config.replace(sample_prompts=["sks toy on a beach"], trigger="sks toy", flip=True))
    restart()
    fill_in(form := nbkit.Form(), trigger="zwx")
    assert 'No sample prompt has "zwx"' in text_of(form)
    upload(form, [("b.png", GREEN)])
    assert (form.config.sample_prompts, form.config.trigger, form.config.flip) == ((), "zwx", True)


def test_a_branch_of_a_branch_keeps_its_own_lists(configure, photos, runs):
    config = configure(output=runs / "first", steps=1, sample_every=0)
    type_caption(preview := Preview(nbkit.read_data(config), config), "0.png", "typed")
    click(card_of(preview, "1.png"), "Drop")
    expected = captions_of(config)
    nbkit.Trainer(config).run()
    nbkit.Trainer(second := config.replace(output=runs / "second", branch_from=runs / "first"))
    type_caption(preview, "0.png", "typed for the origin alone")
    assert captions_of(second) == expected
    (runs / "first").rename(runs / "moved")
    assert (
        captions_of(second)
        == captions_of(config.replace(output=runs / "third", branch_from=runs / "second"))
        == expected
    )


@pytest.mark.parametrize("what", ["the run", "the runs folder"])
def test_from_file_finds_the_uploads_of_a_moved_run(form, pretend_to_train, runs, tmp_path, what):
    upload(form, [("a.png", RED), ("a.txt", b"red"), ("b.zip", zipped({"b.png": GREEN}))])
    pretend_to_train(form.config)
    moved = (runs / "toy").rename(tmp_path / "toy") if what == "the run" else runs.rename(tmp_path / "else") / "toy"
    assert by_colour(nbkit.Config.from_file(moved)) == {"red": "red", "green": "sks toy"}


def test_a_run_without_its_uploads_says_where_they_belong_and_takes_them_again(form, pretend_to_train, runs):
    upload(form, [("b.zip", archive := zipped({"b.png": GREEN}))])
    pretend_to_train(config := form.config)
    shutil.rmtree(runs / "uploads")
    with pytest.raises(nbkit.Error, match=r"kept beside the runs. Put uploads/\w+/b.zip"):
        nbkit.read_data(config)
    upload(form, [("b.zip", archive)])
    assert form.config == config and by_colour(config) == {"green": "sks toy"}


KOHYA = 'network_dim = 8\ndataset_config = "D:/sets.toml"\n[[datasets]]\n'
SUBSET = '[[datasets.subsets]]\nimage_dir = "D:/img/{}"\nclass_tokens = "{}"\nnum_repeats = {}\n'.format
CONCEPT = '[[concepts]]\ndata = "/gone/{}"\nprompt = "{}"\nrepeats = {}\n'.format
CONCEPTS = CONCEPT("toy", "sks", 3) + CONCEPT("hat", "zwx", 2)
PASTED = {
    "kohya": KOHYA + SUBSET("toy", "sks", 3) + SUBSET("hat", "zwx", 2),
    "lists": 'data = ["/gone/toy", "/gone/hat"]\nrepeats = [3, 2]\n' + re.sub("repeats.*", "", CONCEPTS),
    "nbkit": CONCEPTS,
}
UPLOADED = {
    "one zip": [("project.zip", zipped({"img/toy/a.png": RED, "img/hat/a.png": GREEN}))],
    "a zip each": [("hat.zip", zipped({"a.png": GREEN})), ("toy.zip", zipped({"a.png": RED}))],
}


@pytest.mark.parametrize(
    ("text", "files", "order"),
    [
        pytest.param(*case, marks=pytest.mark.slow if number % 5 else ())
        for number, case in enumerate(product(PASTED, UPLOADED, [1, -1]))
    ],
)
def test_a_pasted_configs_folders_keep_their_settings(form, text, files, order):
    for action, given in [(paste, PASTED[text]), (upload, UPLOADED[files])][::order]:
        action(form, given)
        restart()
        form = nbkit.Form()
    fill_in(form, output="renamed")
    assert by_colour(form.config) == {"red": "sks", "green": "zwx"}
    assert by_colour(form.config, "repeats") == {"red": 3, "green": 2}
    upload(form, [*UPLOADED[files], ("c.png", BLUE)])
    assert len(nbkit.read_data(form.config).examples) == 3
    assert by_colour(form.config, "repeats") == {"red": 3, "green": 2, "blue": 1}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("order", [1, -1], ids=["pasted first", "uploaded first"])
def test_uploads_of_other_names_take_the_folders_places_in_order(form, order, count):
    files = [("a.zip", zipped({"a.png": RED})), ("b.zip", zipped({"a.png": GREEN}))][:count]
    for action, given in [(paste, PASTED["kohya"]), (upload, files)][::order]:
        action(form, given)
    assert by_colour(form.config, "repeats") == dict([("red", 3), ("green", 2)][:count])


def test_photos_that_are_added_to_a_trained_run_replace_its_lost_ones(form, pretend_to_train, runs):
    upload(form, [("a.png", RED)])
    pretend_to_train(form.config)
    shutil.rmtree(runs / "uploads")
    upload(form, [("a.png", RED)])
    click(form, "Add them to that run instead")
    assert Path(form.config.output).name == "toy" and by_colour(form.config) == {"red": "sks toy"}


@pytest.mark.parametrize("within", ["", "7_toy/"])
@pytest.mark.parametrize("order", [1, -1], ids=["pasted first", "uploaded first"])
def test_photos_take_the_place_of_a_pasted_folder_and_its_repeats(form, order, within):
    text = KOHYA + SUBSET("7_toy", "sks", 7)
    for action in [lambda: paste(form, text), lambda: upload(form, [("a.zip", zipped({f"{within}a.png": RED}))])][
        ::order
    ]:
        action()
    assert by_colour(form.config, "repeats") == {"red": 7} and "D:" not in inputs_of(form)["data"].value


@pytest.mark.parametrize("has_classes", [False, True])
@pytest.mark.parametrize("order", [1, -1], ids=["pasted first", "uploaded first"])
def test_a_pasted_class_folder_is_found_in_the_upload_or_left_out(form, order, has_classes):
    text = 'network_dim = 8\ntrain_data_dir = "D:/p/img"\nreg_data_dir = "D:/p/reg"'
    files = {"p/img/2_sks/a.png": RED} | ({"p/reg/1_toy/b.png": GREEN} if has_classes else {})
    for action, given in [(paste, text), (upload, [("p.zip", zipped(files))])][::order]:
        action(form, given)
    assert by_colour(form.config, "repeats") == {"red": 2} and "D:" not in repr(form.config)
    assert len(nbkit.read_data(form.config).class_examples) == has_classes


@pytest.fixture
def stored_by_name(runs):
    """A run's inputs as the form used to keep them: within the run, and matched by name."""
    files = {"photos/a.png": RED, "photos/b.png": GREEN, "photos/c.png": BLUE, "photos/c2.png": BLUE}
    write(runs / "toy/uploads", files | {"captions/a.txt": b"uploaded"})
    digests = {name: digest for digest, name in COLOURS.items()}
    dropped = [f"photos/b.png {digests['green'][:12]}", f"photos/c.png {digests['blue'][:12]}"]
    (runs / "toy/dropped.json").write_text(json.dumps(dropped))
    row = {"name": "c.png", "text": "typed", "sha256": digests["blue"], "only_if_missing": False}
    (runs / "toy/captions.jsonl").write_text(json.dumps(row) + "\n")
    settings = {"model": "demo", "data": ["uploads/photos"], "prompt": "sks toy"}
    (runs / "toy/form.json").write_text(json.dumps(settings))
    (runs / "shown.json").write_text('{"any": "toy"}')
    return {"a.png": "uploaded", "c2.png": "typed"}


@pytest.mark.parametrize("is_trained", [False, True])
def test_inputs_that_were_stored_by_name_open_whole_and_move(stored_by_name, pretend_to_train, runs, is_trained):
    form = nbkit.Form()
    assert captions_of(form.config) == stored_by_name
    if is_trained:
        pretend_to_train(form.config)
        assert captions_of(nbkit.Config.from_file((runs / "toy").rename(runs / "moved"))) == stored_by_name
        (runs / "moved").rename(runs / "toy")
    fill_in(form, output="new")
    assert (runs / "toy").exists() == is_trained
    shutil.rmtree(runs / "toy", ignore_errors=True)
    click(card_of(preview_of(form), "b.png"), "Bring back")
    assert captions_of(form.config) == stored_by_name | {"b.png": "sks toy"}
    upload(form, [("a.png", picture("tan"))])
    assert nbkit.read_data(form.config).examples[-1].caption == "sks toy"


def test_a_wrong_path_gets_a_remedy(drive):
    (drive.top / "Pictures/toy").mkdir(parents=True)
    form, top = nbkit.Form(), drive.top
    for typed, remedy in [
        (f"{top}/Picturs/TOY", f"Did you mean {top}/Pictures/toy?"),
        ("/content/MyDrive/Pictures/toy", f"Did you mean {top}/Pictures/toy?"),
        ("/Pictures/toy", f"Did you mean {top}/Pictures/toy?"),
        (f"{top}/Pictures/elephant", f"{top}/Pictures holds toy."),
        (f"{top}/Pictures/" + "x" * 300, f"{top}/Pictures holds toy."),
        (r"C:\Users\me\toy", "a path on another computer"),
    ]:
        fill_in(form, data=typed)
        with pytest.raises(nbkit.Error) as error:
            nbkit.read_data(form.config)
        assert remedy in beside(form, "data") and remedy in str(error.value), typed


def test_the_headline_counts_epochs_and_says_when_steps_beats_them(configure, runs):
    nbkit.Trainer(configure(output=runs / "toy", steps=None, epochs=1, batch_size=3, sample_every=0)).run()
    form = nbkit.Form()
    assert "finished at step 2. Raise epochs" in text_of(form)
    fill_in(form, epochs="3")
    assert "resuming at step 2 of 6" in text_of(form)
    fill_in(form, batch_size="1")
    assert "resuming at step 2 of 3 epochs" in text_of(form)
    fill_in(form, steps="9")
    assert "of 9. epochs is ignored, because steps is also set" in text_of(form)


def test_a_pasted_name_with_a_slash_makes_one_folder(runs):
    paste(form := nbkit.Form(), 'model = "demo"\ndata = "demo"\noutput = "my toy/v2"')
    assert Path(form.config.output) == runs / "my toy-v2"


def test_a_list_that_cannot_be_reached_is_not_taken_for_none(form, runs):
    upload(form, [("a.png", RED)])
    config = form.config
    (runs / "toy/captions.jsonl").symlink_to("captions.jsonl")  # Asking after it fails, as on a drive that hangs.
    with pytest.raises(nbkit.Error, match=r"Cannot read .*captions\.jsonl"):
        nbkit.read_data(config)
