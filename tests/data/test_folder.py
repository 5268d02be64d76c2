from contextlib import suppress
from operator import attrgetter

import pytest
from diffusers.models.autoencoders.vae import Encoder
from torch.nn.modules.module import register_module_forward_pre_hook

import nbkit
from nbkit.events import WarningText
from tests.support.checks import finished, same_bits
from tests.support.pictures import encoded, halves, png_header, read, write, zipped


def test_captions_come_from_files_and_otherwise_from_the_prompt(tmp_path):
    (tmp_path / "day 2").mkdir()
    for name in ["a.png", "b.1.png", "b.2.png", "c.png", "day 2/a.png"]:
        halves().save(tmp_path / name)
    for name, text in {"a.TXT": "one", "b.1.caption": "two", "b.2.png.txt": "three", "c.txt": " \n"}.items():
        (tmp_path / name).write_text(text)
    captions = {example.name: example.caption for example in read(tmp_path, prompt="any").examples}
    assert captions == {"a.png": "one", "b.1.png": "two", "b.2.png": "three", "c.png": "any", "day 2/a.png": "any"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_caption_encodings(tmp_path, encoding):
    halves().save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_bytes("it\u2019s a café,\r\nby night\r\n".encode(encoding))
    assert read(tmp_path).examples[0].caption == "it\u2019s a café, by night"


def test_another_languages_code_page_is_not_learned_as_gibberish(photos):
    (photos / "0.txt").write_bytes("sks, игрушка".encode("cp1251"))
    (photos / "1.txt").write_bytes("«\xa0été…\xa0» ———— “ação”".encode("cp1252"))
    data = read(photos)
    assert data.examples[0].caption == "« été… » ———— “ação”"
    assert [str(skipped) for skipped in data.skipped] == [
        "Skipped 0.png: its caption file, 0.txt, cannot be used: it cannot be read as text; save it as plain UTF-8."
    ]


def test_warnings_keep_their_type_when_a_source_is_named(photos):
    (photos / "orphan.txt").write_text("a toy")
    (photos / "metadata.csv").write_text("file_name,text\ngone.png,a\ngone.png,b")
    lines = read([photos, photos]).summary()
    warnings = [line for line in lines if isinstance(line, WarningText)]
    assert warnings == [line for line in lines if line.startswith("WARNING: ")]
    assert f"WARNING: captions without an image: orphan.txt. (In {photos.name} #2.)" in warnings


def test_accents_as_macos_writes_them(tmp_path):
    halves().save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_bytes("cafe\u0301".encode())
    assert read(tmp_path).examples[0].caption == "caf\xe9"


def test_broken_files_are_skipped_with_a_reason_and_litter_is_ignored(photos):
    whole = (photos / "0.png").read_bytes()
    files = {"empty.png": b"", "half.png": whole[: len(whole) // 2], "3.txt": b"\0\1\2", "Thumbs.db": b"\xd0"}
    for name, content in (files | {"._0.png": b"\0", ".ipynb_checkpoints/0.png": whole}).items():
        (photos / name).parent.mkdir(exist_ok=True)
        (photos / name).write_bytes(content)
    data = read(photos)
    assert [example.name for example in data.examples] == ["0.png", "1.png", "2.png", "4.png"]
    reasons = {skipped.name: skipped.reason for skipped in data.skipped}
    assert reasons.keys() == {"empty.png", "half.png", "3.png"}
    assert "empty" in reasons["empty.png"]
    assert "truncated" in reasons["half.png"] and "copy or upload it again" in reasons["half.png"]
    assert "caption" in reasons["3.png"]


def test_linked_folders_are_read_once_and_raw_files_are_reported(tmp_path, photos):
    (folder := tmp_path / "set").mkdir()
    (folder / "linked").symlink_to(photos)
    (folder / "loop").symlink_to(folder)
    halves().save(folder / "camera.DNG", "TIFF")
    data = read(folder)
    assert [example.name for example in data.examples] == [f"linked/{number}.png" for number in range(5)]
    assert [str(skipped) for skipped in data.skipped] == [
        "Skipped camera.DNG: it is a camera's raw file; export it as JPEG."
    ]


def test_an_image_that_vanishes_is_named(photos):
    first = read(photos).examples[0]
    (photos / "0.png").unlink()
    with pytest.raises(nbkit.Error, match=r"0\.png was there"):
        _ = first.image


def test_every_skipped_file_gets_a_remedy(photos):
    jpeg, heic, webp = (encoded(halves(), format) for format in ("JPEG", "HEIF", "WEBP"))
    files = {"cut.jpg": jpeg[:-200], "head.jpg": jpeg[:50], "cut.heic": heic[:-40], "cut.webp": webp[:-40]}
    write(photos, files | {"bomb.png": png_header(60_000, 60_000), "logo.svg": "<svg/>"})
    (photos / "link.png").symlink_to(photos / "gone")
    with (photos / "0.png").open("ab") as file:
        file.truncate(2**30 + 1)
    remedies = {skipped.name: skipped.reason.rpartition("; ")[2].split()[0] for skipped in read(photos).skipped}
    others = {"logo.svg": "copy", "bomb.png": "scale", "link.png": "put", "0.png": "make"}
    assert remedies == dict.fromkeys(files, "copy") | others


@pytest.mark.parametrize("pack", [write, zipped])
@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("a_end.png", attrgetter("image")),
        ("a_end-masklabel.png", attrgetter("mask")),
        ("a_start.png", lambda example: example.references[0].image),
    ],
)
def test_a_file_that_changes_after_it_was_read_is_not_loaded(tmp_path, pack, name, load):
    files = {each: encoded(halves()) for each in ("a_end.png", "a_end-masklabel.png", "a_start.png")}
    (example,) = read(data := pack(tmp_path / "set.zip", files)).examples
    before = load(example)
    pack(data, files | {name: encoded(halves(9).rotate(180))})
    with suppress(nbkit.Error):  # A zip may still have the old bytes in its buffer.
        assert load(example) == before
    assert load(read(data).examples[0]) != before


@pytest.mark.slow
def test_a_photo_that_is_edited_before_it_is_encoded_leaves_no_trace(configure, photos, straight_weights):
    original = (photos / "3.png").read_bytes()

    def edit(vae, _):
        if isinstance(vae, Encoder):
            halves().save(photos / "3.png")

    with register_module_forward_pre_hook(edit), pytest.raises(nbkit.Error, match=r"3\.png, in .* has changed"):
        nbkit.Trainer(configure())
    (photos / "3.png").write_bytes(original)
    assert same_bits(finished(configure()).weights(), straight_weights())


@pytest.mark.slow
def test_a_run_inside_its_own_data_does_not_train_on_its_gallery(configure, photos):
    (photos / "samples").mkdir()
    (photos / "4.png").rename(photos / "samples/4.png")
    config = configure(output=photos)
    nbkit.Trainer(config).validate()
    assert len(nbkit.read_data(config).examples) == 5


@pytest.mark.parametrize(
    ("name", "message"),
    [("", "No usable image.*It holds notes.txt"), ("notes.txt", "data is a file"), ("gone", "no folder at")],
)
def test_no_images_is_an_error_that_says_what_was_found(tmp_path, name, message):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(nbkit.Error, match=message):
        read(tmp_path / name)


def test_the_contact_sheet_shows_names_and_captions_as_text(photos):
    (photos / "2.png").rename(photos / "<b>.png")
    html = read(photos, prompt="<i>toy")._repr_html_()
    assert html.count("<img ") == 5
    assert "&lt;b&gt;.png" in html
    assert "&lt;i&gt;toy" in html


def test_caption_files_are_found_whatever_their_case_and_accents(tmp_path):
    for name in ["IMG_1.JPG", "cafe\u0301.png", "twin.png", "twin.jpg", "tagged.png"]:
        halves().save(tmp_path / name)
    texts = {
        "img_1.txt": "a",
        "caf\xe9.txt": "b",
        "twin.txt": "c",
        "twin.jpg.txt": "d",
        "tagged.txt": "",
        "tagged.tags": "e",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    captions = {example.name: example.caption for example in read(tmp_path).examples}
    assert captions == {"IMG_1.JPG": "a", "caf\xe9.png": "b", "twin.png": "c", "twin.jpg": "d", "tagged.png": "e"}
