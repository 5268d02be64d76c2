"""Whatever text is written in an ordinary way reads back, and no bytes at all give a traceback."""

import contextlib
import csv
import io
import json
import shlex
import tempfile
import unicodedata
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

import nbkit
from tests.support.pictures import encoded, halves, read, write

PNG = encoded(halves())
LETTERS = st.characters(exclude_categories=("Cs", "Cc", "Cf", "Z"))
WORDS = st.lists(
    st.text(st.sampled_from("ab,;\"'\\$é\u2019") | LETTERS, min_size=1, max_size=6), min_size=1, max_size=5
)
SPACES = st.sampled_from([" ", "  ", "\n", "\r\n", "\t", "\xa0"])
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
SCRIPT = "python train_dreambooth_lora.py --pretrained_model_name_or_path=m --instance_data_dir=d"


def captions_with(files):
    with tempfile.TemporaryDirectory() as folder:
        return [example.caption for example in read(write(Path(folder), {"a.png": PNG, "b.png": PNG} | files)).examples]


def plain(words):
    return unicodedata.normalize("NFC", " ".join(words))


@given(WORDS, SPACES, ENCODINGS, st.sampled_from(["NFC", "NFD"]))
def test_a_caption_file_reads_back(words, space, encoding, form):
    content = unicodedata.normalize(form, space.join(words) + space).encode(encoding)
    assert captions_with({"a.txt": content}) == [plain(words), None]


@given(st.text(st.sampled_from("az\u2019\u201c\u2013\xe9\xfc\u20ac"), min_size=1))
def test_a_windows_caption_reads_back(text):
    assert captions_with({"a.txt": f"a {text}.".replace("", " ").encode("cp1252")})[0] == " ".join(f"a{text}.")


@given(WORDS, WORDS, SPACES, ENCODINGS, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_a_csv_table_reads_back(first, second, space, encoding, delimiter, quoting):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([["text", "file_name"], [space.join(first), "a.png"], [], [space.join(second), "b.png"]])
    assert captions_with({"metadata.csv": text.getvalue().encode(encoding)}) == [plain(first), plain(second)]


@given(WORDS, st.sampled_from([" ", "\u2028", "\n", "\x85"]), st.booleans())
def test_a_json_table_reads_back(words, space, escaped):
    row = json.dumps({"file_name": "b.png", "text": space.join(words)}, ensure_ascii=escaped)
    assert captions_with({"metadata.jsonl": row}) == [None, plain(words)]


@given(
    st.sampled_from(["a.txt", "metadata.csv", "metadata.jsonl"]),
    st.sampled_from([b"", b"file_name,text\n", b'{"file_name": "a.png", "text": ', b"\xff\xfe"]),
    st.binary(max_size=40) | st.text('a.png,"\n{}[]:\\ud80 1', max_size=30).map(str.encode),
)
def test_any_bytes_give_captions_or_a_message(name, start, rest):
    with contextlib.suppress(nbkit.Error):
        for caption in filter(None, captions_with({name: start + rest})):
            assert caption.encode().decode() == " ".join(caption.split())


@given(
    st.text("ab $\"'\\#;&|`=é玩", min_size=1).map("a{}z".format),
    st.integers(1, 64),
    st.sampled_from(" ="),
    st.sampled_from([" ", " \\\n  ", " \\\r\n"]),
)
def test_a_quoted_value_of_a_command_reads_back(prompt, rank, equals, between):
    command = between.join([SCRIPT, f"--instance_prompt{equals}{shlex.quote(prompt)}", f"--rank{equals}{rank}"])
    config = nbkit.Config.from_command(command)
    assert (config.prompt, config.rank) == (prompt, rank)


PIECES = [
    "--rank",
    "--seed=",
    "--use_8bit_adam",
    "--lr_sch",
    "$A",
    "${",
    "A=1",
    "export ",
    *"\"'\\\n =-1{}()#!%\0",
    "1e999",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join), st.booleans())
def test_any_command_gives_a_config_or_a_message(noise, is_after):
    with contextlib.suppress(nbkit.Error):
        assert nbkit.Config.from_command(f"{SCRIPT} {noise}" if is_after else f"{noise}\n{SCRIPT}").model
