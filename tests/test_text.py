"""Bytes to text: the same for every way of saving, and never a guess."""

import codecs

import pytest

from reshard.errors import RefusedError
from reshard.text import decode

TEXT = "caf\u00e9\r\n cafe\u0301 \n\U0001f600\ufeff\r"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    ],
    ids=["utf-8", "bom", "utf-16-le", "utf-16-be"],
)
def test_the_text_comes_back_unchanged(data):
    assert decode(data, "vocab.txt") == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a\nb\ncafé\n".encode("cp1252"), "Line 3 of vocab.txt is not UTF-8"),
        ("a\nb".encode("utf-16")[:-1], "Line 2 of vocab.txt is not UTF-16"),
        ("a\nb".encode("utf-16-le"), "vocab.txt has NUL characters"),
        ("a\nb".encode("utf-32"), "vocab.txt has NUL characters"),
    ],
    ids=["cp1252", "cut short", "utf-16 with no mark", "utf-32"],
)
def test_other_bytes_are_refused(data, message):
    with pytest.raises(RefusedError, match=message):
        decode(data, "vocab.txt")
