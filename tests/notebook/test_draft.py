"""What the preview shows is what Run all trains; no byte that was given is gone; and no other run changes."""

import copy
import hashlib
import os
import re
import shutil
from base64 import b64encode
from dataclasses import dataclass, field
from random import Random

import ipywidgets
import pytest

import nbkit
from nbkit.storage.headers import read_header
from tests.support.checks import snapshot
from tests.support.forms import captions_of, card_of, open_run, paste, preview_of, type_caption, zipped
from tests.support.widgets import (
    ask,
    channels_in,
    choose,
    click,
    fill_in,
    inputs_of,
    picture,
    restart,
    text_of,
    upload,
    widgets_in,
)

pytestmark = pytest.mark.usefixtures("runs")
COMMAND = "python train_dreambooth_lora.py --pretrained_model_name_or_path=demo --instance_data_dir={} --output_dir={}"


@dataclass
class Expected:
    prompt: str | None = None
    steps: int | None = None
    # The photos, by their digests, with the line under Photos that each came on.
    photos: dict = field(default_factory=dict)
    typed: dict = field(default_factory=dict)
    uploaded: dict = field(default_factory=dict)
    dropped: set = field(default_factory=set)
    # The run as it was last trained, if it has been.
    trained: "Expected | None" = None

    def forget_edits(self):
        self.prompt, self.steps, self.photos = self.trained.prompt, self.trained.steps, dict(self.trained.photos)


def digest_of(content):
    return hashlib.sha256(content).hexdigest()


class User:
    """Acts on a form at random, and keeps its own account of what each run should hold. Names clash on purpose."""

    def __init__(self, seed, runs, train):
        self.random, self.runs, self.pretend_to_train, self.count = Random(seed), runs, train, 0
        self.form, self.expected, self.given, self.zips = nbkit.Form(), {}, set(), {}
        fill_in(self.form, output="first", prompt="a prompt")
        self.shown, self.expected["first"] = "first", Expected("a prompt")
        self.upload_photo()

    @property
    def run(self):
        return self.expected[self.shown]

    @property
    def lines(self):
        return inputs_of(self.form)["data"].value.split("\n")

    def fresh(self, kind):
        self.count += 1
        return f"{kind}{self.count}"

    def fresh_photo(self):
        self.count += 1
        self.given.add(content := picture((self.count, 0, 0)))
        return self.random.choice(["00.png", "01.png"]), content

    def give(self, *files):
        self.given.update(content for _, content in files)
        upload(self.form, files)

    def any_card(self):
        preview = preview_of(self.form)
        return self.random.choice([card for card in preview._cards if card.widget in widgets_in(preview)])

    def follow_into_a_new_run(self, expected):
        name = inputs_of(self.form)["output"].value
        assert name not in self.expected
        self.shown, self.expected[name] = name, expected

    def got_photo(self, content):
        if (before := self.run).trained:
            self.follow_into_a_new_run(Expected(before.prompt, before.steps))
            before.forget_edits()
        (example,) = (
            each for each in nbkit.read_data(self.form.config).examples if each.content_digest == digest_of(content)
        )
        self.run.photos[example.content_digest] = example.concept.data

    def type(self):
        self.run.prompt, self.run.steps = self.fresh("prompt "), self.random.randrange(10, 99)
        fill_in(self.form, prompt=self.run.prompt, steps=str(self.run.steps))

    def upload_photo(self):
        self.give(photo := self.fresh_photo())
        self.got_photo(photo[1])

    def upload_photo_and_caption(self):
        (name, content), caption = self.fresh_photo(), self.fresh("uploaded ")
        self.give((name.replace(".png", ".txt"), caption.encode()), (name, content))
        self.got_photo(content)
        self.run.uploaded[digest_of(content)] = caption

    def upload_zip(self):
        name, content = self.fresh_photo()
        self.give(("photos.zip", archive := zipped({name: content})))
        self.got_photo(content)
        self.zips[digest_of(content)] = archive

    def upload_a_zip_again(self):
        for digest in sorted(self.zips.keys() & self.run.photos.keys())[:1]:
            self.give(("photos (1).zip", self.zips[digest]))

    def add_to_the_trained_run(self):
        self.train()
        before, photos = self.shown, dict(self.run.photos)
        self.upload_photo_and_caption()
        self.edit_caption()
        self.put_a_file_in_the_run()
        click(self.form, "Add them to that run instead")
        new, self.shown = self.expected.pop(self.shown), before
        self.run.photos, self.run.typed = photos | new.photos, self.run.typed | new.typed

    def put_a_file_in_the_run(self):
        (self.runs / self.shown / self.fresh("own")).write_bytes(self.fresh_photo()[1])

    def replace_the_photos(self):
        if not self.run.trained:
            fill_in(self.form, data="")
            self.run.photos = {}
            self.upload_photo()

    def remove_a_line(self):
        gone, *others = self.random.sample(self.lines, len(self.lines))
        if others:
            fill_in(self.form, data="\n".join(others))
            self.run.photos = {digest: line for digest, line in self.run.photos.items() if line != gone}

    def upload_caption(self):
        example, caption = self.any_card()._example, self.fresh("uploaded ")
        dataset = nbkit.read_data(self.form.config)
        self.give((example.name.replace(".png", ".txt"), caption.encode()))
        # A photo that was numbered on arrival also goes by the name that it came with.
        everything = (*dataset.examples, *dataset.dropped)
        if sum(example.name in (each.name, re.sub(r" \(\d+\)", "", each.name)) for each in everything) == 1:
            self.run.uploaded[example.content_digest] = caption
        else:
            assert "could be for" in text_of(self.form)

    def edit_caption(self):
        card = self.any_card()
        self.run.typed[card._example.content_digest] = card._caption.value = self.fresh("typed ")

    def drop_or_bring_back(self):
        digest = (card := self.any_card())._example.content_digest
        click(card.widget, "Bring back" if digest in self.run.dropped else "Drop")
        self.run.dropped ^= {digest}

    def rename(self):
        old = self.shown
        name = str(self.runs.parent / self.fresh("outside")) if self.random.random() < 0.3 else self.fresh("run")
        fill_in(self.form, output=name)
        self.shown, self.expected[name] = name, copy.deepcopy(self.run)
        self.run.trained = None
        self.expected[old].forget_edits() if self.expected[old].trained else self.expected.pop(old)

    def rename_to_a_taken_name(self):
        name = self.random.choice(sorted(self.expected))
        fill_in(self.form, output=name)
        self.shown = name if self.run.trained else self.shown

    def switch(self):
        if others := sorted(self.expected.keys() - {self.shown}):
            self.shown = self.random.choice(others)
            open_run(self.form, os.path.basename(self.shown))  # noqa: PTH119

    def new_run(self):
        click(self.form, "New run")
        self.follow_into_a_new_run(Expected())
        self.upload_photo()

    def paste(self):
        taken = self.random.choice(sorted(self.expected))
        paste(self.form, COMMAND.format("/no/such/folder", taken) + " --instance_prompt=pasted --max_train_steps=7")
        if self.run.trained:
            self.follow_into_a_new_run(Expected())
            self.upload_zip()
        self.run.prompt, self.run.steps = "pasted", 7

    def train(self):
        self.pretend_to_train(self.form.config)
        self.run.trained = Expected(self.run.prompt, self.run.steps, dict(self.run.photos))

    def branch_and_move_the_origin(self):
        self.train()
        origin, name = self.runs / self.shown, self.fresh("branch")
        self.pretend_to_train(self.form.config.replace(output=self.runs / name, branch_from=origin))
        self.expected[name] = copy.deepcopy(self.run)
        self.expected[moved := self.fresh("moved")] = self.expected.pop(self.shown)
        origin.rename(self.runs / moved)
        self.restart()
        if inputs_of(self.form)["output"].value != name:
            open_run(self.form, name)
        self.shown = name

    def restart(self):
        restart()
        self.form = nbkit.Form()

    def check(self):
        config, run, shown = self.form.config, self.run, inputs_of(self.form)
        assert shown["output"].value == self.shown and config.output == str(self.runs / self.shown)
        assert (config.prompt, config.steps) == (run.prompt, run.steps)
        assert (shown["prompt"].value, shown["steps"].value) == (run.prompt or "", str(run.steps or ""))
        captions = {digest: (run.uploaded | run.typed).get(digest, run.prompt) for digest in run.photos}
        expected = sorted((digest, caption) for digest, caption in captions.items() if digest not in run.dropped)
        assert sorted((each.content_digest, each.caption) for each in nbkit.read_data(config).examples) == expected
        preview = preview_of(self.form)
        cards = [
            card for card in preview._cards if card.widget in widgets_in(preview) and "Drop" in inputs_of(card.widget)
        ]
        previewed = [(card._example.content_digest, card._caption.value or run.prompt) for card in cards]
        assert len(run.photos) > len(preview._cards) or sorted(previewed) == expected

    def check_bytes(self):
        kept = [path.read_bytes() for path in self.runs.parent.rglob("*") if path.is_file()]
        for content in self.given:
            # A zip made by `zipped` is not compressed.
            assert sum(content in each for each in kept if content == each or each.startswith(b"PK")) == 1

    def files(self):
        return {name: snapshot(self.runs / name) for name in self.expected}


ACTIONS = """
    type upload_photo upload_photo_and_caption upload_zip upload_a_zip_again upload_caption edit_caption remove_a_line
    drop_or_bring_back replace_the_photos put_a_file_in_the_run add_to_the_trained_run rename rename_to_a_taken_name
    switch switch new_run paste train branch_and_move_the_origin restart
""".split()  # noqa: SIM905


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_the_rule_holds_through_random_use(runs, pretend_to_train, seed):
    user, done = User(seed, runs, pretend_to_train), []
    for action in user.random.sample(ACTIONS * 2, k=2 * len(ACTIONS)):
        done.append(action)
        was_shown, before = user.shown, user.files()
        getattr(user, action)()
        user.check()
        user.check_bytes()
        after = user.files()
        for name in before.keys() & after.keys():
            # The edits of a run that has started go along into the new run that is made from it.
            changed = {
                str(path) for path in before[name] | after[name] if before[name].get(path) != after[name].get(path)
            }
            if name != was_shown or user.shown != was_shown:
                assert changed <= ({"form.json"} if name in (was_shown, user.shown) else set()), done
    user.restart()
    for name in sorted(user.expected.keys() - {user.shown}):
        open_run(user.form, os.path.basename(name))  # noqa: PTH119
        user.shown = name
        user.check()


@pytest.fixture
def trained(pretend_to_train):
    """A form on a started run that has one uploaded photo."""
    fill_in(form := nbkit.Form(), output="old", prompt="old toy")
    upload(form, [("a.png", picture("red"))])
    pretend_to_train(form.config)
    restart()
    return nbkit.Form()


def test_photos_for_a_run_that_has_started_start_a_new_one_unless_the_user_says_otherwise(trained, runs):
    before = snapshot(runs / "old")
    upload(trained, [("b.png", picture("blue")), ("b.txt", b"blue")])
    assert "these photos start a new run, my-run" in text_of(trained)
    assert captions_of(trained.config) == {"b.png": "blue"} and snapshot(runs / "old") == before
    click(trained, "Add them to that run instead")
    assert trained.config.output == str(runs / "old") and not (runs / "my-run").exists()
    assert captions_of(trained.config) == {"a.png": "old toy", "b.png": "blue"}


def test_a_preview_follows_a_rename_and_steps_aside_for_another_run(trained, runs):
    preview, before = preview_of(trained), snapshot(runs / "old")
    for name in ("new", "newer"):
        fill_in(trained, output=name)
        type_caption(preview, "a.png", f"typed in {name}")
        assert "Caption saved" in text_of(preview) and f"Photos of {name}" in text_of(preview)
        assert captions_of(trained.config) == {"a.png": f"typed in {name}"}
    assert snapshot(runs / "old") == before and not (runs / "new").exists()

    (box,) = (each for each in widgets_in(preview) if isinstance(each, ipywidgets.Textarea))
    open_run(trained, "old")
    box.value = "too late"
    assert "It now shows old" in text_of(preview) and snapshot(runs / "old") == before
    click(preview, "Show its photos")
    assert "Photos of old" in text_of(preview) and box.value == ""


def test_uploads_and_a_chosen_folder_add_to_each_other(photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    upload(form := nbkit.Form(), [("first.png", picture("red"))])
    click(form, "Choose a folder")
    choose(form, "photos")
    click(form, "Use this folder")
    upload(form, [("more.zip", zipped({"last.png": picture("blue")}))])
    assert sorted(captions_of(form.config)) == [*(f"{number}.png" for number in range(5)), "first.png", "last.png"]


def test_a_zip_joins_its_namesake_and_what_cannot_be_used_is_refused_by_name(runs):
    upload(form := nbkit.Form(), [("toy.zip", zipped({"a.png": picture("red")}))])
    whole = zipped({"b.png": picture("blue")})
    damaged = whole.replace(b"IDAT", b"idat")
    bad = {"cut.zip": whole[:-30], "toy.zip": damaged, "manual.pdf": b"%PDF-1.4", "torn.png": picture("red")[:50]}
    bad |= {"notes.zip": zipped({"a.pdf": b"%PDF"}), "a.txt": b"\0\1", "metadata.csv": b"file_name,text\na.png,x,y"}
    upload(form, [*bad.items(), ("good.png", picture("green"))])
    assert all(name in text_of(form) for name in bad) and "Uploaded 1 file" in text_of(form)
    assert "nbkit-upload-" not in text_of(form) and sorted(captions_of(form.config)) == ["a.png", "good.png"]
    upload(form, [("toy.zip", whole)])
    assert sorted(captions_of(form.config)) == ["a.png", "b.png", "good.png"] and "two zips called toy.zip" in text_of(
        form
    )


@pytest.mark.parametrize(
    "file",
    [
        ("2.TXT", "café".encode("cp1252")),
        ("2.png.txt", "café".encode("utf-16")),
        ("Metadata.csv", "Captions\n\nFile_Name;Text\n2.png;café\n".encode("utf-8-sig")),
        ("captions.zip", zipped({"captions/2.txt": "café"})),
    ],
    ids=lambda file: file[0],
)
def test_captions_are_uploaded_alone_for_a_folder_that_stays_untouched(photos, file):
    before = snapshot(photos)
    fill_in(form := nbkit.Form(), data=str(photos), prompt="a toy")
    upload(form, [("2.txt", b"uploaded earlier")])
    upload(form, [file])
    assert captions_of(form.config)["2.png"] == "café" and snapshot(photos) == before
    upload(form, [("nobody.txt", b"lost")])
    assert "captions without an image: nobody" in str(nbkit.read_data(form.config))


@pytest.mark.parametrize("piece", [{"at": 0, "data": None}, {"at": 5, "data": "YQ=="}], ids=["unreadable", "skipped"])
def test_an_upload_that_breaks_off_keeps_the_files_before_it_with_their_captions(piece):
    (channel,) = channels_in(form := nbkit.Form())
    for number, (name, content) in enumerate([("a.txt", b"red"), ("a.png", picture("red"))]):
        ask(channel, name=name, size=len(content), at=0, data=b64encode(content).decode(), number=number, count=3)
    assert ask(channel, name="b.png", size=9, number=2, count=3, **piece)["error"]
    assert "Part of b.png did not arrive" in text_of(form) and captions_of(form.config) == {"a.png": "red"}


def test_a_pasted_command_keeps_the_name_and_the_photos_and_says_so(photos, runs):
    fill_in(form := nbkit.Form(), output="mine", prompt="sks toy")
    upload(form, [("a.png", picture("red"))])
    paste(form, COMMAND.format(photos, "theirs") + " --rank=8")
    assert (form.config.output, form.config.rank) == (str(runs / "mine"), 8)
    assert captions_of(form.config) == {"a.png": "sks toy"}
    assert "keeps its photos" in text_of(form) and "keeps its name, mine" in text_of(form)


def test_a_pasted_config_counts_its_epochs_on_the_runs_photos_and_leaves_no_secret(runs):
    fill_in(form := nbkit.Form(), output="mine", prompt="sks toy")
    upload(form, [("a.png", picture("red")), ("b.png", picture("blue"))])
    paste(form, 'network_dim = 8\ntrain_data_dir = "D:/img"\nmax_train_epochs = 3\nwandb_api_key = "0123secret"')
    assert (form.config.steps, form.config.rank, form.config.alpha) == (6, 8, 1)
    assert captions_of(form.config) == {"a.png": "sks toy", "b.png": "sks toy"}
    assert "0123secret" not in text_of(form) + (runs / "mine/form.json").read_text()


def test_a_pasted_config_finds_its_folders_and_class_images_in_a_chosen_project(runs, tmp_path):
    for folder, colour in {"img/toy": "red", "img/hat": "blue", "reg/any": "green"}.items():
        (tmp_path / "project" / folder).mkdir(parents=True)
        (tmp_path / "project" / folder / f"{colour}.png").write_bytes(picture(colour))
    fill_in(form := nbkit.Form(), output="mine", data=str(tmp_path / "project"))
    subset = '[[datasets.subsets]]\nimage_dir = "D:/{}"\nclass_tokens = "{}"\nis_reg = {}\n'.format
    subsets = subset("img/toy", "sks", "false") + subset("img/hat", "zwx", "false") + subset("reg/any", "toy", "true")
    paste(form, f'network_dim = 8\ndataset_config = "D:/sets.toml"\n[[datasets]]\n{subsets}')
    assert sorted(captions_of(form.config).values()) == ["sks", "zwx"]
    assert form.config.concepts[0].class_data == str(tmp_path / "project/reg/any")


def test_a_new_run_and_a_pasted_preset_keep_the_sample_model(photos, runs):
    base, distilled = "black-forest-labs/FLUX.2-klein-base-4B", "black-forest-labs/FLUX.2-klein-4B"
    fill_in(form := nbkit.Form(), output="mine", model=base, data=str(photos))
    paste(form, "rank = 8")
    assert (form.config.rank, form.config.sample_model) == (8, distilled)
    click(form, "New run")
    fill_in(form, data=str(photos))
    assert (form.config.model, form.config.sample_model) == (base, distilled)


def test_a_name_that_cannot_be_a_folder_is_refused_and_loses_nothing(runs):
    fill_in(form := nbkit.Form(), output="toy")
    upload(form, [("a.png", picture("red"))])
    (runs / "a file").touch()
    before = snapshot(runs)
    for name in ["", ".", "..", "a\0b", "x" * 300, "toy/inner", "my toy/v2", r"my\v2", "uploads", "~", "a file"]:
        fill_in(form, output=name)
        assert inputs_of(form)["output"].value == "toy" and snapshot(runs) == before, name
        assert re.search("needs a Run name|plain Run name|cannot have a slash", text_of(form)), name


def test_a_mistake_is_kept_too_and_a_deleted_run_is_named(runs):
    fill_in(nbkit.Form(), output="toy", steps="many")
    restart()
    assert inputs_of(nbkit.Form())["steps"].value == "many"
    shutil.rmtree(runs / "toy")
    restart()
    assert "toy, is no longer there" in text_of(form := nbkit.Form()) and form.config.output == str(runs / "demo")


def test_what_drive_does_not_take_is_said_and_kept_until_it_does(drive):
    fill_in(form := nbkit.Form(), output="toy")
    drive.fail("silent")
    fill_in(form, prompt="typed meanwhile")
    click(form, "New run")
    assert "NOT SAVED" in text_of(form) and inputs_of(form)["output"].value == "toy"
    drive.recover()
    assert form.config.prompt == "typed meanwhile"
    restart()
    assert nbkit.Form().config.prompt == "typed meanwhile"


def test_a_run_that_format_1_had_not_started_opens_whole(runs):
    (photos := runs / "toy/uploads/photos").mkdir(parents=True)
    (photos / "a.png").write_bytes(picture("red"))
    (photos / "a.txt").write_text("its caption")
    (runs / "not-begun.toml").write_text(f'model = "demo"\ndata = "{photos}"\noutput = "toy"\nrank = 8\n')
    for name in ("toy", "renamed"):
        fill_in(form := nbkit.Form(), output=name)
        assert (form.config.output, form.config.rank) == (str(runs / name), 8)
        assert captions_of(form.config) == {"a.png": "its caption"}
        restart()


def test_captions_follow_the_photos_of_their_upload_into_a_new_run_and_a_new_name(runs, pretend_to_train):
    fill_in(form := nbkit.Form(), output="old")
    upload(form, [("a.txt", b"red"), ("a.png", picture("red"))])
    pretend_to_train(old := form.config)
    upload(form, [("captions.zip", zipped({"a.txt": "green"})), ("a.png", picture("green"))])
    upload(form, [("A.txt", b"blue"), ("a.png", picture("blue"))])
    assert captions_of(form.config) == {"a.png": "green", "a (2).png": "blue"} and captions_of(old) == {"a.png": "red"}
    assert "a.png is kept as a (2).png" in text_of(form)


def test_photos_that_are_added_to_the_old_run_bring_their_captions_and_stay_dropped(runs, pretend_to_train):
    fill_in(form := nbkit.Form(), output="old")
    upload(form, [("a.txt", b"red"), ("a.png", picture("red"))])
    pretend_to_train(form.config)
    upload(
        form, [("a.png", picture("green")), ("a.txt", b"green"), ("b.png", picture("blue")), ("c.png", picture("tan"))]
    )
    type_caption(preview := preview_of(form), "b.png", "typed")
    click(card_of(preview, "c.png"), "Drop")
    click(form, "Add them to that run instead")
    assert [example.caption for example in nbkit.read_data(form.config).examples] == ["red", "green", "typed"]
    assert sorted(folder.name for folder in runs.iterdir() if folder.is_dir()) == ["old", "uploads"]


@pytest.mark.slow
def test_a_prompt_that_taught_nothing_changes_neither_the_trigger_nor_the_suggestion(configure, runs):
    config = configure(output=runs / "toy", steps=4, sample_every=2, sample_steps=1, sample_prompts=())
    (first := nbkit.Trainer(config)).run()
    fill_in(form := nbkit.Form(), prompt="a photo of zwx cat")
    assert "learned another prompt" in text_of(form)
    (second := nbkit.Trainer(config.replace(prompt="a photo of zwx cat"))).run()
    assert read_header(second.export("kohya")).metadata["modelspec.trigger_phrase"] == "sks toy"
    assert second.gallery.suggested == first.gallery.suggested
