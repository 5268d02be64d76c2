"""Short captions, in the encodings that editors save."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbkit.text import decode_text

WESTERN = ["café", "fête", "naïve art", "£5 note", "œuvre", "maçã vermelha", "größe", "a “café”", "«\xa0été…\xa0»", "É"]
CHINESE = ["玩具", "一个女孩", "1girl, 长发, 微笑", "sks 玩具", "一只小狗在草地上"]
JAPANESE = ["おもちゃ", "赤い車", "1girl, 笑顔, 長い髪", "sks おもちゃ", "①の猫のイラストです"]
OTHERS = ["", "a", "a+AGE-b", "кот", "고양이", "🧸", "猫", '<meta charset="koi8-r"> é']


@pytest.mark.parametrize(
    ("encoding", "captions"),
    [
        *((encoding, WESTERN + CHINESE + JAPANESE + OTHERS) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        ("cp1252", WESTERN),
        ("gbk", CHINESE),
        ("cp932", JAPANESE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_caption_reads_back(encoding, captions):
    assert [decode_text(caption.encode(encoding)) for caption in captions] == captions


def test_big_endian_utf16():
    assert decode_text("\ufeffa 猫".encode("utf-16-be")) == "a 猫"


def test_every_character_of_windows_1252_reads_back():
    captions = [f"to{character}y" for character in bytes(range(128, 256)).decode("cp1252", "ignore")]
    assert [decode_text(caption.encode("cp1252")) for caption in captions] == captions


@given(st.text(st.characters(exclude_categories=("Cs", "Cc"))))
def test_utf8_is_never_misread(text):
    assert decode_text(text.encode()) == text.removeprefix("\ufeff")


@pytest.mark.parametrize(
    "content", ["игрушка".encode("cp1251"), "a toy".encode("utf-16-le"), "toy".encode("utf-16")[:-1], b"{\\rtf1 a toy}"]
)
def test_anything_else_is_refused(content):
    with pytest.raises(ValueError, match=r"save it as UTF-8|not plain text"):
        decode_text(content)
