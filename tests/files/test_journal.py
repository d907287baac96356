import os

import pytest

from foredraft.errors import RequestError
from foredraft.files.journal import Journal

SETTINGS = {"seed": 1, "stop": ("a",)}
ENTRIES = [{"n": 1, "text": "é\n"}, {"n": 2}]


@pytest.fixture
def path(tmp_path):
    with Journal(tmp_path / "journal", "test", SETTINGS) as journal:
        for entry in ENTRIES:
            journal.append(entry)
    return journal.path


def test_a_cut_at_any_byte_loses_only_the_unfinished_line(path):
    whole = path.read_bytes()
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        kept = max(whole[:length].count(b"\n") - 1, 0)
        with Journal(path, "test", dict(reversed(SETTINGS.items()))) as journal:
            assert journal.entries == ENTRIES[:kept]
            journal.append({"n": 3})
        with Journal(path, "test", SETTINGS) as journal:
            assert journal.entries == [*ENTRIES[:kept], {"n": 3}]


@pytest.mark.parametrize(
    ("old", "new", "kind", "settings", "message"),
    [
        (b"", b"", "test", SETTINGS | {"seed": 2, "top_k": 3}, r"other settings \(seed, top_k\)"),
        (b"", b"", "other", SETTINGS, "not a journal of this command"),
        (b"foredraft_journal", b"notes", "test", SETTINGS, "not a journal"),
        (b'journal": 1', b'journal": 2', "test", SETTINGS, "another release"),
        (b'{"n": 1', b'{"n" 1', "test", SETTINGS, "line 2 of .* is damaged"),
    ],
)
def test_a_file_that_is_refused_is_left_as_it_was(path, old, new, kind, settings, message):
    content = path.read_bytes().replace(old, new) + b'{"n"'
    path.write_bytes(content)
    with pytest.raises(RequestError, match=message):
        Journal(path, kind, settings)
    assert path.read_bytes() == content


def test_a_journal_with_no_work_takes_other_settings(tmp_path):
    Journal(tmp_path / "journal", "test", {"seed": 1}).close()
    with Journal(tmp_path / "journal", "test", {"seed": 2}) as journal:
        journal.append({"n": 1})
    with Journal(tmp_path / "journal", "test", {"seed": 2}) as journal:
        assert journal.entries == [{"n": 1}]


def test_one_run_at_a_time(path):
    with Journal(path, "test", SETTINGS), pytest.raises(RequestError, match="another run is using"):
        Journal(path, "test", SETTINGS)
    Journal(path, "test", SETTINGS).remove()
    assert not path.exists()


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in (("pipe", "not a journal"), (".", "cannot open"), ("absent/journal", "cannot open")):
        with pytest.raises(RequestError, match=message):
            Journal(tmp_path / name, "test", SETTINGS)
