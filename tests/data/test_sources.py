import os
import struct
import zipfile
import zlib
from collections import Counter

import datasets
import pytest

import nbkit
from nbkit.__main__ import main
from nbkit.config.hyperparameters import Hyperparameters
from nbkit.data.sampler import Sampler
from tests.support.checks import finished, same_bits
from tests.support.pictures import assert_shows, encoded, halves, oriented, read, write, zipped

PNG = [encoded(halves(mark)) for mark in range(4)]


def summary(data):
    return [(example.name, example.caption, example.repeats) for example in data.examples]


def test_kohyas_folders_give_repeats_and_a_caption_of_last_resort(tmp_path):
    names = ["10_sks toy/a.png", "10_sks toy/more/b.png", "2024_trip/c.png", "01_first/d.png"]
    write(tmp_path, dict(zip(names, PNG, strict=True)) | {"10_sks toy/a.txt": "own"})
    assert summary(read(tmp_path)) == [
        (names[3], None, 1),
        (names[0], "own", 10),
        (names[1], "sks toy", 10),
        (names[2], None, 1),
    ]
    assert summary(read(tmp_path / "10_sks toy", prompt="given", repeats=2)) == [
        ("a.png", "own", 20),
        ("more/b.png", "given", 20),
    ]
    assert summary(read(zipped(tmp_path / "one.zip", {"3_cat/a.png": PNG[0]}))) == [("a.png", "cat", 3)]


@pytest.mark.slow
def test_sources_mix_in_the_ratio_of_their_repeats(configure, photos, tmp_path):
    config = configure(
        data=[photos, zipped(tmp_path / "more.zip", {"0.png": PNG[0]})], repeats=[2, 6], steps=None, epochs=1
    )
    recipe = Hyperparameters(resolution=32, target_layers=(), sample_steps=1, sample_guidance=1)
    sampler = Sampler(nbkit.read_data(config).examples, config, recipe, size_multiple=8)
    drawn = Counter(batch[0].example.label for step in range(16) for batch in sampler.batches(step))
    assert drawn == {f"photos/{number}.png": 2 for number in range(5)} | {"more.zip/0.png": 6}
    assert finished(config).global_step == 16
    assert main(["train", config.output, "--steps", "17"]) == 0
    with pytest.raises(nbkit.Error, match="repeats has 3 numbers, and data has 2"):
        config.replace(repeats=[1, 2, 3])


@pytest.mark.slow
def test_a_zip_trains_as_its_folder_does_and_leaves_no_file(configure, straight_weights, photos, tmp_path):
    archive = zipped(tmp_path / "photos.ZIP", {f"photos/{path.name}": path.read_bytes() for path in photos.iterdir()})
    assert same_bits(finished(configure(data=archive)).weights(), straight_weights())
    assert not list((tmp_path / "run").rglob("*.png"))


def test_names_in_a_zip_as_each_system_writes_them(tmp_path):
    files = {
        "day\\a.png": PNG[0],
        "day/A.TXT": "windows",
        "cafXYZ.png": PNG[1],
        "caf\xe9.txt": "mac",
        "../../out.png": PNG[2],
    }
    (folder := tmp_path / "in/here").mkdir(parents=True)
    archive = zipped(folder / "photos.zip", files)
    # UTF-8 and decomposed, with no flag to say so.
    archive.write_bytes(archive.read_bytes().replace(b"cafXYZ", "cafe\u0301".encode()))
    assert summary(read(archive)) == [("caf\xe9.png", "mac", 1), ("day/a.png", "windows", 1), ("out.png", None, 1)]
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [archive]


def in_code_page(path, files, code_page, with_unicode=False):
    """A zip as Windows writes it, or else the folder that unzip makes of that."""
    if path.suffix != ".zip":
        return write(path, {os.fsdecode(name.encode(code_page)): content for name, content in files.items()})
    stand_ins = {f"<{number}>".ljust(len(name.encode(code_page)), "~"): name for number, name in enumerate(files)}
    with zipfile.ZipFile(path, "w") as archive:
        for stand_in, name in stand_ins.items():
            entry, field = zipfile.ZipInfo(stand_in), struct.pack("<BI", 1, zlib.crc32(name.encode(code_page)))
            if with_unicode:
                entry.extra = struct.pack("<HH", 0x7075, len(field + name.encode())) + field + name.encode()
            archive.writestr(entry, files[name])
    for stand_in, name in stand_ins.items():
        path.write_bytes(path.read_bytes().replace(stand_in.encode(), name.encode(code_page)))
    return path


@pytest.mark.parametrize("source", ["set.zip", "set"])
@pytest.mark.parametrize(("word", "code_page"), [("红色玩具", "gbk"), ("表", "cp932"), ("игрушка", "cp866")])
def test_names_in_a_code_page_are_never_learned_as_gibberish(tmp_path, source, word, code_page):
    files = {f"3_{word}/{stem}.png": PNG[number] for number, stem in enumerate([word, f"{word}2", f"{word}3"])}
    files |= {f"3_{word}/{word}.txt": "[trigger] own", f"3_{word}/metadata.csv": f"image,text\n{word}2.png,listed"}
    data = read(path := in_code_page(tmp_path / source, files, code_page))
    assert [(each.caption, each.repeats) for each in data.examples] == [("own", 3), ("listed", 3)]
    assert "unknown encoding and not in UTF-8; set prompt" in data.skipped[0].reason
    assert read(path, prompt="a toy").examples[2].caption == "a toy"


def test_names_in_a_code_page_that_can_be_known(tmp_path):
    western = in_code_page(tmp_path / "a.zip", {"3_bébé/a.png": PNG[0]}, "cp850")
    told = in_code_page(tmp_path / "b.zip", {"3_玩具/正面.png": PNG[0]}, "gbk", with_unicode=True)
    assert summary(read(western)) + summary(read(told)) == [("a.png", "bébé", 3), ("正面.png", "玩具", 3)]


@pytest.mark.parametrize(("model", "side"), [("org/a-model", 512), ("org/pony-xl", 1024), ("org/anima-base", 768)])
def test_the_resolution_is_guessed_from_the_models_name(photos, model, side):
    assert f"too small for a resolution of {side}," in str(read(photos, model=model))


def test_folder_repeats_can_be_turned_off(tmp_path):
    assert summary(read(write(tmp_path, {"12_side/a.png": PNG[0]}), folder_repeats=False))[0][1:] == ("side", 1)


def test_repeats_past_the_limit_are_refused(configure, photos, tmp_path):
    many = write(tmp_path / "many", {"999_toy/a.png": PNG[0], "999_toy/b.png": PNG[1]})
    with pytest.raises(nbkit.Error, match=r"limit is 10,000,000\. Lower repeats"):
        nbkit.Trainer(configure(data=[photos, many], repeats=[1, 10_000]))


def test_a_damaged_entry_is_skipped_and_a_cut_zip_is_refused(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "photos.zip", "w") as archive:
        archive.writestr("a.png", PNG[0])
        archive.writestr("b.png", PNG[1])
    path.write_bytes(path.read_bytes().replace(PNG[1], PNG[1][:-1] + b"!"))
    (skipped,) = read(path).skipped
    assert skipped.name == "b.png" and skipped.reason.endswith("make or upload the zip again")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(nbkit.Error, match="not a whole zip"):
        read(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"file_size": 2**40}, "1,024.0 GiB. The limits are 200,000 and 64 GiB"),
        ({"flag_bits": 1}, "has a password"),
        ({"compress_type": 9}, "other than Deflate"),
    ],
)
def test_a_zip_that_cannot_be_used(tmp_path, change, message):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("a.png", PNG[0])
        for name, value in change.items():
            setattr(archive.filelist[0], name, value)
    with pytest.raises(nbkit.Error, match=message):
        read(tmp_path / "photos.zip")


def test_too_many_entries(tmp_path, monkeypatch):
    monkeypatch.setattr("nbkit.data.files.MOST_ZIP_ENTRIES", 2)
    with pytest.raises(nbkit.Error, match="has 3 entries"):
        read(zipped(tmp_path / "photos.zip", dict.fromkeys("abc", b"")))


@pytest.fixture
def parquet(tmp_path, monkeypatch):
    # Its address is made from the Hub's, and is no address here.
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)

    def parquet(name="rows [1].parquet", image="image", **columns):
        sideways = encoded(halves().rotate(90, expand=True), "JPEG", exif=oriented(6), quality=95)
        cells = [
            {"bytes": sideways, "path": "a.jpg"},
            {"bytes": PNG[1], "path": None},
            {"bytes": b"oops", "path": None},
        ]
        rows = datasets.Dataset.from_dict({image: cells, **columns}).cast_column(image, datasets.Image(decode=False))
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with (tmp_path / name).open("wb") as file:
            rows.to_parquet(file)
        return tmp_path / name

    return parquet


@pytest.mark.parametrize(
    ("columns", "settings", "first"),
    [
        ({"id": ["x", "y", "z"], "Caption": ["one", None, ""]}, {}, "one"),
        ({"image": "picture", "text": ["no"] * 3, "long": ["one", " ", ""]}, {"caption_column": "long"}, "one"),
        ({"captions": [["one", "two"], [], []]}, {}, "one"),
        ({"tags": [["one", "two"], [], []]}, {}, "one, two"),
        ({"url": ["x", "y", "z"]}, {}, "toy"),
    ],
)
def test_parquet(parquet, columns, settings, first):
    path = parquet(**columns)
    for data in (read(path, prompt="toy", **settings), read(path.parent, prompt="toy", **settings)):
        assert summary(data) == [("row-0/a.jpg", first, 1), ("row-1", "toy", 1)]
        assert [skipped.name for skipped in data.skipped] == ["row-2"]
        assert_shows(data.examples[0].image)
        assert ("Set caption_column" in str(data)) == ("url" in columns)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"caption_column": "words"}, "no column 'words', only image, text, score. Set caption_column"),
        ({"image_column": "imgae"}, "Did you mean 'image'"),
        ({"image_column": "text"}, "holds no images. Set image_column to image"),
        ({"caption_column": "score"}, "holds no text. These do: text"),
    ],
)
def test_a_wrong_column_lists_the_right_ones(parquet, settings, message):
    with pytest.raises(nbkit.Error, match=message):
        read(parquet(text=["a"] * 3, score=[1] * 3), **settings)


def test_rows_hold_edits_and_have_the_limit_on_captions(parquet):
    starts = [{"bytes": PNG[2], "path": "start.png"}] * 3
    more = [{"bytes": PNG[3], "path": "more.png"}] * 3
    data = read(
        parquet(image="edited_image", ref_2=more, original_image=starts, edit_prompt=["snow", "a" * 2**20 + "a", ""])
    )
    (example,) = data.examples
    assert (example.caption, *(each.name for each in example.references)) == (
        "snow",
        "row-0/start.png",
        "row-0/more.png",
    )
    assert "limit of 1 MiB" in data.skipped[0].reason


def test_a_parquet_file_that_is_written_again_is_read_afresh(parquet):
    def reference(content):
        return read(parquet(original_image=[{"bytes": content, "path": None}] * 3)).examples[0].references[0]

    assert reference(PNG[2]).content_digest != reference(PNG[3]).content_digest


def test_a_cut_parquet_file(parquet):
    (path := parquet()).write_bytes(path.read_bytes()[:-20])
    with pytest.raises(nbkit.Error, match="Cannot read the Parquet data"):
        read(path)


@pytest.mark.slow
@pytest.mark.each_version
def test_hub_datasets(hub, parquet, configure, tmp_path):
    hub.folders["datasets/org/rows"] = parquet("rows/data/train-00000-of-00001.parquet", text=["a", "b", "c"]).parents[
        1
    ]
    table = '{"file_name": "a.png", "text": "listed"}'
    hub.folders["datasets/org/files"] = write(tmp_path / "files", {"a.png": PNG[0], "metadata.jsonl": table})
    data = read(["org/rows", "https://huggingface.co/datasets/org/files"])
    assert [(example.label, example.caption) for example in data.examples] == [
        ("rows/row-0/a.jpg", "a"),
        ("rows/row-1", "b"),
        ("files/row-0/a.png", "listed"),
    ]
    assert finished(configure(data="org/rows", steps=2)).finished
    with pytest.raises(nbkit.Error, match="neither a folder here nor a dataset"):
        read("org/misspelt")
    with pytest.raises(nbkit.Error, match="Set data_subset"):
        read("org/rows", data_subset="other")


def test_a_datasets_own_code_is_never_run(hub, parquet, tmp_path):
    hub.folders["datasets/org/code"] = write(tmp_path / "code", {"code.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    with pytest.raises(nbkit.Error, match="does not load as a dataset"):
        read("org/code")
    assert not (tmp_path / "ran").exists()


def test_what_would_spoil_a_run_is_reported_before_it(tmp_path, configure, capsys):
    folder = write(
        tmp_path / "set",
        {
            "a.png": PNG[0],
            "a again.webp": encoded(halves(), "WEBP", lossless=True),
            "icon.png": encoded(halves(1).resize((16, 16))),
            "panorama.png": encoded(halves(2).resize((640, 64))),
            "a.txt": "a",
            "gone.txt": "b",
            "metadata.xlsx": b"PK",
        },
    )
    assert main(["data", str(folder), "--resolution", "32", "--prompt", "toy"]) == 0
    printed = capsys.readouterr().out
    nbkit.Trainer(configure(data=folder, prompt="toy"))
    for report in (printed, capsys.readouterr().out):
        assert "twice as often: a.png (the same as a again.webp)." in report
        assert "too small for a resolution of 32, and so blurred: icon.png (16 x 16)." in report
        assert "heavily cropped: panorama.png (loses 60%)." in report
        assert 'given "toy": a again.webp, icon.png, panorama.png.' in report
        assert "captions without an image: gone.txt." in report
        assert "not read: metadata.xlsx" in report
    assert main(["data", str(write(tmp_path / "none", {"a.txt": "a"}))]) == 1
    assert "It holds a.txt" in capsys.readouterr().err


def test_beside_a_column_of_results_a_plain_column_of_images_has_the_references(parquet, tmp_path):
    table = parquet(image="file_name", output=[{"bytes": PNG[2], "path": None}] * 3, instruction=["relight"] * 3)
    rows = b'{"file_name": "a.png", "output": "b.png", "instruction": "relight"}'
    folder = write(tmp_path / "folder", {"a.png": PNG[1], "b.png": PNG[2], "metadata.jsonl": rows})
    for data in (table, folder):
        assert len(read(data, image_column="output").examples[0].references) == 1
    assert "Not used: the images in output. If one has the results of an edit, give it as image_column" in str(
        read(table)
    )
