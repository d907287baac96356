"""Reads CSV and TSV as spreadsheets save them. The header that names the prompt's column shows the delimiter too."""

from __future__ import annotations

import csv
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

from foredraft.errors import RequestError, shown

logger = logging.getLogger("foredraft")

Row: TypeAlias = tuple[int, dict[str, Any] | RequestError]
"""The line on which a row starts, and its cells by column or what is wrong with it."""

_DELIMITERS = "\t;,|"
_NO_DELIMITER = "\x01"
"""For a single column, whose commas a spreadsheet may leave unquoted. No text that was decoded holds it."""
_SEPARATOR_LINE = re.compile(r'"?sep=(?P<delimiter>[^"\n]|\\t)"?[,;\t]*(\n|$)', re.IGNORECASE)
_MOST_LINES_ABOVE = 20


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    padded: bool
    """Whether a space follows each delimiter, as in a table that was typed."""


def _find_header(text: str, fields: Sequence[str]) -> Header | None:
    """The row near the top that has a column for one of `fields`, in any case."""
    stated = _SEPARATOR_LINE.match(text)
    delimiters = stated["delimiter"].replace("\\t", "\t") if stated else _DELIMITERS
    spellings = {name.strip().casefold(): name for name in ("id", *fields)}
    lines = enumerate(text.split("\n", _MOST_LINES_ABOVE + 1)[: _MOST_LINES_ABOVE + 1], 1)
    for number, line in islice(lines, bool(stated), None):
        for delimiter in delimiters:
            cells: list[str] = next(_reader([line], delimiter, padded=True, strict=False), [])
            names = [spellings.get(cell.strip().casefold(), cell.strip()) for cell in cells]
            if any(name in fields for name in names):
                padded = line.count(delimiter) == line.count(f"{delimiter} ") > 0
                return Header(number, delimiter if len(names) > 1 else _NO_DELIMITER, names, padded)
    return None


def is_table(text: str, fields: Sequence[str]) -> bool:
    """Whether text that has no telling name opens as a table does: with a `sep=` line, or a header of several cells."""
    if _SEPARATOR_LINE.match(text):
        return True
    header = _find_header(text, fields)
    if header is None or header.line > 1 or len(header.names) < 2 or header.padded:  # prose has spaces after commas
        return False
    rows = filter(None, _reader(text.split("\n"), header.delimiter, padded=header.padded, strict=False))
    return [len(cells) for cells in islice(rows, 2)] == [len(header.names)] * 2


def table_rows(text: str, source: str, fields: Sequence[str]) -> Iterator[Row]:
    """The rows under the header that are not blank."""
    header = _find_header(text, fields)
    if header is None:
        first = _SEPARATOR_LINE.sub("", text, count=1).lstrip("\n").partition("\n")[0]
        raise RequestError(
            f'{source} has no column named "{fields[0]}", and starts with {first[:80]!r}; '
            "add a header row, rename the column, or give its name to generate's --prompt-field"
        )
    if twice := [name for name in ("id", *fields) if header.names.count(name) > 1]:
        raise RequestError(f'{source} has two columns named "{twice[0]}"; rename one')
    lines = text.split("\n")
    above = "".join(lines[bool(_SEPARATOR_LINE.match(text)) : header.line - 1])
    if above.strip(f'{_DELIMITERS}" '):
        logger.warning("%s has its header on line %d, so the lines above it are skipped", source, header.line)

    heading = next(_reader([lines[header.line - 1]], header.delimiter, padded=header.padded, strict=False))
    repeats = []
    for number, cells in _split(lines, header, source):
        if isinstance(cells, RequestError):
            yield number, cells
        elif cells == heading:
            repeats.append(number)
        elif any(cell.strip() for cell in cells):
            yield number, _by_column(cells, header, fields)
    if repeats:
        logger.warning("%s repeats its header, so these lines are skipped: %s", source, shown(repeats))


def _reader(lines: Iterable[str], delimiter: str, *, padded: bool, strict: bool) -> Any:
    csv.field_size_limit(2**31 - 1)  # the default would refuse a long document
    unmarked = (line.removeprefix("\ufeff") + "\n" for line in lines)  # files that were joined keep their marks
    return csv.reader(unmarked, delimiter=delimiter, skipinitialspace=padded, strict=strict)


def _split(lines: list[str], header: Header, source: str) -> Iterator[tuple[int, list[str] | RequestError]]:
    reader = _reader(islice(lines, header.line, None), header.delimiter, padded=header.padded, strict=True)
    while (number := header.line + reader.line_num + 1) <= len(lines):
        try:
            yield number, next(reader)
        except csv.Error:
            remedy = "close it, and double any quote inside the cell"
            line = lines[number - 1]
            # Cells may span lines, so after an unpaired quote nothing can be trusted to start a row.
            if header.line + reader.line_num > number or line.count('"') % 2:
                raise RequestError(f"{source}, line {number}: a quoted cell does not end properly; {remedy}") from None
            # Some programs quote nothing, so a cell may just begin with a quotation.
            cells = line.split(header.delimiter)
            broken = RequestError(f"a quoted cell does not end properly; {remedy}")
            yield number, cells if len(cells) == len(header.names) else broken


def _by_column(cells: list[str], header: Header, fields: Sequence[str]) -> dict[str, Any] | RequestError:
    if any(cell.strip() for cell in cells[len(header.names) :]):
        counts = f"{len(cells)} cells and the header has {len(header.names)}"
        return RequestError(f"it has {counts}; put a cell that holds {header.delimiter!r} in double quotes")
    pairs = enumerate(zip(header.names, cells, strict=False), 1)
    row: dict[str, Any] = {name or f"column {place}": cell for place, (name, cell) in pairs if cell}
    if "messages" in fields and "messages" in row:
        try:
            row["messages"] = json.loads(row["messages"])
        except (ValueError, RecursionError):
            return RequestError('its "messages" cell is not valid JSON; give a list of objects with a role and content')
    return row if row.keys() & fields else row | {fields[0]: ""}
