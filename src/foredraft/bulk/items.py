"""Turning the records of an input file into items: prompts, each with the key that its result is stored under."""

from __future__ import annotations

import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foredraft.errors import RequestError, shown
from foredraft.files.journal import fingerprint
from foredraft.files.records import PROMPT_FIELDS, Record, prompt_of

logger = logging.getLogger("foredraft")


@dataclass(eq=False)
class Item:
    line: int
    id: Any = None
    prompt: Any = None
    """A string or a list. A list's contents are checked when it is tokenised."""
    key: str = ""
    """Identifies the item's result in any run with the same settings, wherever in the file the prompt stands."""
    error: str | None = None


def items_of(records: Sequence[Record], settings: Mapping[str, Any]) -> list[Item]:
    run, seen = fingerprint(settings), Counter[str]()
    items = [Item(record.line, error=record.error) for record in records]
    ignored: set[str] = set()
    for item, record in zip(items, records, strict=True):
        if record.error:
            continue
        try:
            item.id = _id_of(record.value)
            item.prompt = prompt_of(record.value)
        except RequestError as error:
            item.error = str(error)
            continue
        prompt = fingerprint(item.prompt)
        item.key = fingerprint([run, prompt, seen[prompt]])  # a repeated prompt gets a sample of its own
        seen[prompt] += 1
        if isinstance(record.value, dict):
            ignored |= record.value.keys() - {"id", *PROMPT_FIELDS}
    if ignored:
        logger.warning("only prompt, messages and id are read, so these fields are ignored: %s", shown(sorted(ignored)))
    return items


def _id_of(value: Any) -> Any:
    found = value.get("id") if isinstance(value, dict) else None
    try:
        json.dumps(found, allow_nan=False)
    except ValueError:
        raise RequestError(f"the id is {shown(found)}, which JSON cannot hold; use a string or an integer") from None
    return found
