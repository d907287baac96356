import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.errors import RequestError
from foredraft.files.records import Record, parse_records, prompt_of

PROMPTS = ["Rain, or shine; or\tneither?", 'Say "é世"\n\n# twice', "  spaced  ", "sep=;", "x" * 200_000]


def saved(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def read(text, name="f.csv", fields=("prompt", "messages")):
    return parse_records(text.encode() if isinstance(text, str) else text, name, fields)


def prompts(text, name="f.csv"):
    return [record.error or prompt_of(record.value) for record in read(text, name)]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("name", ["f.csv", "f.TSV", "Unicode text.txt", "standard input"])
def test_saved_forms_read_alike(delimiter, quoting, name):
    rows = list(enumerate(PROMPTS[:-1], 7))
    text = saved([["ID", "Prompt"], *rows], delimiter=delimiter, quoting=quoting)
    for opening in ("", f"sep={delimiter}\r\n", f'"sep={delimiter}"\r\n'):
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            found = [record.value for record in read((opening + text).encode(encoding), name)]
            assert found == [{"id": str(number), "prompt": prompt} for number, prompt in rows]


@given(
    st.lists(st.text('a ,;\t|"\n\\#', min_size=1).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([["prompt"], ["id", "prompt"], ["prompt", "a, b; c"]]),
)
def test_whatever_a_writer_saves_comes_back(cells, delimiter, header):
    rows = [[cell if name == "prompt" else "1" for name in header] for cell in cells]
    assert prompts(saved([header, *rows], delimiter=delimiter)) == cells


@given(st.text('a ,;"\n', max_size=30))
def test_any_table_gives_records_or_a_message(body):
    try:
        lines = [record.line for record in read(f"id,prompt\n{body}")]
    except RequestError as error:
        assert str(error).startswith("f.csv") and "\n" not in str(error)
    else:
        assert lines == sorted(set(lines)) and 2 <= lines[0] <= lines[-1] <= body.count("\n") + 2


def test_a_long_cell_and_a_compressed_file():
    assert prompts(gzip.compress(saved([["prompt"], *zip(PROMPTS)]).encode()), "f.csv.gz") == PROMPTS


def test_rows_are_numbered_by_their_first_line_and_blank_ones_are_skipped():
    found = read('\n;;\nid;prompt;\n1;"a\nb";\n;;\n\n ; ;\n2;c\n')
    assert found == [Record(4, {"id": "1", "prompt": "a\nb"}), Record(9, {"id": "2", "prompt": "c"})]


def test_a_title_and_a_repeated_header_are_skipped_with_a_warning(caplog):
    assert prompts("My prompts,\n,\nid,prompt\n1,a\n\ufeffid,prompt\n2,b") == ["a", "b"]
    assert "header on line 3" in caplog.text and "skipped: [5]" in caplog.text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("prompt\nRain, or shine; who knows\n", "Rain, or shine; who knows"),
        ('id, prompt\n1, "Rain, or shine"\n', "Rain, or shine"),
        ('id\tprompt\n1\t"Rain," she said\n', '"Rain," she said'),
        ('id,prompt\n1,A 6" nail\n', 'A 6" nail'),
        (",prompt\n0,Rain", "Rain"),
        ("```csv\nprompt\nRain\n```\n", "Rain"),
        ("id,prompt\n1,Café".encode("cp1252"), "Café"),
    ],
)
def test_tables_that_were_typed_or_not_quoted(text, expected):
    assert prompts(text) == [expected]


@pytest.mark.parametrize(
    ("row", "cause"),
    [(b"2,Rain, or shine", "3 cells and the header has 2"), (b'2,"a, "b" c"', "quoted cell"), (b"2,caf\xe9", "UTF-8")],
)
def test_a_bad_row_spoils_no_other(row, cause):
    first, bad, last = prompts("id,prompt\n1,é世\n".encode() + row + b"\n3,c")
    assert (first, last) == ("é世", "c") and cause in bad


@pytest.mark.parametrize("row", ["1,", "1"])
def test_a_row_without_a_prompt_is_an_error_that_keeps_its_id(row):
    (record,) = read(f"id,prompt\n{row}")
    assert record.value["id"] == "1"
    with pytest.raises(RequestError, match="empty"):
        prompt_of(record.value)


def test_a_cell_of_messages_is_json():
    chat = [{"role": "user", "content": "Hi"}]
    good, bad, plain = prompts(saved([["messages", "prompt"], [json.dumps(chat), ""], [str(chat), ""], ["", "Hi"]]))
    assert (good, plain) == (chat, "Hi") and "not valid JSON" in bad


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,question\n1,Why?", "no column named \"prompt\", and starts with 'id,question'.*--prompt-field"),
        ("Why?\nHow?", "add a header row"),
        ("prompt,Prompt\na,b", "two columns"),
        ('id,prompt\n1,a\n2,"open\n3,c\n4,"d"', "line 3: a quoted cell"),
        ('id,prompt\n1,"open', "line 2: a quoted cell"),
        ("id,prompt\n,\n", "is empty"),
        ("", "is empty"),
    ],
)
def test_a_table_that_cannot_be_used(text, message):
    with pytest.raises(RequestError, match=message):
        read(text)


@pytest.mark.parametrize(
    "lines", [["prompt", "Rain"], ["Be kind, prompt, and brief", "Rain, sun, or snow"], ["Rain", "a,prompt"]]
)
def test_plain_text_that_mentions_a_prompt_stays_plain(lines):
    assert prompts("\n".join(lines), "f.txt") == lines


def test_another_field_can_hold_the_prompt():
    assert read("Question\nWhy?", "f.txt", ("question",)) == [Record(2, {"question": "Why?"})]
    rows = [{"role": "user", "content": "Why?"}] * 2
    assert [record.value for record in read(json.dumps(rows), "f.json", ("content",))] == rows
    assert '"q" twice' in read('{"q": "a", "q": "b"}', "f.json", ("q",))[0].error
