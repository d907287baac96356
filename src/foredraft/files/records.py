"""Reads a file of prompts or other records: JSON Lines, a JSON array, a table, or one text a line."""

from __future__ import annotations

import gzip
import io
import json
import logging
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from foredraft.errors import RequestError, shown
from foredraft.files.decoding import decode, read_bytes
from foredraft.files.tables import is_table, table_rows

logger = logging.getLogger("foredraft")

MAX_BYTES = 256 * 2**20
MAX_RECORDS = 1_000_000
MAX_DEPTH = 32
PROMPT_FIELDS = ("prompt", "messages")

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_BINARY_TABLE_SUFFIXES = (".xls", ".xlsx", ".ods", ".numbers", ".parquet")
# Files that were joined end to end leave byte order marks between records, and lines cut from an array leave commas.
_GAP = re.compile(r"[\s,\ufeff]*")
_COMMENT_OR_FENCE = re.compile(r"^[ \t]*(#|//|```).*", re.MULTILINE)
_FENCE = re.compile(r"\s*```+\s*(jsonl?|ndjson)?\s*", re.IGNORECASE)
_FENCED_TABLE = re.compile(r"```\w*(\n.*)\n```\s*", re.DOTALL)
_MOST_LINES_NAMED = 10
_LINE = re.compile(r"^[^\S\n]*\S.*", re.MULTILINE)
_OPENS_JSON = re.compile(r"""\s*(\{\s*(["']|$)|\[\s*(["{\[]|$|\d+\s*(,[\d\s,]*\]?|\])$))""")
_QUOTED = re.compile(r'\s*"[^"\\]*(\\.[^"\\]*)*"\s*')
_ONLY_BRACKETS = re.compile(r"(\s*[\[{]){1,3}\s*")
_DAMAGE = re.compile("[\udc80-\udcff]")
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep; flatten it"
_NOT_UTF8 = "it is not valid UTF-8; save it again as UTF-8"


@dataclass(frozen=True)
class Record:
    line: int
    """Where it starts, counting from 1."""
    value: Any = None
    """A JSON value, a row's cells by column, or a line of plain text."""
    error: str | None = None
    """Why it has no value."""


def read_records(path: str | os.PathLike[str], fields: Sequence[str] = PROMPT_FIELDS) -> list[Record]:
    """A file's records. A bad line becomes a record with an error; an empty or unusable file is a RequestError.

    `fields` are the names that a record's prompt may have.
    """
    return parse_records(read_bytes(Path(path), MAX_BYTES), os.fspath(path), fields)


def parse_records(data: bytes, source: str, fields: Sequence[str] = PROMPT_FIELDS) -> list[Record]:
    suffix = Path(source.lower().removesuffix(".gz")).suffix
    if suffix in _BINARY_TABLE_SUFFIXES:
        raise RequestError(f"{source} is a table in a binary format; save it as CSV or JSON Lines")
    text = _text_of(data, source)
    bare = _COMMENT_OR_FENCE.sub("", text)  # no JSON string spans lines, so this cuts into none
    if not text.strip():
        records = []
    elif suffix in _JSON_SUFFIXES or (suffix not in _TABLE_SUFFIXES and _looks_like_json(bare)):
        _warn_of_comments(text, source)
        records = _json_records(bare, source, fields)
    elif suffix in _TABLE_SUFFIXES or fields != PROMPT_FIELDS or is_table(text, fields):
        records = _limited(_table_records(text, source, fields), source)
    else:
        records = _limited(_text_lines(text), source)
    if not records:
        raise RequestError(f"{source} is empty; give one prompt a line")
    return records


def plain_records(data: bytes, source: str) -> list[Record]:
    """A record for each line, whatever the text looks like."""
    return _limited(_text_lines(_text_of(data, source)), source)


def prompt_of(value: Any, fields: Sequence[str] = PROMPT_FIELDS) -> str | list[Any]:
    """The prompt in a record's value. The items of a list are checked later, when it is tokenised."""
    if isinstance(value, dict):
        given = [name for name in fields if value.get(name) is not None]
        if not given and value.keys() & fields:
            raise RequestError("the prompt is null; fill it in or remove it")
        if not given:
            wanted = ("neither " if len(fields) > 1 else "no ") + " nor ".join(f'"{name}"' for name in fields)
            remedy = "rename one, or give its name to generate's --prompt-field"
            raise RequestError(f"it has {wanted}, and its fields are {shown(list(value))}; {remedy}")
        if len(given) > 1:
            raise RequestError('it has both "prompt" and "messages"; keep one')
        value = value[given[0]]
        if given == ["messages"] and not is_chat(value):
            raise RequestError(f'"messages" is {shown(value)}; give a list of objects with a role and content')
    if not isinstance(value, (str, list)):
        raise RequestError(f"the prompt is {shown(value)}; give a string, a list of token ids or chat messages")
    if not value:
        raise RequestError("the prompt is empty; fill it in or remove it")
    if isinstance(value, list) and isinstance(value[0], (str, list)):
        raise RequestError(f"the prompt is {shown(value)}, not token ids or chat messages; give one prompt a line")
    if isinstance(value, list) and any(map(_holds_a_prompt, value)):
        raise RequestError("it is a list of records, not of chat messages; give one record a line")
    return value


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)


def _holds_a_prompt(value: Any, fields: Sequence[str] = PROMPT_FIELDS) -> bool:
    return isinstance(value, dict) and any(value.get(name) is not None for name in fields)


def _warn_of_comments(text: str, source: str) -> None:
    """Name the lines that are skipped as comments, since a prompt can start in the same way."""
    skipped = (n for n, line in _lines(text) if _COMMENT_OR_FENCE.match(line) and not _FENCE.fullmatch(line))
    if named := ", ".join(f"line {number}" for number in islice(skipped, _MOST_LINES_NAMED)):
        rest = f" and {more} more" if (more := sum(1 for _ in skipped)) else ""
        message = "%s is read as JSON, so comments are skipped: %s%s. To run such a line, put it in double quotes"
        logger.warning(message, source, named, rest)


def _text_of(data: bytes, source: str) -> str:
    return decode(_unzipped(data, source), source, MAX_BYTES, keep_damage=True)


def _unzipped(data: bytes, source: str) -> bytes:
    if not data.startswith(b"\x1f\x8b") or len(data) > MAX_BYTES:
        return data
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise RequestError(f"{source} is a damaged gzip file; compress or download it again") from None


def _limited(records: Iterator[Record], source: str) -> list[Record]:
    kept = list(islice(records, MAX_RECORDS + 1))
    if len(kept) > MAX_RECORDS:
        raise RequestError(f"{source} has more than {MAX_RECORDS:,} records; split it")
    return kept


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. Unlike str.splitlines, it does not split at characters that JSON strings hold."""
    number, counted = 1, 0
    for match in _LINE.finditer(text):
        number += text.count("\n", counted, match.start())
        counted = match.start()
        yield number, match[0]


def _text_lines(text: str) -> Iterator[Record]:
    for number, line in _lines(text):
        yield Record(number, error=_NOT_UTF8) if _DAMAGE.search(line) else Record(number, line.removeprefix("\ufeff"))


def _table_records(text: str, source: str, fields: Sequence[str]) -> Iterator[Record]:
    fenced = _FENCED_TABLE.fullmatch(text)
    for number, row in table_rows(fenced[1] if fenced else text, source, fields):
        if isinstance(row, RequestError):
            yield Record(number, error=str(row))
        elif _is_too_deep(row):
            yield Record(number, error=_TOO_DEEP)
        elif _DAMAGE.search(json.dumps(row, ensure_ascii=False)):
            yield Record(number, error=_NOT_UTF8)
        else:
            yield Record(number, row)


def _looks_like_json(text: str) -> bool:
    lines = [line.strip(" \t,\ufeff") for _, line in islice(_lines(text), 100)]
    if lines and _OPENS_JSON.match(lines[0]):
        return True
    return 2 * sum(bool(_OPENS_JSON.match(line) or _QUOTED.fullmatch(line)) for line in lines) > len(lines)


def _json_records(text: str, source: str, fields: Sequence[str]) -> list[Record]:
    try:
        return _whole(text, source, fields)
    except json.JSONDecodeError as error:
        # Where values span lines, nothing after a mistake can be trusted to start a record.
        if _ONLY_BRACKETS.fullmatch(next(_lines(text))[1]):
            raise RequestError(f"{source}, line {error.lineno}: {_explained(error)}") from None
    records = (record for number, line in _lines(text) for record in _one_line(line, number, source, fields))
    return _limited(records, source)


def _whole(text: str, source: str, fields: Sequence[str]) -> list[Record]:
    """The items of the array that is the whole file, or else the values that follow one another."""
    start, end = _after_gap(text, 0), len(text.rstrip()) - 1
    if text.startswith("[", start) and text.startswith("]", end):
        try:
            items = _limited(_values(text[:end], start + 1, fields), source)
        except json.JSONDecodeError as error:
            if not text.startswith("]", error.pos):  # which would be the end of the first of several arrays
                raise
        else:
            if not _is_one_prompt([item.value for item in items], fields):
                return items
    return _limited(_values(text, start, fields), source)


def _is_one_prompt(items: list[Any], fields: Sequence[str]) -> bool:
    """Whether an array holds token ids or chat messages, rather than records. A record may have a role too."""
    if all(isinstance(item, dict) and "role" in item and not _holds_a_prompt(item, fields) for item in items):
        return any("content" in item or "tool_calls" in item for item in items)
    return all(isinstance(item, int) for item in items)


def _one_line(line: str, number: int, source: str, fields: Sequence[str]) -> list[Record]:
    try:
        return _limited(_values(line, 0, fields, number, strict=False), source)  # a typed tab does no harm
    except json.JSONDecodeError as error:
        return [Record(number, error=_NOT_UTF8 if _DAMAGE.search(line) else _explained(error))]


def _values(text: str, position: int, fields: Sequence[str], line: int = 1, *, strict: bool = True) -> Iterator[Record]:
    """A record for each JSON value from `position` on."""
    repeated: list[str] = []

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        kept = dict(pairs)  # which has only the last value of a name
        if len(kept) < len(pairs):
            repeated.extend(name for name, value in pairs if name in (*fields, "content") and value != kept[name])
        return kept

    decoder, counted = json.JSONDecoder(object_pairs_hook=as_object, strict=strict), 0
    while (start := _after_gap(text, position)) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError:
            raise
        except RecursionError:
            raise json.JSONDecodeError(_TOO_DEEP, text, start) from None
        except ValueError:
            raise json.JSONDecodeError("A number is too long", text, start) from None
        if _DAMAGE.search(text, start, position):
            yield Record(line, error=_NOT_UTF8)
        elif repeated:
            yield Record(line, error=f'one object has "{repeated[0]}" twice; give each an object of its own')
        else:
            yield Record(line, error=_TOO_DEEP) if _is_too_deep(value) else Record(line, value)
        repeated.clear()


def _after_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    assert gap is not None
    return gap.end()


def _is_too_deep(value: Any, room: int = MAX_DEPTH) -> bool:
    if not isinstance(value, (list, dict)):
        return False
    children = value.values() if isinstance(value, dict) else value
    return room == 0 or any(_is_too_deep(child, room - 1) for child in children)


def _explained(error: json.JSONDecodeError) -> str:
    if error.msg == _TOO_DEEP:
        return _TOO_DEEP
    cause = error.msg[0].lower() + error.msg[1:].removesuffix(" at")
    if error.doc[: error.pos].rstrip().endswith(",") and error.doc.startswith(("}", "]"), error.pos):
        return f"it is not valid JSON (a comma comes before the bracket at column {error.colno}); remove the comma"
    return f"it is not valid JSON ({cause} at column {error.colno}); correct its quotes and brackets"
