import pytest

import nbkit
from tests.support.pictures import encoded, halves, read, write


def captions(photos, name, content, **settings):
    (photos / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    config = nbkit.Config(model="unused", data=photos, output="unused", prompt="fallback", **settings)
    return [example.caption for example in nbkit.read_data(config).examples][1:4]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.jsonl", '{"file_name": "2.png", "text": "café, red"}\r\n\n{"file_name": "3.png", "text": null}'),
        ("metadata.jsonl", '\ufeff{"file_name": "./2.png", "prompt": "caf\\u00e9,\\nred"}\n'),
        ("metadata.csv", 'file_name, caption\n2.png, "café, red"\n3.png,\n'),
        ("metadata.csv", 'FILE_NAME ,Text \n2.png,"café, red"'),
        ("Metadata.CSV", "file_name;text\r\n.\\2.png;café, red\r\n".encode("cp1252")),
        ("metadata.csv", "sep=;\r\nFilename;Caption;;\r\n2.PNG;café, red;;\r\n;;;\r\n"),
        ("metadata.csv", 'My photos,,\n,,\n,image,caption\n,2,"café, red"\n'),
        ("metadata.csv", 'Captions,\nfile_name,text\n2.png,"café, red"'),
        ("metadata.csv", '```csv\nfile_name,text\n2.png,"café, red"\n```\n'),
        ("metadata.jsonl", '```jsonl\n{"file_name": "2.png", "text": "café, red"}\n```\n'),
        ("metadata.jsonl", '[\n  {"file_name": "2.png",\n   "text": "café, red"}\n]\n'),
        ("metadata.json", '[{"image": "2.png", "prompt": ["café, red", "second"]}]'),
        ("metadata.jsonl", '{"file_name": "2.png", "tags": ["café", "red"]}'),
        ("metadata.tsv", 'file_name\ttext\n2.png\t"cafe\u0301,\nred"'),
        ("metadata.csv", "file_name\ttext\r2.png\tcafé, red\r".encode("utf-16")),
    ],
)
def test_a_table_gives_captions_and_the_rest_keep_theirs(photos, name, content):
    assert captions(photos, name, content) == ["sks, toy, in the grass", "café, red", "fallback"]


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("2.png,a toy", "metadata.csv is not used"),
        ("file_name,text\n2.jpg,a toy", "are not there: 2.jpg"),
        ("file_name,text\n2.png,a\n2.png,b", "several captions for 2.png"),
    ],
)
def test_a_table_that_captions_nothing_is_pointed_out(configure, photos, content, warning):
    (photos / "metadata.csv").write_text(content)
    assert warning in str(nbkit.read_data(configure(model="unused")))


def test_a_code_fence_is_no_row(configure, photos):
    (photos / "metadata.csv").write_text("```\nfile_name,text\n2.png,a\n```")
    assert "not there" not in str(nbkit.read_data(configure(model="unused")))


def test_a_named_column(photos):
    assert captions(photos, "metadata.csv", "file_name,text,long\n1.png,a,b", caption_column="long")[0] == "b"


def test_another_tools_table_is_left_alone(photos):
    assert captions(photos, "metadata.csv", "camera,lens\nx,y")[1] == "fallback"
    assert captions(photos, "metadata.json", '{\n"description": "my album"\n}')[1] == "fallback"


@pytest.mark.parametrize(
    ("name", "layout"),
    [("a.txt", "%s"), ("metadata.csv", "file_name,text\na.png,%s"), ("metadata.jsonl", '{"image": "a", "text": "%s"}')],
)
def test_a_caption_has_one_limit_wherever_it_is(tmp_path, name, layout):
    write(tmp_path, {"a.png": encoded(halves()), "b.png": encoded(halves(1))})
    assert len(read(write(tmp_path, {name: layout % ("a" * 2**20)})).examples[0].caption) == 2**20
    (skipped,) = read(write(tmp_path, {name: layout % ("é" * 2**19 + "a")})).skipped
    assert skipped.name == "a.png" and skipped.reason.endswith("limit of 1 MiB; shorten it")


def test_a_table_with_too_many_lines_is_refused(photos):
    with pytest.raises(nbkit.Error, match="more lines than the limit of 5,000,000"):
        captions(photos, "metadata.jsonl", "\n" * 5_000_001)


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("metadata.csv", "file_name,text\n1.png,a", "txet", "no column 'txet', only file_name, text. Did you mean"),
        ("metadata.csv", "file_name,words\n1.png,a", None, "has file_name, words. Set caption_column"),
        ("metadata.csv", "photo,text\n1.png,a", None, "has photo, text. Set image_column"),
        ("metadata.csv", 'file_name,text\n1.png,"a\n2.png,b\n', None, "quote after line 1 is not closed"),
        ("metadata.csv", "file_name,text\n1.png,a,b", None, "put captions in double quotes"),
        ("metadata.jsonl", '{"file_name": "1.png", "text": "a"}\n{oops', None, "line 2 is not a JSON object"),
        ("metadata.jsonl", '{"text": "a"},', None, r"line 1 is not a JSON object \(extra data at character 14\)"),
        ("metadata.jsonl", '["a"]', None, "line 1 is not a JSON object"),
        ("metadata.csv", "file_name,text\n1.png,игрушка".encode("cp1251"), None, "metadata.csv: .* save it as UTF-8"),
        ("metadata.jsonl", '{"file_name": "1.png", "text": {"a": 1}}', None, "not all text"),
    ],
)
def test_a_table_that_cannot_be_used_is_explained(photos, name, content, column, message):
    with pytest.raises(nbkit.Error, match=message):
        captions(photos, name, content, caption_column=column)


def test_a_name_matches_whatever_kind_of_space_it_has(tmp_path):
    # macOS puts a narrow space before the PM in a screenshot's name.
    files = {"at 9\u202fPM.png": encoded(halves()), "metadata.csv": "file_name,text\nat\xa09 PM.png,mine"}
    assert read(write(tmp_path, files)).examples[0].caption == "mine"
