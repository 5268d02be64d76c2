"""Turns the bytes of a user's text file, such as a caption or a config, into text."""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE

import chardetng_py

# The encodings that are read, by the detector's names. Its other guesses are mostly wrong on a few words.
_CODECS = {
    "UTF-8": "utf-8-sig",
    "UTF-16": "utf-16",
    "windows-1252": "cp1252",
    "gb18030": "gb18030",
    "Shift_JIS": "cp932",
}


def decode_text(content: bytes) -> str:
    """Reads UTF-8, UTF-16 with a byte-order mark, Windows-1252, GBK and Shift-JIS. Raises ValueError for others."""
    # On short captions, charset-normalizer and chardet 5 (Colab's) misread valid UTF-8, and chardetng never does.
    # A Western top-level domain keeps it from taking a word such as "fête" for Central European.
    is_utf16 = content.startswith((BOM_UTF16_LE, BOM_UTF16_BE))
    encoding = "UTF-16" if is_utf16 else chardetng_py.detect(content, allow_utf8=True, tld=b"fr")
    if encoding not in _CODECS:
        raise ValueError("its encoding cannot be told; save it as UTF-8")
    try:
        text = content.decode(_CODECS[encoding])
    except UnicodeDecodeError:
        raise ValueError("it is damaged, or in an unknown encoding; save it as UTF-8") from None
    if "\0" in text or text.startswith("{\\rtf"):
        raise ValueError("it is not plain text")
    return text
