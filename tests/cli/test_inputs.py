import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.cli.inputs import argument_text, read_file
from foredraft.errors import RequestError
from foredraft.files.decoding import MAX_BYTES, decode

TEXT = "Résumé of “the plan”:\n\n\tcosts 5 €  "
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_saved_forms_read_alike(encoding, caplog):
    for newline in ("\n", "\r\n", "\r"):
        for text in (TEXT, TEXT + "\n"):
            assert decode(text.replace("\n", newline).encode(encoding), "f") == TEXT
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "text", ["a", "Hi", "é", "5 €", "café", "it’s", "Größe", "x" * 300_000 + " café."], ids=range(8)
)
def test_very_short_and_very_long_texts(text, encoding):
    assert decode(text.encode(encoding), "f") == text


MISLEADING = ["%PDF-1.4", "GIF89a", '<meta charset="utf-16">', "# coding: cp1252\n", "\x1b[0m\a\b", "~{ab~}", "Ã©"]
CHARACTERS = st.characters(codec="utf-8", min_codepoint=32, exclude_characters="\ufeff")


@given(st.lists(st.sampled_from(MISLEADING) | st.text(CHARACTERS), max_size=4).map("".join))
def test_utf8_is_never_misread(text):
    assert decode(text.encode(), "f") == text.removesuffix("\n")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_terminals_coloured_log_is_text(encoding):
    log = "\x1b[31merreur: déjà vu\x1b[0m\n" * 3
    assert decode(log.encode(encoding), "f") == log[:-1]


def test_only_the_last_line_end_is_dropped():
    assert decode(b"def f():\n\n", "f") == "def f():\n"


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(b"hello", mtime=0),
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        bytes(64),
        "hi".encode("utf-16")[:-1],
        b"\x81",
        "café".encode("utf-8-sig") + b"\xff\n",
    ],
)
def test_binary_is_refused(data):
    with pytest.raises(RequestError, match="f is not text"):
        decode(data, "f")


def test_the_size_limit(tmp_path):
    path = tmp_path / "large.txt"
    path.write_bytes(b"a" * MAX_BYTES)
    assert len(read_file(path)) == MAX_BYTES
    path.write_bytes(b"a" * (MAX_BYTES + 1))
    with pytest.raises(RequestError, match="larger than 16 MiB"):
        read_file(path)


def test_an_argument_that_the_locale_could_not_decode():
    assert argument_text("é世".encode().decode("ascii", "surrogateescape"), "it") == "é世"
