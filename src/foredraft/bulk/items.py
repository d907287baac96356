"""Turning the records of an input file into items: prompts, each with the key that its result is stored under."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foredraft.bulk.openai import batch_request, is_batch_line
from foredraft.errors import RequestError, shown
from foredraft.files.journal import fingerprint
from foredraft.files.records import PROMPT_FIELDS, Record, prompt_of

logger = logging.getLogger("foredraft")

_MOST_NAMED = 40


@dataclass(eq=False)
class Item:
    line: int
    id: Any = None
    prompt: Any = None
    """A string or a list. A list's contents are checked when it is tokenised."""
    keywords: dict[str, Any] | None = None
    """The options of a batch file's line. Its prompt, if that is a string, is continued as it is."""
    choice: int | None = None
    """Which of its line's replies this is, if the line asks for several."""
    key: str = ""
    """Identifies the item's result in any run with the same settings, wherever in the file the prompt stands."""
    error: str | None = None


def items_of(
    records: Sequence[Record], settings: Mapping[str, Any], fields: Sequence[str] = PROMPT_FIELDS
) -> list[Item]:
    """An item for each reply that is wanted. `fields` are the names that a record's prompt may have."""
    reader = _Reader(fields)
    items = [item for record in records for item in reader.items(record)]
    run, seen = fingerprint(settings), Counter[str]()
    for item in items:
        if not item.error:
            prompt = fingerprint(item.prompt if item.keywords is None else {"body": [item.prompt, item.keywords]})
            # A repeated prompt gets a sample of its own.
            sample = prompt if item.choice is None else f"{prompt} {item.choice}"
            item.key = fingerprint([run, sample, seen[sample]])
            seen[sample] += 1
    if reader.ignored:
        logger.warning("these fields are not read, and so are ignored: %s", _listed(reader.ignored))
    if reader.models:
        logger.info("The file asks for %s; every line runs on %s (--model).", _listed(reader.models), settings["model"])
    return items


class _Reader:
    """Reads records, and remembers what they hold that is not used."""

    def __init__(self, fields: Sequence[str]) -> None:
        self._fields = fields
        self.ignored: set[str] = set()
        self.models: set[str] = set()

    def items(self, record: Record) -> list[Item]:
        item, value = Item(record.line, error=record.error), record.value
        if record.error:
            return [item]
        try:
            if is_batch_line(value) and not value.keys() & self._fields:
                return self._batch_items(item, value)
            item.id = _id_of(value, "id")
            item.prompt = prompt_of(value, self._fields)
            if isinstance(value, dict):
                self.ignored |= value.keys() - {"id", *self._fields}
        except RequestError as error:
            item.error = str(error)
        return [item]

    def _batch_items(self, item: Item, line: dict[str, Any]) -> list[Item]:
        item.id = _id_of(line, "custom_id")
        request = batch_request(line)
        item.prompt, item.keywords = request.prompt, request.keywords
        self.ignored |= request.unused
        if request.model is not None:
            self.models.add(str(request.model))
        if request.choices == 1:
            return [item]
        return [dataclasses.replace(item, choice=choice) for choice in range(request.choices)]


def _id_of(value: Any, field: str) -> Any:
    found = value.get(field) if isinstance(value, dict) else None
    try:
        json.dumps(found, allow_nan=False)
    except ValueError:
        raise RequestError(f"the id is {shown(found)}, which JSON cannot hold; use a string or an integer") from None
    return found


def _listed(names: set[str]) -> str:
    more = len(names) - _MOST_NAMED
    return f"[{', '.join(map(shown, sorted(names)[:_MOST_NAMED]))}]" + (f" and {more} more" if more > 0 else "")
