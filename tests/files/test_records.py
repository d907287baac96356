import gzip
import json
import re
from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.errors import RequestError
from foredraft.files import records
from foredraft.files.records import MAX_DEPTH, Record, parse_records, prompt_of, read_records

CHAT = [{"role": "user", "content": "Hi"}]
VALUES = [{"id": 1, "prompt": "Résumé\u2028of “it”"}, "two\nlines", [5, 6], CHAT]
LINES = [json.dumps(value, ensure_ascii=False) for value in VALUES]
LAYOUTS = {
    "lines": "\n".join(LINES),
    "blank lines": "\n \n" + "\n\n".join(LINES) + "\n\n",
    "trailing commas": ",\n".join(LINES) + ",",
    "joined files": "\n\ufeff".join(LINES),
    "array": json.dumps(VALUES),
    "indented array": json.dumps(VALUES, indent=2),
    "array with a last comma": "[\n" + ",\n".join(LINES) + ",\n]\n",
    "fenced and commented": f"```json\n// Prompts\n{json.dumps(VALUES)}\n# The end\n```",
    "indented values": "\n".join(json.dumps(value, indent=2) for value in VALUES),
}


def values(data, name="f"):
    return [record.value for record in parse_records(data.encode() if isinstance(data, str) else data, name)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["f.jsonl", "f.json", "f.txt"])
def test_saved_forms_read_alike(layout, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            assert values(LAYOUTS[layout].replace("\n", newline).encode(encoding), name) == VALUES
    assert values(gzip.compress(LAYOUTS[layout].encode()), f"{name}.gz") == VALUES


def test_lines_are_numbered_as_in_an_editor(tmp_path):
    path = tmp_path / "prompts"
    path.write_text("\none\n\n  two \n")
    assert read_records(path) == [Record(2, "one"), Record(4, "  two ")]
    path.write_text('[\n {\n  "a": 1\n },\n\n "b"\n]')
    assert read_records(path) == [Record(2, {"a": 1}), Record(6, "b")]


@pytest.mark.parametrize(
    "line", ['"Hi," she said', "[INST] Hi", "{name} is", "42", "# Title", "[1] A note", '"Quoted"']
)
def test_text_that_resembles_json_stays_text(line):
    assert values(f"{line}\nplain") == [line, "plain"]


@pytest.mark.parametrize("prompt", [[5, 6], CHAT])
def test_a_lone_list_of_ids_or_messages_is_one_record(prompt):
    assert values(json.dumps(prompt)) == values(json.dumps(prompt, indent=1)) == [prompt]
    assert values(f"{json.dumps(prompt)}\n" * 2) == values(json.dumps([prompt] * 2)) == [prompt] * 2


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"prompt": "cut sho', "unterminated string"),
        (b"{'prompt': 'x'}", "double quotes"),
        (b"[1, 2,", "not valid JSON"),
        (b'{"prompt": "x",}', "comma"),
        (b"Plain text", "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "not valid UTF-8"),
        (b"[" * (MAX_DEPTH + 1) + b"]" * (MAX_DEPTH + 1), "nested"),
        (b"[" * 100_000, "nested"),
        (b"9" * 10_000, "too long"),
        (b'{"prompt": "a", "prompt": "b"}', '"prompt" twice'),
        (b'[{"role": "system", "content": "a", "role": "user", "content": "b"}]', '"content" twice'),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_bad_line_spoils_no_other(bad, cause, place):
    lines = ['{"a": "é世"}'.encode(), b'{"a": 2}']
    lines.insert(place, bad)
    found = parse_records(b"\n".join(lines), "f.jsonl")
    assert cause in found.pop(place).error
    assert [record.value for record in found] == [{"a": "é世"}, {"a": 2}]


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (b" \n\n", "f", "f is empty"),
        (b"", "f.json", "is empty"),
        (b"[]", "f.json", "is empty"),
        (b"\x89PNG\r\n\x1a\n\0\0", "f", "not text"),
        (gzip.compress(b"a\nb")[:-9], "f", "damaged gzip"),
        (b"PK\x03\x04", "f.XLSX", "save it as CSV"),
        (b'[\n {"a": 1},\n {"a" 2},\n "b"\n]', "f", "f, line 3: it is not valid JSON"),
        (b'[\n {\n  "a": [\n   "b"\n  ]', "f", "f, line 5: it is not valid JSON"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_used(data, name, message):
    with pytest.raises(RequestError, match=message):
        parse_records(data, name)


def test_the_limits(monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORDS", 3)
    monkeypatch.setattr(records, "MAX_BYTES", 2**20)
    assert len(values("a\n" * 3)) == 3
    assert values('{"a":' * MAX_DEPTH + "1" + "}" * MAX_DEPTH) != [None]
    for text in ("a\n" * 4, '"a"\n' * 4, json.dumps(["a"] * 4)):
        with pytest.raises(RequestError, match="more than 3 records"):
            values(text)
    for data in (b"a" * (2**20 + 1), gzip.compress(b"a" * 2**22)):
        with pytest.raises(RequestError, match="larger than 1 MiB"):
            values(data)


@given(st.text('[]{}",:\\ \n\ufeff1a', max_size=30), st.sampled_from(["f", "f.json"]))
def test_any_text_gives_records_or_a_message(text, name):
    try:
        lines = [record.line for record in parse_records(text.encode(), name)]
    except RequestError as error:
        assert str(error).startswith(name) and "\n" not in str(error)
    else:
        assert lines == sorted(lines) and 1 <= lines[0] <= lines[-1] <= text.count("\n") + 1


@pytest.mark.parametrize("line", ["# of wet days?", "  // or not", "```print(1)``` does what?"])
def test_a_line_that_is_skipped_as_a_comment_is_named(line, caplog):
    assert values(f'```json\n"Rain"\n"Sun"\n{line}\n"Snow"\n```', "p.txt") == ["Rain", "Sun", "Snow"]
    assert re.findall(r"line \d+", caplog.text) == ["line 4"]


def test_many_comments_are_counted(caplog):
    values("# note\n" * 25 + '"Rain"')
    assert "line 10 and 15 more" in caplog.text


@given(
    st.lists(st.sampled_from(['"a"', "a", "# a", "//a", "```a", '{"prompt": "a"}', "[5]", '"a" b', "{"]), max_size=8)
)
def test_every_line_is_a_record_or_is_named(lines):
    with mock.patch.object(records.logger, "warning") as warning, suppress(RequestError):
        found = {record.line for record in parse_records("\n".join(lines).encode(), "p.txt")}
        named = {int(number) for number in re.findall(r"line (\d+)", str(warning.call_args))}
        assert found | named == set(range(1, len(lines) + 1))


@pytest.mark.parametrize("field", [{"prompt": "Hi"}, {"messages": CHAT}, {"question": "Hi"}])
@pytest.mark.parametrize("role", ["user", "assistant", "editor"])
def test_records_with_a_role_are_not_a_chat(role, field):
    rows = [{"id": number, "role": role, **field} for number in range(2)]
    assert values(json.dumps(rows)) == rows


def test_a_list_of_records_on_one_line_of_several_is_not_a_chat():
    with pytest.raises(RequestError, match="list of records"):
        prompt_of([{"role": "assistant", "prompt": "Hi"}])
